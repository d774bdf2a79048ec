"""Looking at what lies behind a URL."""

import errno
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from waypost import _core
from waypost._mirror.bucket import Bucket, Listing
from waypost._urls import Url

Scan = Callable[[int], list[tuple[str, int, int]]]


def read_folder(bucket: Bucket, files: _core.ListedFiles, scan: Scan) -> Listing:
    """Gives the core a fresh listing, and then the bytes that it asks for: a few kB a file."""
    lists_left = 5
    while True:
        listing = bucket.list()
        files.replace(list(listing.items()))
        margin_bytes = 4096
        try:
            while wanted := scan(margin_bytes):
                for key, begin, end in wanted:
                    files.supply(key, begin, bucket.read(key, begin, end))
                margin_bytes = min(4 * margin_bytes, 1 << 24)
            return listing
        except FileNotFoundError as error:  # Its writer is at work.
            if not (lists_left := lists_left - 1):
                raise OSError(errno.EAGAIN, error.strerror, error.filename) from None


def download(url: Url, verify: bool) -> _core.Loader:
    """The file lies in the temporary folder, without a name, for as long as it is in use."""
    with tempfile.TemporaryDirectory(prefix="waypost-") as folder:
        Bucket(url, folder=False).get("", Path(folder, "file"))
        return _core.open_download(Path(folder, "file"), ascii(str(url)), verify)


class FreshView:
    """Stands in for the core's view, and reads the folder anew before each question."""

    def __init__(self, url: Url) -> None:
        self._bucket = Bucket(url, folder=True)
        self._files = _core.ListedFiles(str(url))
        self._lock = threading.Lock()
        self._ask("latest")

    def path(self) -> Url:
        return self._bucket.url

    def _with_urls(self, answer: Any) -> Any:
        if isinstance(answer, list):
            return [self._with_urls(each) for each in answer]
        if not isinstance(answer, _core.Checkpoint):
            return answer
        fields = {name: getattr(answer, name) for name in dir(answer) if not name.startswith("_")}
        return SimpleNamespace(**{**fields, "path": self.path() / answer.path.name})

    def _ask(self, question: str) -> Any:
        with self._lock:
            read_folder(self._bucket, self._files, self._files.scan)
            return self._with_urls(getattr(self._files.view(), question)())

    def __getattr__(self, question: str) -> Callable[[], Any]:
        if question.startswith("_"):
            raise AttributeError(question)
        return lambda: self._ask(question)
