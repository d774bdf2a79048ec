"""Calls to fsspec that end in bounded time, and whose errors hold no credential."""

import asyncio
import contextlib
import errno
import functools
import logging
import math
import os
import re
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextvars import ContextVar
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import fsspec

from waypost._errors import UsageError
from waypost._urls import SECRET_NAME, Url, credentials_in

_T = TypeVar("_T")
PAUSES_S = (0.5, 2.0)  # Between the attempts.
CHUNK_BYTES = 1 << 20  # What is read or written at a time.
_PARTS_AT_ONCE = 4
# A step that tells of no progress may take this many times the patience, and as long again as its
# bytes need at this speed.
_SILENT_PATIENCES, _SLOWEST_BYTES_PER_S = 5, 5e5
_SECRET_NAME = re.compile(SECRET_NAME, re.I)
_LASTING = {
    FileNotFoundError: errno.ENOENT,
    PermissionError: errno.EACCES,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
}
_supervisor: ContextVar[Callable[[], None]] = ContextVar("supervisor", default=lambda: None)


def patience_s() -> float:
    """How long a transfer may go without progress."""
    text = os.environ.get("WAYPOST_URL_TIMEOUT", "60")
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise UsageError(f"WAYPOST_URL_TIMEOUT must be a positive number of seconds, not {text!r}")


class Progress(fsspec.callbacks.Callback):  # type: ignore[misc]
    """Hears from a transfer, and ends one that has been given up."""

    def __init__(self) -> None:
        super().__init__()
        self.heard_s = time.monotonic()
        self.given_up = False
        self.silent_bytes: int | None = None

    def expect_silence(self, size_bytes: int) -> None:
        """Says that the rest of the call may move so many bytes without telling of progress."""
        self.silent_bytes = size_bytes

    def allowed_s(self, patience_s: float) -> float:
        if self.silent_bytes is None:
            return patience_s
        return _SILENT_PATIENCES * patience_s + self.silent_bytes / _SLOWEST_BYTES_PER_S

    def call(self, *args: object, **kwargs: object) -> None:
        self.heard_s = time.monotonic()
        if self.given_up:
            raise TimeoutError


class _Unanswered(TimeoutError):
    """A silent step has had all its time, and may be running still. It is not tried again now."""


def in_thread(work: Callable[[], _T]) -> "Future[_T]":
    """A blocking call cannot be cancelled, so it gets a thread that can be left behind."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name="waypost transfer", daemon=True).start()
    except RuntimeError:  # Some versions of Python start no thread in an `atexit` hook.
        run()
    return future


@contextlib.contextmanager
def supervised(check: Callable[[], None]) -> Iterator[None]:
    """Runs `check` before and during this thread's calls. It may raise a `BaseException`."""
    token = _supervisor.set(check)
    try:
        yield
    finally:
        _supervisor.reset(token)


def _is_done_soon(future: "Future[Any]") -> bool:
    _supervisor.get()()
    return bool(wait([future], timeout=0.1).done)


def await_supervised(future: "Future[_T]") -> _T:
    """Waits without a limit, unless the `check` of `supervised` raises."""
    while not _is_done_soon(future):
        pass
    return future.result()


class _LastingExecutor(ThreadPoolExecutor):
    """Python's own takes no work once the main thread has ended; asyncio looks hosts up in it."""

    def submit(self, work: Callable[..., _T], /, *args: Any, **kwargs: Any) -> "Future[_T]":
        try:
            return super().submit(work, *args, **kwargs)
        except RuntimeError:
            return in_thread(lambda: work(*args, **kwargs))


@functools.cache
def _prepare(loop: asyncio.AbstractEventLoop) -> None:
    loop.set_default_executor(_LastingExecutor(thread_name_prefix="asyncio"))


def _in_loop(fs: Any, coroutine: Coroutine[Any, Any, _T]) -> "Future[_T]":
    _prepare(fs.loop)
    return asyncio.run_coroutine_threadsafe(coroutine, fs.loop)


def start(fs: Any, method: str, *args: Any, **kwargs: Any) -> "Future[Any]":
    coroutine = getattr(fs, f"_{method}", None)
    if fs.async_impl and coroutine is not None:
        return _in_loop(fs, coroutine(*args, **kwargs))
    return in_thread(lambda: getattr(fs, method)(*args, **kwargs))


