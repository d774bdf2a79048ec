"""State that is not the same on every rank, and is no DTensor. Each rank is a fork."""

import random
import warnings
from collections import OrderedDict, defaultdict

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Replicate

import waypost
from support import assert_same
from support.ranks import on_ranks
from waypost.distributed import Run, _comparing, _tracker

DDP = nn.parallel.DistributedDataParallel
CPU = torch.device("cpu")


def layers():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2))


def with_adam(model):
    return model, torch.optim.Adam(model.parameters(), lr=0.1)


def fsdp1(**options):
    model = layers()
    model[0] = FullyShardedDataParallel(checkpoint_wrapper(model[0]), device_id=CPU, **options)
    return with_adam(FullyShardedDataParallel(model, device_id=CPU, **options))


def zero(**options):
    model = DDP(layers())
    return model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1, **options)


BUILDS = {
    "fsdp1": fsdp1,
    "fsdp1 with its original parameters": lambda: fsdp1(use_orig_params=True),
    "zero": zero,
    "zero in buckets": lambda: zero(parameters_as_bucket_view=True),
    "ddp": lambda: with_adam(DDP(layers())),
    "never wrapped": lambda: with_adam(layers()),
}


def train(folder, build, until, **options):
    """Returns the model's state, and the moments that this rank has."""
    torch.manual_seed(dist.get_rank())
    model, optimizer = build()
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    with Run(folder, **options) as run:
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        run.resume()
        for step in range(run.step + 1, until + 1):
            optimizer.zero_grad()
            model(torch.randn(6, 4)).square().mean().backward()
            optimizer.step()
            scheduler.step()
            run.save(step)
    return model.state_dict(), getattr(optimizer, "optim", optimizer).state_dict()["state"]


@pytest.mark.parametrize("name", BUILDS)
def test_every_rank_resumes_as_an_unbroken_run_goes_on(tmp_path, name):
    def job(rank):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            straight = train(tmp_path / "straight", BUILDS[name], 4)
            train(tmp_path / "stopped", BUILDS[name], 2)
            assert_same(train(tmp_path / "stopped", BUILDS[name], 4), straight)
        assert straight[1]
        return any("the ranks differ" in str(each.message) for each in caught)

    assert on_ranks(2, job) == [name == "never wrapped", False]


@pytest.mark.parametrize("name", BUILDS)
def test_the_same_holds_if_one_rank_has_no_room_for_a_copy(tmp_path, name):
    def job(rank):
        warnings.filterwarnings("ignore", "the ranks differ")
        straight = train(tmp_path / "straight", BUILDS[name], 4)
        train(tmp_path / "stopped", BUILDS[name], 2)
        limit = 0 if rank else None
        assert_same(train(tmp_path / "stopped", BUILDS[name], 4, max_staging_bytes=limit), straight)

    on_ranks(2, job)


