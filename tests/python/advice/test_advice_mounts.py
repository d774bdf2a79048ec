"""The advice on a folder's file system works when it is followed once. The mounts are real."""

import contextlib
import fcntl
import re
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import waypost
from support import mounts, steps
from support.advice import error_of, warning_of
from support.faults import in_child
from waypost import Best, BusyError, Last, Run, compat, distributed


@pytest.fixture
def server(tmp_path):
    return tmp_path / "server"


@pytest.fixture
def point(tmp_path):
    return tmp_path / "point"


def advance(folder, kind=Run, **options):
    """Resumes and saves the next step. Returns how many saves the tracked tensor has seen."""
    with kind(folder, keep=Last(1), **options) as run:
        run.track(count=(count := torch.zeros(1)))
        run.resume()
        count += 1
        run.save(run.step + 1)
    return count.item()


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


# By what the folder cannot do: a mount, and the kind of run that needs it.
LACKING = {
    "write the parts of a file out of order": (lambda *both: mounts.rclone(*both, "off"), Run),
    "sync and rename files": (lambda *both: mounts.bindfs(*both, "rename-deny"), Run),
    "replace one file": (lambda *both: mounts.sshfs(*both, "-P posix-rename"), Run),
    "read the files in a folder": (lambda *both: mounts.rclone(*both, "writes"), distributed.Run),
}


@pytest.mark.parametrize("lack", LACKING)
@pytest.mark.filterwarnings("ignore:.*some time after its save")
def test_a_folder_that_is_refused_serves_as_the_mirror(tmp_path, server, point, lack):
    mounting, kind = LACKING[lack]
    with mounting(server, point):
        error_of(OSError, f"cannot {lack}.*name this one as its mirror", kind, point / "run")
        counts = [advance(tmp_path / machine, kind, mirror=point / "run") for machine in "ab"]
        assert counts == [1, 2] and steps(waypost.open(point / "run")) == [2]


@pytest.mark.parametrize("options", ["delete-deny", "delete-deny,rename-deny"])
def test_a_folder_that_removes_no_file_takes_copies(folder, server, point, options):
    with mounts.bindfs(server, point, options):
        advice = "if files cannot be removed here, copy the checkpoints from there"
        error_of(OSError, advice, Run, point / "run")
        advance(folder)
        copy = shutil.copy(waypost.open(folder).latest.path, point / "run")
        assert waypost.load(copy)["count"] == 1


def test_a_mirror_that_removes_no_file_gives_way_to_one_that_does(tmp_path, folder, server, point):
    with mounts.bindfs(server, point, "delete-deny"):
        error_of(OSError, "choose a folder that allows both", Run, folder, mirror=point / "run")
    assert [advance(each, mirror=server / "run") for each in (folder, tmp_path / "b")] == [1, 2]


def test_the_files_of_a_compat_class_load_once_they_are_copied(folder, server, point):
    def helper_in(place, model):
        helper = compat.Checkpoint(place)
        helper.add_model("net", model, torch.optim.SGD(model.parameters(), 0.1))
        return helper

    old, new = torch.nn.Linear(1, 1), torch.nn.Linear(1, 1)
    with mounts.bindfs(server, point, "rename-deny"):
        advice = "file system, and copy the checkpoints from there"
        error_of(OSError, advice, lambda: helper_in(point / "run", old).checkpoint("a"))
        helper_in(folder, old).checkpoint("a")
        for file in folder.glob("*.pth"):
            shutil.copy(file, point / "run")
        assert helper_in(point / "run", new).load("a")
    assert new.weight == old.weight


def test_rclone_takes_a_run_with_the_advised_cache_and_uploads_it_in_time(server, point):
    with mounts.rclone(server, point, "off"):
        message = error_of(OSError, "if rclone mounts it", Run, point / "run")
    mode = re.search(r"add --vfs-cache-mode (\w+)", message)[1]
    with mounts.rclone(server, point, mode, "--vfs-write-back=200ms"):
        warning_of("keep rclone running until it has uploaded everything", advance, point / "run")

        def has_arrived(name):
            there = server / "run" / name
            return there.exists() and there.read_bytes() == (point / "run" / name).read_bytes()

        eventually(lambda: all(map(has_arrived, ["step-00000001.pt", ".waypost/journal"])))
    assert advance(server / "run") == 2


def test_a_checkpoint_that_cannot_be_held_is_pinned_where_it_can_be_written(server, point):
    def hold():
        with waypost.open(point / "run").hold(1):
            pass

    with Run(server / "run", keep=Last(1)) as run, mounts.bindfs(server, point, "ro"):
        run.save(1, wait=True)
        warning_of("pin it where the folder can be written", hold)
        waypost.open(server / "run").pin(1)
        run.save(2, wait=True)
        assert waypost.load(point / "run" / "step-00000001.pt")["step"] == 1


def test_a_report_counts_at_once_on_a_file_system_that_is_no_bucket(server, point):
    def report(step):
        waypost.open(point / "run").report(step, {"loss": -step})

    with Run(server / "run", keep=[Last(1), Best(1, "loss", "min")]) as run:
        run.save(1, {"loss": 0}, wait=True)
        with mounts.bindfs(server, point, "subtype=s3fs"):
            warning_of("use a network file system", report, 1)
        run.save(2, wait=True)
        with mounts.sshfs(server, point):
            report(2)
        run.save(3, {"loss": 1}, wait=True)
        assert (steps(run), run.best.step) == ([2, 3], 2)


def take_claims_away(folder):
    """Does what another machine does once it has taken their process for dead."""
    claims = list((folder / ".waypost" / "claims").iterdir())
    assert claims
    for claim in claims:
        claim.unlink()


def test_a_job_that_was_replaced_saves_to_another_folder(tmp_path, server, point):
    weights = torch.ones(2)
    with mounts.bindfs(server, point), Run(point / "run") as run:
        run.track(weights=weights)
        run.save(1, wait=True)
        take_claims_away(server / "run")
        in_child(lambda: Run(server / "run").save(2, wait=True))
        error_of(OSError, "or save to another folder", run.save, 3, wait=True)
        with Run(tmp_path / "another") as other:
            other.track(weights=weights)
            assert other.save(3).wait().load()["weights"].tolist() == [1, 1]
    assert steps(waypost.open(server / "run")) == [1, 2]


@contextlib.contextmanager
def stalling(file):
    """Holds up whoever opens the file to write. Yields a test for whether somebody waits."""
    with open(file) as leased:
        fcntl.fcntl(leased, fcntl.F_SETSIG, signal.SIGURG)  # Unlike SIGIO, it kills nobody.
        fcntl.fcntl(leased, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        yield lambda: fcntl.fcntl(leased, fcntl.F_GETLEASE) == fcntl.F_UNLCK


def test_a_pin_that_stalled_is_made_at_the_next_try(server, point):
    advance(server / "run")
    waypost.open(server / "run").pin(1)
    (marker,) = (server / "run" / ".waypost" / "pins").iterdir()
    waypost.open(server / "run").unpin(1)
    marker.touch()
    with mounts.bindfs(server, point), ThreadPoolExecutor() as pool:
        view = waypost.open(point / "run")
        with stalling(marker) as is_waiting:
            pinning = pool.submit(view.pin, 1)
            eventually(lambda: is_waiting() or pinning.done())
            take_claims_away(server / "run")
        error_of(BusyError, "another went ahead; try again", pinning.result)
        view.pin(1)
    advance(server / "run")
    assert steps(waypost.open(server / "run")) == [1, 2]
