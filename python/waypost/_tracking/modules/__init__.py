"""Tracks torch modules. `tracked.py` ties the other files together."""

from waypost._tracking.modules.names import all_modules, visible_name
from waypost._tracking.modules.tracked import TrackedModule, TrackedTrainable

__all__ = ["TrackedModule", "TrackedTrainable", "all_modules", "visible_name"]
