"""Finds the storages of a file that can be read straight into memory that the caller has.

Such memory is a home: a dense tensor or array with the very form of the stored one.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from waypost import _core
from waypost._codec.dtypes import numpy_code, numpy_dtype, torch_codes, torch_dtype
from waypost._devices.memory import is_dense, memory_of
from waypost._jax.placing import new_buffer
from waypost._slots import Role, View


class Form(NamedTuple):
    dtype: int
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None  # None is row-major.
    is_numpy: bool

    def fits(self, array: Any) -> bool:
        if hasattr(array, "flags") != self.is_numpy or tuple(array.shape) != self.shape:
            return False
        if self.is_numpy:
            is_same_type = array.dtype.isnative and numpy_code(array.dtype) == self.dtype
            strides = tuple(stride // array.itemsize for stride in array.strides)
            is_row_major = array.flags.c_contiguous
        else:
            is_same_type = torch_codes().get(array.dtype) == self.dtype
            strides, is_row_major = array.stride(), array.is_contiguous()
        is_same_order = is_row_major if self.strides is None else strides == self.strides
        return bool(is_same_type and is_same_order and is_dense(array))

    def allocate_for_jax(self) -> Any:
        """A buffer that JAX can take without a copy, or None if the form does not suit one."""
        is_plain = self.is_numpy and self.strides is None
        return new_buffer(self.shape, numpy_dtype(self.dtype)) if is_plain else None

    def allocate(self, device: Any) -> Any:
        import torch

        options = {"dtype": torch_dtype(self.dtype), "device": device}
        if self.strides is None:
            return torch.empty(self.shape, **options)
        return torch.empty_strided(self.shape, self.strides, **options)


@dataclass
class Homes:
    find: Callable[[str, Form], Any]  # It takes a tensor's dotted path, and returns a home or None.
    are_read: bool = True  # Otherwise their storages are only checked.
    used: dict[str, Any] = field(default_factory=dict)  # By path. `assign` fills it.

    def assign(
        self, allocations: list[Any], slots: list[Any], paths: list[str], sizes: list[int]
    ) -> dict[int, Any]:
        """Returns the homes by storage number. All the slots of such a storage are its home."""
        found: dict[int, list[tuple[str, Any]]] = {}
        for slot, path in zip(slots, paths, strict=True):
            number, form = _form_of(slot, allocations)
            home = self.find(path, form) if form is not None and sizes[number] else None
            is_whole = home is not None and home.nbytes == sizes[number] and is_dense(home)
            found.setdefault(number, []).append((path, home if is_whole else None))
        # Tensors that are tied on one side and not on the other are left to the loading code.
        claims = Counter(
            memory
            for uses in found.values()
            for memory in {memory_of(home) for _, home in uses if home is not None}
        )
        homes = {}
        for number, ((path, home), *others) in found.items():
            if home is None or claims[memory_of(home)] > 1:
                continue
            if all(each is not None and memory_of(each) == memory_of(home) for _, each in others):
                homes[number] = self.used[path] = home
                self.used |= dict(others)
        return homes


def _form_of(slot: Any, allocations: list[Any]) -> tuple[int, Form | None]:
    """The slot's storage, and its form unless it is more than plain values."""
    if type(slot) is int:
        code, shape, is_numpy, _ = allocations[slot]
        return slot, Form(code, shape, None, is_numpy)
    view = View(*slot)
    is_quantized = _core.DTYPE_NAMES[view.dtype].startswith("q")
    has_traits = view.requires_grad or view.conjugated or view.negated or is_quantized
    if view.offset or has_traits or view.role not in (Role.PLAIN, Role.NUMPY):
        return view.storage, None
    return view.storage, Form(view.dtype, view.shape, view.strides, view.role == Role.NUMPY)
