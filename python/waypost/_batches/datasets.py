"""What map-style and iterable datasets have in common."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import ChainDataset, ConcatDataset, Subset

from waypost._batches.seeding import global_generators, preserved, seed_all


def has_state(dataset: Any) -> bool:
    """A module's `state_dict` holds weights, and says nothing of the data."""
    methods = (getattr(dataset, name, None) for name in ("state_dict", "load_state_dict"))
    return all(map(callable, methods)) and not isinstance(dataset, torch.nn.Module)


def epoch_takers(dataset: Any) -> Iterator[Any]:
    """The datasets with a `set_epoch`, which torch's own wrappers do not pass on."""
    if callable(getattr(dataset, "set_epoch", None)):
        yield dataset
    elif isinstance(dataset, Subset):
        yield from epoch_takers(dataset.dataset)
    elif isinstance(dataset, ConcatDataset | ChainDataset):
        for each in dataset.datasets:
            yield from epoch_takers(each)


class DatasetWrapper:
    """Loads whole batches, each with draws of its own. Every worker gets a copy."""

    def __init__(self, loader: Any, seed: int, rank: int) -> None:
        self.dataset = loader.dataset
        self._collate_fn = loader.collate_fn
        self._is_batched = loader.batch_sampler is not None
        self._seed, self._rank = seed, rank
        self._epoch: int | None = None  # The one that this copy of the dataset was last given.

    def set_epoch(self, epoch: int) -> None:
        """What the dataset draws here is the same in every worker, and on every rank."""
        if epoch == self._epoch:
            return
        with preserved(global_generators()):
            seed_all(global_generators(), self._seed, "set_epoch", epoch)
            for each in epoch_takers(self.dataset):
                each.set_epoch(epoch)
        self._epoch = epoch

    def _seed_draws(self, purpose: str, epoch: int, number: int) -> None:
        seed_all(global_generators(), self._seed, purpose, epoch, number, self._rank)
