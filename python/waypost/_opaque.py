"""The stand-in for what a safe load does not build."""

import reprlib
from typing import Any

from waypost._public import refuse_construction


class Opaque:
    """An object or class from a file, as inert data. `waypost.save` writes it back as it was.

    Attributes:
        args: What the class was to be called with, or None if this stands for the class itself.
        state: What `__setstate__` was to receive, usually a dict of attributes; or None.
        items: The contents of a list or dict subclass, as a list or dict; or None.
    """

    args: tuple[Any, ...] | None = None
    state: Any = None
    items: list[Any] | dict[Any, Any] | None = None
    _name = ("", "")
    _callee: Any = None
    _via_new = False
    _keywords: dict[str, Any] | None = None
    _setter: Any = None

    def __init__(self, *_: object) -> None:
        refuse_construction(self, "load(..., unknown='opaque') makes them")

    @property
    def type(self) -> str:
        """The full name of its class or function."""
        if self._callee is None:
            return ".".join(self._name)
        return self._callee.type if isinstance(self._callee, Opaque) else repr(self._callee)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):  # `copy` and `pickle` pass the attributes.
            vars(self).update(state)
            return
        self._callee, self.args, self._via_new, self._keywords = state[:4]
        self.state, self._setter, appended, assigned = state[4:]
        self.items = assigned or appended or None

    @reprlib.recursive_repr()
    def __repr__(self) -> str:
        parts = {"args": self.args, "state": self.state, "items": self.items}
        shown = "".join(
            f", {name}={reprlib.repr(part)}" for name, part in parts.items() if part is not None
        )
        return f"Opaque({self.type!r}{shown})"