def test_zero_is_stored_as_its_whole_state_dict_and_resumes_on_any_number_of_ranks(folder):
    def whole(optimizer):
        for rank in range(dist.get_world_size()):
            optimizer.consolidate_state_dict(rank)
            if rank == dist.get_rank():
                state = optimizer.state_dict()
        return state

    def save(rank):
        model, optimizer = zero()
        with Run(folder) as run:
            run.track(model=model, optimizer=optimizer)
            for number, parameter in enumerate(model.parameters()):  # One rank's state grows.
                parameter.grad = torch.full_like(parameter, number + 1)
                optimizer.step()
                optimizer.zero_grad()
                pending = run.save(number)
            saved = pending.wait().load()["optimizer"]
        assert_same(saved["state"], whole(optimizer)["state"])

    def resume(rank):
        _, optimizer = zero()
        with Run(folder) as run:
            run.track(optimizer=optimizer)
            saved = run.resume(skip=["rng", "model"]).load()["optimizer"]
        assert_same(whole(optimizer)["state"], saved["state"])

    on_ranks(2, save)
    on_ranks(3, resume)
    moments = {"optimizer": {"state": {n: {"step": torch.zeros(())} for n in range(6)}}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.load(moments, checkpoint_id=folder / "latest")
    assert [each["step"] for each in moments["optimizer"]["state"].values()] == [1] * 6


def test_wrappers_that_cannot_resume_are_refused(folder, monkeypatch):
    def job(rank):
        with Run(folder) as run:
            with pytest.raises(ValueError, match="'optimizer'.*overlap_with_ddp=False"):
                run.track(optimizer=zero(overlap_with_ddp=True)[1])
            model, _ = fsdp1()
            FullyShardedDataParallel.set_state_dict_type(model, StateDictType.SHARDED_STATE_DICT)
            with pytest.raises(ValueError, match="'model'.*FULL_STATE_DICT"):
                run.track(model=model)
        with monkeypatch.context() as as_in_0_1, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            as_in_0_1.setattr(_tracker, "fsdp1_optimizers", lambda _: [])
            train(folder, fsdp1, 1)
        with pytest.raises(waypost.MismatchError, match="'optimizer'.*each needs its own"):
            train(folder, fsdp1, 2)

    on_ranks(2, job)


def test_values_that_drift_apart_come_back_to_their_own_ranks(folder, monkeypatch):
    monkeypatch.setattr(_comparing, "_FULL_BYTES", 10_000)

    def job(rank):
        mesh = init_device_mesh("cpu", (2,))

        def state(mark):
            one_element, transposed = torch.zeros(1000), torch.zeros(3, 5).T
            one_element[777] = transposed[1, 2] = mark
            return {
                "count": mark,
                "name": f"shard-{mark}",
                "set": {"a", "b", mark},
                "nested": (1, torch.full((2,), mark)),
                "array": np.full(3, mark),
                "one element": one_element,
                "transposed": transposed,
                "large": torch.full((50_000,), mark),
                "replica": DTensor.from_local(torch.full((3,), mark), mesh, [Replicate()]),
                "same": torch.ones(50_000),
            }

        def plain(values):
            return values | {"replica": values["replica"].to_local()}

        with Run(folder) as run, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run.track(values=(values := state(0)), fields=(fields := {}))
            run.track(generator=(generator := random.Random(0)))
            run.save(1)
            assert not caught
            values.update(state(rank))
            fields.update({"only there": "x"} if rank else {})
            generator.seed(rank)
            run.save(2).wait()
            values.update(state(5))
            fields.clear()
            generator.seed(5)
            run.resume()
        assert_same(plain(values), plain(state(rank)))
        assert fields == ({"only there": "x"} if rank else {})
        assert generator.getstate() == random.Random(rank).getstate()

    on_ranks(2, job)
    assert "values.same" not in waypost.load(folder / "latest")["ranks"][1]["differing.entries"]
    with Run(folder) as run, pytest.warns(UserWarning, match="'values.count'.* get rank 0's"):
        run.track(values=(values := {}))
        run.resume(only=["values"])
    assert values["count"] == 0


@pytest.mark.parametrize("step", [1, 2])
def test_a_large_tensor_is_compared_in_full_at_first_and_by_samples_later(
    folder, monkeypatch, step
):
    monkeypatch.setattr(_comparing, "_FULL_BYTES", 1000)

    def job(rank):
        with Run(folder) as run, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run.track(model=nn.ParameterList([large := torch.zeros(50_000)]))
            if step == 2:
                run.save(1)
            large[12_345 : 12_346 if step == 1 else 15_000] = rank
            expected = large.clone()
            run.save(step)
            run.save(3)
            large.fill_(9)
            run.resume()
        assert torch.equal(large, expected)
        return len(caught)

    assert on_ranks(2, job) == [1, 0]


def test_one_element_of_a_buffer_or_a_plain_tensor_is_found_at_once(folder, monkeypatch):
    monkeypatch.setattr(_comparing, "_FULL_BYTES", 1000)

    def job(rank):
        model = nn.Linear(2, 2).requires_grad_(False)
        model.register_buffer("memory", torch.zeros(50_000))
        model.weight, model.bias = nn.Parameter(torch.zeros(50_000), requires_grad=False), None
        replay = {"tensor": torch.zeros(50_000), "array": np.zeros(50_000)}
        with Run(folder) as run, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run.track(model=model, replay=replay)
            run.save(0)
            for step in range(1, 5):  # One difference would bring the others to light.
                [model.memory, model.weight, *replay.values()][step - 1][777] = rank
                run.save(step)
                [model.memory, model.weight, *replay.values()][step - 1][777] = 9
                run.resume()
                assert [model.memory, model.weight, *replay.values()][step - 1][777] == rank

    on_ranks(2, job)


@pytest.mark.parametrize("place", [0, 777, 4999])
def test_the_sample_moves_until_it_finds_a_lasting_difference(folder, monkeypatch, place):
    monkeypatch.setattr(_comparing, "_FULL_BYTES", 1000)
    monkeypatch.setattr(_comparing, "_STEP", 5)

    def job(rank):
        model = nn.ParameterList([weight := torch.zeros(5000)])
        with Run(folder) as run, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run.track(model=model)
            run.save(0)
            weight[place], told = rank, []
            for step in range(1, 6):
                run.save(step)
                told.append(len(caught))
            weight.fill_(9)
            run.resume()
        assert weight[place] == weight.sum() == rank
        return told

    told = on_ranks(2, job)[0]
    assert told[0] == 0 and told[-1] == 1


def test_dicts_that_differ_only_in_their_outline_come_back_to_their_own_ranks(folder):
    def state(rank):
        return {
            "lru": OrderedDict.fromkeys(["ab", "ba"][rank], 1),
            "nested": {"inner": dict.fromkeys(["ab", "ba"][rank], 1)},
            "tasks": {f"task {rank}": {}},
            "sparse": {"only there": {}} if rank else {},
            "numbers": {[1, "1"][rank]: 0},
            "same": {"counts": defaultdict(int, a=1), "empty": {}},
        }

    def job(rank):
        with Run(folder) as run, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            run.track(state(rank))
            run.save(1, state={"extra": {rank: {}}})
        for live in ({name: type(each)() for name, each in state(0).items()}, state(1 - rank)):
            with Run(folder) as run:
                run.track(live)
                run.resume()
            assert repr(live) == repr(state(rank))

    on_ranks(2, job)
    stored = waypost.load(folder / "latest")["ranks"][1]["differing.entries"]
    assert stored.keys() == state(0).keys() - {"same"}


def test_a_checkpoint_wrapper_leaves_no_trace(tmp_path):
    base = layers()[0].state_dict()

    def build(wrap):
        model = layers()
        model[0].load_state_dict(base)
        model[0], model[1] = wrap(model[0]), wrap(model[1])
        model[0].requires_grad_(False)
        model, optimizer = with_adam(model)
        model(torch.randn(6, 4)).sum().backward()
        optimizer.step()
        return model, optimizer

    def same(layer):
        return layer

    for number, (before, after) in enumerate(
        [(same, checkpoint_wrapper), (checkpoint_wrapper, same)]
    ):
        (model, optimizer), folder = build(before), tmp_path / str(number)
        with waypost.Run(folder / "own") as run:
            run.track(model=waypost.Trainable(model), optimizer=optimizer)
            assert "0.weight" not in run.save(1).wait().load()["model"]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            weights, moments = get_state_dict(model, optimizer)
            dcp.save({"model": weights, "optimizer": moments}, checkpoint_id=folder / "stock")
        for source in (folder / "own/latest.pt", folder / "stock"):
            other, resumed = build(after)
            with Run(folder / f"from-{source.name}") as run:
                run.track(model=waypost.Trainable(other), optimizer=resumed)
                run.resume(source, skip=["rng"])
            assert torch.equal(other[1].running_mean, model[1].running_mean)
            assert torch.equal(other[1].weight, model[1].weight)
            states = [each.state_dict()["state"] for each in (resumed, optimizer)]
            torch.testing.assert_close(*states, rtol=0, atol=0)


class Marked(torch.Tensor):
    pass


PICKLED_WITH_A_STORAGE = {
    "subclass": lambda values: values.as_subclass(Marked),
    "quantized": lambda values: torch.quantize_per_tensor(values, 1, 0, torch.qint8),
    "storage": lambda values: values.untyped_storage(),
}


@pytest.mark.parametrize("kind", PICKLED_WITH_A_STORAGE)
def test_a_storage_is_compared_by_its_bytes_and_not_its_address(folder, kind):
    def job(rank):
        with warnings.catch_warnings(record=True) as caught, Run(folder) as run:
            warnings.simplefilter("always")
            made = [PICKLED_WITH_A_STORAGE[kind](torch.ones(8) * each) for each in (1, 1, 2, 3)]
            run.track(state={"equal": made[rank], "unequal": made[2 + rank]})
            run.save(1)
        return [str(each.message) for each in caught if "ranks differ" in str(each.message)]

    (message,), _ = on_ranks(2, job)
    assert "'state.unequal'" in message and "'state.equal'" not in message
