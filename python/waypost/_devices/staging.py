"""The tensors of one save that are not in host memory. The core asks this for their bytes.

A request is `(storage number, item size, shape, strides, offset, start, at, size)`. The first five
describe a view, and `size` of its row-major bytes from `start` are to go to `at` in a buffer.
"""

import contextlib
import math
from typing import Any, Protocol

from waypost import _core
from waypost._devices.copies import Copies, byte_view, wait_for
from waypost._devices.downloads import Download, Piece, copy_plainly
from waypost._devices.late_downloads import WORD_BYTES, Agreement, LateDownload, trial
from waypost._devices.pinning import borrowed_ring, unpin_released
from waypost._devices.seam import has_streams


def _is_row_major(shape: list[int], strides: list[int]) -> bool:
    axes = enumerate(zip(shape, strides, strict=True))
    return all(size == 1 or stride == math.prod(shape[at + 1 :]) for at, (size, stride) in axes)


class Source(Protocol):
    """An array of another framework, which can copy its own bytes."""

    size_bytes: int

    def copy_to(
        self, memory: _core.Memory, start: int, size_bytes: int, at: int
    ) -> list[tuple[int, int, int]]:
        """Returns the copies that it leaves to `copy_memory`."""


class DeviceTensors:
    def __init__(self) -> None:
        self.agreement: Agreement | None = None  # Set only during a save with `overlap=True`.
        self._storages: dict[int, Any] = {}  # By number, for devices with streams.
        self._numbers: dict[tuple[Any, int], int] = {}  # By device and address.
        self._tensors: dict[int, Any] = {}  # By number, for other devices.
        self._fetched: tuple[int, Any] = (-1, None)  # The bytes of the last of those.
        self._sources: dict[int, Source] = {}  # By number.
        self._until_closed = contextlib.ExitStack()

    def _next_number(self) -> int:
        return len(self._storages) + len(self._tensors) + len(self._sources)

    def add_source(self, source: Source) -> tuple[int, int, int, str]:
        """Returns the place for the source's row, which must be row-major."""
        number = self._next_number()
        self._sources[number] = source
        return number, 0, source.size_bytes, "cpu"

    def add(self, tensor: Any) -> tuple[tuple[int, int, int, str], tuple[int, ...]]:
        """Returns the place and the strides for the tensor's row."""
        import torch

        number = self._next_number()
        if not has_streams(tensor):
            # Each such tensor counts as a storage of its own. They are tagged as CPU tensors, which
            # any torch can load.
            self._tensors[number] = tensor
            size = tensor.numel() * tensor.element_size()
            return (number, 0, size, "cpu"), torch.empty(tensor.shape, device="meta").stride()
        storage, device = tensor.untyped_storage(), tensor.device
        number = self._numbers.setdefault((device, storage.data_ptr()), number)
        self._storages[number] = storage
        return (number, tensor.storage_offset(), storage.nbytes(), str(device)), tensor.stride()

    def ring(self, size_bytes: int) -> _core.Memory:
        return self._until_closed.enter_context(borrowed_ring(size_bytes))

    def feed(self, memory: _core.Memory, requests: list[Any]) -> None:
        """Returns once the copies are complete."""
        if pieces := self._copy_or_defer(memory, requests):
            with Copies(memory) as copies:
                for _, piece in pieces:
                    copies.download(*piece)
                wait_for(copies.mark())

    def start_feeding(
        self, memory: _core.Memory, requests: list[Any], arrival: _core.Arrival
    ) -> None:
        """The copies may go on until `close` returns, and late ones for longer."""
        if not (pieces := self._copy_or_defer(memory, requests)):
            arrival.finish()
            return
        late = {key: piece for key, piece in pieces if self._may_be_late(piece)}
        if self.agreement is not None and late:
            others = [piece for key, piece in pieces if late.get(key) is not piece]
            LateDownload(memory, arrival, self.agreement, late).start(others)
        else:
            download = Download(memory, arrival)
            download.start([piece for _, piece in pieces])
            self._until_closed.callback(download.wait)

    def _may_be_late(self, piece: Piece) -> bool:
        if self.agreement is None or piece.view.ndim > 1:
            return False
        place = piece.view.data_ptr(), piece.size_bytes
        in_words = not any(each % WORD_BYTES for each in (*place, piece.at))
        return in_words and place in self.agreement.tensors

    def _copy_or_defer(
        self, memory: _core.Memory, requests: list[Any]
    ) -> list[tuple[tuple[int, int], Piece]]:
        """Returns the pieces that are for side streams, with their storages' numbers and their
        offsets there. The others are copied at once."""
        deferred, on_host = [], []
        for number, width, shape, strides, offset, start, at, size in requests:
            if number in self._sources:
                on_host += self._sources[number].copy_to(memory, start, size, at)
                continue
            if number in self._tensors:
                copy_plainly([Piece(self._fetch(number), start, size, at)], memory)
                continue
            if _is_row_major(shape, strides):
                axes = [math.prod(shape) * width], [1]
            else:
                axes = [*shape, width], [*(stride * width for stride in strides), 1]
            piece = Piece(byte_view(self._storages[number], offset * width, *axes), start, size, at)
            if trial.passed is False:
                copy_plainly([piece], memory)
            else:
                deferred.append(((number, offset * width), piece))
        if on_host:
            _core.copy_memory(on_host)
        return deferred

    def _fetch(self, number: int) -> Any:
        """The last tensor is kept, since a blocking save asks for it in parts."""
        import torch

        if self._fetched[0] != number:
            self._fetched = (-1, None)
            on_host = self._tensors[number].detach().cpu().contiguous()
            self._fetched = number, on_host.view(-1).view(torch.uint8)
        return self._fetched[1]

    def close(self) -> None:
        self.agreement, self._fetched = None, (-1, None)
        self._sources.clear()  # JAX cannot donate a buffer while a view of it is held.
        self._until_closed.close()
        unpin_released()
