"""torch optimizers. Their state loads by position, so the parameters are recorded and compared."""

import functools
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from waypost._devices.seam import has_streams
from waypost._tracking.attributes import groups_when_tracked, note_counters, plan_counters
from waypost._tracking.base import (
    Capturing,
    Change,
    Restoring,
    Tracked,
    Undo,
    is_omegaconf,
    mismatch,
)
from waypost._tracking.in_place import (
    Loading,
    fill,
    has_device_tensors,
    on_devices,
    own_arrays,
    pair_up,
    with_live_tensors,
)
from waypost._tracking.inner import (
    capture_inner,
    held_by,
    live_objects,
    optimizers_within,
    split_inner,
)
from waypost._tracking.modules import visible_name
from waypost._tracking.optimizer_loading import (
    back_up_tables,
    has_hooks,
    loading_in_place,
    parameters_of,
)
from waypost._tracking.selection import Selection
from waypost._tracking.tensor_settings import note_settings, watch_settings
from waypost._trees import SCALARS, KeyPath, dotted, is_built_in, replaced, walk

_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__
_text_of = functools.cache(str)


def _runs_hooks(step: Any) -> bool:
    """`step.hooked` cannot tell: it stays set when an older torch.compile removes the hooks."""
    while step is not None and getattr(step, "__code__", None) is not _HOOKED_STEP:
        step = getattr(step, "__wrapped__", None)
    return step is not None


def _misfit(
    before: list[list[Any]], now: list[list[Any]], selection: Selection
) -> tuple[str, bool]:
    """Says which parameter would get the wrong state, and whether that may still change.

    It may where only shapes differ, since a module can resize the parameters that it loads.
    """
    problems = []
    for position, (old, new) in enumerate(zip(before, now, strict=False)):
        (old_name, old_shape, _), (name, shape, _) = old, new
        renamed = old_name and name and visible_name(old_name) != name
        if renamed or (None not in (old_shape, shape) and old_shape != shape):
            problem = (
                f"its parameter {position} was {old_name or 'a tensor'!r} {old_shape} and is now "
                f"{name or 'a tensor'!r} {shape}, and would get the wrong state"
            )
            problems.append((problem, bool(name) and not renamed and selection.wants(name)))
    return min(problems, key=lambda each: each[1], default=("", True))


