"""Tracks a `Batches`."""

from functools import partial
from typing import Any

from waypost._errors import warn
from waypost._tracking.base import Capturing, Change, Restoring, Tracked


class TrackedBatches(Tracked):
    def loader(self) -> Any:
        return self.obj._source.loader

    def warn_if_inexact(self) -> None:
        if self.obj._source.loses_dataset_state():
            warn(
                f"{self.path!r} cannot save the state_dict of a map-style dataset that workers "
                "load. Use num_workers=0, or give the dataset no state_dict and have it draw from "
                "the global generators, which are seeded for each batch"
            )

    def capture(self, capturing: Capturing) -> Any:
        return self.obj.state_dict()

    def prepares_alone(self) -> bool:
        return True

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        if restoring.selection.is_divided(self.path):
            saved = restoring.selection.merge(self.path, self.obj.state_dict(), saved)
            if isinstance(saved, dict) and not restoring.selection.wants(f"{self.path}.seed"):
                saved["checksum"] = None  # Another order is what the caller has asked for.
        afresh = "to start from the first epoch, pass {skip}"
        try:
            fitted = self.obj._fit(saved)
        except ValueError as error:
            restoring.refuse_with_remedy(self.path, str(error), afresh)
        if fitted.refusal is not None and restoring.strict:
            nearby = "to go on after as many samples of the same epoch, pass {lenient}"
            restoring.refuse_with_remedy(self.path, fitted.refusal, f"{nearby}; {afresh}")
        for reason in filter(None, (fitted.refusal, fitted.warning)):
            restoring.warnings.append(f"the resume of {self.path!r} is not exact: {reason}")
        # This cannot fail, since nothing is loaded until the loop asks for a batch.
        move = partial(self.obj._move_to, fitted.position)
        restoring.changes.append(Change(self.path, move, back_up=None))
