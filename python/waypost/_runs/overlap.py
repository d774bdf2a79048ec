"""`overlap=True`: copies an optimizer's tensors after `save` has returned.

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
from waypost._tracking import Tracker

_T = TypeVar("_T")
_copies: set["_Copy"] = set()  # These are the incomplete copies of every run.
_overlaps: "weakref.WeakSet[Overlap]" = weakref.WeakSet()
_hook: Any = None


os.register_at_fork(after_in_child=_copies.clear)


class _Copy:
    """The tensors that one save copies late."""

    def __init__(
        self, tensors: list[Any], snapshot: _core.Snapshot, changed_between_steps: set[int]
    ) -> None:
        # A detached tensor shares the version, and keeps the storage if `.data` is rebound.
        self._held = [(each.detach(), each.data_ptr(), each._version) for each in tensors]
        self.native = _core.LateCopy([(start, each.nbytes) for each, start, _ in self._held])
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
        with contextlib.suppress(RuntimeError):  # No thread could be started.
            if threading.main_thread().is_alive():  # Otherwise exit would not wait for the thread.
                threading.Thread(target=self.complete, name="waypost copy", daemon=False).start()
                return
        self.complete()

    def complete(self) -> None:
        """The first caller makes the copy. If it is interrupted, the next caller continues."""
        with self._lock:
            if self not in _copies or not self._save_ended:
                return
            with contextlib.suppress(MemoryError):  # `finish` then fails the save.
                self.native.run()
            changed = [
                start
                for each, start, version in self._held
                if each._version != version or each.data_ptr() != start
            ]
            self._changed_between_steps.update(self.native.finish(changed, self._snapshot))
            _copies.discard(self)
            self._held = []


def _complete_copies() -> None:
    for copy in list(_copies):
        copy.native.hurry()
        copy.complete()


def finish_copies() -> None:
    """On return, the tensors of every run may be changed."""
    _complete_copies()
    for overlap in list(_overlaps):
        overlap.versions = []


def _before_step(*_: object) -> None:
    for overlap in list(_overlaps):
        overlap.changed_between_steps.update(
            each.data_ptr() for each, version in overlap.versions if each._version != version
        )
    finish_copies()


def _late_candidates(tensors: list[Any]) -> list[Any]:
    """The tensors that are worth copying late, and that no other process can change."""
    torch = sys.modules["torch"]
    plain, strided = (torch.Tensor, torch.nn.Parameter), torch.strided
    least = _core.LEAST_LATE_BYTES
    return [
        each
        for each in tensors
        if type(each) in plain
        and each.layout is strided
        and each.nbytes >= least
        and each.is_cpu
        and not (each.is_nested or each.is_inference() or each.is_shared())
    ]


class Overlap:
    """Chooses which tensors of one run are copied late."""

    def __init__(self, run: object, tracker: Tracker) -> None:
        # The engine of a dropped run waits for its saves, and they wait for their copies. The
        # garbage collector may drop the run on the very thread that was to make one.
        weakref.finalize(run, _complete_copies)
        self._tracker = tracker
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

    def _find_late_tensors(self) -> list[Any]:
        parameters, state, renormed = self._tracker.stepped_tensors()
        self._parameters = _late_candidates(parameters) if parameters else []
        if not parameters:
            return []
        self._hook_steps()
        eager = self.changed_between_steps.union(
            each.data_ptr() for each in _late_candidates(renormed)
        )
        late = self._parameters + _late_candidates(state)
        return [each for each in late if each.data_ptr() not in eager] if eager else late

    def _hook_steps(self) -> None:
        """Installs one global hook, which precedes any optimizer's own and covers all of them."""
        global _hook
        _overlaps.add(self)
        if _hook is None:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            uncompiled = sys.modules["torch"].compiler.disable(_before_step)
            _hook = register_optimizer_step_pre_hook(uncompiled)

    def save(self, snapshot: _core.Snapshot, save: Callable[[_core.LateCopy | None], _T]) -> _T:
        if not (tensors := self._find_late_tensors()):
            return save(None)
        return _Copy(tensors, snapshot, self.changed_between_steps).make_for(save)

    def close(self) -> None:
        global _hook
        self._parameters, self.versions = None, []
        _overlaps.discard(self)
        if _hook is not None and not _overlaps:
            _hook.remove()
            _hook = None
