"""The advice of a distributed run works when it is followed once. Each rank is a fork."""

import multiprocessing
import os
import re
import signal
import socket
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

import waypost
from support.advice import arguments_in, error_of, warning_of
from support.ranks import on_ranks
from waypost import MismatchError
from waypost.distributed import Run


def save(folder, step=1, local=(), **objects):
    with Run(folder) as run:
        run.track(objects)
        run.track_local(dict(local))
        run.save(step, wait=True)


def resume(folder, objects, local=(), **options):
    with Run(folder) as run:
        run.track(objects)
        run.track_local(dict(local))
        return run.resume(**options).step


@pytest.mark.parametrize("is_sharded", [False, True])
def test_ranks_resume_with_another_head_as_advised(folder, is_sharded):
    def build(classes):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, classes))
        if is_sharded:
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        return {"model": model, "optimizer": torch.optim.Adam(model.parameters())}

    def job(rank):
        save(folder, **build(2))
        with Run(folder) as run:
            run.track(build(4))
            arguments = arguments_in(error_of(MismatchError, "shape", run.resume))
            return run.resume(**arguments).step

    assert on_ranks(2, job) == [1, 1]


def test_what_belongs_to_one_rank_resumes_through_track_local(folder):
    def job(rank):
        with Run(folder) as run:
            run.track(own={"w": torch.ones(9000 + rank)})
            error_of(ValueError, "to track_local", run.save, 1)
        save(folder, local={"own": {"w": torch.ones(9000 + rank)}})
        resume(folder, {}, {"own": (own := {})})
        return len(own["w"])

    assert on_ranks(2, job) == [9000, 9001]


def test_a_dtensor_is_saved_in_each_form_that_is_advised(folder):
    def job(rank):
        mesh = init_device_mesh("cpu", (2,))
        partial = DTensor.from_local(torch.ones(2), mesh, [Partial()])
        shard = partial.redistribute(mesh, [Shard(0)])
        with Run(folder) as run:
            error_of(
                ValueError, r"full_tensor\(\), or redistribute", run.save, 1, {}, {"a": partial}
            )
            error_of(ValueError, "in dicts and lists", run.save, 1, {}, {"a": (1, shard)})
            reduced = partial.redistribute(mesh, [Replicate()])
            state = {"a": partial.full_tensor(), "b": reduced, "c": [1, shard]}
            loaded = run.save(1, state=state).wait().load()
        return [each.tolist() for each in (loaded["a"], loaded["b"], loaded["c"][1])]

    assert on_ranks(2, job) == [[[2, 2]] * 3] * 2


def test_a_models_generator_from_another_world_size_is_skipped_as_advised(folder):
    def build():
        model = nn.Module()
        model.noise = torch.Generator().manual_seed(0)
        return {"model": model}

    def job(rank):
        message = warning_of("the generator", resume, folder, build(), skip=["rng"])
        return resume(folder, build(), **arguments_in(message))

    on_ranks(2, lambda rank: save(folder, **build()))
    assert on_ranks(1, job) == [1]


def test_the_skip_for_another_world_size_ends_the_warning(folder):
    def job(rank):
        local = {f"own{each}": [rank] for each in range(9)}
        message = warning_of("world size was 2", resume, folder, {"counts": []}, local)
        return resume(folder, {"counts": []}, local, **arguments_in(message))

    on_ranks(2, lambda rank: save(folder, 1, {f"own{n}": [rank] for n in range(9)}, counts=[1]))
    assert on_ranks(1, job) == [1]


def test_each_ranks_totals_from_another_world_size_are_skipped_as_advised(folder):
    def build():
        model = nn.Module()
        model.register_buffer("total", torch.zeros(1), persistent=False)
        return {"model": model}

    def train(rank):
        with Run(folder) as run:
            run.track(objects := build())
            objects["model"].total += 1 + rank
            run.save(1)

    on_ranks(2, train)
    message = warning_of("each of 2 ranks had its own", resume, folder, build(), skip=["rng"])
    assert resume(folder, build(), **arguments_in(message)) == 1


def test_names_that_a_distributed_run_refuses_are_saved_once_changed(folder):
    error_of(ValueError, "reserved.*choose another", save, folder, ranks=[1])
    error_of(ValueError, "'a.b.c'; rename one", save, folder, a={"b.c": 1, "b": {"c": 2}})
    save(folder, places=[1], a={"b_c": 1, "b": {"c": 2}})
    resume(folder, objects := {"places": [], "a": {}})
    assert objects == {"places": [1], "a": {"b_c": 1, "b": {"c": 2}}}


