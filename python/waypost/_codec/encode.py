"""Turns a Python value into a pickle and a tensor table, with the stock pickler.

A row of the table is `(place, dtype, shape, strides, role, requires_grad)`. The place is a host
address, or for a device `(storage number, offset, storage size, device)`.
"""

import contextlib
import functools
import io
import pickle
import sys
from collections.abc import Iterator
from typing import Any

from waypost import _core, _slots
from waypost._codec.collector import collector_paused
from waypost._codec.dtypes import numpy_code, torch_codes
from waypost._codec.safety import allowed_classes
from waypost._devices.staging import DeviceTensors, unpin_released
from waypost._errors import warn
from waypost._opaque import Opaque
from waypost._slots import Role
from waypost._trees import KeyPath, dotted, walk

_warned: set[str] = set()


@functools.cache
def _real_codes() -> dict[Any, int]:
    """The core's numbers for the dtypes whose tensors are never quantized or conjugated."""
    return {
        dtype: code
        for dtype, code in torch_codes().items()
        if not dtype.is_complex and not _core.DTYPE_NAMES[code].startswith("q")
    }


class _Pickler(pickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, protocol=4)
        self.rows: list[tuple[Any, ...]] = []
        self.devices = DeviceTensors()
        self.alive: list[object] = []
        # A framework that is not imported has made none of the values.
        self._torch: Any = sys.modules.get("torch")
        self._numpy: Any = sys.modules.get("numpy")
        self._roles: dict[type, int] = {}
        if self._torch is not None:
            self._codes = torch_codes()
            self._real_codes = _real_codes()
            self._strided = self._torch.strided
            self._roles[self._torch.Tensor] = int(Role.PLAIN)
            self._roles[self._torch.nn.Parameter] = int(Role.PARAMETER)

    def reducer_override(self, obj: Any) -> Any:
        role = self._roles.get(type(obj))
        if role is not None:
            # The usual case is spelled out here, since its cost per tensor is most of a short save.
            code = self._real_codes.get(obj.dtype)
            usual = code is not None and obj.is_cpu and obj.layout is self._strided
            if not usual or obj.is_nested or obj.is_neg() or obj.__dict__:
                return self._reduce_tensor(obj, role)
            rows = self.rows
            self.alive.append(obj)
            rows.append((obj.data_ptr(), code, obj.shape, obj.stride(), role, obj.requires_grad))
            return _slots.tensor, (len(rows) - 1,)
        if isinstance(obj, Opaque):
            return _reduce_opaque(obj)
        if isinstance(obj, _slots.StandIn):
            return _reduce_opaque(obj.original)
        torch, numpy = self._torch, self._numpy
        if torch is not None and isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
            return self._reduce_storage(obj)
        if numpy is not None:
            if type(obj) in (numpy.ndarray, numpy.memmap) or _is_jax_array(obj):
                return self._reduce_array(numpy.asarray(obj))
            if isinstance(obj, numpy.generic):
                return _reduce_scalar(obj)
        return NotImplemented

    def _slot(self, owner: object, row: tuple[Any, ...]) -> Any:
        self.alive.append(owner)
        self.rows.append(row)
        return _slots.tensor, (len(self.rows) - 1,)

    def _reduce_tensor(self, tensor: Any, role: int) -> Any:
        code = self._codes.get(tensor.dtype)
        unusual = tensor.layout is not self._strided or tensor.is_quantized or tensor.is_nested
        if code is None or unusual or tensor.is_meta or tensor.__dict__:
            return NotImplemented  # torch reduces it to dense tensors, which come back here.
        requires_grad = tensor.requires_grad
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg()
        if tensor.is_cpu:
            place, strides = tensor.data_ptr(), tensor.stride()
        else:
            place, strides = self.devices.add(tensor)
        return self._slot(tensor, (place, code, tensor.shape, strides, role, requires_grad))

    def _reduce_storage(self, storage: Any) -> Any:
        torch = self._torch
        typed = isinstance(storage, torch.TypedStorage)
        untyped = storage._untyped_storage if typed else storage
        dtype = storage.dtype if typed else torch.uint8
        data = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
        place = data.data_ptr() if data.is_cpu else self.devices.add(data)[0]
        count = data.numel() // torch._utils._element_size(dtype)
        return self._slot(data, (place, self._codes[dtype], (count,), (1,), Role.STORAGE, False))

    def _reduce_array(self, array: Any) -> Any:
        code = numpy_code(array.dtype)
        if code is None:
            return array.__reduce_ex__(4)
        width = array.itemsize
        if not array.dtype.isnative or any(s < 0 or s % width for s in array.strides):
            array = array.astype(array.dtype.newbyteorder("="), order="C")
        strides = tuple(stride // width for stride in array.strides)
        address = array.__array_interface__["data"][0]
        return self._slot(array, (address, code, array.shape, strides, Role.NUMPY, False))


def _is_jax_array(obj: Any) -> bool:
    array_type = getattr(sys.modules.get("jax"), "Array", ())
    return isinstance(obj, array_type) and numpy_code(obj.dtype) is not None


def _reduce_scalar(scalar: Any) -> Any:
    if numpy_code(scalar.dtype) is None and not isinstance(scalar, str | bytes):
        return NotImplemented
    return _slots.same, (scalar.item(),)


def _reduce_opaque(opaque: Opaque) -> Any:
    if isinstance(opaque, _slots.NeedsTorch):
        raise TypeError("this tensor was loaded without torch, and only torch can put it together")
    if opaque.args is None:
        return _slots.name, opaque._name
    parts = (opaque._callee, opaque.args, opaque._via_new, opaque._keywords, opaque._setter)
    appended = iter(opaque.items) if isinstance(opaque.items, list) else None
    assigned = iter(opaque.items.items()) if isinstance(opaque.items, dict) else None
    return _slots.recipe, parts, opaque.state, appended, assigned


def _unpicklable_part(tree: Any) -> str:
    """The dotted path of the first innermost value that cannot be pickled."""
    found: KeyPath = ()
    failing = [tree]  # The values along that path.
    for path, value, _ in walk(tree, enter=lambda container, _: container is failing[-1]):
        if len(path) > len(found):
            try:
                _Pickler(io.BytesIO()).dump(value)
            except Exception:
                found = path
                failing.append(value)
    return dotted(found)


def _warn_of_unsafe_classes(snapshot: _core.Snapshot) -> None:
    keys = {
        name: key for name, key in snapshot.suspects(_warned) if name not in allowed_classes(())
    }
    _warned.update(keys)
    for name, key in keys.items():
        warn(
            f"{key!r} holds {name}, which is saved, but which loading refuses by default. "
            f"Pass allow={list(keys)} to load or resume, or save plain data instead"
        )


def _encode(value: Any) -> tuple[_core.Snapshot, list[object]]:
    """Returns the snapshot, and the objects that own the memory that it points into."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(value)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        where = _unpicklable_part(value) or "the value"
        raise TypeError(
            f"cannot save {where!r}: {error}. Leave it out, or save plain data in its place"
        ) from error
    return _core.Snapshot(file.getvalue(), pickler.rows, pickler.devices.feed), pickler.alive


@contextlib.contextmanager
def encoded(value: Any, *, vet: bool = True) -> Iterator[_core.Snapshot]:
    """Gives a snapshot that points into the tensors, and so is valid only inside the block."""
    with collector_paused():
        snapshot, _owners = _encode(value)
    if vet:
        _warn_of_unsafe_classes(snapshot)
    try:
        yield snapshot
    finally:
        unpin_released()
