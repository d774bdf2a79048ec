"""Copies a save's device tensors to staging, while the core writes what has arrived.

The saving thread starts all the copies. A thread of their own then follows them, and reports to the
core. It needs nothing from the saving thread, so that one may wait for the save at any moment.
"""

import contextlib
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from waypost import _core
from waypost._devices.copies import Copies, Mark, bytes_in, wait_for

_MARK_BYTES = 32 << 20  # The writer hears of progress about this often.

unfinished: set["Download"] = set()
os.register_at_fork(after_in_child=unfinished.clear)


class Piece(NamedTuple):
    """A range of a device tensor's bytes, and its offset in the buffer."""

    view: Any
    start: int
    size_bytes: int
    at: int


def copy_plainly(pieces: Sequence[Piece], memory: _core.Memory) -> None:
    """Copies with no side stream, event or pinning, and returns when that is done."""
    import torch

    host = torch.frombuffer(memory, dtype=torch.uint8)
    for view, start, size_bytes, at in pieces:
        host[at : at + size_bytes].copy_(bytes_in(view, start, size_bytes))


def start_copy_thread(work: Callable[[], object]) -> bool:
    """Returns false if the caller must do the work itself."""
    with contextlib.suppress(RuntimeError):  # No thread could be started.
        if threading.main_thread().is_alive():  # Otherwise exit would not wait for the thread.
            threading.Thread(target=work, name="waypost copy", daemon=False).start()
            return True
    return False


class Download:
    def __init__(self, memory: _core.Memory, arrival: _core.Arrival) -> None:
        self._memory, self._arrival = memory, arrival
        self._marks: list[tuple[Mark, int]] = []  # Each with the offset up to which all is copied.
        self._pieces: list[Piece] = []  # These keep the devices' memory from being reused.
        self._ended = threading.Event()

    def start(self, pieces: list[Piece]) -> None:
        """Takes pieces in file order. The training streams may change them once this returns."""
        with Copies(self._memory) as copies:
            self._start_copies(copies, pieces)
            copies.hold_training()
        self._follow_in_background()

    def _start_copies(self, copies: Copies, pieces: list[Piece]) -> None:
        self._pieces += pieces
        marked = 0
        for view, start, size_bytes, at in pieces:
            if at - marked >= _MARK_BYTES:
                self._marks.append((copies.mark(), marked := at))
            copies.download(view, start, size_bytes, at)
        self._marks.append((copies.mark(), self._memory.size))

    def _follow_in_background(self) -> None:
        if start_copy_thread(self._follow):
            unfinished.add(self)
        else:
            self._follow()

    def _follow(self) -> None:
        try:
            self._report()
        except BaseException as error:
            self._arrival.fail(f"its copy from the device failed with {error!r}")
            if not isinstance(error, Exception):
                raise
        finally:
            self._let_go()
            self._ended.set()

    def _report(self) -> None:
        self._report_progress()
        self._arrival.finish()

    def _report_progress(self) -> None:
        for mark, offset in self._marks:
            wait_for(mark)
            self._arrival.advance(offset)

    def _let_go(self) -> None:
        del self._memory, self._pieces

    def before_step(self) -> None:
        """An optimizer is about to change its tensors."""
        if self._ended.is_set():
            unfinished.discard(self)

    def wait(self) -> None:
        self._ended.wait()
        unfinished.discard(self)
