"""Turns tensors, numbers and lists of them into what the notes can hold, and back."""

import base64
import ctypes
from collections.abc import Mapping
from typing import Any

import torch

from waypost._devices.placement import usable_device
from waypost._tracking.modules.fingerprints import readable, to_host

_MOST_BYTES = 4 << 20  # For one model. The notes are text, which is slow to make.
_TENSOR_BYTES = 256  # Each tensor counts as so much more, for the time that it takes.


def _items(value: Any) -> list[Any]:
    return value if type(value) is list else [value]


def unencodable(values: Mapping[str, Any]) -> set[str]:
    """The keys whose values the notes cannot hold. The largest are the first to go."""
    lost, sizes = set(), []
    for key, value in values.items():
        tensors = [each for each in _items(value) if type(each) not in (int, float, bool)]
        if all(type(each) is torch.Tensor and readable(each) is not None for each in tensors):
            sizes.append((sum(each.nbytes + _TENSOR_BYTES for each in tensors), key))
        else:
            lost.add(key)
    total_bytes = 0
    for size_bytes, key in sorted(sizes):
        if (total_bytes := total_bytes + size_bytes) > _MOST_BYTES:
            lost.add(key)
    return lost


def to_json(values: Mapping[str, Any]) -> dict[str, Any]:
    tensors = {
        id(each): each
        for value in values.values()
        for each in _items(value)
        if isinstance(each, torch.Tensor)
    }
    on_host = to_host(tensors)

    def encode(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return [*map(encode, value)] if type(value) is list else value
        data = ctypes.string_at(on_host[id(value)].data_ptr(), value.nbytes)
        return {
            "dtype": str(value.dtype).removeprefix("torch."),
            "shape": [*value.shape],
            "device": str(value.device),
            "bytes": base64.b64encode(data).decode(),
        }

    return {key: encode(value) for key, value in values.items()}


def from_json(value: Any, live: Any, device: Any) -> Any:
    """A tensor goes to the device of `live`, or else to `device` unless it was on the host."""
    if not isinstance(value, dict):
        return [from_json(each, None, device) for each in value] if type(value) is list else value
    data, dtype = bytearray(base64.b64decode(value["bytes"])), getattr(torch, value["dtype"])
    flat = torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)
    if isinstance(live, torch.Tensor):
        device = live.device
    elif value["device"] == "cpu" or not isinstance(device, torch.device):
        device = usable_device(value["device"]) or "cpu"
    return flat.view(value["shape"]).to(device, copy=True)
