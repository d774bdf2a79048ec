"""Moves files between the folder and the mirror for rank 0, on another rank. See `orders`."""

import contextlib
import itertools
import math
import os
import threading
import time
from pathlib import Path

from waypost import _core
from waypost._arguments import PathLike
from waypost._mirror import calls, disks, exiting
from waypost._mirror.bucket import Bucket
from waypost._mirror.orders import (
    BEAT_S,
    PULSE,
    Board,
    Order,
    Pulse,
    Report,
    order_for,
    pause_s,
    report_of,
)
from waypost._mirror.store import to_url

_IDLE_PULSES = 3  # Rank 0 may be a moment behind, and yet to ask for the last upload.
_serving: "set[Mover]" = set()


class _Withdrawn(BaseException):
    """Ends a transfer. It is no `Exception`, since those are tried again."""


class Mover:
    """Serves in a thread of its own, until rank 0 has closed the mirror or this rank leaves."""

    def __init__(self, folder: Path, url: PathLike, board: Board, rank: int) -> None:
        self._folder, self._url, self._board, self._rank = folder, to_url(url), board, rank
        self._bucket: Bucket | None = None
        self._beats = itertools.count()
        self._beat_s = 0.0
        self._finished = 0
        self._problem: str | None = None
        self._pulse: Pulse | None = None
        self._pulse_s = time.monotonic()  # When the pulse last changed.
        self._idle_pulses = 0  # How many in a row have come since `leave`.
        self._is_leaving = False
        self._is_stopped = False
        self._woken = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="waypost mover", daemon=True)
        _serving.add(self)
        exiting.watch(_leave_all)
        if exiting.main_has_ended():  # It may be too late to start a thread, or to end it.
            self._sign_off()
        else:
            self._thread.start()

    def leave(self, timeout_s: float | None = None) -> None:
        """Serves until rank 0 has no more work. After `timeout_s`, that goes on in the background.

        Raises nothing, since rank 0 answers for the mirror.
        """
        if self not in _serving:
            return
        self._is_leaving = True
        self._woken.set()
        began_s = time.monotonic()
        end_s = math.inf if timeout_s is None else began_s + timeout_s
        while self._thread.is_alive() and (now_s := time.monotonic()) < end_s:
            if now_s - max(began_s, self._pulse_s) > self._board.silence_s:
                self._is_stopped = True  # Rank 0 is dead, or this rank's thread is stuck.
                end_s = min(end_s, now_s + 4 * BEAT_S)
            self._thread.join(min(BEAT_S, end_s - now_s))

    def _serve(self) -> None:
        worked_s = time.monotonic()
        try:
            with contextlib.suppress(ConnectionError):
                while (order := self._listen()) is not None:
                    if order.number > self._finished:
                        self._carry_out(order)
                        worked_s = time.monotonic()
                    elif self._woken.wait(pause_s(time.monotonic() - worked_s)):
                        self._woken.clear()
                        worked_s = time.monotonic()
        finally:
            self._sign_off()

    def _sign_off(self) -> None:
        with contextlib.suppress(ConnectionError):
            self._report(has_left=True)
        _serving.discard(self)

    def _listen(self) -> Order | None:
        """Returns the order that stands, or None if it is time to leave."""
        pulse, order = self._board.read([PULSE, order_for(self._rank)])
        if pulse != self._pulse:
            self._pulse, self._pulse_s = pulse, time.monotonic()
            self._is_stopped |= pulse.is_over
            is_idle = self._is_leaving and not pulse.is_busy
            self._idle_pulses = self._idle_pulses + 1 if is_idle else 0
        if self._is_stopped or self._idle_pulses >= _IDLE_PULSES:
            return None
        return order or Order()

    def _report(self, has_left: bool = False) -> None:
        self._beat_s = time.monotonic()
        report = Report(next(self._beats), self._finished, self._problem, has_left)
        self._board.post({report_of(self._rank): report})

    def _carry_out(self, order: Order) -> None:
        def beat() -> None:
            if time.monotonic() - self._beat_s < BEAT_S:
                return
            try:
                self._report()
                standing = self._listen()
            except ConnectionError:
                standing = None
            if standing is None or standing.number != order.number:
                raise _Withdrawn

        try:
            with calls.supervised(beat):
                self._move(order)
            self._problem = None
        except _Withdrawn:
            return
        except Exception as error:
            self._problem = str(error)
            if self._bucket is not None:
                self._bucket.disconnect()
        self._finished = order.number
        self._report()

    def _move(self, order: Order) -> None:
        if self._bucket is None:  # Not earlier, since a rank may lack the store's package.
            self._bucket = Bucket(self._url, folder=True)
        if order.landmark is not None and not self._bucket.holds(*order.landmark):
            raise OSError(f"it does not find rank 0's files at {self._url!r}")
        for key, before in order.uploads.items():
            # This machine may remember that a name was missing, or was that of an older file.
            _core.revalidate((self._folder / key).parent)
            _core.revalidate(self._folder / key)
            self._bucket.put(self._folder / key, key, before)
        for key, target in order.downloads.items():
            _core.revalidate((self._folder / target).parent)
            self._bucket.get(key, self._folder / target)
            self._sync(self._folder / target)
        if order.keep_parts is not None:
            self._bucket.clear_up_parts(order.keep_parts)

    @staticmethod
    def _sync(file: Path) -> None:
        """A sync by rank 0 would not reach this machine's cache."""
        calls.await_supervised(calls.in_thread(lambda: disks.sync(file)))


def _leave_all() -> None:
    for mover in list(_serving):
        mover.leave()


os.register_at_fork(after_in_child=_serving.clear)
