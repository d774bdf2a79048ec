"""Ranks that fail, disagree or stay away. Each is a fork, in a real gloo group."""

import errno
import os
import random
import resource
import shutil
import signal
import time
import warnings
import zipfile
from datetime import timedelta

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import waypost
from support import assert_same, cli, flip, names, steps
from support.faults import refuse
from support.ranks import on_ranks
from waypost import Best, Last
from waypost.distributed import Run, _planning


def weights(value=0.0, count=4):
    return {f"w{number}": torch.full((5000,), float(value + number)) for number in range(count)}


def save_steps(folder, size, numbers):
    def job(rank):
        with Run(folder) as run:
            run.track(weights=(state := weights()))
            run.track_local(own=(own := {"rank": rank}))
            for step in numbers:
                state.update(weights(step))
                own["step"] = step
                run.save(step)

    on_ranks(size, job)


def test_replicated_state_is_written_once_and_spread_over_the_ranks(folder):
    def job(rank):
        with Run(folder, keep=[Last(1), Best(1, "loss", "min")]) as run:
            run.track(weights={f"w{n}": torch.full((100_000,), float(n)) for n in range(8)})
            first = run.save(1, {"loss": 0.25 + rank}, {"note": f"from {rank}"})
            verdicts = [run.is_best({"loss": loss}) for loss in (0.2, 0.3)]
            return first.wait(), verdicts, run.step

    results = on_ranks(4, job)

    checkpoint = waypost.open(folder).best
    assert results == [(checkpoint, [True, False], 1)] * 4
    assert [each.metrics for each, _, _ in results] == [{"loss": 0.25}] * 4
    members = sorted(checkpoint.path.glob("*.distcp"))
    assert [member.stat().st_size // 100_000 for member in members] == [8] * 4
    assert all(zipfile.ZipFile(member).testzip() is None for member in members)
    assert names(checkpoint.path) == [".metadata", ".waypost-record", *(m.name for m in members)]
    assert checkpoint.load()["note"] == "from 0"


@pytest.mark.parametrize("failing", [0, 2])
@pytest.mark.parametrize("wait", [False, True])
def test_no_rank_acknowledges_a_save_that_one_could_not_write(folder, failing, wait):
    def job(rank):
        with Run(folder, keep=Last(1)) as run:
            run.track(weights=weights())
            run.save(1).wait()
            if rank == failing:
                refuse(["fsync", "fdatasync"], errno.EIO)
            with pytest.raises(OSError, match=f"step 2 was not saved: (rank {failing})?") as caught:
                run.save(2, wait=wait).wait()
            assert rank == failing or f"rank {failing}" in str(caught.value)
            return caught.value.errno

    assert on_ranks(4, job) == [errno.EIO] * 4
    assert names(folder) == ["latest", "step-00000001"]
    assert waypost.load(folder / "latest")["step"] == 1


def test_a_background_failure_is_raised_once_on_every_rank_and_the_run_goes_on(folder):
    def job(rank):
        limits, raised = resource.getrlimit(resource.RLIMIT_FSIZE), []
        with Run(folder) as run:
            run.track(weights={name: torch.ones(500_000) for name in "ab"})
            if rank == 1:
                resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, limits[1]))
            pending = run.save(1)
            while not pending.done():
                time.sleep(0.01)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            for step in (2, 3):
                try:
                    run.save(step)
                except OSError as error:
                    raised.append((step, error.errno, "step 1 was not saved: rank 1" in str(error)))
        return raised

    assert on_ranks(2, job) == [[(2, errno.EFBIG, True)]] * 2
    assert steps(waypost.open(folder)) == [3]


@pytest.mark.parametrize("dead", [0, 1])
def test_the_survivor_names_a_rank_that_died_in_a_save(folder, dead):
    def job(rank):
        run = Run(folder, timeout=2)
        run.track(weights={name: torch.ones(500_000) for name in "ab"})
        if rank == dead:
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))
        with pytest.raises(TimeoutError, match=f"step 1 .* rank {dead} (wrote|gave) no"):
            run.save(1, wait=True)

    on_ranks(2, job, dying=[dead])
    assert steps(waypost.open(folder)) == []


@pytest.mark.parametrize("caller", [0, 1])
def test_a_save_that_one_rank_skips_times_out_and_names_it(folder, caller):
    def job(rank):
        run = Run(folder, timeout=1.5)
        if rank == caller:
            with pytest.raises(TimeoutError, match=rf"rank {1 - caller} did not come to save\(1\)"):
                run.save(1)
            with pytest.raises(ValueError, match="no longer in step"):
                run.save(2)
            run.close()
        dist.barrier()  # The group is still usable.

    on_ranks(2, job)
    assert names(folder) == []


