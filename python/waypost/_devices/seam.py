"""The one seam to an accelerator: pin memory, start a copy, record an event, make a stream wait.

It stands on torch's streams and events, which serve CUDA and ROCm alike. The training stream is the
one that is current for the caller. Waypost's copies run on a side stream, one for each device.
The tests put a simulated device behind this seam, by adding its type to `STREAMED_TYPES`.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

STREAMED_TYPES = {"cuda"}


def has_streams(tensor: Any) -> bool:
    return not tensor.is_cpu and tensor.device.type in STREAMED_TYPES


def has_address(tensor: Any) -> bool:
    """Tensors on other devices, such as XLA's, may have neither addresses nor storages."""
    return bool(tensor.is_cpu) or tensor.device.type in STREAMED_TYPES


class Device:
    def __init__(self, device: Any) -> None:
        import torch

        self._device, self._backend = device, getattr(torch, device.type)
        with self._selected():
            self.side_stream = self._backend.Stream(device)

    def _selected(self) -> Any:
        """Without this, a call may give device 0 a context, which takes much of its memory."""
        return self._backend.device(self._device)

    def training_stream(self) -> Any:
        return self._backend.current_stream(self._device)

    @contextlib.contextmanager
    def on_side_stream(self) -> Iterator[None]:
        with self._selected(), self._backend.stream(self.side_stream):
            yield

    def pin(self, address: int, size_bytes: int) -> bool:
        """Lets every device copy to and from this host memory while the host goes on."""
        import torch

        for_every_device = 1
        with self._selected():
            runtime = self._backend.cudart()
            if int(runtime.cudaHostRegister(address, size_bytes, for_every_device)) == 0:
                return True
            with contextlib.suppress(RuntimeError):  # The next launch reports the failure again.
                torch.zeros(1, device=self._device).add_(1)
            return False

    def unpin(self, address: int) -> None:
        with self._selected():
            self._backend.cudart().cudaHostUnregister(address)

    @staticmethod
    def start_copy(into: Any, source: Any) -> None:
        """For inside `on_side_stream`. The host's end must lie within one pinned range, or none."""
        into.copy_(source, non_blocking=True)

    def record(self, stream: Any) -> Any:
        """Returns an event that happens once the stream has done all that it has been given."""
        event = self._backend.Event(blocking=True)  # A wait for it then takes no processor time.
        with self._selected():
            event.record(stream)
        return event

    def make_wait(self, stream: Any, event: Any) -> None:
        """What the stream is given from now on follows the event. The host goes on."""
        with self._selected():
            stream.wait_event(event)

    def wait(self, event: Any) -> None:
        with self._selected():
            event.synchronize()

    def wait_for_all_streams(self) -> None:
        self._backend.synchronize(self._device)


@functools.cache
def device_named(device: Any) -> Device:
    """Takes a `torch.device` of a streamed type, with its index."""
    return Device(device)
