"""State dicts out of live objects, and into several of them as one step."""

from collections.abc import Mapping
from typing import Any, NoReturn

from waypost._errors import warn
from waypost._tracking import apply_changes
from waypost._tracking.base import (
    Capturing,
    Restoring,
    Tracked,
    is_module,
    is_optimizer,
    is_stateful,
)
from waypost._tracking.containers import adapt
from waypost._tracking.registry import track_stateful


class _Restoring(Restoring):
    def refuse(self, path: str, problem: str, option: str = "") -> NoReturn:
        super().refuse(path, problem)  # The options are those of `Run.resume`.


class _AsStateful:
    """Gives `state_dict` and `load_state_dict` to a sampler or a generator."""

    def __init__(self, obj: Any) -> None:
        self.state_dict, self.load_state_dict = obj.get_state, obj.set_state


def as_stateful(obj: Any) -> Any:
    """Wraps an object that has `get_state` and `set_state` in their place."""
    has_others = hasattr(obj, "get_state") and hasattr(obj, "set_state")
    return _AsStateful(obj) if has_others and not is_stateful(obj) else obj


def unwrapped_state(model: Any) -> Any:
    """The state dict, with no trace of DataParallel, DDP or torch.compile in its keys."""
    if is_module(model):
        return adapt("model", model).capture(Capturing(dict))
    return model.state_dict()


def _tracked(name: str, obj: Any, saved: Any) -> Tracked:
    if not is_stateful(obj):
        raise TypeError(
            f"{name!r} is loaded with state_dict and load_state_dict, and {type(obj).__name__} "
            "does not have both"
        )
    if is_module(obj):
        # Keys that show a wrapper inside the model fit it just as they are.
        keys = saved.keys() if isinstance(saved, Mapping) else None
        if keys == obj.state_dict().keys() and keys != unwrapped_state(obj).keys():
            return track_stateful(name, obj)
    elif not is_optimizer(obj):
        return track_stateful(name, obj)
    return adapt(name, obj)


def load_states(source: str, parts: Mapping[str, tuple[Any, Any]]) -> None:
    """Loads each `(object, state)`, or raises and changes none."""
    restoring = _Restoring(source)
    for name, (obj, saved) in parts.items():
        restoring.add(_tracked(name, obj, saved), saved)
    apply_changes(restoring, rng={})
    for message in restoring.warnings:
        warn(message)
