"""Loads a state dict into a model.

A model has rules of its own if any of its modules has hooks, overrides or extra state, or is lazy.
Such rules may create, rename and resize keys, so only loading can tell whether a state fits. That
model is backed up and loaded, and torch's complaints are put into our words. Any other model is
checked beforehand, and then needs no backup.
"""

import functools
import inspect
import re
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator, Mapping
from copy import copy, deepcopy
from typing import Any

import torch

from waypost import _core
from waypost._tracking.arrays import is_same_memory
from waypost._tracking.base import Change, Restoring, Undo, is_a
from waypost._tracking.in_place import on_devices
from waypost._tracking.modules.checks import Checks, Reshaped, find_reshaped, is_plain
from waypost._tracking.modules.internals import set_versions, state_dict_hooks
from waypost._tracking.modules.names import CHECKPOINTING, Names, without_foreign_prefixes
from waypost._tracking.modules.undoing import Backup, has_shape

_METHODS = ("_load_from_state_dict", "_save_to_state_dict", "state_dict", "set_extra_state")
_TORCHS_REFUSAL = "Error(s) in loading state_dict"
_SIZE_MISMATCH = re.compile(r"size mismatch for (.+?): .*?Size\(\[(.*?)\]\).*?Size\(\[(.*?)\]\)")


