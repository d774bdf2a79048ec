"""Reads and writes the binary file objects that `save` and `load` take."""

import io
from typing import Any

from waypost import _core


def check_binary(file: object) -> None:
    if isinstance(file, io.TextIOBase):
        raise TypeError("the file is open in text mode; open it with 'rb' or 'wb'")


def write_all(file: Any, data: bytes) -> None:
    written = file.write(data)
    while isinstance(file, io.RawIOBase) and written != len(data):
        data = data[written or 0 :]
        written = file.write(data)


def _read(file: Any, size_bytes: int) -> bytes:
    parts = []
    while size_bytes and (part := file.read(size_bytes)):
        parts.append(bytes(part))
        size_bytes -= len(part)
    return b"".join(parts)


def read_next_file(file: Any) -> bytes:
    """Leaves the position just after the checkpoint, or at the end of a stream that cannot seek."""
    try:
        start = file.tell()
        file.seek(0, io.SEEK_END)
    except (OSError, AttributeError, ValueError):
        return bytes(file.read())

    def read_at(offset: int, size_bytes: int) -> bytes:
        file.seek(start + offset)
        return _read(file, size_bytes)

    return read_at(0, _core.first_file_size(read_at, max(file.tell() - start, 0)))
