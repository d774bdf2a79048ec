"""Decides which rank writes what. The plan is made anew only when the tensors' shapes change.

1. Each rank calls `offer`, which describes the tensors that it could write.
2. Rank 0 passes all the offers to `assign`, where DCP's planner shares the tensors out.
3. Each rank passes its assignment to `accept`, and writes what `items` returns.
"""

import copy
from collections.abc import Container, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import (
    DefaultSavePlanner,
    create_default_local_save_plan,
)
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.tensor import DTensor

from waypost import _core
from waypost._devices.memory import local_part
from waypost._devices.seam import has_address
from waypost._errors import UsageError, some
from waypost._tracking.base import is_a
from waypost.distributed._flat import Captured, Scattered, join_scattered, scattered_in
from waypost.distributed._layouts import block_of

_PLAIN = (torch.Tensor, torch.nn.Parameter)
LOCAL_ADVICE = "pass the whole object, with any optimizer of it, to track_local in place of track"


@dataclass(frozen=True)
class Offer:
    """What one rank has."""

    forms: dict[str, tuple[Any, ...]]  # Each tensor's shape, dtype and placements.
    items: list[WriteItem]  # The parts of those tensors that the rank could write.
    ties: dict[str, str]  # Keys, and the earlier ones whose memory they share.
    scattered: Scattered


@dataclass(frozen=True)
class Assignment:
    """The tensors that one rank writes. Rank 0 also writes every entry that no rank is assigned."""

    offsets: dict[str, tuple[int, ...]]  # By key.
    # These two are of all ranks together. They are empty except on rank 0.
    assigned: frozenset[str]
    scattered: Scattered


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    placements = tensor.placements if isinstance(tensor, DTensor) else None
    return tensor.shape, tensor.dtype, placements


def has_strided_values(tensor: torch.Tensor) -> bool:
    unusual = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout is torch.strided and not unusual


