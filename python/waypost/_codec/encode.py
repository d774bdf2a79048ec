"""Turns a Python value into a pickle and a tensor table, with the stock pickler.

A value of plain containers and torch tensors needs no pickle; see `bindings/plain_values.hpp`.

A row of the table is `(place, dtype, shape, strides, role, requires_grad)`. The place is a host
address, or for a device `(storage number, offset, storage size, device)`.

A NumPy or JAX value is stored in one form in a plain container, and in another inside an object.
The pickler cannot see which holds it, so it writes both with `_slots.either`, and the core picks.
"""

import contextlib
import functools
import io
import pickle
import sys
from collections import OrderedDict
from collections.abc import Iterator
from types import FunctionType
from typing import TYPE_CHECKING, Any

from waypost import _core, _slots
from waypost._codec.collector import collector_paused
from waypost._codec.dtypes import numpy_code, torch_codes
from waypost._codec.jax_arrays import Recipe, reduce_jax_array
from waypost._codec.safety import allowed_classes
from waypost._devices.memory import is_freed, lacks_memory
from waypost._devices.staging import DeviceTensors
from waypost._errors import UsageError, in_place_of, warn
from waypost._jax.arrays import UnreadableArray, is_jax_array
from waypost._opaque import Opaque
from waypost._slots import Role
from waypost._trees import KeyPath, dotted, walk

if TYPE_CHECKING:
    _Base = pickle.Pickler
else:
    _Base = object

_warned: set[str] = set()
# A small array inside an object is stored as torch.save stores it, which suits every option of
# torch.load. That form is slow, so one save uses it for only so many bytes.
_SMALL_ARRAY_BYTES = 4 << 10
_ALL_SMALL_ARRAYS_BYTES = 1 << 20
_RECIPE_BYTES = 100


class _NoMemory(Exception):
    """Ends the pickling at a tensor whose values cannot be read."""


@functools.cache
def _real_codes() -> dict[Any, int]:
    """The core's numbers for the dtypes whose tensors are never quantized or conjugated."""
    return {
        dtype: code
        for dtype, code in torch_codes().items()
        if not dtype.is_complex and not _core.DTYPE_NAMES[code].startswith("q")
    }


