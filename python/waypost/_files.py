"""Single checkpoint files."""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from waypost import _core
from waypost._arguments import PathLike, check_choice, to_names, to_path
from waypost._codec.decode import Decoding, decode, has_torch
from waypost._codec.encode import encoded
from waypost._codec.safety import allowed_classes
from waypost._errors import UsageError, relaying
from waypost._pending import Pending, to_pending
from waypost._urls import Url, is_url


@dataclass(frozen=True)
class Report:
    """What `verify` found.

    Attributes:
        checksummed: False if damage to the values could not have been seen.
        problems: Each names a tensor or record.
    """

    checksummed: bool
    problems: list[str]

    @property
    def ok(self) -> bool:
        """Whether no problem was found. The report itself has this truth value."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def _check_binary(file: object) -> None:
    if isinstance(file, io.TextIOBase):
        raise TypeError("the file is open in text mode; open it with 'rb' or 'wb'")


def _write_all(file: Any, data: bytes) -> None:
    written = file.write(data)
    while isinstance(file, io.RawIOBase) and written != len(data):
        data = data[written or 0 :]
        written = file.write(data)


@relaying
def save(obj: Any, f: PathLike | IO[bytes]) -> None:
    """Stands in for `torch.save`.

    For a path, a crash leaves the old file or the new, and the new one is durable on return.
    Missing folders are created. A file object is written from its position, and flushed.
    """
    if not hasattr(f, "write"):
        path = to_path(f, "the file to save to")
        with encoded(obj) as snapshot:
            _core.save(snapshot, path)
        return
    _check_binary(f)
    with encoded(obj) as snapshot:
        _core.save_through(snapshot, lambda data: _write_all(f, data))
    if hasattr(f, "flush"):
        f.flush()


@relaying
def save_async(obj: Any, path: PathLike) -> Pending[Path]:
    """Like `save`, but returns once `obj` is copied. Saves commit in the order of the calls.

    First raises the failure of an earlier call, if nobody has waited for that one.
    """
    target = to_path(path, "the file to save to")
    with encoded(obj) as snapshot:
        return to_pending(_core.save_async(snapshot, target), Path)


def open_loader(f: Any, verify: bool = True, keys: list[str] | None = None) -> _core.Loader:
    if hasattr(f, "read"):
        _check_binary(f)
        name = getattr(f, "name", None)
        label = ascii(name) if isinstance(name, str) else "the file object"
        loader = _core.Loader.from_bytes(bytes(f.read()), label, verify)
    elif is_url(f):
        from waypost._mirror import download

        loader = download(Url(f), verify)
    else:
        return _core.Loader.from_path(to_path(f, "the file to load"), verify, keys)
    if keys is not None:
        loader.select(keys)
    return loader


@relaying
def load(
    f: PathLike | IO[bytes],
    map_location: Any = None,
    *,
    weights_only: bool = True,
    mmap: bool = False,
    keys: Iterable[str] | None = None,
    verify: bool = True,
    allow: Iterable[Any] = (),
    unknown: Literal["error", "opaque"] = "error",
    framework: Literal["auto", "torch", "numpy"] = "auto",
) -> Any:
    """Stands in for `torch.load`. Checks checksums, and runs none of the file's code.

    Args:
        f: A path, an fsspec URL, or a binary file object, which is read to its end. The path may be
            that of any listed checkpoint, such as a Trainer's folder.
        map_location: As in `torch.load`. A device that this machine lacks gives way to the CPU.
        weights_only: False builds any class, and so runs whatever the file says.
        mmap: Maps the tensors instead of reading them. Changing them does not change the file.
        keys: Reads only these top-level entries.
        verify: Whether to compare the checksums of what is read or mapped.
        allow: More classes and functions, or their full names, that may be built.
        unknown: Whether any other class raises `UnsafeError` or comes back as an `Opaque`.
        framework: What tensors become. "auto" is torch if it is installed.
    """
    check_choice(unknown, "unknown", "error", "opaque")
    check_choice(framework, "framework", "auto", "torch", "numpy")
    use_torch = framework == "torch" or (framework == "auto" and has_torch())
    if map_location is not None and use_torch:
        from waypost._codec.tensors import check_map_location

        check_map_location(map_location)
    elif map_location not in (None, "cpu"):
        raise UsageError(f"NumPy arrays live on the CPU, not on map_location={map_location!r}")
    # Only a plain False turns safety off: torch also takes None, for its default.
    allowed = None if weights_only is False else allowed_classes(allow)
    loader = open_loader(f, bool(verify), None if keys is None else to_names(keys, "keys"))
    return decode(loader, Decoding(allowed, unknown == "opaque", mmap, use_torch, map_location))


@relaying
def verify(path: PathLike) -> Report:
    """Reads a whole checkpoint and reports its damage. Raises `OSError` if it cannot be read."""
    return Report(*_core.verify(to_path(path, "the file to verify")))