def _is_stock(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torch.nn.modules.")


@functools.lru_cache(maxsize=1024)
def _has_overrides(kind: type) -> bool:
    return not all(_is_stock(getattr(kind, name)) for name in _METHODS)


def _has_own_rules(module: Any) -> bool:
    hooks = len(module._load_state_dict_pre_hooks) + len(state_dict_hooks(module))
    if hooks and is_a(module, CHECKPOINTING, "ActivationWrapper"):
        hooks -= 2  # These two only hide the wrapper's name.
    return bool(
        hooks
        or module._load_state_dict_post_hooks
        or _has_overrides(module.__class__)
        or not vars(module).keys().isdisjoint(_METHODS)
    )


def has_rules_of_its_own(model: Any, names: Names) -> bool:
    modules = (module for _, _, module in names.modules)
    return not _is_stock(model.load_state_dict) or any(map(_has_own_rules, modules))


def _upgrades_old_keys(module: Any) -> bool:
    """torch's norm layers have rules for old files. They do nothing to keys that match."""
    return type(module)._load_from_state_dict is not torch.nn.Module._load_from_state_dict


class _ReshapingChange(Change):
    """These precede the other changes, so that optimizers find their parameters in final shape."""


class Load:
    """One model's part in a resume."""

    def __init__(
        self,
        path: str,
        model: Any,
        saved: Any,
        may_lack: Callable[[Names], Collection[str]],
        restoring: Restoring,
    ) -> None:
        """`may_lack` gives the frozen names, which the file need not hold."""
        self._path, self._model, self._restoring = path, model, restoring
        self._current = model.state_dict()
        self.names = names = Names(model)
        self._keys = keys = names.live_keys(path, self._current)
        saved = without_foreign_prefixes(restoring.expect_mapping(path, saved), keys)
        self.saved = saved = self._with_skipped_parts(saved)
        self._checks = Checks(path, restoring, saved, keys)

        selection, frozen = restoring.selection, may_lack(names)
        everything = (*saved, *keys) if selection.is_divided(path) else ()
        self._skipped = {key for key in everything if not selection.wants(f"{path}.{key}")}
        self.offered = [key for key in saved if key not in self._skipped]
        absent = [key for key in keys if key not in saved and key not in self._skipped]
        lazy = restoring.notes.get(path, {}).get("lazy", ())
        self._left_out = {  # The save left these out on purpose.
            key
            for key in absent
            if key in frozen or (key in lazy and not has_shape(self._current[keys[key]]))
        }
        self._missing = [key for key in absent if key not in self._left_out]
        self._unexpected = [key for key in self.offered if key not in keys]
        self._pairs = [
            (key, saved[key], self._current[keys[key]]) for key in self.offered if key in keys
        ]
        self._left_over: tuple[list[str], list[str]] | None = None  # Missing and unexpected keys.

    def _with_skipped_parts(self, saved: Any) -> Any:
        """A path may lead into one value, such as a module's extra state."""
        selection, path = self._restoring.selection, self._path
        keys = saved.keys() & self._keys.keys() if selection.is_divided(path) else ()
        if not (divided := [key for key in keys if selection.is_divided(f"{path}.{key}")]):
            return saved
        merged = copy(saved)  # The copy keeps the modules' versions, which are an attribute.
        for key in divided:
            live = deepcopy(self._current[self._keys[key]])
            merged[key] = selection.merge(f"{path}.{key}", live, saved[key])
        return merged

    def plan(self) -> None:
        modules = [module for _, _, module in self.names.modules]
        has_rules = has_rules_of_its_own(self._model, self.names)
        # A rehearsal loads nothing. It loses little by ignoring the rules of torch's norm layers.
        if (self._missing or self._unexpected) and not self._restoring.is_rehearsal:
            has_rules = has_rules or any(map(_upgrades_old_keys, modules))
        if has_rules or not all(is_plain(one) for _, *both in self._pairs for one in both):
            changes = self._restoring.changes
            position = sum(isinstance(each, _ReshapingChange) for each in changes)
            changes.insert(position, _ReshapingChange(self._path, self._try, self._back_up))
            return
        self._checks.keys(len(self.offered), self._missing, self._unexpected)
        self._checks.shapes(find_reshaped(self._pairs))
        self._checks.memory(self._pairs)
        self._checks.values(self._pairs)
        if (copies := _byte_copies(self._pairs, self.names.tensors())) is not None:
            load = functools.partial(_copy_bytes, copies)
        else:
            state = self._live_state({key: saved for key, saved, _ in self._pairs})
            load = functools.partial(self._model.load_state_dict, state, strict=False)
        self._restoring.changes.append(Change(self._path, load, None))

    def _live_state(self, values: Mapping[str, Any]) -> Any:
        keys, names = self._keys, self.names
        state: Any = OrderedDict(
            (keys.get(key) or names.live(str(key)), value) for key, value in values.items()
        )
        set_versions(state, names.live_versions(self.saved))
        return state

    def _back_up(self) -> Undo:
        # A frozen base may be too large to copy. In another program's file, though, an unknown key
        # may be the old name of a frozen one.
        is_partial = self._restoring.notes.get(self._path, {}).get("partial")
        self._untouched = self._left_out if is_partial or not self._unexpected else set()
        streamed = {
            key
            for key, saved, live in self._pairs
            if has_shape(live) and is_same_memory(live, saved)
        }
        self._backup = Backup(self._model, self.names, self._current, self._untouched | streamed)
        return self._backup.restore

    def _whole_state(self) -> Any:
        """The file's values, and the model's own for what stays, since rules expect every key."""
        values = {key: self.saved[key] for key in self.offered}
        tensors = self.names.tensors()
        if not self.names.has_fsdp1:
            # Rules keep such a value as it is, where torch would copy it to a tensor's device.
            on_host = tensors and all(each.is_cpu for each in tensors.values())
            origins = {} if on_host else self._restoring.origins
            for key in values.keys() - tensors.keys():
                current = self._current.get(self._keys.get(key))
                values[key] = on_devices(values[key], current, origins)
        for key, live_key in self._keys.items():
            if key in self._skipped or key in self._untouched:
                value = self._backup.state[live_key]
                if key not in tensors:
                    values[key] = self._current[live_key] if has_shape(value) else deepcopy(value)
                elif has_shape(value):
                    values[key] = value
        return self._live_state(values)

    def _try(self) -> None:
        options = {}
        if not self._restoring.strict and _takes_strict(self._model.load_state_dict):
            options["strict"] = False
        state, hooks = self._whole_state(), self._model._load_state_dict_post_hooks
        hooks[id(self)] = self._note_left_over  # As the root's last hook, it sees the final lists.
        try:
            self._model.load_state_dict(state, **options)
        except (MemoryError, OSError):
            raise
        except Exception as error:
            self._explain(error)
            raise
        finally:
            hooks.pop(id(self), None)
        self._backup.keep_identities()
        self._backup.restore_tensors(self._skipped)

        # An override that loads each child for itself never reaches the hook.
        unseen = (self._missing, self._unexpected) if options else ([], [])
        missing, unexpected = self._left_over or unseen
        unexpected = [key for key in unexpected if key not in self._keys]
        self._checks.keys(len(self.offered), missing, unexpected, accepted=True)
        self._checks.values(self._loaded_pairs())

    def _loaded_pairs(self) -> Iterator[tuple[str, Any, Any]]:
        """Each saved tensor with the one that it went to, as far as their names tell."""
        tensors = Names(self._model).tensors()
        for key, saved, before in self._pairs:
            if self.names.has_fsdp1:  # Its own tensors are flat shards.
                yield key, saved, before
            elif has_shape(saved) and key in tensors:
                # A model may store a tensor in another dtype on purpose.
                is_as_stored = has_shape(before) and before.dtype == saved.dtype
                if not is_as_stored or tensors[key].dtype == saved.dtype:
                    yield key, saved, tensors[key]

    def _note_left_over(self, _: Any, keys: Any) -> None:
        """Notes torch's lists, and strikes from them what is no reason to fail."""
        bare = self.names.bare

        def is_needed(key: str) -> bool:
            if key not in self._keys:  # The model's own state dict leaves it out, or renames it.
                return bool(self._missing)
            return key not in self._skipped and key not in self._left_out

        keys.missing_keys[:] = [key for key in keys.missing_keys if is_needed(bare(key))]
        self._left_over = [*map(bare, keys.missing_keys)], [*map(bare, keys.unexpected_keys)]
        if not self._restoring.strict:
            keys.missing_keys.clear()
            keys.unexpected_keys.clear()

    def _explain(self, error: Exception) -> None:
        """Raises `MismatchError`, unless nothing suggests that the file is the error's cause."""
        text = str(error)
        if text.startswith(_TORCHS_REFUSAL):
            missing, unexpected = self._left_over or (self._missing, self._unexpected)
            reshaped: list[Reshaped] = [
                (self.names.bare(key), _shape(before), _shape(now))
                for key, before, now in _SIZE_MISMATCH.findall(text)
            ]
        else:
            missing, unexpected = self._missing, self._unexpected
            reshaped = find_reshaped(self._pairs)
            if self._left_over is not None or not (missing or unexpected or reshaped):
                return
        self._checks.keys(len(self.offered), missing, unexpected)
        self._checks.shapes(reshaped)
        tensors = self.names.tensors()
        self._checks.values(each for each in self._pairs if each[0] in tensors)
        self._checks.refuse(f"the model refuses it with {type(error).__name__}: {_one_line(text)}")


def _one_line(text: str) -> str:
    return " ".join(text.split()).rstrip(".")


def _shape(sizes: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", sizes)))


def _takes_strict(function: Any) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in parameters)


def _byte_copies(pairs: list[tuple[str, Any, Any]], tensors: Mapping[str, Any]) -> list[Any] | None:
    """Each live tensor with its source, if loading amounts to copying their bytes."""
    copies = {}
    for key, source, _ in pairs:
        live = tensors.get(key)
        if live is None or type(live) not in (torch.Tensor, torch.nn.Parameter):
            return None
        for each in (live, source):
            if not (each.is_cpu and each.is_contiguous()) or each.is_conj() or each.is_neg():
                return None
        if live.dtype != source.dtype or live.shape != source.shape:
            return None
        copies[id(live)] = (live, source)
    return list(copies.values())


def _copy_bytes(pairs: list[Any]) -> None:
    """Copies on all cores, even where torch is held to one thread, as it is in Ray actors."""
    rows = [(live.data_ptr(), source.data_ptr(), live.nbytes) for live, source in pairs]
    _core.copy_memory([row for row in rows if row[0] != row[1]])
    for live, _ in pairs:
        torch.autograd.graph.increment_version(live)
