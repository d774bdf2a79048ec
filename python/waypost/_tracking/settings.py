"""Finds the settings that a resume has replaced, although the script now builds them differently.

A setting is a plain value of an optimizer's groups, a scheduler or a tracked config, under its
dotted path. A run reads the settings when an object is tracked, and each checkpoint notes them as
they were built. Rates change as training goes on, so only two such notes can be compared.
"""

import contextlib
import enum
import re
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import PurePath
from typing import Any, TypeAlias

from waypost._tracking.base import (
    Capturing,
    Restoring,
    Tracked,
    is_a,
    is_omegaconf,
    is_optimizer,
    is_scheduler,
    is_tensor,
    is_zero,
)
from waypost._tracking.containers import TrackedFields, fields_of, is_record
from waypost._tracking.inner import optimizers_within
from waypost._tracking.stateful import TrackedStateful
from waypost._trees import SCALARS, dotted, walk

Settings: TypeAlias = dict[str, str]  # Each value is spelled as a message would show it.

_CONFIG_WORDS = re.compile(
    r"config|cfg|settings|hyper|hparam|(^|[\W_])(conf|args|arguments|opts?|options|flags|hps?|params)$"
)
# An object may have been stepped before it is tracked, so what steps change is no setting.
_NO_SETTINGS = ("params", "param_names", "last_epoch", "_step_count", "_last_lr", "T_cur", "best")
_SCHEDULED_FROM = {"lr": "initial_lr", "momentum": "max_momentum", "betas": "max_momentum"}
_RATE_KEYS = ("lr", "learning_rate")
_MOST_SETTINGS = 2000  # Of one config. More than that is data.
_MOST_LEVELS = 8
_LONGEST_TEXT = 80
_MOST_SHOWN = 8


def _is_config(tracked: Tracked) -> bool:
    """Other dicts hold progress, such as a start time, which every start builds differently."""
    if is_omegaconf(tracked.obj) or is_a(tracked.obj, "argparse", "Namespace"):
        return True
    names = (tracked.path.lower(), type(tracked.obj).__name__.lower())
    return isinstance(tracked, TrackedFields) and any(map(_CONFIG_WORDS.search, names))


def _spelled(value: Any) -> str | None:
    """Returns None for what is no plain value."""
    if is_a(value, "numpy", "generic"):
        value = value.item()
    if isinstance(value, list | tuple):
        items = [_spelled(each) for each in value[:_MOST_SETTINGS]]
        text = None if None in items else f"[{', '.join(map(str, items))}]"
    elif isinstance(value, Mapping):  # Such as `MultiStepLR`'s milestones.
        is_table = len(value) <= _MOST_SETTINGS and not all(type(key) is str for key in value)
        text = _spelled(list(value.items())) if is_table else None
    elif isinstance(value, PurePath | enum.Enum):
        text = repr(str(value))
    elif type(value) in SCALARS:
        is_whole = type(value) is float and value.is_integer() and abs(value) < 1e15
        text = repr(int(value) if is_whole else value)
    else:
        text = None
    if text is not None and len(text) > _LONGEST_TEXT:
        return f"{text[:_LONGEST_TEXT]}... ({zlib.crc32(ascii(text).encode()):08x})"
    return text


def _flatten(path: str, value: Any, in_config: bool, level: int = 0) -> Iterator[tuple[str, str]]:
    if is_tensor(value) and not in_config:  # A rate may be a tensor.
        value = value.item() if value.numel() == 1 else ...
    if not in_config and type(value) is list and value and all(map(is_tensor, value)):
        value = [each.item() if each.numel() == 1 else ... for each in value]
    value = fields_of(value) if is_record(value) else value
    if (text := _spelled(value)) is not None:
        yield path, text
    elif level < _MOST_LEVELS and isinstance(value, Mapping | list | tuple):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            if in_config or key not in _NO_SETTINGS:
                yield from _flatten(f"{path}.{key}", item, in_config, level + 1)


