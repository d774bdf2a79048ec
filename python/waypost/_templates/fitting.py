"""Rebuilds a stored tree in the form of a template.

A fit has two passes. The first compares the two trees, lists all that differs, and returns a
function. That function is the second pass: it makes the arrays and the containers.
"""

import functools
import sys
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from waypost._codec.dtypes import numpy_dtype, torch_codes
from waypost._errors import some
from waypost._jax.placing import STRONG, WEAK, needs_x64, place, with_jax_arrays
from waypost._jax.tagged import from_tagged
from waypost._templates.nodes import (
    Node,
    array_kind,
    dtype_name,
    is_static,
    open_node,
)
from waypost._templates.storing import Notes, is_list_of_scalars
from waypost._trees import dotted

Build: TypeAlias = Callable[[], Any]
_NUMBERS = (bool, int, float, complex)


class Problem(NamedTuple):
    path: str
    text: str
    is_of_names: bool = False  # Only one side has the path, so the fit can go on without it.


class Place(NamedTuple):
    path: str  # As `only` and `skip` spell it.
    keys: tuple[Any, ...]
    is_free: bool = False  # The loop had changed the form here, so the file's counts.


def _keeping(value: Any) -> Build:
    return lambda: value


def _describe(value: Any) -> str:
    if array_kind(value):
        return f"{dtype_name(value.dtype)} {tuple(value.shape)}"
    return "None" if value is None else f"of type {type(value).__name__}"


def _is_number(value: Any) -> bool:
    numpy_scalar = getattr(sys.modules.get("numpy"), "generic", ())
    return isinstance(value, (*_NUMBERS, numpy_scalar)) or (
        array_kind(value) is not None and not value.shape
    )


def _to_numpy(array: Any) -> Any:
    import numpy

    if array_kind(array) != "torch":
        return array if array_kind(array) == "numpy" else numpy.array(array)
    flat = array.detach().cpu().resolve_conj().contiguous().view(-1)
    bits = flat.view(sys.modules["torch"].uint8).numpy()
    return bits.view(numpy_dtype(torch_codes()[array.dtype])).reshape(array.shape)


def _to_tensor(array: Any, live: Any) -> Any:
    if array_kind(array) != "torch":
        flat = _to_numpy(array).reshape(-1).view("uint8")
        array = sys.modules["torch"].from_numpy(flat).view(live.dtype).view(live.shape)
    if live.is_meta or array.device == live.device:
        return array
    moved = array.detach().to(live.device).requires_grad_(array.requires_grad)
    parameter = sys.modules["torch"].nn.Parameter
    return parameter(moved, array.requires_grad) if type(array) is parameter else moved


