"""Keeps a loader's workers alive through a stop signal, and notes which generators they use.

The loader gets a `multiprocessing_context` that wraps its own. Everything else is done inside
the workers, so the caller's `worker_init_fn` and `collate_fn` stay as they are.
"""

import copy
import ctypes
import functools
import inspect
import multiprocessing
import multiprocessing.context
import multiprocessing.util
import os
import pickle
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

from waypost._batches import Batches
from waypost._batches import accelerate_adapter as adapter
from waypost._batches.loading import uncollated

_GENERATORS = ("random", "numpy.random", "torch")


def _generator_state(name: str) -> object:
    module = sys.modules.get(name)
    if module is None:
        return None
    if name == "torch":
        state = module.get_rng_state()
        return ctypes.string_at(state.data_ptr(), len(state))
    return module.getstate() if name == "random" else pickle.dumps(module.get_state(legacy=False))


class _WorkerState:
    """What a loader shares with its workers."""

    def __init__(self) -> None:
        self.signals: Sequence[int] = ()
        self.drawn = multiprocessing.RawArray("b", len(_GENERATORS))
        self.has_loaded = multiprocessing.RawValue("b", 0)
        # At exit, multiprocessing signals the workers and waits for them, so then they must end.
        self.exiting = multiprocessing.RawValue("b", 0)
        self._seeded: list[object] = []

    def work(self, loop: Callable[..., object], *args: Any, **kwargs: Any) -> None:
        """Runs a worker from start to end. The stop signals are blocked when it begins."""
        call = inspect.signature(loop).bind(*args, **kwargs)
        for name, wrapper in (("init_fn", self._initialize), ("collate_fn", self._collate)):
            # The workers of a `Batches` need no watching, since each batch seeds their generators.
            if name in call.arguments and call.arguments[name] is not uncollated:
                call.arguments[name] = functools.partial(wrapper, call.arguments[name])
        if "init_fn" not in call.arguments:
            self._outlive_signals()
        loop(*call.args, **call.kwargs)

    def _initialize(self, original: Callable[[int], object] | None, worker_id: int) -> None:
        self._outlive_signals()  # torch has just installed its handler, which this replaces.
        if original is not None:
            original(worker_id)
        self._seeded = [_generator_state(name) for name in _GENERATORS]

    def _collate(self, original: Callable[[Any], Any], samples: Any) -> Any:
        batch = original(samples)
        self.has_loaded.value = 1
        for index, seeded in enumerate(self._seeded):
            if not self.drawn[index] and _generator_state(_GENERATORS[index]) != seeded:
                self.drawn[index] = 1
        return batch

    def _outlive_signals(self) -> None:
        for number in self.signals:
            signal.signal(number, self._handle)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, self.signals)

    def _handle(self, number: int, frame: object) -> None:
        if self.exiting.value:
            os._exit(0)


class _Worker:
    """A process that starts with some signals blocked. The mask lasts through fork and exec."""

    def __init__(self, process: Any, signals: Sequence[int]) -> None:
        vars(self).update(_process=process, _signals=signals)

    def start(self) -> None:
        before = signal.pthread_sigmask(signal.SIG_BLOCK, self._signals)
        try:
            self._process.start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._process, name, value)


class _Context(multiprocessing.context.BaseContext):
    def __init__(self, original: Any, generator: torch.Generator | None) -> None:
        self._original = original
        self._generator = generator or torch.default_generator  # It gives the workers their seed.
        self._state_at_start: torch.Tensor | None = None
        self.state = _WorkerState()
        exiting = self.state.exiting
        multiprocessing.util.Finalize(None, setattr, (exiting, "value", 1), exitpriority=100)

    def get_context(self, method: str | None = None) -> Any:
        if method is not None:
            return multiprocessing.get_context(method)
        context = self._original or multiprocessing.get_context()
        # The signal would kill a fork server, and its children leave when it does.
        if self.state.signals and context.get_start_method() == "forkserver":
            return multiprocessing.get_context("spawn")
        return context

    def get_start_method(self, allow_none: bool = False) -> Any:
        return self.get_context().get_start_method()

    def Queue(self, maxsize: int = 0) -> Any:
        return self.get_context().Queue(maxsize)

    def Process(self, target: Callable[..., object], **options: Any) -> _Worker:
        self._state_at_start = self._generator.get_state()
        work = functools.partial(self.state.work, target)
        return _Worker(self.get_context().Process(target=work, **options), self.state.signals)

    def shares_its_generator(self) -> bool:
        if self._state_at_start is None or not self.state.has_loaded.value:
            return False
        return not torch.equal(self._state_at_start, self._generator.get_state())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the loader gets the original context, as shared memory cannot be pickled."""
        return copy.copy, (self._original,)


def protect_workers(loader: Any, signals: Sequence[int]) -> None:
    """Makes the workers that start from now on survive the signals."""
    if isinstance(loader, Batches):
        loader = loader._source.loader
    elif adapter.is_prepared_loader(loader):
        if signals:
            adapter.end_early_workers(loader)
        passes = adapter.delegate_of(loader)
        loader = adapter.base_of(loader) if passes is None else passes.source.loader
    if not hasattr(loader, "multiprocessing_context"):
        raise TypeError(f"expected a DataLoader, not {type(loader).__name__}")
    if loader.num_workers > 0:
        if not isinstance(loader.multiprocessing_context, _Context):
            loader.multiprocessing_context = _Context(
                loader.multiprocessing_context, loader.generator
            )
        loader.multiprocessing_context.state.signals = signals


def drawn_in_workers(loader: Any) -> list[str]:
    """The modules whose global generators a protected loader's workers have used so far."""
    context = loader.multiprocessing_context
    flags = context.state.drawn if isinstance(context, _Context) else ()
    return [name for name, flag in zip(_GENERATORS, flags, strict=False) if flag]


def shares_its_generator(loader: Any) -> bool:
    """Whether the generator that seeded a protected loader's workers has been drawn from since."""
    context = loader.multiprocessing_context
    return isinstance(context, _Context) and context.shares_its_generator()
