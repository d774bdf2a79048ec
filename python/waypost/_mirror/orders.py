"""What the ranks of a distributed run tell each other, so that each moves its own files.

Rank 0 decides everything, and its `Dispatcher` gives orders to the `Mover` of each other rank:
  1. The dispatcher posts an `Order` for each mover, and moves its own share of the files.
  2. Each mover posts a new `Report` at every beat while it works, and a last one when it is done.
  3. The dispatcher waits for all of them. It replaces the order of a mover that has fallen silent
     with an empty one. A mover that finds its order replaced stops at once.
  4. The dispatcher itself moves whatever has not arrived.
So no mover is at work between two calls of the dispatcher, when rank 0 clears up the mirror.
Meanwhile rank 0 posts a `Pulse` at every beat, by which a mover knows when it may leave.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from waypost._mirror.fingerprints import Fingerprint

BEAT_S = 0.5
PULSE = "pulse"


class Board(Protocol):
    """Named notes that all ranks see. Any thread may use it. Members raise `ConnectionError`."""

    silence_s: float  # A rank that posts nothing for this long counts as dead.

    def post(self, notes: Mapping[str, object]) -> None:
        """Replaces the notes of these names."""

    def read(self, names: Sequence[str]) -> list[Any]:
        """Never waits for a note. One that has not been posted is None."""


@dataclass(frozen=True)
class Order:
    """Paths are relative to the run's folder, which each rank may see in another place."""

    # A key and what the mirror has there. A rank that finds anything else has another mirror.
    landmark: tuple[str, Fingerprint] | None = None
    uploads: dict[str, tuple[int, int] | None] = field(default_factory=dict)  # As for `Bucket.put`.
    downloads: dict[str, Path] = field(default_factory=dict)
    keep_parts: frozenset[str] | None = None  # If set, the parts of all other keys are removed.
    number: int = 0


@dataclass(frozen=True)
class Report:
    beat: int
    finished: int  # The number of the last order that the mover has done, or has failed at.
    problem: str | None = None  # Why that order failed.
    has_left: bool = False


@dataclass(frozen=True)
class Pulse:
    beat: int
    is_busy: bool  # Whether more orders may come without another call by the program.
    is_over: bool = False


def order_for(rank: int) -> str:
    return f"order/{rank}"


def report_of(rank: int) -> str:
    return f"report/{rank}"


def pause_s(waited_s: float) -> float:
    """How long to wait between two looks at the board."""
    return min(max(waited_s / 20, 0.005), BEAT_S)