class _Pickler(_Base):
    """`_pickler_class` puts this on top of the stock `Pickler`, or of the caller's."""

    def __init__(self, file: io.BytesIO, devices: DeviceTensors) -> None:
        super().__init__(file, protocol=4)
        self.has_met_object = False  # Until then, only plain containers were entered.
        self._small_array_bytes = 0
        self.rows: list[tuple[Any, ...]] = []
        self.devices = devices
        # What owns the memory of each row. For a tensor on the host that is its storage, since an
        # object's `__getstate__` may give the tensor another.
        self.alive: list[Any] = []
        # A framework that is not imported has made none of the values.
        self._torch: Any = sys.modules.get("torch")
        self._numpy: Any = sys.modules.get("numpy")
        self._roles: dict[type, int] = {}
        self._scalar_types: set[type] = set()  # Those of NumPy's that were met, and have two forms.
        self._real_codes: dict[Any, int] = {}
        self._strided = None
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
            rows, storage, address = self.rows, obj.untyped_storage(), obj.data_ptr()
            is_whole = address and storage.nbytes() == obj.nbytes and not obj.storage_offset()
            if not (is_whole and obj.is_contiguous()) and lacks_memory(obj):
                raise _NoMemory
            self.alive.append(storage)
            rows.append((address, code, obj.shape, obj.stride(), role, obj.requires_grad))
            return _slots.tensor, (len(rows) - 1,)
        if type(obj) is Recipe:
            return obj.parts
        if type(obj) in self._scalar_types:
            return _slots.either, (obj.item(), *obj.__reduce__())
        if isinstance(obj, Opaque):
            return _reduce_opaque(obj)
        if isinstance(obj, _slots.StandIn):
            return _reduce_opaque(obj.original)
        torch, numpy = self._torch, self._numpy
        if torch is not None and isinstance(obj, torch.TypedStorage | torch.UntypedStorage):
            return self._reduce_storage(obj)
        if torch is not None and isinstance(obj, torch.Tensor):
            if is_freed(obj):
                raise _NoMemory
        elif numpy is not None:
            if type(obj) in (numpy.ndarray, numpy.memmap):
                return self._reduce_array(numpy.asarray(obj))
            if isinstance(obj, numpy.generic) and _has_plain_form(obj):
                self._scalar_types.add(type(obj))
                return self.reducer_override(obj)
            if is_jax_array(obj):
                return reduce_jax_array(obj, self._slot, self.devices)
        if type(obj) not in (OrderedDict, FunctionType, type):
            self.has_met_object = True
        inherited = getattr(super(), "reducer_override", None)
        return inherited(obj) if inherited else NotImplemented

    def snapshot_of_plain(self, value: Any) -> _core.Snapshot | None:
        """Takes the place of `dump`, and returns None if the value is not plain."""
        torch_types = self._roles, self._real_codes, self._strided
        return _core.Snapshot.of_plain(value, *torch_types, self.alive, self._row_of, self.devices)

    def _row_of(self, tensor: Any) -> tuple[Any, ...] | None:
        recipe = self._reduce_tensor(tensor, self._roles[type(tensor)])
        return None if recipe is NotImplemented else self.rows[-1]

    def has_lost_memory(self) -> bool:
        """Whether an object's own code has resized a storage that a row already points into."""
        if not self.has_met_object or self._torch is None:
            return False
        return any(
            not 0 <= place - owner.data_ptr() < owner.nbytes()
            for owner, (place, _, shape, *_) in zip(self.alive, self.rows, strict=True)
            if isinstance(owner, self._torch.UntypedStorage) and type(place) is int and all(shape)
        )

    def _slot(self, owner: object, row: tuple[Any, ...]) -> Any:
        self.alive.append(owner)
        self.rows.append(row)
        return _slots.tensor, (len(self.rows) - 1,)

    def _reduce_tensor(self, tensor: Any, role: int) -> Any:
        if is_freed(tensor):
            raise _NoMemory
        code = self._codes.get(tensor.dtype)
        unusual = tensor.layout is not self._strided or tensor.is_quantized or tensor.is_nested
        if code is None or unusual or tensor.is_meta or tensor.__dict__:
            self.has_met_object = True
            return NotImplemented  # torch reduces it to dense tensors, which come back here.
        requires_grad = tensor.requires_grad
        if tensor.is_conj() or tensor.is_neg():
            tensor = tensor.detach().resolve_conj().resolve_neg()
        if tensor.is_cpu:
            owner, place, strides = tensor.untyped_storage(), tensor.data_ptr(), tensor.stride()
        else:
            owner, (place, strides) = tensor, self.devices.add(tensor)
        return self._slot(owner, (place, code, tensor.shape, strides, role, requires_grad))

    def _reduce_storage(self, storage: Any) -> Any:
        torch = self._torch
        typed = isinstance(storage, torch.TypedStorage)
        untyped = storage._untyped_storage if typed else storage
        dtype = storage.dtype if typed else torch.uint8
        data = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
        if data.is_meta or lacks_memory(data):
            raise _NoMemory
        place = data.data_ptr() if data.is_cpu else self.devices.add(data)[0]
        count = data.numel() // torch._utils._element_size(dtype)
        slot = self._slot(untyped, (place, self._codes[dtype], (count,), (1,), Role.STORAGE, False))
        return slot if typed else (_slots.untyped, (Recipe(*slot),))

    def _reduce_array(self, array: Any) -> Any:
        code = numpy_code(array.dtype)
        if code is None:
            return array.__reduce_ex__(4)
        dense, width = array, array.itemsize
        # The elements of a broadcast share memory, and loaded arrays can be written to.
        may_overlap = self.has_met_object and not (array.flags.writeable or array.flags.forc)
        if (
            may_overlap
            or not array.dtype.isnative
            or any(s < 0 or s % width for s in array.strides)
        ):
            dense = array.astype(array.dtype.newbyteorder("="), order="C")
        strides = tuple(stride // width for stride in dense.strides)
        address = dense.__array_interface__["data"][0]
        slot = self._slot(dense, (address, code, dense.shape, strides, Role.NUMPY, False))
        if self.has_met_object and self._takes_as_small(array):
            return _slots.either, (Recipe(*slot), *array.__reduce__())
        return slot

    def _takes_as_small(self, array: Any) -> bool:
        is_built_into_numpy = array.dtype.type.__module__ == "numpy"
        if array.nbytes > _SMALL_ARRAY_BYTES or not is_built_into_numpy:
            return False
        self._small_array_bytes += int(array.nbytes) + _RECIPE_BYTES
        return self._small_array_bytes <= _ALL_SMALL_ARRAYS_BYTES


def _has_plain_form(scalar: Any) -> bool:
    return numpy_code(scalar.dtype) is not None or isinstance(scalar, str | bytes)


@functools.cache
def _pickler_class(base: type) -> type[_Pickler]:
    return type("_Pickler", (_Pickler, base), {})


def _reduce_opaque(opaque: Opaque) -> Any:
    if isinstance(opaque, _slots.NeedsTorch):
        raise TypeError("this tensor was loaded without torch, and only torch can put it together")
    if opaque.args is None:
        return _slots.name, opaque._name
    parts = (opaque._callee, opaque.args, opaque._via_new, opaque._keywords, opaque._setter)
    appended = iter(opaque.items) if isinstance(opaque.items, list) else None
    assigned = iter(opaque.items.items()) if isinstance(opaque.items, dict) else None
    return _slots.recipe, parts, opaque.state, appended, assigned


def _unpicklable_part(tree: Any, pickler_class: type[_Pickler]) -> str:
    """The dotted path of the first innermost value that cannot be pickled."""
    found: KeyPath = ()
    failing = [tree]  # The values along that path.
    for path, value, _ in walk(tree, enter=lambda container, _: container is failing[-1]):
        if len(path) > len(found):
            try:
                pickler_class(io.BytesIO(), DeviceTensors()).dump(value)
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
            f"To load or resume, {snapshot.way_to_allow()}, or save plain data instead"
        )


