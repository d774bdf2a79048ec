"""Finds the entries that are to be stored once, and yet differ between the ranks.

Only ranks that hold the same shard of an entry are compared; a plain value is one whole shard.

1. At every save, each rank calls `summarize`. That samples the large parameters and optimizers'
   state, at other places each time, and checksums all other values in full.
2. Rank 0 passes the summaries to `needs_details`. It is true if they disagree, or if a sampled
   tensor has never been compared in full. Otherwise the comparison ends here.
3. Each rank calls `details`, which checksums every byte.
4. Rank 0 passes those to `find_differing`, and each rank passes the result to `accept`.

An entry that has once differed is stored for each rank from then on, and is not compared again.
"""

import math
import pickle
import zlib
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor

from waypost import _core
from waypost._devices.memory import in_memory_order, is_freed, lacks_memory, local_part
from waypost._tracking.base import is_a
from waypost._trees import SCALARS
from waypost.distributed._planning import has_strided_values

_FULL_BYTES = 8 << 20  # Every save compares this much of the trained tensors in full.
_FROZEN_BYTES = 64 << 20  # The same for frozen parameters, which DDP does not keep equal.
_STEP = 1021  # A sample takes one element in so many. A prime does not keep to a matrix's column.
_SHIFT = 631  # This is near the golden section of the step, so successive samples lie far apart.

Checksums = dict[Hashable, dict[str, int]]  # By shard, and then by key.


@dataclass(frozen=True)
class Summary:
    digests: dict[Hashable, int]  # By shard.
    has_unchecked: bool


def _flat(tensor: torch.Tensor) -> torch.Tensor:
    """The values in the order of their memory, which seldom needs a copy."""
    ordered: torch.Tensor = in_memory_order(tensor.detach().resolve_conj().resolve_neg())
    return ordered.reshape(-1)


