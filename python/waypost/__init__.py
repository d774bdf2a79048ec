"""Waypost saves, keeps and resumes the checkpoints of a training run."""

from waypost import _public
from waypost._average import average
from waypost._checkpoint import Checkpoint
from waypost._errors import (
    BusyError,
    DamagedError,
    Error,
    LimitError,
    MismatchError,
    UnsafeError,
    UsageError,
)
from waypost._files import Report, load, save, save_async, verify
from waypost._opaque import Opaque
from waypost._pending import Pending
from waypost._rules import Best, Every, Last
from waypost._run import Run
from waypost._store import SharedStore
from waypost._tracking import Trainable
from waypost._view import RunView, open

__version__ = "0.1.0"

__all__ = [
    "Best",
    "BusyError",
    "Checkpoint",
    "DamagedError",
    "Error",
    "Every",
    "Last",
    "LimitError",
    "MismatchError",
    "Opaque",
    "Pending",
    "Report",
    "Run",
    "RunView",
    "SharedStore",
    "Trainable",
    "UnsafeError",
    "UsageError",
    "average",
    "load",
    "open",
    "save",
    "save_async",
    "verify",
]

_public.publish(__name__)
