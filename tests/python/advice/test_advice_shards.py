"""The advice on state that differs between ranks works when it is followed once."""

import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import (
    FullStateDictConfig,
    FullyShardedDataParallel,
    StateDictType,
    fully_shard,
)
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Shard

from support import assert_same
from support.advice import arguments_in, error_of, warning_of
from support.ranks import on_ranks
from waypost import Trainable
from waypost.distributed import Run

TO_LOCAL = "pass the whole object, with any optimizer of it, to track_local in place of track"


def train(folder, model, optimizer, until, local=()):
    """Goes on to that step, with the names in `local` as this rank's own. Returns the state."""
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with Run(folder) as run:
        for name, each in objects.items():
            (run.track_local if name in local else run.track)({name: each})
        run.resume()
        for step in range(run.step + 1, until + 1):
            model(torch.randn(3, 2)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            run.save(step)
    return model.state_dict(), getattr(optimizer, "optim", optimizer).state_dict()["state"]


def layers(width=2):
    torch.manual_seed(dist.get_rank())
    return nn.Sequential(nn.Linear(2, width), nn.Linear(width, 2))


def with_adam(model):
    return model, torch.optim.Adam(model.parameters(), lr=0.1)


def assert_resumes_exactly(folder, build, local=()):
    train(folder, *build(), 2, local)
    straight = train(folder.with_name("straight"), *build(), 4, local)
    assert_same(train(folder, *build(), 4, local), straight)
    assert straight[1]


def test_a_job_whose_ranks_differ_goes_on_from_its_checkpoint_with_track_local(folder):
    def job(rank):
        if rank == 0:
            warning_of(f"ranks differ.*{TO_LOCAL}", train, folder, *with_adam(layers()), 1)
        else:
            train(folder, *with_adam(layers()), 1)
        assert_resumes_exactly(folder, lambda: with_adam(layers()), ["model", "optimizer"])

    on_ranks(2, job)


def test_a_model_of_another_shape_on_each_rank_resumes_through_track_local(folder):
    def job(rank):
        def build():
            return with_adam(layers(2 + rank))

        error_of(ValueError, f"in one shape and dtype; {TO_LOCAL}", train, folder, *build(), 1)
        assert_resumes_exactly(folder, build, ["model", "optimizer"])

    on_ranks(2, job)


def test_an_optimizer_that_is_sharded_over_some_ranks_resumes_through_track_local(folder):
    def job(rank):
        alone, _ = dist.new_subgroups(1)

        def build():
            model = nn.parallel.DistributedDataParallel(layers())
            return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, alone)

        error_of(ValueError, "pass that optimizer to track_local", train, folder, *build(), 1)
        assert_resumes_exactly(folder, build, ["optimizer"])

    on_ranks(2, job)


def test_zero_resumes_once_it_is_built_as_advised(folder):
    def build(**options):
        model = nn.parallel.DistributedDataParallel(layers())
        return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, **options)

    def job(rank):
        with Run(folder) as run:
            _, optimizer = build(overlap_with_ddp=True)
            message = error_of(ValueError, "Build it with", run.track, optimizer=optimizer)
        arguments = arguments_in(message.partition("Build it with")[2])
        assert_resumes_exactly(folder, lambda: build(**arguments))

    on_ranks(2, job)


def test_fsdp1_resumes_with_the_kind_of_state_dict_that_is_advised(folder):
    def build(kind, **options):
        model = FullyShardedDataParallel(layers(), device_id=torch.device("cpu"))
        config = FullStateDictConfig(**options) if options else None
        FullyShardedDataParallel.set_state_dict_type(model, StateDictType[kind], config)
        return with_adam(model)

    def job(rank):
        warnings.filterwarnings("ignore", category=FutureWarning)  # FSDP1 is deprecated.
        on_rank_0 = build("FULL_STATE_DICT", rank0_only=True, offload_to_cpu=True)
        for wrong in (build("SHARDED_STATE_DICT"), on_rank_0):
            message = error_of(ValueError, "which is FULL_STATE_DICT", train, folder, *wrong, 1)
        assert_resumes_exactly(folder, lambda: build("FULL_STATE_DICT", **arguments_in(message)))

    on_ranks(2, job)


def round_trip(folder, make, track=Run.track):
    """Saves what `make` makes of five numbers, and returns this rank's part after a resume."""
    for numbers in (torch.arange(5.0), torch.zeros(5)):
        with Run(folder) as run:
            track(run, table=(table := {"weights": make(numbers)}))
            if not run.resume():
                run.save(1)
    return table["weights"].to_local().tolist()


def test_shards_that_are_refused_resume_in_each_form_that_is_advised(tmp_path):
    def job(rank):
        mesh = init_device_mesh("cpu", (2,))

        def as_dtensor(parts):
            return DTensor.from_local(parts[rank], mesh, [Shard(0)], shape=(5,), stride=(1,))

        def uneven(numbers):
            return as_dtensor(numbers.split([2, 3]))

        def chunked(numbers):
            return as_dtensor(torch.chunk(numbers, 2))

        def old_kind(numbers):
            place = sharded_tensor.ShardMetadata([2 * rank], [2 + rank], f"rank:{rank}/cpu")
            shard = sharded_tensor.Shard(numbers.split([2, 3])[rank], place)
            return sharded_tensor.init_from_local_shards([shard], 5)

        warnings.filterwarnings("ignore", ".* which loading refuses by default")
        first, second = tmp_path / "first", tmp_path / "second"
        error_of(TypeError, "use FSDP2 or DTensor", round_trip, first, old_kind)
        for each in (first, second):
            error_of(ValueError, f"as torch.chunk does, or {TO_LOCAL}", round_trip, each, uneven)
        return round_trip(first, chunked), round_trip(second, uneven, Run.track_local)

    assert on_ranks(2, job) == [([0, 1, 2], [0, 1]), ([3, 4], [2, 3, 4])]


def test_a_sharded_base_that_changes_resumes_without_trainable(tmp_path):
    def start(folder, wrap):
        model = layers()
        model[0].requires_grad_(False)
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        with Run(folder) as run:
            run.track(model=wrap(model))
            run.resume()
            model[0].weight.mul_(2)
            run.save(run.step + 1)
        return model[0].weight.full_tensor()

    def job(rank):
        warning_of("Track the model itself, without Trainable", start, tmp_path / "run", Trainable)
        first, second = (start(tmp_path / "new", lambda model: model) for _ in range(2))
        assert_same(second, 2 * first)

    on_ranks(2, job)
