"""`overlap=True`: copies an optimizer's tensors after `save` has returned.

`_devices/late_downloads.py` does that for tensors on a device, and this file for those on the host.

Such a copy is a late copy. A Python thread makes it, since only Python can read a tensor's
version, which is torch's count of writes to it. The next `optimizer.step()` waits for the copy,
but the copy waits for nothing, so the save goes through even if training never steps again.
"""

import contextlib
import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from waypost import _core
from waypost._devices import downloads
from waypost._devices.late_downloads import Agreement, trial
from waypost._devices.memory import local_part
from waypost._devices.seam import has_streams
from waypost._devices.staging import DeviceTensors
from waypost._runs.cost import blocking
from waypost._tracking import Tracker

_T = TypeVar("_T")
_Late = tuple[Any, Any]  # A tensor, and the part of it that this process holds.
_copies: set["_Copy"] = set()  # These are the incomplete copies of every run.
_overlaps: "weakref.WeakSet[Overlap]" = weakref.WeakSet()
_hook: Any = None


os.register_at_fork(after_in_child=_copies.clear)


class _Copy:
    """The tensors that one save copies late."""

    def __init__(
        self, tensors: list[_Late], snapshot: _core.Snapshot, changed_between_steps: set[int]
    ) -> None:
        # The storage stays alive even if a tensor's `.data` is rebound.
        self._held = [
            (storage := part.untyped_storage(), storage.data_ptr(), owner, owner._version)
            for owner, part in tensors
        ]
        regions = [(part.data_ptr(), part.nbytes) for _, part in tensors]
        self._starts, self.native = [start for start, _ in regions], _core.LateCopy(regions)
        self._snapshot = snapshot
        self._changed_between_steps = changed_between_steps
        self._lock = threading.RLock()  # A signal handler may save in the middle of `complete`.
        self._save_ended: list[Any] = []  # It is empty until the save call has ended.

    def make_for(self, save: Callable[[_core.LateCopy], _T]) -> _T:
        """Calls `save` with the late copy, and then starts the copy, even if `save` raised."""
        try:
            _copies.add(self)
            # No bytecode, and so no signal handler, runs between the save's end and this note of
            # it. A handler that waited for the save without making its copy would wait for good.
            self._save_ended.extend(map(save, [self.native]))
            return cast(_T, self._save_ended[0])
        finally:
            self._save_ended.append(None)
            self.start()

    def start(self) -> None:
        if not downloads.start_copy_thread(self.complete):
            self.complete()

    def complete(self) -> None:
        """The first caller makes the copy. If it is interrupted, the next caller continues."""
        with self._lock:
            held = self._held  # A finalizer may complete the copy in the middle of this call.
            if self not in _copies or not self._save_ended:
                return
            with contextlib.suppress(MemoryError):  # `finish` then fails the save.
                self.native.run()
            changed = [
                start
                for start, (storage, address, owner, version) in zip(
                    self._starts, held, strict=True
                )
                if owner._version != version or storage.data_ptr() != address
            ]
            self._changed_between_steps.update(self.native.finish(changed, self._snapshot))
            _copies.discard(self)
            self._held = []


def _complete_copies() -> None:
    for copy in list(_copies):
        copy.native.hurry()
        copy.complete()


def _forget_versions() -> None:
    for overlap in list(_overlaps):
        overlap.versions = []


def finish_copies() -> None:
    """On return, the tensors of every run may be changed."""
    _complete_copies()
    for download in list(downloads.unfinished):
        download.wait()
    _forget_versions()
    trial.warn_if_failed()


def _before_step(*_: object) -> None:
    for overlap in list(_overlaps):
        overlap.changed_between_steps.update(
            local_part(each).data_ptr()
            for each, version in overlap.versions
            if each._version != version
        )
    for download in list(downloads.unfinished):
        download.before_step()
    with contextlib.ExitStack() as stack:
        for overlap in list(_overlaps) if _copies else ():
            stack.enter_context(blocking(overlap.engine))
        _complete_copies()
    _forget_versions()


def _late_candidates(tensors: list[Any]) -> list[_Late]:
    """The tensors that are worth copying late, and that no other process can change."""
    torch = sys.modules["torch"]
    plain, strided = (torch.Tensor, torch.nn.Parameter), torch.strided
    least = _core.LEAST_LATE_BYTES
    return [
        (each, part)
        for each in tensors
        if type(part := each if type(each) in plain else local_part(each)) in plain
        and part.layout is strided
        and part.nbytes >= least
        and not (part.is_nested or part.is_inference())
        and (not part.untyped_storage().is_shared() if part.is_cpu else has_streams(part))
    ]


class Overlap:
    """Chooses which tensors of one run are copied late."""

    def __init__(self, run: object, tracker: Tracker, engine: _core.Engine) -> None:
        # The engine of a dropped run waits for its saves, and they wait for their copies. The
        # garbage collector may drop the run on the very thread that was to make one.
        weakref.finalize(run, _complete_copies)
        self._tracker, self.engine = tracker, engine
        self._parameters: list[Any] | None = None
        self.versions: list[tuple[Any, int]] = []  # The parameters' versions at the last `due`.
        self.changed_between_steps: set[int] = set()  # Their addresses; they are copied at once.

    def forget_parameters(self) -> None:
        self._parameters = None

    def watch(self) -> None:
        """Learns, ahead of any save, which parameters change between here and the next step."""
        if self._parameters is None:
            self._find_late_tensors()
        self.versions = [(each, each._version) for each in self._parameters or ()]

    def _find_late_tensors(self) -> list[_Late]:
        parameters, state, renormed = self._tracker.stepped_tensors()
        late = _late_candidates(parameters) if parameters else []
        self._parameters = [each for each, _ in late]
        if not parameters:
            return []
        self._hook_steps()
        eager = self.changed_between_steps.union(
            part.data_ptr() for _, part in _late_candidates(renormed)
        )
        late += _late_candidates(state)
        return [each for each in late if each[1].data_ptr() not in eager] if eager else late

    def _hook_steps(self) -> None:
        """Installs one global hook, which precedes any optimizer's own and covers all of them."""
        global _hook
        _overlaps.add(self)
        if _hook is None:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            uncompiled = sys.modules["torch"].compiler.disable(_before_step)
            _hook = register_optimizer_step_pre_hook(uncompiled)

    def save(
        self,
        snapshot: _core.Snapshot,
        devices: DeviceTensors,
        save: Callable[[_core.LateCopy | None], _T],
    ) -> _T:
        late = self._find_late_tensors()
        on_host = [each for each in late if each[1].is_cpu]
        if len(on_host) < len(late):
            offered = {(one.data_ptr(), one.nbytes): owner for owner, one in late if not one.is_cpu}
            devices.agreement = Agreement(offered, snapshot, self.changed_between_steps)
        if not on_host:
            return save(None)
        return _Copy(on_host, snapshot, self.changed_between_steps).make_for(save)

    def close(self) -> None:
        global _hook
        self._parameters, self.versions = None, []
        _overlaps.discard(self)
        if _hook is not None and not _overlaps:
            _hook.remove()
            _hook = None
