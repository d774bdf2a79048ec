"""Kills and power cuts at random instants.

WAYPOST_KILLS and WAYPOST_POWER_CUTS set how many each test makes; `-s` shows where they landed.
"""

import collections
import copy
import itertools
import multiprocessing
import os
import random
import shutil
import signal
import time

import numpy as np
import pytest

import waypost
from support.faults import Ext4Image, child, in_child, weaken
from support.jobs import JOBS, advance, assert_tidy, check, leftovers

KILLS = int(os.environ.get("WAYPOST_KILLS", "6"))
POWER_CUTS = int(os.environ.get("WAYPOST_POWER_CUTS", "4"))
ROUNDS_IN_A_FOLDER = 10  # A first save, which makes the folders, has dangers of its own.

pytestmark = pytest.mark.timeout(300 + 3 * max(KILLS, POWER_CUTS))


@pytest.fixture
def image(tmp_path):
    made = Ext4Image(tmp_path)
    yield made
    made.remove()


class Crashes:
    """Runs a job in one process after another, and ends each in the middle of its work."""

    def __init__(self, job, image=None, weak=False):
        self.job, self.image, self.weak = job, image, weak
        self.chance = random.Random(0)
        self.tally = collections.Counter()
        # Shared with the children.
        self.begun, self.acknowledged = (multiprocessing.RawValue("q") for _ in range(2))
        self.save_s = multiprocessing.RawValue("d", 0.005)
        self.power_is_off = multiprocessing.RawValue("b")

    def _save_forever(self, folder, progress):
        if self.weak:
            weaken()
        progress.send("started")
        try:
            with self.job.open(folder) as (resumed, save):
                for step in itertools.count(resumed + 1):
                    self.begun.value, start = step, time.monotonic()
                    save(step)
                    self.acknowledged.value = step
                    self.save_s.value += (time.monotonic() - start - self.save_s.value) / 8
                    progress.send("saved")
        except Exception:
            if not self.power_is_off.value:
                raise
            signal.pause()

    def crash(self, folder, saves_first):
        """Returns the newest step that is found afterwards."""
        listener, progress = multiprocessing.Pipe(duplex=False)
        self.begun.value = self.power_is_off.value = 0
        with listener, child(self._save_forever, folder, progress) as process:
            progress.close()
            for _ in range(1 + saves_first):
                listener.recv()
            time.sleep(self.chance.uniform(0, 2 * self.save_s.value))
            if self.image:
                # Read first, since no process hears of anything after a real cut.
                acknowledged, begun = self.acknowledged.value, self.begun.value
                self.power_is_off.value = 1
                self.image.cut_power()
        assert process.exitcode == -signal.SIGKILL
        if self.image:
            self.image.reboot()
        else:
            acknowledged, begun = self.acknowledged.value, self.begun.value
        newest = check(self.job, folder, acknowledged)
        assert newest <= max(self.begun.value, self.acknowledged.value)
        self.tally["crashes"] += 1
        self.tally["in a save"] += begun > acknowledged
        self.tally["in opening"] += begun == 0
        self.tally["left files behind"] += bool(leftovers(folder))
        self.acknowledged.value = newest  # What has been seen must not go either.
        return newest

    def _save_once(self, folder):
        if self.weak:
            weaken()
        advance(self.job, folder)

    def repeat(self, root, rounds):
        folder = root / "runs" / "first"
        for number in range(rounds):
            if number > 0 and number % ROUNDS_IN_A_FOLDER == 0:
                shutil.rmtree(folder.parent)
                folder, self.acknowledged.value = root / f"runs-{number}" / "next", 0
            newest = self.crash(folder, self.chance.randrange(4))
            if number % 4 == 3:  # Once more, while it recovers from that.
                newest = self.crash(folder, 0)
            in_child(self._save_once, folder)
            assert_tidy(self.job, folder, newest + 1, links=not self.weak)
            self.acknowledged.value = newest + 1
        print(dict(self.tally))


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_no_kill_loses_an_acknowledged_save(tmp_path, job):
    Crashes(job).repeat(tmp_path, KILLS)


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_no_power_cut_loses_an_acknowledged_save(image, job):
    Crashes(job, image).repeat(image.root, POWER_CUTS)


def test_kills_lose_nothing_without_links_or_locks(tmp_path):
    Crashes(JOBS["Run"], weak=True).repeat(tmp_path, KILLS)


def test_power_cuts_lose_nothing_without_links_or_locks(image):
    Crashes(JOBS["Run"], image, weak=True).repeat(image.root, POWER_CUTS)


@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
def test_a_save_outlasts_a_power_cut_right_after_it(image, job):
    folder = image.root / "new" / "folders"
    for step in (1, 2, 3):
        in_child(advance, job, folder)
        image.cut_power()
        image.reboot()
        assert check(job, folder, step) == step


def test_a_retired_checkpoint_does_not_come_back_with_its_blocks_reused(image):
    """In writeback mode, ext4 hands out a removed file's blocks before the removal is durable."""
    folder = image.root / "run"
    with waypost.Run(folder, keep=[waypost.Last(1)]) as run:
        run.track(array=np.ones(32 << 20, np.uint8))
        run.save(1).wait()
        image.overwrite_free_blocks("before", spare_mib=40)
        run.save(2).wait()
    image.overwrite_free_blocks("after", spare_mib=8)
    image.cut_power()
    image.reboot()
    assert [file.name for file in folder.glob("step-*") if not waypost.verify(file).ok] == []


def test_a_power_cut_does_lose_what_was_not_synced(image):
    """Otherwise the tests above would prove nothing."""
    data = b"x" * 100_000
    (image.root / "named").write_bytes(data)
    with open(image.root / "synced", "wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    (image.root / "synced").rename(image.root / "renamed")
    image.cut_power()
    image.reboot()
    assert (image.root / "synced").read_bytes() == data and not (image.root / "renamed").exists()
    assert (image.root / "named").read_bytes() != data


def test_a_power_cut_is_refused_unless_the_backing_file_and_the_mount_point_match(image):
    (image.root / "inner").mkdir()
    for name, wrong in (("file", image.file.with_name("other")), ("root", image.root / "inner")):
        mistaken = copy.copy(image)
        setattr(mistaken, name, wrong)
        with pytest.raises(RuntimeError, match="is not"):
            mistaken.cut_power()
    (image.root / "still works").touch()
