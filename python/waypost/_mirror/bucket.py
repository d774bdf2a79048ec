"""The files below one URL, by keys. Each file appears whole or not at all."""

import contextlib
import errno
import os
import posixpath
import uuid
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any, TypeAlias

from waypost import _core
from waypost._mirror import disks
from waypost._mirror.calls import Progress, in_thread
from waypost._mirror.downloads import Download, stamp
from waypost._mirror.fingerprints import Fingerprint
from waypost._mirror.parts import PARTED_UPLOADS, PartedUpload
from waypost._mirror.store import Store
from waypost._mirror.uploads import INCOMING, REFUSALS, Upload
from waypost._urls import Url

Listing: TypeAlias = dict[str, tuple[int, int]]  # A size, and a stamp that changes with the bytes.

PART_BYTES = 16 << 20


class Bucket:
    """Connects at its first use. Members raise `OSError`. The key "" is the URL itself."""

    def __init__(self, url: Url, *, folder: bool) -> None:
        self.url = url
        self._store = Store(url, folder=folder)
        self._parted: dict[str, PartedUpload] = {}  # The store may still keep parts for these keys.

    def disconnect(self) -> None:
        self._store.disconnect()

    def _do(self, what: str, method: str, key: str, **options: Any) -> Any:
        return self._store.retry(lambda: self._store.once(what, method, key, **options))

    def _on_disk(self, key: str, work: Callable[[str, Progress], Any]) -> Any:
        """Calls `work` with the key's path, as a part of a listing. A mount may hang in it."""
        store, path = self._store, self._store.path(key)
        return store.retry(lambda: store.call.blocking("list it", lambda heard: work(path, heard)))

    def check_disk(self) -> None:
        """Refuses a mounted disk that takes new files, but cannot replace and remove them.

        A disk that is out of reach or read-only passes: it may come back, or serve for a resume.
        """
        if not self._store.is_disk:
            return
        key = INCOMING + uuid.uuid4().hex
        try:
            Upload(self._store, b"first", key).attempt()
        except OSError:
            return
        try:
            try:
                Upload(self._store, b"second", key).attempt()
            finally:
                self._store.once("remove a file", "rm_file", key)
        except OSError as error:
            if error.errno in (*REFUSALS, errno.EACCES):
                reason = (
                    f"a mirror must replace and remove files, and here it {error.strerror}. With "
                    "Mountpoint for S3, mount with --allow-overwrite and --allow-delete, or give "
                    "the s3:// URL as the mirror. Elsewhere, choose a folder that allows both"
                )
                raise OSError(errno.EPERM, reason, str(self.url)) from None

    def list(self) -> Listing:
        """Raises `FileNotFoundError` if there is nothing. fsspec's `find` would hide errors."""
        self._store.retry(lambda: self._store.fs.invalidate_cache())
        # The disk may have been mounted since the last listing.
        is_shared = self._store.is_disk and self._on_disk(
            "", lambda path, _: _core.is_on_shared_mount(path)
        )
        listing: Listing = {}
        folders = [""]
        while folders:
            folder = folders.pop()
            try:
                if is_shared:
                    self._on_disk(folder, disks.renew)
                found = self._do("list it", "ls", folder, detail=True)
            except FileNotFoundError:
                if not folder:
                    raise
                continue  # Retired meanwhile.
            for info in found:
                name = info["name"].rstrip("/")
                key = posixpath.join(folder, posixpath.basename(name))
                if name.strip("/") == self._store.path(folder).strip("/"):
                    if not folder and info["size"] and info["type"] == "file":
                        raise OSError(errno.ENOTDIR, "expected the folder of a run", str(self.url))
                elif info["type"] != "directory":
                    listing[key] = (info["size"] or 0, stamp(info))
                elif not info.get("islink"):
                    folders.append(key)
        return listing

    def read(self, key: str, begin: int, end: int) -> bytes:
        data: bytes = self._do(f"read {key!r}", "cat_file", key, start=begin, end=end)
        if len(data) != end - begin:
            raise OSError(errno.ENOENT, f"{key!r} changed while it was read", str(self.url))
        return data

    def get(self, key: str, target: Path) -> None:
        Download(self._store, key, target, PART_BYTES).run()

    def write(self, key: str, data: bytes) -> None:
        self._store.retry(Upload(self._store, data, key).attempt)

    def put(self, source: Path, key: str, before: tuple[int, int] | None) -> None:
        """`before` is what the listing has under that key."""
        store, whole = self._store, Upload(self._store, source, key)
        parted = self._parted_upload(source, key)

        def attempt() -> None:
            try:
                if parted is None:
                    whole.attempt()
                else:
                    fs = store.fs
                    store.call.awaiting(f"upload {key!r}", fs, lambda heard: parted.send(fs, heard))
            except OSError:
                # A file on a disk can be read back although its sync has failed.
                if store.is_disk or not self._has_landed(source, key, before):
                    raise

        store.retry(attempt, lambda: len(parted.arrived) if parted else whole.arrived_bytes)

    def _parted_upload(self, source: Path, key: str) -> PartedUpload | None:
        kind = PARTED_UPLOADS.get(self._store.protocol)
        if kind is None or source.stat().st_size < 2 * PART_BYTES:
            return None
        if key not in self._parted or not self._parted[key].is_current():
            self._parted[key] = kind(source, self._store.path(key), PART_BYTES)
        return self._parted[key]

    def _has_landed(self, source: Path, key: str, before: tuple[int, int] | None) -> bool:
        """Only the reply may have been lost."""
        sent = Fingerprint.of(source)
        if before is not None and before[0] == sent.size_bytes:
            return False  # What was there could pass for it.
        try:
            return sent.is_at(self._store, key)
        except OSError:
            return False

    def holds(self, key: str, fingerprint: Fingerprint) -> bool:
        return self._store.retry(lambda: fingerprint.is_at(self._store, key))

    def clear_up_parts(self, wanted: Container[str] = ()) -> None:
        """Removes the parts that uploads have left, except for those of the `wanted` keys."""
        for key in [each for each in self._parted if each not in wanted]:
            with contextlib.suppress(OSError):  # The next call tries again.
                self._clear_up(self._parted[key])
                del self._parted[key]

    def _clear_up(self, upload: PartedUpload) -> None:
        fs = self._store.fs
        self._store.call.awaiting("abort an upload", fs, lambda _: upload.clear_up(fs))

    def remove(self, key: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._do(f"remove {key!r}", "rm_file", key)
        folder = posixpath.dirname(key)
        if folder and not folder.startswith(".") and self._store.is_disk:
            path = self._store.path(folder)
            with contextlib.suppress(OSError):  # It is not empty yet.
                self._store.call.once("remove it", lambda _: in_thread(lambda: os.rmdir(path)))
