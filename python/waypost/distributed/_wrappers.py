"""What a run must know of FSDP1 and `ZeroRedundancyOptimizer`, whose shards are plain tensors."""

from collections.abc import Iterable
from typing import Any

from waypost._errors import UsageError
from waypost._tracking.base import Tracked, is_a, is_module, is_optimizer, is_zero
from waypost._tracking.modules import all_modules


def _is_fsdp1(module: object) -> bool:
    return is_a(module, "torch.distributed.fsdp", "FullyShardedDataParallel")


def _fsdp1_units(tracked: Tracked) -> list[Any]:
    return list(filter(_is_fsdp1, all_modules(tracked.obj))) if is_module(tracked.obj) else []


def fsdp1_optimizers(everything: list[Any]) -> list[Tracked]:
    """The optimizers that step shards of FSDP1. Only the same rank can use their state again."""
    found = [
        each
        for each in everything
        if is_optimizer(each.obj)
        and any(getattr(parameter, "_fsdp_flattened", False) for parameter in each.parameters())
    ]
    units = [unit for each in everything for unit in _fsdp1_units(each)] if found else []
    is_whole = units and all(unit.sharding_strategy.name == "NO_SHARD" for unit in units)
    return [] if is_whole else found


def _gives_one_state_dict(unit: Any) -> bool:
    """Whether every rank gets the whole of each tensor, or a DTensor."""
    config = unit._state_dict_config
    if unit._state_dict_type.name == "FULL_STATE_DICT":
        return not config.rank0_only or unit.world_size == 1
    return bool(getattr(config, "_use_dtensor", False))


def refuse_unrestorable(added: Iterable[Tracked]) -> None:
    for each in added:
        if is_zero(each.obj) and each.obj._overlap_with_ddp:
            raise UsageError(
                f"cannot track {each.path!r}: with overlap_with_ddp=True it has no state to "
                "restore until training has begun. Build it with overlap_with_ddp=False"
            )
        if not all(map(_gives_one_state_dict, _fsdp1_units(each))):
            raise UsageError(
                f"cannot track {each.path!r}: its state_dict() gives ShardedTensors, or is empty "
                "on some ranks. Leave FSDP's set_state_dict_type at its default, which is "
                "FULL_STATE_DICT with rank0_only=False"
            )
