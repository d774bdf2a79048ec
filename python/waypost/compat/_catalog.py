"""The core's catalog, for the classes here, which name and fill their checkpoints themselves.

An old checkpoint is one that the original helper wrote. A class imports those at its first save,
which gives them commit numbers and changes no file.

Looking takes no lock and needs no right to write. The writer's lock is held only inside
`Catalog.writing`, so any number of objects and processes can share a folder.
"""

import contextlib
import json
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from waypost import _core
from waypost._codec.encode import encoded
from waypost._core import CompatWriter, Draft, FolderCheckpoint
from waypost._errors import BusyError, relay_warnings
from waypost._runs.rules import Best, Rule

_PATIENCE_S = 600.0  # For another process's save.


@contextlib.contextmanager
def transaction(writer: CompatWriter, draft: Draft, afresh: bool = False) -> Iterator[None]:
    """One save, which replaces what has its name. Nothing of it shows before `writer.commit()`."""
    writer.begin(draft, afresh)
    try:
        yield
    finally:
        writer.abandon()


@contextlib.contextmanager
def staged(writer: CompatWriter, draft: Draft) -> Iterator[Path]:
    """Like `transaction`, for a save that other code writes to the path, and maybe beside it."""
    try:
        yield writer.stage(draft)
    finally:
        writer.abandon()


def write(writer: CompatWriter, value: Any, member: str | None = None, notes: Any = None) -> None:
    """Writes a torch file in a transaction. A checkpoint of one file has no `member`."""
    with encoded(value) as snapshot:
        writer.write(member, snapshot, "" if notes is None else json.dumps(notes))


@dataclass
class Catalog:
    """A folder of checkpoints. It holds nothing open, and can be pickled.

    Attributes:
        layout: The layout that finds another program's files. Empty in a run.
        ranking: What is best, even where no rule keeps by it.
        later_step_wins: A tie, which otherwise goes to the earlier save.
    """

    path: Path
    layout: str
    keep: Sequence[Rule] = ()
    ranking: Best | None = None
    later_step_wins: bool = False
    filename: str = "step-{step:08d}.pt"
    best_link: str = ""
    latest_link: str = ""

    def __post_init__(self) -> None:
        self.path = self.path.absolute()
        # The last writer, under its options. It knows its run, and which files it has verified.
        self._idle: dict[str, CompatWriter] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": {}}

    def create(self) -> None:
        _core.refuse_in_drill("a helper of waypost.compat")
        _core.make_directories(self.path)

    def checkpoints(self) -> list[FolderCheckpoint]:
        """Oldest first, with those that await import last."""
        return self.survey()[0]

    def survey(self) -> tuple[list[FolderCheckpoint], _core.Mode | None]:
        """The checkpoints, and the direction in which they were ranked, if that can be told."""
        return _core.list_compat_folder(self.path, self._convention())

    @contextlib.contextmanager
    def writing(self) -> Iterator[CompatWriter]:
        """Creates the folder, and waits for any other writer to finish its save."""
        _core.refuse_in_drill("a helper of waypost.compat")
        options = repr(self)
        native = self._idle.pop(options, None)
        try:
            native = self._acquire(native)
            yield native
        finally:
            if native is not None:
                native.release()
                self._idle = {options: native}
            relay_warnings()

    def _acquire(self, native: CompatWriter | None) -> CompatWriter:
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            try:
                if native is not None:
                    native.reacquire()
                    return native
                return CompatWriter.open(
                    self.path,
                    self.filename,
                    self.best_link,
                    self.latest_link,
                    [rule._native() for rule in self.keep],
                    self._convention(),
                )
            except BusyError:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.02)

    def _convention(self) -> _core.Convention:
        ranking = None if self.ranking is None else self.ranking._native()
        return _core.Convention(self.layout, ranking, self.later_step_wins)