def test_a_run_opens_once_the_process_group_is_there(folder, tmp_path):
    def job(rank):
        dist.barrier()
        dist.destroy_process_group()
        os.environ["WORLD_SIZE"] = "2"
        error_of(ValueError, "call torch.distributed.init_process_group before", Run, folder)
        dist.init_process_group("gloo", f"file://{tmp_path}/store", world_size=2, rank=rank)
        save(folder, counts=[1])
        return resume(folder, {"counts": []})

    assert on_ranks(2, job) == [1, 1]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def regroup(rank, port):
    """Forms the group as a job under mpirun would. Its store then lives in rank 0."""
    dist.barrier()
    dist.destroy_process_group()
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    dist.init_process_group("gloo", rank=rank, world_size=2)


def test_a_job_on_the_mpi_backend_saves_with_the_group_that_is_advised(folder, monkeypatch):
    def job(rank):
        with monkeypatch.context() as under_mpi:  # The wheels of torch lack that backend.
            under_mpi.setattr(dist, "get_backend", lambda group=None: "mpi")
            advice = "'gloo'.*the rank and the world size, and set MASTER_ADDR and MASTER_PORT"
            error_of(ValueError, advice, Run, folder)
        regroup(rank, port)
        save(folder, counts=[1])
        dist.barrier()
        return waypost.open(folder).latest.step

    port = free_port()
    assert on_ranks(2, job) == [1, 1]


def test_a_job_that_lost_its_store_resumes_when_it_is_started_again(folder):
    def job(rank):
        regroup(rank, port)
        run = Run(folder)
        run.track(counts=[1])
        run.save(1, wait=True)
        if rank == 0:
            has_saved.wait(60)
            os.kill(os.getpid(), signal.SIGKILL)
        has_saved.set()
        error_of(ConnectionError, "Start the job again.*resumes from the last save", run.save, 2)

    port, has_saved = free_port(), multiprocessing.Event()
    on_ranks(2, job, dying=[0])
    assert on_ranks(2, lambda rank: resume(folder, {"counts": []})) == [1, 1]


def test_ranks_that_parted_save_once_all_make_the_same_calls(folder):
    def job(rank):
        run = Run(folder)
        error_of(
            TimeoutError, "every rank must call both", run.close if rank else lambda: run.save(1)
        )
        run.close()
        dist.barrier()
        save(folder, counts=[1])
        return resume(folder, {"counts": []})

    assert on_ranks(2, job) == [1, 1]


class Lagging:
    """Stands before a rank's core, and holds up each write as a slow disk would."""

    def __init__(self, core, lag):
        self.core, self.lag = core, lag

    def __getattr__(self, name):
        if name == "save":
            self.lag()
        return getattr(self.core, name)


@pytest.mark.parametrize("problem", ["did not come to save", "wrote no receipt"])
def test_a_slow_rank_saves_once_the_timeout_is_raised(folder, problem):
    gave_up, short_s = multiprocessing.Event(), 1.5

    def start(rank, timeout_s, lag):
        dist.barrier()
        with Run(folder, timeout=timeout_s) as run:
            run.track(weights=torch.ones(2))
            if rank == 1 and "receipt" in problem:
                run._rank = Lagging(run._rank, lag)
            elif rank == 1:
                lag()
            return run.save(1, wait=True).wait().step

    def job(rank):
        advice = f"{problem}.* is only slow, raise timeout" if rank == 0 else None
        error_of(OSError, advice, start, rank, short_s, lambda: gave_up.wait(60))
        gave_up.set()
        return start(rank, 60, lambda: time.sleep(short_s + 0.1))

    assert on_ranks(2, job) == [1, 1]


def test_the_option_for_torchrun_is_one_that_it_takes_and_ends_the_warning(folder):
    parser = pytest.importorskip("torch.distributed.run").get_args_parser()
    if "--signals-to-handle" not in parser.format_help():
        pytest.skip("this torchrun lacks --signals-to-handle")

    def start(*stop_on):
        with Run(folder, stop_on=stop_on) as run:
            run.save(1)

    def job(rank):
        os.environ["TORCHELASTIC_RUN_ID"] = "test"
        signals = (signal.SIGUSR1, signal.SIGUSR2)
        messages = [start(*signals) if rank else warning_of("or use SIGTERM", start, *signals)]
        start(signal.SIGTERM)
        dist.broadcast_object_list(messages)
        option = re.search(r"Start it with (\S+), or", messages[0])[1]
        handled = parser.parse_args([option, "train.py"]).signals_to_handle
        os.environ["TORCHELASTIC_SIGNALS_TO_HANDLE"] = handled  # As torchrun tells its ranks.
        start(*signals)
        return {signal.Signals[name] for name in handled.split(",")} >= {signal.SIGTERM, *signals}

    assert on_ranks(2, job) == [True, True]
