"""The stand-in for what a safe load does not build."""

import reprlib
from typing import Any


class Opaque:
    """An object or class from a file, as inert data. `waypost.save` writes it back as it was.

    Attributes:
        type: The full name of its class or function.
        args: What that was to be called with, or None if this stands for the class itself.
        state: What `__setstate__` was to receive, usually a dict of attributes; or None.
        items: The contents of a list or dict subclass, as a list or dict; or None.
    """

    def __init__(self, module: str = "", name: str = "") -> None:
        self._name = (module, name)
        self._callee: Any = None
        self._via_new = False
        self._keywords: dict[str, Any] | None = None
        self._setter: Any = None
        self.args: tuple[Any, ...] | None = None
        self.state: Any = None
        self.items: list[Any] | dict[Any, Any] | None = None

    @property
    def type(self) -> str:
        if self._callee is None:
            return ".".join(self._name)
        return self._callee.type if isinstance(self._callee, Opaque) else repr(self._callee)

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):  # From copy or pickle.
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
