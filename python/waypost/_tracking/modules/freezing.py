"""Restores the `requires_grad` flags that a loop has changed, as in gradual unfreezing.

The notes say which parameters were frozen at the save, and which of all flags differed from those
at `track`. A resume repeats those changes, unless the script has set other flags than last time.
"""

from collections.abc import Mapping
from typing import Any

from waypost._errors import some
from waypost._tracking.base import Restoring


def flags_of(parameters: Mapping[str, Any]) -> dict[str, bool]:
    return {key: each.requires_grad for key, each in parameters.items()}


def note_flags(parameters: Mapping[str, Any], built: dict[str, bool]) -> dict[str, Any]:
    """Returns the notes. A parameter that is new joins `built`, the flags at `track`."""
    flags = flags_of(parameters)
    changed = [key for key, flag in flags.items() if built.setdefault(key, flag) != flag]
    frozen = [key for key, flag in flags.items() if not flag] if changed else []
    return {"requires_grad": {"changed": changed, "frozen": frozen}} if changed else {}


def plan_flags(path: str, parameters: Mapping[str, Any], restoring: Restoring) -> None:
    if not (note := restoring.notes.get(path, {}).get("requires_grad")):
        return
    frozen, changed = set(note["frozen"]), set(note["changed"])
    differing = [
        key
        for key, each in parameters.items()
        if each.requires_grad == (key in frozen) and restoring.selection.wants(f"{path}.{key}")
    ]
    if changed.issuperset(differing):

        def assign(flags: Mapping[str, bool]) -> None:
            for key, flag in flags.items():
                parameters[key].requires_grad = flag

        saved = {key: key not in frozen for key in differing}
        before = {key: key in frozen for key in differing}
        restoring.plan_assignment(path, assign, saved, lambda: before)
    elif lost := [key for key in differing if key in changed]:
        others = some(key for key in differing if key not in changed)
        restoring.warnings.append(
            f"the resume of {path!r} is not exact: training had changed requires_grad of "
            f"{some(lost)}, but all flags stay as this script set them, since it set another for "
            f"{others}. To get the saved flags, build the model as before"
        )
