"""Makes the advice of a refused resume complete, so that following it does not lead to the next.

A resume stops at the first object that does not fit, but one change seldom stays in one object: a
model's new head is also in its optimizer and in its average. So the resume is planned again with
the advised options, and what is refused then is added to them, until a plan passes. No such
rehearsal changes an object. It therefore misses a refusal that only loading can show.
"""

import contextlib
import copy
import sys
from collections.abc import Iterator, Mapping
from typing import Any

from waypost._errors import MismatchError
from waypost._tracking.base import Restoring, Tracked, mismatch

INIT_ALONE = (
    "so that a restart restores everything, call a plain resume() first, and pass init and what "
    "goes with it in a second call, if that returns None"
)


@contextlib.contextmanager
def completing_advice(
    restoring: Restoring, states: Mapping[Tracked, Any], absent: list[str]
) -> Iterator[None]:
    """Rewrites the advice in a refusal that the block raises.

    `states` has what the file holds for each object, and `absent` the paths that it lacks.
    """
    try:
        yield
    except MismatchError as error:
        if (refusal := restoring.refusal) is not None and refusal.remedy:
            skips = _rehearse(restoring, states, [*refusal.to_skip, *absent], restoring.strict)
            offers_lenience = "{lenient}" in refusal.remedy
            lenient = _rehearse(restoring, states, [], strict=False) if offers_lenience else []
            advice = refusal.advice(restoring.selection, skips, lenient)
            advice += f"; {INIT_ALONE}" if restoring.weights_only else ""
            error.args = mismatch(restoring.file, refusal.path, f"{refusal.problem}; {advice}").args
        raise


def _has_other_ranks() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed is None or not (distributed.is_available() and distributed.is_initialized()):
        return False
    return bool(distributed.get_world_size() > 1)


def _rehearse(
    restoring: Restoring, states: Mapping[Tracked, Any], skips: list[str], strict: bool
) -> list[str]:
    """Returns `skips`, and what else must be skipped for the plan to pass."""
    if _has_other_ranks():  # They may have met no refusal, and would not join a collective call.
        states = {each: state for each, state in states.items() if each.prepares_alone()}
    while True:
        trial = copy.copy(restoring)
        trial.selection, trial.strict = restoring.selection.skipping(skips), strict
        trial.changes, trial.warnings, trial.restored, trial.overwritten = [], [], [], {}
        trial.refusal, trial.is_rehearsal = None, True
        with contextlib.suppress(Exception):  # The first refusal stays the error that is raised.
            for tracked, state in states.items():
                if trial.selection.wants(tracked.path):
                    trial.add(tracked, state)
        more = [each for each in trial.advised_skips() if each not in skips]
        if not more:
            return skips
        skips = [*skips, *more]
