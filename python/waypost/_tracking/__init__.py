"""Takes the state of tracked objects, and puts it back."""

from waypost._tracking.applying import apply_changes, copy_into
from waypost._tracking.tracker import ResumeOptions, Tracker
from waypost._tracking.trainable import Trainable

__all__ = ["ResumeOptions", "Tracker", "Trainable", "apply_changes", "copy_into"]