def test_ranks_that_make_different_calls_are_told_at_once(folder):
    def job(rank):
        with pytest.raises(TimeoutError, match=r"rank 1 came to close\(\), and rank 0 to save"):
            run = Run(folder)
            with pytest.raises(ValueError, match=r"rank 1 called save\(2\), but rank 0 .*\(1\)"):
                run.save(1 + rank)
            run.close() if rank else run.save(3)
        run.close()
        error = KeyError if rank else waypost.Error
        with pytest.raises(error, match="rank 1 has left.*KeyError|^'x'$"), Run(folder) as run:
            {}["x"] if rank else run.save(4)

    on_ranks(2, job)
    assert names(folder) == []


def test_a_rank_with_another_folder_is_named(folder, tmp_path):
    save_steps(folder, 2, [1])
    shutil.copytree(folder, tmp_path / "copy", symlinks=True)

    def job(rank):
        with pytest.raises(ValueError, match="on rank 1, .*copy' is not the folder that rank 0"):
            Run(tmp_path / "copy" if rank else folder, timeout=3)
        if rank == 0:
            (tmp_path / "alias").symlink_to(folder)
        with Run(tmp_path / "alias" if rank else folder) as run:
            assert run.resume(skip=["weights", "own"]).path.parent == run.path
            run.save(2)

    on_ranks(2, job)
    assert (steps(waypost.open(folder)), steps(waypost.open(tmp_path / "copy"))) == ([1, 2], [1])


def test_uncoordinated_writers_of_one_folder_conflict(folder):
    def job(rank):
        alone = [dist.new_group([each]) for each in range(4)][rank]
        try:
            run = Run(folder, group=alone)
        except waypost.BusyError:
            run = None
        dist.barrier()
        if run is not None:
            with run:
                run.save(1, state={"rank": rank})
        return run is not None

    won = on_ranks(4, job)
    (checkpoint,) = waypost.open(folder).checkpoints
    assert won == [rank == checkpoint.load()["rank"] for rank in range(4)]


def test_a_prune_beside_four_saving_ranks_harms_nothing(folder):
    def job(rank):
        if rank == 4:
            dist.new_group(range(4))
            dist.barrier()
            while (latest := waypost.open(folder).latest) is None or latest.step < 20:
                cli("prune", folder)
            return
        with Run(folder, group=dist.new_group(range(4)), keep=Last(1)) as run:
            run.track(weights=weights())
            run.save(0).wait()
            dist.barrier()
            for step in range(1, 21):
                run.save(step)

    on_ranks(5, job)
    assert names(folder) == ["latest", "step-00000020"]
    cli("verify", folder)


def test_a_signal_to_one_rank_makes_both_save_that_step_and_stop(folder):
    def job(rank):
        with Run(folder, every=100, stop_on=[signal.SIGTERM]) as run:
            for step in range(1, 50):
                if (rank, step) == (1, 7):
                    os.kill(os.getpid(), signal.SIGTERM)
                if run.due(step):
                    run.save(step)
                if run.stopping:
                    break
        return step

    assert on_ranks(2, job) == [7, 7]
    assert steps(waypost.open(folder)) == [7]


def test_the_ranks_agree_on_a_timed_due_and_on_a_refusal(folder):
    def job(rank):
        saved = []
        with Run(folder, every=timedelta(seconds=0.03)) as run:
            for step in range(1, 31):
                time.sleep(0.01 * ((step + rank) % 2))
                if run.due(step):
                    saved.append(run.save(step).wait().step)
        with Run(folder, every=5) as run, pytest.raises(ValueError, match="lies before step"):
            run.due(1)
        return saved

    first, second = on_ranks(2, job)
    assert first == second == steps(waypost.open(folder)) and len(first) > 1


@pytest.mark.parametrize("fault", ["byte", "earlier attempt", "no record"])
def test_damage_that_one_rank_finds_moves_all_to_the_same_older_checkpoint(folder, tmp_path, fault):
    save_steps(folder, 2, [1, 2])
    member = folder / "step-00000002/__1_0.distcp"
    if fault == "byte":  # In its last item, which only rank 1 reads.
        flip(member, member.read_bytes().rindex(b"numpy"))
    elif fault == "earlier attempt":
        save_steps(tmp_path / "earlier", 2, [2])
        shutil.copy(tmp_path / "earlier/step-00000002" / member.name, member)
    else:
        member.with_name(".waypost-record").unlink()

    def job(rank):
        with Run(folder) as run:
            run.track(weights=(state := weights()))
            run.track_local(own=(own := {}))
            with pytest.warns(UserWarning, match="(?s)passing over damaged.*step-00000002"):
                assert run.resume().step == run.step == 1
            assert_same([state, own], [weights(1), {"rank": rank, "step": 1}])
            dist.barrier()
            if rank == 0:
                os.truncate(folder / "step-00000001/__1_0.distcp", 1000)
            with pytest.raises(waypost.DamagedError, match="every checkpoint .* is damaged"):
                run.resume()

    on_ranks(2, job)
    assert "step-00000002" in cli("verify", folder, status=1).stdout


