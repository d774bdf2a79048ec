"""Timing peers against one another, and reporting the result."""

import ctypes
import gc
import mmap
import os
import shutil
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

CLAIM_BYTES = 3 << 30


@dataclass(frozen=True)
class Setting:
    folder: Path  # Empty, and on the disk to be measured.
    rounds: int
    saves: int


@dataclass(frozen=True)
class Chart:
    title: str
    seconds: Mapping[str, float]  # By peer.


@dataclass(frozen=True)
class Row:
    measure: str
    result: str
    target: str = ""
    met: bool | None = None
    chart: Chart | None = None


def timed(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def settle() -> None:
    """Keeps one peer's garbage and dirty pages out of the next one's time."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    os.sync()


def claim_memory(size_bytes: int = CLAIM_BYTES) -> None:
    """Touches memory and frees it again.

    A virtual machine may have given its free pages back to the host. Whichever peer took them
    next would then pay for that, many times what it pays on real hardware.
    """
    with mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(len(memory) // mmap.PAGESIZE)


def medians(
    peers: Mapping[str, Callable[[], float]], rounds: int, claim_bytes: int = CLAIM_BYTES
) -> dict[str, float]:
    """Interleaves the peers, in an order that rotates, after one round of warming up."""
    samples: dict[str, list[float]] = {name: [] for name in peers}
    names = list(peers)
    for index in range(rounds + 1):
        for name in names[index % len(names) :] + names[: index % len(names)]:
            settle()
            claim_memory(claim_bytes)
            samples[name].append(peers[name]())
    for name, times in samples.items():
        del times[0]
        print(f"  {name}: {ms(statistics.median(times))} ({ms(min(times))} to {ms(max(times))})")
    return {name: statistics.median(times) for name, times in samples.items()}


def ms(seconds: float) -> str:
    if 0 < seconds < 0.001:
        return f"{seconds * 1e6:.{0 if seconds >= 1e-5 else 2}f} µs"
    return f"{seconds * 1000:,.{0 if seconds >= 0.01 else 1}f} ms"


def faster(measure: str, ours: float, peer: str, theirs: float, target: float | None) -> Row:
    ratio = theirs / ours
    result = f"{ms(ours)} against {ms(theirs)} for {peer}: {ratio:,.{2 if ratio < 10 else 1}f}x"
    if target is None:
        return Row(measure, result)
    return Row(measure, result, "faster" if target == 1 else f"{target:g}x", ratio > target)


def within(measure: str, ours: float, peer: str, theirs: float, target: float) -> Row:
    result = f"{ms(ours)} against {ms(theirs)} for {peer}: {ours / theirs:.2f} times as long"
    return Row(measure, result, f"within {target:g}x", ours / theirs <= target)


def sync_file(path: Path) -> None:
    for name in (*(path.rglob("*") if path.is_dir() else ()), path, path.parent):
        descriptor = os.open(name, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def read_file(path: Path) -> None:
    """Which also puts it in the page cache."""
    buffer = bytearray(1 << 20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def evict(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(descriptor)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def then_remove(path: Path, work: Callable[[], object]) -> Callable[[], float]:
    def peer() -> float:
        seconds = timed(work)
        remove(path)
        return seconds

    return peer
