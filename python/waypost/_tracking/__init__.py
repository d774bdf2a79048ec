"""Takes the state of tracked objects, and puts it back."""

from waypost._tracking.applying import apply_changes, copy_into
from waypost._tracking.base import Trainable
from waypost._tracking.tracker import ResumeOptions, Tracker

__all__ = ["ResumeOptions", "Tracker", "Trainable", "apply_changes", "copy_into"]
