"""What the notes of a model hold, where ranks differ. Each rank is a fork."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchmetrics import CatMetric, SumMetric

from support.ranks import on_ranks
from waypost import MismatchError, Trainable
from waypost.distributed import Run


def test_each_rank_gets_its_own_totals_and_another_number_of_ranks_gets_none(folder):
    def start(count):
        model = nn.ModuleDict({"layer": nn.Linear(1, 1), "sum": SumMetric(), "all": CatMetric()})
        nn.init.ones_(model.layer.weight), nn.init.ones_(model.layer.bias)
        with Run(folder) as run:
            run.track(model=model)
            run.resume(skip=["rng"])
            for _ in range(count * (dist.get_rank() + 1)):
                model.sum.update(2.0), model["all"].update(2.0)
            if count:
                run.save(run.step + 1)
        return model.sum.sum_value.item(), len(model["all"].value)

    def start_alone(_):
        with pytest.warns(UserWarning, match="each of 2 ranks had its own 'model.sum.sum_value'"):
            return start(0)

    on_ranks(2, lambda _: start(1))
    assert on_ranks(2, lambda _: start(1)) == [(4, 2), (8, 4)]
    assert on_ranks(1, start_alone) == [(0, 0)]


def sharded(seed, outputs=4):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, outputs))
    return fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))


def test_a_sharded_base_is_checked_and_watched(folder):
    def resume(model):
        with Run(folder) as run:
            run.track(model=Trainable(model))
            return run.resume(skip=["rng"])

    def job(_):
        with Run(folder) as run:
            run.track(model=Trainable(model := sharded(0)))
            run.save(1)
            model[0].weight.mul_(2)
            with pytest.warns(UserWarning, match="frozen '0.weight' of 'model' changed"):
                run.save(2)
        resume(sharded(0))
        with pytest.warns(UserWarning, match="frozen '0.weight', '0.bias' is not in the file"):
            resume(sharded(1))
        with pytest.raises(MismatchError, match="'1.weight' has shape"):
            resume(sharded(0, outputs=6))

    on_ranks(2, job)
    assert on_ranks(1, lambda _: resume(sharded(0)).step) == [2]
