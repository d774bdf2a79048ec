"""The torch generators that a module keeps in an attribute. Their states go in the notes.

The attribute holds one generator, or a dict that gets one for each device as it is first needed, as
in timm's `ModelEmaV3`.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from waypost._devices.placement import usable_device
from waypost._errors import some
from waypost._tracking.base import Restoring
from waypost._tracking.modules.names import TORCHS_OWN, Names
from waypost._tracking.modules.note_values import from_json, to_json
from waypost._tracking.modules.unlisted import world_size


def _is_own_generator(value: Any) -> bool:
    return type(value) is torch.Generator and value is not torch.default_generator


def _is_by_device(value: Any) -> bool:
    return type(value) is dict and all(
        type(key) is torch.device and _is_own_generator(each) for key, each in value.items()
    )


def find_holders(names: Names) -> dict[str, list[str]]:
    """The attributes that hold generators, or may come to, by their module's bare prefix."""
    holders: dict[str, list[str]] = {}
    for bare, _, module in names.modules:
        for name in sorted(vars(module).keys() - TORCHS_OWN):
            if _is_own_generator(value := vars(module)[name]) or _is_by_device(value):
                holders.setdefault(bare, []).append(name)
    return holders


def _attributes(names: Names, holders: dict[str, list[str]]) -> Iterator[tuple[str, Any]]:
    for bare, _, module in names.modules if holders else ():
        for name in holders.get(bare, ()):
            yield bare + name, vars(module).get(name)


def note_generators(names: Names, holders: dict[str, list[str]]) -> dict[str, Any]:
    """Returns the notes: each attribute's states, by device."""
    states = {}
    for key, value in _attributes(names, holders):
        if _is_own_generator(value) or (value and _is_by_device(value)):
            generators = value if type(value) is dict else {value.device: value}
            states[key] = to_json({str(at): each.get_state() for at, each in generators.items()})
    return {"generators": {"states": states, "ranks": world_size()}} if states else {}


def plan_generators(path: str, names: Names, restoring: Restoring) -> None:
    if not (note := restoring.notes.get(path, {}).get("generators")):
        return
    lost = []
    for key, value in _attributes(names, find_holders(names)):
        if key not in note["states"] or not restoring.selection.wants(f"{path}.{key}"):
            continue
        states = {at: from_json(each, None, None) for at, each in note["states"][key].items()}
        kinds = {torch.device(at).type for at in states}
        if note["ranks"] != world_size():
            lost.append(f"{path}.{key}")
        elif type(value) is dict and all(map(usable_device, states)):
            made = {torch.device(at): torch.Generator(at).set_state(states[at]) for at in states}
            restoring.plan_assignment(path, partial(_refill, value), made, value.copy)
        elif _is_own_generator(value) and kinds == {value.device.type}:
            restoring.plan_assignment(path, value.set_state, states.popitem()[1], value.get_state)
        else:
            lost.append(f"{path}.{key}")
    if lost:
        restoring.warnings.append(
            f"the resume is not exact: the generator {some(lost)} was saved on other devices or "
            "another number of ranks, so it stays as it is. "
            f"Pass {restoring.selection.skip_argument(lost)} if that is expected"
        )


def _refill(target: dict[Any, Any], contents: dict[Any, Any]) -> None:
    target.clear()
    target.update(contents)
