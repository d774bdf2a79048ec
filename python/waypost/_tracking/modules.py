"""torch modules, under keys that show no wrapper.

DataParallel, DDP and torch.compile put their names into a state dict's keys. FSDP1 and
`checkpoint_wrapper` hide theirs there, but not in the names of modules and parameters.
"""

import copy
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch

from waypost import _core
from waypost._errors import UsageError, some
from waypost._tracking.base import Capturing, Change, Restoring, Tracked, Undo, is_a

_PREFIXES = ("module.", "_orig_mod.")
_CHECKPOINTING = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"


def visible_name(name: str) -> str:
    """A parameter's name, or a module's with a dot after it, as a state dict spells it."""
    return name.replace("_checkpoint_wrapped_module.", "").replace("_fsdp_wrapped_module.", "")


def _wrapped_name(module: torch.nn.Module) -> str | None:
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return "module"
    return "_orig_mod" if is_a(module, "torch._dynamo.eval_frame", "OptimizedModule") else None


def _unwrapped(module: Any) -> Any:
    while (name := _wrapped_name(module)) is not None:
        module = getattr(module, name)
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


def _is_stock(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torch.nn.modules.")


def _loads_in_its_own_way(module: torch.nn.Module) -> bool:
    renaming_hooks = int(is_a(module, _CHECKPOINTING, "ActivationWrapper"))
    has_hooks = len(module._load_state_dict_pre_hooks) > renaming_hooks
    return has_hooks or not _is_stock(module._load_from_state_dict)


def _has_shape(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value)


def _without_foreign_prefixes(saved: Mapping[Any, Any], keys: Iterable[str]) -> Mapping[Any, Any]:
    """Files that `torch.save` wrote from a wrapped model have its prefix on every key."""
    wanted = set(keys)
    while saved and wanted.isdisjoint(saved) and all(str(k).startswith(_PREFIXES) for k in saved):
        saved = _renamed(saved, lambda key: key.partition(".")[2])
    return saved


def _renamed(state: Mapping[str, Any], rename: Callable[[str], str]) -> Any:
    renamed: Any = OrderedDict((rename(key), value) for key, value in state.items())
    if hasattr(state, "_metadata"):
        # A wrapper comes before what it wraps, so the inner module's entry is the one that stays.
        renamed._metadata = OrderedDict(
            (rename(key + ".")[:-1] if key else key, value)
            for key, value in state._metadata.items()
        )
    return renamed


class TrackedModule(Tracked):
    def __init__(self, path: str, obj: Any, trained: set[str] | None = None) -> None:
        """With `trained`, only parameters that have been seen to need gradients are saved."""
        super().__init__(path, _unwrapped(obj))
        self._trained = trained
        self._frozen_keys()

    def _key_unwrapper(self) -> Callable[[str], str] | None:
        """A function that drops the wrappers' names from a key, or None if there is no wrapper."""
        one_of_each_type = {type(module): module for module in all_modules(self.obj)}
        if not any(map(_wrapped_name, one_of_each_type.values())):
            return None
        wrappers = [
            (visible_name(f"{prefix}.{name}."), visible_name(f"{prefix}."))
            for prefix, module in self.obj.named_modules(remove_duplicate=False)
            if (name := _wrapped_name(module))
        ]

        def unwrap(key: str) -> str:
            key = visible_name(key)
            for wrapped, bare in reversed(wrappers):  # The innermost wrapper goes first.
                if key.startswith(wrapped):
                    key = bare + key[len(wrapped) :]
            return key

        return unwrap

    def named_parameters(self) -> Iterator[tuple[str, Any]]:
        unwrap = self._key_unwrapper() or visible_name
        for name, parameter in self.obj.named_parameters():
            yield f"{self.path}.{unwrap(name)}", parameter

    def renormed_weights(self) -> list[Any]:
        """The embedding weights that a forward pass changes in place, because of `max_norm`."""
        embeddings = (torch.nn.Embedding, torch.nn.EmbeddingBag)
        return [
            parameter
            for module in all_modules(self.obj)
            if isinstance(module, embeddings) and module.max_norm is not None
            for parameter in module.parameters()
        ]

    def _frozen_keys(self) -> set[str]:
        if self._trained is None:
            return set()
        named = self.obj.named_parameters(remove_duplicate=False)
        parameters = {visible_name(name): each for name, each in named}
        self._trained.update(name for name, each in parameters.items() if each.requires_grad)
        return parameters.keys() - self._trained

    def _live_keys(self, state: Mapping[str, Any], unwrap: Callable[[str], str]) -> dict[str, str]:
        """The model's own key for each key of the file."""
        keys: dict[str, str] = {}
        for key in state:
            if keys.setdefault(unwrap(key), key) != key:
                raise UsageError(
                    f"without their wrappers, {keys[unwrap(key)]!r} and {key!r} of {self.path!r} "
                    "have the same name; rename one"
                )
        return keys

    def capture(self, capturing: Capturing) -> Any:
        state = self.obj.state_dict()
        if self._trained is not None:
            capturing.notes[self.path] = {"partial": True}
        for key in self._frozen_keys():
            state.pop(key, None)
        if (unwrap := self._key_unwrapper()) is None:
            return state
        self._live_keys(state, unwrap)
        return _renamed(state, unwrap)

    def size_bytes(self) -> int:
        frozen = self._frozen_keys()
        tensors = (*self.obj.named_parameters(), *self.obj.named_buffers())
        return sum(
            tensor.numel() * tensor.element_size()
            for name, tensor in tensors
            if visible_name(name) not in frozen and _has_shape(tensor)
        )

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        current = self.obj.state_dict()
        unwrap = self._key_unwrapper() or visible_name
        keys = self._live_keys(current, unwrap)
        saved = _without_foreign_prefixes(restoring.expect_mapping(self.path, saved), keys)
        chosen = self._choose(saved, keys, restoring)
        modules = dict(self.obj.named_modules(remove_duplicate=False))
        special = tuple(
            visible_name(f"{name}.")
            for name, each in modules.items()
            if _loads_in_its_own_way(each)
        )
        self._check_tensors(
            [
                (key, saved[key], current[keys[key]], keys[key].startswith(special))
                for key in chosen
            ],
            restoring,
        )

        state: Any = OrderedDict((keys[key], saved[key]) for key in chosen)
        if hasattr(saved, "_metadata"):
            versions = {
                visible_name(f"{name}.")[:-1]: each for name, each in saved._metadata.items()
            }
            state._metadata = {name: versions.get(unwrap(name + ".")[:-1], {}) for name in modules}

        def back_up() -> Undo:
            before: Any = OrderedDict((key, _copy_to_host(current[key])) for key in state)
            before._metadata = getattr(current, "_metadata", None)
            return lambda: self._load(before, complete)

        complete = len(state) == len(current)
        if self._trained is not None and restoring.notes.get(self.path, {}).get("partial"):
            self._trained.update(state)
        only_copies = (
            not special
            and _is_stock(self.obj.load_state_dict)
            and not any(each._load_state_dict_post_hooks for each in modules.values())
            and all(_is_plain(value) and _is_plain(current[key]) for key, value in state.items())
        )
        pairs = _byte_copies(state, modules) if only_copies else None
        if pairs is not None:
            restoring.changes.append(Change(self.path, lambda: _copy_bytes(pairs), None))
            return
        restoring.changes.append(
            Change(self.path, lambda: self._load(state, complete), None if only_copies else back_up)
        )

    def _load(self, state: Any, complete: bool) -> None:
        # An override may not take `strict`, so it is passed only when needed.
        self.obj.load_state_dict(state, **({} if complete else {"strict": False}))

    def _choose(
        self, saved: Mapping[str, Any], keys: Mapping[str, str], restoring: Restoring
    ) -> list[str]:
        def wanted(names: Iterable[str]) -> list[str]:
            if not restoring.selection.is_divided(self.path):
                return list(names)
            return [name for name in names if restoring.selection.wants(f"{self.path}.{name}")]

        frozen = self._frozen_keys()
        chosen = [key for key in wanted(saved) if key in keys]
        missing = [key for key in wanted(keys) if key not in saved and keys[key] not in frozen]
        unexpected = [key for key in wanted(saved) if key not in keys]
        if not chosen and (missing or unexpected):
            restoring.refuse(
                self.path, f"no key matches: the file has {some(saved)}, and the model {some(keys)}"
            )
        if missing:
            problem = f"the file lacks {some(missing)}"
            if restoring.notes.get(self.path, {}).get("partial"):
                problem += "; it leaves out what was frozen, so freeze that and track Trainable()"
            restoring.refuse_or_warn(self.path, problem)
        if unexpected:
            restoring.refuse_or_warn(self.path, f"the model lacks {some(unexpected)}")
        return chosen

    def _check_tensors(self, pairs: list[tuple[str, Any, Any, bool]], restoring: Restoring) -> None:
        converted, reshaped = [], []
        first_at: dict[object, tuple[str, Any]] = {}
        for key, saved, live, may_resize in pairs:
            if not _has_shape(live):
                continue
            if not isinstance(saved, torch.Tensor):
                restoring.refuse(self.path, f"{key!r} is a {type(saved).__name__} in the file")
            if live.is_meta != saved.is_meta:
                restoring.refuse(self.path, f"{key!r} is on the meta device, which holds no values")
            if saved.shape != live.shape and not may_resize:
                reshaped.append((key, tuple(saved.shape), tuple(live.shape)))
                continue
            if saved.dtype != live.dtype:
                converted.append(key)
            if _is_plain(live) and (live.is_cpu or live.is_cuda) and live.numel() > 0:
                place = (live.device, live.data_ptr(), live.shape, live.stride())
                twin, value = first_at.setdefault(place, (key, saved))
                if value.data_ptr() != saved.data_ptr() and not torch.equal(value, saved):
                    restoring.refuse_or_warn(
                        self.path, f"{twin!r} and {key!r} are tied here, but differ in the file"
                    )
        if reshaped:
            (key, before, now), *others = reshaped
            more = f", and {len(others)} more changed shape" if others else ""
            paths = some(f"{self.path}.{each[0]}" for each in reshaped)
            restoring.refuse(
                self.path,
                f"{key!r} has shape {before} in the file and {now} here{more}",
                f"to leave what changed as it is, pass skip=[{paths}]",
            )
        if converted:
            restoring.warnings.append(
                f"the resume of {self.path!r} is not exact: {some(converted)} changed dtype"
            )


class TrackedTrainable(TrackedModule):
    def __init__(self, path: str, trainable: Any) -> None:
        super().__init__(path, trainable._model, trainable._trained)


def _is_plain(value: Any) -> bool:
    """Whether copying to or from the value, shapes being equal, is sure to work."""
    return (
        type(value) is torch.Tensor
        and value.layout == torch.strided
        and not value.is_quantized
        and not value.is_inference()
        and (value.device.type not in ("cpu", "cuda") or 0 not in value.stride())
    )


def _byte_copies(state: Mapping[str, Any], modules: Mapping[str, Any]) -> list[Any] | None:
    """Each live tensor with its source, if loading amounts to copying their bytes."""
    pairs = {}
    owners = {visible_name(f"{name}.")[:-1]: module for name, module in modules.items()}
    for key, source in state.items():
        owner, _, name = key.rpartition(".")
        module = owners.get(owner)
        live = None if module is None else module._parameters.get(name, module._buffers.get(name))
        if live is None or type(live) not in (torch.Tensor, torch.nn.Parameter):
            return None
        for each in (live, source):
            if not (each.is_cpu and each.is_contiguous()) or each.is_conj() or each.is_neg():
                return None
        if live.dtype != source.dtype or live.shape != source.shape:
            return None
        pairs[id(live)] = (live, source)
    return list(pairs.values())


def _copy_bytes(pairs: list[Any]) -> None:
    """Copies on all cores, even where torch is held to one thread, as it is in Ray actors."""
    _core.copy_memory([(live.data_ptr(), source.data_ptr(), live.nbytes) for live, source in pairs])
    for live, _ in pairs:
        torch.autograd.graph.increment_version(live)


def _copy_to_host(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if _has_shape(value) else copy.deepcopy(value)
