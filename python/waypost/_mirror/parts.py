"""Uploads in parts, which the store keeps until they are joined. No part is sent twice."""

import abc
import contextlib
import errno
import hashlib
import math
from pathlib import Path
from typing import Any

from waypost._mirror.calls import Progress, side_by_side
from waypost._mirror.store import AZURE, S3

_MOST_PARTS = 9000  # S3 allows 10,000, and Azure 50,000.


def _md5(data: bytes) -> str:
    return hashlib.md5(data, usedforsecurity=False).hexdigest()


class PartedUpload(abc.ABC):
    """The upload of one file, over any number of attempts. Parts are numbered from 1.

    An earlier process may have left parts in the store. Those count only if their digest is that
    of the file's own bytes.
    """

    def __init__(self, source: Path, path: str, part_bytes: int) -> None:
        self._source, self._path = source, path
        self._identity = self._identify()
        self._size = source.stat().st_size
        self._part_bytes = max(part_bytes, math.ceil(self._size / _MOST_PARTS))
        self._found: set[str] | None = None  # What the store had, as "number-digest".
        self.arrived: dict[int, str] = {}  # The store's name for each part.

    def _identify(self) -> tuple[int, int, int]:
        status = self._source.stat()
        return status.st_ino, status.st_size, status.st_mtime_ns

    def is_current(self) -> bool:
        """Whether the file is still the one whose parts were sent."""
        return self._identify() == self._identity

    async def send(self, fs: Any, progress: Progress) -> None:
        """Sends the parts that have not arrived, and then has the store join them all."""
        if self._found is None:
            self._found = await self._begin(fs)
        numbers = range(1, math.ceil(self._size / self._part_bytes) + 1)

        async def send_part(number: int) -> None:
            with self._source.open("rb") as file:
                file.seek((number - 1) * self._part_bytes)
                data = file.read(self._part_bytes)
            self.arrived[number] = await self._send_part(fs, number, data)
            progress.call()

        try:
            await side_by_side([each for each in numbers if each not in self.arrived], send_part)
            progress.expect_silence(0)
            await self._join(fs, [self.arrived[each] for each in numbers])
        except Exception as error:
            if not self._means_parts_are_gone(error):
                raise
            self._found, self.arrived = None, {}
            raise OSError(errno.EAGAIN, f"the store no longer has the parts: {error}") from None

    @staticmethod
    def _label(number: int, digest: str) -> str:
        return f"{number:05d}-{digest}"

    @abc.abstractmethod
    async def _begin(self, fs: Any) -> set[str]:
        """Returns the labels of the parts that the store has already."""

    @abc.abstractmethod
    async def _send_part(self, fs: Any, number: int, data: bytes) -> str: ...

    @abc.abstractmethod
    async def _join(self, fs: Any, names: list[str]) -> None: ...

    @abc.abstractmethod
    def _means_parts_are_gone(self, error: Exception) -> bool: ...

    @abc.abstractmethod
    async def clear_up(self, fs: Any) -> None:
        """Removes whatever parts the store still keeps for this name."""


class _S3Upload(PartedUpload):
    _id: str | None = None

    async def _ask(self, fs: Any, request: str, **fields: Any) -> Any:
        bucket, name, _ = fs.split_path(self._path)
        return await fs._call_s3(request, Bucket=bucket, Key=name, **fields)

    async def _unfinished_ids(self, fs: Any) -> list[str]:
        bucket, name, _ = fs.split_path(self._path)
        reply = await fs._call_s3("list_multipart_uploads", Bucket=bucket, Prefix=name)
        return [each["UploadId"] for each in reply.get("Uploads", []) if each["Key"] == name]

    async def _begin(self, fs: Any) -> set[str]:
        with contextlib.suppress(OSError):  # Not every role may list uploads.
            if ids := await self._unfinished_ids(fs):
                self._id = ids[-1]
                return await self._list_parts(fs)
        self._id = (await self._ask(fs, "create_multipart_upload"))["UploadId"]
        return set()

    async def _list_parts(self, fs: Any) -> set[str]:
        digests: dict[int, set[str]] = {}
        after = 0
        while True:
            page = await self._ask(fs, "list_parts", UploadId=self._id, PartNumberMarker=after)
            parts = page.get("Parts", [])
            for each in parts:
                digests.setdefault(each["PartNumber"], set()).add(each["ETag"].strip('"'))
            if not (parts and page.get("IsTruncated")):
                # Some servers list every upload of a part, and it is open which one they would use.
                return {self._label(at, *each) for at, each in digests.items() if len(each) == 1}
            after = parts[-1]["PartNumber"]

    async def _send_part(self, fs: Any, number: int, data: bytes) -> str:
        if self._found and self._label(number, digest := _md5(data)) in self._found:
            return f'"{digest}"'
        reply = await self._ask(fs, "upload_part", UploadId=self._id, PartNumber=number, Body=data)
        return str(reply["ETag"])

    async def _join(self, fs: Any, names: list[str]) -> None:
        parts = [{"PartNumber": number, "ETag": name} for number, name in enumerate(names, 1)]
        await self._ask(
            fs, "complete_multipart_upload", UploadId=self._id, MultipartUpload={"Parts": parts}
        )
        self._id = None

    def _means_parts_are_gone(self, error: Exception) -> bool:
        reply = getattr(error.__cause__, "response", None) or {}
        return reply.get("Error", {}).get("Code") in ("NoSuchUpload", "InvalidPart")

    async def clear_up(self, fs: Any) -> None:
        """S3 keeps, and charges for, the parts of an upload that was never completed."""
        ids = {self._id} - {None}
        with contextlib.suppress(PermissionError, FileNotFoundError):
            ids.update(await self._unfinished_ids(fs))
        for each in ids:
            with contextlib.suppress(PermissionError, FileNotFoundError):
                await self._ask(fs, "abort_multipart_upload", UploadId=each)


class _AzureUpload(PartedUpload):
    """adlfs's own upload has blocks of 4 MiB, of which 50,000 hold only 195 GiB."""

    def _blob(self, fs: Any) -> Any:
        container, name, _ = fs.split_path(self._path)
        return fs.service_client.get_blob_client(container, name)

    async def _begin(self, fs: Any) -> set[str]:
        with contextlib.suppress(Exception):  # The usual answer is that there is no such blob.
            return {block.id for block in (await self._blob(fs).get_block_list("uncommitted"))[1]}
        return set()

    async def _send_part(self, fs: Any, number: int, data: bytes) -> str:
        label = self._label(number, _md5(data))
        if label not in (self._found or ()):
            await self._blob(fs).stage_block(label, data)
        return label

    async def _join(self, fs: Any, names: list[str]) -> None:
        await self._blob(fs).commit_block_list(names, metadata={"is_directory": "false"})

    def _means_parts_are_gone(self, error: Exception) -> bool:
        return getattr(error, "error_code", None) == "InvalidBlockList"

    async def clear_up(self, fs: Any) -> None:
        """Azure has no such request. It drops unused blocks by itself, after a week."""


PARTED_UPLOADS: dict[str, type[PartedUpload]] = {
    **dict.fromkeys(S3, _S3Upload),
    **dict.fromkeys(AZURE, _AzureUpload),
}
