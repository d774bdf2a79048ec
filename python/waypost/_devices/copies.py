"""Copies between one buffer of the core and devices, on their side streams."""

import contextlib
from typing import Any, TypeAlias

from waypost import _core
from waypost._devices.pinning import pinned_ranges
from waypost._devices.seam import Device, device_named

# An event on each side stream, which together say that the copies up to some point are complete.
Mark: TypeAlias = list[tuple[Device, Any]]


def wait_for(mark: Mark) -> None:
    for device, event in mark:
        device.wait(event)


def byte_view(storage: Any, offset: int, shape: list[int], strides: list[int]) -> Any:
    import torch

    empty = torch.empty(0, dtype=torch.uint8, device=storage.device)
    return empty.set_(storage, offset, shape, strides)


def bytes_in(view: Any, start: int, size_bytes: int) -> Any:
    """A range of a byte view in row-major order. Only the rows that it touches are gathered."""
    if view.ndim == 1:
        return view if size_bytes == len(view) else view[start : start + size_bytes]
    row_bytes = view.numel() // len(view)
    first, skipped = divmod(start, row_bytes)
    rows = view[first : -(-(start + size_bytes) // row_bytes)]
    return rows.contiguous().view(-1)[skipped : skipped + size_bytes]


class Copies:
    """A block in which copies are started. They follow all that the training streams have been
    given. They may outlast the block, unless it raises."""

    def __init__(self, memory: _core.Memory) -> None:
        import torch

        self._memory, self._host = memory, torch.frombuffer(memory, dtype=torch.uint8)
        self._scopes = contextlib.ExitStack()
        self._training_streams: dict[Device, Any] = {}

    def __enter__(self) -> "Copies":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        with self._scopes:
            if error is not None:
                wait_for(self.mark())

    def _join(self, tensor: Any) -> Device:
        device = device_named(tensor.device)
        if device not in self._training_streams:
            stream = self._training_streams[device] = device.training_stream()
            device.make_wait(device.side_stream, device.record(stream))
            self._scopes.enter_context(device.on_side_stream())
        return device

    def download(self, view: Any, start: int, size_bytes: int, at: int) -> None:
        """Copies a range of a byte view to the offset `at` in the buffer."""
        device = self._join(view)
        data = bytes_in(view, start, size_bytes)
        for first, end in pinned_ranges(self._memory, at, at + size_bytes, device):
            device.start_copy(self._host[first:end], bytes_in(data, first - at, end - first))

    def upload(self, view: Any, start: int, size_bytes: int, at: int) -> None:
        """The opposite of `download`, for a flat view."""
        device = self._join(view)
        for first, end in pinned_ranges(self._memory, at, at + size_bytes, device):
            into = bytes_in(view, start + first - at, end - first)
            device.start_copy(into, self._host[first:end])

    def mark(self) -> Mark:
        return [(device, device.record(device.side_stream)) for device in self._training_streams]

    def hold_training(self) -> None:
        """What the training streams are given from now on follows the copies so far."""
        for device, event in self.mark():
            device.make_wait(self._training_streams[device], event)
