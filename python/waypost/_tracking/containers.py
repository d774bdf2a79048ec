"""Tracks dicts, lists and records, which a resume fills in place.

A record is a namespace or a mutable dataclass. A holder is an item that is tracked in its own
right: an object of a registered kind, a record, a dict of the user's own class, or a container with
a holder inside. Any other item is saved as a value. A tuple cannot change, so its items are filled,
and where one has to be replaced the container around the tuple gets a new one.
"""

import argparse
import dataclasses
import enum
import inspect
import sys
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Hashable, Mapping, MutableMapping
from typing import Any

from waypost._errors import MismatchError, UsageError, some
from waypost._jax.arrays import is_jax_array, is_jax_leaf
from waypost._jax.placing import STRONG, WEAK
from waypost._templates.nodes import is_static
from waypost._templates.storing import take_apart
from waypost._tracking.arrays import TrackedArray, can_fill, is_array, is_stepped, is_view
from waypost._tracking.base import Capturing, Restoring, Tracked, is_stateful, is_tensor
from waypost._tracking.in_place import on_devices
from waypost._tracking.registry import track_object, track_stateful
from waypost._trees import SCALARS, dotted, is_built_in, walk

# Objects are looked for only so far inside containers, since a replay memory can be huge.
_MOST_ITEMS = 1024
_MOST_LEVELS = 8
_STOCK_DICTS = (dict, OrderedDict, defaultdict, Counter)


def is_small(container: Any, _: Any = None) -> bool:
    return is_built_in(container) and len(container) <= _MOST_ITEMS


def _holds_stepped(tree: Any, restoring: Restoring) -> bool:
    nodes = walk(tree, enter=is_small)
    return any(is_stepped(value, restoring) for _, value, _ in nodes)


def _placed(path: str, saved: Any, current: Any, restoring: Restoring) -> Any:
    try:
        return on_devices(saved, current, restoring.origins)
    except MismatchError as error:
        restoring.refuse(path, str(error))


def _is_constant(value: Any) -> bool:
    return isinstance(value, Hashable) and not is_array(value) and not isinstance(value, tuple)


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) is type(other) and _is_constant(one) and bool(one == other))


def fields_of(obj: Any) -> dict[Any, Any]:
    """The contents of a mapping or a record."""
    if isinstance(obj, Mapping):
        return dict(obj)
    if dataclasses.is_dataclass(obj):
        return {each.name: getattr(obj, each.name) for each in dataclasses.fields(obj)}
    return dict(vars(obj))


def is_record(obj: Any) -> bool:
    if dataclasses.is_dataclass(obj) and not isinstance(obj, type):
        return not obj.__dataclass_params__.frozen  # type: ignore[attr-defined]
    return isinstance(obj, argparse.Namespace | types.SimpleNamespace)


def _is_own_dict(obj: Any) -> bool:
    """A safe load would refuse such a class, as configs like EasyDict have."""
    return isinstance(obj, dict) and type(obj) not in _STOCK_DICTS


def _as_holder(path: str, obj: Any, parent: Tracked) -> Tracked | None:
    if is_array(obj) or parent.level >= _MOST_LEVELS:
        return None
    tracked = track_object(path, obj)
    if tracked is None and is_record(obj):
        tracked = TrackedFields(path, obj)
    if tracked is None:
        if not isinstance(obj, (list, tuple, MutableMapping)) or len(obj) > _MOST_ITEMS:
            return None
        tracked = (TrackedFields if isinstance(obj, MutableMapping) else TrackedItems)(path, obj)
    tracked.nest_in(parent)
    if not isinstance(tracked, _Container) or tracked.children():
        return tracked
    # One that came after `track` will not be there to fill, so it is stored as a value.
    lasting = parent.first_paths is None or path in parent.first_paths
    return tracked if lasting and (is_record(obj) or _is_own_dict(obj)) else None


def _has_state(path: str, items: tuple[Any, ...]) -> bool:
    """Whether a tuple has any item to fill. Raises if an item could be neither filled nor equal."""
    found = False
    for index, item in enumerate(items):
        inner = f"{path}.{index}"
        if isinstance(item, tuple):
            found |= _has_state(inner, item)
        elif item is None or isinstance(item, enum.Enum) or hasattr(item, "__qualname__"):
            continue
        elif not _is_constant(item) or inspect.getattr_static(item, "__eq__") is object.__eq__:
            found |= adapt(inner, item) is not None
        else:
            found |= track_object(inner, item) is not None
    return found


