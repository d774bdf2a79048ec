"""The line between the public names and the private ones."""

import sys
from typing import NoReturn


def publish(module: str) -> None:
    """Makes tracebacks and pickles use the public names, which survive a move of the code."""
    namespace = vars(sys.modules[module])
    for name in namespace["__all__"]:
        namespace[name].__module__ = module


def refuse_construction(obj: object, source: str) -> NoReturn:
    raise TypeError(f"{type(obj).__name__} has no constructor; {source}")
