"""Configs, paths in `skip=`, and inner optimizers, on two ranks. Each rank is a fork."""

import warnings

import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from support import assert_same, cli_json
from support.ranks import on_ranks
from waypost.distributed import Run


def test_rank_0s_config_is_stored_and_compared(folder):
    def job(rank):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            for lr in (0.1, 0.1, 0.2):
                with Run(folder, config={"lr": lr, "rank": rank}) as run:
                    run.resume()
                    info = run.save(run.step + 1).wait().info
        return info["config"], [str(each.message) for each in caught]

    (config, (warning,)), other = on_ranks(2, job)
    assert config == {"lr": 0.2, "rank": 0} and other == (config, [])
    assert ": 'lr' was 0.1 and is now 0.2." in warning


def test_a_ranks_own_paths_work_in_skip_as_show_prints_them(folder):
    def job(rank, skip=None):
        own = {"n": 0 if skip else rank + 1}
        with Run(folder) as run:
            run.track_local(own=own)
            run.resume(skip=skip) if skip else run.save(1)
        return own["n"]

    on_ranks(2, job)
    assert "ranks.1.own.n" in [
        each["key"] for each in cli_json("show", folder / "latest")["values"]
    ]
    assert on_ranks(2, lambda rank: job(rank, ["ranks.1.own.n"])) == [1, 0]
    assert on_ranks(2, lambda rank: job(rank, ["ranks.0"])) == [0, 2]


class Outer(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})
        self.inner = torch.optim.Adam(self.param_groups, 0.1)


def test_an_inner_optimizers_shards_resume(tmp_path):
    def train(name, until):
        torch.manual_seed(0)
        model = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (2,)))
        optimizer = Outer(model.parameters())
        with Run(tmp_path / name) as run:
            run.track(model=model, optimizer=optimizer)
            run.resume()
            for _ in range(run.step, until):
                model(torch.randn(3, 4)).square().sum().backward()
                optimizer.inner.step()
                optimizer.zero_grad()
            run.save(until)
        return model.weight.to_local().tolist()

    def job(rank):
        train("stopped", 2)
        return train("stopped", 4), train("straight", 4)

    for resumed, straight in on_ranks(2, job):
        assert_same(resumed, straight)
