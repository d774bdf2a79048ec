"""Tracks a `Batches`."""

import abc
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn

from waypost._batches.fitting import Fit
from waypost._errors import warn
from waypost._tracking.base import Capturing, Change, Restoring, Tracked

if TYPE_CHECKING:
    from waypost._batches.source import Source

_AFRESH = "to start from the first epoch, pass {skip}"


class TrackedPosition(Tracked):
    """An object whose state is a position in a source of batches. To move to one cannot fail,
    since nothing is loaded until the loop asks for a batch."""

    @abc.abstractmethod
    def _source(self) -> "Source": ...

    def loader(self) -> Any:
        return self._source().loader

    def warn_if_inexact(self) -> None:
        if self._source().loses_dataset_state():
            warn(
                f"{self.path!r} cannot save the state_dict of a map-style dataset that workers "
                "load. Use num_workers=0, or give the dataset no state_dict and have it draw from "
                "the global generators, which are seeded for each batch"
            )

    def prepares_alone(self) -> bool:
        return True

    def _selected(self, saved: Any, restoring: Restoring) -> Any:
        if restoring.selection.is_divided(self.path):
            saved = restoring.selection.merge(self.path, self.obj.state_dict(), saved)
            if isinstance(saved, dict) and not restoring.selection.wants(f"{self.path}.seed"):
                saved["checksum"] = None  # Another order is what the caller has asked for.
        return saved

    def _refuse(self, problem: str, restoring: Restoring) -> NoReturn:
        restoring.refuse_with_remedy(self.path, problem, _AFRESH)

    def _check(self, fitted: Fit, restoring: Restoring) -> None:
        if fitted.refusal is not None and restoring.strict:
            nearby = "to go on after as many samples of the same epoch, pass {lenient}"
            restoring.refuse_with_remedy(self.path, fitted.refusal, f"{nearby}; {_AFRESH}")
        for reason in filter(None, (fitted.refusal, fitted.warning)):
            restoring.warnings.append(f"the resume of {self.path!r} is not exact: {reason}")


class TrackedBatches(TrackedPosition):
    def _source(self) -> "Source":
        return self.obj._source  # type: ignore[no-any-return]

    def capture(self, capturing: Capturing) -> Any:
        return self.obj.state_dict()

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        try:
            fitted = self.obj._fit(self._selected(saved, restoring))
        except ValueError as error:
            self._refuse(str(error), restoring)
        self._check(fitted, restoring)
        move = partial(self.obj._move_to, fitted.position)
        restoring.changes.append(Change(self.path, move, back_up=None))
