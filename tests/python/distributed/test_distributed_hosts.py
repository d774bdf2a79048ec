"""Ranks on machines with caches of their own, and ranks that share one machine."""

import os
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import waypost
from support import steps
from support.mounts import bindfs
from support.ranks import on_ranks
from waypost.distributed import Run

STATE_BYTES = 48 << 20


def test_two_ranks_save_and_resume_through_a_mount_each(tmp_path):
    def job(rank):
        folder = mounts[rank] / "runs/demo"
        for looked_for in (folder.parent, folder):
            assert not looked_for.exists()
        dist.barrier()
        for life in range(3):
            with Run(folder, keep=waypost.Last(1), timeout=20) as run:
                run.track(weights=(weights := {name: torch.zeros(5000) for name in "ab"}))
                run.track_local(own=(own := {"step": (0, rank)}))
                run.resume()
                assert (run.step, own["step"]) == (2 * life, (2 * life, rank))
                assert all(each.mean() == run.step for each in weights.values())
                for step in (run.step + 1, run.step + 2):
                    assert not (folder / f"step-{step:08d}").exists()
                    own["step"] = (step, rank)
                    for each in weights.values():
                        each.fill_(step)
                    saved = run.save(step).wait()
                    assert waypost.load(saved.path)["ranks"][rank]["own"] == own

    server = tmp_path / "server"
    with bindfs(server, tmp_path / "a") as first, bindfs(server, tmp_path / "b") as second:
        mounts = [first, second]
        on_ranks(2, job)
    assert steps(waypost.open(server / "runs/demo")) == [6]


def evict(folder):
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_from_storage(action):
    def so_far():
        return int(Path("/proc/self/io").read_text().split("\nread_bytes: ")[1].split()[0])

    before = so_far()
    action()
    return so_far() - before


def test_the_ranks_of_one_machine_read_a_replicated_state_from_storage_once(tmp_path, monkeypatch):
    state = {str(number): torch.ones(STATE_BYTES // 16) for number in range(4)}
    waypost.save(state, file := tmp_path / "plain.pt")

    def cold_loads():
        evict(tmp_path)
        return [round(bytes_from_storage(lambda: waypost.load(file)) / STATE_BYTES) for _ in "ab"]

    if not Path("/proc/self/io").exists() or (alone := cold_loads())[0] == 0:
        pytest.skip("this file system does not count what it reads from storage")
    assert alone == [1, 1]  # A process that is alone reads past the page cache.
    with monkeypatch.context() as under_torchrun:
        under_torchrun.setenv("LOCAL_WORLD_SIZE", "2")
        assert cold_loads() == [1, 0]

    def job(rank):
        with Run(tmp_path / "run") as run:
            run.track(state=state)
            run.save(1).wait()
            read = []
            for action in (run.resume, lambda: waypost.load(file)):
                dist.barrier()
                evict(tmp_path)
                dist.barrier()
                read.append(bytes_from_storage(action))
            return read

    for by_rank in zip(*on_ranks(3, job), strict=True):
        assert round(sum(by_rank) / STATE_BYTES) == 1


def test_launchers_that_cannot_work_are_named_at_once(folder, monkeypatch):
    def job(rank):
        with monkeypatch.context() as under_mpi:
            under_mpi.setattr(dist, "get_backend", lambda group=None: "mpi")
            with pytest.raises(ValueError, match="the MPI backend has none. Use 'nccl' or 'gloo'"):
                Run(folder)
        os.environ["TORCHELASTIC_RUN_ID"] = "test"
        if rank == 0:
            with pytest.warns(UserWarning, match="--signals-to-handle=SIGTERM,.*,SIGUSR1"):
                Run(folder, stop_on=[signal.SIGTERM, signal.SIGUSR1]).close()
        else:
            Run(folder, stop_on=[signal.SIGTERM, signal.SIGUSR1]).close()
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGTERM,SIGUSR1"
        with Run(folder, stop_on=[signal.SIGTERM, signal.SIGUSR1]) as run:
            dist.barrier()
            run._ranks._store = dist.Store()  # Every call of it fails.
            with pytest.raises(ConnectionError, match="--signals-to-handle.*Start the job again"):
                run.due(1)

    on_ranks(2, job)
