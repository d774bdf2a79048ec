"""Whether a mirrored save, a report and following cost more after many saves."""

import functools
import json
import zlib
from collections.abc import Callable
from pathlib import Path

import numpy as np

import waypost
from harness import Row, Setting, medians, timed

LENGTHS = (1_000, 100_000)
BATCH = 32


def _fill_history(folder: Path, saves: int) -> None:
    """Writes the journal's lines for retired saves, since making them would take minutes."""
    with waypost.Run(folder) as run:
        run.save(0, {"loss": 1})
    journal = folder / ".waypost" / "journal"
    event = json.loads(journal.read_text().partition(" ")[2])
    with journal.open("a") as file:
        for number in range(2, saves):
            event["saved"].update(commit=number, step=number, name=f"step-{number:08d}.pt")
            text = json.dumps(event)
            file.write(f"{zlib.crc32(text.encode()):08x} {text}\n")


class _Job:
    """A mirrored run, and an evaluator's view of it. Each timer gives seconds for one call."""

    def __init__(self, folder: Path, saves: int) -> None:
        _fill_history(folder / "run", saves)
        self.run = waypost.Run(folder / "run", keep=waypost.Last(2), mirror=folder / "mirror")
        self.run.track(weights=np.zeros(256, np.float32))
        self._step = saves
        self._save_and_upload()
        self._view = waypost.open(folder / "run")

    def _save_and_upload(self) -> None:
        self._step += 1
        self.run.save(self._step, wait=True)
        assert self.run._mirror is not None
        self.run._mirror.drain(None)

    def save(self) -> float:
        return sum(timed(self._save_and_upload) for _ in range(BATCH)) / BATCH

    def report(self) -> float:
        report = functools.partial(self._view.report, self._step, {"late": 1})
        return sum(timed(report) for _ in range(BATCH)) / BATCH

    def follow(self) -> float:
        follower = self._view.follow()
        while next(follower).step < self._step:
            pass
        seconds = 0.0
        for _ in range(BATCH):
            self._save_and_upload()
            seconds += timed(lambda: next(follower))
        return seconds / BATCH


def history(setting: Setting) -> list[Row]:
    jobs = {f"{saves:,} saves": _Job(setting.folder / str(saves), saves) for saves in LENGTHS}
    timers: dict[str, Callable[[_Job], float]] = {
        "A save of 1 kB, until a mirror on the same disk has it": _Job.save,
        "`report`": _Job.report,
        "The next checkpoint from `follow`": _Job.follow,
    }
    rows = []
    for measure, timer in timers.items():
        peers = {name: functools.partial(timer, job) for name, job in jobs.items()}
        (few, before), (many, after) = medians(peers, setting.rounds, 16 << 20).items()
        result = f"{before * 1e3:.2f} ms after {few}, {after * 1e3:.2f} after {many}"
        ratio = after / before
        rows.append(Row(measure, f"{result}: {ratio:.2f}x", "within 1.5x", ratio <= 1.5))
    for job in jobs.values():
        job.run.close()
    return rows