class Refusing:
    def __init__(self, refuses):
        self.refuses = refuses

    def state_dict(self):
        return {"refuses": self.refuses}

    def load_state_dict(self, state):
        if state != self.state_dict():
            raise KeyError("not mine")


def test_a_resume_that_fails_on_one_rank_changes_nothing_on_any(folder):
    def job(rank):
        def attempt(size, refuses, error, message):
            with Run(folder) as run:
                run.track(weights=(state := weights()), model=(model := nn.Linear(2, 2)))
                run.track_local(own=torch.zeros(size), last=Refusing(refuses))
                before = model.weight.clone(), torch.get_rng_state()
                with pytest.raises(error, match=message):
                    run.resume()
                assert_same(
                    [state, model.weight.clone(), torch.get_rng_state()], [weights(), *before]
                )
                assert run.step == 0

        torch.manual_seed(0)
        with Run(folder) as run:
            run.track(weights=weights(9), model=nn.Linear(2, 2))
            run.track_local(own=torch.ones(3), last=Refusing(False))
            run.save(1)
        attempt(3 + rank, False, waypost.MismatchError, "on rank 1, cannot restore 'own'")
        attempt(3, rank == 1, KeyError if rank else waypost.Error, "not mine")

    on_ranks(2, job)


def test_state_that_is_not_really_shared_is_reported(folder):
    def job(rank):
        with Run(folder) as run:
            run.track(shared=(shared := {"w": torch.zeros(2 + rank)}))
            with pytest.raises(ValueError, match="rank 1 do not both have 'shared.w'.*track_local"):
                run.save(1)
            shared.update(w=torch.full((9000,), float(rank)), v=torch.full((9000,), 1.0 + rank))
            if rank == 0:
                with pytest.warns(UserWarning, match="differ in 'shared.w', 'shared.v'"):
                    run.save(2)
            else:
                run.save(2)
            run.track_local(own=(own := {}))
            own["f"] = (lambda: 0) if rank else 0
            with pytest.raises(TypeError, match="on rank 1, cannot save 'ranks.1.own.f'"):
                run.save(3)

    on_ranks(2, job)
    (checkpoint,) = waypost.open(folder).checkpoints
    assert [each.mean() for each in checkpoint.load()["shared"].values()] == [0, 1]


def test_arrays_sequences_and_replicas_that_differ_are_reported_too(folder):
    def job(rank):
        mesh = init_device_mesh("cpu", (2,))
        mine = torch.full((3,), float(rank))
        cases = {
            "array": np.full(1000, rank),
            "order": [rank, 2],
            "generator": random.Random(rank),
            "fields": {"only there": "x"} if rank else {},
            "replica": DTensor.from_local(mine, mesh, [Replicate()]),
        }
        for name, case in cases.items():
            with Run(folder) as run, warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always", UserWarning)
                run.track({name: case}, fine=DTensor.from_local(mine, mesh, [Shard(0)]))
                run.save(1)
            said = [str(each.message) for each in caught]
            assert rank or any(f"differ in '{name}" in each for each in said), name
            assert not any("fine" in each for each in said)

    on_ranks(2, job)
    # Release 0.1 would give each rank the values of rank 0, so it must refuse the folder.
    assert '"version":2' in (folder / ".waypost/journal").read_text()


def test_a_dtensor_whose_shards_would_not_come_back_is_refused(folder):
    def job(rank):
        mesh = init_device_mesh("cpu", (2,))
        shard = DTensor.from_local(torch.full((2,), float(rank)), mesh, [Shard(0)])
        cases = {
            "not yet reduced": DTensor.from_local(torch.ones(2), mesh, [Partial()]),
            "placements give this rank": DTensor.from_local(
                torch.ones(2 + rank), mesh, [Shard(0)], shape=torch.Size([5]), stride=(1,)
            ),
            "inside a tuple or an object": (1, shard),
        }
        with Run(folder) as run:
            for message, case in cases.items():
                with pytest.raises(ValueError, match=f"'extra.*{message}"):
                    run.save(1, state={"extra": case})
            run.track_local(own=(own := {"pair": (1, shard)}))
            run.save(2)
            own.clear()
            run.resume()
        assert own["pair"][1].full_tensor().tolist() == [0, 0, 1, 1]

    on_ranks(2, job)
    assert steps(waypost.open(folder)) == [2]


