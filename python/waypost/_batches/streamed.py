"""The batches of an iterable dataset.

Each worker reads its own copy of the dataset, which is a stream; without workers there is one
stream. torch takes a batch from each in turn. Batch k of stream w, out of n streams, has the turn
k * n + w, and the turns of a stream that has ended are left out. So one number, the next turn, says
how far every stream has come.

A stream gets back to its place by loading its last snapshot, if it has one, and then replaying.
No snapshot is taken once the dataset's iterator has ended, since some datasets then reset their
position and others do not. So a stream's snapshot may be from the epoch before, at most one batch
short of its end. Such streams first finish that epoch, in a pass that yields nothing. It is a pass
of its own because the workers may share one epoch number, as with Hugging Face's datasets.
"""

import collections
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from torch.utils.data import IterableDataset, get_worker_info

from waypost._batches.checksums import checksum_of_batch
from waypost._batches.datasets import DatasetWrapper, has_state
from waypost._batches.loading import private_loader
from waypost._batches.own_generators import OwnGenerators
from waypost._batches.position import Position, Snapshot
from waypost._batches.seeding import get_states, global_generators, preserved, set_states
from waypost._errors import warn


def _keeps_datasets(loader: Any) -> bool:
    """Whether the next epoch reads the same copies of the dataset, with what they remember."""
    return bool(loader.persistent_workers or not loader.num_workers)


class _Streaming(DatasetWrapper, IterableDataset[Any]):
    """Yields the turn, the batch and a snapshot. Each iteration is the next epoch."""

    def __init__(self, loader: Any, start: Position, rank: int) -> None:
        super().__init__(loader, start.seed, rank)
        self._batch_size, self._drop_last = loader.batch_size or 1, loader.drop_last
        self._streams = max(loader.num_workers, 1)
        # The dataset's own generators are left alone: one may deal its shards to ranks and workers.
        self._own = OwnGenerators(collate_fn=self._collate_fn)
        snapshots = start.snapshots if has_state(self.dataset) else ()
        self.unfinished = {
            stream: each
            for stream, each in enumerate(snapshots)
            if each is not None and each.epoch < start.epoch and _keeps_datasets(loader)
        }
        current = tuple(each if each and each.epoch == start.epoch else None for each in snapshots)
        self._start = start._replace(snapshots=current)

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info() if self._streams > 1 else None
        stream = 0 if info is None else info.id
        if self.unfinished:
            snapshot, self.unfinished = self.unfinished.get(stream), {}
            return self._finish(stream, snapshot)
        start, self._start = self._start, self._start.next_epoch()._replace(snapshots=())
        return self._resume(start, stream)

    def _finish(self, stream: int, snapshot: Snapshot | None) -> Iterator[None]:
        if snapshot is not None:
            collections.deque(self._read(snapshot.epoch, stream, snapshot), maxlen=0)
        yield None

    def _resume(self, start: Position, stream: int) -> Iterator[Any]:
        if stream < start.turn % self._streams:
            yield None  # torch always begins with stream 0, but this one has had its turn.
        snapshot = start.snapshots[stream] if start.snapshots else None
        for turn, samples, latest in self._read(start.epoch, stream, snapshot):
            if turn >= start.turn:
                collate = functools.partial(
                    self._collate_fn, samples if self._is_batched else samples[0]
                )
                batch = self._own.load(collate, self._seed, start.epoch, turn, self._rank)
                yield turn, batch, latest

    def _read(
        self, epoch: int, stream: int, snapshot: Snapshot | None
    ) -> Iterator[tuple[int, list[Any], Snapshot | None]]:
        dataset, is_stateful = self.dataset, has_state(self.dataset)
        self.set_epoch(epoch)
        if snapshot is not None:
            dataset.load_state_dict(snapshot.state())
        self._seed_draws("iter", epoch, stream)
        iterator = iter(dataset)
        if snapshot is None and is_stateful:
            snapshot = Snapshot.of(dataset, epoch, 0)
        for number in itertools.count(0 if snapshot is None else snapshot.batches):
            turn = number * self._streams + stream
            self._seed_draws("batch", epoch, turn)
            samples = list(itertools.islice(iterator, self._batch_size))
            if len(samples) < self._batch_size:
                if samples and not self._drop_last:
                    yield turn, samples, snapshot
                return
            if is_stateful:
                snapshot = Snapshot.of(dataset, epoch, number + 1)
            yield turn, samples, snapshot


class StreamedEpochs:
    """Reads successive epochs, of which the first may have begun already."""

    def __init__(self, loader: Any, rank: int) -> None:
        self._loader, self._rank = loader, rank
        self._private: Any = None

    def _items(self, start: Position) -> Iterator[Any]:
        loader = self._loader
        if self._private is None or not _keeps_datasets(loader):
            streaming = _Streaming(loader, start, self._rank)
            self._private = private_loader(loader, streaming, None, start.seed, start.epoch)
            if streaming.unfinished:
                with preserved(global_generators()):
                    collections.deque(self._private, maxlen=0)
        self._private.dataset.set_epoch(start.epoch)
        items = filter(None, self._private)
        borrowed = () if loader.num_workers else global_generators()
        while True:
            states = get_states(borrowed)
            try:
                item = next(items, None)
            finally:
                set_states(borrowed, states)
            if item is None:
                return
            yield item

    def _check_resumed(self, start: Position, item: Any) -> None:
        expected = start.known_checksum()
        if expected is None or (item is not None and checksum_of_batch(item[1]) == expected):
            return
        remedy = (
            "Its state_dict does not decide the rest of the stream. To have the epoch replayed "
            "instead, set dataset.state_dict = None"
            if has_state(self._loader.dataset)
            else "Give each shuffle in it a seed, have it take the epoch from set_epoch, and draw "
            "the rest from the global generators"
        )
        warn(
            f"the resume is not exact: in epoch {start.epoch}, the dataset goes on with another "
            f"batch than it would have. {remedy}"
        )

    def read(self, start: Position) -> Iterator[tuple[Any, Position]]:
        """Yields the rest of the epoch, each batch with the position after it.

        Only the next batch shows whether this one ends the epoch, so loading is one batch ahead.
        """
        streams = max(self._loader.num_workers, 1)
        snapshots = list(start.snapshots or [None] * streams)
        items, count = self._items(start), start.batch
        item, failure = next(items, None), None
        self._check_resumed(start, item)
        while item is not None:
            turn, batch, snapshots[turn % streams] = item
            try:
                item = next(items, None)
            except Exception as error:
                item, failure = None, error  # The loop still gets the sound batch before it.
            is_last, count = item is None and failure is None, count + 1
            is_kept = any(snapshots) and (not is_last or _keeps_datasets(self._loader))
            kept = tuple(snapshots) if is_kept else ()
            checksum = None if item is None else functools.partial(checksum_of_batch, item[1])
            yield (
                batch,
                Position(*start[:2], count, is_last, checksum, turn=turn + 1, snapshots=kept),
            )
        if failure is not None:
            raise failure
