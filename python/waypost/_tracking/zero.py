"""torch's `ZeroRedundancyOptimizer`, which keeps the state of each parameter on one rank only.

Its own `state_dict` first needs all of that sent to one rank. In a distributed run each rank saves
its part instead, under the numbers of the whole, so that the parts make an ordinary state dict.
"""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

from waypost._tracking.base import Capturing, Restoring
from waypost._tracking.optimizers import TrackedOptimizer
from waypost._tracking.selection import Selection


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key not in ("params", "param_names")}


class TrackedZero(TrackedOptimizer):
    def _local(self) -> TrackedOptimizer:
        """The optimizer that steps this rank's parameters."""
        return TrackedOptimizer(self.path, self.obj.optim)

    def _numbers(self) -> dict[int, int]:
        return {id(each): number for number, each in enumerate(self.parameters())}

    def state_values(self) -> list[Any]:
        return [] if self.obj._overlap_with_ddp else self._local().state_values()

    def fillable_arrays(self, restoring: Restoring) -> Mapping[str, Any]:
        if self.obj._overlap_with_ddp:
            return {}
        numbers, local = self._numbers(), self._local()
        ours, prefix = [numbers[id(each)] for each in local.parameters()], f"{self.path}.state."
        return {
            f"{prefix}{ours[int(label)]}.{name}": array
            for path, array in local.fillable_arrays(restoring).items()
            for label, _, name in [path.removeprefix(prefix).partition(".")]
            if label.isdigit()
        }

    def capture(self, capturing: Capturing) -> Any:
        if capturing.scattered is None:
            return super().capture(capturing)
        self._note(capturing)
        capturing.scattered.append(f"{self.path}.state")
        numbers, local = self._numbers(), self._local()
        ours = [numbers[id(each)] for each in local.parameters()]
        groups = [
            # A scheduler sets the outer group, which reaches the inner one at the next step.
            _settings(inner) | outer | {"params": [numbers[id(each)] for each in outer["params"]]}
            for inner, outer in zip(local.obj.param_groups, self.obj.param_groups, strict=True)
        ]
        state = {ours[at]: each for at, each in local.obj.state_dict()["state"].items()}
        return {"state": state, "param_groups": groups}

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        if self.obj._overlap_with_ddp:
            super().prepare(saved, restoring)
            return
        saved = restoring.expect_mapping(self.path, saved)
        if restoring.selection.is_divided(self.path):
            current = self.capture(Capturing(dict, scattered=[]))
            saved = self._merge(current, saved, restoring)
        self._check_groups(saved, [], restoring)
        note, live = restoring.notes.get(self.path, {}), self._describe(restoring.parameter_names())
        self._check_parameters(note, live, restoring)

        labels = [label for group in saved["param_groups"] for label in group["params"]]
        numbers, local = self._numbers(), self._local()
        ours = [numbers[id(each)] for each in local.parameters()]
        places = itertools.count()  # The local optimizer's own labels, in the order of `ours`.
        groups = [
            _settings(group) | {"params": [next(places) for _ in inner["params"]]}
            for group, inner in zip(saved["param_groups"], local.obj.param_groups, strict=True)
        ]
        state = {
            place: saved["state"][labels[at]]
            for place, at in enumerate(ours)
            if labels[at] in saved["state"]
        }
        described = note.get("parameters", [])
        local_note = {"parameters": [described[at] for at in ours if at < len(described)]}
        local.prepare(
            {"state": state, "param_groups": groups},
            dataclasses.replace(
                restoring, notes={self.path: local_note}, selection=Selection(None, [])
            ),
        )
        restoring.plan_assignment(
            self.path, self._set_groups, groups, lambda: [*map(dict, self.obj.param_groups)]
        )

    def _set_groups(self, groups: list[dict[str, Any]]) -> None:
        for live, group in zip(self.obj.param_groups, groups, strict=True):
            live.update(_settings(group))
