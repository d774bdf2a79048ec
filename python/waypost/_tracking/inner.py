"""The optimizers and schedulers inside a tracked object, which is called their owner.

An inner object is restored where it is, since a copy would step no live parameter. An owner's state
dict treats it in one of three ways:

1. It holds the inner object's state, as a good wrapper's does. Nothing more is needed.
2. It holds the inner object itself, as a scheduler's `__dict__` does. The file then has the
   object's state in that place, or None if the object is tracked in its own right.
3. It leaves the inner object out. The file then has that state under the extra key "held_objects".
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

from waypost._tracking.base import (
    Capturing,
    Restoring,
    Tracked,
    is_module,
    is_optimizer,
    is_scheduler,
    is_stateful,
    is_tensor,
    is_zero,
)
from waypost._trees import SCALARS, KeyPath, dotted, is_built_in, replaced, walk

HELD = "held_objects"
_MOST_ITEMS = 32  # A longer container holds data, and no optimizers.


def _search(tree: Any) -> Iterator[tuple[KeyPath, Any]]:
    """Yields the objects with a state dict that lie near the top of the tree."""

    def is_small(container: Any, _: Any) -> bool:
        is_root = container is tree and isinstance(tree, dict)
        return is_root or (is_built_in(container) and len(container) <= _MOST_ITEMS)

    for path, value, _ in walk(tree, enter=is_small):
        is_named = path and all(type(key) in (str, int) for key in path)
        if is_named and not is_tensor(value) and is_stateful(type(value)):
            yield path, value


def held_by(owner: Any) -> dict[str, Any]:
    """The inner objects among the owner's attributes. A scheduler does not own its optimizer."""
    attributes = dict(getattr(owner, "__dict__", {}))
    if is_optimizer(owner):
        for name in ("state", "param_groups", "defaults"):
            attributes.pop(name, None)
    held: dict[int, tuple[str, Any]] = {}
    for path, value in () if is_zero(owner) else _search(attributes):
        if is_scheduler(value) or (is_optimizer(value) and not is_scheduler(owner)):
            held.setdefault(id(value), (dotted(path), value))
    held.pop(id(owner), None)
    return dict(held.values())


def optimizers_within(owner: Any) -> list[Any]:
    """The owner, if it is an optimizer, and the optimizers inside it at any depth."""
    found = [owner]
    for each in found:
        found += [one for one in held_by(each).values() if all(one is not old for old in found)]
    return list(filter(is_optimizer, found))


def stored_optimizers(
    path: str, owner: Any, above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Yields each optimizer within with the paths at which a file may hold its state dict."""
    if is_optimizer(owner):
        yield path, owner
    for name, inner in held_by(owner).items():
        if id(inner) not in above:
            for place in (f"{path}.{HELD}.{name}", f"{path}.{name}"):
                yield from stored_optimizers(place, inner, (*above, id(owner)))


def is_included(inner: Any, state: Any) -> bool:
    """Whether the owner's state dict has the inner object's state."""
    values = [value for _, value, _ in walk(state, enter=is_built_in)]
    mappings = [value for value in values if isinstance(value, dict)]
    if not is_optimizer(inner):
        own = inner.state_dict()
        numbers = {key: value for key, value in own.items() if type(value) in SCALARS}
        return any(
            own.keys() <= each.keys() and all(_is_same(each[key], numbers[key]) for key in numbers)
            for each in mappings
        )
    present = set(map(id, values))
    groups = [group for each in optimizers_within(inner) for group in each.param_groups]
    tables = [each.state for each in optimizers_within(inner)]

    def is_there(key: Any, value: Any) -> bool:
        if type(value) not in SCALARS:
            return id(value) in present
        return any(key in each and _is_same(each[key], value) for each in mappings)

    return all(
        any(_is_same(each.get("lr"), group.get("lr")) for each in mappings) for group in groups
    ) and all(
        id(own) in present or all(is_there(*item) for item in own.items())
        for table in tables
        for own in table.values()
        if isinstance(own, Mapping)
    )


def _is_same(one: Any, other: Any) -> bool:
    return one is other or (type(one) in SCALARS and type(other) in SCALARS and one == other)


def live_objects(state: Any, tracked_ids: Callable[[], Collection[int]]) -> dict[KeyPath, Any]:
    """The objects in a state dict that must not be copied, by key path."""
    return {
        path: value
        for path, value in _search(state)
        if is_optimizer(value)
        or is_scheduler(value)
        or (is_module(value) and id(value) in tracked_ids())
    }


def capture_inner(owner: Tracked, state: Any, capturing: Capturing) -> Any:
    """Returns the owner's state dict as the file is to have it."""
    held = held_by(owner.obj)
    if is_optimizer(owner.obj) and not held:
        return state
    live = live_objects(state, capturing.tracked_ids)

    def is_elsewhere(obj: Any) -> bool:
        return id(obj) in capturing.tracked_ids() or id(obj) in owner.owner_ids

    def capture(path: KeyPath, obj: Any) -> Any:
        return None if is_elsewhere(obj) else owner.track_inner(path, obj).capture(capturing)

    stored = replaced(state, {path: capture(path, obj) for path, obj in live.items()})
    if stored_paths := [dotted(path) for path, obj in live.items() if not is_elsewhere(obj)]:
        capturing.notes[owner.path]["inner"] = stored_paths
    left_out = {
        name: obj
        for name, obj in held.items()
        if not is_elsewhere(obj)
        and id(obj) not in map(id, live.values())
        and not is_included(obj, stored)
    }
    if left_out and isinstance(stored, dict):
        return {
            **stored,
            HELD: {name: capture((HELD, name), obj) for name, obj in left_out.items()},
        }
    for name in left_out:
        capturing.warn(
            owner.path,
            name,
            f"a resume would not be exact: the state_dict of {owner.path!r} leaves out its "
            f"{name!r}. Track that too",
        )
    return stored


def split_inner(
    owner: Tracked, saved: Any, current: Any, restoring: Restoring
) -> tuple[Any, list[tuple[Tracked, Any]]]:
    """Returns what the owner is to load, and each inner object with what that is to load."""
    parts: list[tuple[KeyPath, Any, Any]] = []
    if isinstance(saved, dict) and HELD in saved:
        saved, held = dict(saved), held_by(owner.obj)
        for name, state in saved.pop(HELD).items():
            if name in held:
                parts.append(((HELD, name), held[name], state))
            elif restoring.selection.wants(f"{owner.path}.{HELD}.{name}"):
                restoring.refuse_or_warn(owner.path, f"it held a {name!r}, and now holds none")
    live = live_objects(current, restoring.tracked_ids)
    for name in restoring.notes.get(owner.path, {}).get("inner", ()):
        if name not in map(dotted, live) and restoring.selection.wants(f"{owner.path}.{name}"):
            restoring.refuse(owner.path, f"its {name!r} has state; create that before resuming")
    kept = {}
    for path, obj in live.items():
        state = saved
        try:
            for key in path:
                state = state[key]
        except (LookupError, TypeError):
            continue
        kept[path] = obj
        # Release 0.1 stored a pickled copy.
        parts.append((path, obj, state.state_dict() if is_stateful(state) else state))
    return replaced(saved, kept), [
        (owner.track_inner(path, obj), state)
        for path, obj, state in parts
        if state is not None
        and id(obj) not in restoring.tracked_ids()
        and id(obj) not in owner.owner_ids
        and restoring.selection.wants(dotted((owner.path, *path)))
    ]
