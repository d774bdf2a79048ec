"""Tracks any object with `state_dict` and `load_state_dict` that is of no other kind."""

import copy
import inspect
from collections.abc import Mapping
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
from waypost._trees import SCALARS, dotted, replace, walk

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


def _check_shapes(file: str, path: str, saved: Any, loaded: Any) -> None:
    """Raises if loading has left a tensor in another shape, as broadcasting does."""

    def is_comparable(theirs: Any, ours: Any) -> object:
        if isinstance(theirs, list):  # Other lists may be long, and seldom hold tensors.
            return theirs and is_tensor(theirs[0]) and isinstance(ours, list)
        return isinstance(theirs, Mapping) and isinstance(ours, Mapping)

    for inner, theirs, ours in walk(saved, loaded, is_comparable):
        if is_tensor(theirs) and is_tensor(ours) and theirs.shape != ours.shape:
            shapes = f"{tuple(theirs.shape)} in the file and {tuple(ours.shape)} here"
            raise mismatch(file, path, f"{dotted((path, *inner))!r} has shape {shapes}")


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

        def apply() -> None:
            with loading_in_place(self.obj, optimizers, keep_dtypes):
                self.obj.load_state_dict(state)
            # Only afterwards can shapes be compared: a replay memory may rightly grow.
            _check_shapes(file, self.path, state, self.obj.state_dict())

        def back_up() -> Undo:
            before, attributes = copy.deepcopy(current, live), getattr(self.obj, "__dict__", {})
            names, undo_tables = set(attributes), back_up_tables(optimizers)

            def undo() -> None:
                for name in attributes.keys() - names:  # Schedulers take any key as an attribute.
                    del attributes[name]
                self.obj.load_state_dict(before)
                undo_tables()

            return undo

        live = {id(each): each for each in live_objects(current, restoring.tracked_ids).values()}
        restoring.changes.append(Change(self.path, apply, back_up))
        for inner, inner_state in inner_parts:
            inner.prepare(inner_state, restoring)
        if optimizers:
            plan_counters(self, restoring)