def _zero(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return torch.zeros_like(value)
    if type(value) in (list, tuple):
        return type(value)(map(_zero, value))
    return type(value)(0) if type(value) in (int, float) else value


def _with_plain_settings(state: Any) -> Any:
    """Hydra passes settings such as `betas` as OmegaConf's lists, which a safe load refuses."""
    groups = (
        state.get("param_groups") if "omegaconf" in sys.modules and type(state) is dict else None
    )
    if type(groups) is not list:
        return state
    lists = {
        ("param_groups", number, key): sys.modules["omegaconf"].OmegaConf.to_object(value)
        for number, group in enumerate(groups)
        for key, value in group.items()
        if type(value) not in SCALARS and is_omegaconf(value)
    }
    return replaced(state, lists)


class TrackedOptimizer(Tracked):
    def parameters(self) -> list[Any]:
        return parameters_of(self.obj)

    def state_values(self) -> list[Any]:
        states = self.obj.state.values()
        return [value for state in states if isinstance(state, dict) for value in state.values()]

    def runs_step_hooks(self) -> bool:
        """A wrapper that skips `Optimizer.__init__` runs none, but what it wraps may."""
        inner = getattr(self.obj, "optimizer", None)
        steps = (getattr(type(each), "step", None) for each in (self.obj, inner))
        return any(_runs_hooks(step) for step in steps)

    def may_be_captured(self) -> bool:
        """A step that a CUDA graph replays runs no hooks."""
        return any(group.get("capturable") for group in self.obj.param_groups)

    def has_scheduler(self) -> bool:
        """torch's schedulers, except `ReduceLROnPlateau`, set one of these attributes on `step`."""
        steps = [getattr(each.obj, "step", None) for each in (self, self.wrapper) if each]
        marks = ("_wrapped_by_lr_sched", "_with_counter")
        return any(hasattr(step, mark) for step in steps for mark in marks)

    def _describe(
        self, names: Mapping[int, str], added: Sequence[list[Any]] = ()
    ) -> list[list[Any]]:
        return [
            [
                names.get(id(each)),
                None if torch.nn.parameter.is_lazy(each) else [*each.shape],
                _text_of(each.dtype),
            ]
            for each in itertools.chain(self.parameters(), *added)
        ]

    def start_watching(self) -> None:
        watch_settings(optimizers_within(self.obj))

    def _note(self, capturing: Capturing) -> None:
        capturing.notes[self.path] = {
            "class": type(self.obj).__name__,
            "parameters": self._describe(capturing.parameter_names()),
        }

    def capture(self, capturing: Capturing) -> Any:
        self._note(capturing)
        capturing.notes[self.path] |= note_settings(optimizers_within(self.obj))
        note_counters(self, capturing)
        built = groups_when_tracked(self, capturing)
        if built is not None and built < len(self.obj.param_groups):
            capturing.notes[self.path]["built_groups"] = built
        return capture_inner(self, _with_plain_settings(self.obj.state_dict()), capturing)

    def size_bytes(self) -> int:
        return sum(
            value.numel() * value.element_size()
            for value in self.state_values()
            if isinstance(value, torch.Tensor)
        )

    def prepares_alone(self) -> bool:
        return type(self) is TrackedOptimizer and not held_by(self.obj)

    def _is_stock(self) -> bool:
        return type(self.obj).load_state_dict is torch.optim.Optimizer.load_state_dict

    def _moments(self, current: Any, restoring: Restoring) -> dict[KeyPath, Any]:
        own = own_arrays(self.obj, current, restoring.filled_memory())
        return {keys: each for keys, each in own.items() if "param_groups" not in keys}

    def fillable_arrays(self, restoring: Restoring) -> Mapping[str, Any]:
        moments = self._moments(self.obj.state_dict(), restoring) if self.state_values() else {}
        return {dotted((self.path, *keys)): each for keys, each in moments.items()}

    def devices_of_new_state(self) -> Mapping[str, Any]:
        if not self._is_stock():  # It may keep its state elsewhere, as an offloading one does.
            return {}
        return {
            f"{self.path}.state.{number}": each.device
            for number, each in enumerate(self.parameters())
            if has_streams(each) and not self.obj.state.get(each)
        }

    def _plan_stock_load(self, saved: Any, restoring: Restoring) -> Callable[[], object]:
        """torch's own loading reads no values, so the moments can be filled when all else is done,
        and need no backup."""
        current = self.obj.state_dict() if self.obj.state else {}
        pairs = pair_up(self._moments(current, restoring), saved) if current else {}

        def load() -> None:
            self.obj.load_state_dict(with_live_tensors(saved, pairs))
            held = {id(value) for _, value, _ in walk(self.obj.state)} if pairs else set()
            if any(id(live) not in held for live, _ in pairs.values()):  # It has converted some.
                pairs.clear()
                self.obj.load_state_dict(saved)

        restoring.changes.append(Change(self.path, functools.partial(fill, pairs), None))
        return load

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        saved = restoring.expect_mapping(self.path, saved)
        stock, is_divided = self._is_stock(), restoring.selection.is_divided(self.path)
        has_own_code = not stock or has_hooks(self.obj)
        current = self.obj.state_dict() if has_own_code or is_divided or held_by(self.obj) else {}
        saved, inner_parts = split_inner(self, saved, current, restoring)
        if is_divided:
            saved = self._merge(current, saved, restoring)
        note = restoring.notes.get(self.path, {})
        added = self._added_groups(note, saved, restoring)
        live = self._describe(restoring.parameter_names(), added)
        if stock:
            self._check_groups(saved, added, restoring)
        self._check_parameters(note, live, restoring)
        same_dtypes = [each[2] for each in note.get("parameters", [])] == [each[2] for each in live]
        optimizers = optimizers_within(self.obj)
        kept = {id(each): each for each in live_objects(current, restoring.tracked_ids).values()}
        saved = self._with_new_settings_on_devices(saved, restoring)
        fills_first = has_own_code and has_device_tensors(current)
        loading = Loading(current, self._moments(current, restoring) if fills_first else {}, None)
        load: Callable[[], object]
        if has_own_code:
            load = functools.partial(loading.load, self.obj.load_state_dict, saved)
        else:
            load = self._plan_stock_load(saved, restoring)

        def apply() -> None:
            for parameters in added:
                self.obj.add_param_group({"params": parameters})
            with loading_in_place(self.obj, optimizers, same_dtypes, note):
                load()

        def back_up() -> Undo:
            undo_tables, attributes = back_up_tables(optimizers), dict(vars(self.obj))
            state = loading.back_up(saved, kept) if not stock or loading.own else None

            def undo() -> None:
                if state is not None:
                    with loading_in_place(self.obj, optimizers, keep_dtypes=True, note={}):
                        loading.load(self.obj.load_state_dict, state)
                undo_tables()
                vars(self.obj).update(attributes)

            return undo

        restoring.changes.append(Change(self.path, apply, back_up))
        for inner, state in inner_parts:
            restoring.plan(inner, state)
        plan_counters(self, restoring)

    def _with_new_settings_on_devices(self, saved: Any, restoring: Restoring) -> Any:
        """A rate that is a tensor keeps its memory. One that the live group lacks has none yet."""
        groups = zip(saved.get("param_groups", ()), self.obj.param_groups, strict=False)
        moved = {
            ("param_groups", number, key): on_devices(value, None, restoring.origins)
            for number, (group, live) in enumerate(groups if restoring.origins else ())
            for key, value in group.items()
            if isinstance(value, torch.Tensor) and not isinstance(live.get(key), torch.Tensor)
        }
        return replaced(saved, moved)

    def _merge(self, current: Any, saved: Any, restoring: Restoring) -> Any:
        """One moment that is skipped starts from zero, if the optimizer has none as yet."""
        tables = {}
        for keys, table, live in walk(saved, current, is_built_in):  # A wrapper may nest its table.
            if keys[-1:] == ("state",) and isinstance(table, dict) and isinstance(live, dict):
                tables[keys] = {
                    label: {key: _zero(value) for key, value in state.items()}
                    for label, state in table.items()
                    if restoring.selection.is_divided(dotted((self.path, *keys, label)))
                    and isinstance(state, dict)
                } | live
        current = replaced(current, tables)
        return restoring.selection.merge(self.path, current, saved)

    def _added_groups(
        self, note: Mapping[str, Any], saved: Mapping[str, Any], restoring: Restoring
    ) -> list[list[Any]]:
        """The parameters of each group that the loop had added, as in gradual unfreezing."""
        built = len(self.obj.param_groups)
        if note.get("built_groups") != built:
            return []
        known = restoring.parameters_by_name()
        names = iter([name for name, *_ in note["parameters"][len(self.parameters()) :]])
        added = [
            [known.get(next(names, "")) for _ in group["params"]]
            for group in saved.get("param_groups", [])[built:]
        ]
        return [] if any(each is None for group in added for each in group) else added

    def _check_groups(
        self, saved: Mapping[str, Any], added: list[list[Any]], restoring: Restoring
    ) -> None:
        if "param_groups" not in saved or "state" not in saved:
            restoring.refuse(self.path, "the file holds no optimizer's state there")
        theirs = [len(group["params"]) for group in saved["param_groups"]]
        ours = [len(group["params"]) for group in self.obj.param_groups] + [*map(len, added)]
        if theirs != ours:
            restoring.refuse_with_remedy(
                self.path,
                f"its groups have {theirs} parameters in the file and {ours} here",
                "add any missing group before resume(), or to start it afresh, pass {skip}",
            )

    def _check_parameters(
        self, note: Mapping[str, Any], live: list[list[Any]], restoring: Restoring
    ) -> None:
        remedy = "build it as before, or start it afresh with {skip}"
        kind = type(self.obj).__name__
        if note.get("class", kind) != kind:
            restoring.refuse_with_remedy(
                self.path, f"it was {note['class']} and is now {kind}", remedy
            )
        described, file, selection = note.get("parameters", []), restoring.file, restoring.selection
        problem, may_pass = _misfit(described, live, selection)
        if problem and not may_pass:
            restoring.refuse_with_remedy(self.path, problem, remedy)
        if problem:
            names = restoring.parameter_names()

            def check_again() -> None:
                if lasting := _misfit(described, self._describe(names), selection)[0]:
                    advice = remedy.format(skip=selection.skip_argument([self.path]))
                    raise mismatch(file, self.path, f"{lasting}; {advice}")

            restoring.changes.append(
                Change(self.path, check_again, lambda: dict, hard_to_undo=True)
            )
