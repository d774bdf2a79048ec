"""All that depends on the inner workings of Accelerate. Importing this imports no framework.

A prepared loader is what `Accelerator.prepare` returns for a `DataLoader`. It wraps a plain one,
its base, and is of two kinds. A shard loads this process's batches. A dispatcher loads all batches
in the first process, and deals them out. `test_accelerate_adapter.py` checks each name used here.
"""

import functools
import gc
import importlib
import sys
from collections.abc import Iterator
from typing import Any

_LOADERS = "accelerate.data_loader"
_WRAPPERS = (
    ("accelerate.optimizer", "AcceleratedOptimizer", "optimizer"),
    ("accelerate.scheduler", "AcceleratedScheduler", "scheduler"),
)
_PREPARED = {
    "model": "_models",
    "optimizer": "_optimizers",
    "scheduler": "_schedulers",
    "loader": "_dataloaders",
    "registered": "_custom_objects",
}
_PASSES = "_waypost_passes"


def _is_a(obj: object, module: str, name: str) -> bool:
    return issubclass(type(obj), getattr(sys.modules.get(module), name, ()))


def _utilities() -> Any:
    return importlib.import_module("accelerate.utils")


def inside_wrapper(obj: Any) -> Any:
    """The optimizer or scheduler that Accelerate has wrapped. Any other object is returned."""
    for module, name, attribute in _WRAPPERS:
        if _is_a(obj, module, name):
            return inside_wrapper(getattr(obj, attribute))
    return obj


def prepared_objects(accelerator: Any) -> dict[str, list[Any]]:
    """What the accelerator has prepared or registered, by kind and in order."""
    found = {kind: list(getattr(accelerator, name)) for kind, name in _PREPARED.items()}
    return found | {"scaler": [] if accelerator.scaler is None else [accelerator.scaler]}


def ddp_wrappers(models: list[Any]) -> list[Any]:
    """Each model's DDP wrapper, or None. The accelerator keeps none, so this searches the heap."""
    kind = importlib.import_module("torch.nn.parallel").DistributedDataParallel
    wrappers = [each for each in gc.get_objects() if type(each) is kind]
    by_model = {id(getattr(each, "module", None)): each for each in wrappers}
    return [by_model.get(id(model)) for model in models]


def was_step_skipped(accelerator: Any) -> bool:
    return bool(accelerator.optimizer_step_was_skipped)


def set_step_was_skipped(optimizer: Any, was_skipped: bool) -> None:
    optimizer._is_overflow = was_skipped


def is_dispatcher(obj: object) -> bool:
    return _is_a(obj, _LOADERS, "DataLoaderDispatcher")


def is_prepared_loader(obj: object) -> bool:
    return _is_a(obj, _LOADERS, "DataLoaderShard") or is_dispatcher(obj)


def is_seedable_sampler(obj: object) -> bool:
    """Its order follows from its `initial_seed` and the epoch."""
    return _is_a(obj, _LOADERS, "SeedableRandomSampler")


def is_sharded_stream(dataset: object) -> bool:
    """Every process reads the whole of such a dataset, and keeps its share."""
    return _is_a(dataset, _LOADERS, "IterableDatasetShard")


def base_of(loader: Any) -> Any:
    return loader.base_dataloader


def end_early_workers(loader: Any) -> None:
    """A stateful base starts its workers when it is prepared, before a run can protect them."""
    base = base_of(loader)
    if getattr(base, "_initial_iter_for_state_dict", False):
        base.load_state_dict({})


def sharding_of(loader: Any) -> tuple[int, int, bool] | None:
    """A shard's rank, the number of ranks, and whether they split each batch, if it says so."""
    base = base_of(loader)
    for each in (base.batch_sampler, base.sampler, base.dataset):
        if _is_a(each, _LOADERS, "BatchSamplerShard") or is_sharded_stream(each):
            is_split = each.split_batches and not is_sharded_stream(each)
            return each.process_index, each.num_processes, is_split
    return None


def shuffles_by_its_past(loader: Any) -> bool:
    """Whether the order of the next epoch depends on more than the global generators."""
    sampler = loader.get_sampler()
    return getattr(sampler, "generator", None) is not None or hasattr(sampler, "set_epoch")


def agreed_seed(loader: Any, seed: int) -> int:
    """The first process's seed, if the loader has the processes agree whenever an epoch begins."""
    if not vars(loader).get("rng_types"):
        return seed
    return int(_utilities().broadcast_object_list([seed])[0])


