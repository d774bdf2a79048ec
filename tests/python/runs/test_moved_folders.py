"""A writer whose path has come to name another folder fails, and touches nothing there."""

import shutil

import pytest
import torch

import waypost
from support import run_python, steps
from waypost import Last, compat, distributed

NEW_JOB = """
import sys, waypost
with waypost.Run(sys.argv[1]) as run:
    run.save(1, {"loss": 5})
    run.save(2)
"""


def move(link):
    link.resolve().rename(link.with_name("moved"))
    link.resolve().mkdir()


def delete(link):
    shutil.rmtree(link.resolve())
    link.resolve().mkdir()


def empty(link):
    for each in link.iterdir():
        shutil.rmtree(each) if each.is_dir() and not each.is_symlink() else each.unlink()


def relink(link):
    link.with_name("other").mkdir()
    link.unlink()
    link.symlink_to("other")


def contents(folder):
    return {each: each.is_file() and each.read_bytes() for each in folder.rglob("*")}


@pytest.mark.parametrize("kind", [waypost.Run, distributed.Run])
@pytest.mark.parametrize("replace", [move, delete, empty, relink])
def test_a_writer_does_not_enter_the_run_that_took_its_place(tmp_path, folder, kind, replace):
    link = tmp_path / "link"
    folder.mkdir()
    link.symlink_to(folder)
    with kind(link, keep=Last(1)) as old:
        old.track(w=torch.ones(2))
        old.save(1, wait=True)
        replace(link)
        run_python(NEW_JOB, link)
        before = contents(link.resolve())
        for call in (
            lambda: old.save(9, wait=True),
            lambda: old.report(1, {"loss": 0}),
            lambda: old.pin(1),
            old.resume,
        ):
            with pytest.raises(OSError, match="moved, deleted or replaced"):
                call()
    assert contents(link.resolve()) == before


def test_a_moved_run_goes_on_once_it_is_opened_where_it_is(tmp_path, folder):
    old = waypost.Run(folder)
    old.save(1, wait=True)
    moved = folder.rename(tmp_path / "moved")
    with pytest.raises(FileNotFoundError, match="open the run again"):
        old.save(2).wait()
    with waypost.Run(moved) as run:
        run.save(2, wait=True)
        assert steps(run) == [1, 2]
    assert not folder.exists()


@pytest.mark.filterwarnings("ignore:.*falling behind")
def test_the_new_run_does_not_reach_the_old_writers_mirror(tmp_path, folder):
    mirror = tmp_path / "mirror"
    old = waypost.Run(folder, mirror=mirror)
    folder.rename(tmp_path / "moved")
    run_python(NEW_JOB, folder)
    with pytest.raises(OSError, match="moved, deleted or replaced"):
        old.close()
    assert not list(mirror.glob("step-*"))


def test_a_deleted_lock_file_does_not_stop_its_writer(folder):
    with waypost.Run(folder, keep=Last(1)) as run:
        run.save(1, wait=True)
        (folder / ".waypost" / "locks").unlink()
        for step in (2, 3, 4):
            run.save(step, wait=True)
        assert steps(run) == [4]


def test_a_compat_class_does_not_enter_the_run_that_took_its_place(tmp_path, folder):
    link, model = tmp_path / "link", torch.nn.Linear(1, 1)
    folder.mkdir()
    link.symlink_to(folder)
    old = compat.CheckpointManager(link, keep=1)
    old.save(model, None, 5, step=1)
    relink(link)
    for step in (1, 2):
        compat.CheckpointManager(link).save(model, None, step, step=step)
    before = contents(link.resolve())
    for _ in range(2):
        with pytest.raises(OSError, match="moved, deleted or replaced"):
            old.save(model, None, 0, step=2)
    assert contents(link.resolve()) == before
