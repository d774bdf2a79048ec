"""Undoes three habits of torch's `Optimizer.load_state_dict`, whichever wrapper calls it.

It casts all state to its parameter's dtype, which rounds float32 moments and ruins integers and
strings. It replaces `state` and `param_groups`, which cuts off the wrappers that share them. And it
replaces a rate that is a tensor; see `tensor_settings.py`.
"""

import contextlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from waypost._tracking.base import Undo, is_tensor
from waypost._tracking.tensor_settings import LiveSettings, tensor_settings
from waypost._trees import replaced, walk

_HOOKS = ("_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks")


def parameters_of(optimizer: Any) -> list[Any]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def has_hooks(optimizer: Any) -> bool:
    """Whether code other than torch's sees the state that is being loaded."""
    return any(vars(optimizer).get(name) for name in _HOOKS)


def _survives_loading(value: Any, parameter: Any) -> bool:
    if is_tensor(value):
        return bool(value.dtype == parameter.dtype)
    return not isinstance(value, Iterable)


def _on_device(value: Any, device: Any) -> Any:
    if isinstance(value, deque):
        return deque(_on_device(list(value), device), value.maxlen)
    tensors = ((path, each) for path, each, _ in walk(value) if is_tensor(each))
    return replaced(value, {path: each.to(device) for path, each in tensors})


@contextlib.contextmanager
def _uncast(optimizer: Any) -> Iterator[None]:
    """While it loads, the optimizer gets an empty tensor in place of each value it would cast."""
    import torch

    withheld: list[tuple[Any, Any, Any]] = []

    def withhold(_: Any, saved: dict[str, Any]) -> dict[str, Any]:
        labels = [label for group in saved["param_groups"] for label in group["params"]]
        state = dict(saved["state"])
        for label, parameter in zip(labels, parameters_of(optimizer), strict=False):
            if not isinstance(state.get(label), Mapping):
                continue
            state[label] = dict(state[label])
            for key, value in state[label].items():
                if key != "step" and not _survives_loading(value, parameter):
                    withheld.append((parameter, key, value))
                    state[label][key] = torch.empty(0, dtype=parameter.dtype)
        return saved | {"state": state}

    def hand_over(_: Any) -> None:
        while withheld:
            parameter, key, value = withheld.pop()
            optimizer.state[parameter][key] = _on_device(value, parameter.device)

    with (
        optimizer.register_load_state_dict_pre_hook(withhold),
        optimizer.register_load_state_dict_post_hook(hand_over, prepend=True),
    ):
        yield


def _refill(target: Any, source: Any) -> None:
    if target is not source:
        items = list(source.items())
        target.clear()
        target.update(items)


class _Tables:
    """The very objects in which one optimizer has its state and groups."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = optimizer
        self._state, self._list = optimizer.state, optimizer.param_groups
        self._groups = list(self._list)

    def take_back(self) -> dict[int, tuple[Any, Any]]:
        """Moves what was loaded into them. Returns each new object and the old one, by id."""
        state, groups = self._optimizer.state, self._optimizer.param_groups
        _refill(self._state, state)
        if len(groups) == len(self._groups):
            for old, new in zip(self._groups, groups, strict=True):
                _refill(old, new)
            self._list[:] = self._groups
        else:
            self._list[:] = groups
        return {id(state): (state, self._state), id(groups): (groups, self._list)}


def _own_tables(optimizer: Any) -> bool:
    attributes = vars(optimizer)
    return (
        isinstance(attributes.get("state"), dict) and type(attributes.get("param_groups")) is list
    )


@contextlib.contextmanager
def loading_in_place(
    owner: Any, optimizers: list[Any], keep_dtypes: bool, note: Mapping[str, Any]
) -> Iterator[None]:
    """Surrounds `owner.load_state_dict`. The optimizers are the owner and all those inside it."""
    tables = [_Tables(each) for each in optimizers if _own_tables(each)]
    settings = LiveSettings(optimizers, note)
    with contextlib.ExitStack() as stack:
        for each in optimizers:
            # A wrapper that skips `Optimizer.__init__` has no hooks.
            if keep_dtypes and _HOOKS[0] in vars(each):
                stack.enter_context(_uncast(each))
        yield
    # Where two optimizers share a table, only one that has replaced it has anything to put back.
    old_by_new = {number: pair for each in tables for number, pair in each.take_back().items()}
    for each in (owner, *optimizers):
        attributes = getattr(each, "__dict__", {})
        for name, value in attributes.items():
            if id(value) in old_by_new:
                attributes[name] = old_by_new[id(value)][1]
    settings.take_back()


def back_up_tables(optimizers: list[Any]) -> Undo:
    """Keeps the references, and the values of the groups' tensors, which loading overwrites."""
    owners = list(filter(_own_tables, optimizers))
    lists = [(each.param_groups, list(each.param_groups)) for each in owners]
    dicts = [
        (table, dict(table))
        for each in owners
        for table in (vars(each), each.state, *each.param_groups)
    ]
    # An interruption can keep `_uncast` from removing its hooks.
    hooks = [vars(each)[name] for each in optimizers for name in _HOOKS if name in vars(each)]
    dicts += [(table, dict(table)) for table in hooks]
    settings = [
        (group[key], group[key].detach().to("cpu", copy=True))
        for *_, group, key in tensor_settings(owners)
    ]

    def undo() -> None:
        for tensor, values in settings:
            tensor.detach().copy_(values)
        for groups, before in lists:
            groups[:] = before
        for table, contents in dicts:
            _refill(table, contents)

    return undo
