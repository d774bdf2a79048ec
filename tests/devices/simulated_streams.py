"""The streams, events and pinned memory of the simulated device, as `torch.cuda` offers them.

Work is queued, and runs as late or as early as CUDA's rules allow. With late copies, the training
stream runs at once and a side stream only when something waits for it. With early copies it is the
other way round. So a wait that is missing gives wrong bytes, every time.
"""

import contextlib
import sys
import threading
from collections import deque

import torch

TYPE, COUNT = "sim", 3
lock = threading.RLock()


class Settings:
    def __init__(self, copies="late", dropped_wait=None, largest_pin_bytes=float("inf")):
        self.copies, self.dropped_wait = copies, dropped_wait
        self.largest_pin_bytes = largest_pin_bytes
        self.garbles_copies = False  # Whether side streams deliver wrong bytes to the host.
        self.waits = set()  # The places in Waypost that have waited for something.
        self.host_waits = 0  # Those of the main thread.
        self.pin_calls = []  # The thread that made each.
        self.contexts = set()  # The devices that CUDA would have given a context.
        # Until this is set, the device keeps other threads waiting, as a slow transfer would.
        self.threads_may_go = threading.Event()
        self.threads_may_go.set()


settings = Settings()
pinned = {}  # Sizes, by address.


def _is_dropped():
    """A wait is named after the line of Waypost that asks for it, as in "copies:60"."""
    frame = sys._getframe()
    while frame is not None:
        package, _, module = frame.f_globals["__name__"].rpartition(".")
        is_relay = module == "seam" or frame.f_code.co_name in ("wait_for", "hold_training")
        if package == "waypost._devices" and not is_relay:
            settings.waits.add(place := f"{module}:{frame.f_lineno}")
            return place == settings.dropped_wait
        frame = frame.f_back
    return False


def _begin_host_wait():
    if threading.current_thread() is threading.main_thread():
        settings.host_waits += 1
    else:
        assert settings.threads_may_go.wait(60)


class Stream:
    def __init__(self, device=None, is_side=True):
        self.index, self.is_side = _index(device), is_side
        self._queue, self._done = deque(), 0
        _streams.append(self)

    def position(self):
        return self._done + len(self._queue)

    def give(self, work):
        with lock:
            self._queue.append(work)
            if self.is_side == (settings.copies == "early"):
                self.run()

    def run(self, until=None):
        with lock:
            until = self.position() if until is None else until
            while self._done < until:
                work = self._queue.popleft()
                self._done += 1
                work()

    def wait_event(self, event):
        if not _is_dropped():
            self.give(event.happen)

    def synchronize(self):
        _begin_host_wait()
        self.run()


class Event:
    def __init__(self, blocking=False):
        self.happen = None

    def record(self, stream=None):
        stream = stream or current_stream()
        with lock:
            position = stream.position()
        self.happen = lambda: stream.run(position)

    def synchronize(self):
        _begin_host_wait()
        if not _is_dropped():
            self.happen()


class _Current(threading.local):
    def __init__(self):
        self.index, self.streams = 0, {}


def _index(device):
    index = device if isinstance(device, int | None) else torch.device(device).index
    return _current.index if index is None else index


_streams, _current = [], _Current()
_default_streams = [Stream(index, is_side=False) for index in range(COUNT)]
generators = [torch.Generator().manual_seed(index) for index in range(COUNT)]


def current_stream(device=None):
    return _current.streams.get(_index(device), _default_streams[_index(device)])


def current_device():
    return _current.index


def set_device(device):
    _current.index = _index(device)


@contextlib.contextmanager
def device(chosen):
    before, _current.index = _current.index, _index(chosen)
    try:
        yield
    finally:
        _current.index = before


@contextlib.contextmanager
def stream(chosen):
    before = current_stream(chosen.index)
    _current.streams[chosen.index] = chosen
    try:
        with device(chosen.index):
            yield
    finally:
        _current.streams[chosen.index] = before
        settings.contexts |= {chosen.index, _current.index}


def synchronize(device=None):
    for each in list(_streams):
        if each.index == _index(device):
            each.synchronize()


def are_side_streams_idle():
    return not any(each._queue for each in _streams if each.is_side)


def is_pinned(address, size_bytes):
    """CUDA refuses a copy whose host memory starts in a pinned range and leaves it."""
    for start, size in list(pinned.items()):
        if start <= address < start + size:
            assert address + size_bytes <= start + size, "the copy leaves its pinned range"
            return True
    return False


class cudart:
    @staticmethod
    def cudaHostRegister(address, size_bytes, flags):
        settings.pin_calls.append(threading.current_thread())
        settings.contexts.add(_current.index)
        assert not is_pinned(address, 1), "the memory is pinned already"
        if size_bytes > settings.largest_pin_bytes:
            return 2
        pinned[address] = size_bytes
        return 0

    @staticmethod
    def cudaHostUnregister(address):
        settings.contexts.add(_current.index)
        del pinned[address]


def get_rng_state_all():
    return [each.get_state() for each in generators]


def set_rng_state_all(states):
    for generator, state in zip(generators, states, strict=False):
        generator.set_state(state)


def manual_seed_all(seed):
    for each in generators:
        each.manual_seed(seed)


def device_count():
    return COUNT


def init():
    return


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False