class Fitting:
    """One fit. A resume overrides the methods at the end."""

    def __init__(self, notes: Notes, origins: Mapping[int, str]) -> None:
        """`origins` is as in `Decoding`."""
        self._notes, self._origins = notes, origins
        self.problems: list[Problem] = []

    def fit(self, live: Any, saved: Any, at: Place) -> Build:
        changed = self._notes.changed.get(dotted(at.keys))
        at, saved = at._replace(is_free=True) if changed else at, from_tagged(saved)
        if live is None or (type(live) in (dict, list) and not live):
            return self._without_template(live, saved, at)
        if is_list_of_scalars(live) and is_list_of_scalars(saved):
            return self.adopt(live, saved, at)
        if array_kind(live):
            return self._fit_array(live, saved, at)
        node, stored = open_node(live), None if array_kind(saved) else open_node(saved)
        if node is not None and stored is not None:
            has_any_keys = at.is_free or changed is not None
            return self._fit_node(live, node, saved, stored, at, has_any_keys)
        if is_static(live) and saved is None and (not at.is_free or self._was_class(at)):
            return lambda: live
        is_value = stored is None and (_is_number(saved) or not array_kind(saved))
        if at.is_free or (node is None and is_value):
            return self._without_template(live, saved, at)
        return self._differs(live, saved, at)

    def _was_class(self, at: Place) -> bool:
        return dotted(at.keys) in self._notes.classes

    def _differs(self, live: Any, saved: Any, at: Place) -> Build:
        text = f"it is {_describe(saved)} in the file and {_describe(live)} here"
        self.problems.append(Problem(at.path, text))
        return lambda: live

    def _without_template(self, live: Any, saved: Any, at: Place) -> Build:
        if name := self._outermost_classes.get(dotted(at.keys)):
            text = f"it held a {name}; give the template one before resuming, to rebuild it from"
            self.lacks_class(Problem(at.path, text, is_of_names=True))
        return self.adopt(live, saved, at)

    @functools.cached_property
    def _outermost_classes(self) -> dict[str, str]:
        """The name of a class that lay at or below each path."""
        found: dict[str, str] = {}
        for path, name in self._notes.classes.items():
            while path and path not in found:
                found[path], path = name, path.rpartition(".")[0]
        return found

    def _fit_array(self, live: Any, saved: Any, at: Place) -> Build:
        if at.is_free or (_is_number(live) and _is_number(saved) and not array_kind(saved)):
            was_jax = array_kind(saved) == "jax" or self._origins.get(id(saved)) in (STRONG, WEAK)
            is_hint = was_jax or array_kind(saved) == array_kind(live)
            return self._without_template(live if is_hint else None, saved, at)
        if not array_kind(saved) or _describe(saved) != _describe(live):
            return self._differs(live, saved, at)
        if array_kind(live) == "jax" and needs_x64(live.dtype):
            text = f"JAX holds {live.dtype} only after jax.config.update('jax_enable_x64', True)"
            self.problems.append(Problem(at.path, text))
        return self.fill(live, saved, at)

    def _fit_node(
        self, live: Any, node: Node, saved: Any, stored: Node, at: Place, has_any_keys: bool
    ) -> Build:
        maker = stored if at.is_free and not self._was_class(at) else node
        is_blank = not node.items and type(live) is not tuple
        has_any_keys = (has_any_keys or is_blank) and maker.takes_any_keys
        keys = _matching_keys(node, saved, stored)
        parts: dict[Any, Build] = {}
        for stored_key, item in stored.items.items():
            key = keys.get(stored_key, stored_key)
            inner = Place(self.inside(at.path, key), (*at.keys, key), at.is_free)
            if not self.wants(inner.path):
                parts |= {key: _keeping(node.items[key])} if key in node.items else {}
            elif key in node.items:
                parts[key] = self.fit(node.items[key], item, inner)
            elif has_any_keys:
                parts[key] = self._without_template(None, item, inner)
            else:
                text = f"the file has it, but the template has only {some(node.items)} there"
                self.problems.append(Problem(inner.path, text, is_of_names=True))
        for key, item in node.items.items():
            if key in parts:
                continue
            if self.wants(path := self.inside(at.path, key)):
                if has_any_keys:
                    continue
                text = f"the file lacks it, and has only {some(stored.items)} there"
                self.problems.append(Problem(path, text, is_of_names=True))
            parts[key] = _keeping(item)
        order = sorted(parts) if maker.is_sequence else list(parts)
        return lambda: self.assemble(live, saved, maker, {key: parts[key]() for key in order}, at)

    def wants(self, path: str) -> bool:
        return True

    def inside(self, path: str, key: Any) -> str:
        return f"{path}.{key}" if path else str(key)

    def lacks_class(self, problem: Problem) -> None:
        """In a load, None asks for a part as it is stored."""

    def adopt(self, live: Any, saved: Any, at: Place) -> Build:
        """Takes the file's value in the file's form. `live` can only say where arrays belong."""
        return lambda: with_jax_arrays(saved, live, self._origins)

    def fill(self, live: Any, saved: Any, at: Place) -> Build:
        """Gives an array the framework and the devices of a live one with its shape and dtype."""
        kind, origin = array_kind(live), self._origins.get(id(saved))
        if kind == "jax":
            is_tensor = array_kind(saved) == "torch"
            return lambda: place(_to_numpy(saved) if is_tensor else saved, live, origin)
        return lambda: _to_tensor(saved, live) if kind == "torch" else _to_numpy(saved)

    def assemble(self, live: Any, saved: Any, node: Node, items: dict[Any, Any], at: Place) -> Any:
        return node.rebuild(items)


def _matching_keys(node: Node, saved: Any, stored: Node) -> dict[Any, Any]:
    """The template's keys by the file's. Other tools store an index as text."""
    if type(saved) is not dict or stored.items.keys() == node.items.keys():
        return {}
    return {str(key): key for key in node.items if type(key) is int and key not in stored.items}
