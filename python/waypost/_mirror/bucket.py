"""The files below one URL, by keys. Each file appears whole or not at all."""

import contextlib
import errno
import functools
import hashlib
import os
import posixpath
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any, TypeAlias

import fsspec
from fsspec.implementations.local import LocalFileSystem

from waypost._errors import UsageError
from waypost._mirror import disks
from waypost._mirror.calls import Caller, Progress, in_thread, start, with_retries
from waypost._urls import Url

Listing: TypeAlias = dict[str, tuple[int, int]]  # A size, and a stamp that changes with the bytes.

PART_BYTES = 16 << 20
INCOMING = ".waypost/incoming/"  # Where files wait for their rename, on stores that need one.
_OBJECT_STORES = {"s3", "s3a", "gs", "gcs", "abfs", "abfss", "az", "oss"}
_CACHES = {"blockcache", "cached", "filecache", "simplecache"}
_SLOWEST_BYTES_PER_S = 1e6
_STAMPS = ("ETag", "etag", "generation", "LastModified", "last_modified", "mtime", "created", "ino")


def _stamp(info: dict[str, Any]) -> int:
    text = repr([info.get(field) for field in _STAMPS])
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


class Bucket:
    """Connects at its first use. Members raise `OSError`. The key "" is the URL itself."""

    def __init__(self, url: Url, *, folder: bool) -> None:
        self.url = url
        self._call = Caller(url)
        protocol, _, rest = url.whole.rpartition("::")[2].partition("://")
        self._protocol = protocol if rest else "file"
        self._holds_objects = self._protocol in _OBJECT_STORES
        self._unfinished: set[str] = set()
        user = rest.partition("/")[0]
        if (folder and "?" in rest) or (
            self._holds_objects and (":" in user or ("@" in user and protocol[0] != "a"))
        ):
            # They would be sent as part of a name.
            raise UsageError(
                f"the URL {url!r} takes no credentials or query; give them in the environment, "
                "or in fsspec's configuration"
            )
        if folder and _CACHES.intersection(url.whole.split("::")):
            raise UsageError(f"the URL {url!r} names a cache, which would go stale; leave it out")
        try:
            kind = fsspec.get_filesystem_class(self._protocol)  # Or names what to install.
        except ValueError:
            raise UsageError(f"fsspec does not know the protocol of {url!r}") from None
        # fsspec would hand out a blocking client again even if its one connection is dead.
        self._options = {} if kind.async_impl else {"skip_instance_cache": True}

    def disconnect(self) -> None:
        self.__dict__.pop("_place", None)

    @functools.cached_property
    def _place(self) -> tuple[Any, str]:
        connect = functools.partial(fsspec.url_to_fs, self.url.whole, **self._options)
        fs, root = self._call("connect", lambda _: in_thread(connect))
        return fs, root.rstrip("/")

    def _path(self, key: str) -> str:
        return f"{self._place[1]}/{key}" if key else self._place[1]

    def _do(self, what: str, method: str, key: str, **options: Any) -> Any:
        fs, path = self._place[0], self._path(key)
        return self._call(what, lambda _: start(fs, method, path, **options))

    def list(self) -> Listing:
        """Raises `FileNotFoundError` if there is nothing. fsspec's `find` would hide errors."""
        self._place[0].invalidate_cache()
        listing: Listing = {}
        folders = [""]
        while folders:
            folder = folders.pop()
            try:
                found = self._do("list it", "ls", folder, detail=True)
            except FileNotFoundError:
                if not folder:
                    raise
                continue  # Retired meanwhile.
            for info in found:
                name = info["name"].rstrip("/")
                key = posixpath.join(folder, posixpath.basename(name))
                if name.strip("/") == self._path(folder).strip("/"):
                    if not folder and info["size"] and info["type"] == "file":
                        raise OSError(errno.ENOTDIR, "expected the folder of a run", str(self.url))
                elif info["type"] != "directory":
                    listing[key] = (info["size"] or 0, _stamp(info))
                elif not info.get("islink"):
                    folders.append(key)
        return listing

    def read(self, key: str, begin: int, end: int) -> bytes:
        data: bytes = self._do(f"read {key!r}", "cat_file", key, start=begin, end=end)
        if len(data) != end - begin:
            raise OSError(errno.ENOENT, f"{key!r} changed while it was read", str(self.url))
        return data

    def _transfer(self, method: str, progress: Progress, *paths: str) -> "Future[Any]":
        fs = self._place[0]
        if not fs.async_impl:  # The base class reports progress, which not all others do.
            plain = getattr(fsspec.AbstractFileSystem, method)
            return in_thread(lambda: plain(fs, *paths, callback=progress))
        parts = {}
        if self._protocol.startswith("s3"):
            size = os.path.getsize(paths[0]) if method == "put_file" else 0
            parts = {"chunksize": max(PART_BYTES, size // 9000), "max_concurrency": 4}
        return start(fs, method, *paths, callback=progress, **parts)

    def get(self, key: str, target: Path) -> None:
        source = self._path(key)
        self._call(
            f"download {key!r}" if key else "download it",
            lambda progress: self._transfer("get_file", progress, source, str(target)),
        )

    def _publish(
        self, key: str, write: Callable[[Progress, str], "Future[Any]"], size_bytes: int = 0
    ) -> None:
        """One attempt. An object appears when it is complete; a file needs a rename for that."""
        what, fs = f"upload {key!r}", self._place[0]
        if self._holds_objects:
            self._call.once(what, lambda progress: write(progress, self._path(key)))
            return
        staged, target = self._path(INCOMING + uuid.uuid4().hex), self._path(key)
        local = isinstance(fs, LocalFileSystem)
        if local:
            root = Path(self._path(""))
            self._call.once("create it", lambda _: in_thread(lambda: disks.make_root(root)))
        for path in (staged, target):
            self._make_folder(what, posixpath.dirname(path))
        try:
            self._call.once(what, lambda progress: write(progress, staged))
            if local:
                self._sync(what, staged, size_bytes)
            self._call.once(what, lambda _: start(fs, "mv", staged, target))
        except OSError as error:
            if error.errno != errno.ETIMEDOUT:  # What stays goes at the next listing.
                with contextlib.suppress(OSError):
                    self._call.once(what, lambda _: start(fs, "rm_file", staged))
            raise
        if local:
            for folder in {posixpath.dirname(target), self._path("")}:
                self._sync(what, folder)

    def _sync(self, what: str, path: str, size_bytes: int = 0) -> None:
        def begin(progress: Progress) -> "Future[None]":
            progress.heard_s += size_bytes / _SLOWEST_BYTES_PER_S  # A sync tells of no progress.
            return in_thread(lambda: disks.sync(path))

        self._call.once(what, begin)

    def _make_folder(self, what: str, path: str) -> None:
        self._call.once(what, lambda _: start(self._place[0], "makedirs", path, exist_ok=True))

    def write(self, key: str, data: bytes) -> None:
        fs = self._place[0]
        with_retries(lambda: self._publish(key, lambda _, path: start(fs, "pipe_file", path, data)))

    def put(self, source: Path, key: str, before: tuple[int, int] | None) -> None:
        """`before` is what the listing has under that key."""

        def write(progress: Progress, path: str) -> "Future[Any]":
            return self._transfer("put_file", progress, str(source), path)

        def attempt() -> None:
            size_bytes = source.stat().st_size
            if self._protocol.startswith("s3") and size_bytes >= 2 * PART_BYTES:
                self._unfinished.add(key)  # By an earlier attempt, or by a process that was killed.
            self.abort_unfinished()
            try:
                self._publish(key, write, size_bytes)
            except OSError:
                self._unfinished.add(key)
                # A file can be read back although its sync has failed.
                on_disk = isinstance(self._place[0], LocalFileSystem)
                if on_disk or not self._has_landed(source, key, before):
                    raise

        with_retries(attempt)

    def _has_landed(self, source: Path, key: str, before: tuple[int, int] | None) -> bool:
        """Only the reply may have been lost. Our files end with a checksum of all the others."""
        fs, path, size = self._place[0], self._path(key), source.stat().st_size
        with source.open("rb") as file:
            begin = file.seek(max(0, size - 4096))
            tail = file.read()
        fs.invalidate_cache()
        try:
            info = self._call.once("read back", lambda _: start(fs, "info", path))
            if info["size"] != size or (before is not None and before[0] == size):
                return False  # What was there could pass for it.
            read = functools.partial(start, fs, "cat_file", path, start=begin, end=size)
            return bool(self._call.once("read back", lambda _: read()) == tail)
        except OSError:
            return False

    def abort_unfinished(self) -> None:
        """S3 keeps, and charges for, the parts of an upload that was cut off."""
        while self._unfinished and self._protocol.startswith("s3"):
            key = self._unfinished.pop()
            try:
                self._abort_uploads(key)
            except OSError as error:
                if not isinstance(error, PermissionError | FileNotFoundError):
                    self._unfinished.add(key)
                    return

    def _abort_uploads(self, key: str) -> None:
        fs = self._place[0]
        bucket, name, _ = fs.split_path(self._path(key))

        def ask(request: str, **fields: str) -> Any:
            return self._call.once(
                "abort an upload", lambda _: start(fs, "call_s3", request, Bucket=bucket, **fields)
            )

        for upload in ask("list_multipart_uploads", Prefix=name).get("Uploads", []):
            if upload["Key"] == name:
                ask("abort_multipart_upload", Key=name, UploadId=upload["UploadId"])

    def remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._do(f"remove {key!r}", "rm_file", key)
        fs, folder = self._place[0], posixpath.dirname(key)
        if folder and not folder.startswith(".") and isinstance(fs, LocalFileSystem):
            with contextlib.suppress(OSError):  # It is not empty yet.
                os.rmdir(self._path(folder))
