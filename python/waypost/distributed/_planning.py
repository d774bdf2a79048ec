"""Decides which rank writes what. The plan is made anew only when the tensors' shapes change.

1. Each rank calls `offer`, which describes the tensors that it could write.
2. Rank 0 passes all the offers to `assign`, where DCP's planner shares the tensors out.
3. Each rank passes its assignment to `accept`, and writes what `items` returns.
"""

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

from waypost import _core
from waypost._errors import UsageError, some, warn
from waypost._tracking.base import is_a
from waypost._trees import KeyPath
from waypost.distributed._layouts import block_of

Entries = Mapping[str, tuple[KeyPath, Any]]
_SAMPLES = 64
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_LOCAL_ADVICE = "pass what belongs to one rank to track_local"


@dataclass(frozen=True)
class Offer:
    """What one rank has."""

    forms: dict[str, tuple[Any, ...]]  # Each tensor's shape, dtype and placements.
    items: list[WriteItem]  # The parts of those tensors that the rank could write.
    ties: dict[str, str]  # Keys, and the earlier ones whose memory they share.
    # Each entry's shard, if any, and a sample of its values. Ranks with one shard should agree.
    samples: dict[str, tuple[Any, str]]


@dataclass(frozen=True)
class Assignment:
    """The tensors that one rank writes. Rank 0 also writes every entry that no rank is assigned."""

    offsets: dict[str, tuple[int, ...]]  # By key.
    assigned: frozenset[str]  # The keys of all ranks. It is empty except on rank 0.
    differing: list[str]


def _form(tensor: torch.Tensor) -> tuple[Any, ...]:
    placements = tensor.placements if isinstance(tensor, DTensor) else None
    return tensor.shape, tensor.dtype, placements


def _is_dense(tensor: torch.Tensor) -> bool:
    unusual = tensor.is_quantized or tensor.is_nested or tensor.is_meta
    return tensor.layout is torch.strided and not unusual


