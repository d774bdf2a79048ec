"""Tracks how far an `Accelerator` has come in accumulating gradients, and those gradients."""

from functools import partial
from typing import Any

import torch

from waypost._batches import accelerate_adapter as adapter
from waypost._tracking.base import Capturing, Change, Restoring, Tracked
from waypost._tracking.optimizer_loading import parameters_of

_KEYS = ("step", "sync_gradients", "accumulation_steps", "skipped_steps", "gradients", "unsynced")


class TrackedAccelerator(Tracked):
    """Each rank has its own gradients until an update, so this belongs to one rank."""

    def __init__(self, path: str, obj: Any) -> None:
        super().__init__(path, obj)
        self._found_wrappers: list[Any] = []

    def _wrappers(self) -> dict[int, Any]:
        """The DDP wrappers, by the number of their model."""
        models = adapter.prepared_objects(self.obj)["model"]
        if self.obj.num_processes > 1 and len(models) != len(self._found_wrappers):
            self._found_wrappers = adapter.ddp_wrappers(models)
        return {at: each for at, each in enumerate(self._found_wrappers) if each is not None}

    def _unsynced(self, capturing: Capturing) -> list[int]:
        """The models whose next forward pass, like the last, leaves each rank its own buffers."""
        wrappers = {} if self.obj.sync_gradients else self._wrappers()
        found = {at: each for at, each in wrappers.items() if not each.require_forward_param_sync}
        if any(each.find_unused_parameters for each in found.values()):
            capturing.warn(
                self.path,
                "unused parameters",
                "the latest save came while gradients were accumulating under DDP's "
                "find_unused_parameters, whose record of the used ones cannot be saved. If they "
                "vary between batches, a resume from it would not be exact. Call due() and save() "
                "only if accelerator.sync_gradients",
            )
        return list(found)

    def _optimizers(self) -> list[Any]:
        return adapter.prepared_objects(self.obj)["optimizer"]

    def _parameters(self) -> dict[str, Any]:
        """By the numbers of the optimizer and the parameter. A shared one comes once."""
        firsts: dict[int, tuple[str, Any]] = {}
        for number, optimizer in enumerate(self._optimizers()):
            for place, parameter in enumerate(parameters_of(optimizer)):
                firsts.setdefault(id(parameter), (f"{number}/{place}", parameter))
        return dict(firsts.values())

    def _gradients(self, capturing: Capturing) -> dict[str, Any]:
        if self.obj.sync_gradients:
            return {}
        found = {key: each.grad for key, each in self._parameters().items()}
        found = {key: each.detach() for key, each in found.items() if each is not None}
        is_plain = all(type(each) is torch.Tensor for each in found.values())
        if not is_plain or self.obj.distributed_type == "FSDP":
            capturing.warn(
                self.path,
                "gradients",
                "the latest save came while sharded gradients were accumulating. They are not "
                "saved, so a resume from it would not be exact. Call due() and save() only if "
                "accelerator.sync_gradients",
            )
            found = {}
        capturing.gradients_seen_to.update(
            id(adapter.inside_wrapper(o)) for o in self._optimizers()
        )
        return found

    def capture(self, capturing: Capturing) -> Any:
        return {
            "step": self.obj.step,
            "sync_gradients": bool(self.obj.sync_gradients),
            "accumulation_steps": self.obj.gradient_accumulation_steps,
            "skipped_steps": [bool(each.step_was_skipped) for each in self._optimizers()],
            "gradients": self._gradients(capturing),
            "unsynced": self._unsynced(capturing),
        }

    def prepares_alone(self) -> bool:
        return True

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        state = restoring.expect_mapping(self.path, saved)
        afresh = "to start the accumulation afresh, pass {skip}"
        if not state.keys() >= {*_KEYS}:
            restoring.refuse_with_remedy(self.path, "the file holds no accelerator there", afresh)
        state = restoring.selection.merge(self.path, self.capture(Capturing(dict)), dict(state))
        before, now = state["accumulation_steps"], self.obj.gradient_accumulation_steps
        if before != now:
            if not state["sync_gradients"]:
                restoring.warnings.append(
                    f"the resume of {self.path!r} is not exact: gradient_accumulation_steps was "
                    f"{before} and is now {now}, so the gradients since the last update are dropped"
                )
            state = {**state, "step": 0, "sync_gradients": True, "gradients": {}, "unsynced": []}
        parameters = self._parameters()
        for key, gradient in state["gradients"].items():
            if key not in parameters or parameters[key].shape != gradient.shape:
                problem = "its gradients are those of other parameters"
                restoring.refuse_with_remedy(self.path, problem, afresh)
        restoring.changes.append(Change(self.path, partial(self._load, state), back_up=None))

    def _load(self, state: dict[str, Any]) -> None:
        self.obj.step, self.obj.sync_gradients = state["step"], state["sync_gradients"]
        for optimizer, was_skipped in zip(self._optimizers(), state["skipped_steps"], strict=False):
            adapter.set_step_was_skipped(optimizer, was_skipped)
        for at, wrapper in self._wrappers().items() if state["unsynced"] else ():
            wrapper.require_forward_param_sync = at not in state["unsynced"]
        for key, parameter in self._parameters().items():
            saved = state["gradients"].get(key)
            if saved is None:
                parameter.grad = None
            elif saved.is_sparse:
                parameter.grad = saved.to(parameter.device, parameter.dtype, copy=True)
            else:  # A gradient is laid out in memory as its parameter is.
                parameter.grad = torch.empty_like(parameter).copy_(saved)
