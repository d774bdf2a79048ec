"""File systems that are full, remote, or that lack direct I/O, links, locks or renaming."""

import errno
import functools
import itertools
import os
import shutil
import warnings

import pytest

import waypost
from support import cli_json, mounts, steps
from support.faults import LINKS, LOCKS, RENAMES, in_child, refuse, weaken
from support.jobs import (
    JOBS,
    advance,
    assert_exact,
    assert_tidy,
    best_steps,
    check,
    leftovers,
    load,
    weights,
)
from support.shapes import SHAPES, DistributedFolders

each_job = pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
each_shape = pytest.mark.parametrize("shape", SHAPES)
RUN = JOBS["Run"]
WORKING_MOUNTS = {
    "bindfs": mounts.bindfs,
    "sshfs": mounts.sshfs,
    "rclone": functools.partial(mounts.rclone, cache_mode="writes"),
}


def use_up_bytes(filler, spare_pages):
    free = os.statvfs(filler)
    with open(filler / "bytes", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, (free.f_bavail - spare_pages) * free.f_frsize)


def use_up_inodes(filler, spare):
    for number in range(os.statvfs(filler).f_favail - spare):
        (filler / str(number)).touch()


@each_job
@pytest.mark.parametrize("use_up", [use_up_bytes, use_up_inodes])
@pytest.mark.parametrize("opened", ["before", "after"])
@pytest.mark.filterwarnings("ignore:.*No space left")
def test_however_little_room_is_left_nothing_is_lost(mount, job, use_up, opened):
    """Leaves ever more room, so that each thing that a save creates is once the one too many."""
    root = mount("tmpfs", "size=16m,nr_inodes=64")
    folder, filler = root / "run", root / "filler"
    failures = 0
    for spare in itertools.count():
        advance(job, folder, 3)
        filler.mkdir()
        acknowledged = 3
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            try:
                if opened == "after":
                    use_up(filler, spare)
                with job.open(folder) as (_, save):
                    if opened == "before":
                        use_up(filler, spare)
                    save(4)
                    acknowledged = 4
            except OSError as error:
                assert error.errno == errno.ENOSPC and str(folder) in error.filename
                failures += 1
        assert all("No space left" in str(each.message) for each in warned)
        newest = check(job, folder, acknowledged)
        assert newest == acknowledged and not leftovers(folder)
        shutil.rmtree(filler)
        advance(job, folder)
        assert_tidy(job, folder, newest + 1)
        shutil.rmtree(folder)
        if acknowledged == 4 and not warned:
            break
    assert failures > 0


@each_job
def test_without_direct_io_every_size_is_exact(mount, job):
    folder = mount("ramfs") / "run"
    with pytest.raises(OSError, match="Invalid argument"):
        os.open(folder.parent / "probe", os.O_CREAT | os.O_WRONLY | os.O_DIRECT)
    for step in range(1, 9):
        advance(job, folder)
        assert_tidy(job, folder, step)


@each_job
def test_the_poorest_file_system_keeps_the_same_checkpoints(folder, job):
    def work():
        weaken()
        for step in (3, 6):
            advance(job, folder, 3)
            assert_tidy(job, folder, step, links=False)

    in_child(work)


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EPERM, errno.EOPNOTSUPP])
def test_without_links_best_is_a_copy_and_both_still_resolve(folder, code):
    def work():
        refuse(LINKS, code)
        advance(RUN, folder, 6)
        (best,) = best_steps(6, 1)
        assert not (folder / "best.pt").is_symlink()
        assert_exact(load(folder / "best.pt")["state"]["weights"], best)
        view = waypost.open(folder)
        assert (view.best.step, view.latest.step) == (best, 6)
        for choice in ("best", "latest"):
            cli_json("pin", folder, choice)
        assert {each.step for each in view.checkpoints if each.pinned} == {best, 6}

    in_child(work)
    advance(RUN, folder)  # Where links work again, they come back.
    assert (folder / "best.pt").is_symlink() and load(folder / "latest.pt")["step"] == 7


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, 524, 0])
def test_without_locks_it_warns_once_and_two_writers_never_overwrite(folder, code):
    def intrude():
        with pytest.raises(waypost.BusyError, match=f"process {os.getppid()} on"):
            waypost.Run(folder)
        for file in [folder / ".waypost" / "writer", *(folder / ".waypost" / "claims").iterdir()]:
            file.unlink()  # Now it is as if the first writer had been taken for dead.
        with pytest.warns(UserWarning, match="locks do not work"), waypost.Run(folder) as run:
            run.save(2, state={"by": "second"})

    def work():
        refuse(LOCKS, code)
        warns = pytest.warns(UserWarning, match="locks do not work")
        with warns as warned, waypost.Run(folder) as run:
            run.save(1, state={"by": "first"}).wait()
            in_child(intrude)
            with pytest.raises(OSError, match="another job has opened this run"):
                run.save(2, state={"by": "first"}).wait()
        assert len(warned) == 1

    in_child(work)
    saved = [each.load() for each in waypost.open(folder).checkpoints]
    found = sorted((each["step"], each["by"]) for each in saved)
    assert found == [(1, "first"), (2, "second")]


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.EPERM, errno.EXDEV])
def test_without_renaming_a_run_is_refused_at_once_and_a_file_stays_whole(folder, path, code):
    def work():
        refuse(RENAMES, code)
        with pytest.raises(OSError, match="cannot sync and rename"):
            waypost.Run(folder)
        with pytest.raises(OSError, match="could not rename.*save to a local disk"):
            waypost.save("new", path)

    with waypost.Run(folder) as run:
        run.save(1)
    waypost.save("old", path)
    in_child(work)
    assert waypost.load(path) == "old" and steps(waypost.open(folder)) == [1]
    assert not leftovers(path.parent)


