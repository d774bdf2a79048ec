"""Numbers and flags that training has changed in a model's attributes. They go in the notes.

Such a value may be state, as a count of steps is. Or it may describe something that the module has
built and will not have after a restart, such as a table's length, and then a restored one would
mislead it. So values are noted only for a module that has built nothing since `track`.

A module's mode counts where it has changed against that of the whole model, as a frozen norm's has.
"""

import functools
from typing import Any

from waypost._tracking.base import Restoring
from waypost._tracking.modules.internals import buffer_table
from waypost._tracking.modules.names import TORCHS_OWN, Names
from waypost._tracking.modules.unlisted import is_cache

_NUMBERS = (int, float, bool)
_WRAPPING = ("torch.distributed", "torch.nn.parallel", "torch._dynamo", "torchmetrics")


@functools.lru_cache(maxsize=1024)
def _is_wrapper(kind: type) -> bool:
    """The numbers of torch's wrappers are about this process, and a metric's are saved already."""
    return any(each.__module__.startswith(_WRAPPING) for each in kind.__mro__)


def _buffers(module: Any) -> dict[str, Any]:
    return dict(buffer_table(module).items())  # TorchScript's table is no dict.


def _numbers(module: Any) -> dict[str, Any]:
    attributes, kind = vars(module), module.__class__
    own = sorted(attributes.keys() - TORCHS_OWN)
    if _is_wrapper(kind) or any(is_cache(kind, name) for name in (*own, *_buffers(module))):
        return {}
    return {
        name: attributes[name]
        for name in own
        # A private flag most often says that something has been set up.
        if type(attributes[name]) in (_NUMBERS[:2] if name.startswith("_") else _NUMBERS)
    }


def _form(value: Any) -> object:
    if type(value) in _NUMBERS:
        return "number"
    if isinstance(value, dict | list | tuple | set):
        return len(value)
    return value.shape if type(value).__name__ in ("Tensor", "ndarray") else type(value)


def _outline(module: Any) -> dict[str, object]:
    """This changes when the module builds, grows or hooks anything."""
    return {name: _form(value) for name, value in (vars(module) | _buffers(module)).items()}


class Numbers:
    """Those of one model, by bare names."""

    def __init__(self, names: Names) -> None:
        self._odd_modes = self._with_other_mode(names)
        self._built = {
            bare: (numbers, _outline(module))
            for bare, _, module in names.modules
            if not names.has_fsdp1 and (numbers := _numbers(module))
        }

    @staticmethod
    def _with_other_mode(names: Names) -> set[str]:
        modes = {bare: vars(module).get("training") for bare, _, module in names.modules}
        return {bare for bare, mode in modes.items() if mode not in (modes[""], None)}

    def capture(self, names: Names) -> dict[str, Any]:
        """Returns the notes."""
        noted, switched = {}, self._with_other_mode(names) ^ self._odd_modes
        for bare, _, module in names.modules:
            if bare in switched:
                noted[bare + "training"] = module.training
            if bare not in self._built:
                continue
            (numbers, outline), now = self._built[bare], vars(module)
            changed = [name for name, value in numbers.items() if now.get(name) is not value]
            if changed and _outline(module) == outline:
                noted |= {bare + each: now[each] for each in changed if now[each] != numbers[each]}
        # As text, since JSON has no infinity.
        return {"numbers": {key: repr(value) for key, value in noted.items()}} if noted else {}


def plan_numbers(path: str, names: Names, restoring: Restoring) -> None:
    modules = {bare: module for bare, _, module in names.modules}
    for key, text in restoring.notes.get(path, {}).get("numbers", {}).items():
        name = key.rpartition(".")[2]
        attributes = getattr(modules.get(key.removesuffix(name)), "__dict__", {})
        if type(attributes.get(name)) in _NUMBERS and restoring.selection.wants(f"{path}.{key}"):
            assign = functools.partial(attributes.__setitem__, name)
            read = functools.partial(attributes.get, name)
            restoring.plan_assignment(path, assign, _parse(text), read)


def _parse(text: str) -> float:
    if text in ("True", "False"):
        return text == "True"
    return int(text) if text.lstrip("-").isdigit() else float(text)
