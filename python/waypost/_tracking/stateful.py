"""Anything else with `state_dict` and `load_state_dict`."""

import copy
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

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

_SCHEDULERS = "torch.optim.lr_scheduler"


def on_devices(saved: Any, current: Any, origins: Mapping[int, str], depth: int = 0) -> Any:
    """Moves each tensor to the device of its counterpart, or else to the one it was saved from."""
    if is_tensor(saved):
        from waypost._codec.tensors import usable_device

        origin = origins.get(id(saved))
        device = current.device if is_tensor(current) else origin and usable_device(origin)
        if device and device != saved.device:
            return saved.detach().to(device).requires_grad_(saved.requires_grad)
    elif depth < 16 and isinstance(saved, dict) and (origins or isinstance(current, Mapping)):
        counterparts = current if isinstance(current, Mapping) else {}
        for key, value in saved.items():
            saved[key] = on_devices(value, counterparts.get(key), origins, depth + 1)
    elif depth < 16 and type(saved) in (list, tuple):
        others = current if isinstance(current, list | tuple) else ()
        if origins or others:
            items = [
                on_devices(value, others[i] if i < len(others) else None, origins, depth + 1)
                for i, value in enumerate(saved)
            ]
            if any(new is not old for new, old in zip(items, saved, strict=True)):
                return type(saved)(items)
    return saved


def _reshaped(path: str, saved: Any, loaded: Any) -> Iterator[str]:
    """The tensors that loading has left in another shape, as broadcasting does."""
    if is_tensor(saved) and is_tensor(loaded) and saved.shape != loaded.shape:
        yield f"{path!r} has shape {tuple(saved.shape)} in the file and {tuple(loaded.shape)} here"
    elif isinstance(saved, Mapping) and isinstance(loaded, Mapping) and path.count(".") < 16:
        for key in saved.keys() & loaded.keys():
            yield from _reshaped(f"{path}.{key}", saved[key], loaded[key])
    elif isinstance(saved, list) and isinstance(loaded, list) and saved and is_tensor(saved[0]):
        for index, pair in enumerate(zip(saved, loaded, strict=False)):
            yield from _reshaped(f"{path}.{index}", *pair)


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


class TrackedStateful(Tracked):
    def capture(self, capturing: Capturing) -> Any:
        capturing.notes[self.path] = {"class": type(self.obj).__name__}
        return state_to_save(self.obj)

    def _check_class(self, restoring: Restoring) -> None:
        kind = type(self.obj).__name__
        if (earlier := restoring.notes.get(self.path, {}).get("class", kind)) != kind:
            restoring.object_to(self.path, f"it was {earlier} and is now {kind}")

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        self._check_class(restoring)
        current, file = self.obj.state_dict(), restoring.file
        state = restoring.selection.merge(
            self.path, current, on_devices(saved, current, restoring.origins)
        )

        def apply() -> None:
            # Only afterwards can shapes be compared: a replay memory may rightly grow.
            self.obj.load_state_dict(state)
            for problem in _reshaped(self.path, state, self.obj.state_dict()):
                raise mismatch(file, self.path, problem)

        def back_up() -> Undo:
            before, attributes = copy.deepcopy(current), getattr(self.obj, "__dict__", {})
            names = set(attributes)

            def undo() -> None:
                for name in attributes.keys() - names:  # Schedulers take any key as an attribute.
                    del attributes[name]
                self.obj.load_state_dict(before)

            return undo

        restoring.changes.append(Change(self.path, apply, back_up))
