"""Keeps data workers alive through a stop signal that is sent to the whole job."""

import multiprocessing
import multiprocessing.util
import os
import signal
from collections.abc import Callable, Sequence
from typing import Any


class _WorkerInit:
    def __init__(self, signals: Sequence[int], then: Callable[[int], None] | None) -> None:
        self.signals = signals
        self.then = then
        # At exit, multiprocessing terminates the workers and waits for them, so then they obey.
        self.exiting = multiprocessing.RawValue("b", 0)
        multiprocessing.util.Finalize(None, setattr, (self.exiting, "value", 1), exitpriority=100)

    def __call__(self, worker_id: int) -> None:
        for number in self.signals:
            signal.signal(number, self._handle)
        if self.then is not None:
            self.then(worker_id)

    def _handle(self, number: int, frame: object) -> None:
        if self.exiting.value:
            os._exit(0)


def protect_workers(loader: Any, signals: Sequence[int]) -> None:
    """Holds for the workers that start from now on."""
    if not hasattr(loader, "worker_init_fn"):
        raise TypeError(f"expected a DataLoader, not {type(loader).__name__}")
    earlier = loader.worker_init_fn
    if signals and loader.num_workers > 0:
        then = earlier.then if isinstance(earlier, _WorkerInit) else earlier
        loader.worker_init_fn = _WorkerInit(signals, then)
