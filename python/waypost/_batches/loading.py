"""All that depends on the inner workings of torch's `DataLoader`."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader, IterDataPipe, get_worker_info

from waypost._batches.seeding import derive_seeds

# These classes' iterators yield what the loader's arguments say, and no more.
_PLAIN_LOADERS = ("torch.utils.data.dataloader", "torchdata.stateful_dataloader")
_ITERATING = ("__iter__", "_get_iterator")


def private_copy(loader: Any) -> Any:
    """Returns a shallow copy, or raises `TypeError` if its arguments do not tell what it yields."""
    if not isinstance(loader, DataLoader):
        raise TypeError(
            f"Batches takes a torch DataLoader, not {type(loader).__name__}. If that wraps one, "
            "pass the inner loader, and do what the wrapper adds in the loop"
        )
    for kind in type(loader).__mro__:
        if vars(kind).keys() & _ITERATING and not kind.__module__.startswith(_PLAIN_LOADERS):
            raise TypeError(
                f"Batches cannot resume a {type(loader).__name__}, which iterates in a way of its "
                "own. Pass a plain DataLoader with the same arguments, and do what the class adds "
                "in the loop. To keep workers between epochs, use persistent_workers=True"
            )
    if isinstance(loader.dataset, IterDataPipe):
        raise TypeError(
            "Batches cannot resume an IterDataPipe, which the DataLoader shards and seeds in a way "
            "of its own. Use an IterableDataset instead"
        )
    copied = copy.copy(loader)
    copied._iterator = None  # The user's persistent workers must not be kept alive by the copy.
    return copied


def uncollated(batch: Any) -> Any:
    """The `collate_fn` of a private loader, whose dataset gives whole batches."""
    return batch


def _start_worker(worker_init_fn: Callable[[int], object] | None, worker_id: int) -> None:
    """User code looks for its own dataset in the worker's info, which is a frozen object."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.dataset)
    if worker_init_fn is not None:
        worker_init_fn(worker_id)


def private_loader(loader: Any, wrapper: Any, sampler: Any, seed: int, epoch: int) -> Any:
    """A loader with the same workers, over a wrapper that gives whole batches of its `dataset`.

    It keeps the batches in order, whatever `in_order` says, and draws from no global generator.
    """
    # This decides `get_worker_info().seed`, which for persistent workers is the same in all epochs.
    (base_seed,) = derive_seeds(1, (seed, "workers", 0 if loader.persistent_workers else epoch))
    has_workers = loader.num_workers > 0
    device = getattr(loader, "pin_memory_device", "")
    options: dict[str, Any] = {"pin_memory_device": device} if device else {}
    return DataLoader(
        wrapper,
        batch_size=None,
        sampler=sampler,
        collate_fn=uncollated,
        generator=torch.Generator(torch.empty(0).device).manual_seed(base_seed),
        num_workers=loader.num_workers,
        worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
        multiprocessing_context=loader.multiprocessing_context if has_workers else None,
        prefetch_factor=loader.prefetch_factor if has_workers else None,
        persistent_workers=loader.persistent_workers and has_workers,
        timeout=loader.timeout,
        pin_memory=loader.pin_memory,
        **options,
    )
