"""Pins the core's host memory, so that devices can copy to and from it while the host goes on.

Pinning takes about 0.1 s a GB, so memory stays pinned for as long as the core uses it. It is pinned
in pieces, since one large range can fail where small ones work, and holds up the driver for longer.
"""

import contextlib
import itertools
import os
import threading
from collections.abc import Iterator

from waypost import _core
from waypost._devices.seam import Device
from waypost._errors import warn

PIECE_BYTES = 64 << 20


class _Pinned:
    def __init__(self, memory: _core.Memory) -> None:
        self.memory = memory  # This reference keeps the memory mapped until it is unpinned.
        self.pieces: dict[int, Device | None] = {}  # By offset. None is for one that failed.


class _Process:
    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.pinned: dict[int, _Pinned] = {}  # By address.
        self.idle_rings: list[_core.Memory] = []
        self.has_warned = False


_processes = [_Process()]  # A forked child lacks its parent's memory, and must never free it.
os.register_at_fork(after_in_child=lambda: _processes.append(_Process()))


def _pin_piece(memory: _core.Memory, offset: int, device: Device) -> None:
    process = _processes[-1]
    with process.lock:
        if memory.address not in process.pinned:
            process.pinned[memory.address] = _Pinned(memory.share())
        pieces = process.pinned[memory.address].pieces
        if offset in pieces:
            return
        size_bytes = min(PIECE_BYTES, memory.size - offset)
        pieces[offset] = device if device.pin(memory.address + offset, size_bytes) else None
    if pieces[offset] is None and not process.has_warned:
        process.has_warned = True
        warn("the device could not pin some host memory, so saves will hold training up for longer")


def pinned_ranges(
    memory: _core.Memory, start: int, end: int, device: Device
) -> Iterator[tuple[int, int]]:
    """Splits a range of the memory where the pieces meet, and pins each piece that is new."""
    offsets = range(start - start % PIECE_BYTES, end, PIECE_BYTES)
    for offset in offsets:
        _pin_piece(memory, offset, device)
    return itertools.pairwise([start, *offsets[1:], end])


class PinningAhead:
    """Pins the start of some memory in the background, so that the first save need not."""

    def __init__(self, memory: _core.Memory, size_bytes: int, device: Device) -> None:
        self._offsets = list(reversed(range(0, size_bytes, PIECE_BYTES)))
        self._thread = threading.Thread(
            target=self._pin, args=(memory, device), name="waypost pin", daemon=False
        )
        with contextlib.suppress(RuntimeError):  # No thread could be started.
            self._thread.start()

    def _pin(self, memory: _core.Memory, device: Device) -> None:
        with contextlib.suppress(IndexError):
            while threading.main_thread().is_alive():
                _pin_piece(memory, self._offsets.pop(), device)

    def wait(self) -> None:
        if self._thread.is_alive():
            self._thread.join()

    def cancel(self) -> None:
        self._offsets.clear()
        self.wait()


def unpin_released() -> None:
    """Frees the pinned memory that is no longer in use."""
    process = _processes[-1]
    if not process.pinned:
        return
    with process.lock:
        for address, pinned in list(process.pinned.items()):
            if pinned.memory.is_last_reference:
                del process.pinned[address]
                for offset, device in pinned.pieces.items():
                    if device is not None:
                        device.unpin(address + offset)


@contextlib.contextmanager
def borrowed_ring(size_bytes: int) -> Iterator[_core.Memory]:
    """Lends a small buffer for data to pass through. It is kept, pinned, for the next borrower."""
    process = _processes[-1]
    with process.lock:
        ring = process.idle_rings.pop() if process.idle_rings else None
    if ring is None or ring.size < size_bytes:
        ring = _core.Memory.allocate(size_bytes)
    try:
        yield ring
    finally:
        process.idle_rings[:] = [ring]
