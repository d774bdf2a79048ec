"""Warns of a save in the middle of gradient accumulation, since gradients are not saved.

Gradients at a save prove nothing. Many loops clear them only at the top of the next step, and a GAN
leaves some that it never uses. So the gradient of one parameter, the probe, is followed in a trial:

1. A save, or one of the first calls of `due`, finds a gradient in the probe.
2. Before each backward pass adds to that gradient, a hook looks whether it has been cleared.
3. The optimizer steps. If the gradient was never cleared, the loop has carried it into the update.

A save whose gradient was carried is warned of at step 3. Once a loop is known to carry gradients, a
save is warned of at once if a backward pass has come since the last update. So is a save before the
first update, if the run's only optimizer has gradients that were added to during a trial.
"""

import functools
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from waypost._errors import warn
from waypost._tracking.inner import optimizers_within
from waypost._tracking.modules.fingerprints import readable

_SMALL_ITEMS = 1 << 16  # A probe of this size takes no time to read.


def _values(gradient: Any) -> Any:
    """A plain tensor, so that reading it involves no other rank. It is None if there is none."""
    gradient = gradient.detach()
    return readable(gradient._values() if gradient.is_sparse else gradient)


def _is_recording() -> bool:
    """Nothing may wait for a device while a CUDA graph is captured."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()  # type: ignore[no-untyped-call]


def _parameters(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def _choose_probe(optimizer: Any) -> Any:
    """The last small parameter that has a gradient. Those near the loss seldom go without."""
    large = []
    for each in reversed(_parameters(optimizer)):
        has_gradient = each.requires_grad and each.is_leaf and each.grad is not None
        if has_gradient and _values(each.grad) is not None:
            if 0 < each.numel() <= _SMALL_ITEMS:
                return each
            large.append(each)
    return min(large, key=lambda each: each.numel() or float("inf"), default=None)


class _Gradient:
    """A parameter's gradient as it is now, without keeping its memory."""

    def __init__(self, parameter: Any) -> None:
        self._parameter, self._tensor = parameter, weakref.ref(parameter.grad)
        self._version = parameter.grad._version

    def is_there(self) -> bool:
        return self._parameter.grad is not None and self._parameter.grad is self._tensor()

    def is_unchanged(self) -> bool:
        return self.is_there() and self._parameter.grad._version == self._version


class _Trial:
    def __init__(self, probe: Any, is_unused: bool) -> None:
        self.is_unused = is_unused  # No update had used the gradient when the trial began.
        self.on_carried: Callable[[], object] | None = None
        self._probe, self._gradient = probe, _Gradient(probe)
        self._first_sum = _values(probe.grad).sum()
        # This stays on the device until the trial ends, so that no backward pass waits.
        self._never_cleared = _values(probe.grad).any()
        self.was_added_to = False
        # The hooks stay out of a pickled parameter, and torch need not say so.
        quiet: Any = torch.utils.hooks.unserializable_hook
        self._handles = [
            probe.register_hook(quiet(lambda _: self._before_adding())),
            probe.register_post_accumulate_grad_hook(quiet(lambda _: self._after_adding())),
        ]

    def _before_adding(self) -> None:
        if self._gradient.is_there() and not _is_recording():
            self._never_cleared = self._never_cleared & _values(self._probe.grad).any()

    def _after_adding(self) -> None:
        self.was_added_to = True

    def is_open(self) -> bool:
        """False once the gradient is known to be cleared. This may wait for the device."""
        return self._gradient.is_there() and bool(self._never_cleared)

    def was_carried(self) -> bool:
        if not self.is_open() or not (values := _values(self._probe.grad)).any():
            return False
        # Without a backward pass, the loop may have written a new gradient over the old one.
        is_same = self._gradient.is_unchanged() and bool(values.sum() == self._first_sum)
        return self.was_added_to or is_same

    def end(self) -> None:
        for handle in self._handles:
            handle.remove()


