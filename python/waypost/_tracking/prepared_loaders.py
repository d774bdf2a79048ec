"""Tracks a loader that Accelerate has prepared."""

from functools import partial
from typing import Any

from waypost._batches.passes import Passes
from waypost._batches.source import Source
from waypost._tracking.base import Capturing, Change, Restoring
from waypost._tracking.batches import TrackedPosition


class TrackedPreparedLoader(TrackedPosition):
    def __init__(self, path: str, obj: Any) -> None:
        super().__init__(path, obj)
        self.passes = Passes.of(obj)

    def _source(self) -> Source:
        return self.passes.source

    def capture(self, capturing: Capturing) -> Any:
        return self.passes.state_dict()

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        epoch = restoring.notes.get(self.path, {}).get("epoch")
        try:
            fitted, progress = self.passes.fit(self._selected(saved, restoring), epoch)
        except ValueError as error:
            self._refuse(str(error), restoring)
        self._check(fitted, restoring)
        move = partial(self.passes.restore, fitted.position, progress)
        restoring.changes.append(Change(self.path, move, back_up=None))
