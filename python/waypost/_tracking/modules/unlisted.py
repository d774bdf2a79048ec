"""State that a module's state dict leaves out. It is called unlisted here, and goes in the notes.

There it cannot disturb `load_state_dict` in stock torch, and each rank keeps its own. It is:

- the totals of a torchmetrics `Metric`;
- a non-persistent buffer, or an array in an attribute that was there at `track`, once it has been
  seen to change its values but not its shape. A table that is only built or grown is a cache, and
  so is whatever has such a name. Its module rebuilds it, and might be misled by a restored one.
"""

import functools
import re
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from waypost._errors import some
from waypost._tracking.base import Capturing, Restoring, is_a
from waypost._tracking.modules.fingerprints import readable, samples
from waypost._tracking.modules.internals import buffer_table, parameter_table, state_dict_hooks
from waypost._tracking.modules.names import Names
from waypost._tracking.modules.note_values import from_json, to_json, unencodable

_CACHE = re.compile("cache|rotary|rope(?![a-z])", re.IGNORECASE)
_COUNTERS = ("_update_count", "_num_vals_seen")  # Metrics keep these beside their states.


def world_size() -> int:
    is_on = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_world_size() if is_on else 1


@functools.lru_cache(maxsize=1024)
def is_cache(kind: type, name: str) -> bool:
    return bool(_CACHE.search(f"{kind.__name__} {name}"))


def _is_metric(module: Any) -> bool:
    return is_a(module, "torchmetrics", "Metric")


def _metric_state(metric: Any) -> list[str]:
    names = [name for name in metric._defaults if not metric._persistent[name]]
    return names + [name for name in _COUNTERS if name in vars(metric)]


def _tensor_attributes(module: Any) -> list[str]:
    # A module with extra state sees to its attributes itself.
    has_extra_state = type(module).get_extra_state is not torch.nn.Module.get_extra_state
    if state_dict_hooks(module) or has_extra_state:
        return []
    # Weight norm and pruning keep a weight there that they derive from "weight_v" or the like.
    sources = parameter_table(module).keys() if module._forward_pre_hooks else ()
    derived = [name.rpartition("_")[0] for name in sources]
    declared = module._defaults if _is_metric(module) else derived
    return [
        name
        for name, value in vars(module).items()
        if type(tensor := _as_tensor(value)) is torch.Tensor
        if not tensor.requires_grad and name not in declared
    ]


def _as_tensor(value: Any) -> Any:
    """Gives a NumPy array of numbers as a tensor over the same memory."""
    is_array = type(value).__name__ == "ndarray" and value.dtype.char in "efdbhil"
    return (
        torch.from_numpy(value)
        if is_array and value.flags.carray and value.dtype.isnative
        else value
    )


@dataclass
class _Seen:
    form: tuple[Any, Any]  # The dtype and the shape.
    sample: int


