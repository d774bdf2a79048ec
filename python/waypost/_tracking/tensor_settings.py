"""Keeps an optimizer's settings that are tensors, such as its rate, in their memory.

A captured CUDA graph goes on reading that memory. But the tensor that an optimizer was built with
is the user's too. If the loop rebinds the setting, as in `group["lr"] = base * factor`, that tensor
must keep its value. So a save notes which settings still were the tensors that they were built as.
"""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from waypost._tracking.base import is_tensor

# By the optimizer's id: weak references to the tensors in its groups when it was first tracked.
_built: dict[int, list[weakref.ref[Any]]] = {}


def tensor_settings(optimizers: list[Any]) -> Iterator[tuple[str, Any, dict[str, Any], str]]:
    """Yields a label, the optimizer, the group and the key for each."""
    for position, optimizer in enumerate(optimizers):
        for number, group in enumerate(getattr(optimizer, "param_groups", ())):
            for key, value in group.items():
                if is_tensor(value) and not value.is_inference():
                    yield f"{position}.{number}.{key}", optimizer, group, key


def watch_settings(optimizers: list[Any]) -> None:
    for each in optimizers:
        if id(each) not in _built:
            _built[id(each)] = [weakref.ref(one[key]) for *_, one, key in tensor_settings([each])]
            weakref.finalize(each, _built.pop, id(each), None)


def _origins(optimizer: Any, key: str, tensor: Any) -> set[str]:
    """The signs that the user gave the optimizer this very tensor."""
    built = _built.get(id(optimizer))
    signs = {
        "default": getattr(optimizer, "defaults", {}).get(key) is tensor,
        "tracked": built is None or any(each() is tensor for each in built),
    }
    return {name for name, is_so in signs.items() if is_so}


def note_settings(optimizers: list[Any]) -> dict[str, Any]:
    origins = {
        label: sorted(_origins(optimizer, key, group[key]))
        for label, optimizer, group, key in tensor_settings(optimizers)
    }
    return {"tensor_settings": origins} if origins else {}


class LiveSettings:
    """The tensors that the optimizers' groups have before a load."""

    def __init__(self, optimizers: list[Any], note: Mapping[str, Any]) -> None:
        """`note` is what the save has noted. Without that, a graph can only be guessed at."""
        self._optimizers = optimizers
        self._tensors: dict[str, tuple[Any, bool]] = {}  # Each with whether it may be filled.
        for label, optimizer, group, key in tensor_settings(optimizers):
            if "tensor_settings" in note:
                before = note["tensor_settings"].get(label, ())
                may_fill = _origins(optimizer, key, group[key]).issubset(before)
            else:
                may_fill = group.get("capturable", False)
            self._tensors[label] = group[key], may_fill

    def take_back(self) -> None:
        """Call it after the load. Groups may share one tensor, and yet have other values now."""
        filled: set[int] = set()
        for label, _, group, key in list(tensor_settings(self._optimizers)):
            if label not in self._tensors:
                continue
            (live, may_fill), loaded = self._tensors[label], group[key]
            may_fill = may_fill and (loaded.shape, loaded.dtype) == (live.shape, live.dtype)
            if may_fill and id(live) not in filled:
                filled.add(id(live))
                live.detach().copy_(loaded)
                group[key] = live
            elif may_fill and live.cpu().equal(loaded.cpu()):
                group[key] = live
            else:
                group[key] = loaded.to(live.device)
