"""Makes loaded tensors as torch tensors, on the devices that `map_location` asks for."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from waypost import _core
from waypost._codec.arrays import ArrayMaker
from waypost._codec.dtypes import torch_dtype
from waypost._devices import uploads
from waypost._devices.placement import usable_device
from waypost._devices.seam import STREAMED_TYPES
from waypost._errors import UsageError, also, warn
from waypost._slots import Role, View

_CPU = torch.device("cpu")
_VIEWLESS_TYPES = ("lazy", "xla")  # These have no storages, so views are taken on the host.
_BATCH_BYTES = 32 << 20  # Storages that pass through the host are read about this much at a time.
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

    def __init__(self, map_location: Any, slots: list[Any] | None = None) -> None:
        """Without `slots`, all storages are read to the host before any is moved."""
        super().__init__()
        self._map_location = map_location.decode() if type(map_location) is bytes else map_location
        self._slots = slots
        self._devices: dict[str | None, torch.device] = {}
        # These three are by storage number. The first has the tags of those that may have to move.
        self._unplaced: dict[int, str | None] = {}
        self._to_upload: dict[int, Any] = {}
        self._in_batches: dict[int, Any] = {}  # A meta tensor stands for each.

    def allocate(
        self,
        allocations: list[Any],
        mapped: Sequence[_core.Memory | None] | None,
        homes: Mapping[int, Any],
    ) -> list[int]:
        addresses = []
        empty, target = torch.empty, str(self._map_location)
        may_move = target != "cpu" and (target != "None" or any(each[3] for each in allocations))
        viewed = {each[0] for each in self._slots or () if type(each) is tuple} if may_move else ()
        for number, (code, shape, is_numpy, tag) in enumerate(allocations):
            memory, address = mapped[number] if mapped else None, 0
            if number in homes:
                base = homes[number] if is_numpy else homes[number].detach()
            elif is_numpy:
                base, address = self._allocate_array(code, shape, memory)
            elif target == "meta":
                base = empty(shape, dtype=torch_dtype(code), device="meta")
            elif memory is not None:
                base = torch.frombuffer(memory, dtype=torch_dtype(code)).view(shape)
                self._unplaced |= {number: tag} if may_move else {}
            elif may_move:
                base = self._allocate_to_move(number, code, shape, tag, number in viewed)
                address = base.data_ptr() if base.is_cpu else 0
            else:
                base = empty(shape, dtype=torch_dtype(code), device=_CPU)
                address = base.data_ptr()
            self._bases.append(base)
            addresses.append(address)
        return addresses

    def _allocate_to_move(
        self, number: int, code: int, shape: tuple[int, ...], tag: str | None, is_viewed: bool
    ) -> Any:
        device = None if callable(self._map_location) else self._device_for(tag)
        needs_views_first = is_viewed and device is not None and device.type in _VIEWLESS_TYPES
        is_later = self._slots is not None and device != _CPU and all(shape)
        if is_later and device is not None and device.type in STREAMED_TYPES:
            self._to_upload[number] = torch.empty(shape, dtype=torch_dtype(code), device=device)
            return self._to_upload[number]
        self._unplaced[number] = tag
        if is_later and not needs_views_first:
            self._in_batches[number] = torch.empty(shape, dtype=torch_dtype(code), device="meta")
            return self._in_batches[number]
        return torch.empty(shape, dtype=torch_dtype(code), device=_CPU)

    def left_for_later(self) -> list[int]:
        return [*self._to_upload, *self._in_batches]

    def read_later(self, read_parts: uploads.ReadParts) -> None:
        if self._to_upload:
            uploads.read_into(self._to_upload, read_parts)
        batch: dict[int, Any] = {}
        size_bytes = 0
        for count, (number, form) in enumerate(self._in_batches.items(), 1):
            batch[number] = torch.empty(form.shape, dtype=form.dtype, device=_CPU)
            size_bytes += form.nbytes
            if size_bytes >= _BATCH_BYTES or count == len(self._in_batches):
                uploads.read_into(batch, read_parts)
                for each in list(batch):
                    self._bases[each] = self._placed(batch.pop(each), self._unplaced.pop(each))
                size_bytes = 0

    def _placed(self, base: Any, tag: str | None) -> Any:
        if callable(self._map_location):
            storage = self._map_location(base.untyped_storage(), tag or "cpu")
            if storage is not None:
                storage = getattr(storage, "_untyped_storage", storage)
                moved = torch.empty(0, dtype=base.dtype, device=storage.device)
                return moved.set_(storage, 0, base.shape, base.stride())
        return base.to(self._device_for(tag))

    def finish(self, slots: list[Any]) -> list[Any]:
        viewless: dict[int, torch.device] = {}
        for number, tag in self._unplaced.items():
            if not callable(self._map_location) and self._device_for(tag).type in _VIEWLESS_TYPES:
                viewless[number] = self._device_for(tag)
            else:
                self._bases[number] = self._placed(self._bases[number], tag)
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
