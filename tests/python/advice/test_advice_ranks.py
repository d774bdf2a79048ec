"""The advice of a distributed run works when it is followed once. Each rank is a fork."""

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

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
