"""torch optimizers. Their state loads by position, so the parameters are recorded and compared."""

import copy
from collections.abc import Mapping
from typing import Any

import torch

from waypost._tracking.base import Capturing, Change, Restoring, Tracked, Undo
from waypost._tracking.modules import visible_name

_HOOKED_STEP = torch.optim.Optimizer.profile_hook_step(lambda: None).__code__


def _runs_hooks(step: Any) -> bool:
    """`step.hooked` cannot tell: it stays set when an older torch.compile removes the hooks."""
    while step is not None and getattr(step, "__code__", None) is not _HOOKED_STEP:
        step = getattr(step, "__wrapped__", None)
    return step is not None


class TrackedOptimizer(Tracked):
    def parameters(self) -> list[Any]:
        return [parameter for group in self.obj.param_groups for parameter in group["params"]]

    def state_values(self) -> list[Any]:
        states = self.obj.state.values()
        return [value for state in states if isinstance(state, dict) for value in state.values()]

    def runs_step_hooks(self) -> bool:
        """A wrapper that skips `Optimizer.__init__` runs none, but what it wraps may."""
        inner = getattr(self.obj, "optimizer", None)
        steps = (getattr(type(each), "step", None) for each in (self.obj, inner))
        return any(_runs_hooks(step) for step in steps)

    def has_scheduler(self) -> bool:
        """torch's schedulers, except `ReduceLROnPlateau`, set one of these attributes on `step`."""
        step = getattr(self.obj, "step", None)
        return hasattr(step, "_wrapped_by_lr_sched") or hasattr(step, "_with_counter")

    def _describe(self, names: Mapping[int, str]) -> list[list[Any]]:
        return [
            [
                names.get(id(each)),
                None if torch.nn.parameter.is_lazy(each) else [*each.shape],
                str(each.dtype),
            ]
            for each in self.parameters()
        ]

    def _note(self, capturing: Capturing) -> None:
        capturing.notes[self.path] = {
            "class": type(self.obj).__name__,
            "parameters": self._describe(capturing.parameter_names()),
        }

    def capture(self, capturing: Capturing) -> Any:
        self._note(capturing)
        return self.obj.state_dict()

    def size_bytes(self) -> int:
        return sum(
            value.numel() * value.element_size()
            for value in self.state_values()
            if isinstance(value, torch.Tensor)
        )

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        saved = restoring.expect_mapping(self.path, saved)
        if restoring.selection.is_divided(self.path):
            saved = restoring.selection.merge(self.path, self.obj.state_dict(), saved)
        stock = type(self.obj).load_state_dict is torch.optim.Optimizer.load_state_dict
        note = restoring.notes.get(self.path, {})
        live = self._describe(restoring.parameter_names())
        if stock:
            self._check_groups(saved, restoring)
        self._check_parameters(note, live, restoring)
        same_dtypes = [each[2] for each in note.get("parameters", [])] == [each[2] for each in live]

        def apply() -> None:
            self.obj.load_state_dict(saved)
            if stock and same_dtypes:
                self._undo_casts(saved)

        def back_up() -> Undo:
            if stock:  # Loading replaces these, and changes nothing inside them.
                before = {"state": self.obj.state, "param_groups": self.obj.param_groups}
                return lambda: vars(self.obj).update(before)
            state = copy.deepcopy(self.obj.state_dict())
            return lambda: self.obj.load_state_dict(state)

        restoring.changes.append(Change(self.path, apply, back_up))

    def _check_groups(self, saved: Mapping[str, Any], restoring: Restoring) -> None:
        if "param_groups" not in saved or "state" not in saved:
            restoring.refuse(self.path, "the file holds no optimizer's state there")
        theirs = [len(group["params"]) for group in saved["param_groups"]]
        ours = [len(group["params"]) for group in self.obj.param_groups]
        if theirs != ours:
            restoring.refuse(
                self.path,
                f"its groups have {theirs} parameters in the file and {ours} here; "
                f"to start it afresh, pass skip=[{self.path!r}]",
            )

    def _check_parameters(
        self, note: Mapping[str, Any], live: list[list[Any]], restoring: Restoring
    ) -> None:
        remedy = f"build it as before, or start it afresh with skip=[{self.path!r}]"
        kind = type(self.obj).__name__
        if note.get("class", kind) != kind:
            restoring.refuse(self.path, f"it was {note['class']} and is now {kind}; {remedy}")
        pairs = zip(note.get("parameters", []), live, strict=False)
        for position, ((old_name, old_shape, _), (name, shape, _)) in enumerate(pairs):
            renamed = old_name and name and visible_name(old_name) != name
            if renamed or (None not in (old_shape, shape) and old_shape != shape):
                restoring.refuse(
                    self.path,
                    f"its parameter {position} was {old_name or 'a tensor'!r} {old_shape} and is "
                    f"now {name or 'a tensor'!r} {shape}, and would get the wrong state; "
                    f"{remedy}",
                )

    def _undo_casts(self, saved: Mapping[str, Any]) -> None:
        """Loading casts state to its parameter's dtype, which would round float32 moments."""
        numbers = [number for group in saved["param_groups"] for number in group["params"]]
        for number, parameter in zip(numbers, self.parameters(), strict=True):
            for key, value in saved["state"].get(number, {}).items():
                loaded = self.obj.state[parameter].get(key)
                tensors = isinstance(value, torch.Tensor) and isinstance(loaded, torch.Tensor)
                if tensors and loaded.dtype != value.dtype:
                    self.obj.state[parameter][key] = value.to(loaded.device)

    def take_rates_from(self, scheduler: Any) -> None:
        """Sets the learning rates that a restored scheduler had last set."""
        rates = getattr(scheduler, "_last_lr", ())
        for group, rate in zip(self.obj.param_groups, rates, strict=False):
            if isinstance(group["lr"], torch.Tensor):
                group["lr"].fill_(float(rate))
            else:
                group["lr"] = rate