def _local(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def _place(tensor: torch.Tensor) -> Hashable:
    """A value that is equal for tensors that are tied."""
    if type(tensor) not in _PLAIN or not _is_dense(tensor):
        return id(tensor)
    if not (tensor.is_cpu or tensor.is_cuda) or tensor.numel() == 0:
        return id(tensor)
    view = (tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg())
    return tensor.device, tensor.data_ptr(), view


def _sample(value: Any, depth: int = 0) -> str:
    """Some of a value, as text. It is empty for types whose equal values may print differently."""
    if isinstance(value, torch.Tensor):
        if not _is_dense(local := _local(value).detach()):
            return ""
        return repr(local.flatten()[:: local.numel() // _SAMPLES + 1].tolist())
    if is_a(value, "numpy", "ndarray") and not value.dtype.hasobject:
        return repr(value.flat[:: value.size // _SAMPLES + 1].tolist())
    if isinstance(value, list | tuple) and depth < 2:
        chosen = value[:: len(value) // _SAMPLES + 1]
        return repr((len(value), [_sample(each, depth + 1) for each in chosen]))
    is_number = isinstance(value, int | float) or is_a(value, "numpy", "number")
    return repr(value) if is_number else ""


def _shard_of(key: str, tensor: DTensor) -> Hashable:
    """Returns which shard this rank holds. Refuses a shard that a resume could not restore."""
    if any(each.is_partial() for each in tensor.placements):
        raise UsageError(
            f"{key!r} is a DTensor that is not yet reduced over the ranks ({tensor.placements}); "
            "save its full_tensor(), or redistribute it"
        )
    held, (offsets, placed) = _local(tensor).shape, block_of(tensor)
    if list(held) != placed and (held.numel() or (placed and all(placed))):
        raise UsageError(
            f"the shard of {key!r} has shape {tuple(held)}, but its placements give this rank "
            f"{tuple(placed)}; split it as torch.chunk does, or {_LOCAL_ADVICE}"
        )
    return tuple(offsets), tuple(held)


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


def _differing(offers: list[Offer]) -> list[str]:
    def differs(key: str) -> bool:
        seen = {offer.samples.get(key, (None, None)) for offer in offers}
        return len(seen) > len({shard for shard, _ in seen})

    return list(filter(differs, dict.fromkeys(key for each in offers for key in each.samples)))


class Planner:
    def __init__(self, rank: int, size: int) -> None:
        self._rank, self._size = rank, size
        self._offered: Any = None  # The forms and shards behind the last offer.
        self._planned: Any = None  # Those behind the last offer that was accepted.
        self._assignment = Assignment({}, frozenset(), [])
        self._offers: dict[int, Offer] = {}  # Rank 0 keeps the last of each rank.
        self._warned: set[str] = set()

    @torch.no_grad()
    def offer(self, entries: Entries, first_only: Container[str]) -> Offer | None:
        """Returns None if the last offer still holds. Only rank 0 saves `first_only`."""
        tensors: dict[str, torch.Tensor] = {}
        shards = []
        for key, (_, value) in entries.items():
            if type(value) in _PLAIN:  # This usual case is first, since every save waits for it.
                if key not in first_only and _is_dense(value):
                    tensors[key] = value
            elif isinstance(value, DTensor):
                tensors[key] = value
                shards.append((value.device_mesh, _local(value).shape))
            elif isinstance(value, torch.Tensor):
                if is_a(value, "torch.distributed._shard.sharded_tensor", "ShardedTensor"):
                    raise TypeError(f"{key!r} is a ShardedTensor; use FSDP2 or DTensor instead")
                if key not in first_only and _is_dense(value):
                    tensors[key] = value
        forms = {key: _form(tensor) for key, tensor in tensors.items()}
        self._offered = (forms, shards)
        if self._offered == self._planned:
            return None
        self._planned = None
        firsts: dict[Hashable, str] = {}
        ties = {
            key: first
            for key, tensor in tensors.items()
            if (first := firsts.setdefault((_place(_local(tensor)), forms[key]), key)) != key
        }
        places = {k: _shard_of(k, each) for k, each in tensors.items() if isinstance(each, DTensor)}
        items = create_default_local_save_plan(tensors, self._rank == 0).items
        # An empty shard may have the offsets of one that is not.
        items = [each for each in items if _chunk_size(each) or not tensors[each.index.fqn].numel()]
        samples = {
            key: (places.get(key), _sample(value))
            for key, (_, value) in entries.items()
            if self._size > 1 and key not in first_only
        }
        return Offer(forms, items, ties, samples)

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
                    f"{_LOCAL_ADVICE}"
                )
        differing = _differing(offers)
        # Where the ranks differ, rank 0 writes its value, unless that is only a DTensor's shard.
        whole = {key for key in differing if first.samples.get(key, (None,))[0] is None}
        unassigned = {*whole, *first.ties}
        plans = [
            # Taking the largest first evens out the shares.
            SavePlan(sorted(items, key=_chunk_size, reverse=True))
            for offer in offers
            for items in [[each for each in offer.items if each.index.fqn not in unassigned]]
        ]
        planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        shares = [
            {item.index.fqn: tuple(item.index.offset or ()) for item in plan.items}
            for plan in planner.create_global_plan(plans)[0]
        ]
        ties = [(key, twin) for key, twin in first.ties.items() if key not in whole]
        for share in shares:
            share.update({key: share[twin] for key, twin in ties if twin in share})
        assigned = frozenset(key for share in shares for key in share)
        return [
            Assignment(share, frozenset() if rank else assigned, differing)
            for rank, share in enumerate(shares)
        ]

    def accept(self, assignment: Assignment | None) -> None:
        self._planned = self._offered
        self._assignment = assignment or self._assignment
        if self._rank == 0 and (
            new := [k for k in self._assignment.differing if k not in self._warned]
        ):
            self._warned.update(new)
            warn(f"the ranks differ in {some(new)}, and only one rank's is saved; {_LOCAL_ADVICE}")

    @torch.no_grad()
    def items(self, entries: Entries) -> list[tuple[Any, ...]]:
        """What this rank writes, as the core takes it: key, path, value, shape and offsets."""
        items: list[tuple[Any, ...]] = []
        stored: dict[Hashable, torch.Tensor] = {}
        for key, (path, value) in entries.items():
            offsets = self._assignment.offsets.get(key)
            if offsets is None and (self._rank > 0 or key in self._assignment.assigned):
                continue
            if not isinstance(value, torch.Tensor) or value.is_nested:
                items.append((key, path, value, None, None))
                continue
            local = _local(value)
            local = stored.setdefault(_place(local), local)
            items.append((key, path, local, tuple(value.shape), offsets or (0,) * value.ndim))
        return items