def adapt(path: str, obj: Any) -> Tracked:
    """Chooses how any object is tracked, or raises `TypeError`."""
    if is_array(obj):
        return TrackedArray(path, obj)
    if (tracked := track_object(path, obj)) is not None:
        return tracked
    if is_record(obj) or isinstance(obj, MutableMapping):
        return TrackedFields(path, obj)
    if isinstance(obj, tuple) and _has_state(path, obj):
        return TrackedItems(path, obj)
    if isinstance(obj, list | deque | set):
        return TrackedItems(path, obj)
    if is_stateful(obj) and not isinstance(obj, type):  # A proxy forwards the two methods.
        return track_stateful(path, obj)
    as_ref = (
        "Track waypost.Ref(value), and assign its .value. Or give" if _suits_ref(obj) else "Give"
    )
    raise TypeError(
        f"cannot track {path!r}: this {type(obj).__name__} cannot be restored in place. {as_ref} "
        "it state_dict and load_state_dict, or pass it as "
        f"save(step, state={{{path!r}: ...}}) and read it back with resume().load()"
    )


def _suits_ref(obj: Any) -> bool:
    try:
        take_apart(obj, "", is_template=True)
    except (TypeError, UsageError):
        return False
    return not is_static(obj)


class _Container(Tracked):
    def _contents(self) -> dict[Any, Any]:
        raise NotImplementedError

    def _holders(self) -> dict[Any, Tracked]:
        found = (
            (key, _as_holder(f"{self.path}.{key}", value, self))
            for key, value in self._contents().items()
            if type(value) not in SCALARS
        )
        return {key: tracked for key, tracked in found if tracked is not None}

    def children(self) -> list[Tracked]:
        return list(self._holders().values())

    def size_bytes(self) -> int:
        values = self._contents().values() if isinstance(self, TrackedFields) else self.obj
        own = sum(TrackedArray("", each).size_bytes() for each in values if is_array(each))
        return own + sum(each.nbytes for each in self._jax_leaves().values() if is_jax_array(each))

    def _jax_leaves(self) -> dict[str, Any]:
        """Those that no holder has, by path."""
        if sys.modules.get("jax") is None or (
            isinstance(self, TrackedItems) and len(self.obj) > _MOST_ITEMS
        ):
            return {}
        holders = self._holders()
        values = {key: each for key, each in self._contents().items() if key not in holders}
        nodes = walk(values, enter=lambda each, _: each is values or is_small(each))
        return {dotted((self.path, *keys)): each for keys, each, _ in nodes if is_jax_leaf(each)}

    def jax_paths(self) -> list[str]:
        return list(self._jax_leaves())

    def capture(self, capturing: Capturing) -> Any:
        holders = self._holders()
        if holders:
            capturing.notes[self.path] = {"objects": [str(key) for key in holders]}
        return self._contents() | {key: each.capture(capturing) for key, each in holders.items()}

    def _restored(self, saved: Mapping[Any, Any], restoring: Restoring) -> dict[Any, Any]:
        """Returns the new contents. Items that are filled in place stay, with a change planned."""
        contents, holders = self._contents(), self._holders()
        objects = restoring.notes.get(self.path, {}).get("objects", ())
        restored = {}
        for key, value in saved.items():
            path = restoring.selection.inside(self.path, key)
            if not restoring.selection.wants(path):
                continue
            current = contents.get(key)
            if str(key) in objects and key not in holders:
                restoring.refuse(path, "it was an object with state; create it before resuming")
            inner = holders.get(key) or self._in_place(path, current, value, restoring)
            if inner is None:
                value = _placed(path, value, current, restoring)
                restored[key] = restoring.selection.merge(path, current, value)
            else:
                if isinstance(inner, TrackedItems):
                    inner.is_replaceable = not self._is_fixed()
                restoring.add(inner, value)
                restored[key] = inner.successor if isinstance(inner, TrackedItems) else current
        for key, current in contents.items():
            if key in restored:
                continue
            if not restoring.selection.wants(restoring.selection.inside(self.path, key)):
                restored[key] = current
            elif key in holders or is_record(self.obj) or is_stepped(current, restoring):
                to_skip = [restoring.selection.inside(self.path, key)]
                restoring.refuse_or_warn(self.path, f"the file lacks {key!r}", to_skip)
                restored[key] = current
        return restored

    def _is_fixed(self) -> bool:
        """Whether no item can be replaced."""
        return False

    def _in_place(
        self, path: str, current: Any, saved: Any, restoring: Restoring
    ) -> Tracked | None:
        """Others may hold a reference to a tensor or container, so it is filled, not replaced."""
        both_dicts = isinstance(current, MutableMapping) and isinstance(saved, Mapping)
        inner: Tracked | None = None
        is_sequence = isinstance(current, list | deque | set | tuple)
        if is_stepped(current, restoring) or (is_array(current) and self._is_fixed()):
            inner = TrackedArray(path, current)
        elif self.level >= _MOST_LEVELS:
            return None
        elif isinstance(self.obj, list | deque | set) and not _holds_stepped(current, restoring):
            return None  # A list's items may be shared with other code, so they are replaced.
        elif both_dicts:
            inner = TrackedFields(path, current)
        elif is_array(current) and restoring.origins.get(id(saved)) not in (STRONG, WEAK):
            array = TrackedArray(path, current)
            writable = not is_view(current) and (is_tensor(current) or current.flags.writeable)
            inner = array if restoring.source or (writable and array.fits(saved)) else None
        elif is_sequence and type(saved) is type(current):
            is_plain = type(current) in (list, deque, set)
            if is_plain or self._is_fixed() or _holds_stepped(current, restoring):
                inner = TrackedItems(path, current)
        # One live value under two keys cannot be filled from two different saved values.
        if inner is None or restoring.overwritten.setdefault(id(current), id(saved)) != id(saved):
            return None
        inner.nest_in(self)
        return inner