def test_a_long_list_of_dtensors_keeps_every_ranks_shards(folder, monkeypatch):
    monkeypatch.setattr("waypost.distributed._flat._MOST_ITEMS", 2)

    def job(rank):
        mesh = init_device_mesh("cpu", (2,))

        def shards(*values):
            return [DTensor.from_local(torch.tensor([each]), mesh, [Shard(0)]) for each in values]

        with Run(folder) as run:
            run.track(averages=(averages := shards(rank, 2 + rank, 4 + rank)))
            run.save(1)
            averages[:] = shards(9, 9, 9)
            run.resume()
        return [each.full_tensor().tolist() for each in averages]

    assert on_ranks(2, job) == [[[0, 1], [2, 3], [4, 5]]] * 2


def test_ranks_find_each_other_whatever_an_earlier_life_left_in_the_store(folder):
    def job(rank):
        # After an elastic restart, torchrun's machines disagree on this.
        os.environ["TORCHELASTIC_RESTART_COUNT"] = str(rank)
        for alone in (0, 1):
            if rank == alone:
                with pytest.raises(TimeoutError, match=f"rank {1 - alone} did not come to Run"):
                    Run(folder, timeout=0.1)
            dist.barrier()
            with Run(folder, timeout=30) as run:
                run.save(alone)

    on_ranks(2, job)
    assert steps(waypost.open(folder)) == [0, 1]


def test_steady_saves_do_not_plan_again(folder, monkeypatch):
    planned, plan = [], _planning.create_default_local_save_plan
    monkeypatch.setattr(
        _planning, plan.__name__, lambda *args: planned.append(run.step) or plan(*args)
    )
    with Run(folder) as run:
        run.track(weights=(state := {}))
        for step in range(1, 6):
            state.update(weights(step, count=2 if step < 4 else 3))
            assert_same(run.save(step).wait().load()["weights"], state)
    assert planned == [0, 3]


def test_any_split_of_a_tensor_resumes_as_any_other(folder, tmp_path):
    whole = torch.arange(5 * 7 * 3).view(5, 7, 3).to(torch.bfloat16)
    splits = [[Shard(0), Shard(1)], [Replicate(), Shard(2)], [Shard(1), Replicate()]]
    splits += [[Replicate()] * 2, [Shard(2), Shard(2)]]
    waypost.save({"model": {str(n): whole for n in range(5)}}, tmp_path / "plain.pt")

    def job(rank):
        mesh = init_device_mesh("cpu", (2, 2))

        def make(values, turn):
            order = splits[turn:] + splits[:turn]
            tensors = [distribute_tensor(values.clone(), mesh, each) for each in order]
            return nn.ParameterDict({str(n): each for n, each in enumerate(tensors)})

        with Run(folder) as run:
            run.track(model=(model := make(whole * 0, 0)))
            assert run.resume(init=tmp_path / "plain.pt") is None
            run.save(1)
        for turn in range(len(splits)):
            with Run(folder) as run:
                run.track(model=(model := make(whole * 0, turn)))
                run.resume()
            assert all(torch.equal(each.full_tensor(), whole) for each in model.values())
        with Run(folder) as run:
            run.track(model=make(whole[:4], 0))
            with pytest.raises(waypost.MismatchError, match=r"\(5, 7, 3\) in the file"):
                run.resume()

    on_ranks(4, job)
    assert all(
        torch.equal(each, whole) for each in waypost.load(folder / "latest")["model"].values()
    )


def test_rank_0_mirrors_and_an_empty_folder_resumes_from_there(folder, tmp_path):
    def job(rank):
        mirror = f"file://{tmp_path}/mirror"
        with Run(folder, mirror=mirror) as run:
            run.track(weights=weights(5))
            run.save(5)
        with Run(tmp_path / "empty", mirror=mirror) as run:
            run.track(weights=(state := weights()))
            assert run.resume().step == 5
        assert_same(state, weights(5))

    on_ranks(2, job)


def test_arguments_that_cannot_work_are_refused(folder, monkeypatch):
    for timeout in (0, None, float("inf")):
        with pytest.raises(ValueError, match="timeout must be"):
            Run(folder, timeout=timeout)
    with Run(folder) as run:
        with pytest.raises(ValueError, match="'ranks' is reserved"):
            run.track(ranks={})
        with pytest.raises(ValueError, match="both be stored as 'a.b.c'"):
            run.save(1, state={"a": {"b.c": 1, "b": {"c": 2}}})
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ValueError, match="init_process_group"):
        Run(folder)
