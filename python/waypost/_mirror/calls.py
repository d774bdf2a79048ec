"""Calls to fsspec that end in bounded time, and whose errors hold no credential."""

import asyncio
import errno
import logging
import math
import os
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from typing import Any, TypeVar
from urllib.parse import quote, unquote

import fsspec

from waypost._errors import UsageError
from waypost._urls import Url, credentials_in

_T = TypeVar("_T")
PAUSES_S = (0.5, 2.0)  # Between the attempts.
_SECRET_NAME = re.compile("key|secret|token|pass|credential|auth|connection_string|sas", re.I)
_LASTING = {
    FileNotFoundError: errno.ENOENT,
    PermissionError: errno.EACCES,
    IsADirectoryError: errno.EISDIR,
    NotADirectoryError: errno.ENOTDIR,
}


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

    def call(self, *args: object, **kwargs: object) -> None:
        self.heard_s = time.monotonic()
        if self.given_up:
            raise TimeoutError


def in_thread(work: Callable[[], _T]) -> "Future[_T]":
    """A blocking call cannot be cancelled, so it gets a thread that can be left behind."""
    future: Future[_T] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="waypost transfer", daemon=True).start()
    return future


def start(fs: Any, method: str, *args: Any, **kwargs: Any) -> "Future[Any]":
    coroutine = getattr(fs, f"_{method}", None)
    if fs.async_impl and coroutine is not None:
        return asyncio.run_coroutine_threadsafe(coroutine(*args, **kwargs), fs.loop)
    return in_thread(lambda: getattr(fs, method)(*args, **kwargs))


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
            future = begin(progress)
            while not wait([future], timeout=0.1).done:
                if time.monotonic() - progress.heard_s > self._patience_s:
                    raise TimeoutError(f"no progress for {self._patience_s:g} s")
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
        reason = f"cannot {what} ({type(error).__name__}: {self.scrub(str(error))})"
        known = isinstance(code, int) and code > 0
        return OSError(code if known else errno.EIO, reason, str(self._url))

    def __call__(self, what: str, begin: Callable[[Progress], "Future[_T]"]) -> _T:
        return with_retries(lambda: self.once(what, begin))


def with_retries(attempt: Callable[[], _T]) -> _T:
    for pause_s in PAUSES_S:
        try:
            return attempt()
        except OSError as error:
            if isinstance(error, tuple(_LASTING)) or error.errno == errno.ENOSPC:
                raise
        time.sleep(pause_s)
    return attempt()
