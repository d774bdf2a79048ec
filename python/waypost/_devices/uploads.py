"""Reads a file's storages straight into tensors and arrays, wherever those are.

Bytes for a device pass through a pinned ring of two halves. One half is uploaded while the file is
read into the other.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from waypost._devices.copies import Copies, Mark, byte_view, wait_for
from waypost._devices.memory import host_address
from waypost._devices.pinning import borrowed_ring, unpin_released
from waypost._devices.seam import has_streams

_HALF_BYTES = 32 << 20
# A row is the number of a storage, where a part starts in it, the address for it, and its size.
ReadParts: TypeAlias = Callable[[list[tuple[int, int, int, int]]], object]


def read_into(targets: Mapping[int, Any], read_parts: ReadParts) -> None:
    """The targets are by the storages' numbers. Each is dense, and has its storage's size."""
    on_host, streamed = [], {}
    for number, target in targets.items():
        if (address := host_address(target)) is not None:
            on_host.append((number, 0, address, target.nbytes))
        elif has_streams(target):
            offset = target.storage_offset() * target.element_size()
            streamed[number] = byte_view(target.untyped_storage(), offset, [target.nbytes], [1])
        else:
            _read_by_way_of_host(number, target, read_parts)
    read_parts(on_host)
    if streamed:
        _upload(streamed, read_parts)
        unpin_released()


def _read_by_way_of_host(number: int, target: Any, read_parts: ReadParts) -> None:
    import torch

    on_host = torch.empty_strided(target.shape, target.stride(), dtype=target.dtype, device="cpu")
    read_parts([(number, 0, on_host.data_ptr(), on_host.nbytes)])
    with torch.no_grad():
        target.copy_(on_host)


def _batches(
    views: Mapping[int, Any], room_bytes: int
) -> Iterator[list[tuple[int, int, int, int]]]:
    """Yields rows that fill one half each. They have an offset in it in place of an address."""
    rows, used = [], 0
    for number, view in views.items():
        start = 0
        while start < len(view):
            size_bytes = min(len(view) - start, room_bytes - used)
            rows.append((number, start, used, size_bytes))
            start, used = start + size_bytes, used + size_bytes
            if used == room_bytes:
                yield rows
                rows, used = [], 0
    yield rows


def _upload(views: Mapping[int, Any], read_parts: ReadParts) -> None:
    half_bytes = min(_HALF_BYTES, sum(map(len, views.values())))
    uploaded: list[Mark] = [[], []]
    with borrowed_ring(2 * half_bytes) as ring, Copies(ring) as copies:
        for turn, rows in enumerate(_batches(views, half_bytes)):
            half = turn % 2 * half_bytes
            wait_for(uploaded[turn % 2])
            read_parts([(one, start, ring.address + half + at, n) for one, start, at, n in rows])
            for number, start, at, size_bytes in rows:
                copies.upload(views[number], start, size_bytes, half + at)
            uploaded[turn % 2] = copies.mark()
        wait_for(copies.mark())
