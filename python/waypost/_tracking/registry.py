"""Chooses how an object with state of its own is tracked.

A kind is a test for such objects, and a `Tracked` subclass in a file of its own. The first kind
whose test passes is used. Arrays and containers are their own state; see `containers.adapt`.
"""

import functools
import importlib
from collections.abc import Callable
from typing import Any

from waypost._batches import Batches
from waypost._batches.accelerate_adapter import inside_wrapper, is_prepared_loader
from waypost._templates.nodes import is_own_template
from waypost._tracking.base import (
    Tracked,
    is_a,
    is_loader,
    is_module,
    is_omegaconf,
    is_optimizer,
    is_stateful,
    is_zero,
)
from waypost._tracking.generators import is_generator

_is_accelerator = functools.partial(is_a, module="accelerate", name="Accelerator")
_STATEFUL = "waypost._tracking.stateful:TrackedStateful"
# A class is named, and is imported only when its test first passes, since its file may need torch.
_KINDS: list[tuple[Callable[[Any], bool], str]] = [
    (is_own_template, "waypost._tracking.refs:TrackedRef"),
    (is_module, "waypost._tracking.modules:TrackedModule"),
    (is_zero, "waypost._tracking.zero:TrackedZero"),
    (is_optimizer, "waypost._tracking.optimizers:TrackedOptimizer"),
    (lambda obj: isinstance(obj, Batches), "waypost._tracking.batches:TrackedBatches"),
    (is_prepared_loader, "waypost._tracking.prepared_loaders:TrackedPreparedLoader"),
    (is_loader, "waypost._tracking.loaders:TrackedLoader"),
    (lambda obj: is_stateful(type(obj)), _STATEFUL),
    (_is_accelerator, "waypost._tracking.accumulation:TrackedAccelerator"),
    (is_generator, "waypost._tracking.generators:TrackedGenerator"),
    (is_omegaconf, "waypost._tracking.omegaconf:TrackedOmegaConf"),
]
_PLAIN_CONTAINERS = frozenset({dict, list, tuple})  # The most common values, which fit no kind.


def register(test: Callable[[Any], bool], class_name: str) -> None:
    """Adds a kind ahead of the others. `class_name` is as in "module:Class"."""
    _KINDS.insert(0, (test, class_name))


@functools.cache
def _imported(class_name: str) -> Any:
    module, _, name = class_name.partition(":")
    return getattr(importlib.import_module(module), name)


def track_object(path: str, obj: Any) -> Tracked | None:
    """Returns None if the object is of no registered kind. Accelerate's wrappers are left off."""
    if type(obj) in _PLAIN_CONTAINERS:
        return None
    inner = inside_wrapper(obj)
    tracked = _of_first_kind(path, inner)
    if inner is not obj:
        whole = _of_first_kind(path, obj)
        if tracked is None:
            return whole
        tracked.wrapper = whole
    return tracked


def _of_first_kind(path: str, obj: Any) -> Tracked | None:
    for test, class_name in _KINDS:
        if test(obj):
            return _make(class_name, path, obj)
    return None


def track_stateful(path: str, obj: Any) -> Tracked:
    """Tracks the object by its `state_dict` and `load_state_dict` alone, whatever its kind."""
    return _make(_STATEFUL, path, obj)


def _make(class_name: str, path: str, obj: Any) -> Tracked:
    tracked: Tracked = _imported(class_name)(path, obj)
    tracked.track_other = track_object
    return tracked
