"""Which rank writes what. DCP's planner deals out the tensors, anew when their shapes change."""

from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.checkpoint.default_planner import (
    DefaultSavePlanner,
    create_default_local_save_plan,
)
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.tensor import DTensor

from waypost._errors import UsageError, some, warn
from waypost._tracking.base import is_a
from waypost.distributed._flat import KeyPath

Entries = Mapping[str, tuple[KeyPath, Any]]
_SAMPLES = 64
_LOCAL_ADVICE = "pass what belongs to one rank to track_local"


@dataclass(frozen=True)
class Offer:
    """What one rank has."""

    forms: dict[str, tuple[Any, ...]]  # Of its tensors, by key.
    items: list[WriteItem]  # What it could write of them.
    ties: dict[str, str]  # Keys, and the earlier ones whose memory they share.
    samples: dict[str, str]  # Of the values that should be the same on every rank.


@dataclass(frozen=True)
class Duty:
    """What one rank writes of the entries that may be dealt out. Rank 0 writes all others."""

    offsets: dict[str, tuple[int, ...]]  # By key.
    dealt: frozenset[str]  # To any rank. Only rank 0 is told.
    differing: list[str]


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    placements = tensor.placements if isinstance(tensor, DTensor) else None
    return tuple(tensor.shape), tensor.dtype, placements


def _is_dense(tensor: torch.Tensor) -> bool:
    unusual = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout is torch.strided and not unusual


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _place(tensor: torch.Tensor) -> Hashable:
    """Equal for tensors that are tied."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not _is_dense(tensor):
        return id(tensor)
    if tensor.device.type not in ("cpu", "cuda") or tensor.numel() == 0:
        return id(tensor)
    view = (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.data_ptr(), view


def _sample(value: Any) -> str | None:
    if isinstance(value, DTensor):
        return None
    if isinstance(value, torch.Tensor) and _is_dense(value):
        return repr(value.detach().flatten()[:: value.numel() // _SAMPLES + 1].tolist())
    return repr(value) if isinstance(value, int | float) else None


def _chunk_size(item: WriteItem) -> int:
    return 0 if item.tensor_data is None else item.tensor_data.chunk.sizes.numel()


class Planner:
    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._offered: Any = None  # What the last offer followed from.
        self._planned: Any = None  # The same, for the last one that led to a duty.
        self._duty = Duty({}, frozenset(), [])
        self._offers: dict[int, Offer] = {}  # Rank 0 keeps the last of each rank.
        self._warned: set[str] = set()

    @torch.no_grad()
    def offer(self, entries: Entries, first_only: Container[str]) -> Offer | None:
        """None if the last one stands. Of `first_only`, only rank 0's values count."""
        tensors: dict[str, torch.Tensor] = {}
        for key, (_, value) in entries.items():
            if isinstance(value, DTensor):
                tensors[key] = value
            elif isinstance(value, torch.Tensor):
                if is_a(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor"):
                    raise TypeError(f"{key!r} is a ShardedTensor; use FSDP2 or DTensor instead")
                if key not in first_only and _is_dense(value):
                    tensors[key] = value
        forms = {key: _form(tensor) for key, tensor in tensors.items()}
        meshes = [each.device_mesh for each in tensors.values() if isinstance(each, DTensor)]
        self._offered = (forms, meshes)
        if self._offered == self._planned:
            return None
        self._planned = None
        firsts: dict[Hashable, str] = {}
        ties = {
            key: first
            for key, tensor in tensors.items()
            if (first := firsts.setdefault((_place(_local(tensor)), forms[key]), key)) != key
        }
        items = create_default_local_save_plan(tensors, self._rank == 0).items
        # An empty shard may have the offsets of one that is not.
        items = [each for each in items if _chunk_size(each) or not tensors[each.index.fqn].numel()]
        samples = {
            key: sample
            for key, (_, value) in entries.items()
            if self._size > 1 and key not in first_only and (sample := _sample(value)) is not None
        }
        return Offer(forms, items, ties, samples)

    def deal(self, offers: list[Offer | None]) -> list[Duty | None]:
        """On rank 0. None leaves a rank's duty as it is."""
        if all(offer is None for offer in offers):
            return [None] * self._size
        self._offers.update({rank: offer for rank, offer in enumerate(offers) if offer is not None})
        try:
            return list(self._deal([self._offers[rank] for rank in range(self._size)]))
        except (AssertionError, ValueError) as error:
            if isinstance(error, UsageError):
                raise
            raise UsageError(f"the ranks' shards do not make whole tensors: {error}") from error

    def _deal(self, offers: list[Offer]) -> list[Duty]:
        first = offers[0]
        for rank, offer in enumerate(offers):
            keys = {**first.forms, **offer.forms}
            if odd := [key for key in keys if first.forms.get(key) != offer.forms.get(key)]:
                raise UsageError(
                    f"rank 0 and rank {rank} do not both have {some(odd)} in one shape and dtype; "
                    f"{_LOCAL_ADVICE}"
                )
        differing = [
            key
            for key, sample in first.samples.items()
            if any(offer.samples.get(key) != sample for offer in offers)
        ]
        undealt = {*differing, *first.ties}
        plans = [
            # The largest first, which evens out the shares.
            SavePlan(sorted(items, key=_chunk_size, reverse=True))
            for offer in offers
            for items in [[each for each in offer.items if each.index.fqn not in undealt]]
        ]
        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        shares = [
            {item.index.fqn: tuple(item.index.offset or ()) for item in plan.items}
            for plan in planner.create_global_plan(plans)[0]
        ]
        ties = [(key, twin) for key, twin in first.ties.items() if key not in differing]
        for share in shares:
            share.update({key: share[twin] for key, twin in ties if twin in share})
        dealt = frozenset(key for share in shares for key in share)
        return [
            Duty(share, frozenset() if rank else dealt, differing)
            for rank, share in enumerate(shares)
        ]

    def accept(self, duty: Duty | None) -> None:
        self._planned = self._offered
        self._duty = duty or self._duty
        if self._rank == 0 and (new := [k for k in self._duty.differing if k not in self._warned]):
            self._warned.update(new)
            warn(f"the ranks differ in {some(new)}, and only rank 0's is saved; {_LOCAL_ADVICE}")

    @torch.no_grad()
    def items(self, entries: Entries) -> list[tuple[Any, ...]]:
        """What this rank writes, as the core takes it: key, path, value, shape and offsets."""
        items: list[tuple[Any, ...]] = []
        stored: dict[Hashable, torch.Tensor] = {}
        for key, (path, value) in entries.items():
            offsets = self._duty.offsets.get(key)
            if offsets is None and (self._rank > 0 or key in self._duty.dealt):
                continue
            if not isinstance(value, torch.Tensor) or value.is_nested:
                items.append((key, path, value, None, None))
                continue
            local = _local(value)
            local = stored.setdefault(_place(local), local)
            items.append((key, path, local, tuple(value.shape), offsets or (0,) * value.ndim))
        return items
