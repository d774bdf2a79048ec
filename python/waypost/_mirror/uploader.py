"""When a mirror's transfers happen: in a thread of their own, until the run or the process ends."""

import concurrent.futures.thread  # noqa: F401  Its exit hook must be older than ours; see below.
import errno
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from waypost import _core
from waypost._arguments import PathLike, to_path
from waypost._errors import UsageError, some
from waypost._mirror.bucket import Bucket
from waypost._mirror.transfers import Transfers
from waypost._urls import Url, is_url

_RETRIES_S = (30, 60, 120, 240, 480)  # After a failure, unless a save comes first.
_open: "dict[Path, Mirror]" = {}  # By folder.


class Mirror:
    """Keeps a copy of a run's folder behind a URL, for the process that is the folder's writer.

    Call `take_over` on becoming the writer, `fetch` before resuming, `notify` after each save, and
    `drain` and `close` at the end. New checkpoints should not take any of `names`. Warnings go by
    way of the core's.
    """

    def __init__(self, folder: Path, url: PathLike) -> None:
        """Touches neither the folder nor the network."""
        self._folder = folder.resolve()
        place = Url(url if is_url(url) else to_path(url, "mirror").absolute())
        if Path(place.removeprefix("file://")).resolve() == self._folder:
            raise UsageError(f"the mirror {place!r} is the run's own folder; choose another place")
        self._url = place
        self._transfers = Transfers(self._folder, Bucket(place, folder=True))
        self._pid = os.getpid()
        self._turn = threading.Lock()  # For `_transfers`.
        self._changed = threading.Condition()  # For the rest.
        self._requests: deque[Callable[[], bool]] = deque()
        self._thread: threading.Thread | None = None
        self._busy = False
        self._closed = False
        self._failure: Exception | None = None

    @property
    def is_open(self) -> bool:
        """A forked child has none of the threads."""
        return not self._closed and self._pid == os.getpid()

    @property
    def names(self) -> list[str]:
        return self._transfers.names

    def fetch(self, source: "_core.Which | int | Path") -> None:
        """Downloads what `source` means, unless the folder has it. The writer must then rescan."""
        if self.is_open:
            with self._turn:
                self._transfers.fetch(source)

    def notify(self, is_done: Callable[[], bool] = lambda: True) -> None:
        """Has the mirror brought up to date, once a save is done. Never waits."""
        if not self.is_open:
            return
        with self._changed:
            self._requests.append(is_done)
            self._changed.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._work, name="waypost mirror", daemon=True
                )
                self._thread.start()

    def _await_work(self, retry_s: float | None) -> bool:
        retry_at = None if retry_s is None else time.monotonic() + retry_s
        with self._changed:
            self._busy = False
            self._changed.notify_all()
            while not self._closed:
                while self._requests and self._requests[0]():
                    self._requests.popleft()
                    self._busy = True
                if self._busy or (retry_at is not None and time.monotonic() >= retry_at):
                    self._busy = True
                    return True
                self._changed.wait(0.05 if self._requests else retry_s)
            return False

    def _work(self) -> None:
        failures = 0
        while self._await_work(
            _RETRIES_S[failures - 1] if 0 < failures <= len(_RETRIES_S) else None
        ):
            try:
                with self._turn:
                    self._transfers.send()
                failures, self._failure = 0, None
            except Exception as error:
                if failures % 10 == 0:
                    _core.queue_warning(
                        f"the mirror {self._url!r} is falling behind; training goes on, and the "
                        f"next save tries again: {error}"
                    )
                failures, self._failure = failures + 1, error

    def drain(self, timeout_s: float | None) -> None:
        """Makes a last try at all that is left. After a `TimeoutError` the uploads go on."""
        if not self.is_open:
            return
        with self._changed:
            if not self._requests:
                self.notify()
            if not self._changed.wait_for(lambda: not (self._requests or self._busy), timeout_s):
                raise TimeoutError(
                    f"the mirror {self._url!r} is not up to date yet; the uploads go on, so close "
                    "again"
                )

    def close(self) -> None:
        """Call `drain` first. Raises `OSError` naming what was not uploaded."""
        if self.is_open:
            self._stop()
            self._raise_if_behind()

    def _raise_if_behind(self) -> None:
        if self._failure is None:
            return
        with self._turn:
            missing = self._transfers.missing()
        if missing:
            reason = getattr(self._failure, "strerror", None) or self._failure
            raise OSError(
                getattr(self._failure, "errno", None) or errno.EIO,
                f"not uploaded to the mirror: {some(missing)}, safe in {str(self._folder)!r}; "
                f"open and close the run to try again. The cause: {reason}",
                str(self._url),
            )

    def _stop(self) -> None:
        with self._changed:
            self._closed = True
            self._requests.clear()
            self._changed.notify_all()
        if _open.get(self._folder) is self:
            del _open[self._folder]

    @staticmethod
    def take_over(folder: Path, engine: _core.Engine, successor: "Mirror | None") -> None:
        """For a new writer. Stops the mirror of the earlier handle that opening it has closed."""
        if (earlier := _open.get(folder.resolve())) is not None:
            earlier._stop()
            with earlier._turn:
                pass
        if successor is not None:
            successor._transfers.serve(engine)
            _open[successor._folder] = successor


def _finish_at_exit() -> None:
    for mirror in list(_open.values()):
        if mirror._thread is None:
            continue
        try:
            mirror.drain(None)
            mirror._raise_if_behind()  # It stays open, for a thread that is still saving.
        except OSError as error:
            print(f"waypost: {error}", file=sys.stderr)
            _core.fail_at_exit()


os.register_at_fork(after_in_child=_open.clear)
# `atexit` is too late: no thread can start by then, asyncio's executor is shut, and children of
# `multiprocessing` skip it. These hooks run newest first.
threading._register_atexit(_finish_at_exit)  # type: ignore[attr-defined]
