"""Builds Python values from what the core has parsed and vetted, with the stock unpickler.

The core gives a pickle, an allocation `(dtype, shape, is_numpy, device)` for each storage, and for
each slot in the pickle either the number of an allocation that is the tensor, or a `View`.
"""

import functools
import importlib.util
import io
import os
import pickle
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from waypost import _core, _slots
from waypost._codec.arrays import ArrayMaker
from waypost._codec.collector import collector_paused
from waypost._codec.homes import Homes
from waypost._codec.safety import Allowed
from waypost._devices import uploads
from waypost._errors import Error, UnsafeError, in_place_of
from waypost._jax.tagged import without_tags

if TYPE_CHECKING:
    _Base = pickle.Unpickler
else:
    _Base = object


@dataclass
class Decoding:
    """The options of one load."""

    allowed: Allowed | None = field(default_factory=dict)  # None allows every class.
    opaque: bool = False
    mmap: bool = False
    use_torch: bool = True
    map_location: Any = None
    unpickler: type = pickle.Unpickler  # That of the caller's `pickle_module`.
    unpickler_options: dict[str, Any] = field(default_factory=dict)
    is_shared: bool | None = None  # Whether other processes here read the same, if that is known.
    homes: Homes | None = None
    # `decode` notes here, by id, the device that each tensor was saved from, unless it is the CPU.
    origins: dict[int, str] = field(default_factory=dict)


def _is_installed(package: str) -> bool:
    if package in sys.modules:
        return sys.modules[package] is not None
    return importlib.util.find_spec(package) is not None


def has_torch() -> bool:
    return _is_installed("torch")


class _Unpickler(_Base):
    """`_unpickler_class` puts this on top of the stock `Unpickler`, or of the caller's."""

    def __init__(self, data: bytes, how: Decoding, add_traits: Callable[..., Any]) -> None:
        super().__init__(io.BytesIO(data), **{**how.unpickler_options, "fix_imports": False})
        self._how = how
        self._markers = {
            "dress": add_traits,
            "name": _slots.name,
            "recipe": _slots.recipe,
            "as_key": _slots.as_key,
        }

    def find_class(self, module: str, name: str) -> Any:
        if module == _slots.__name__:
            return self._markers[name]
        allowed, full_name = self._how.allowed, f"{module}.{name}"
        if allowed is not None and allowed.get(full_name) is not None:
            return allowed[full_name]
        safe = _core.is_safe_name(module, name)
        if allowed is not None and not safe and full_name not in allowed:
            outer, _, attribute = name.rpartition(".")
            if not outer or "builtins.getattr" not in allowed:
                raise UnsafeError(f"{full_name!r} is not allowed")
            return getattr(self.find_class(module, outer), attribute)
        if safe and not self._how.use_torch and module.partition(".")[0] == "torch":
            return ArrayMaker.stand_in(module, name)
        if safe and name == "_rebuild_wrapper_subclass":
            from waypost._codec.tensors import TensorMaker

            return TensorMaker(self._how.map_location).rebuild_wrapper
        if safe and module == "jax.numpy" and not _is_installed("jax"):
            return lambda array: array
        if safe and module == "pathlib" and name == "WindowsPath":
            name = "PureWindowsPath"
        if safe and module.startswith("numpy.") and "core" in module:
            module = _numpy_core() + module.partition("core")[2]
        try:
            outer, *inner = name.split(".")
            return functools.reduce(getattr, inner, super().find_class(module, outer))
        except (ImportError, AttributeError) as error:
            message = (
                f"the file needs {full_name!r}, which cannot be imported here ({error}); install "
                "it, or load with unknown='opaque' in place of allowing it"
            )
            raise in_place_of(error, Error, message) from error


@functools.cache
def _unpickler_class(base: type) -> type[_Unpickler]:
    return type("_Unpickler", (_Unpickler, base), {})


def _numpy_core() -> str:
    import numpy

    return "numpy.core" if numpy.__version__.startswith("1.") else "numpy._core"


def _is_shared(how: Decoding) -> bool | None:
    """Whether other processes here read the same bytes. None lets the core ask the launcher."""
    if how.is_shared is not None or "LOCAL_WORLD_SIZE" in os.environ:
        return how.is_shared
    dist = sys.modules.get("torch.distributed")  # Ranks from `spawn` have no launcher to ask.
    if dist and dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1:
        return True
    return None


def _read_tensors(
    loader: _core.Loader, allocations: list[Any], slots: list[Any], how: Decoding
) -> tuple[list[Any], ArrayMaker]:
    """Returns a value for each slot."""
    is_shared = _is_shared(how)

    def read_parts(rows: list[tuple[int, int, int, int]]) -> None:
        loader.read_parts(rows, is_shared)

    maker = ArrayMaker()
    if how.use_torch and not all(is_numpy for _, _, is_numpy, _ in allocations):
        from waypost._codec.tensors import TensorMaker

        maker = TensorMaker(how.map_location, slots if loader.reads_parts else None)
    homes, unread = {}, {}
    if how.homes is not None:
        homes = how.homes.assign(allocations, slots, loader.paths(), loader.sizes())
        unread = homes if how.homes.are_read else {}
        slots = [each[0] if type(each) is tuple and each[0] in homes else each for each in slots]
    addresses = maker.allocate(allocations, loader.map() if how.mmap else None, homes)
    loader.read_into(addresses, [*unread, *maker.left_for_later()], is_shared)
    if unread:
        uploads.read_into(unread, read_parts)
    maker.read_later(read_parts)
    return maker.finish(slots), maker


@collector_paused()
def decode(loader: _core.Loader, how: Decoding) -> Any:
    allowed = None if how.allowed is None else set(how.allowed)
    data, allocations, slots = loader.plan(allowed, how.opaque)
    table, maker = _read_tensors(loader, allocations, slots, how)
    if any(device for _, _, _, device in allocations):
        for slot, made in zip(slots, table, strict=True):
            if device := allocations[slot if isinstance(slot, int) else slot[0]][3]:
                how.origins[id(made)] = device

    unpickler = _unpickler_class(how.unpickler)(data, how, maker.add_traits)
    unpickler.persistent_load = table.__getitem__  # type: ignore[method-assign]
    try:
        value = unpickler.load()
        maker.validate()
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:
        message = f"cannot rebuild the objects in {loader.name}: {error!r}"
        raise in_place_of(error, Error, message) from error
    return without_tags(value, data)
