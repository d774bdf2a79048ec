"""What handles and the actor send each other."""

from typing import Any, NamedTuple, TypeAlias

# `bindings/rows.cpp` describes a row. Here a value may also be `Large`.
Row: TypeAlias = tuple[str, list[Any], list[tuple[Any, Any]], int]


class Large(NamedTuple):
    """A packed value in Ray's object store."""

    ref: Any
    number: int = 0  # The actor numbers the values in rising order, and repeats no number.


class Ticket(NamedTuple):
    """Names a write, so that it is applied once however often Ray delivers it."""

    caller: str  # One thread, which makes one call at a time.
    serial: int


class Reply(NamedTuple):
    life: int  # This number changes when the actor restarts.
    result: Any = None
    error: Exception | None = None  # It is returned, since Ray would wrap a raised error.
