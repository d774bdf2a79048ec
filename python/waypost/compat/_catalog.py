"""The core's catalog, for code that names and fills checkpoints itself.

Looking takes no lock and needs no right to write. The writer's lock is held only inside
`Catalog.writing`, so any number of objects and processes can share a folder.
"""

import contextlib
import enum
import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, NamedTuple

from waypost import _core
from waypost._codec.encode import encoded
from waypost._core import Collision as Collision
from waypost._core import Shape as Shape
from waypost._errors import BusyError, relay_warnings
from waypost._runs.rules import Best, Rule

_PATIENCE_S = 600.0  # For another process's save.


class Standing(enum.IntEnum):
    """The core has the same numbers."""

    CURRENT = 0
    ABANDONED = 1
    DAMAGED = 2
    COPY = 3


class HeldFile(NamedTuple):
    path: Path
    intact: bool  # It is there, and is that save's, as far as its size and end tell.


@dataclass(frozen=True)
class Holding:
    """A checkpoint of the catalog, or one that another program left in the folder."""

    name: str
    files: dict[str, HeldFile]
    step: int | None
    metrics: dict[str, float]
    commit: int
    standing: Standing
    problem: str
    old: bool  # Another program wrote it.
    was_best: bool  # By that program's word, until it is taken in.
    pinned: bool

    @property
    def awaits_taking_in(self) -> bool:
        return self.commit == 0 and self.standing == Standing.CURRENT


@dataclass(frozen=True)
class Draft:
    """What a checkpoint is to be. Without a name, it gets one from the catalog's `filename`."""

    name: str | None
    shape: Shape = Shape.FILE
    step: int | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    pinned: bool = False
    collision: Collision = Collision.REFUSE

    def _native(self) -> _core.Draft:
        return _core.Draft(
            self.name, self.shape, self.step, dict(self.metrics), self.pinned, self.collision
        )


def _to_holdings(rows: list[Any]) -> list[Holding]:
    return [
        Holding(
            name,
            {file: HeldFile(path, intact) for file, path, intact in files},
            step,
            metrics,
            commit,
            Standing(standing),
            *rest,
        )
        for name, files, step, metrics, commit, standing, *rest in rows
    ]


class Transaction:
    """One save. Nothing of it can be seen before `commit`."""

    def __init__(self, catalog: _core.Catalog, native: _core.Transaction) -> None:
        self._catalog = catalog
        self._native = native

    def write(self, value: Any, member: str | None = None, notes: Any = None) -> None:
        """Writes a torch file. A checkpoint of one file has no `member`."""
        with encoded(value) as snapshot:
            self._native.write(member, snapshot, "" if notes is None else json.dumps(notes))

    @contextlib.contextmanager
    def adopting(self, member: str) -> Iterator[Path]:
        """Gives the path for another writer, whose file is then synced and checksummed."""
        yield self._native.staging_path(member)
        self._native.adopt(member)

    def commit(self) -> list[str]:
        """Durable on return. Then applies the keep rules, and returns the names that went."""
        return self._catalog.commit(self._native)[1]


class Writer:
    """The folder's one writer, valid inside `Catalog.writing`."""

    def __init__(self, native: _core.Catalog) -> None:
        self._native = native

    def holdings(self) -> list[Holding]:
        """As of the scan that `writing` made, with this writer's changes. Reads no member."""
        return _to_holdings(self._native.holdings()[0])

    def take_in(self, checkpoints: Iterable[tuple[Draft, Sequence[str]]]) -> None:
        """Makes checkpoints of another program's files, given oldest first. Changes no file."""
        taken = False
        for draft, files in checkpoints:
            self._native.take_in(draft._native(), files)
            taken = True
        if taken:
            self._native.move_links()

    def confine(self, names: Iterable[str]) -> None:
        """The keep rules then judge just these, whatever rules they were saved under."""
        self._native.confine(list(names))

    def would_keep(self, metrics: Mapping[str, float], step: int) -> bool:
        return self._native.would_keep(metrics, step)

    def remove(self, names: Iterable[str]) -> list[str]:
        """Spares what is pinned or held. Returns the names that went."""
        return self._native.remove(list(names))

    @contextlib.contextmanager
    def transaction(self, draft: Draft, afresh: bool = False) -> Iterator[Transaction]:
        """With `afresh`, this helper's earlier checkpoints stay, but leave the ranking."""
        native = self._native.begin(draft._native(), afresh)
        try:
            yield Transaction(self._native, native)
        finally:
            native.abandon()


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
        # The last writer, under its options. It remembers which files it has verified.
        self._idle: dict[str, _core.Catalog] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_idle": {}}

    def create(self) -> None:
        _core.make_directories(self.path)

    def holdings(self) -> list[Holding]:
        """Oldest first, which puts last those that are not taken in."""
        return self.survey()[0]

    def survey(self) -> tuple[list[Holding], Literal["min", "max"] | None]:
        """The holdings, and the direction in which they were ranked, if that can be told."""
        rows, highest = _core.holdings(self.path, self._convention())
        return _to_holdings(rows), None if highest is None else "max" if highest else "min"

    @contextlib.contextmanager
    def writing(self) -> Iterator[Writer]:
        """Creates the folder, and waits for any other writer to finish its save."""
        options = repr(self)
        native = self._acquire(self._idle.pop(options, None))
        try:
            yield Writer(native)
        finally:
            native.release()
            self._idle = {options: native}
            relay_warnings()

    def _acquire(self, native: _core.Catalog | None) -> _core.Catalog:
        deadline = time.monotonic() + _PATIENCE_S
        while True:
            try:
                if native is not None:
                    native.reacquire()
                    return native
                return _core.Catalog.open(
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
