"""Gathers what a run's checkpoints record of the job: its config, its code and its libraries."""

import dataclasses
import enum
import os
import platform
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from waypost import _core
from waypost._codec.encode import encoded
from waypost._errors import LimitError
from waypost._tracking.base import is_a, is_omegaconf
from waypost._tracking.containers import fields_of, is_record
from waypost._trees import SCALARS, walk

_LIBRARIES = ("torch", "numpy", "jax", "transformers", "accelerate", "peft", "lightning", "timm")
_MOST_LEVELS = 32
_MOST_ELEMENTS = 1024
_RESOLVER = re.compile(r"\$\{[^}]*:")  # As in "${oc.env:HOME}".


def _from_omegaconf(config: Any) -> Any:
    """Resolves references to other keys. Resolvers stay as written: they read the environment."""
    library = sys.modules["omegaconf"]
    written = library.OmegaConf.to_container(config, enum_to_str=True)
    escaped = library.OmegaConf.to_container(config, enum_to_str=True)
    for _, node, _ in walk(escaped):
        if isinstance(node, dict | list):
            for key, value in node.items() if isinstance(node, dict) else enumerate(node):
                if isinstance(value, str) and _RESOLVER.search(value):
                    node[key] = value.replace("${", "\\${")
    try:
        return library.OmegaConf.to_container(library.OmegaConf.create(escaped), resolve=True)
    except library.errors.OmegaConfBaseException:  # A reference leads out of this config.
        return written


def _opened(value: Any) -> Any:
    """A dict or list for whatever holds settings, and any other value as it is."""
    if isinstance(value, type):
        return value
    if is_omegaconf(value):
        return _from_omegaconf(value)
    # These come before a dataclass's fields, since the Trainer's arguments hide their tokens there.
    for method in ("to_dict", "model_dump", "_asdict"):
        if callable(getattr(type(value), method, None)):
            return getattr(value, method)()
    if is_record(value) or dataclasses.is_dataclass(value):
        return fields_of(value)
    if attributes := getattr(type(value), "__attrs_attrs__", None):
        return {each.name: getattr(value, each.name) for each in attributes}
    if hasattr(value, "tolist") and hasattr(value, "reshape"):
        is_small = len(value.reshape(-1)) <= _MOST_ELEMENTS
        return value.tolist() if is_small else f"an array of shape {tuple(value.shape)}"
    return value


def _plain(value: Any, level: int = 0) -> Any:
    if level > _MOST_LEVELS:
        raise LimitError(f"the config holds itself, or has over {_MOST_LEVELS} levels")
    value = _opened(value)
    if isinstance(value, Mapping):
        return {_to_scalar(key): _plain(item, level + 1) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted((_plain(item, level + 1) for item in value), key=repr)
    if isinstance(value, list | tuple):
        return [_plain(item, level + 1) for item in value]
    return _to_scalar(value)


def _to_scalar(value: Any) -> Any:
    """What is no number or string is described, in words that are the same at each start."""
    if isinstance(value, enum.Enum):
        return value.value if type(value.value) is str else value.name
    if type(value) in SCALARS and type(value) is not bytes:
        return value
    for kind in (int, float):
        if isinstance(value, kind) or (
            is_a(value, "numpy", "generic") and type(value.item()) is kind
        ):
            return kind(value)
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    return re.sub(r" at 0x[0-9a-f]+", "", str.__str__(str(value)))


def _code_folders() -> list[Path]:
    """A job is often started from another folder than its script's."""
    script = getattr(sys.modules.get("__main__"), "__file__", None)
    is_installed = script is None or "-packages" in script
    folders = [] if is_installed else [Path(str(script)).absolute().parent]
    return [*folders, Path(os.path.realpath("/proc/self/cwd"))]


def gather_info(config: Any, is_writer: bool) -> _core.RunInfo:
    """Of several ranks, only the writer's info is stored."""
    if config is not None and not isinstance(_opened(config), Mapping):
        raise TypeError(
            "config must be a dict, a dataclass, a Namespace or an OmegaConf config, not "
            f"{type(config).__name__}; for an object's attributes, pass vars(config)"
        )
    modules = {name: sys.modules.get(name) for name in _LIBRARIES}
    versions = {"python": platform.python_version()} | {
        name: _to_scalar(module.__version__)
        for name, module in modules.items()
        if module is not None and hasattr(module, "__version__")
    }
    plain = _plain(config)
    with encoded({"config": plain if is_writer else None, "versions": versions}) as snapshot:
        return _core.RunInfo(snapshot, _code_folders() if is_writer else [])