def _encode(
    value: Any, pickler_class: type[_Pickler], devices: DeviceTensors
) -> tuple[_core.Snapshot, list[object]]:
    """Returns the snapshot, and the objects that own the memory that it points into."""
    file = io.BytesIO()
    pickler = pickler_class(file, devices)
    try:
        pickler.dump(value)
        if pickler.has_lost_memory():
            raise UsageError(
                "cannot save the value: an object in it resized a tensor's storage while it was "
                "pickled. Take that out of its __getstate__ or __reduce__, or save plain data"
            )
    except _NoMemory:
        where = _unpicklable_part(value, pickler_class) or "the value"
        raise UsageError(
            f"cannot save {where!r}: a tensor there lacks the memory for its values, as when FSDP "
            "or offloading has freed its storage. Save while it is gathered, or leave it out"
        ) from None
    except UnreadableArray as error:
        where = _unpicklable_part(value, pickler_class) or "the value"
        raise UsageError(f"cannot save {where!r}: the JAX array there {error}") from None
    except RecursionError:
        raise
    except (pickle.PicklingError, TypeError, AttributeError, RuntimeError) as error:
        where = _unpicklable_part(value, pickler_class) or "the value"
        message = f"cannot save {where!r}: {error}. Leave it out, or save plain data in its place"
        raise in_place_of(error, TypeError, message) from error
    return _core.Snapshot(file.getvalue(), pickler.rows, devices), pickler.alive


@contextlib.contextmanager
def encoded(
    value: Any,
    *,
    vet: bool = True,
    pickler: type = pickle.Pickler,
    devices: DeviceTensors | None = None,
) -> Iterator[_core.Snapshot]:
    """Gives a snapshot that points into the tensors, and so is valid only inside the block."""
    devices = devices or DeviceTensors()
    with collector_paused():
        plain = _pickler_class(pickle.Pickler)(io.BytesIO(), devices)
        # Another pickler may have its own way with any value.
        snapshot = plain.snapshot_of_plain(value) if pickler is pickle.Pickler else None
        if snapshot is None:
            snapshot, _owners = _encode(value, _pickler_class(pickler), devices)
            if vet:
                _warn_of_unsafe_classes(snapshot)
    try:
        yield snapshot
    finally:
        devices.close()
