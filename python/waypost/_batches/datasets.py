"""What map-style and iterable datasets have in common."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.utils.data import ChainDataset, ConcatDataset, Subset

from waypost._batches.seeding import global_generators, preserved, seed_all


def _has_shuffle_buffer(dataset: Any) -> bool:
    """Whether this is a stream of Hugging Face's, whose `state_dict` leaves that buffer out."""
    stages = [getattr(dataset, "_ex_iterable", None)]
    for stage in filter(None, stages):  # The list grows, from the last stage to the sources.
        if hasattr(stage, "buffer_size"):
            return True
        stages += [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return False


def has_state(dataset: Any) -> bool:
    """Whether a `state_dict` says how the data goes on. A module's holds only weights."""
    methods = (getattr(dataset, name, None) for name in ("state_dict", "load_state_dict"))
    if not all(map(callable, methods)) or isinstance(dataset, torch.nn.Module):
        return False
    return not _has_shuffle_buffer(dataset)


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
