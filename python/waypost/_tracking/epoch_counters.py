"""Looks for a job's own count of epochs among what it saves.

After a save at an epoch's last batch, a loop with such a counter goes on in that epoch, and one
that goes by the step starts the next. A loader must know which, or the job gains or loses an epoch.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from numbers import Real
from typing import Any

from waypost._tracking.base import Capturing, Tracked, is_scheduler
from waypost._tracking.containers import TrackedFields, TrackedItems, is_small
from waypost._tracking.refs import TrackedRef
from waypost._tracking.stateful import TrackedStateful
from waypost._trees import dotted, walk

_LIKE_AN_EPOCH = re.compile(r"epoch(?!s)|\bep?$", re.IGNORECASE)


def is_named_as_epoch(path: str) -> bool:
    return bool(_LIKE_AN_EPOCH.search(path))


def find_counter(epoch: int, tracked: Iterable[Tracked], given: Mapping[str, Any]) -> str:
    """The path of the likeliest number that equals the epoch, counted from 0 or 1; or else ""."""
    kinds = (TrackedFields, TrackedItems, TrackedRef, TrackedStateful)
    own = {
        each.path: each.capture(Capturing(dict))
        for each in tracked
        if isinstance(each, kinds) and not is_scheduler(each.obj) and not _holds_objects(each)
    }
    paths = [path for path, number in _numbers(own | {**given}) if number in (epoch, epoch + 1)]
    return max(paths, key=is_named_as_epoch, default="")


def _holds_objects(tracked: Tracked) -> bool:
    """Capturing a loader can draw random numbers, and a model's weights are no counters."""
    return any(not isinstance(each, TrackedRef) for each in tracked.children())


def _numbers(tree: Any) -> Iterator[tuple[str, Any]]:
    for keys, value, _ in walk(tree, enter=is_small):
        if isinstance(value, dict) and is_small(value):
            for key, item in value.items():
                if isinstance(item, Real) and not isinstance(item, bool):
                    yield dotted((*keys, key)), item
