"""When a mirror's transfers happen: in a thread of their own, until the run or the process ends."""

import contextlib
import errno
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path

from waypost import _core
from waypost._arguments import PathLike
from waypost._errors import UsageError, some
from waypost._mirror import exiting
from waypost._mirror.bucket import Bucket
from waypost._mirror.dispatcher import Dispatcher
from waypost._mirror.orders import Board
from waypost._mirror.renamed import warn_of_run_under_old_name
from waypost._mirror.store import to_url
from waypost._mirror.transfers import Transfers

_RETRIES_S = (30, 60, 120, 240, 480)  # After a failure, unless a save comes first.
_open: "dict[Path, Mirror]" = {}  # By folder.


class Mirror:
    """Keeps a copy of a run's folder behind a URL, for the process that is the folder's writer.

    Call `take_over` on becoming the writer, `fetch` before resuming, `notify` after each save, and
    `drain` and `close` at the end. Save and close inside `exclusive`. New checkpoints should not
    take any of `names`. Warnings go by way of the core's.
    """

    def __init__(self, folder: Path, url: PathLike) -> None:
        """Tries out a mirror on a mounted disk. Touches neither the folder nor any other store."""
        self._folder = folder.resolve()
        place = to_url(url)
        if Path(place.removeprefix("file://")).resolve() == self._folder:
            raise UsageError(f"the mirror {place!r} is the run's own folder; choose another place")
        self._url = place
        bucket = Bucket(place, folder=True)
        bucket.check_disk()
        self._dispatcher = Dispatcher(self._folder, bucket)
        self._transfers = Transfers(self._folder, bucket, self._dispatcher)
        self._pid = os.getpid()
        self._saving = threading.RLock()  # See `exclusive`.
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

    def enlist(self, board: Board, ranks: list[int]) -> None:
        """Has the `Mover` of each of these ranks take a share of the files from now on."""
        self._dispatcher.enlist(board, ranks, lambda: bool(self._requests) or self._busy)
        if exiting.is_ending():
            self._dispatcher.dismiss()

    def fetch(self, source: "_core.Which | int | Path") -> None:
        """Downloads what `source` means, unless the folder has it. The writer must then rescan."""
        if self.is_open:
            with self._turn:
                self._transfers.fetch(source)
                if self.names == [".waypost"]:
                    warn_of_run_under_old_name(self._url)

    @contextlib.contextmanager
    def exclusive(self, timeout_s: float | None = None) -> Iterator[None]:
        """Keeps other threads from saving, which could go on for as long as this one waits."""
        if not self.is_open:
            yield
            return
        if not self._saving.acquire(timeout=-1 if timeout_s is None else timeout_s):
            raise TimeoutError("another thread is saving to the run or closing it; close again")
        try:
            yield
        finally:
            self._saving.release()

    def notify(self, is_done: Callable[[], bool] = lambda: True) -> None:
        """Has the mirror brought up to date, once a save is done. Waits only at the exit."""
        if not self.is_open:
            return
        with self._changed:
            self._requests.append(is_done)
            self._changed.notify_all()
        if exiting.is_ending():
            self._finish_or_fail()
        else:
            self._start_thread()

    def _start_thread(self) -> None:
        with self._changed:
            if self._thread is None:
                thread = threading.Thread(target=self._work, name="waypost mirror", daemon=True)
                thread.start()
                self._thread = thread

    def _has_work(self) -> bool:
        return bool(self._requests) or self._busy or self._failure is not None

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
                self._requests.append(lambda: True)
                self._changed.notify_all()
            self._start_thread()
            if not self._changed.wait_for(lambda: not (self._requests or self._busy), timeout_s):
                raise TimeoutError(
                    f"the mirror {self._url!r} is not up to date yet; the uploads go on, so close "
                    "again"
                )

    def close(self) -> None:
        """Call `drain` first. Raises `OSError` naming what was not uploaded."""
        if self.is_open:
            self._stop()
            try:
                self._raise_if_behind()
            except OSError as error:
                if exiting.main_has_ended():  # No exception sets the exit status any more.
                    exiting.fail(error)
                raise

    def _finish_or_fail(self) -> None:
        """Drains, or has the process end with status 1. The mirror stays open for later saves."""
        try:
            with self.exclusive():
                if self.is_open and (self._requests or self._thread is not None):
                    self.drain(None)
                    self._raise_if_behind()
                else:  # A hook that saves later may not be able to.
                    with contextlib.suppress(RuntimeError):
                        self._start_thread()
        except Exception as error:
            exiting.fail(error)
        finally:
            self._dispatcher.dismiss()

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
                "to try again, open the run with the same arguments, and close it. "
                f"The cause: {reason}",
                str(self._url),
            )

    def _stop(self) -> None:
        with self._changed:
            self._closed = True
            self._requests.clear()
            self._changed.notify_all()
        self._dispatcher.dismiss()
        if _open.get(self._folder) is self:
            del _open[self._folder]

    @staticmethod
    def take_over(folder: Path, engine: _core.Engine, successor: "Mirror | None") -> None:
        """For a new writer. Stops the mirror of the earlier handle that opening it has closed."""
        earlier = _open.get(folder.resolve())
        inherits = False
        if earlier is not None:
            inherits = earlier._has_work()
            if inherits and (successor is None or successor._url.whole != earlier._url.whole):
                inherits = False
                earlier._finish_or_fail()
            earlier._stop()
            with earlier._turn:
                pass
        if successor is not None:
            successor._transfers.serve(engine)
            _open[successor._folder] = successor
            exiting.watch(_finish_all, lambda: any(map(Mirror._has_work, list(_open.values()))))
            if inherits:
                successor.notify()


def _finish_all() -> None:
    for mirror in list(_open.values()):
        mirror._finish_or_fail()


os.register_at_fork(after_in_child=_open.clear)
