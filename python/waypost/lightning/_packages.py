"""Finds Lightning's classes under both of its names, `lightning` and `pytorch_lightning`.

The two packages have the same code but no class in common, and either or both may be installed.
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

TRAINER_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FABRIC_PACKAGES = ("lightning.fabric", "lightning_fabric")  # Each defines the plug-in's interface.


def _installed_interfaces() -> list[Any]:
    interfaces, failures = [], []
    for package in _FABRIC_PACKAGES:
        try:
            interfaces.append(importlib.import_module(f"{package}.plugins").CheckpointIO)
        except ImportError as error:
            # A broken leftover of one package must not stop those who use the other.
            if not f"{package}.".startswith(f"{error.name}."):
                failures.append(error)
    if interfaces:
        return interfaces
    if failures:
        raise failures[0]
    raise ModuleNotFoundError(
        "waypost.lightning needs Lightning; run: pip install 'waypost[lightning]'", name="lightning"
    )


if TYPE_CHECKING:
    from lightning.fabric.plugins import CheckpointIO

    class Interface(CheckpointIO): ...

else:

    class Interface(*_installed_interfaces()):
        """A trainer takes only a plug-in that derives from its own package's `CheckpointIO`."""


def classes(module: str, name: str) -> tuple[Any, ...]:
    """A class of the trainer's, such as `("callbacks", "Callback")`, from each package in use."""
    in_use = filter(sys.modules.get, TRAINER_PACKAGES)
    return tuple(getattr(importlib.import_module(f"{each}.{module}"), name) for each in in_use)