def synchronize_generators(loader: Any) -> None:
    if kinds := vars(loader).get("rng_types"):
        _utilities().synchronize_rng_states(kinds, loader.synchronized_generator)


def to_device(shard: Any, batch: Any) -> Any:
    if shard.device is None:
        return batch
    return _utilities().send_to_device(batch, shard.device, non_blocking=shard._non_blocking)


def is_active(loader: Any) -> bool:
    """Whether Accelerate holds that a loop over the loader is under way."""
    return any(each is loader for each in loader.gradient_state.dataloader_references)


def is_skipping_loader_active(accelerator: Any) -> bool:
    """Whether the loop is reading a loader that `skip_first_batches` has made."""
    loader = accelerator.gradient_state.active_dataloader
    if not is_prepared_loader(loader) or delegate_of(loader) is not None:
        return False
    samplers = base_of(loader).batch_sampler, base_of(loader).sampler
    return bool(loader.skip_batches) or any(
        _is_a(one, _LOADERS, "SkipBatchSampler") for one in samplers
    )


def deactivate(loader: Any) -> None:
    while is_active(loader):
        loader.end()


def activate(loader: Any, ends_epoch: bool, remainder: int | None = None) -> None:
    """Makes `accumulate` and `gather_for_metrics` take the next batch to be this loader's."""
    if loader.gradient_state.active_dataloader is not loader or loader.end_of_dataloader:
        deactivate(loader)
        loader.begin()
    loader.end_of_dataloader = ends_epoch
    if remainder is not None:
        loader.remainder = remainder


def is_accumulating(loader: Any) -> bool:
    return not loader.gradient_state.sync_gradients


def dispatching_processes(dispatcher: Any) -> int:
    return int(dispatcher.state.num_processes)


def batches_per_dispatch(dispatcher: Any) -> int:
    """How many batches of the base make one batch for each process."""
    is_one = dispatcher.split_batches or vars(dispatcher).get("submesh_tp")
    return 1 if is_one else dispatching_processes(dispatcher)


def dispatch(
    dispatcher: Any, batches: Iterator[Any], skipped: int
) -> Iterator[tuple[Any, int | None]]:
    """Deals out these batches in place of the base's. Only the first process reads them.

    Yields this process's batches after so many. The last one comes with its remainder, which is
    the number of samples without the padding, and the others with None.
    """
    twin: Any = object.__new__(getattr(type(dispatcher), "_waypost_original", type(dispatcher)))
    vars(twin).update(vars(dispatcher), base_dataloader=batches, skip_batches=skipped)
    vars(twin).update(dict.fromkeys(("begin", "end", "set_epoch"), lambda *_: None))
    twin.reset()
    for batch in twin:
        yield batch, twin.remainder if twin.end_of_dataloader else None


@functools.cache
def _delegating(original: Any) -> type:
    class Delegating(original):  # type: ignore[misc]
        _waypost_original = original

        def __iter__(self) -> Iterator[Any]:
            batches: Iterator[Any] = iter(vars(self)[_PASSES])
            return batches

        def set_epoch(self, epoch: int) -> None:
            vars(self)[_PASSES].set_epoch(epoch)
            super().set_epoch(epoch)

        def state_dict(self) -> Any:
            return vars(self)[_PASSES].state_dict()

        def load_state_dict(self, state_dict: Any) -> None:
            vars(self)[_PASSES].load_state_dict(state_dict)

    Delegating.__name__ = Delegating.__qualname__ = original.__name__
    return Delegating


def delegate(loader: Any, passes: Any) -> None:
    """From now on, a loop over the loader, its epoch and its state dict are those of `passes`."""
    vars(loader)[_PASSES] = passes
    # The loader's own `__class__` is a property that names the base's class, and cannot be set.
    original: Any = type(loader)
    vars(object)["__class__"].__set__(loader, _delegating(original))


def delegate_of(loader: Any) -> Any:
    """What `delegate` was given, or None. A copy of a loader is of the original class again."""
    return vars(loader)[_PASSES] if hasattr(type(loader), "_waypost_original") else None


def old_progress(state: Any) -> tuple[int, bool] | None:
    """How many batches a stateful loader's own state dict counts, and whether its epoch ended."""
    if not isinstance(state, dict):
        return None
    count = state.get("_num_yielded")
    if isinstance(snapshot := state.get("_snapshot"), dict):
        count = snapshot.get("_snapshot_step", 0) + state.get("_steps_since_snapshot", 0)
    return (max(count, 0), bool(state.get("_iterator_finished"))) if type(count) is int else None