class Unlisted:
    """The unlisted state of one model, by bare names."""

    def __init__(self, names: Names) -> None:
        # FSDP1 turns parameters into tensor attributes.
        self._attributes = {
            bare: found
            for bare, _, module in names.modules
            if not names.has_fsdp1 and (found := _tensor_attributes(module))
        }
        self._seen: dict[str, _Seen] = {}
        self._changing: set[str] = set()
        candidates = dict(self._candidates(names))
        self._built = {key: weakref.ref(each) for key, each in candidates.items()}
        self._look(candidates)

    def _candidates(self, names: Names) -> Iterator[tuple[str, Any]]:
        for bare, _, module in names.modules:
            if module._non_persistent_buffers_set or bare in self._attributes:
                for name in (*module._non_persistent_buffers_set, *self._attributes.get(bare, ())):
                    value = _as_tensor(buffer_table(module).get(name, vars(module).get(name)))
                    if type(value) is torch.Tensor and not is_cache(module.__class__, name):
                        yield bare + name, value

    def _look(self, candidates: Mapping[str, Any]) -> None:
        unknown = {
            key: each
            for key, each in candidates.items()
            if key not in self._changing and readable(each) is not None
        }
        for key, sample in samples(unknown).items():
            now = _Seen((unknown[key].dtype, unknown[key].shape), sample)
            before, self._seen[key] = self._seen.get(key, now), now
            if before.form == now.form and before.sample != now.sample:
                self._changing.add(key)

    def capture(
        self, path: str, names: Names, state: Mapping[str, Any], capturing: Capturing
    ) -> dict[str, Any]:
        """Returns the notes. `state` is what the model's state dict does hold."""
        candidates = {key: each for key, each in self._candidates(names) if key not in state}
        self._look(candidates)
        values = {key: each for key, each in candidates.items() if key in self._changing}
        in_place = [key for key in values if self._built.get(key, type(None))() is values[key]]
        one_of_each_type = {type(module): module for _, _, module in names.modules}
        metrics = {kind for kind, module in one_of_each_type.items() if _is_metric(module)}
        for bare, _, module in names.modules if metrics else ():
            if type(module) in metrics:
                values |= {bare + name: getattr(module, name) for name in _metric_state(module)}
        if not values:
            return {}
        if lost := unencodable(values):
            are_totals = any(key not in self._changing for key in lost)
            remedies = ["call persistent(True) on a metric"] * are_totals
            if not self._changing.isdisjoint(lost):
                remedies.append("register a tensor as a buffer with persistent=True")
            capturing.warn(
                path,
                "unlisted",
                f"{some(sorted(lost))} of {path!r} changes in training but is not in its "
                "state_dict, and cannot be saved beside it, so a resume would not be exact. "
                f"To have it saved, {' and '.join(remedies)}",
            )
        encoded = to_json({key: each for key, each in values.items() if key not in lost})
        return {"unlisted": {"values": encoded, "in_place": in_place, "ranks": world_size()}}

    def plan(self, path: str, names: Names, restoring: Restoring) -> None:
        if not (note := restoring.notes.get(path, {}).get("unlisted")):
            return
        found = _find_owners(path, names, note, restoring)
        for key, (owner, name) in found.items():
            live = getattr(owner, name)
            value = from_json(note["values"][key], live, getattr(owner, "_device", None))
            if _is_metric(owner) and not _fits_metric(owner, name, value):
                metric = f"{path}.{key}".rpartition(".")[0]
                restoring.refuse_with_remedy(
                    path,
                    f"{key!r} has shape {tuple(value.shape)} in the file and "
                    f"{tuple(live.shape)} here",
                    "to start the metric afresh, pass {skip}",
                    [metric],
                )
            has_form = readable(live) is not None and readable(value) is not None
            has_form = has_form and (live.dtype, live.shape) == (value.dtype, value.shape)
            if key in note["in_place"] and has_form:  # Other code may hold the tensor too.
                restoring.plan_assignment(path, live.data.copy_, value, live.clone)
            else:
                is_array = _as_tensor(live) is not live
                _plan_attribute(path, owner, name, value.numpy() if is_array else value, restoring)
            if _is_metric(owner):
                _plan_attribute(path, owner, "_computed", None, restoring)
            if not (_is_metric(owner) and name in _metric_state(owner)):
                self._changing.add(key)


def _find_owners(
    path: str, names: Names, note: Mapping[str, Any], restoring: Restoring
) -> dict[str, tuple[Any, str]]:
    """The module and the attribute for each noted value that is to be restored."""
    modules = {bare: module for bare, _, module in names.modules}
    wanted = [key for key in note["values"] if restoring.selection.wants(f"{path}.{key}")]
    found = {}
    for key in wanted if note["ranks"] == world_size() else ():
        name = key.rpartition(".")[2]
        if hasattr(owner := modules.get(key.removesuffix(name)), name):
            found[key] = owner, name
    if lost := [f"{path}.{key}" for key in wanted if key not in found]:
        problem = f"the model has no {some(lost)} to restore"
        if note["ranks"] != world_size():
            problem = (
                f"each of {note['ranks']} ranks had its own {some(lost)}, and now there are "
                f"{world_size()}, so it stays as it is"
            )
        skip = restoring.selection.skip_argument(lost)
        restoring.warnings.append(
            f"the resume is not exact: {problem}. Pass {skip} if that is expected"
        )
    return found


def _fits_metric(metric: Any, name: str, value: Any) -> bool:
    """A total that starts as one number may grow by broadcasting. Any other keeps its shape."""
    default = metric._defaults.get(name)
    if not isinstance(default, torch.Tensor) or not isinstance(value, torch.Tensor):
        return True
    return default.numel() <= 1 or default.shape == value.shape


def _plan_attribute(path: str, owner: Any, name: str, value: Any, restoring: Restoring) -> None:
    assign, read = functools.partial(setattr, owner, name), functools.partial(getattr, owner, name)
    restoring.plan_assignment(path, assign, value, read)