def _checksum_tensors(
    tensors: Mapping[str, torch.Tensor], sampled: Collection[str] = (), sample_start: int = 0
) -> dict[str, int]:
    rows: dict[str, tuple[int, int, int, int]] = {}
    alive: list[torch.Tensor] = []
    batches: defaultdict[Hashable, dict[str, torch.Tensor]] = defaultdict(dict)
    checksums: dict[str, int] = {}

    def add_row(key: str, tensor: torch.Tensor, start: int, step: int) -> None:
        width, count = tensor.element_size(), tensor.numel() - start
        pieces = (width, -(-count // step), step * width) if step > 1 else (width * count, 1, 0)
        rows[key] = (tensor.data_ptr() + start * width, *pieces)
        alive.append(tensor)

    for key, tensor in tensors.items():
        start, step = (sample_start, _STEP) if key in sampled else (0, 1)
        if tensor.is_cpu and tensor.is_contiguous() and not (tensor.is_conj() or tensor.is_neg()):
            add_row(key, tensor, start, step)
        elif tensor.is_cpu or tensor.nbytes // step > _FULL_BYTES // 64:
            checksums |= _checksum_tensors({key: _flat(tensor)[start::step].cpu().contiguous()})
        else:  # Each copy from a device has a fixed cost, so small ones go together.
            batches[tensor.device, tensor.dtype][key] = _flat(tensor)[start::step]
    for batch in batches.values():
        parts = torch.cat(list(batch.values())).cpu().split_with_sizes([*map(len, batch.values())])
        for key, part in zip(batch, parts, strict=True):
            add_row(key, part, 0, 1)
    return checksums | dict(zip(rows, _core.checksum_memory(list(rows.values())), strict=True))


def _as_tensor(value: Any) -> torch.Tensor | None:
    """The value as a plain tensor, if that takes no copy."""
    if type(value) in (torch.Tensor, torch.nn.Parameter):
        return value if has_strided_values(value) and not lacks_memory(value) else None
    if is_a(value, "numpy", "ndarray") and value.flags.carray and not value.dtype.hasobject:
        is_plain = value.size > 0 and type(value).__name__ in ("ndarray", "memmap")
        return torch.from_numpy(value.reshape(-1).view("uint8")) if is_plain else None
    return _as_tensor(local_part(value)) if isinstance(value, DTensor) else None


class _Checksummer(pickle.Pickler):
    """Pickles into a checksum. Tensors count by their values, and not by their device."""

    def __init__(self) -> None:
        self.checksum = 0
        super().__init__(self, protocol=5)

    def write(self, data: Any) -> None:
        self.checksum = zlib.crc32(pickle.PickleBuffer(data).raw(), self.checksum)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, torch.Tensor) and is_freed(obj):
            return tuple, ()  # The save goes on to refuse it by name.
        if isinstance(obj, torch.TypedStorage):
            return tuple, ([obj.dtype, obj._untyped_storage],)
        if isinstance(obj, torch.UntypedStorage):  # torch's own pickle would hold its address.
            obj = torch.empty(0, dtype=torch.uint8, device=obj.device).set_(obj)
        if (tensor := _as_tensor(obj)) is None:
            return NotImplemented
        return tuple, ([*obj.shape, _checksum_tensors({"": tensor})[""]],)


def _checksum_value(value: Any) -> int:
    if type(value) in SCALARS and type(value) is not int:
        return zlib.crc32(value if type(value) is bytes else ascii(value).encode())
    if isinstance(value, set | frozenset):  # Its order differs from one process to the next.
        value = sorted(map(_checksum_value, value))
    try:
        (checksummer := _Checksummer()).dump(value)
    except Exception:
        return 0  # The save goes on to refuse it by name.
    return checksummer.checksum


def _shard_of(tensor: DTensor, layout_name: str) -> Hashable:
    """A value that is equal on the ranks that hold this shard, or None if no other rank does."""
    mesh, place = tensor.device_mesh, tensor.device_mesh.get_coordinate()
    split = [axis for axis, each in enumerate(tensor.placements) if not each.is_replicate()]
    if place is None or math.prod(map(mesh.size, split)) == dist.get_world_size():
        return None
    return layout_name, *(place[axis] for axis in split)


def _beyond(
    budget_bytes: int, keys: Iterable[str], tensors: Mapping[str, torch.Tensor]
) -> set[str]:
    """Those of the keys that do not fit into the budget, if the smallest tensors go first."""
    beyond, total_bytes = set(), 0
    for size_bytes, key in sorted((tensors[key].nbytes, key) for key in keys if key in tensors):
        if (total_bytes := total_bytes + size_bytes) > budget_bytes and tensors[
            key
        ].numel() > _STEP:
            beyond.add(key)
    return beyond


class Comparer:
    def __init__(self) -> None:
        self.differing: set[str] = set()  # Keys, and the names of objects whose outlines differ.
        self._checked: set[str] = set()  # The keys that were once compared in full.
        self._sample_start = 0

    def move_sample(self) -> None:
        """Call it once all ranks have summarized, so that a failure on one leaves them in step."""
        self._sample_start = (self._sample_start + _SHIFT) % _STEP

    def _checksums(
        self, values: Mapping[str, Any], trained: Iterable[str] = (), frozen: Iterable[str] = ()
    ) -> tuple[Checksums, set[str]]:
        """Returns the checksums, and the keys that were only sampled."""
        found: Checksums = defaultdict(dict)
        tensors: dict[str, torch.Tensor] = {}
        shards: dict[str, Hashable] = {}
        by_layout: dict[Hashable, Hashable] = {}
        for key, value in values.items():
            if key in self.differing or key.partition(".")[0] in self.differing:
                continue
            if isinstance(value, DTensor):
                if (layout := (id(value.device_mesh), value.placements)) not in by_layout:
                    by_layout[layout] = _shard_of(value, layout_name=key)
                shards[key] = by_layout[layout]
                if shards[key] is None:
                    continue
            if (tensor := _as_tensor(value)) is not None:
                tensors[key] = tensor
            else:
                found[shards.get(key, ())][key] = _checksum_value(value)
        sampled = _beyond(_FULL_BYTES, trained, tensors) | _beyond(_FROZEN_BYTES, frozen, tensors)
        for key, checksum in _checksum_tensors(tensors, sampled, self._sample_start).items():
            found[shards.get(key, ())][key] = hash((checksum, *values[key].shape))
        return dict(found), sampled

    def summarize(self, values: Mapping[str, Any], trained: set[str], frozen: set[str]) -> Summary:
        """Only the keys in `trained` and `frozen` may be sampled."""
        checksums, sampled = self._checksums(values, trained, frozen)
        digests = {
            shard: zlib.crc32(ascii(sorted(by_key.items())).encode())
            for shard, by_key in {(): {}, **checksums}.items()
        }
        return Summary(digests, not sampled <= self._checked)

    def details(self, values: Mapping[str, Any]) -> Checksums:
        return self._checksums(values)[0]

    def accept(self, compared: Iterable[str], differing: Iterable[str]) -> None:
        self._checked = set(compared)
        self.differing.update(differing)


def needs_details(summaries: list[Summary]) -> bool:
    pairs = {pair for summary in summaries for pair in summary.digests.items()}
    return len(pairs) > len(dict(pairs)) or any(each.has_unchecked for each in summaries)


def find_differing(details: list[Checksums]) -> list[str]:
    """An object's name stands for all of its keys, if one of them is missing on some rank."""
    firsts: Checksums = {}
    differing: dict[str, None] = {}
    for checksums in details:
        for shard, theirs in {(): {}, **checksums}.items():
            first = firsts.setdefault(shard, theirs)
            for key in {**first, **theirs}:
                if key not in first or key not in theirs:
                    differing[key.partition(".")[0]] = None
                elif first[key] != theirs[key]:
                    differing[key] = None
    return list(differing)
