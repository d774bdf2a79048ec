"""Which classes a caller has allowed, beyond the core's safe set."""

import os
import sys
from collections.abc import Iterable
from typing import Any, TypeAlias

from waypost._arguments import to_list

# The keys are full names. None stands for a class that was given by name, and is imported later.
Allowed: TypeAlias = dict[str, Any]


def is_safety_forced() -> bool:
    """Whether the variable by which torch overrules `weights_only=False` is set."""
    return os.environ.get("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "").lower() in ("1", "y", "yes", "true")


def allowed_classes(allow: Iterable[Any]) -> Allowed:
    """The classes in `allow`, and those given to `torch.serialization.add_safe_globals`."""
    serialization = sys.modules.get("torch.serialization")
    registered: list[Any] = getattr(serialization, "get_safe_globals", list)()
    allowed: Allowed = {}
    for item in (*registered, *to_list(allow)):
        if isinstance(item, str):
            allowed.setdefault(item, None)
        elif isinstance(item, tuple) and len(item) == 2:
            allowed[item[1]] = item[0]
        elif isinstance(owner := getattr(item, "__self__", None), type):  # A class method.
            allowed[f"{owner.__module__}.{owner.__qualname__}.{item.__name__}"] = item
        elif hasattr(item, "__qualname__"):
            allowed[f"{item.__module__}.{item.__qualname__}"] = item
        elif not any(item is other for other in registered):
            raise TypeError(f"allow takes classes, functions or their full names, not {item!r}")
    return allowed
