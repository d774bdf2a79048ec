"""The writer of a run."""

import concurrent.futures.thread  # noqa: F401  fsspec needs it, and it cannot load once main has ended.
import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

from waypost import _core
from waypost._arguments import (
    PathLike,
    to_integer,
    to_list,
    to_metrics,
    to_names,
    to_path,
    to_signal,
    to_timeout,
)
from waypost._checkpoint import Checkpoint, Selector, from_native, to_selector
from waypost._codec.encode import encoded
from waypost._codec.safety import allowed_classes
from waypost._devices.pinning import unpin_released
from waypost._devices.staging import DeviceTensors
from waypost._errors import UsageError, relaying, warn
from waypost._files import open_loader
from waypost._pending import Pending, to_pending
from waypost._runs.cost import Schedule, Stats, blocking, to_schedule
from waypost._runs.info import gather_info
from waypost._runs.overlap import Overlap, finish_copies
from waypost._runs.preparing import StagingPreparer
from waypost._runs.rules import Rule, to_rules
from waypost._runs.view import RunView
from waypost._tracking import ResumeOptions, Tracker
from waypost._urls import Url, is_url

_Self = TypeVar("_Self", bound="Run")


class Run(RunView):
    """Saves, keeps and resumes the checkpoints in one folder, as its only writer.

    Args:
        path: The folder, which is created if it is missing.
        keep: Rules that combine by union. None keeps all. The newest and the pinned always stay.
        every: When `due` is true: a number of steps, a `timedelta`, an `Overhead`, or a list.
        filename: May name metrics too, as in "{step}-{val_loss:.3f}.ckpt".
        stop_on: Signals that make `due` true, and do nothing else.
        overlap: Copies the tracked optimizers' parameters and state after `save` has returned.
            Until `wait`, only `optimizer.step()` may then change them.
        max_staging_bytes: Bounds the memory for background saves. By default there is room for
            one copy of the state. A larger state is written while `save` waits, and `resume`
            streams it into the live objects.
        mirror: An fsspec URL. Commits are uploaded there in the background, and `resume` fetches
            what the folder lacks.
        config: A dict, dataclass, `Namespace` or OmegaConf config. A copy goes into each
            checkpoint's `info` as plain data, and `resume` warns of what differs.

    Raises:
        BusyError: Another process has the run open. An earlier `Run` in this one is closed.
    """

    _is_writer = True  # Of several ranks, only rank 0 is.

    @relaying
    def __init__(
        self,
        path: PathLike,
        *,
        keep: Rule | Iterable[Rule] | None = None,
        every: Schedule = None,
        filename: str = "step-{step:08d}.pt",
        stop_on: int | Iterable[int] = (),
        overlap: bool = False,
        max_staging_bytes: int | None = None,
        mirror: PathLike | None = None,
        config: Any = None,
    ) -> None:
        if is_url(path):
            raise UsageError(
                "a run's folder must be a path on this machine; to keep a copy at a URL, pass "
                f"mirror={Url(path)!r}"
            )
        folder = to_path(path, "the run's folder")
        if not isinstance(filename, str):
            raise TypeError(f"filename must be a string, not {filename!r}")
        if max_staging_bytes is not None:
            max_staging_bytes = to_integer(max_staging_bytes, "max_staging_bytes")
            if max_staging_bytes < 0:
                raise UsageError("max_staging_bytes cannot be negative; 0 makes every save wait")
        self._stop_on = [to_signal(each) for each in to_list(stop_on)]
        self._info = gather_info(config, self._is_writer)
        self._mirror = None
        if mirror is not None and not _core.is_drilled():
            from waypost._mirror import Mirror

            self._mirror = Mirror(folder, mirror)
        self._engine = _core.Engine.open(
            folder,
            to_rules(keep),
            *to_schedule(every),
            os.fsencode(filename),
            self._stop_on,
            max_staging_bytes,
            self._is_writer,
        )
        self._view = self._engine.view()
        if (mirrors := sys.modules.get("waypost._mirror")) is not None:
            mirrors.Mirror.take_over(folder, self._engine, self._mirror)
        self._tracker = Tracker()
        self._overlap = Overlap(self, self._tracker, self._engine) if overlap else None
        self._preparer = StagingPreparer()
        self._max_staging_bytes = max_staging_bytes

    @property
    def step(self) -> int:
        """The step last resumed or saved; 0 in a new run."""
        return self._engine.step()

    @property
    def stopping(self) -> bool:
        """Whether `due` has reported a signal in `stop_on`."""
        return self._engine.stopping()

    @property
    def stats(self) -> Stats:
        """What saving has cost so far: `saves`, `blocked_s`, `write_s`, `bytes` and `overhead`."""
        return Stats(*self._engine.stats())

    def track(self, mapping: Mapping[str, Any] | None = None, /, **objects: Any) -> None:
        """Names the objects that `save` stores and `resume` restores in place.

        Takes anything with `state_dict` and `load_state_dict`, tensors, arrays, dicts, lists,
        dataclasses, random generators, `Trainable(model)`, and a `Ref` to what the loop rebinds.
        Tracking the same object under the same name again does nothing.
        """
        if mapping is not None and not isinstance(mapping, Mapping):
            raise TypeError("each tracked object needs a name, as in track(model=model)")
        if twice := objects.keys() & (mapping or {}).keys():
            raise UsageError(f"the name {twice.pop()!r} is given twice")
        self._tracker.add({**(mapping or {}), **objects}, self.protect)
        if self._overlap is not None:
            self._overlap.forget_parameters()

    def protect(self, loader: Any) -> None:
        """Makes the workers of a `DataLoader` outlive the signals in `stop_on`.

        A scheduler signals the whole job, and a dead worker would end training before the save.
        `track` does this for the loaders it is given. Call it before the workers start.
        """
        from waypost._tracking.workers import protect_workers

        protect_workers(loader, self._stop_on)
        self._tracker.checks.protected_loaders.add(loader)

    @relaying
    def resume(
        self,
        source: Selector = "latest",
        *,
        init: PathLike | None = None,
        only: Iterable[str] | None = None,
        skip: Iterable[str] = (),
        strict: bool = True,
        allow: Iterable[Any] = (),
    ) -> Checkpoint | None:
        """Restores the tracked objects and the random generators. Returns None in a new run.

        Passes over damaged and diverged checkpoints with a warning, and raises `DamagedError` if
        none is sound. A failure leaves the objects as they were, unless it says that they are
        mixed; that can happen only if there was no room for a copy of the state.

        Args:
            source: "latest", "best", a step, a `Checkpoint` or a path.
            init: A file or URL with starting weights; ignored once the run has checkpoints.
            only: Restores just these: tracked names, "rng", or dotted paths inside them.
            skip: Leaves these alone, as in ["rng", "model.head"].
            strict: False turns names that only one side has from errors into warnings.
            allow: More classes that may be built, as in `waypost.load`.
        """
        selector = to_selector(source)
        start, options = self._resume_options(init, only, skip, strict, allow)
        finish_copies()
        if self._mirror is not None:
            self._engine.drain()
            self._mirror.fetch(selector)
        notices: list[str] = []
        native = self._engine.resume(
            selector, lambda loader: notices.extend(self._restore(loader, options))
        )
        if native is None and start is not None:
            notices = self._tracker.initialize(open_loader(start), options)
        elif native is None:
            notices = self._tracker.unknown_skips(options)
        self._update_mirror()
        for notice in notices:
            warn(notice)
        self._tracker.raise_interruption()
        return None if native is None else from_native(native)

    def _restore(self, loader: _core.Loader, options: ResumeOptions) -> list[str]:
        changes = self._info.config_changes(loader)
        notices = self._tracker.restore(loader, options) + self._tracker.left_out_for_init(options)
        return ([changes] if changes else []) + notices

    def _resume_options(
        self,
        init: PathLike | None,
        only: Iterable[str] | None,
        skip: Iterable[str],
        strict: bool,
        allow: Iterable[Any],
    ) -> tuple[Path | Url | None, ResumeOptions]:
        start = None if init is None else Url(init) if is_url(init) else to_path(init, "init")
        options = ResumeOptions(
            None if only is None else to_names(only, "only"),
            to_names(skip, "skip"),
            strict,
            allowed_classes(allow),
            has_init=start is not None,
            max_staging_bytes=self._max_staging_bytes,
        )
        self._tracker.check_options(options)
        return start, options

    @relaying
    def due(self, step: int, last: bool = False) -> bool:
        """Whether to save now: by `every`, if `last`, or once a signal in `stop_on` has arrived."""
        return any(self._reasons_to_save(step, last))

    def _reasons_to_save(self, step: int, last: bool) -> tuple[bool, bool]:
        """Whether a save is called for, and whether an `Overhead` can afford one."""
        is_called_for = self._engine.is_called_for(to_integer(step, "step"), bool(last))
        self._tracker.check_restored()
        self._preparer.on_due(self._engine, self._tracker)
        if self._overlap is not None:
            self._overlap.watch()
        return is_called_for, self._engine.is_affordable()

    @relaying
    def save(
        self,
        step: int,
        metrics: Mapping[str, Any] | None = None,
        state: Mapping[str, Any] | None = None,
        *,
        pin: bool = False,
        wait: bool = False,
    ) -> Pending[Checkpoint]:
        """Copies the tracked objects and the random generators, and writes them in the background.

        First raises the failure of an earlier save, if no call has.

        Args:
            metrics: Numbers, NumPy scalars or one-element tensors, for `Best` to rank.
            state: Extra top-level entries; read them back with `Checkpoint.load`.
            pin: Keeps this checkpoint for good.
            wait: Returns when it is durable, and needs no copy of the state.
        """
        with blocking(self._engine):
            return self._save(step, metrics, state, pin, wait)

    def _save(
        self,
        step: int,
        metrics: Mapping[str, Any] | None,
        state: Mapping[str, Any] | None,
        pin: bool,
        wait: bool,
    ) -> Pending[Checkpoint]:
        step, numbers = self._check_save(step, metrics, state)
        entries, notes, trained = self._tracker.capture(state or {})
        self._avoid_mirrored_names()
        devices = DeviceTensors()
        with self._exclusive():
            with encoded(entries, devices=devices) as snapshot:
                save = functools.partial(
                    self._engine.save,
                    step,
                    numbers,
                    snapshot,
                    notes,
                    trained,
                    self._info,
                    bool(pin),
                    bool(wait),
                )
                native = self._submit(save, snapshot, devices, wait)
            self._update_mirror(native.done)
        return to_pending(native, from_native)

    def _submit(
        self,
        save: Callable[[_core.LateCopy | None], _core.PendingCheckpoint],
        snapshot: _core.Snapshot,
        devices: DeviceTensors,
        wait: bool,
    ) -> _core.PendingCheckpoint:
        self._preparer.is_needed &= bool(wait)
        if wait or self._overlap is None:
            return save(None)
        return self._overlap.save(snapshot, devices, save)

    def _check_save(
        self, step: int, metrics: Mapping[str, Any] | None, state: Mapping[str, Any] | None
    ) -> tuple[int, dict[str, float]]:
        step, numbers = to_integer(step, "step"), to_metrics(metrics)
        if state is not None and not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict of extra entries, not {type(state).__name__}")
        for name in state or ():
            self._tracker.check_name(name)
        finish_copies()
        self._engine.check_save(step)
        self._tracker.check_restored()
        return step, numbers

    def _exclusive(self, timeout_s: float | None = None) -> contextlib.AbstractContextManager[None]:
        return (
            contextlib.nullcontext() if self._mirror is None else self._mirror.exclusive(timeout_s)
        )

    def _avoid_mirrored_names(self) -> None:
        if self._mirror is not None:
            self._engine.avoid_names(self._mirror.names)

    def _update_mirror(self, is_saved: Callable[[], bool] = lambda: True) -> None:
        if self._mirror is not None:
            self._mirror.notify(is_saved)

    def pin(self, checkpoint: Selector) -> Checkpoint:
        """Waits for the saves under way, so that "latest" is the last one made, and pins."""
        self.wait()
        pinned = super().pin(checkpoint)
        self._update_mirror()
        return pinned

    def unpin(self, checkpoint: Selector) -> Checkpoint:
        """Waits for the saves under way, and hands the checkpoint back to the keep rules."""
        self.wait()
        return super().unpin(checkpoint)

    @relaying
    def rewind(self, checkpoint: Selector) -> Checkpoint:
        """Makes a checkpoint the one that `resume()` takes, which must be called next.

        It waits for the saves under way, and reaches the checkpoints in the mirror too.
        """
        selector = to_selector(checkpoint)
        self.wait()
        if self._mirror is not None:
            self._mirror.fetch(selector)
        rewound = from_native(self._engine.rewind(selector))
        self._update_mirror()
        return rewound

    def prune(
        self, keep: Rule | Iterable[Rule] | None = None, dry_run: bool = False
    ) -> list[Checkpoint]:
        """Waits for the saves under way, and prunes as `RunView.prune` does."""
        self.wait()
        return super().prune(keep, dry_run)

    def is_best(self, metrics: Mapping[str, Any]) -> bool:
        """Whether a save with these metrics would be a new best, by the first `Best` rule."""
        return self._engine.is_best(to_metrics(metrics))

    @relaying
    def wait(self, timeout: float | None = None) -> None:
        """Returns once every save is durable. Raises a save's failure, or `TimeoutError`."""
        timeout_s = to_timeout(timeout)
        with blocking(self._engine):
            finish_copies()
            self._preparer.wait()
            self._engine.wait(timeout_s)

    @relaying
    def close(self, timeout: float | None = None) -> None:
        """Waits for the saves, the rewrites and the mirror, and gives up the writer's lock.

        After a timeout the run is still open. Raises `OSError` if the mirror lacks a checkpoint.
        """
        timeout_s, started_s = to_timeout(timeout), time.monotonic()
        with self._exclusive(timeout_s):
            self._close(timeout_s, started_s)

    def _close(self, timeout_s: float | None, started_s: float) -> None:
        def time_left_s() -> float | None:
            return None if timeout_s is None else max(0, started_s + timeout_s - time.monotonic())

        finish_copies()
        self._preparer.cancel()
        if self._overlap is not None:
            self._overlap.close()
        if self._mirror is not None and self._mirror.is_open:
            self._engine.drain(timeout_s)
            self._mirror.drain(time_left_s())
            if self._engine.apply_retention(time_left_s()):
                self._mirror.drain(time_left_s())
        try:
            self._engine.close(timeout_s)
        finally:
            unpin_released()
            if self._mirror is not None:
                self._mirror.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self.close()
