"""Cheap evidence of a tensor's values, which is the same on every device.

A sample is a checksum of 16 short pieces, or of the whole of a small tensor. It costs about a
microsecond on the host. A total is a sum over all bytes, which reads the tensor once where it lies.
Each function waits for a device once for each dtype, however many tensors it is given.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import Any

import torch

from waypost import _core
from waypost._devices.memory import lacks_memory

_PIECES, _PIECE_ITEMS = 16, 16
_WHOLE_ITEMS = 1024  # A tensor of up to so many elements is sampled whole.
_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def readable(tensor: Any) -> Any:
    """A plain tensor with the values that this process holds, or None if there is none."""
    if type(tensor) not in _ORDINARY:
        if not isinstance(tensor, torch.Tensor) or torch.nn.parameter.is_lazy(tensor):
            return None
        if hasattr(tensor, "__tensor_flatten__"):  # A DTensor, or a quantized weight.
            return readable(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
        if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            return None
        tensor = tensor.as_subclass(torch.Tensor)
    is_odd = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return None if is_odd or tensor.layout is not torch.strided or lacks_memory(tensor) else tensor


def to_host(tensors: Mapping[Any, Any]) -> dict[Any, Any]:
    """The values as flat tensors on the host. Those from one device travel together."""
    flat = {key: each.detach().resolve_conj().reshape(-1) for key, each in tensors.items()}
    batches: defaultdict[Hashable, dict[Any, Any]] = defaultdict(dict)
    for key, each in flat.items():
        if not each.is_cpu:
            batches[each.device, each.dtype][key] = each
    for batch in batches.values():
        parts = torch.cat([*batch.values()]).cpu().split_with_sizes([*map(len, batch.values())])
        flat.update(zip(batch, parts, strict=True))
    return {key: each.resolve_neg().contiguous() for key, each in flat.items()}


def samples(tensors: Mapping[str, Any]) -> dict[str, int]:
    """Takes tensors from `readable`."""
    rows: dict[str, tuple[int, int, int, int]] = {}
    batches: defaultdict[Hashable, dict[str, Any]] = defaultdict(dict)
    for key, tensor in tensors.items():
        count, width = tensor.numel(), tensor.element_size()
        pieces, items, step = 1, count, 0
        if count > _WHOLE_ITEMS:  # The first piece starts the tensor, and the last about ends it.
            pieces, items, step = _PIECES, _PIECE_ITEMS, (count - _PIECE_ITEMS) // (_PIECES - 1)
        if tensor.is_cpu and tensor.is_contiguous():
            rows[key] = (tensor.data_ptr(), items * width, pieces, step * width)
        else:
            batches[tensor.device, tensor.dtype, pieces][key] = _pieces(tensor, pieces, items, step)
    alive = []
    for batch in batches.values():
        alive.append(joined := torch.cat([*batch.values()]).cpu().contiguous())
        address = joined.data_ptr()
        for key, each in batch.items():
            rows[key] = (address, each.nbytes, 1, 0)
            address += each.nbytes
    return dict(zip(rows, _core.checksum_memory([*rows.values()]), strict=True))


def _pieces(tensor: Any, pieces: int, items: int, step: int) -> Any:
    tensor = tensor.detach()
    if pieces == 1:
        return tensor.reshape(-1)
    if tensor.is_contiguous():
        return tensor.as_strided((pieces, items), (step, 1))
    starts = torch.arange(0, pieces * step, step, device=tensor.device)
    places = starts[:, None] + torch.arange(items, device=tensor.device)
    return (
        tensor.view(_INTEGERS.get(tensor.element_size(), tensor.dtype))
        .take(places)
        .view(tensor.dtype)
    )


def totals(tensors: Mapping[str, Any]) -> dict[str, int]:
    """Takes tensors from `readable`. Integers add up alike in any order, unlike floats."""
    sums = {}
    for key, tensor in tensors.items():
        data = tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8)
        if data.storage_offset() % 8:
            data = data.clone()
        whole = len(data) // 8 * 8
        sums[key] = data[whole:].sum()
        if whole:
            sums[key] += data[:whole].view(torch.int64).sum()
    return {key: int(each) for key, each in to_host(sums).items()}