@pytest.fixture(params=WORKING_MOUNTS)
def remote(request, tmp_path):
    with WORKING_MOUNTS[request.param](tmp_path / "server", tmp_path / "mount") as point:
        yield point / "run"


@each_job
@pytest.mark.filterwarnings("ignore:.*some time after its save")
def test_on_a_real_mount_every_size_is_exact(remote, job, request):
    for step in (4, 8):
        advance(job, remote, 4)
        assert_tidy(job, remote, step, links="rclone" not in request.node.name)


@each_shape
@pytest.mark.filterwarnings("ignore:.*some time after its save")
def test_on_a_real_mount_every_shape_works_or_is_refused_at_once(remote, shape, request):
    job = shape(remote)
    if shape is DistributedFolders and "rclone" in request.node.name:
        with pytest.raises(OSError, match="folder that was just renamed.*as its mirror"):
            job.open([waypost.Last(2)])
        assert os.listdir(remote) == [".waypost"]
        return
    with job.running([waypost.Last(2)]):
        names = [job.save(step, step, {}) for step in range(1, 5)]
    left = [name for name in names if any((remote / key).exists() for key in job.keys(name))]
    assert left == names[-2:]
    assert not [path for path in leftovers(remote) if "probe" in path.name or "txn" in path.name]
    job = shape(remote)
    with job.running([waypost.Last(2)]):
        assert job.resume() == (names[-1], 4)


def test_rclone_without_a_write_cache_is_refused_with_a_remedy(tmp_path):
    with mounts.rclone(tmp_path / "server", tmp_path / "mount", "off") as point:
        for shape in SHAPES:
            job = shape(point / "run")
            with pytest.raises(OSError, match="out of order.*add --vfs-cache-mode writes"):
                job.open([waypost.Last(1)])
                job.save(1, 1, {})  # A compat class takes its folder only now.
        with pytest.raises(OSError, match="save to a local disk, and copy the file"):
            waypost.save(weights(1), point / "run" / "file.pt")
        waypost.save(weights(1), tmp_path / "file.pt")
        shutil.copyfile(tmp_path / "file.pt", point / "run" / "file.pt")
        assert os.listdir(point / "run") == ["file.pt"]
    assert_exact(load(tmp_path / "server" / "run" / "file.pt"), 1)


@each_job
@pytest.mark.parametrize(
    ("mounting", "remedy"),
    [
        (WORKING_MOUNTS["rclone"], "keep rclone running"),
        (lambda *folders: mounts.bindfs(*folders, "subtype=drive"), "flush_and_unmount"),
    ],
    ids=["rclone", "drive"],
)
def test_a_mount_that_uploads_later_is_warned_of_once(tmp_path, job, mounting, remedy):
    with mounting(tmp_path / "server", tmp_path / "mount") as point, pytest.warns() as warned:
        advance(job, point / "run", 2)
        advance(job, point / "run")
    (message,) = [str(each.message) for each in warned if "can upload" in str(each.message)]
    assert remedy in message


def test_a_save_that_fills_the_disk_behind_sshfs_fails_and_the_run_still_resumes(mount, tmp_path):
    server = mount("tmpfs", "size=4m")
    with mounts.sshfs(server, tmp_path / "mount") as point:
        advance(RUN, point / "run", 2)
        use_up_bytes(server, spare_pages=32)
        # The size is one whose last bytes fit, and whose direct writes do not.
        with pytest.raises(OSError) as raised:
            waypost.save(weights(1), point / "file.pt")
        assert raised.value.errno == errno.ENOSPC and not (server / "file.pt").exists()
        (server / "bytes").unlink()
        use_up_bytes(server, spare_pages=0)
        with pytest.warns(UserWarning, match="No space left"), RUN.open(point / "run") as (step, _):
            assert step == 2


def test_a_save_whose_file_cannot_be_closed_is_not_acknowledged(folder, path):
    """gcsfuse uploads a file in `close`, and only there says that the upload failed."""

    def work():
        run = waypost.Run(folder)
        run.save(1).wait()
        refuse(["close"], errno.EIO)
        with pytest.raises(OSError, match="could not sync"):
            run.save(2).wait()
        with pytest.raises(OSError, match="could not sync"):
            waypost.save("new", path)

    waypost.save("old", path)
    in_child(work)
    assert waypost.load(path) == "old" and steps(waypost.open(folder)) == [1]
