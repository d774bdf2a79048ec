"""Makes loaded tensors as NumPy arrays.

A base is the array that owns one storage's memory. A slot's value is a base, or a view of one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from waypost import _core, _slots
from waypost._codec.dtypes import numpy_dtype
from waypost._devices.uploads import ReadParts
from waypost._errors import Error
from waypost._opaque import Opaque
from waypost._slots import View, inert_call, stand_in


class ArrayMaker:
    """Allocates the storages, and once they are read, makes a value for each slot."""

    def __init__(self) -> None:
        self._bases: list[Any] = []

    def allocate(
        self,
        allocations: list[Any],
        mapped: Sequence[_core.Memory | None] | None,
        homes: Mapping[int, Any],
    ) -> list[int]:
        """Returns where to read each storage to, or 0 if it is not to be read there and then."""
        addresses = []
        for number, (code, shape, _, _) in enumerate(allocations):
            if number in homes:
                base, address = homes[number], 0
            else:
                base, address = self._allocate_array(
                    code, shape, mapped[number] if mapped else None
                )
            self._bases.append(base)
            addresses.append(address)
        return addresses

    def left_for_later(self) -> list[int]:
        """The numbers of the storages that `read_later` reads, since they do not stay here."""
        return []

    def read_later(self, read_parts: ReadParts) -> None:
        return

    def finish(self, slots: list[Any]) -> list[Any]:
        bases = self._bases
        return [bases[slot] if type(slot) is int else self._view(View(*slot)) for slot in slots]

    def add_traits(self, tensor: Any, quantization: Any, subclass: Any, attributes: Any) -> Any:
        """Adds what is stored outside the tensor table. An array takes only the quantization."""
        if quantization is None:
            return tensor
        return inert_call("torch._utils", "_rebuild_qtensor", (tensor, quantization))

    def validate(self) -> None:
        """Checks the tensors, once the unpickler has built every object."""

    @staticmethod
    def stand_in(module: str, name: str) -> Any:
        """Takes the place of one of torch's safe names, without torch."""
        if name == "Size":
            return tuple
        if name == "TorchVersion":
            return str
        if name in ("device", "_get_layout"):
            return lambda *args: stand_in(
                ":".join(map(str, args)), inert_call(module, name, args, Opaque)
            )
        if not name.startswith("_rebuild"):
            return stand_in(f"{module}.{name}", _slots.name(module, name))
        return lambda *args: inert_call(module, name, args)

    @staticmethod
    def _allocate_array(
        code: int, shape: tuple[int, ...], memory: _core.Memory | None
    ) -> tuple[Any, int]:
        try:
            import numpy
        except ImportError as error:
            raise Error("loading tensors needs torch or NumPy; install one of them") from error

        if memory is not None:
            return numpy.frombuffer(memoryview(memory), numpy_dtype(code)).reshape(shape), 0
        array = numpy.empty(shape, numpy_dtype(code))
        return array, array.__array_interface__["data"][0]

    def _view(self, view: View) -> Any:
        import numpy

        name = _core.DTYPE_NAMES[view.dtype]
        if name in ("qint8", "quint8", "qint32"):
            dtype = numpy.dtype(name[1:])
        else:
            dtype = numpy_dtype(view.dtype)
        array = numpy.ndarray(
            view.shape,
            dtype,
            buffer=self._bases[view.storage].reshape(-1).view(numpy.uint8),
            offset=view.offset * dtype.itemsize,
            strides=tuple(stride * dtype.itemsize for stride in view.strides),
        )
        array = numpy.asarray(array.conj()) if view.conjugated else array
        return numpy.asarray(-array) if view.negated else array
