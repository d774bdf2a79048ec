"""Tracks any object with `state_dict` and `load_state_dict` that is of no other kind."""

import copy
import inspect
from collections.abc import Collection, Mapping
from typing import Any

from waypost._devices.placement import usable_device
from waypost._tracking.attributes import note_counters, plan_counters, warn_if_left_out
from waypost._tracking.base import (
    Capturing,
    Change,
    Restoring,
    Tracked,
    Undo,
    is_a,
    is_tensor,
    mismatch,
)
from waypost._tracking.inner import capture_inner, live_objects, optimizers_within, split_inner
from waypost._tracking.optimizer_loading import back_up_tables, loading_in_place, parameters_of
from waypost._trees import SCALARS, KeyPath, dotted, replace, walk

_SCHEDULERS = "torch.optim.lr_scheduler"


def on_devices(saved: Any, current: Any, origins: Mapping[int, str]) -> Any:
    """Moves each tensor to the device of its counterpart, or else to the one it was saved from."""
    if type(saved) in SCALARS or (current is None and not origins):
        return saved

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
    return replace(saved, moved)


def _tensor_pairs(one: Any, other: Any) -> dict[KeyPath, tuple[Any, Any]]:
    """The tensors that two states have in the same places."""

    def is_comparable(theirs: Any, ours: Any) -> object:
        if isinstance(theirs, list):  # Other lists may be long, and seldom hold tensors.
            return theirs and is_tensor(theirs[0]) and isinstance(ours, list)
        return isinstance(theirs, Mapping) and isinstance(ours, Mapping)

    found = walk(one, other, is_comparable)
    return {keys: (a, b) for keys, a, b in found if is_tensor(a) and is_tensor(b)}


def _load(obj: Any, state: Any, uncast: Collection[KeyPath]) -> dict[KeyPath, tuple[Any, Any]]:
    """Loads the state, and returns its tensors, each with the one that the object then has.

    An average of the weights may cast its values to their dtype. That is undone for `uncast`.
    """
    obj.load_state_dict(state)
    pairs = _tensor_pairs(state, obj.state_dict())
    for keys, (given, loaded) in pairs.items():
        if given.dtype != loaded.dtype and given.shape == loaded.shape and keys in uncast:
            loaded.data = given.detach().to(loaded.device, copy=True)
    return pairs


def _without_torchs_functions(state: Any) -> Any:
    if type(state) is not dict:
        return state
    kept = {
        key: value
        for key, value in state.items()
        if not (inspect.isroutine(value) and getattr(value, "__module__", None) == _SCHEDULERS)
    }
    if type(chained := kept.get("_schedulers")) is list:
        kept["_schedulers"] = [_without_torchs_functions(each) for each in chained]
    return kept


def state_to_save(obj: Any) -> Any:
    """In older torch, `OneCycleLR`'s state holds one of its own functions. A safe load refuses
    code, and the constructor sets it again. A user's functions stay, since they may change."""
    state = obj.state_dict()
    return _without_torchs_functions(state) if is_a(obj, _SCHEDULERS, "LRScheduler") else state


def _dtypes(optimizers: list[Any]) -> list[str]:
    return sorted({str(each.dtype) for one in optimizers for each in parameters_of(one)})


class TrackedStateful(Tracked):
    def capture(self, capturing: Capturing) -> Any:
        capturing.notes[self.path] = {"class": type(self.obj).__name__}
        if optimizers := optimizers_within(self.obj):
            capturing.notes[self.path]["dtypes"] = _dtypes(optimizers)
            note_counters(self, capturing)
        state = capture_inner(self, state_to_save(self.obj), capturing)
        warn_if_left_out(self, state, capturing)
        return state

    def _check_class(self, restoring: Restoring) -> None:
        kind = type(self.obj).__name__
        if (earlier := restoring.notes.get(self.path, {}).get("class", kind)) != kind:
            restoring.refuse_or_warn(self.path, f"it was {earlier} and is now {kind}")

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        self._check_class(restoring)
        current, file = self.obj.state_dict(), restoring.file
        saved, inner_parts = split_inner(self, saved, current, restoring)
        state = restoring.selection.merge(
            self.path, current, on_devices(saved, current, restoring.origins)
        )
        optimizers = optimizers_within(self.obj)
        keep_dtypes = restoring.notes.get(self.path, {}).get("dtypes") == _dtypes(optimizers)

        uncast = {
            keys for keys, (a, b) in _tensor_pairs(state, current).items() if a.dtype == b.dtype
        }

        def apply() -> None:
            with loading_in_place(self.obj, optimizers, keep_dtypes):
                pairs = _load(self.obj, state, uncast)
            # Only afterwards can shapes be compared: a replay memory may rightly grow.
            for keys, (given, loaded) in pairs.items():
                if given.shape != loaded.shape:
                    shapes = f"{tuple(given.shape)} in the file and {tuple(loaded.shape)} here"
                    problem = f"{dotted((self.path, *keys))!r} has shape {shapes}"
                    raise mismatch(file, self.path, problem)

        def back_up() -> Undo:
            before, attributes = copy.deepcopy(current, live), getattr(self.obj, "__dict__", {})
            names, undo_tables = set(attributes), back_up_tables(optimizers)

            def undo() -> None:
                for name in attributes.keys() - names:  # Schedulers take any key as an attribute.
                    del attributes[name]
                _load(self.obj, before, _tensor_pairs(before, before))
                undo_tables()

            return undo

        live = {id(each): each for each in live_objects(current, restoring.tracked_ids).values()}
        restoring.changes.append(Change(self.path, apply, back_up))
        for inner, inner_state in inner_parts:
            inner.prepare(inner_state, restoring)
        if optimizers:
            plan_counters(self, restoring)
