"""Takes back whatever a model's loading code has done to it.

Such code may replace, resize or create tensors, give lazy ones their shapes, add layers and set
attributes. Loading the old state dict would not undo that, so a backup holds each module's
attributes, and each tensor's identity, memory and values.
"""

import contextlib
import copy
from collections import Counter, OrderedDict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from waypost._devices.memory import lacks_memory
from waypost._tracking.modules.internals import (
    buffer_table,
    parameter_table,
    set_versions,
    versions_of,
)
from waypost._tracking.modules.names import Names, all_modules

_ORDINARY = (torch.Tensor, torch.nn.Parameter)
_CONTAINERS = (dict, OrderedDict, list, set)


def has_shape(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not is_lazy(value)


def _is_ordinary(value: Any) -> bool:
    return type(value) in _ORDINARY and value.layout is torch.strided


def _copy_to_host(value: Any) -> Any:
    if not has_shape(value):
        return copy.deepcopy(value)
    return value.detach() if value.is_meta else value.detach().to("cpu", copy=True)


def _refill(container: Any, contents: Any) -> None:
    container.clear()
    (container.extend if isinstance(container, list) else container.update)(contents)


class _TensorBackup:
    def __init__(self, tensor: Any, with_values: bool) -> None:
        self.tensor, self._kind, self._requires_grad = tensor, type(tensor), tensor.requires_grad
        # This alias keeps the memory and the shape, if the tensor is resized or gets other `.data`.
        self._data = tensor.data if _is_ordinary(tensor) or is_lazy(tensor) else None
        with_values = with_values and not (_is_ordinary(tensor) and lacks_memory(tensor))
        self.values = _copy_to_host(tensor) if with_values and has_shape(tensor) else None

    def restore(self) -> None:
        if self._data is not None:
            self.tensor.data = self._data
            if type(self.tensor) is not self._kind:
                self.tensor.__class__ = self._kind  # The tensor was lazy.
        if self.tensor.requires_grad != self._requires_grad:
            self.tensor.requires_grad = self._requires_grad
        if self.values is not None:
            # Loading cannot have written to a tensor that refuses it, such as an expanded one.
            with torch.no_grad(), contextlib.suppress(RuntimeError):
                self.tensor.copy_(self.values)


class Backup:
    def __init__(
        self, model: Any, names: Names, current: Mapping[str, Any], untouched: Collection[str]
    ) -> None:
        """`current` is the model's state dict. The values of `untouched` names are not copied."""
        self._model = model
        self._attributes = [(vars(each), dict(vars(each))) for each in all_modules(model)]
        self._containers = [
            (value, value.copy() if value else ())
            for _, attributes in self._attributes
            for value in attributes.values()
            if type(value) in _CONTAINERS
        ]
        # A slot is a module's table of parameters or buffers, a name in it, and what was there.
        self._slots = {
            bare + name: (table, name, tensor)
            for bare, _, module in names.modules
            for table in (parameter_table(module), buffer_table(module))
            for name, tensor in table.items()
        }
        tensors = names.tensors()
        copied = {id(each) for key, each in tensors.items() if key not in untouched}
        unique = {id(each): each for each in tensors.values()}
        self._tensors = {at: _TensorBackup(each, at in copied) for at, each in unique.items()}

        state: Any = OrderedDict()
        set_versions(state, versions_of(current))
        self.state = state  # A copy of `current`, but for the untouched values.
        self._has_other_state = False  # Extra state, or whatever a hook has put in.
        for key, value in current.items():
            tensor = tensors.get(names.bare(key))
            if tensor is not None and is_view_of(value, tensor):
                values = self._tensors[id(tensor)].values
                self.state[key] = value if values is None else values
            else:
                self.state[key] = value if names.bare(key) in untouched else _copy_to_host(value)
                self._has_other_state = True

    def restore(self) -> None:
        self._put_back()
        if self._has_other_state:  # Only the model knows where that state goes.
            try:
                self._model.load_state_dict(self.state)
            finally:
                self._put_back()

    def _put_back(self) -> None:
        for container, contents in (*self._attributes, *self._containers):
            _refill(container, contents)
        for each in self._tensors.values():
            each.restore()

    def restore_tensors(self, keys: Collection[str]) -> None:
        """Takes back only these bare names, without those that are tied to another name."""
        loaded = {id(tensor) for key, (_, _, tensor) in self._slots.items() if key not in keys}
        for key in self._slots.keys() & keys:
            table, name, tensor = self._slots[key]
            if tensor is not None and id(tensor) not in loaded and name in table:
                table[name] = tensor
                self._tensors[id(tensor)].restore()

    def keep_identities(self) -> None:
        """Where loading has replaced a tensor, moves the new one to the old one's device.

        A replaced parameter returns with the new contents, since optimizers hold the old object.
        """
        slots = [
            (table, name, old, table[name])
            for table, name, old in self._slots.values()
            if name in table and _is_ordinary(old) and _is_ordinary(table[name])
        ]
        pairs = {(id(old), id(new)) for _, _, old, new in slots}
        olds, news = Counter(old for old, _ in pairs), Counter(new for _, new in pairs)
        for table, name, old, new in slots:
            if new is old or old.is_meta or new.is_meta:
                continue
            if not isinstance(new, torch.nn.Parameter):
                table[name] = new.to(old.device)
            elif olds[id(old)] == news[id(new)] == 1 and id(new) not in self._tensors:
                old.requires_grad_(False).data = new.data.to(old.device)
                table[name] = old.requires_grad_(new.requires_grad)
        for each in self._tensors.values():
            tensor = each.tensor
            is_parameter = type(tensor) is torch.nn.Parameter
            if is_parameter and tensor.grad is not None and tensor.grad.shape != tensor.shape:
                tensor.grad = None


def is_view_of(value: Any, tensor: Any) -> bool:
    """Whether a state dict's value is the tensor itself, and not something made from it."""
    if not has_shape(value) or not has_shape(tensor):
        return value is tensor
    if value.shape != tensor.shape or value.dtype != tensor.dtype:
        return False
    both_ordinary = _is_ordinary(value) and _is_ordinary(tensor)
    return not both_ordinary or bool(value.data_ptr() == tensor.data_ptr())
