"""The names in the pickles that pass between Python and the core. No checkpoint holds them.

A slot is the place of a tensor in such a pickle, and refers to a row of the tensor table. This
module cannot move: the core names it, and so does a user's pickle of a `StandIn` or `NeedsTorch`.
"""

import enum
from collections.abc import Hashable
from typing import Any, NamedTuple, NoReturn

from waypost._opaque import Opaque


class Role(enum.IntEnum):
    """What a stored tensor is in Python. The core has the same numbers."""

    PLAIN = 0
    PARAMETER = 1
    NUMPY = 2
    STORAGE = 3


class View(NamedTuple):
    """A tensor that is not simply the whole of its storage."""

    storage: int
    dtype: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    role: int
    requires_grad: bool
    conjugated: bool
    negated: bool


def tensor(index: int) -> NoReturn:
    """Marks the place of a row of the tensor table."""
    raise TypeError("only Waypost's core reads this marker")


def untyped(storage: Any) -> NoReturn:
    """Marks a storage that has no dtype."""
    raise TypeError("only Waypost's core reads this marker")


def either(plain: Any, *recipe: Any) -> NoReturn:
    """Marks a value that is stored as `plain` in plain containers, and exactly inside an object.

    The recipe is what `__reduce__` returns: a function, its arguments, and perhaps a state.
    """
    raise TypeError("only Waypost's core reads this marker")


def as_key(array: Any) -> Any:
    """An array cannot be hashed, so as a dict key it comes inside a stand-in."""
    return array if isinstance(array, Hashable) else inert_call("torch", "from_numpy", (array,))


class StandIn(str):
    """One of torch's plain values, such as a dtype, as text. It is saved as what it was."""

    original: Opaque


def stand_in(text: str, original: Opaque) -> StandIn:
    value = StandIn(text)
    value.original = original
    return value


class NeedsTorch(Opaque):
    """A sparse, quantized or meta tensor, or one that is a key, with its parts as arrays."""


def inert_call(
    module: str, function: str, args: tuple[Any, ...], kind: type[Opaque] = NeedsTorch
) -> Opaque:
    call = kind.__new__(kind)
    call._callee, call.args = name(module, function), args
    return call


def name(module: str, qualified_name: str) -> Opaque:
    """Stands for a class or function that is not imported."""
    opaque = Opaque.__new__(Opaque)
    opaque._name = (module, qualified_name)
    return opaque


def recipe(*parts: Any) -> Opaque:
    """Stands for an object that is not built. Only a save uses `parts`; a load sets the state."""
    return Opaque.__new__(Opaque)
