"""Keeps optimizers and their schedulers in step with each other."""

import copy
import dataclasses
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

from waypost._batches.accelerate_adapter import inside_wrapper
from waypost._errors import some
from waypost._tracking.base import (
    Capturing,
    Change,
    Restoring,
    Tracked,
    is_a,
    is_optimizer,
    is_scheduler,
    is_tensor,
)
from waypost._tracking.inner import optimizers_within
from waypost._tracking.registry import track_object
from waypost._tracking.selection import Selection
from waypost._trees import dotted, is_built_in, walk


def warn_of_unsaved_schedules(
    everything: list[Any], entries: Mapping[str, Any], capturing: Capturing
) -> None:
    """A schedule that is saved in another form, as through `state=`, counts for any optimizer."""
    schedulers = {
        each.path: optimizers_within(each.obj.optimizer)
        for each in everything
        if is_scheduler(each.obj) and hasattr(each.obj, "optimizer")
    }
    served = {id(one) for optimizers in schedulers.values() for one in optimizers}
    scheduled = [
        each.path
        for each in everything
        if is_optimizer(each.obj) and each.has_scheduler()
        if served.isdisjoint(map(id, optimizers_within(each.obj)))
    ]
    prefixes = tuple(f"{path}." for path in schedulers)
    others = sum(
        isinstance(value, Mapping)
        and "last_epoch" in value
        and not f"{dotted(path)}.".startswith(prefixes)
        for path, value, _ in (walk(entries, enter=is_built_in) if scheduled else ())
    )
    if len(scheduled) > others:
        capturing.warn(
            scheduled[0],
            "scheduler",
            f"the scheduler of {some(scheduled)} is not tracked, so a resume would start its "
            "schedule over. Add it, as in track(scheduler=scheduler)",
        )


def _set_values(optimizer: Any, groups: list[dict[str, Any]]) -> None:
    for live, values in zip(optimizer.param_groups, groups, strict=False):
        for key, value in values.items():
            if is_tensor(live.get(key)):
                live[key].fill_(float(value))
            else:
                live[key] = value


def _take_rates(optimizer: Any, scheduler: Any) -> None:
    _set_values(optimizer, [{"lr": rate} for rate in getattr(scheduler, "_last_lr", ())])


def plan_lone_restores(everything: list[Tracked], restoring: Restoring) -> None:
    """Warns where only one of an optimizer and its scheduler is restored."""
    restored = {id(each.obj) for each in restoring.restored}
    optimizers = {id(each.obj): each for each in everything if is_optimizer(each.obj)}
    for scheduler in everything:
        optimizer = optimizers.get(id(inside_wrapper(getattr(scheduler.obj, "optimizer", None))))
        if optimizer is None or not hasattr(scheduler.obj, "last_epoch"):
            continue
        if id(scheduler.obj) in restored and id(optimizer.obj) not in restored:
            take = partial(_take_rates, optimizer.obj, scheduler.obj)
            restoring.changes.append(Change(optimizer.path, take, None))
            restoring.warnings.append(
                f"{optimizer.path!r} starts afresh, but {scheduler.path!r} was restored, so "
                "the learning rate goes on from the schedule. Skip both to start it over"
            )
        elif id(scheduler.obj) not in restored and id(optimizer.obj) in restored:
            restoring.warnings.append(
                f"{scheduler.path!r} starts afresh, but {optimizer.path!r} was restored with "
                "the learning rate that it was saved with. Skip both to start it over"
            )


def _can_replay(scheduler: Any) -> bool:
    """Whether the schedule depends on nothing but the number of steps."""
    module = "torch.optim.lr_scheduler"
    return is_a(scheduler, module, "LRScheduler") and not is_a(
        scheduler, module, "ReduceLROnPlateau"
    )


def _position(state: Any) -> int | None:
    """`ChainedScheduler` has no count of its own, so the first count inside serves."""
    counts = (each.get("last_epoch") for _, each, _ in walk(state) if isinstance(each, Mapping))
    return next((count for count in counts if type(count) is int), None)


def plan_new_schedule(
    tracked: Tracked, entries: Mapping[str, Any], changed: list[str], restoring: Restoring
) -> None:
    """A scheduler follows its new schedule if `skip` keeps all of its `changed` settings."""
    selection = restoring.selection
    if not (_can_replay(tracked.obj) and selection.skips_inside(tracked.path)):
        return
    if selection.wants(f"{tracked.path}.last_epoch") and not any(map(selection.wants, changed)):
        states = (value for path, value, _ in walk(entries) if dotted(path) == tracked.path)
        _plan_replay(tracked, next(states, None), restoring)


def _plan_replay(scheduler: Tracked, saved: Any, restoring: Restoring) -> None:
    """Takes the schedule as it is built now to the saved position.

    Most of torch's schedulers work out each rate from the last one, so a new length or base rate
    beside the saved rate would give neither schedule. A copy is therefore stepped from the start.
    """
    optimizer = inside_wrapper(scheduler.obj.optimizer)
    start, end = _position(scheduler.obj.state_dict()), _position(saved)
    if start is None or end is None or end < start:
        return
    stand_in = object.__new__(type(optimizer))
    vars(stand_in).update(vars(optimizer))
    vars(stand_in)["param_groups"] = [
        {key: value.clone() if is_tensor(value) else value for key, value in group.items()}
        for group in optimizer.param_groups
    ]
    if stand_in.param_groups is not vars(stand_in)["param_groups"]:
        return  # A wrapper forwards the groups, so stepping would change the live ones.
    twin = copy.deepcopy(
        scheduler.obj, {id(scheduler.obj.optimizer): stand_in, id(optimizer): stand_in}
    )
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch warns that the optimizer has not stepped.
            for _ in range(end - start):
                twin.step()
    except ValueError as error:
        restoring.refuse(scheduler.path, f"the new schedule does not reach step {end}: {error}")
    capturing = Capturing(dict, tracked_ids=lambda: {id(stand_in)})
    state = track_object(scheduler.path, twin).capture(capturing)  # type: ignore[union-attr]
    whole = dataclasses.replace(restoring, selection=Selection(None, []), notes=capturing.notes)
    scheduler.prepare(state, whole)
    stepped = [
        {key: value for key, value in new.items() if key == "lr" or value is not old[key]}
        for old, new in zip(optimizer.param_groups, stand_in.param_groups, strict=True)
    ]
    restoring.changes.append(Change(scheduler.path, partial(_set_values, optimizer, stepped), None))
