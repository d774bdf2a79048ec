"""Each rank moves its own file to and from the mirror, and rank 0 steps in for one that cannot."""

import errno
import os
import signal
import threading
import warnings

import pytest
import torch
import torch.distributed as dist

import waypost
from support import assert_same, cli, steps
from support.mounts import bindfs
from support.ranks import on_ranks
from waypost._mirror.bucket import Bucket
from waypost.distributed import Run

RANK_0S = [".metadata", "__0_0.distcp", ".waypost-record"]


def weights(step=0):
    return {name: torch.full((5000,), float(step)) for name in "abc"}


def keys(step, *names):
    return {f"step-{step:08d}/{name}" for name in names}


def own(rank, *all_steps):
    names = RANK_0S if rank == 0 else [f"__{rank}_0.distcp"]
    return {key for step in all_steps for key in keys(step, *names)}


def watch_transfers(before_put=lambda key: None):
    """For a forked rank. Returns the keys that this process has uploaded, and has downloaded."""
    uploaded, downloaded, put, get = set(), set(), Bucket.put, Bucket.get

    def noted_put(bucket, source, key, before):
        before_put(key)
        put(bucket, source, key, before)
        uploaded.add(key)

    def noted_get(bucket, key, target):
        get(bucket, key, target)
        downloaded.add(key)

    Bucket.put, Bucket.get = noted_put, noted_get
    return uploaded, downloaded


def save(run, *all_steps):
    for step in all_steps:
        run.save(step, wait=True)


def assert_whole(mirror, all_steps):
    assert steps(waypost.open(mirror)) == all_steps
    cli("verify", mirror)
    assert not [*mirror.glob(".waypost/unsettled/*"), *mirror.glob(".waypost/incoming/*")]


def test_each_rank_moves_its_own_file_through_mounts_that_remember_absences(tmp_path):
    def job(rank):
        uploaded, downloaded = watch_transfers()
        folder, mirror = mounts[rank] / "run", mounts[rank] / "mirror"
        for key in own(0, 1, 2) | own(1, 1, 2):
            assert not (folder / key).exists() and not (mirror / key).exists()
        dist.barrier()
        with Run(folder, keep=keep) as run:  # This leaves a backlog.
            run.track(weights=weights(1))
            save(run, 1)
        with Run(folder, keep=keep, mirror=mirror) as run:
            run.track(weights=weights(2))
            run.resume(skip=["weights"])
            run.save(2)
        assert (uploaded, downloaded) == (own(rank, 1, 2), set())

        with Run(mounts[rank] / "empty", keep=keep, mirror=mirror) as run:
            run.track(weights=(state := weights()))
            assert run.resume().step == 2
        assert_same(state, weights(2))
        assert downloaded == own(rank, 2)

        downloaded.clear()
        with Run(mounts[rank] / "empty", keep=keep, mirror=mirror) as run:
            run.track(weights=weights())
            run.resume()
            run.save(3)
        assert downloaded == own(rank, 2)  # It was verified, before step 1 was retired.

    server, keep = tmp_path / "server", waypost.Last(2)
    with bindfs(server, tmp_path / "a") as first, bindfs(server, tmp_path / "b") as second:
        mounts = [first, second]
        on_ranks(2, job)
    assert_whole(server / "mirror", [2, 3])
    assert not list(server.glob("*/.mirror*"))


def test_fewer_ranks_share_out_the_files_of_more(tmp_path):
    def write(rank):
        with Run(tmp_path / "run") as run:
            run.track(weights=weights(1))
            save(run, 1)

    def move(rank):
        moved = watch_transfers()
        with Run(tmp_path / "run", mirror=tmp_path / "mirror") as run:
            run.track(weights=weights())
            run.resume(skip=["rng"])
        with Run(tmp_path / "empty", mirror=tmp_path / "mirror") as run:
            run.track(weights=(state := weights()))
            run.resume(skip=["rng"])
        assert_same(state, weights(1))
        return moved

    on_ranks(4, write)
    for rank, moved in enumerate(on_ranks(2, move)):
        assert moved == (own(rank, 1) | own(rank + 2, 1),) * 2


