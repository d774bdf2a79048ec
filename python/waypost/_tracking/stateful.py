"""Tracks any object with `state_dict` and `load_state_dict` that is of no other kind."""

import inspect
from collections.abc import Collection, Mapping
from typing import Any

from waypost._devices.memory import memory_of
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
from waypost._tracking.in_place import Loading, has_device_tensors, unshared_arrays
from waypost._tracking.inner import capture_inner, live_objects, optimizers_within, split_inner
from waypost._tracking.optimizer_loading import back_up_tables, loading_in_place, parameters_of
from waypost._tracking.tensor_settings import note_settings, watch_settings
from waypost._trees import KeyPath, dotted, walk

_SCHEDULERS = "torch.optim.lr_scheduler"
_TORCHS_OWN = (_SCHEDULERS, "torch.optim.swa_utils")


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
        if not (inspect.isroutine(value) and getattr(value, "__module__", None) in _TORCHS_OWN)
    }
    if type(chained := kept.get("_schedulers")) is list:
        kept["_schedulers"] = [_without_torchs_functions(each) for each in chained]
    return kept


def state_to_save(obj: Any) -> Any:
    """In older torch, `OneCycleLR` and `SWALR` save one of their own functions. A safe load refuses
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
            capturing.notes[self.path] |= note_settings(optimizers)
            note_counters(self, capturing)
        state = capture_inner(self, state_to_save(self.obj), capturing)
        warn_if_left_out(self, state, capturing)
        return state

    def _check_class(self, restoring: Restoring) -> None:
        kind = type(self.obj).__name__
        if (earlier := restoring.notes.get(self.path, {}).get("class", kind)) != kind:
            restoring.refuse_or_warn(self.path, f"it was {earlier} and is now {kind}")

    def _own(self, restoring: Restoring) -> dict[KeyPath, Any]:
        """A model that this object holds is filled as a model, if it is tracked too."""
        own = unshared_arrays(self.obj)
        filled = restoring.filled_memory() if own else ()
        return {keys: each for keys, each in own.items() if memory_of(each) not in filled}

    def fillable_arrays(self, restoring: Restoring) -> Mapping[str, Any]:
        return {dotted((self.path, *keys)): each for keys, each in self._own(restoring).items()}

    def start_watching(self) -> None:
        watch_settings(optimizers_within(self.obj))

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        self._check_class(restoring)
        current, own, file = self.obj.state_dict(), {}, restoring.file
        if has_device_tensors(current):
            del current  # It would count as sharing them.
            own, current = self._own(restoring), self.obj.state_dict()
        saved, inner_parts = split_inner(self, saved, current, restoring)
        state = restoring.selection.merge(self.path, current, saved)
        loading = Loading(current, own, restoring.origins)
        optimizers = optimizers_within(self.obj)
        note = restoring.notes.get(self.path, {})
        keep_dtypes = note.get("dtypes") == _dtypes(optimizers)

        uncast = {
            keys for keys, (a, b) in _tensor_pairs(state, current).items() if a.dtype == b.dtype
        }

        def apply() -> None:
            with loading_in_place(self.obj, optimizers, keep_dtypes, note):
                pairs = loading.load(lambda given: _load(self.obj, given, uncast), state)
            # Only afterwards can shapes be compared: a replay memory may rightly grow.
            for keys, (given, loaded) in pairs.items():
                if given.shape != loaded.shape:
                    shapes = f"{tuple(given.shape)} in the file and {tuple(loaded.shape)} here"
                    problem = f"{dotted((self.path, *keys))!r} has shape {shapes}"
                    raise mismatch(file, self.path, problem)

        def back_up() -> Undo:
            before, attributes = loading.back_up(state, live), getattr(self.obj, "__dict__", {})
            names, undo_tables = set(attributes), back_up_tables(optimizers)

            def undo() -> None:
                for name in attributes.keys() - names:  # Schedulers take any key as an attribute.
                    del attributes[name]
                every = _tensor_pairs(before, before)
                loading.load(lambda given: _load(self.obj, given, every), before)
                undo_tables()

            return undo

        live = {id(each): each for each in live_objects(current, restoring.tracked_ids).values()}
        restoring.changes.append(Change(self.path, apply, back_up))
        for inner, inner_state in inner_parts:
            restoring.plan(inner, inner_state)
        if optimizers:
            plan_counters(self, restoring)