class _Habits:
    """What the loop does with the gradients of one optimizer."""

    def __init__(self, optimizer: Any) -> None:
        self._carries = False  # It has carried a gradient past `due` or `save` into an update.
        self._discards = False  # It has cleared a gradient that no update had used.
        self._probe: Any = None
        self._used: _Gradient | None = None  # The probe's gradient as the last update left it.
        self._has_stepped = False
        self._trial: _Trial | None = None
        uncompiled: Any = torch.compiler.disable
        optimizer.register_step_post_hook(uncompiled(self._after_step))

    def _after_step(self, *_: object) -> None:
        self._has_stepped = True
        self._used = None if self._probe.grad is None else _Gradient(self._probe)
        if self._trial is not None:
            self._end_trial(self._trial, not _is_recording() and self._trial.was_carried())

    def _end_trial(self, trial: _Trial, was_carried: bool) -> None:
        self._trial = None
        trial.end()
        self._carries |= was_carried
        self._discards |= trial.is_unused and not was_carried
        if was_carried and trial.on_carried is not None:
            trial.on_carried()

    def look(
        self, optimizer: Any, probe: Any, is_alone: bool, report: Callable[[], object] | None
    ) -> None:
        """`report` is given at a save, and is called if that save turns out to lose gradients."""
        if self._trial is not None and not self._trial.is_open():
            self._end_trial(self._trial, was_carried=False)
        if self._probe is not None and self._probe.requires_grad and self._probe.grad is not None:
            probe = self._probe
        is_used = self._used is not None and self._used.is_unchanged()
        is_unused = self._has_stepped and probe is self._probe and not is_used
        is_unused = is_unused and bool(_values(probe.grad).any())
        self._probe = probe
        is_pending = is_unused and self._carries and not self._discards
        if is_alone and not self._has_stepped and self._trial is not None:
            is_pending = self._trial.was_added_to
        # Gradients that are not finite are those of an update that a `GradScaler` has skipped.
        if report is not None and is_pending and _are_finite(optimizer):
            report()
            return
        if self._trial is None:
            self._trial = _Trial(probe, is_unused)
        self._trial.on_carried = report or self._trial.on_carried


def _are_finite(optimizer: Any) -> bool:
    by_device: dict[Any, list[Any]] = {}
    for each in _parameters(optimizer):
        if each.grad is not None and (values := _values(each.grad)) is not None:
            by_device.setdefault(values.device, []).append(values.sum().isfinite())
    return all(torch.stack(flags).all() for flags in by_device.values())


# These are kept by the optimizer's id, so that it gets one hook however many runs track it.
_habits: dict[int, _Habits] = {}


def watch_gradients(
    optimizers: Sequence[tuple[str, Any]],
    warned: set[tuple[str, str]],
    is_save: bool,
    exempt: Collection[int],
) -> None:
    """Takes optimizers with their paths. `warned` has the paths and topics already warned of."""
    for path, outer in optimizers:
        # A wrapper that skips `Optimizer.__init__` has no hooks, but what it wraps has.
        hooked = [
            one for one in optimizers_within(outer) if "_optimizer_step_post_hooks" in vars(one)
        ]
        if (path, "gradients") in warned or not hooked:
            continue
        optimizer = hooked[0]
        if _is_recording() or (probe := _choose_probe(optimizer)) is None:
            continue
        if id(optimizer) not in _habits:
            _habits[id(optimizer)] = _Habits(optimizer)
            weakref.finalize(optimizer, _habits.pop, id(optimizer), None)
        may_lose = is_save and id(outer) not in exempt
        report = functools.partial(_report, path, warned) if may_lose else None
        _habits[id(optimizer)].look(optimizer, probe, len(optimizers) == 1, report)


def _report(path: str, warned: set[tuple[str, str]]) -> None:
    if (path, "gradients") not in warned:
        warned.add((path, "gradients"))
        warn(
            f"the latest save came while gradients were accumulating for {path!r}. Gradients are "
            "not saved, so a resume from it would not be exact. Call due() and save() only right "
            f"after {path}.step()"
        )
