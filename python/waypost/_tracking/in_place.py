"""Restores an object's tensors in the memory that they have.

A captured CUDA graph knows only that memory, and a device may have no room for a second copy. An
object's own tensors are those of its state that nothing else is known to share. They get the saved
values, and then take the place of the saved tensors in the state that the object loads.
"""

import copy
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from typing import Any

from waypost import _core
from waypost._devices.memory import (
    count_users,
    host_address,
    in_memory_order,
    local_part,
    memory_of,
    storage_of,
)
from waypost._devices.placement import usable_device
from waypost._jax.placing import with_jax_arrays
from waypost._tracking.arrays import can_fill, is_array, is_same_memory, is_view
from waypost._tracking.base import is_tensor
from waypost._trees import SCALARS, KeyPath, is_built_in, replaced, walk

_MOST_ITEMS = 4096  # A longer container holds a replay memory's items, which are replaced.

Pairs = dict[KeyPath, tuple[Any, Any]]  # A live tensor, and the saved one that is to fill it.


def on_devices(saved: Any, current: Any, origins: Mapping[int, str]) -> Any:
    """Moves each tensor to the device of its counterpart, or else to the one it was saved from.

    What was a JAX array becomes one, with the sharding of its counterpart.
    """
    if type(saved) in SCALARS or (current is None and not origins):
        return saved
    saved = with_jax_arrays(saved, current, origins)

    def may_need_moving(container: Any, live: Any) -> object:
        can_rebuild = type(container) in (list, tuple) or isinstance(container, dict)
        return can_rebuild and (origins or live is not None)

    moved = {}
    for path, value, live in walk(saved, current, may_need_moving):
        if is_tensor(value):
            origin = origins.get(id(value))
            device = live.device if is_tensor(live) else origin and usable_device(origin)
            if device and device != value.device:
                moved[path] = value.detach().to(device).requires_grad_(value.requires_grad)
    return replaced(saved, moved)


def _arrays_in(tree: Any) -> dict[KeyPath, Any]:
    def is_state(container: Any, _: Any) -> bool:
        is_short = isinstance(container, dict) or len(container) <= _MOST_ITEMS
        return is_built_in(container) and is_short

    return {keys: value for keys, value, _ in walk(tree, enter=is_state) if is_array(value)}


def own_arrays(obj: Any, state: Any, shared_memory: Collection[object]) -> dict[KeyPath, Any]:
    """`state` is the object's state dict, and `shared_memory` that of other tracked objects."""
    arrays = _arrays_in(state)
    attributes = _arrays_in(getattr(obj, "__dict__", None))
    uses = Counter(map(memory_of, arrays.values())) | Counter(map(memory_of, attributes.values()))
    return {
        keys: array
        for keys, array in arrays.items()
        if can_fill(array) and not is_view(array)
        if uses[memory_of(array)] == 1 and memory_of(array) not in shared_memory
    }


def unshared_arrays(obj: Any) -> dict[KeyPath, Any]:
    """The own arrays of an object that may never write to them itself, but only rebind them.

    Other code may then hold one and count on its values, so there must be no second reference to
    it, and no second tensor on its storage. The caller must hold no state dict of the object.
    """
    found = [
        (memory_of(each), weakref.ref(each), storage_of(each))
        for each in _arrays_in(obj.state_dict()).values()
        if can_fill(each)
    ]
    the_call_and_the_object = 2
    alone = {
        memory
        for memory, array, storage in found
        if array() is None or sys.getrefcount(array()) <= the_call_and_the_object
        if storage is None or count_users(storage) == 1
    }
    own = own_arrays(obj, obj.state_dict(), ()) if alone else {}
    return {keys: each for keys, each in own.items() if memory_of(each) in alone}


def has_device_tensors(state: Any) -> bool:
    return any(map(_is_on_a_device, _arrays_in(state).values()))


def pair_up(own: Mapping[KeyPath, Any], saved: Any) -> Pairs:
    """The own tensors that have the form of the saved ones in their places."""

    def form(tensor: Any) -> object:
        local = local_part(tensor)
        return type(tensor), tensor.shape, local.shape, local.dtype, local.layout, local.is_meta

    found = _arrays_in(saved) if own else {}
    places = {memory_of(each): keys for keys, each in found.items()}  # Some may be live ones.
    return {
        keys: (live, found[keys])
        for keys, live in own.items()
        if is_tensor(live) and is_tensor(found.get(keys)) and form(live) == form(found[keys])
        if not (live.requires_grad or found[keys].requires_grad)
        if places.get(memory_of(live), keys) == keys
    }


def with_live_tensors(saved: Any, pairs: Pairs) -> Any:
    return replaced(saved, {keys: live for keys, (live, _) in pairs.items()})


def fill(pairs: Pairs) -> None:
    for live, saved in pairs.values():
        if not is_same_memory(live, saved):
            local_part(live).copy_(local_part(saved))


def fingerprints(arrays: Mapping[Any, Any]) -> dict[Any, int]:
    """Shows whether loading code has written to arrays that `can_fill` accepts."""
    on_host = {key: host_address(each) for key, each in arrays.items()}
    rows = {key: (at, arrays[key].nbytes, 1, 0) for key, at in on_host.items() if at is not None}
    found = dict(zip(rows, _core.checksum_memory([*rows.values()]), strict=True))
    if others := {key: in_memory_order(each) for key, each in arrays.items() if key not in rows}:
        from waypost._tracking.modules.fingerprints import totals

        found |= totals(others)
    return found


def _is_on_a_device(value: Any) -> bool:
    return is_tensor(value) and not (value.is_cpu or value.is_meta)


class Loading:
    """Loads states into an object that has loading code of its own, with no spare device memory."""

    def __init__(
        self,
        current: Any,
        own: Mapping[KeyPath, Any],
        origins: Mapping[int, str] | None,
    ) -> None:
        """`current` is the object's state dict. Without `origins`, it is left to the object to move
        the tensors that are not its own, as an optimizer does."""
        self._current, self._arrays = current, _arrays_in(current)
        self._placing = (None, {}) if origins is None else (current, origins)
        self.own = {keys: each for keys, each in own.items() if _is_on_a_device(each)}

    def load(self, load: Callable[[Any], Any], state: Any) -> Any:
        """Returns what `load` does. The state's tensors may be on the host."""
        pairs = pair_up(self.own, state)
        fill(pairs)
        filled = {keys: local_part(live) for keys, (live, _) in pairs.items()}
        before = fingerprints(filled)
        result = load(on_devices(with_live_tensors(state, pairs), *self._placing))
        if fingerprints(filled) == before:
            return result
        # The object clears its tensors before it copies to them, so it must get separate ones.
        return load(on_devices(state, *self._placing))

    def back_up(self, saved: Any, kept: Mapping[int, Any]) -> Any:
        """A copy of the current state on the host. The objects in `kept` are not copied, and nor is
        what a streamed resume has already filled."""
        memo, incoming = dict(kept), _arrays_in(saved)
        for keys, live in self._arrays.items():
            if is_same_memory(live, incoming.get(keys)):
                memo[id(live)] = live
            elif _is_on_a_device(live) and not live.requires_grad:
                memo[id(live)] = live.to("cpu")
        return copy.deepcopy(self._current, memo)
