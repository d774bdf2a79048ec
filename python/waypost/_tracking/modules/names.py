"""The names inside a model, without those of its wrappers.

DataParallel, DDP and torch.compile put their names into a state dict's keys. FSDP1 and
`checkpoint_wrapper` hide theirs there, but not in the names of modules and parameters. A bare name
shows no wrapper, and is what a file holds. A live key is the one in the model's own state dict.
"""

import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from waypost._errors import UsageError
from waypost._tracking.modules.internals import (
    buffer_table,
    parameter_table,
    set_versions,
    versions_of,
)

CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"
_CHECKPOINTED, _SHARDED = "_checkpoint_wrapped_module", "_fsdp_wrapped_module"
# Each wrapper's Python module and class, and the name under which it holds what it wraps.
_WRAPPERS = (
    ("torch.nn", "DataParallel", "module"),
    ("torch.nn.parallel", "DistributedDataParallel", "module"),
    ("torch._dynamo.eval_frame", "OptimizedModule", "_orig_mod"),
    (CHECKPOINTING, "ActivationWrapper", _CHECKPOINTED),
    ("torch.distributed.fsdp", "FullyShardedDataParallel", _SHARDED),
)
_PREFIXES = ("module.", "_orig_mod.")
TORCHS_OWN = frozenset(vars(torch.nn.Module()))  # The attributes that every module has.


def visible_name(name: str) -> str:
    """A parameter's name, or a module's with a dot after it, as a state dict spells it."""
    return name.replace(_CHECKPOINTED + ".", "").replace(_SHARDED + ".", "")


@functools.lru_cache(maxsize=1024)
def _wrapped_name(kind: type) -> str | None:
    for module, wrapper, name in _WRAPPERS:
        if issubclass(kind, getattr(sys.modules.get(module), wrapper, ())):
            return name
    return None


def unwrapped(module: Any) -> Any:
    """The model inside its outer wrappers. FSDP stays, since it must gather the state."""
    while (name := _wrapped_name(module.__class__)) not in (None, _SHARDED):
        if name == _CHECKPOINTED and type(module).__module__ != CHECKPOINTING:
            break  # FSDP2 has made a subclass of the wrapper.
        module = getattr(module, str(name))
    return module


def all_modules(root: torch.nn.Module) -> list[Any]:
    """Lists what `modules()` does, several times faster, since every save calls this."""
    modules: list[Any] = [root]
    seen = {id(root), id(None)}
    for module in modules:
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                modules.append(child)
    return modules


class Names:
    """The names of one model, as it is built now."""

    def __init__(self, root: Any) -> None:
        # Each module with its bare prefix, such as "head.", and its prefix with all wrappers.
        # The order is that of torch's `modules()`, but a shared module comes once for each name.
        self.modules: list[tuple[str, str, Any]] = []
        self._shown: list[tuple[str, str]] = []  # Live and bare prefixes, the innermost first.
        self.has_wrappers = self.has_fsdp1 = False
        self._add("", "", root)

    def _add(self, bare: str, full: str, module: Any) -> None:
        self.modules.append((bare, full, module))
        if not module._modules:
            return
        wrapped = _wrapped_name(module.__class__)
        for name, child in module._modules.items():
            if name == wrapped:
                self.has_wrappers = True
                self.has_fsdp1 |= name == _SHARDED
                if name not in (_CHECKPOINTED, _SHARDED):
                    self._shown.insert(0, (visible_name(f"{full}{name}."), bare))
                self._add(bare, f"{full}{name}.", child)
            elif child is not None:
                self._add(f"{bare}{name}.", f"{full}{name}.", child)

    def bare(self, key: str) -> str:
        if not self.has_wrappers:
            return key
        key = visible_name(key)
        for live, bare in self._shown:
            if key.startswith(live):
                return bare + key[len(live) :]
        return key

    def live(self, key: str) -> str:
        """The live key for a bare one, whether or not the model has such a key yet."""
        for live, bare in self._shown:
            if key.startswith(bare):
                return live + key[len(bare) :]
        return key

    def parameters(self) -> dict[str, Any]:
        return {
            bare + name: each
            for bare, _, module in self.modules
            if (table := parameter_table(module))
            for name, each in table.items()
            if each is not None
        }

    def tensors(self) -> dict[str, Any]:
        """The parameters and the buffers."""
        return self.parameters() | {
            bare + name: each
            for bare, _, module in self.modules
            if (table := buffer_table(module))
            for name, each in table.items()
            if each is not None
        }

    def live_keys(self, path: str, state: Iterable[str]) -> dict[str, str]:
        """The keys of the model's own state dict, by their bare names."""
        keys: dict[str, str] = {}
        for key in state:
            if (first := keys.setdefault(self.bare(key), key)) != key:
                raise UsageError(
                    f"without their wrappers, {first!r} and {key!r} of {path!r} "
                    "have the same name; rename one"
                )
        return keys

    def bare_state(self, path: str, state: Any) -> Any:
        """The model's own state dict, as a file holds it."""
        if not self.has_wrappers:
            return state
        self.live_keys(path, state)
        return _renamed(state, self.bare)

    def live_versions(self, saved: Mapping[str, Any]) -> dict[str, Any]:
        """The modules' versions in a file's state, under the names that loading looks up."""
        versions = {
            visible_name(f"{name}.")[:-1]: each for name, each in (versions_of(saved) or {}).items()
        }
        return {full[:-1]: dict(versions.get(bare[:-1], {})) for bare, full, _ in self.modules}


def without_foreign_prefixes(saved: Mapping[Any, Any], keys: Iterable[str]) -> Mapping[Any, Any]:
    """Files that `torch.save` wrote from a wrapped model have its prefix on every key."""
    wanted = set(keys)
    while saved and wanted.isdisjoint(saved) and all(str(k).startswith(_PREFIXES) for k in saved):
        saved = _renamed(saved, lambda key: key.partition(".")[2])
    return saved


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> Any:
    renamed: Any = OrderedDict((rename(key), value) for key, value in state.items())
    if (versions := versions_of(state)) is not None:
        # A wrapper comes before what it wraps, so the inner module's entry is the one that stays.
        pairs = ((rename(key + ".")[:-1] if key else key, each) for key, each in versions.items())
        set_versions(renamed, OrderedDict(pairs))
    return renamed
