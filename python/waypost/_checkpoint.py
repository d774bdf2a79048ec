"""One committed checkpoint of a run."""

import os
import pickle
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path
from typing import Any, TypeAlias

from waypost import _core
from waypost._arguments import PathLike, to_integer, to_path
from waypost._files import load, open_loader


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """A description, true when it was made. It can be used wherever a path can.

    Attributes:
        path: Its file or folder, or the name of its group of files; behind a URL, a string.
        step: As given to `save`.
        metrics: Those of the save, and any reported since.
        time: When it was saved, in UTC.
        size: In bytes.
        pinned: Whether it is kept for good.
        commit: Rises with each save of the run.
        diverged: Whether a trained tensor holds NaN, other than one that always has.
        slim: Whether it was rewritten with just the entries that keep rules name in `only`.
    """

    path: Path
    step: int
    metrics: dict[str, float] = field(compare=False)
    time: datetime = field(repr=False)
    size: int = field(repr=False, compare=False)
    pinned: bool = field(compare=False)
    commit: int = field(repr=False)
    diverged: bool = field(default=False, compare=False, repr=False)
    slim: bool = field(default=False, compare=False, repr=False)

    @property
    def info(self) -> dict[str, Any]:
        """What the saving job recorded, read from the file: "config", "git" and "versions"."""
        # The core gives a pickle of plain data alone, whatever the file holds.
        info: dict[str, Any] = pickle.loads(open_loader(self.path).pickled_info())
        return info

    def load(self, map_location: Any = None, **options: Any) -> Any:
        """Takes the arguments of `waypost.load`, such as `keys=` and `like=`."""
        return load(self.path, map_location, **options)

    def __fspath__(self) -> str:
        return os.fspath(self.path)


# "latest", "best", a step, a Checkpoint or a path.
Selector: TypeAlias = int | PathLike


def from_native(native: _core.Checkpoint) -> Checkpoint:
    time = datetime.fromtimestamp(native.time_s, timezone.utc)
    return Checkpoint(
        path=native.path,
        step=native.step,
        metrics=native.metrics,
        time=time,
        size=native.size,
        pinned=native.pinned,
        commit=native.commit,
        diverged=native.diverged,
        slim=native.slim,
    )


def to_selector(source: Selector) -> _core.Which | int | Path:
    if isinstance(source, str) and source in ("latest", "best"):
        return _core.Which[source.upper()]
    if isinstance(source, str | bytes | os.PathLike):
        return to_path(source, "the checkpoint")
    return to_integer(source, "a checkpoint that is not 'latest', 'best' or a path")
