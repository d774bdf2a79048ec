"""Copies tensors that are not in host memory to staging.

Staging is the core's host memory in which a save waits to be written. Pinning it lets CUDA copy
to it directly.
"""

import contextlib
import functools
import os
from typing import Any

from waypost import _core
from waypost._errors import warn

# This reference keeps pinned staging mapped until it is unpinned.
_pinned: dict[int, _core.Memory] = {}
_inherited: list[_core.Memory] = []
_pinning_works = True


def _forget_in_child() -> None:
    _inherited.extend(_pinned.values())  # The child has no such mapping to free.
    _pinned.clear()


os.register_at_fork(after_in_child=_forget_in_child)


class DeviceTensors:
    """The device tensors of one save."""

    def __init__(self) -> None:
        self._sources: list[Any] = []
        self._cuda_numbers: dict[tuple[int, int], int] = {}
        self._last: tuple[Any, Any] = (None, None)

    def add(self, tensor: Any) -> tuple[tuple[int, int, int, str], tuple[int, ...]]:
        """Returns the place and the strides for the tensor's row."""
        import torch

        number = len(self._sources)
        if not tensor.is_cuda:
            # Other devices may have no addresses, so each tensor counts as a storage of its own.
            # They are tagged as CPU tensors, which any torch can load.
            self._sources.append(tensor)
            size = tensor.numel() * tensor.element_size()
            return (number, 0, size, "cpu"), torch.empty(tensor.shape, device="meta").stride()
        storage = tensor.untyped_storage()
        key = (tensor.device.index, storage.data_ptr())
        if self._cuda_numbers.setdefault(key, number) == number:
            self._sources.append(tensor)
        place = (self._cuda_numbers[key], tensor.storage_offset(), storage.nbytes())
        return (*place, str(tensor.device)), tensor.stride()

    def feed(self, staging: _core.Memory, requests: list[Any]) -> None:
        """Copies the parts that the core asks for. The core calls this on the saving thread."""
        import torch

        target = torch.frombuffer(staging, dtype=torch.uint8)
        streams: dict[Any, Any] = {}
        with torch.no_grad(), contextlib.ExitStack() as finish:
            for number, width, shape, strides, offset, start, at, size in requests:
                source = self._sources[number]
                scope: Any = contextlib.nullcontext()
                if source.is_cuda:
                    if source.device not in streams:
                        with torch.cuda.device(source.device):  # Otherwise device 0 gets a context.
                            _pin(staging)
                        streams[source.device] = _side_stream(source.device)
                        # The copies follow the work that is queued, and end before this returns.
                        streams[source.device].wait_stream(torch.cuda.current_stream(source.device))
                        finish.callback(streams[source.device].synchronize)
                    scope = torch.cuda.stream(streams[source.device])
                with scope:
                    data = self._bytes_of(number, width, shape, strides, offset)
                    target[at : at + size].copy_(
                        data[start : start + size], non_blocking=source.is_cuda
                    )

    def _bytes_of(
        self, number: int, width: int, shape: list[int], strides: list[int], offset: int
    ) -> Any:
        """A view's row-major bytes. The last are cached, as the core asks for them in parts."""
        import torch

        key = (number, width, shape, strides, offset)
        if self._last[0] != key:
            self._last = (None, None)
            source = self._sources[number]
            if source.is_cuda:
                view = torch.empty(0, dtype=torch.uint8, device=source.device).set_(
                    source.untyped_storage(),
                    offset * width,
                    (*shape, width),
                    (*(stride * width for stride in strides), 1),
                )
                data = view.contiguous().view(-1)
            else:
                data = source.detach().cpu().contiguous().view(-1).view(torch.uint8)
            self._last = (key, data)
        return self._last[1]


@functools.cache
def _side_stream(device: Any) -> Any:
    import torch

    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


def _cuda_runtime() -> Any:
    import torch

    return torch.cuda.cudart()  # type: ignore[no-untyped-call]


def _pin(staging: _core.Memory) -> None:
    global _pinning_works
    if staging.address in _pinned or not _pinning_works:
        return
    portable = 1  # This flag pins for every device, and not only the current one.
    if int(_cuda_runtime().cudaHostRegister(staging.address, staging.size, portable)) == 0:
        _pinned[staging.address] = staging
        return
    import torch

    _pinning_works = False
    with contextlib.suppress(RuntimeError):  # CUDA reports the failure again at the next launch.
        torch.zeros(1, device="cuda").add_(1)
    warn("CUDA could not pin the staging memory, so saves will hold training up for longer")


def unpin_released() -> None:
    """Frees the pinned staging that the core no longer uses."""
    for address, staging in list(_pinned.items()):
        if staging.is_last_reference:
            _cuda_runtime().cudaHostUnregister(address)
            del _pinned[address]
