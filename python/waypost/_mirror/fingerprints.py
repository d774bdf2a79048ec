"""Tells a file from others without reading it. Our files end with a checksum of the rest."""

from dataclasses import dataclass
from pathlib import Path

from waypost._mirror.store import Store

_TAIL_BYTES = 4096


@dataclass(frozen=True)
class Fingerprint:
    size_bytes: int
    tail: bytes

    @staticmethod
    def of(source: Path | bytes) -> "Fingerprint":
        if isinstance(source, bytes):
            return Fingerprint(len(source), source[-_TAIL_BYTES:])
        size_bytes = source.stat().st_size
        with source.open("rb") as file:
            file.seek(max(0, size_bytes - _TAIL_BYTES))
            return Fingerprint(size_bytes, file.read())

    def is_at(self, store: Store, key: str) -> bool:
        """Makes one attempt to see whether the store has this file under `key`."""
        begin, end = self.size_bytes - len(self.tail), self.size_bytes
        try:
            return bool(
                store.info("read back", key)["size"] == end
                and store.once("read back", "cat_file", key, start=begin, end=end) == self.tail
            )
        except FileNotFoundError:
            return False