def _parts_with_settings(tracked: Tracked, capturing: Capturing) -> dict[str, Any]:
    obj = tracked.obj
    if is_zero(obj):
        return {f"{tracked.path}.param_groups": obj.param_groups}
    if is_omegaconf(obj) or is_scheduler(obj):
        return {tracked.path: tracked.capture(capturing)}
    if isinstance(tracked, TrackedFields):
        fields = fields_of(obj)
        rates = {f"{tracked.path}.{key}": fields[key] for key in _RATE_KEYS if key in fields}
        return {tracked.path: fields} if _is_config(tracked) else rates
    if is_optimizer(obj) or (isinstance(tracked, TrackedStateful) and optimizers_within(obj)):
        found = walk(tracked.capture(capturing))  # A wrapper may keep the groups anywhere.
        return {
            dotted((tracked.path, *path)): value
            for path, value, _ in found
            if path[-1:] == ("param_groups",)
        }
    return {}


def _settings_of(tracked: Tracked, tracked_ids: Callable[[], Collection[int]]) -> Settings:
    capturing = Capturing(dict, tracked_ids=tracked_ids)
    settings: Settings = {}
    in_config = is_omegaconf(tracked.obj) or isinstance(tracked, TrackedFields)
    # An object may have no state to give until training has begun. A save reports any other fault.
    with contextlib.suppress(Exception):
        for path, part in _parts_with_settings(tracked, capturing).items():
            for name, text in _flatten(path, part, in_config):
                if in_config and len(settings) == _MOST_SETTINGS:
                    break
                settings[name] = text
    return settings


def _changed_paths(before: Settings, built: Settings, in_config: bool) -> list[str]:
    """Another version of torch has other settings, so only a config's new and lost ones count."""
    paths = {**built, **before} if in_config else [path for path in built if path in before]
    changed = [path for path in paths if before.get(path) != built.get(path)]

    def is_only_scheduled(path: str) -> bool:
        group, _, key = path.rpartition(".")
        source = f"{group}.{_SCHEDULED_FROM.get(key)}"
        return not in_config and source in built and source not in changed

    return [path for path in changed if not is_only_scheduled(path)]


class BuiltSettings:
    """The settings of a run's objects as this process has built them."""

    def __init__(self) -> None:
        self.by_path: dict[str, Settings] = {}  # A checkpoint's notes hold this.

    def add(self, tracked: Tracked, tracked_ids: Callable[[], Collection[int]]) -> None:
        if (settings := _settings_of(tracked, tracked_ids)) or _is_config(tracked):
            self.by_path[tracked.path] = settings

    def changed(self, tracked: Tracked, last_time: Mapping[str, Settings]) -> list[str]:
        """The paths of the object's settings that were built differently last time."""
        if tracked.path not in last_time or tracked.path not in self.by_path:
            return []
        before, built = last_time[tracked.path], self.by_path[tracked.path]
        return _changed_paths(before, built, _is_config(tracked))

    def warnings(self, restoring: Restoring, last_time: Mapping[str, Settings]) -> list[str]:
        """Call it after the resume, when the objects show which values have won."""
        lines = {}
        for each in restoring.restored:
            changed = list(filter(restoring.selection.wants, self.changed(each, last_time)))
            now = _settings_of(each, restoring.tracked_ids) if changed else {}
            for path in changed:
                sides = (last_time[each.path], self.by_path[each.path], now)
                before, built, won = (side.get(path, "absent") for side in sides)
                if won != built:
                    aside = "" if before == won else f" (last time as {before})"
                    lines[path] = f"{path!r} was built as {built}{aside}, and is now {won}"
        if not lines:
            return []
        # A scheduler's private attributes follow from its public ones, and so come last.
        shown = [lines[path] for path in sorted(lines, key=lambda path: "._" in path)]
        more = f"; and {len(shown) - _MOST_SHOWN} more" if len(shown) > _MOST_SHOWN else ""
        return [
            "some settings were built differently from last time, and the checkpoint's values "
            f"won: {'; '.join(shown[:_MOST_SHOWN])}{more}. To keep the new values, resume with "
            f"{restoring.selection.skip_argument(lines)}"
        ]
