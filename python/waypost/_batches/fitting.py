"""Fits a saved position to a loader that may have changed since."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from waypost._batches.position import Layout, Position, from_state
from waypost._errors import MismatchError, warn


class Fit(NamedTuple):
    """The nearest position that the loader has now. Each reason is the end of a sentence."""

    position: Position
    refusal: str | None = None  # Why the position should be used only if the caller insists.
    warning: str | None = None  # Why it is not exact, although it is what the caller will want.


@contextlib.contextmanager
def refusing_state() -> Iterator[None]:
    """Surrounds `fit` in a `load_state_dict`."""
    try:
        yield
    except ValueError as error:
        raise MismatchError(f"cannot load the state: {error}. Nothing was changed") from None


def accept(fitted: Fit) -> None:
    """Raises the refusal or issues the warning, for a `load_state_dict`."""
    if fitted.refusal is not None:
        raise MismatchError(
            f"cannot load the state of the batches: {fitted.refusal}. Build the loader as "
            "before, or leave this call out to start from the first epoch. Nothing was changed"
        )
    if fitted.warning is not None:
        warn(f"the resume of the batches is not exact: {fitted.warning}")


def fit(state: Any, now: Layout, own_seed: int | None) -> Fit:
    """Raises `ValueError`, with the end of a sentence, if the state is of no use at all.

    `own_seed` is None if all ranks are to have the saved one.
    """
    try:
        position, was = from_state(state)
    except ValueError as error:
        raise ValueError(f"the state is not that of a Batches, as {error}") from None
    own_seed = position.seed if own_seed is None else own_seed
    if was == now:
        return Fit(position)
    if (was.streams is None) != (now.streams is None):
        kinds = ("map-style", "iterable") if was.streams is None else ("iterable", "map-style")
        raise ValueError("its dataset was {} and is now {}".format(*kinds))

    batch = position.batch * was.ranks // now.ranks
    if was.batch_size and now.batch_size:  # This rounds down, so that no sample is left out.
        batch = position.batch * was.ranks * was.batch_size // (now.ranks * now.batch_size)
    moved = position._replace(batch=batch, checksum=None)
    if now.streams is not None:
        moved = moved._replace(turn=batch, snapshots=(), opening=())

    change = None
    if was.batch_size != now.batch_size:
        change = f"its batch size was {was.batch_size} and is now {now.batch_size}"
    elif was.length != now.length:
        change = f"its dataset's length was {was.length} and is now {now.length}"
    if was.ranks != now.ranks:
        warning = (
            f"its data was shared by {was.ranks} ranks and is now by {now.ranks}"
            f"{f', and {change}' if change else ''}. It goes on after as many samples of epoch "
            f"{position.epoch}, in other batches"
        )
        # Every rank has been given rank 0's state. If each had its own seed, so that they would
        # not all take the same order, then they must go on having one.
        return Fit(moved._replace(seed=own_seed), warning=warning)
    if was.streams != now.streams:
        before = "0 or 1" if was.streams == 1 else was.streams
        warning = (
            f"an iterable dataset's order depends on num_workers, which was {before} and has "
            f"changed. Epoch {position.epoch} is replayed as far as it had come, so samples may be "
            f"repeated or left out. To resume exactly, set num_workers to {before} again"
        )
        return Fit(moved, change, warning)
    if change is not None:
        return Fit(moved, change)
    return _from_another_rank(position, was, now, own_seed)


def _from_another_rank(position: Position, was: Layout, now: Layout, own_seed: int) -> Fit:
    """Many jobs save on rank 0 alone. That is exact if the ranks differ only in their share."""
    moved = position._replace(checksum=None, snapshots=())
    if position.seed == own_seed and not position.snapshots:
        return Fit(moved)
    warning = (
        f"rank {now.rank} was given the state of rank {was.rank}, with that rank's "
        f"{'place in its dataset' if position.snapshots else 'seed'}. Save each rank's own state, "
        "as waypost.distributed.Run does"
    )
    return Fit(
        moved, warning=warning if position.snapshots else f"{warning}, or give all one seed="
    )