def _place(tensor: torch.Tensor) -> Hashable:
    """A value that is equal for tensors that are tied."""
    if type(tensor) not in _PLAIN or not has_strided_values(tensor):
        return id(tensor)
    if not has_address(tensor) or tensor.numel() == 0:
        return id(tensor)
    view = (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.data_ptr(), view


def _check_shard(key: str, tensor: DTensor) -> None:
    """Refuses a shard that a resume could not restore."""
    if any(each.is_partial() for each in tensor.placements):
        raise UsageError(
            f"{key!r} is a DTensor that is not yet reduced over the ranks ({tensor.placements}); "
            "save its full_tensor(), or redistribute it"
        )
    held, (_, placed) = local_part(tensor).shape, block_of(tensor)
    if list(held) != placed and (held.numel() or (placed and all(placed))):
        raise UsageError(
            f"the shard of {key!r} has shape {tuple(held)}, but its placements give this rank "
            f"{tuple(placed)}; split it as torch.chunk does, or {LOCAL_ADVICE}"
        )


def refuse_nested_shards(snapshot: _core.Snapshot, own_key: str) -> None:
    """A DTensor inside a value that rank 0 stores whole would lose the other ranks' shards."""
    for name, key in snapshot.suspects(set()):
        is_dtensor = name == f"{DTensor.__module__}.{DTensor.__qualname__}"
        if is_dtensor and not key.startswith(own_key + "."):
            raise UsageError(
                f"cannot save {key!r}: it holds a DTensor inside a tuple or an object, where "
                "only rank 0's shard would be stored. Keep DTensors in dicts and lists"
            )


def _chunk_size(item: WriteItem) -> int:
    return 0 if item.tensor_data is None else item.tensor_data.chunk.sizes.numel()


class Planner:
    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._offered: Any = None  # The forms and shards behind the last offer.
        self._planned: Any = None  # Those behind the last offer that was accepted.
        self._assignment = Assignment({}, frozenset(), {})
        self._offers: dict[int, Offer] = {}  # Rank 0 keeps the last of each rank.

    @torch.no_grad()
    def offer(self, captured: Captured) -> Offer | None:
        """Returns None if the last offer still holds."""
        undealt = captured.extra | captured.buffers | captured.sole
        tensors: dict[str, torch.Tensor] = {}
        shards = []
        for key, (_, value) in captured.shared.items():
            if type(value) in _PLAIN:  # This usual case is first, since every save waits for it.
                if key not in undealt and has_strided_values(value):
                    tensors[key] = value
            elif isinstance(value, DTensor):
                tensors[key] = value
                shards.append((value.device_mesh, local_part(value).shape))
            elif isinstance(value, torch.Tensor):
                if is_a(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor"):
                    raise TypeError(f"{key!r} is a ShardedTensor; use FSDP2 or DTensor instead")
                if key not in undealt and has_strided_values(value):
                    tensors[key] = value
        forms = {key: _form(tensor) for key, tensor in tensors.items()}
        self._offered = (forms, shards, captured.sole)
        if self._offered == self._planned:
            return None
        self._planned = None
        firsts: dict[Hashable, str] = {}
        ties = {
            key: first
            for key, tensor in tensors.items()
            if (first := firsts.setdefault((_place(local_part(tensor)), forms[key]), key)) != key
        }
        for key, tensor in tensors.items():
            if isinstance(tensor, DTensor):
                _check_shard(key, tensor)
        items = create_default_local_save_plan(tensors, self._rank == 0).items
        # An empty shard may have the offsets of one that is not.
        items = [each for each in items if _chunk_size(each) or not tensors[each.index.fqn].numel()]
        scattered = copy.deepcopy(scattered_in(captured.outline, captured.scattered))
        return Offer(forms, items, ties, scattered)

    def assign(self, offers: list[Offer | None]) -> list[Assignment | None]:
        """Runs on rank 0. None leaves a rank's assignment as it is."""
        if all(offer is None for offer in offers):
            return [None] * self._size
        self._offers.update({rank: offer for rank, offer in enumerate(offers) if offer is not None})
        try:
            return list(self._assign([self._offers[rank] for rank in range(self._size)]))
        except (AssertionError, ValueError) as error:
            if isinstance(error, UsageError):
                raise
            raise UsageError(f"the ranks' shards do not make whole tensors: {error}") from error

    def _assign(self, offers: list[Offer]) -> list[Assignment]:
        first = offers[0]
        for rank, offer in enumerate(offers):
            keys = {**first.forms, **offer.forms}
            if odd := [key for key in keys if first.forms.get(key) != offer.forms.get(key)]:
                raise UsageError(
                    f"rank 0 and rank {rank} do not both have {some(odd)} in one shape and dtype; "
                    f"{LOCAL_ADVICE}"
                )
        plans = [
            # Taking the largest first evens out the shares.
            SavePlan(sorted(items, key=_chunk_size, reverse=True))
            for offer in offers
            for items in [[each for each in offer.items if each.index.fqn not in first.ties]]
        ]
        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        shares = [
            {item.index.fqn: tuple(item.index.offset or ()) for item in plan.items}
            for plan in planner.create_global_plan(plans)[0]
        ]
        for share in shares:
            share.update({key: share[twin] for key, twin in first.ties.items() if twin in share})
        assigned = frozenset(key for share in shares for key in share)
        scattered = join_scattered([offer.scattered for offer in offers])
        return [
            Assignment(share, frozenset(), {}) if rank else Assignment(share, assigned, scattered)
            for rank, share in enumerate(shares)
        ]

    def accept(self, assignment: Assignment | None) -> None:
        self._planned = self._offered
        self._assignment = assignment or self._assignment

    def outline(self, captured: Captured) -> dict[str, Any] | None:
        """Rank 0's outline, with the other ranks' scattered items put in. The others have none."""
        if self._rank > 0:
            return None
        for path, items in scattered_in(captured.outline, self._assignment.scattered).items():
            items.clear()
            items.update(self._assignment.scattered[path])
        return captured.outline

    @torch.no_grad()
    def items(self, captured: Captured, differing: Container[str]) -> list[tuple[Any, ...]]:
        """What this rank writes, as the core takes it: key, path, value, shape and offsets.

        Where the ranks differ, rank 0 writes its value, unless that is only a DTensor's shard.
        """
        items: list[tuple[Any, ...]] = []
        stored: dict[Hashable, torch.Tensor] = {}
        for key, (path, value) in captured.shared.items():
            offsets = self._assignment.offsets.get(key)
            if (key in differing or path[0] in differing) and not isinstance(value, DTensor):
                is_ours = self._rank == 0
            else:
                is_left = self._rank == 0 and key not in self._assignment.assigned
                is_ours = offsets is not None or is_left
            if not is_ours and key not in captured.sole:
                continue
            if not isinstance(value, torch.Tensor) or value.is_nested:
                items.append((key, path, value, None, None))
                continue
            local = local_part(value)
            local = stored.setdefault(_place(local), local)
            items.append((key, path, local, tuple(value.shape), offsets or (0,) * value.ndim))
        return items
