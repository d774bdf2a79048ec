"""Turns a tree into plain containers, with the notes that a later fit needs.

A restarted script builds the tree as it was at `track`, and that is the next template. So a save
compares the tree with its outline from that time. Where the loop has changed the form, as by
filling in a None or growing an array, the notes say so, and the template does not bind there.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from waypost._errors import UsageError
from waypost._jax.arrays import ON_SEVERAL_HOSTS, is_abstract, spans_hosts
from waypost._jax.pytrees import static_settings
from waypost._templates.nodes import (
    PLAIN_CONTAINERS,
    PLAIN_DICTS,
    Node,
    array_kind,
    dtype_name,
    is_plain_value,
    is_static,
    open_node,
)
from waypost._templates.ref import Ref
from waypost._trees import SCALARS

_MOST_LEVELS = 100


class Outline(NamedTuple):
    """A tree without its values."""

    form: object  # A node's class, an array's framework, shape and dtype, or one of the two below.
    items: Mapping[Any, "Outline"] = {}
    takes_any_keys: bool = True
    settings: object = None  # The numbers and strings among a pytree's static fields.


_VALUE, _STATIC = Outline("value"), Outline("static")


@dataclass
class Notes:
    """Both are by dotted path."""

    # The loop has changed these. True is for all inside as well, and False for a node's keys alone.
    changed: dict[str, bool] = field(default_factory=dict)
    classes: dict[str, str] = field(default_factory=dict)  # Only a template can rebuild these.


def is_list_of_scalars(value: Any) -> bool:
    """Such a list, a history of losses for one, is a single value, whose length is free."""
    return type(value) is list and SCALARS.issuperset(map(type, value))


def arrays_in(tree: Any, path: str) -> Iterator[tuple[str, Any]]:
    """Yields each with its path. The tree must have passed `take_apart`."""
    if array_kind(tree):
        yield path, tree
    elif not is_list_of_scalars(tree) and (node := open_node(tree)) is not None:
        for key, item in node.items.items():
            yield from arrays_in(item, f"{path}.{key}")


def take_apart(tree: Any, path: str, is_template: bool = False) -> tuple[Any, Outline]:
    """Returns the tree as plain containers of the same leaves, or raises if it has no such form."""

    def visit(value: Any, path: str, level: int) -> tuple[Any, Outline]:
        if type(value) in SCALARS:
            return value, _VALUE
        if kind := array_kind(value):
            if kind == "jax":
                _check_jax_leaf(value, path, is_template)
            elif kind == "torch" and not value.is_leaf:
                value = value.detach()
            return value, Outline((kind, tuple(value.shape), dtype_name(value.dtype)))
        if is_list_of_scalars(value):
            return list(value), Outline(list)
        if (node := open_node(value)) is None:
            if is_static(value):
                return None, _STATIC
            if not is_plain_value(value):
                _refuse_class(value, path)
            return value, _VALUE
        if level == _MOST_LEVELS:
            start = ".".join(path.split(".")[:6])
            raise UsageError(f"cannot save '{start}...': it holds itself. Take the cycle out")
        parts = {key: visit(item, f"{path}.{key}", level + 1) for key, item in node.items.items()}
        plain = _as_plain(value, node, {key: item for key, (item, _) in parts.items()})
        outlines = {key: each for key, (_, each) in parts.items()}
        return plain, Outline(type(value), outlines, node.takes_any_keys, static_settings(value))

    return visit(tree, path, 0)


def _as_plain(value: Any, node: Node, items: dict[Any, Any]) -> Any:
    if type(value) in PLAIN_CONTAINERS:
        return node.rebuild(items)
    return list(items.values()) if node.is_sequence else items


def _check_jax_leaf(leaf: Any, path: str, is_template: bool) -> None:
    if spans_hosts(leaf):
        raise UsageError(f"cannot save {path!r}: the JAX array there {ON_SEVERAL_HOSTS}")
    if is_abstract(leaf) and not is_template:
        raise UsageError(
            f"cannot save {path!r}: it is a ShapeDtypeStruct, which has no values. Where resume() "
            "has not filled it in, as in a new run, assign real arrays before saving"
        )


def _refuse_class(value: Any, path: str) -> NoReturn:
    raise TypeError(
        f"cannot save {path!r}: a Ref pickles no class, and this {type(value).__name__} is no "
        "array, plain value, container, dataclass or JAX pytree. Take it out of the Ref, and track "
        "it by itself if it has state"
    )


def compare(now: Outline, first: Outline, path: str) -> Notes:
    """Raises if a template with the first outline could not rebuild the tree."""
    notes = Notes()

    def visit(now: Outline, first: Outline, path: str, is_noted: bool) -> None:
        is_class = isinstance(now.form, type) and now.form not in PLAIN_CONTAINERS
        is_same_form = now.form == first.form
        if is_class or now is _STATIC:
            name = getattr(now.form, "__name__", "function")
            notes.classes[path] = name
            if not is_same_form:
                _refuse_new(path, f"this {name} was not there")
        if not is_same_form or now.items.keys() != first.items.keys():
            if not now.takes_any_keys:
                _refuse_new(path, f"this {name} had other keys")
            if not is_noted:
                is_noted = notes.changed[path] = not (is_same_form and now.form in PLAIN_DICTS)
        for key, item in now.items.items():
            if item is not _VALUE or (key in first.items and not is_noted):
                before = first.items.get(key)
                visit(item, before or _VALUE, f"{path}.{key}", is_noted or before is None)

    visit(now, first, path, False)
    return notes


def changed_settings(now: Outline, first: Outline, path: str) -> Iterator[str]:
    """The paths of the nodes whose static fields the loop has changed."""
    if now.form == first.form and now.settings != first.settings:
        yield path
    for key, item in now.items.items():
        if key in first.items and (item.items or item.settings):
            yield from changed_settings(item, first.items[key], f"{path}.{key}")


def _refuse_new(path: str, problem: str) -> NoReturn:
    raise UsageError(
        f"cannot save {path!r}: {problem} at track(), so a restarted job would have no template to "
        "rebuild it from. Build it before track(), or keep only dicts, lists and tuples there"
    )


def without_refs(obj: Any) -> Any:
    """The plain form of a `Ref`, or a dict with that of each `Ref` among its entries."""
    if type(obj) is Ref:
        return take_apart(obj.value, "value")[0]
    if type(obj) is not dict or Ref not in map(type, obj.values()):
        return obj
    return {
        key: take_apart(each.value, str(key))[0] if type(each) is Ref else each
        for key, each in obj.items()
    }
