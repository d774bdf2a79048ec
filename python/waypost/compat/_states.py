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


def check_stateful(obj: Any, what: str) -> None:
    if not is_stateful(obj):
        raise TypeError(
            f"{what} needs state_dict and load_state_dict, and {type(obj).__name__} lacks them"
        )


def unwrapped_state(model: Any) -> Any:
    """The state dict, with no trace of DataParallel, DDP or torch.compile in its keys."""
    if is_module(model):
        return adapt("model", model).capture(Capturing(dict))
    return model.state_dict()


def _tracked(name: str, obj: Any, saved: Any) -> Tracked:
    check_stateful(obj, name)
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
