"""Makes loaded tensors as torch tensors, on the devices that `map_location` asks for."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from waypost import _core
from waypost._codec.arrays import ArrayMaker
from waypost._codec.dtypes import torch_dtype
from waypost._devices.placement import usable_device
from waypost._errors import UsageError, also, warn
from waypost._slots import Role, View

_CPU = torch.device("cpu")
_torch: Any = torch  # The functions by which torch rebuilds tensors have no annotations.


class _Quantized(NamedTuple):
    """A quantized tensor that waits for its parameters."""

    storage: Any
    view: View


def check_map_location(map_location: Any) -> None:
    if isinstance(map_location, str | bytes | torch.device):
        name = map_location.decode() if isinstance(map_location, bytes) else str(map_location)
        if usable_device(name) is None:
            message = f"map_location={name!r} is no device on this machine; try 'cpu'"
            raise also(UsageError, RuntimeError, message)
    elif not (map_location is None or isinstance(map_location, Mapping) or callable(map_location)):
        raise TypeError(
            f"map_location must be a device, a dict or a function, not {map_location!r}"
        )


class TensorMaker(ArrayMaker):
    """Tensors that were saved as NumPy arrays stay arrays."""

    def __init__(self, map_location: Any) -> None:
        super().__init__()
        self._map_location = map_location.decode() if type(map_location) is bytes else map_location
        self._tags: list[str | None] = []
        self._devices: dict[str | None, torch.device] = {}

    def allocate(
        self, allocations: list[Any], mapped: Sequence[_core.Memory | None] | None
    ) -> list[int]:
        addresses = []
        empty = torch.empty
        meta = str(self._map_location) == "meta"
        for number, (code, shape, is_numpy, tag) in enumerate(allocations):
            memory = mapped[number] if mapped else None
            if is_numpy:
                base, address = self._allocate_array(code, shape, memory)
            elif meta:
                base, address = empty(shape, dtype=torch_dtype(code), device="meta"), 0
            elif memory is not None:
                base, address = torch.frombuffer(memory, dtype=torch_dtype(code)).view(shape), 0
            else:
                base = empty(shape, dtype=torch_dtype(code), device=_CPU)
                address = base.data_ptr()
            self._bases.append(base)
            self._tags.append(tag)
            addresses.append(address)
        return addresses

    def finish(self, slots: list[Any]) -> list[Any]:
        if self._map_location is None and not any(self._tags):
            return super().finish(slots)
        viewless: dict[int, torch.device] = {}
        for number, base in enumerate(self._bases):
            if not isinstance(base, torch.Tensor) or base.is_meta:
                continue
            tag = self._tags[number]
            if callable(self._map_location):
                storage = self._map_location(base.untyped_storage(), tag or "cpu")
                if storage is not None:
                    storage = getattr(storage, "_untyped_storage", storage)
                    moved = torch.empty(0, dtype=base.dtype, device=storage.device)
                    self._bases[number] = moved.set_(storage, 0, base.shape, base.stride())
                    continue
            device = self._device_for(tag)
            if device.type in ("lazy", "xla"):  # These have no storages, so views come first.
                viewless[number] = device
            elif device != _CPU:
                self._bases[number] = base.to(device)
        table = super().finish(slots)
        for index, slot in enumerate(slots if viewless else ()):
            target = viewless.get(slot if type(slot) is int else slot[0])
            if target is not None and isinstance(table[index], torch.Tensor):
                table[index] = _moved(table[index], target)
        return table

    def _device_for(self, tag: str | None) -> torch.device:
        if tag not in self._devices:
            name: Any = tag or "cpu"
            if isinstance(self._map_location, Mapping):
                name = self._map_location.get(name, name)
            elif self._map_location is not None and not callable(self._map_location):
                name = self._map_location
            device = usable_device(str(name))
            if device is None:
                warn(
                    f"this machine has no device {str(name)!r}, so its tensors are loaded to the "
                    "CPU; pass map_location to choose"
                )
            self._devices[tag] = device or _CPU
        return self._devices[tag]

    def _view(self, view: View) -> Any:
        base = self._bases[view.storage]
        if not isinstance(base, torch.Tensor):
            return super()._view(view)
        dtype, storage = torch_dtype(view.dtype), base.untyped_storage()
        if view.role == Role.STORAGE:
            width = _torch._utils._element_size(dtype)
            if (
                size_bytes := view.shape[0] * width
            ) != storage.nbytes():  # A slice, from torch 0.3.
                storage = storage[view.offset * width : view.offset * width + size_bytes]
        if view.role == Role.STORAGE or _core.DTYPE_NAMES[view.dtype].startswith("q"):
            typed = _torch.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)
            return typed if view.role == Role.STORAGE else _Quantized(typed, view)
        tensor = torch.empty(0, dtype=dtype, device=base.device)
        tensor.set_(storage, view.offset, view.shape, view.strides)
        tensor = tensor.conj() if view.conjugated else tensor
        tensor = torch._neg_view(tensor) if view.negated else tensor
        requires_grad = view.requires_grad and (dtype.is_floating_point or dtype.is_complex)
        if view.role == Role.PARAMETER:
            return torch.nn.Parameter(tensor, requires_grad)
        return tensor.detach().requires_grad_() if requires_grad else tensor

    def add_traits(self, tensor: Any, quantization: Any, subclass: Any, attributes: Any) -> Any:
        if isinstance(tensor, torch.TypedStorage):
            return tensor._untyped_storage  # A storage's only trait is to have no dtype.
        if isinstance(tensor, _Quantized):
            storage, view = tensor
            tensor = _torch._utils._rebuild_qtensor(
                storage, view.offset, view.shape, view.strides, quantization, False, OrderedDict()
            )
            if view.role == Role.PARAMETER:
                tensor = torch.nn.Parameter(tensor, requires_grad=False)
        if not isinstance(tensor, torch.Tensor) or (subclass is None and attributes is None):
            return tensor
        if subclass is None:
            return _torch._utils._set_obj_state(tensor, attributes)
        return _torch._tensor._rebuild_from_type_v2(lambda: tensor, subclass, (), attributes or {})

    def rebuild_wrapper(self, *args: Any) -> Any:
        """Makes a tensor subclass that has no storage of its own, where `map_location` says."""
        *before, saved_device, requires_grad = args
        tag, moved = str(saved_device), None
        if callable(self._map_location):
            moved = self._map_location(_torch.UntypedStorage(0), tag)
        device = self._device_for(tag) if moved is None else moved.device
        return _torch._utils._rebuild_wrapper_subclass(*before, device, requires_grad)

    def validate(self) -> None:
        _torch._utils._validate_loaded_sparse_tensors()


def _moved(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    moved = tensor.detach().to(device)
    if isinstance(tensor, torch.nn.Parameter):
        return torch.nn.Parameter(moved, tensor.requires_grad)
    return moved.requires_grad_(tensor.requires_grad)
