"""One loader, as a source of batches that can start at any position."""

import contextlib
from collections.abc import Iterator, Sized
from typing import Any, Protocol

import torch.distributed as dist
from torch.utils.data import IterableDataset

from waypost._batches.datasets import epoch_takers, has_state
from waypost._batches.loading import private_copy
from waypost._batches.mapped import MappedEpochs
from waypost._batches.position import Layout, Position, Snapshot
from waypost._batches.samplers import Samplers
from waypost._batches.seeding import Generator, as_generator, global_generators, preserved
from waypost._batches.streamed import StreamedEpochs
from waypost._errors import UsageError


def _length(obj: Any) -> int | None:
    try:
        return len(obj) if isinstance(obj, Sized) else None
    except (TypeError, NotImplementedError):  # A wrapper may have a length only if its content has.
        return None


def _first_integer(objects: list[Any], name: str) -> int | None:
    values = (getattr(each, name, None) for each in objects)
    return next((value for value in values if type(value) is int and value >= 0), None)


class Reader(Protocol):
    """Reads successive epochs, of which the first may have begun already."""

    def read(self, start: Position) -> Iterator[tuple[Any, Position]]:
        """Yields the rest of the epoch, each batch with the position after it."""


class Source:
    shares_seed = False  # Whether all ranks are sure to have one seed.

    def __init__(self, loader: Any) -> None:
        self.loader = private_copy(loader)  # A run may protect this one's workers.
        self._dataset = self.loader.dataset
        self._is_iterable = isinstance(self._dataset, IterableDataset)
        self._samplers = Samplers(self.loader)
        self._built_length = _length(self._dataset)
        self._was_read = False
        self._unread: Snapshot | None = None  # The dataset before this process read from it.

    def _given_generators(self) -> list[Generator]:
        given = [*self._samplers.own_generators(), as_generator(self.loader.generator)]
        return [each for each in given if each is not None]

    def draw_seed(self) -> int:
        """A generator that the loader was given comes first, and is left as it was. By their seeds
        for such generators, ranks say whether they are to share an order."""
        if not (given := self._given_generators()):
            return global_generators()[0].draw_seed()
        with preserved([given[0]]):
            return given[0].draw_seed()

    def batches_per_epoch(self, seed: int) -> int:
        """Some samplers find their length by making an epoch's order, which they then keep."""
        with self._samplers.seeded(seed, epoch=0):
            return len(self.loader)

    def _rank_and_ranks(self) -> tuple[int, int]:
        """A sampler or dataset knows best, since tensor-parallel ranks share their samples."""
        is_grouped = dist.is_available() and dist.is_initialized()
        rank, ranks = (dist.get_rank(), dist.get_world_size()) if is_grouped else (0, 1)
        told = _first_integer([*self._samplers.all, self._dataset], "rank")
        replicas = _first_integer(self._samplers.all, "num_replicas")
        return rank if told is None else told, replicas or ranks

    def _drawing_rank(self) -> int:
        """The rank from which the draws during loading are seeded."""
        return self._rank_and_ranks()[0]

    def layout(self) -> Layout:
        # `set_epoch` may change a dataset's length, and has not been called yet at a resume.
        may_change = next(epoch_takers(self._dataset), None) is not None
        batch_size = _first_integer([self.loader, *self._samplers.all], "batch_size")
        rank, ranks = self._rank_and_ranks()
        return Layout(
            batch_size=batch_size or None,
            length=self._built_length if may_change else _length(self._dataset),
            rank=rank,
            ranks=ranks,
            streams=max(self.loader.num_workers, 1) if self._is_iterable else None,
        )

    def loses_dataset_state(self) -> bool:
        """Which worker loads which batch of a map-style dataset is no part of a position."""
        return not self._is_iterable and self.loader.num_workers > 0 and has_state(self._dataset)

    def with_dataset_state(self, position: Position) -> Position:
        """Adds the state of a map-style dataset. Without workers, it is never ahead of the loop."""
        is_live = not self._is_iterable and not self.loader.num_workers and not position.snapshots
        if is_live and has_state(self._dataset):
            snapshot = Snapshot.of(self._dataset, position.epoch, position.batch)
            return position._replace(snapshots=(snapshot,))
        return position

    def _rewind_stream(self, position: Position) -> None:
        """A replay starts from a dataset that is as it was built, and not where it was left."""
        if self.loader.num_workers or not has_state(self._dataset):
            return
        with preserved(global_generators()):
            if not self._was_read:
                self._was_read = True
                with contextlib.suppress(AttributeError):  # Its `__iter__` may make its state.
                    self._unread = Snapshot.of(self._dataset, 0, 0)
            elif self._unread is not None and not position.snapshots:
                self._dataset.load_state_dict(self._unread.state())

    def reader(self, start: Position, rewinds: bool = True) -> Reader:
        """Without `rewinds`, an iterable dataset goes on from where an earlier reader left it."""
        if not self._is_iterable:
            return MappedEpochs(self.loader, self._samplers, start, self._drawing_rank())
        if rewinds:
            self._rewind_stream(start)
        return StreamedEpochs(self.loader, self._drawing_rank())

    def end_loop(self) -> None:
        """Is called once the loop is done with the batch last yielded, and asks for no more."""

    def read(self, position: Position, epochs: int | None) -> Iterator[tuple[Any, Position]]:
        """Yields the batches after the position, each with the position after it."""
        if position.ends_epoch:
            position = position.next_epoch()
        reader = self.reader(position)
        while epochs is None or position.epoch < epochs:
            start = position
            for batch, position in reader.read(start):
                yield batch, position
            if position.batch == 0 and epochs is None:
                raise UsageError(
                    f"the loader gives no batch in epoch {position.epoch}, so an endless loop "
                    "would never get one. Is the dataset empty, or used up, or with "
                    "drop_last=True smaller than a batch?"
                )
            position = position.next_epoch()
