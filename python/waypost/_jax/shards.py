"""Copies an array that is in several buffers, or on an accelerator, to its place in a file.

NumPy would first gather it on the host, and JAX would keep that copy for as long as the array.
"""

import math
from typing import Any

from waypost import _core


def host_view(array: Any) -> Any:
    """The array's own memory as a NumPy array, or None unless one buffer on the host has it all."""
    import numpy

    sharding = array.sharding
    is_whole = sharding.is_fully_replicated and next(iter(sharding.device_set)).platform == "cpu"
    return numpy.asarray(array) if is_whole or not array.size else None


class Shards:
    """One copy of each distinct part of an array."""

    def __init__(self, array: Any) -> None:
        self.size_bytes = int(array.nbytes)
        self._shape, self._dtype = array.shape, array.dtype
        self._parts = {
            tuple(
                axis.indices(size)[:2] for axis, size in zip(each.index, array.shape, strict=True)
            ): each.data
            for each in array.addressable_shards
        }
        for part in self._parts.values():
            part.copy_to_host_async()
        self._on_host: list[Any] = []  # These own the memory that `copy_to` has pointed into.
        self._gathered: Any = None

    def copy_to(
        self, memory: _core.Memory, start: int, size_bytes: int, at: int
    ) -> list[tuple[int, int, int]]:
        """Puts a range of the row-major bytes at `at` in the memory.

        Returns the copies that are left to `copy_memory`, which spreads them over the cores.
        """
        import numpy

        if not self._on_host:
            self._on_host = [numpy.asarray(part, order="C") for part in self._parts.values()]
        if all(self._is_one_stretch(part.shape) for part in self._on_host):
            return self._stretches(memory.address + at, start, start + size_bytes)
        target = numpy.frombuffer(memoryview(memory), "uint8", size_bytes, at)
        if size_bytes == self.size_bytes:
            self._gather(target)
            return []
        if self._gathered is None:  # A blocking save asks for a large array bit by bit.
            self._gathered = self._gather(numpy.empty(self.size_bytes, "uint8"))
        target[:] = self._gathered[start : start + size_bytes]
        if start + size_bytes == self.size_bytes:
            self._gathered = None
        return []

    def _is_one_stretch(self, shape: tuple[int, ...]) -> bool:
        first = next((axis for axis, size in enumerate(shape) if size > 1), len(shape))
        return bool(shape[first + 1 :] == self._shape[first + 1 :])

    def _stretches(self, address: int, start: int, end: int) -> list[tuple[int, int, int]]:
        copies = []
        for bounds, part in zip(self._parts, self._on_host, strict=True):
            offset = part.itemsize * sum(
                low * math.prod(self._shape[axis + 1 :]) for axis, (low, _) in enumerate(bounds)
            )
            low, high = max(start, offset), min(end, offset + part.nbytes)
            if low < high:
                copies.append((address + low - start, part.ctypes.data + low - offset, high - low))
        return copies

    def _gather(self, target: Any) -> Any:
        bits = f"V{self._dtype.itemsize}"  # NumPy copies the dtypes of other packages slowly.
        whole = target.view(bits).reshape(self._shape)
        for bounds, part in zip(self._parts, self._on_host, strict=True):
            whole[tuple(slice(*each) for each in bounds)] = part.view(bits)
        return target
