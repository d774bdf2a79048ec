"""The batches of a map-style dataset.

The main process runs the samplers, and sends a worker each batch's epoch and number along with its
indices. So it does not matter which worker loads a batch, or what that worker loaded before.
"""

import itertools
from collections.abc import Iterator
from typing import Any, TypeAlias

from torch.utils.data import Dataset

from waypost._batches.checksums import checksum_of_indices
from waypost._batches.datasets import DatasetWrapper, has_state
from waypost._batches.loading import private_loader
from waypost._batches.own_generators import OwnGenerators
from waypost._batches.position import Position
from waypost._batches.samplers import Samplers
from waypost._batches.seeding import get_states, global_generators, preserved, set_states
from waypost._errors import warn

Request: TypeAlias = tuple[int, int, Any]  # The epoch, the batch's number, and its indices.


class _Loading(DatasetWrapper, Dataset[Any]):
    def __init__(self, loader: Any, seed: int, rank: int) -> None:
        super().__init__(loader, seed, rank)
        dataset = None if has_state(self.dataset) else self.dataset  # That one saves its own.
        self._own = OwnGenerators(dataset=dataset, collate_fn=self._collate_fn)

    def __getitem__(self, request: Request) -> Any:
        epoch, number, indices = request
        self.set_epoch(epoch)
        self._seed_draws("batch", epoch, number)
        return self._own.load(lambda: self._load(indices), self._seed, epoch, number, self._rank)

    def _load(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self._is_batched:
            return self._collate_fn(dataset[indices])
        if getattr(dataset, "__getitems__", None):
            return self._collate_fn(dataset.__getitems__(indices))
        return self._collate_fn([dataset[index] for index in indices])


class _Requests:
    """The sampler of the private loader, which is refilled for each epoch."""

    current: Iterator[Request] = iter(())

    def __iter__(self) -> Iterator[Request]:
        return self.current


class MappedEpochs:
    """Reads successive epochs, of which the first may have begun already."""

    def __init__(self, loader: Any, samplers: Samplers, start: Position, rank: int) -> None:
        self._loader, self._samplers = loader, samplers
        self._loading = _Loading(loader, start.seed, rank)
        self._requests = _Requests()
        self._private: Any = None
        samplers.go_back_to(start)

    def _requests_from(self, start: Position) -> Iterator[Request]:
        order = self._samplers.indices(start.seed, start.epoch, max(start.batch - 1, 0))
        if start.batch > 0 and start.checksum not in (checksum_of_indices(next(order, None)), None):
            warn(
                f"the resume is not exact: the sampler's order for epoch {start.epoch} is not the "
                "one that was saved. Build the sampler as before, with the same seed if it takes "
                "one, and track whatever the loop changes in it"
            )
        return zip(itertools.repeat(start.epoch), itertools.count(start.batch), order)

    def read(self, start: Position) -> Iterator[tuple[Any, Position]]:
        """Yields the rest of the epoch, each batch with the position after it."""
        loader, (seed, epoch) = self._loader, start[:2]
        self._loading.set_epoch(epoch)
        if start.snapshots and start.snapshots[0] and has_state(loader.dataset):
            with preserved(global_generators()):
                loader.dataset.load_state_dict(start.snapshots[0].state())
        self._requests.current, requests = itertools.tee(self._requests_from(start))
        if (request := next(requests, None)) is None:
            return
        if self._private is None or not loader.persistent_workers:
            self._private = private_loader(loader, self._loading, self._requests, seed, epoch)
        batches, remembers = iter(self._private), start.sampler_remembers
        # Workers have generators of their own. Without workers, the loop's must be put back.
        borrowed = () if loader.num_workers else global_generators()
        while request is not None:
            states = get_states(borrowed)
            try:
                batch = next(batches)
            finally:
                set_states(borrowed, states)
            (_, number, indices), request = request, next(requests, None)
            if is_last := request is None:
                remembers = self._samplers.end_epoch() or remembers
                del batches  # Workers that do not persist end here, before the loop validates.
            yield (
                batch,
                Position(seed, epoch, number + 1, is_last, checksum_of_indices(indices), remembers),
            )