def test_rank_0_steps_in_for_ranks_that_fail_lack_the_mirror_or_have_another(tmp_path):
    def job(rank):
        def fail(key):
            if rank == 1:
                raise OSError(errno.ENETUNREACH, "no route to the store")

        uploaded, _ = watch_transfers(fail)
        mirror = {2: None, 3: tmp_path / "another"}.get(rank, tmp_path / "mirror")
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            with Run(tmp_path / "run", mirror=mirror) as run:
                run.track(weights=weights())
                save(run, 1, 2)
        return uploaded, [str(each.message) for each in caught]

    (uploaded, (warning,)), *others = on_ranks(4, job)
    assert uploaded == {key for rank in range(4) for key in own(rank, 1, 2)}
    assert "the files of rank 1, rank 3" in warning and "no route to the store" in warning
    assert others == [(set(), [])] * 3
    assert_whole(tmp_path / "mirror", [1, 2])
    assert not (tmp_path / "another").exists()


def test_a_rank_that_dies_or_hangs_in_an_upload_holds_nothing_up(tmp_path):
    def job(rank):
        in_upload, mirrored = threading.Event(), threading.Event()

        def stall(key):
            if rank > 0:
                assert not (tmp_path / "mirror/step-00000001/.waypost-record").exists()
                in_upload.set()
                mirrored.wait()

        uploaded, _ = watch_transfers(stall)
        run = Run(tmp_path / "run", mirror=tmp_path / "mirror", timeout=3)
        run.track(weights=weights())
        save(run, 1)
        if rank == 0:
            with pytest.warns(UserWarning, match="rank 1, rank 2.*no sign of life"):
                run.__exit__(None, KeyboardInterrupt(), None)
            store.set("mirrored", "")
            return uploaded
        in_upload.wait()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        store.wait(["mirrored"])
        mirrored.set()
        run.__exit__(None, KeyboardInterrupt(), None)
        return uploaded

    store = dist.FileStore(str(tmp_path / "events"))
    first, _, woken = on_ranks(3, job, dying=[1])
    assert (first, woken) == (own(0, 1) | own(1, 1) | own(2, 1), set())
    assert_whole(tmp_path / "mirror", [1])


def test_a_file_that_no_rank_can_upload_fails_rank_0_and_shows_no_checkpoint(tmp_path):
    def job(rank):
        def fail(key):
            if key in own(1, 1):
                raise OSError(errno.EIO, "the store refuses it")

        watch_transfers(fail)
        run = Run(tmp_path / "run", mirror=tmp_path / "mirror")
        run.track(weights=weights())
        warnings.simplefilter("ignore")
        run.save(1)

    on_ranks(2, job, dying=[0])
    assert steps(waypost.open(tmp_path / "run")) == [1]
    assert not (tmp_path / "mirror/step-00000001/.waypost-record").exists()


def test_a_rank_does_not_wait_for_ever_for_a_dead_rank_0(tmp_path):
    def job(rank):
        watch_transfers(lambda key: rank == 0 and os.kill(os.getpid(), signal.SIGKILL))
        with Run(tmp_path / "run") as run:
            run.track(weights=weights())
            save(run, 1)
        Run(tmp_path / "run", mirror=tmp_path / "mirror", timeout=3).close()

    on_ranks(2, job, dying=[0])
    assert not (tmp_path / "mirror/step-00000001/.waypost-record").exists()


def test_close_does_not_overtake_the_save_of_another_thread(tmp_path):
    saving, may_go_on = threading.Event(), threading.Event()

    class Slow:
        def state_dict(self):
            if threading.current_thread() is saver:
                saving.set()
                may_go_on.wait()
            return {"count": 1}

        def load_state_dict(self, state):
            raise AssertionError("nothing is resumed")

    run = Run(tmp_path / "run", mirror=tmp_path / "mirror")
    saver = threading.Thread(target=run.save, args=(1,), daemon=True)
    run.track(slow=Slow())
    saver.start()
    saving.wait()
    with pytest.raises(TimeoutError, match="another thread is saving"):
        run.close(timeout=0)
    may_go_on.set()
    run.close()
    assert_whole(tmp_path / "mirror", [1])