async def side_by_side(parts: Iterable[_T], move: Callable[[_T], Awaitable[None]]) -> None:
    """Moves a few parts at a time. After a failure, those under way finish and no more begin."""
    waiting = iter(parts)
    failures: list[Exception] = []

    async def work() -> None:
        try:
            while not failures and (part := next(waiting, None)) is not None:
                await move(part)
        except Exception as error:
            failures.append(error)

    await asyncio.gather(*(work() for _ in range(_PARTS_AT_ONCE)))
    if failures:
        raise failures[0]


def _secret_values(options: object, secret: bool = False) -> Iterator[str]:
    if isinstance(options, Mapping):
        for name, value in options.items():
            yield from _secret_values(value, secret or bool(_SECRET_NAME.search(str(name))))
    elif isinstance(options, str):
        yield from [options] if secret else credentials_in(options) if "://" in options else []


class _Scrubber(logging.Filter):
    def __init__(self, scrub: Callable[[str], str]) -> None:
        super().__init__()
        self._scrub = scrub

    def filter(self, record: logging.LogRecord) -> bool:
        record.msg, record.args = self._scrub(record.getMessage()), ()
        return True


class Caller:
    """Makes the calls for one URL. Whatever goes wrong becomes an `OSError`."""

    def __init__(self, url: Url) -> None:
        self._url = url
        self._patience_s = patience_s()

    def scrub(self, text: str) -> str:
        secrets = credentials_in(self._url.whole)
        secrets.update(_secret_values(fsspec.config.conf), _secret_values(os.environ))
        forms = {
            form
            for each in secrets
            for form in (each, unquote(each), quote(each, errors="surrogateescape"))
        }
        for form in sorted(forms, key=len, reverse=True):
            if len(form) >= 4:  # Shorter ones would garble the message, and are caught below.
                text = text.replace(form, "***")
        return re.sub(r"\w+://[^\s'\"]+", lambda found: Url(found[0]), text)

    def once(self, what: str, begin: Callable[[Progress], "Future[_T]"]) -> _T:
        progress, scrubber = Progress(), _Scrubber(self.scrub)
        http_log = logging.getLogger("fsspec.http")  # It logs whole URLs.
        http_log.addFilter(scrubber)
        future = None
        try:
            _supervisor.get()()
            future = begin(progress)
            while not _is_done_soon(future):
                allowed_s = progress.allowed_s(self._patience_s)
                if time.monotonic() - progress.heard_s > allowed_s:
                    raise (TimeoutError if progress.silent_bytes is None else _Unanswered)(
                        f"no progress for {allowed_s:g} s; if the store is only slow, set "
                        "WAYPOST_URL_TIMEOUT to more seconds"
                    )
            return future.result()
        except Exception as error:
            failure = self._translate(what, error)
        finally:
            progress.given_up = True
            if future is not None:
                future.cancel()
            http_log.removeFilter(scrubber)
        raise failure  # Out here, so that it is not chained to an error with credentials in it.

    def _translate(self, what: str, error: Exception) -> OSError:
        code = errno.ETIMEDOUT if isinstance(error, TimeoutError) else getattr(error, "errno", None)
        code = next(
            (lasting for kind, lasting in _LASTING.items() if isinstance(error, kind)), code
        )
        name = "TimeoutError" if isinstance(error, _Unanswered) else type(error).__name__
        reason = f"cannot {what} ({name}: {self.scrub(str(error))})"
        known = isinstance(code, int) and code > 0
        kind = _Unanswered if isinstance(error, _Unanswered) else OSError
        return kind(code if known else errno.EIO, reason, str(self._url))

    def blocking(self, what: str, work: Callable[[Progress], _T]) -> _T:
        """Is `once`, for a blocking function."""
        return self.once(what, lambda progress: in_thread(lambda: work(progress)))

    def awaiting(
        self, what: str, fs: Any, work: Callable[[Progress], Coroutine[Any, Any, _T]]
    ) -> _T:
        """Is `once`, for a coroutine that uses the asynchronous file system `fs`."""
        return self.once(what, lambda progress: _in_loop(fs, work(progress)))


def with_retries(attempt: Callable[[], _T], arrived: Callable[[], Any] = int) -> _T:
    """Counts the failures anew whenever `arrived`, a measure of progress, reaches a new height."""
    height, pauses_s = arrived(), iter(PAUSES_S)
    while True:
        try:
            return attempt()
        except OSError as error:
            if arrived() > height:
                height, pauses_s = arrived(), iter(PAUSES_S)
            is_lasting = isinstance(error, (*_LASTING, _Unanswered)) or error.errno == errno.ENOSPC
            if is_lasting or (pause_s := next(pauses_s, None)) is None:
                raise
        time.sleep(pause_s)
