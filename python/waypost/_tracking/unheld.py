"""Finds the stepped tensors, and the optimizers in models, that no checkpoint would hold."""

import re
import weakref
from collections.abc import Mapping
from typing import Any

from waypost._tracking.base import Capturing, is_module, is_optimizer, is_tensor
from waypost._tracking.inner import is_included
from waypost._tracking.inventory import Inventory
from waypost._trees import is_built_in, walk


def _is_copy(parameter: Any, value: Any) -> bool:
    if type(value).__name__ not in ("Tensor", "Parameter") or value.is_sparse or value.is_meta:
        return False
    same_form = value.shape == parameter.shape and value.dtype == parameter.dtype
    return bool(same_form and value.equal(parameter.detach().to(value.device)))


def _memory(tensor: Any) -> int:
    """The same for all the views of one flat buffer."""
    is_plain = type(tensor).__name__ in ("Tensor", "Parameter") and not tensor.is_sparse
    return (is_plain and tensor.untyped_storage().data_ptr()) or id(tensor)


class UnheldTensors:
    def __init__(self) -> None:
        self._checked: dict[str, int] = {}  # How many parameters each optimizer had then.

    def warn(self, everything: list[Any], entries: Mapping[str, Any], capturing: Capturing) -> None:
        optimizers = [
            each
            for each in everything
            if is_optimizer(each.obj) and self._checked.get(each.path) != len(each.parameters())
        ]
        if not optimizers:
            return
        modules = [each.obj for each in everything if is_module(each.obj)]
        held = [each for module in modules for each in (*module.parameters(), *module.buffers())]
        held += [each.obj for each in everything]
        held_ids = set(map(id, held))
        for optimizer in optimizers:
            self._checked[optimizer.path] = len(optimizer.parameters())
            left = [
                each
                for each in optimizer.parameters()
                if id(each) not in held_ids and (each.requires_grad or each in optimizer.obj.state)
            ]
            if left := _unsaved(left, held, entries):
                capturing.warn(
                    optimizer.path,
                    "unheld",
                    f"a resume would not be exact: the optimizer {optimizer.path!r} steps "
                    f"{len(left)} tensor(s) that nothing tracked holds, the first of shape "
                    f"{tuple(left[0].shape)}. Track their module, or the tensors themselves, as in "
                    "track(master_weights=[...])",
                )


def _unsaved(parameters: list[Any], held: list[Any], entries: Mapping[str, Any]) -> list[Any]:
    """A state dict may hold a parameter as a view of its memory, or as a copy."""
    if not parameters:
        return []
    saved = [value for _, value, _ in walk(entries, enter=is_built_in) if is_tensor(value)]
    memories = {_memory(each) for each in (*saved, *filter(is_tensor, held))}
    shapes = {each.shape for each in saved if type(each).__name__ == "DTensor"}
    return [
        each
        for each in parameters
        if _memory(each) not in memories
        and not (type(each).__name__ == "DTensor" and each.shape in shapes)
        and not any(_is_copy(each, value) for value in saved)
    ]


def _call_to_track(path: str) -> str:
    """The call in Python. Its keyword comes from the path, since "optimizer" may be taken."""
    keyword = "_".join(re.findall(r"\w+", path))
    expression = re.sub(r"\.(\d+)(?=\.)", r"[\1]", path)
    return f"track({keyword}={expression})"


class OptimizersInModules:
    """A policy or a GAN may keep its optimizer in an attribute, which its state dict leaves out."""

    def __init__(self) -> None:
        self._searched: set[str] = set()
        self._unjudged: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()

    def warn(self, inventory: Inventory, entries: Mapping[str, Any], capturing: Capturing) -> None:
        for model in inventory.modules:
            if model.path not in self._searched:
                self._searched.add(model.path)
                self._unjudged.update(model.held_optimizers())
        for path, optimizer in list(self._unjudged.items()):
            if id(optimizer) in inventory.tracked_ids() or not optimizer.state:
                continue  # A target network's optimizer never steps.
            del self._unjudged[path]
            if not is_included(optimizer, entries):
                capturing.warn(
                    path,
                    "untracked",
                    f"a resume would not be exact: the optimizer {path!r} is not in its module's "
                    f"state_dict. Track it too, as in {_call_to_track(path)}",
                )
