"""Downloads that go on from where they were cut, as long as the file there is the same one."""

import contextlib
import errno
import hashlib
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from waypost._mirror.calls import CHUNK_BYTES, Progress, side_by_side
from waypost._mirror.store import S3, Store

_STAMPS = (
    "ETag",
    "etag",
    "generation",
    "blob_id",
    "xet_hash",
    "LastModified",
    "last_modified",
    "mtime",
    "created",
    "ino",
)
_NEW_VERSIONS = 2  # A file that is replaced more often than this during a download fails it.


def stamp(info: dict[str, Any]) -> int:
    """Returns a number that changes with a file's bytes."""
    text = repr([info.get(field) for field in _STAMPS])
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


@dataclass
class _Range:
    """The bytes from `begin` to `position` have arrived. `end` is None if the size is unknown."""

    begin: int
    position: int
    end: int | None

    def check_complete(self) -> None:
        if self.end not in (None, self.position):
            raise OSError(errno.EIO, f"the reply ended at byte {self.position}, not {self.end}")


class Download:
    """Copies one file from a store to `target`. Call `run` once."""

    def __init__(self, store: Store, key: str, target: Path, part_bytes: int) -> None:
        self._store, self._key, self._target, self._part_bytes = store, key, target, part_bytes
        self._what = f"download {key!r}" if key else "download it"
        self._version: object = None
        self._versions_seen = 0
        self._ranges: list[_Range] = []

    def run(self) -> None:
        store = self._store
        if store.is_chain:
            store.retry(self._through_chain)
        else:
            is_web = store.protocol in ("http", "https")
            store.retry(self._from_web if is_web else self._by_ranges, self._arrived)

    def _arrived(self) -> tuple[int, int]:
        if self._versions_seen > 1 + _NEW_VERSIONS:
            return 0, 0
        return self._versions_seen, sum(each.position - each.begin for each in self._ranges)

    def _start_over(self, version: object, size: int | None, part_bytes: int | None) -> None:
        self._versions_seen += version != self._version
        self._version = version
        if size is None or part_bytes is None:
            self._ranges = [_Range(0, 0, size)]
        else:
            begins = range(0, size, part_bytes)
            self._ranges = [_Range(at, at, min(at + part_bytes, size)) for at in begins]
        self._target.write_bytes(b"")

    def _keep(self, part: _Range, data: bytes, progress: Progress) -> None:
        progress.call()  # An attempt that has been given up ends here, and writes nothing more.
        position = part.position
        with self._target.open("r+b") as file:
            file.seek(position)
            file.write(data)
        part.position = position + len(data)

    def _by_ranges(self) -> None:
        store = self._store
        info = store.info(self._what, self._key)
        if info["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "expected a file", str(store.url))
        fs, path, size = store.fs, store.path(self._key), info["size"]
        is_parallel = fs.async_impl and size is not None
        if (size, stamp(info)) != self._version:
            self._start_over((size, stamp(info)), size, self._part_bytes if is_parallel else None)
        left = [each for each in self._ranges if each.position != each.end]

        async def fetch(part: _Range, progress: Progress) -> None:
            if store.protocol in S3:
                await self._stream_from_s3(fs, path, info.get("ETag"), part, progress)
            else:
                data = await fs._cat_file(path, start=part.position, end=part.end)
                if part.position + len(data) != part.end:
                    raise OSError(errno.EIO, "the reply is not the range that was asked for")
                self._keep(part, data, progress)

        if is_parallel:
            store.call.awaiting(
                self._what, fs, lambda heard: side_by_side(left, lambda part: fetch(part, heard))
            )
        elif left:
            store.call.blocking(self._what, lambda heard: self._stream(fs, path, left[0], heard))
        after = store.info(self._what, self._key)
        if (after["size"], stamp(after)) != self._version:
            raise OSError(errno.EAGAIN, f"cannot {self._what}: it keeps changing", str(store.url))

    async def _stream_from_s3(
        self, fs: Any, path: str, etag: str | None, part: _Range, progress: Progress
    ) -> None:
        assert part.end is not None
        bucket, name, version = fs.split_path(path)
        same = {"VersionId": version} if version else {"IfMatch": etag} if etag else {}
        wanted = f"bytes={part.position}-{part.end - 1}"
        reply = await fs._call_s3(
            "get_object", Bucket=bucket, Key=name, Range=wanted, **same, **fs.req_kw
        )
        with contextlib.closing(reply["Body"]) as body:
            if reply.get("ContentLength") not in (None, part.end - part.position):
                raise OSError(errno.EIO, "the reply is not the range that was asked for")
            while data := await body.read(CHUNK_BYTES):
                self._keep(part, data, progress)
        part.check_complete()

    def _stream(self, fs: Any, path: str, part: _Range, progress: Progress) -> None:
        with fs.open(path, "rb") as file:
            if part.position:
                file.seek(part.position)
            if hasattr(file, "prefetch"):  # Otherwise SFTP waits for a reply to each 32 KiB.
                file.prefetch(part.end)
            while data := file.read(CHUNK_BYTES):
                self._keep(part, data, progress)
        part.check_complete()

    def _from_web(self) -> None:
        fs, url = self._store.fs, self._store.path(self._key)
        self._store.call.awaiting(self._what, fs, lambda heard: self._request(fs, url, heard))

    async def _request(self, fs: Any, url: str, progress: Progress) -> None:
        """Learns the version from the reply, since a signed URL allows no request but GET."""
        position = self._ranges[0].position if self._ranges else 0
        headers = {**fs.kwargs.get("headers", {}), "Accept-Encoding": "identity"}
        if position:
            headers["Range"] = f"bytes={position}-"
        session = await fs.set_session()
        async with session.get(fs.encode_url(url), **{**fs.kwargs, "headers": headers}) as reply:
            is_range = reply.status in (206, 416)
            if not is_range:
                fs._raise_not_found_for_status(reply, url)
            span = re.fullmatch(
                rf"bytes {position}-\d+/(\d+)", reply.headers.get("Content-Range", "")
            )
            is_plain = reply.headers.get("Content-Encoding", "identity") == "identity"
            size = int(span[1]) if span else reply.content_length if is_plain else None
            version = (reply.headers.get("ETag"), reply.headers.get("Last-Modified"))
            if not is_range:  # Not every server can send a range.
                self._start_over(version, size, None)
            elif not (span and version == self._version and self._ranges[0].end in (None, size)):
                self._start_over(version, None, None)
                raise OSError(errno.EAGAIN, "it changed while it was read")
            part = self._ranges[0]
            part.end = size
            while data := await reply.content.read(CHUNK_BYTES):
                self._keep(part, data, progress)
        part.check_complete()

    def _through_chain(self) -> None:
        """A cache or an archive may fetch the whole file before it tells of any progress."""
        store, size = self._store, 0
        fs, path = store.fs, store.path(self._key)
        with contextlib.suppress(OSError):  # A cache can have the file although its source is gone.
            size = store.once(self._what, "info", self._key)["size"] or 0

        def copy(progress: Progress) -> None:
            progress.expect_silence(size)
            with fs.open(path, "rb") as source, self._target.open("wb") as target:
                while data := source.read(CHUNK_BYTES):
                    progress.call()
                    target.write(data)

        store.call.blocking(self._what, copy)
