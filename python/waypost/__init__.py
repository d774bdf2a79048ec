"""Waypost saves, keeps and resumes the checkpoints of a training run."""

from waypost import _public
from waypost._average import average
from waypost._batches import Batches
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
from waypost._runs.cost import Overhead
from waypost._runs.rules import Best, Every, Last
from waypost._runs.run import Run
from waypost._runs.view import RunView, open, runs
from waypost._stores.local import SharedStore
from waypost._templates.ref import Ref
from waypost._tracking import Trainable

__version__ = "0.2.0"

__all__ = [
    "Batches",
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
    "Overhead",
    "Pending",
    "Ref",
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
    "runs",
    "save",
    "save_async",
    "verify",
]

_public.publish(__name__)
