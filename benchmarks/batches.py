"""What `Batches` adds to the time of a loader, and how long it takes to resume late in an epoch."""

import collections
import functools
import random
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

import waypost
from harness import Row, Setting, medians, ms, timed

IMAGES = 4096
BATCH_SIZE = 64
SKIPPED = 100_000
CLAIM_BYTES = 16 << 20


class _Images(Dataset[tuple[torch.Tensor, int]]):
    """The usual augmentation for CIFAR, which here draws from all three global generators."""

    def __init__(self, count: int, side: int) -> None:
        self._side = side
        self._pixels = torch.randint(256, (count, 3, side, side), dtype=torch.uint8)
        self._mean, self._spread = torch.full((3, 1, 1), 0.5), torch.full((3, 1, 1), 0.25)

    def __len__(self) -> int:
        return len(self._pixels)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        top, left = torch.randint(9, (2,)).tolist()
        padded = torch.nn.functional.pad(self._pixels[index], (4, 4, 4, 4))
        image = padded[:, top : top + self._side, left : left + self._side]
        if random.random() < 0.5:
            image = image.flip(2)
        image = (image.float() / 255 * random.uniform(0.6, 1.4)).clamp(0, 1)
        image = (image - self._mean) / self._spread
        top, left = np.random.randint(24, size=2)
        image[:, top : top + 8, left : left + 8] = 0
        return image, index % 10


class _Indices(Dataset[int]):
    """Counts the samples that this process loads."""

    def __init__(self, length: int) -> None:
        self._length, self.loaded = length, 0

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> int:
        self.loaded += 1
        return index


def _time_through(batches: Iterable[Any]) -> float:
    return timed(lambda: collections.deque(batches, maxlen=0))


def _bare_and_ours(setting: Setting, loader: DataLoader[Any]) -> tuple[float, float]:
    def bare() -> float:
        return _time_through(loader)

    def ours() -> float:
        with waypost.Run(setting.folder / "throughput") as run:
            run.track(batches=(tracked := waypost.Batches(loader, epochs=1)))
            return _time_through(tracked)

    # The difference is small beside the noise, so this takes more rounds than other sections.
    times = medians({"bare": bare, "Batches": ours}, 10 * setting.rounds, CLAIM_BYTES)
    return times["bare"], times["Batches"]


def _throughput(setting: Setting, workers: int, count: int, side: int) -> Row:
    loader = DataLoader(_Images(count, side), BATCH_SIZE, shuffle=True, num_workers=workers)
    bare, ours = _bare_and_ours(setting, loader)
    result = f"{ms(ours)} against {ms(bare)} for the bare loader: {ours / bare - 1:+.1%}"
    return Row(
        f"Augmented images of {side} pixels, {workers} workers",
        result,
        "under 2%",
        ours / bare < 1.02,
    )


def _fixed_cost(setting: Setting, workers: int) -> Row:
    loader = DataLoader(_Indices(IMAGES), shuffle=True, num_workers=workers, collate_fn=sum)
    bare, ours = (seconds / IMAGES for seconds in _bare_and_ours(setting, loader))
    result = f"{ms(ours)} against {ms(bare)} for the bare loader: {(ours - bare) * 1e6:+.0f} µs"
    return Row(f"Fixed cost of a batch, {workers} workers", result)


def _late_resume(setting: Setting) -> Row:
    dataset = _Indices((SKIPPED + 100) * BATCH_SIZE)
    make = functools.partial(waypost.Batches, DataLoader(dataset, BATCH_SIZE, shuffle=True))
    with waypost.Run(setting.folder / "resume") as run:
        run.track(batches=(saved := make()))
        saved.load_state_dict(saved.state_dict() | {"batch": SKIPPED - 1})
        next(saved)
        run.save(SKIPPED)

    def resume() -> float:
        dataset.loaded = 0
        with waypost.Run(setting.folder / "resume") as run:
            run.track(batches=(resumed := make()))
            return timed(lambda: (run.resume(), next(resumed)))

    (seconds,) = medians({"resume": resume}, setting.rounds, CLAIM_BYTES).values()
    extra = dataset.loaded - BATCH_SIZE
    result = f"{ms(seconds)}, and {extra} skipped samples loaded"
    return Row(f"Resume at batch {SKIPPED:,}", result, "none loaded", extra == 0)


def batches(setting: Setting) -> list[Row]:
    sizes = ((IMAGES, 32), (IMAGES // 8, 224))
    rows = [_throughput(setting, workers, *size) for size in sizes for workers in (0, 2)]
    rows += [_fixed_cost(setting, workers) for workers in (0, 2)]
    return [*rows, _late_resume(setting)]
