"""Overlapped saves and streamed resumes on several ranks. Each rank is a fork."""

import copy

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import Shard, distribute_tensor

import waypost
from support import assert_same, steps
from support.devices import start_lazy_backend
from support.ranks import on_ranks
from waypost._codec import decode
from waypost._devices.memory import local_part
from waypost._runs import overlap
from waypost.distributed import Run, _layouts

WIDTH = 256  # Half of a square matrix of this width is large enough to be copied late.


def start_training(run, kind):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH))
    if kind == "fsdp2":
        fully_shard(model, mesh=init_device_mesh("cpu", (torch.distributed.get_world_size(),)))
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters())
    run.track(model=model, optimizer=optimizer)
    train(model, optimizer)
    return model, optimizer


def train(model, optimizer):
    model(torch.randn(4, WIDTH)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def shards(model, optimizer):
    moments = [each for state in optimizer.state.values() for each in state.values()]
    return [local_part(each).detach() for each in (*model.parameters(), *moments)]


def hold_copies():
    overlap._Copy.start = lambda copy: None


@pytest.mark.parametrize("kind", ["ddp", "fsdp2"])
@pytest.mark.parametrize("limit", [None, 0])
def test_an_overlapped_save_is_the_state_at_its_call_and_resumes_in_place(folder, kind, limit):
    def job(rank):
        hold_copies()
        with Run(folder, overlap=True) as run:
            objects = start_training(run, kind)
            expected, pending = copy.deepcopy(shards(*objects)), run.save(1)
            assert overlap._copies and not pending.done()
            train(*objects)
        with Run(folder, max_staging_bytes=limit) as run:
            objects = start_training(run, kind)
            addresses = [each.data_ptr() for each in shards(*objects)]
            run.resume()
        assert_same(shards(*objects), expected)
        assert [each.data_ptr() for each in shards(*objects)] == addresses

    on_ranks(2, job)


@pytest.mark.parametrize("limit", [None, 0])
def test_zero_goes_on_exactly_from_a_rollback_and_each_rank_loads_once(folder, limit):
    def job(rank):
        layers = [nn.Linear(WIDTH, WIDTH) for _ in range(3)]
        model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.BatchNorm1d(WIDTH), *layers))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam)
        reads, read_into = [], decode.uploads.read_into
        decode.uploads.read_into = lambda *args: reads.append(read_into(*args))

        def go_on():
            for _ in range(3):
                train(model, optimizer)
            return shards(model, optimizer.optim)

        with Run(folder, max_staging_bytes=limit) as run:
            run.track(model=model, optimizer=optimizer)
            addresses = [each.data_ptr() for each in go_on()]
            run.save(1)
            expected = copy.deepcopy(go_on())
            run.resume()
            assert_same(found := go_on(), expected)
        assert [each.data_ptr() for each in found] == addresses
        assert len(reads) == (limit == 0)

    on_ranks(2, job)


def test_a_streamed_resume_fits_another_number_of_ranks(folder):
    def whole(model, optimizer):
        moments = [state["exp_avg"] for state in optimizer.state.values()]
        return [
            hash(tuple(each.full_tensor().flatten().tolist()))
            for each in (*model.parameters(), *moments)
        ]

    def save(rank):
        with Run(folder) as run:
            objects = start_training(run, "fsdp2")
            run.save(1)
        return whole(*objects)

    def resume(rank):
        with Run(folder, max_staging_bytes=0) as run:
            objects = start_training(run, "fsdp2")
            run.resume(skip=["rng"])
        return whole(*objects)

    assert on_ranks(2, save)[0] == on_ranks(3, resume)[2]


def test_a_breach_on_one_rank_fails_that_save_on_all(folder):
    def job(rank):
        hold_copies()
        with Run(folder, overlap=True, timeout=60) as run:
            model, _ = start_training(run, "fsdp2")
            run.save(1)
            if rank == 1:
                local_part(model[2].weight).detach().mul_(2)
            with pytest.raises(waypost.Error, match="step 1 was not saved.*'model.2.weight'"):
                run.wait()
            run.save(2)
            run.wait()
            assert steps(run) == [2]

    on_ranks(2, job)


def test_a_second_read_that_fails_on_one_rank_leaves_all_unable_to_save(folder):
    def fail(*_):
        raise OSError("the disk is gone")

    def job(rank):
        with Run(folder, max_staging_bytes=0, timeout=60) as run:
            objects = start_training(run, "fsdp2")
            expected, _ = copy.deepcopy(shards(*objects)), run.save(1)
            train(*objects)
            with pytest.MonkeyPatch.context() as patch:
                if rank == 1:
                    patch.setattr(decode.uploads, "read_into", fail)
                with pytest.raises(waypost.Error, match="rank 1, the disk is gone.*now mixed"):
                    run.resume()
            with pytest.raises(ValueError, match="failed half-way"):
                run.save(2)
            run.resume()
            run.save(2)
        assert_same(shards(*objects), expected)

    on_ranks(2, job)


def test_a_saved_shard_is_not_moved_to_the_device_of_the_mesh():
    def job(rank):
        start_lazy_backend()
        template = distribute_tensor(torch.zeros(4), init_device_mesh("cpu", (2,)), [Shard(0)])
        block = torch.ones(2).to("lazy")
        assert local_part(_layouts._as_shard(block, template)) is block

    on_ranks(2, job)
