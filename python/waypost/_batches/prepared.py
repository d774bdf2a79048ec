"""A loader that Accelerate has prepared, as a source of batches that can start at any position.

The base is read as any other loader is. The readers here add what the prepared loader would: they
move each batch to its device or deal it out, and tell Accelerate when an epoch ends. A position
counts the base's batches.
"""

import collections
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import BatchSampler, SequentialSampler

from waypost._batches import accelerate_adapter as adapter
from waypost._batches.position import Layout, Position
from waypost._batches.seeding import global_generators
from waypost._batches.source import Reader, Source


class PreparedSource(Source):
    shares_seed = True  # The ranks take their shares of one order.

    def __init__(self, prepared: Any) -> None:
        if prepared.skip_batches:
            raise TypeError(
                "a loader from skip_first_batches cannot be resumed, and a resume skips by itself. "
                "Pass the loader that accelerator.prepare returned"
            )
        super().__init__(adapter.base_of(prepared))
        adapter.end_early_workers(prepared)
        self.prepared = prepared
        self._seedable = next(filter(adapter.is_seedable_sampler, self._samplers.all), None)
        # Accelerate gives a sampler a generator only on several processes. With one in any case,
        # the order does not depend on their number.
        for sampler in self._samplers.all:
            if sampler is not self._seedable and getattr(sampler, "generator", False) is None:
                sampler.generator = torch.Generator(torch.empty(0).device)
                sampler.generator.manual_seed(global_generators()[0].draw_seed())

    def draw_own_seed(self) -> int:
        """Involves no other rank. Loaders that share a generator get different seeds from it."""
        if self._seedable is not None:
            return int(self._seedable.initial_seed)
        return [*self._given_generators(), global_generators()[0]][0].draw_seed()

    def draw_seed(self) -> int:
        return adapter.agreed_seed(self.prepared, self.draw_own_seed())

    def is_shuffled(self) -> bool:
        """Whether the order of a map-style dataset may be another than the bare loader's."""
        fixed = BatchSampler | SequentialSampler
        others = [each for each in self._samplers.all if not isinstance(each, fixed)]
        return not self._is_iterable and self._seedable is None and bool(others)

    def batches_per_epoch(self, seed: int) -> int:
        with self._samplers.seeded(seed, epoch=0):
            return len(self.prepared)

    def _rank_and_ranks(self) -> tuple[int, int]:
        if adapter.is_dispatcher(self.prepared):
            return 0, 1
        sharding = adapter.sharding_of(self.prepared)
        return super()._rank_and_ranks() if sharding is None else sharding[:2]

    def _drawing_rank(self) -> int:
        return 0 if adapter.is_sharded_stream(self._dataset) else super()._drawing_rank()

    def layout(self) -> Layout:
        layout = super().layout()
        _, ranks, is_split = adapter.sharding_of(self.prepared) or (0, 1, False)
        if is_split and layout.batch_size:
            layout = layout._replace(batch_size=layout.batch_size // ranks)
        return layout

    def base_reader(self, start: Position, rewinds: bool = True) -> Reader:
        if self._seedable is not None:
            self._seedable.initial_seed = start.seed
        return super().reader(start, rewinds)

    def reader(self, start: Position, rewinds: bool = True) -> Reader:
        if adapter.is_dispatcher(self.prepared):
            return _Dispatched(self, rewinds)
        return _Sharded(self.prepared, self.base_reader(start, rewinds))

    def end_loop(self) -> None:
        adapter.deactivate(self.prepared)


class _Sharded:
    def __init__(self, shard: Any, base: Reader) -> None:
        self._shard, self._base = shard, base

    def read(self, start: Position) -> Iterator[tuple[Any, Position]]:
        if start.batch == 0:
            adapter.synchronize_generators(self._shard)
        for batch, position in self._base.read(start):
            adapter.activate(self._shard, position.ends_epoch)
            yield adapter.to_device(self._shard, batch), position


class _Dispatched:
    """The dispatcher reads ahead of the loop, so the base's positions wait in a queue.

    It pads an epoch's last batch with samples of the first. So a resume in mid-epoch loads the
    first batches again, and has them dealt out and dropped.
    """

    def __init__(self, source: PreparedSource, rewinds: bool) -> None:
        self._source, self._rewinds = source, rewinds
        self._group = adapter.batches_per_dispatch(source.prepared)
        self._base: Reader | None = None

    def _first_batches(self, start: Position) -> list[Any]:
        opening = start._replace(batch=0, checksum=None, turn=0, snapshots=start.opening)
        batches = self._source.base_reader(opening).read(opening)
        return [batch for batch, _ in itertools.islice(batches, self._group)]

    def _feed(
        self, start: Position, repeats_first: bool, queue: collections.deque[Position]
    ) -> Iterator[Any]:
        if repeats_first:
            yield from self._first_batches(start)
        self._base = self._base or self._source.base_reader(start, self._rewinds)
        opening = start.opening if start.batch else self._source.with_dataset_state(start).snapshots
        for batch, position in self._base.read(start):
            if not position.ends_epoch:
                position = self._source.with_dataset_state(position)._replace(opening=opening)
            queue.append(position)
            yield batch

    def read(self, start: Position) -> Iterator[tuple[Any, Position]]:
        dispatcher, position = self._source.prepared, start
        repeats_first = start.batch > 0 and adapter.dispatching_processes(dispatcher) > 1
        queue: collections.deque[Position] = collections.deque()
        feed = self._feed(start, repeats_first, queue)
        for batch, remainder in adapter.dispatch(dispatcher, feed, int(repeats_first)):
            is_last = remainder is not None
            # Only the first process has positions in its queue. The others count.
            position = Position(start.seed, start.epoch, position.batch + self._group, is_last)
            for _ in range(len(queue) if is_last else min(len(queue), self._group)):
                position = queue.popleft()._replace(ends_epoch=is_last)
            adapter.activate(dispatcher, is_last, remainder)
            yield batch, position