class TrackedFields(_Container):
    """A dict, a dataclass or a namespace. The file holds a plain dict."""

    def _contents(self) -> dict[Any, Any]:
        return fields_of(self.obj)

    def fillable_arrays(self, restoring: Restoring) -> Mapping[str, Any]:
        def is_dict(container: Any, _: Any) -> bool:
            return isinstance(container, dict)

        return {
            dotted((self.path, *keys)): value
            for keys, value, _ in walk(self._contents(), enter=is_dict)
            if self.level + len(keys) <= _MOST_LEVELS
            if is_array(value) and not is_view(value) and can_fill(value)
        }

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        before = self._contents()
        after = self._restored(restoring.expect_mapping(self.path, saved), restoring)
        if dataclasses.is_dataclass(self.obj):
            if unknown := after.keys() - before.keys():
                restoring.refuse_or_warn(
                    self.path,
                    f"the class lacks the fields {some(unknown)}",
                    sorted(f"{self.path}.{name}" for name in unknown),
                )
            after = {name: after[name] for name in before}
        restoring.plan_assignment(self.path, self._assign, after, lambda: before)

    def _assign(self, contents: dict[Any, Any]) -> None:
        if dataclasses.is_dataclass(self.obj):
            for name, value in contents.items():
                setattr(self.obj, name, value)
            return
        target = self.obj if isinstance(self.obj, MutableMapping) else vars(self.obj)
        if type(target) in _STOCK_DICTS:
            target.clear()  # The keys get their saved order.
        # Any other mapping may refuse a key, so it loses none until it has taken all the others.
        for key, value in contents.items():  # Not `update`, which a Counter takes as adding.
            if key not in target or target[key] is not value:
                target[key] = value
        for key in [key for key in target if key not in contents]:
            del target[key]


class TrackedItems(_Container):
    """A list, deque or set, or a tuple of objects. The file holds a list."""

    def __init__(self, path: str, obj: Any) -> None:
        super().__init__(path, obj)
        self.is_replaceable = False  # Whether the container around it can take a new tuple.
        self.successor = obj  # After `prepare`, what that container is to hold.

    def _is_fixed(self) -> bool:
        return isinstance(self.obj, tuple) and not self.is_replaceable

    def _contents(self) -> dict[Any, Any]:
        return dict(enumerate(self.obj))

    def _holders(self) -> dict[Any, Tracked]:
        return super()._holders() if len(self.obj) <= _MOST_ITEMS else {}

    def fillable_arrays(self, restoring: Restoring) -> Mapping[str, Any]:
        items = self._contents().items() if len(self.obj) <= _MOST_ITEMS else ()
        return {
            f"{self.path}.{index}": item
            for index, item in items
            if is_stepped(item, restoring) and can_fill(item)
        }

    def capture(self, capturing: Capturing) -> Any:
        return list(super().capture(capturing).values() if self._holders() else self.obj)

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        if not isinstance(saved, list | tuple | deque | set):
            restoring.refuse(self.path, f"the file holds a {type(saved).__name__} there")
        if type(saved) is set and restoring.selection.skips_inside(self.path):
            return  # Its members have no paths of their own.
        before = list(self.obj)
        noted = self.path in restoring.notes or restoring.selection.is_divided(self.path)
        is_tuple = isinstance(self.obj, tuple)
        if noted or is_tuple or self._holders() or _holds_stepped(before[:_MOST_ITEMS], restoring):
            restored = self._restored(dict(enumerate(saved)), restoring)
            after = [restored[index] for index in sorted(restored)]
        else:
            after = _placed(self.path, list(saved), before, restoring)
        if is_tuple:
            if len(after) == len(before) and all(map(_is_same, after, before)):
                return
            if not self.is_replaceable:
                restoring.refuse(self.path, "a tuple cannot change; track a list")
            self.successor = getattr(type(self.obj), "_make", tuple)(after)
            return
        restoring.plan_assignment(self.path, self._assign, after, lambda: before)

    def _assign(self, items: list[Any]) -> None:
        self.obj.clear()
        (self.obj.update if isinstance(self.obj, set) else self.obj.extend)(items)
