"""Single checkpoint files."""

import contextlib
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal

from waypost import _core
from waypost._arguments import PathLike, check_choice, to_names, to_path
from waypost._codec.decode import Decoding, decode, has_torch
from waypost._codec.encode import encoded
from waypost._codec.jax_arrays import with_pickled_keys
from waypost._codec.safety import allowed_classes, is_safety_forced
from waypost._errors import DamagedError, UsageError, also, as_runtime_error_too, relaying
from waypost._pending import Pending, to_pending
from waypost._streams import check_binary, read_next_file, write_all
from waypost._templates.loading import load_like
from waypost._templates.storing import without_refs
from waypost._urls import Url, is_url

_PICKLE_ARGS = {"fix_imports", "encoding", "errors", "buffers"}


@dataclass(frozen=True)
class Report:
    """What `verify` found.

    Attributes:
        checksummed: False if damage to the values could not have been seen.
        problems: Each names a tensor or record.
        foreign: True if it is in another program's format, such as NumPy's, and so was not checked.
            The one problem then says what it is and what reads it.
    """

    checksummed: bool
    problems: list[str]
    foreign: bool = False

    @property
    def ok(self) -> bool:
        """Whether no problem was found. The report itself has this truth value."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok


def _class_in(pickle_module: Any, name: str) -> type:
    found = getattr(pickle if pickle_module is None else pickle_module, name, None)
    if not isinstance(found, type) or not issubclass(
        found, (getattr(pickle, name), getattr(pickle, f"_{name}"))
    ):
        raise UsageError(
            f"pickle_module={pickle_module!r} has no {name} that derives from pickle.{name}; "
            "leave the argument out"
        )
    return found


def _is_storage(obj: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(obj, torch.TypedStorage | torch.UntypedStorage)


def _as_stored(obj: Any) -> Any:
    plain = without_refs(obj)
    return with_pickled_keys(obj) if plain is obj else plain


@relaying
def save(
    obj: Any,
    f: PathLike | IO[bytes],
    pickle_module: Any = pickle,
    pickle_protocol: int = 2,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
) -> None:
    """Stands in for `torch.save`.

    For a path, a crash leaves the old file or the new, and the new one is durable on return.
    Missing folders are created. A file object is written from its position, and flushed.
    The `Pickler` of `pickle_module` is used. The later arguments only pick an encoding, and are
    ignored.
    """
    pickler, obj = _class_in(pickle_module, "Pickler"), _as_stored(obj)
    if not hasattr(f, "write"):
        path = to_path(f, "the file to save to")
        with encoded(obj, pickler=pickler) as snapshot:
            try:
                _core.save(snapshot, path)
            except OSError as error:
                raise as_runtime_error_too(error) from None
        return
    check_binary(f)
    if not _use_new_zipfile_serialization and _is_storage(obj):
        # Pickling a tensor makes this call where `torch.save` was replaced by this function, and
        # unpickling it reads only the legacy format.
        sys.modules["torch"].serialization._legacy_save(obj, f, pickle_module, pickle_protocol)
        return
    with encoded(obj, pickler=pickler) as snapshot:
        _core.save_through(snapshot, lambda data: write_all(f, data))
    if hasattr(f, "flush"):
        f.flush()


@relaying
def save_async(obj: Any, path: PathLike) -> Pending[Path]:
    """Like `save`, but returns once `obj` is copied. Saves commit in the order of the calls.

    First raises the failure of an earlier call, if nobody has waited for that one.
    """
    target = to_path(path, "the file to save to")
    with encoded(_as_stored(obj)) as snapshot:
        return to_pending(_core.save_async(snapshot, target), Path)


def _open(f: Any, verify: bool, keys: list[str] | None) -> _core.Loader:
    if hasattr(f, "read"):
        check_binary(f)
        name = getattr(f, "name", None)
        label = ascii(name) if isinstance(name, str) else "the file object"
        data = read_next_file(f)
        with _ending_as_in_torch(lambda: not data):
            loader = _core.Loader.from_bytes(data, label, verify)
    elif is_url(f):
        from waypost._mirror import download

        loader = download(Url(f), verify)
    else:
        path = to_path(f, "the file to load")
        with _ending_as_in_torch(lambda: os.path.isfile(path) and not os.path.getsize(path)):
            return _core.Loader.from_path(path, verify, keys)
    if keys is not None:
        loader.select(keys)
    return loader


@contextlib.contextmanager
def _ending_as_in_torch(is_empty: Callable[[], bool]) -> Iterator[None]:
    """Loops over a stream end at an `EOFError`, so no other damage may pass for one."""
    try:
        yield
    except DamagedError as error:
        if is_empty():
            raise also(DamagedError, EOFError, str(error)) from None
        raise


def open_loader(f: Any, verify: bool = True, keys: list[str] | None = None) -> _core.Loader:
    loader = _open(f, verify, keys)
    default_order = getattr(
        sys.modules.get("torch.serialization"), "get_default_load_endianness", None
    )
    if default_order and getattr(default_order(), "name", None) == "BIG":
        loader.assume_big_endian()
    return loader


@relaying
def load(
    f: PathLike | IO[bytes],
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = True,
    mmap: bool | None = False,
    keys: Iterable[str] | None = None,
    verify: bool = True,
    allow: Iterable[Any] = (),
    unknown: Literal["error", "opaque"] = "error",
    framework: Literal["auto", "torch", "numpy"] = "auto",
    like: Any = None,
    **pickle_load_args: Any,
) -> Any:
    """Stands in for `torch.load`. Checks checksums, and runs none of the file's code.

    Args:
        f: A path, an fsspec URL, or a binary file object, which is left just after the checkpoint.
            The path may be that of any listed checkpoint, such as a Trainer's folder.
        map_location: As in `torch.load`. A device that this machine lacks gives way to the CPU.
        pickle_module: Its `Unpickler` finds and builds the classes that are allowed.
        weights_only: False builds any class, and so runs whatever the file says, unless
            TORCH_FORCE_WEIGHTS_ONLY_LOAD is set.
        mmap: Maps the tensors instead of reading them. Changing them does not change the file.
        keys: Reads only these top-level entries.
        verify: Whether to compare the checksums of what is read or mapped.
        allow: More classes and functions, or their full names, that may be built.
        unknown: Whether any other class raises `UnsafeError` or comes back as an `Opaque`.
        framework: What tensors become. "auto" is torch if it is installed.
        like: A template of the result, as the value of a `Ref` is for a resume: it gives the
            classes, frameworks and shardings. Only the top-level entries that it has are read.
        pickle_load_args: These go to the `Unpickler`. `encoding` and `errors` have no effect.
    """
    unpickler = _class_in(pickle_module, "Unpickler")
    if unpickler is pickle.Unpickler and (unknown_names := pickle_load_args.keys() - _PICKLE_ARGS):
        raise TypeError(f"load() got an unexpected keyword argument {min(unknown_names)!r}")
    check_choice(unknown, "unknown", "error", "opaque")
    check_choice(framework, "framework", "auto", "torch", "numpy")
    use_torch = framework == "torch" or (framework == "auto" and has_torch())
    if map_location is not None and use_torch:
        from waypost._codec.tensors import check_map_location

        check_map_location(map_location)
    elif map_location not in (None, "cpu"):
        raise UsageError(f"NumPy arrays live on the CPU, not on map_location={map_location!r}")
    # Only a plain False turns safety off: torch also takes None, for its default.
    allowed = None if weights_only is False and not is_safety_forced() else allowed_classes(allow)
    loader = open_loader(f, bool(verify), None if keys is None else to_names(keys, "keys"))
    how = Decoding(
        allowed,
        unknown == "opaque",
        bool(mmap),
        use_torch,
        map_location,
        unpickler,
        pickle_load_args,
    )
    return decode(loader, how) if like is None else load_like(loader, how, like, keys is not None)


@relaying
def verify(path: PathLike) -> Report:
    """Reads a whole checkpoint and reports its damage. Raises `OSError` if it cannot be read."""
    return Report(*_core.verify(to_path(path, "the file to verify")))
