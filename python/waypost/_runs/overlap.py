"""`overlap=True`: what may be copied after `save` has returned, and who waits for that.

A Python thread makes each copy, since only Python can ask a tensor whether it was written to. It
needs nobody's help, so a save goes through whether or not an optimizer ever steps again.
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
_copies: set["_Copy"] = set()  # Those not yet complete, of every run.
_watchers: "weakref.WeakSet[Overlap]" = weakref.WeakSet()
_hook: Any = None


os.register_at_fork(after_in_child=_copies.clear)


class _Copy:
    """The tensors that one save copies late."""

    def __init__(self, tensors: list[Any], snapshot: _core.Snapshot, restless: set[int]) -> None:
        # An alias shares the count of writes, and keeps the storage if `.data` is rebound.
        self._held = [(each.detach(), each.data_ptr(), each._version) for each in tensors]
        self.native = _core.LateCopy([(start, each.nbytes) for each, start, _ in self._held])
        self._snapshot = snapshot
        self._restless = restless
        self._lock = threading.RLock()  # A signal handler may save in the middle of `complete`.
        self._save_ended: list[Any] = []  # Empty until then.

    def make_for(self, save: Callable[[_core.LateCopy], _T]) -> _T:
        """Offers `save` what it may leave for later, and starts on that however it ends."""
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
        with contextlib.suppress(RuntimeError):  # No thread is to be had.
            if threading.main_thread().is_alive():  # Or nobody would wait for it at exit.
                threading.Thread(target=self.complete, name="waypost copy", daemon=False).start()
                return
        self.complete()

    def complete(self) -> None:
        """Whoever comes first does the work. If they are interrupted, the next goes on with it."""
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
            self._restless.update(self.native.finish(changed, self._snapshot))
            _copies.discard(self)
            self._held = []


def _complete_copies() -> None:
    for copy in list(_copies):
        copy.native.hurry()
        copy.complete()


def finish_copies() -> None:
    """On return, the tensors of every run may be changed."""
    _complete_copies()
    for watcher in list(_watchers):
        watcher.marks = []


def _before_step(*_: object) -> None:
    for watcher in list(_watchers):
        watcher.restless.update(
            each.data_ptr() for each, version in watcher.marks if each._version != version
        )
    finish_copies()


def _can_wait(tensors: list[Any]) -> list[Any]:
    """Those that are worth copying late, and that only this process's own calls can change."""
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
    """One run's share in it."""

    def __init__(self, run: object, tracker: Tracker) -> None:
        # The engine of a dropped run waits for its saves, and they wait for their copies. The
        # garbage collector may drop the run on the very thread that was to make one.
        weakref.finalize(run, _complete_copies)
        self._tracker = tracker
        self._parameters: list[Any] | None = None
        self.marks: list[tuple[Any, int]] = []  # Counts of writes, at the last `due`.
        self.restless: set[int] = set()  # Addresses seen to change outside a step.

    def forget_parameters(self) -> None:
        self._parameters = None

    def watch(self) -> None:
        """Learns, ahead of any save, which parameters change between here and the next step."""
        if self._parameters is None:
            self._survey()
        self.marks = [(each, each._version) for each in self._parameters or ()]

    def _survey(self) -> list[Any]:
        """Returns the tensors that may be copied late."""
        parameters, state, renormed = self._tracker.stepped_tensors()
        self._parameters = _can_wait(parameters) if parameters else []
        if not parameters:
            return []
        self._hook_steps()
        eager = self.restless.union(each.data_ptr() for each in _can_wait(renormed))
        late = self._parameters + _can_wait(state)
        return [each for each in late if each.data_ptr() not in eager] if eager else late

    def _hook_steps(self) -> None:
        """One hook for all optimizers: it precedes their own hooks, and covers untracked ones."""
        global _hook
        _watchers.add(self)
        if _hook is None:
            from torch.optim.optimizer import register_optimizer_step_pre_hook

            uncompiled = sys.modules["torch"].compiler.disable(_before_step)
            _hook = register_optimizer_step_pre_hook(uncompiled)

    def save(self, snapshot: _core.Snapshot, save: Callable[[_core.LateCopy | None], _T]) -> _T:
        if not (tensors := self._survey()):
            return save(None)
        return _Copy(tensors, snapshot, self.restless).make_for(save)

    def close(self) -> None:
        global _hook
        self._parameters, self.marks = None, []
        _watchers.discard(self)
        if _hook is not None and not _watchers:
            _hook.remove()
            _hook = None
