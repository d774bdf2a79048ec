"""Where a `Batches` stands, and how that is stored."""

import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple


class Snapshot(NamedTuple):
    """The `state_dict` of one worker's dataset, after it gave so many batches of an epoch."""

    epoch: int
    batches: int
    pickled: bytes  # Pickling at once is the cheapest way to a copy that later batches leave alone.

    @classmethod
    def of(cls, dataset: Any, epoch: int, batches: int) -> "Snapshot":
        return cls(epoch, batches, pickle.dumps(dataset.state_dict()))

    def state(self) -> Any:
        return pickle.loads(self.pickled)  # The bytes are from this job, and never from a file.


class Position(NamedTuple):
    """The place just after the batch last yielded."""

    seed: int
    epoch: int = 0
    batch: int = 0  # How many batches of the epoch were yielded.
    ends_epoch: bool = False
    # Of the last batch's indices, or for an iterable dataset of the next batch. Reading a batch
    # takes time, so a function stands for that one until the position is stored.
    checksum: int | Callable[[], int] | None = None
    # For a map-style dataset: whether iterating has been seen to change the sampler, so that an
    # epoch's order depends on the earlier epochs.
    sampler_remembers: bool = False
    # For an iterable dataset: the next turn, as `streamed.py` defines it.
    turn: int = 0
    # For a dataset with a `state_dict`: one item for each worker, or none at all.
    snapshots: tuple[Snapshot | None, ...] = ()
    # The snapshots with which the epoch began, if a resume must load its first batches again.
    opening: tuple[Snapshot | None, ...] = ()

    def known_checksum(self) -> int | None:
        return self.checksum() if callable(self.checksum) else self.checksum

    def next_epoch(self) -> "Position":
        return self._replace(
            epoch=self.epoch + 1, batch=0, ends_epoch=False, checksum=None, turn=0, opening=()
        )


class Layout(NamedTuple):
    """The facts about a loader that give a position its meaning. None means unknown."""

    batch_size: int | None
    length: int | None  # Of the dataset.
    rank: int
    ranks: int  # How many ranks share the data.
    streams: int | None  # How many copies of an iterable dataset are read; None for map-style.


_OPTIONAL = ("checksum", "batch_size", "length", "streams")
_NUMBERS = ("seed", "epoch", "batch", "ends_epoch", "sampler_remembers", "turn", "rank", "ranks")
_SNAPSHOTS = ("snapshots", "opening")


def _stored(snapshots: tuple[Snapshot | None, ...]) -> tuple[Any, ...]:
    return tuple(
        each and {"epoch": each.epoch, "batches": each.batches, "state": each.state()}
        for each in snapshots
    )


def _snapshots_in(state: Mapping[str, Any], key: str) -> tuple[Snapshot | None, ...]:
    try:
        snapshots = tuple(
            each and Snapshot(int(each["epoch"]), int(each["batches"]), pickle.dumps(each["state"]))
            for each in state.get(key, ())
        )
    except (KeyError, TypeError, ValueError):
        raise ValueError(f"its {key!r} is {state[key]!r:.80}") from None
    if len(snapshots) not in (0, state["streams"] or 1):
        raise ValueError(f"it has {len(snapshots)} snapshots for {state['streams']} streams")
    return snapshots


def to_state(position: Position, layout: Layout) -> dict[str, Any]:
    """The keys are always the same, and no value is a dict or a list. So a distributed run stores
    each value whole, however the datasets' states differ between the ranks."""
    snapshots = {key: _stored(getattr(position, key)) for key in _SNAPSHOTS}
    return (
        position._asdict() | {"checksum": position.known_checksum(), **snapshots} | layout._asdict()
    )


def from_state(state: Any) -> tuple[Position, Layout]:
    """Raises `ValueError`, with the end of a sentence, unless `to_state` could have made this."""
    if not isinstance(state, Mapping):
        raise ValueError(f"it is a {type(state).__name__}, and not a dict")
    for key in (*_NUMBERS, *_OPTIONAL, "snapshots"):
        if key not in state:
            raise ValueError(f"it lacks {key!r}")
    for key in (*_NUMBERS, *_OPTIONAL):
        value, least = state[key], int(key in ("ranks", "streams", "batch_size"))
        is_number = isinstance(value, int) and (key == "seed" or value >= least)
        if not is_number and not (value is None and key in _OPTIONAL):
            raise ValueError(f"its {key!r} is {value!r:.80}")
    values = {**state, **{key: _snapshots_in(state, key) for key in _SNAPSHOTS}}
    position = Position(*(values[key] for key in Position._fields))
    return position, Layout(*(state[key] for key in Layout._fields))
