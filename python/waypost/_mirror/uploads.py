"""Uploads of whole files, each of which appears under its name only when it is complete.

An object store sees to that itself. Elsewhere a file is written under another name, and renamed.
A file system that cannot rename is taken for a mounted bucket, which shows only closed files.
"""

import contextlib
import errno
import io
import os
import posixpath
import uuid
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileOpener, LocalFileSystem

from waypost._mirror import disks
from waypost._mirror.calls import CHUNK_BYTES, Progress, start
from waypost._mirror.store import OBJECT_STORES, Store

INCOMING = ".waypost/incoming/"  # Where files wait for their rename, on stores that need one.
REFUSALS = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EEXIST, errno.EXDEV)


def _rename(fs: Any, source: str, target: str) -> bool:
    """Returns False if the file system does not do that."""
    move = type(fs).mv
    try:
        if move is LocalFileSystem.mv:  # That one would fall back to a copy, and set its times.
            os.rename(source, target)
        elif move is fsspec.AbstractFileSystem.mv:  # That one would take the names for patterns.
            fs.cp_file(source, target)
            fs.rm_file(source)
        else:
            fs.mv(source, target)
    except NotImplementedError:
        return False
    except OSError as error:
        if error.errno not in REFUSALS:
            raise
        return False
    return True


def _abandon(file: Any) -> None:
    with contextlib.suppress(Exception):
        if isinstance(file, fsspec.spec.AbstractBufferedFile):  # `close` would publish a part.
            file.closed = True
            file.discard()
        else:
            file.close()


class Upload:
    """Copies a file, or bytes, to a key. Call `attempt` until it succeeds."""

    def __init__(self, store: Store, source: Path | bytes, key: str) -> None:
        self._store, self._source, self._key = store, source, key
        self._what = f"upload {key!r}"
        self._size = len(source) if isinstance(source, bytes) else source.stat().st_size
        self._staged = INCOMING + uuid.uuid4().hex
        self._can_go_on = False  # Whether what is in the staged file can be trusted after a cut.
        self.arrived_bytes = 0

    def attempt(self) -> None:
        store = self._store
        if store.holds_objects:
            self._write(self._key)
            return
        if store.is_disk:
            root = Path(store.path(""))
            store.call.blocking("create it", lambda _: disks.make_root(root))
        store.once(self._what, "makedirs", posixpath.dirname(self._key), exist_ok=True)
        if store.can_rename:
            store.can_rename = self._write_and_rename()
        if not store.can_rename:
            self._write_in_place()
        if store.is_disk:
            for folder in {posixpath.dirname(self._key), ""}:
                self._sync_folder(store.path(folder))

    def _sync_folder(self, path: str) -> None:
        self._store.call.blocking(self._what, lambda _: disks.sync(path))

    def _write_and_rename(self) -> bool:
        store = self._store
        fs, staged, target = store.fs, store.path(self._staged), store.path(self._key)

        def rename(progress: Progress) -> bool:
            progress.expect_silence(self._size)  # In a bucket, a rename is a copy.
            return _rename(fs, staged, target)

        store.once(self._what, "makedirs", INCOMING.rstrip("/"), exist_ok=True)
        try:
            self._write(self._staged)
            self._can_go_on = False
            if store.call.blocking(self._what, rename):
                return True
        except OSError as error:
            # What stays goes at the next listing.
            if error.errno != errno.ETIMEDOUT and not self._can_go_on:
                self._remove(self._staged)
            raise
        self._remove(self._staged)
        return False

    def _write_in_place(self) -> None:
        is_new = not self._store.once(self._what, "exists", self._key)
        try:
            self._write(self._key)
        except OSError as error:
            if is_new and error.errno != errno.ETIMEDOUT:
                self._remove(self._key)
            raise

    def _remove(self, key: str) -> None:
        with contextlib.suppress(OSError):
            self._store.once(self._what, "rm_file", key)

    def _write(self, key: str) -> None:
        store, source = self._store, self._source
        fs, path = store.fs, store.path(key)
        if not fs.async_impl:
            if self._can_go_on and key == self._staged:
                self.arrived_bytes = 0
                with contextlib.suppress(FileNotFoundError):
                    self.arrived_bytes = store.info(self._what, key)["size"]
            begin_at = self.arrived_bytes if self._can_go_on and key == self._staged else 0
            store.call.blocking(self._what, lambda heard: self._stream(fs, path, begin_at, heard))
            return

        def begin(progress: Progress) -> "Future[Any]":
            if store.protocol not in OBJECT_STORES:  # Other clients need not use the callback.
                progress.expect_silence(self._size)
            if isinstance(source, bytes):
                return start(fs, "pipe_file", path, source)
            return start(fs, "put_file", str(source), path, callback=progress)

        store.call.once(self._what, begin)

    def _stream(self, fs: Any, path: str, begin_at: int, progress: Progress) -> None:
        """Writes from start to end, which is all that some mounted buckets allow."""
        source = self._source
        with io.BytesIO(source) if isinstance(source, bytes) else source.open("rb") as reader:
            file = fs.open(path, "r+b" if begin_at else "wb")
            is_sftp = hasattr(file, "set_pipelined")
            try:
                if is_sftp:  # Otherwise it waits for a reply to each 32 KiB.
                    file.set_pipelined(True)
                    self._can_go_on = True  # An SFTP server writes in order.
                if begin_at:
                    file.seek(reader.seek(begin_at))
                while data := reader.read(CHUNK_BYTES):
                    file.write(data)
                    progress.call()
                progress.expect_silence(self._size)  # Some stores upload only now.
                if isinstance(file, LocalFileOpener):
                    file.flush()
                    disks.sync(file.fileno())
            except BaseException:
                _abandon(file)
                raise
            file.close()
        # The errors of the last pipelined writes are not reported.
        if is_sftp and fs.info(path)["size"] != self._size:
            raise OSError(errno.EIO, "only a part of the file arrived")
