"""A disk that will fill up is foretold, and one that is full can be resumed from and cleared."""

import contextlib
import re
import subprocess

import numpy as np
import pytest

import waypost
from support import cli, steps
from support.advice import error_of, paste, warning_of
from support.operations import RUNS
from waypost import Best, Last

SAVE_BYTES = 1_000_000


@pytest.fixture(params=["tmpfs", "ext4"])
def disk(request, mount, tmp_path):
    if request.param == "tmpfs":
        yield mount("tmpfs", "size=12m")
        return
    image, point = tmp_path / "image", tmp_path / "disk"
    point.mkdir()
    subprocess.run(["mkfs.ext4", "-q", "-m0", "-b4096", "-O^has_journal", image, "13m"], check=True)
    if subprocess.run(["mount", "-o", "loop", image, point], capture_output=True).returncode:
        pytest.skip("mounting an image needs root and a loop device")
    assert point.is_mount()
    yield point
    subprocess.run(["umount", "--lazy", point], check=True)


def fill(disk):
    for number in range(3):  # ext4 gives back what it had set aside, once a file is synced.
        with contextlib.suppress(OSError), open(disk / f"log{number}", "wb", 0) as log:
            while log.write(bytes(4096)):
                pass
        subprocess.run(["sync", "-f", disk], check=True)


@contextlib.contextmanager
def running(folder, kind=waypost.Run, **options):
    with kind(folder, **options) as run:
        run.track(
            model=np.zeros(SAVE_BYTES // 4, np.uint8), rest=np.zeros(SAVE_BYTES * 3 // 4, np.uint8)
        )
        yield run


def test_the_first_save_warns_once_if_what_the_rules_keep_cannot_fit(mount):
    disk = mount("tmpfs", "size=12m")
    with running(disk / "a", keep=[Last(4), Best(9, "loss", "min")]) as run:
        warning = warning_of("cannot fit", lambda: run.save(1, {"loss": 1}).wait())
        assert re.search(r"needs up to 14\.. MB and has room for 12\.. MB", warning)
        run.save(2, {"loss": 1}).wait()
    for _ in range(2):  # What the run has already is part of what it will keep.
        with running(disk / "b", keep=[Last(4), Best(9, "loss", "min", only=["model"])]) as run:
            run.resume()
            for step in range(run.step + 1, run.step + 9):
                run.save(step, {"loss": step}).wait()


def test_a_state_that_grows_after_the_first_save_is_foretold_too(mount):
    with running(mount("tmpfs", "size=12m") / "run", keep=[Last(5)]) as run:
        run.save(0).wait()
        warning_of(
            "cannot fit", lambda: run.save(1, state={"moments": bytes(2 * SAVE_BYTES)}).wait()
        )


@pytest.mark.parametrize("kind", RUNS.values(), ids=RUNS)
def test_a_full_disks_run_resumes_and_the_error_gives_the_command_that_makes_room(disk, kind):
    folder = disk / "it's a run"
    with running(folder, kind, keep=[Last(6), Best(1, "val loss", "min")]) as run:
        for step in range(1, 9):
            run.save(step, {"val loss": step})
    fill(disk)
    with (
        pytest.warns(UserWarning, match="saves will fail for now|cannot fit"),
        running(folder, kind, keep=[Last(6), Best(2, "val loss", "min")]) as run,
    ):
        assert run.resume().step == 8
        with pytest.raises(OSError) as caught:
            run.save(9, {"val loss": 9}).wait()
        paste(re.search(r"waypost prune .*", str(caught.value))[0])
        assert steps(run) == [1, 3, 6, 7, 8]
        run.save(9, {"val loss": 9}).wait()
    assert "Best(2, val loss, min)" in cli("ls", folder).stdout


def test_when_pruning_would_free_nothing_the_error_says_so(mount):
    disk = mount("tmpfs", "size=12m")
    with running(disk / "run") as run:
        run.save(1).wait()
        fill(disk)
        error_of(OSError, "pruning this run would free none", run.save, 2, wait=True)
        (disk / "log0").unlink()
        run.save(2, wait=True)


def test_new_rules_reach_prune_although_the_disk_is_full(disk):
    with running(disk / "run", keep=[Last(3), Best(1, "a metric with a long name", "min")]) as run:
        for step in (1, 2, 3):
            run.save(step, {"a metric with a long name": step})
    fill(disk)
    warning_of("saves will fail", lambda: waypost.Run(disk / "run", keep=Last(1)).close())
    cli("prune", disk / "run")
    assert steps(waypost.open(disk / "run")) == [3]


def test_milestones_are_thinned_out_before_they_are_given_up(mount):
    disk = mount("tmpfs", "size=12m")
    with running(disk / "run", keep=[waypost.Every(1)]) as run:
        for step in range(8):
            run.save(step).wait()
        fill(disk)
        paste(
            re.search("waypost prune .*", error_of(OSError, "4 of|3 of", run.save, 8, wait=True))[0]
        )
        assert steps(run) == [0, 2, 4, 6, 7]
