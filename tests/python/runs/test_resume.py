"""`resume`: its sources, its options, its fallback, and that a failure changes nothing."""

import argparse
import collections
import dataclasses
import os
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import waypost
from support import assert_same, damage, names, save_losses, steps
from support.resuming import resumed, saved, state_of
from waypost import Best, DamagedError, Last, MismatchError, Run, Trainable


def make_model(outputs=2):
    layers = {"body": nn.Linear(3, 3), "norm": nn.BatchNorm1d(3), "head": nn.Linear(3, outputs)}
    return nn.Sequential(collections.OrderedDict(layers))


def trained(outputs=2):
    model = make_model(outputs)
    optimizer = torch.optim.Adam(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    scheduler.step()
    return {"model": model, "optimizer": optimizer, "scheduler": scheduler}


class Box:
    def __init__(self, **values):
        self.values = values

    def state_dict(self):
        return self.values

    def load_state_dict(self, state):
        self.values.update(state)
        if state.get("poisoned"):
            raise RuntimeError("poisoned")


def test_each_kind_of_source(folder):
    tensor = torch.zeros(1)
    with Run(folder, keep=[Last(3), Best(1, "loss", "min")]) as run:
        run.track(tensor=tensor)
        assert run.resume() is None and run.resume("best") is None and run.step == 0
        for step, loss in enumerate([0.5, 0.1, 0.9], 1):
            tensor.fill_(step)
            run.save(step, {"loss": loss})
        run.wait()
        first = run.checkpoints[0]
        sources = [("best", 2), ("latest", 3), (1, 1), (folder / "best.pt", 2), (first, 1)]
        for source, step in sources:
            assert run.resume(source).step == run.step == tensor.item() == step
    assert str(folder) not in Path("/proc/self/maps").read_text()


def test_resuming_from_another_run_leaves_that_run_alone(folder, tmp_path):
    objects = trained()
    source = saved(tmp_path / "other", **objects)
    with Run(folder, keep=[Last(1)]) as run:
        run.track(fresh := trained())
        assert run.resume(source).step == run.step == 1
        save_losses(run, [0] * 5, first=2)
    assert_same(state_of(fresh), state_of(objects))
    assert names(tmp_path / "other") == ["latest.pt", "step-00000001.pt"]


HARMS = {
    "flipped": damage,
    "truncated": lambda path: os.truncate(path, 700),
    "emptied": lambda path: os.truncate(path, 0),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "start lost": lambda path: path.write_bytes(bytes(512) + path.read_bytes()[512:]),
}


@pytest.mark.parametrize("harm", HARMS.values(), ids=HARMS)
@pytest.mark.parametrize("journal", [True, False])
def test_resume_passes_over_damage_and_says_so(folder, harm, journal):
    tensor = torch.zeros(9)
    with Run(folder, keep=[Last(2)]) as run:
        run.track(tensor=tensor)
        older = run.save(100).wait().path
        tensor += 1
        newer = run.save(200).wait().path
    harm(newer)
    if not journal:
        (folder / ".waypost" / "journal").unlink()
    with Run(folder, keep=[Last(2)]) as run:
        run.track(tensor=tensor)
        with pytest.warns(UserWarning, match="(?s)from step 100.*step-00000200"):
            assert run.resume().step == 100
        assert tensor.sum() == 0 and run.latest.step == 100
        with pytest.raises(DamagedError):
            run.resume(200)
        harm(older)
        with pytest.raises(DamagedError, match="(?s)step-00000200.*step-00000100"):
            run.resume()
        save_losses(run, [0, 0, 0], first=200)
        assert steps(run) == [201, 202] and newer.exists() and older.exists()


def test_best_falls_back_to_the_next_best(folder):
    with Run(folder, keep=[Best(3, "loss", "min")]) as run:
        save_losses(run, [0.2, 0.1, 0.3])
        damage(run.best.path)
        with pytest.warns(UserWarning, match="step-00000002"):
            assert run.resume("best").step == 1


def test_starting_beside_checkpoints_of_others_is_not_silent(folder):
    folder.mkdir()
    torch.save({}, folder / "epoch_9.pt")
    with Run(folder) as run, pytest.warns(UserWarning, match="new run.*epoch_9.pt"):
        assert run.resume() is None


def test_a_mismatch_is_raised_without_fallback_or_change(folder):
    objects = trained()
    saved(folder, **objects)
    saved(folder, **trained(outputs=5))
    before = state_of(objects), torch.get_rng_state()
    with pytest.raises(MismatchError, match=r"'head.weight' has shape \(5, 3\).*\(2, 3\)"):
        resumed(folder, objects)
    assert_same((state_of(objects), torch.get_rng_state()), before)


def test_an_object_that_fails_halfway_takes_everything_back(folder):
    saved(folder, **trained(), tensor=torch.ones(2), counts={"n": 1}, box=Box(x=1, poisoned=True))
    objects = {**trained(), "box": Box(x=0, poisoned=False)}
    tensor, counts = torch.zeros(2), {"n": 0}
    before = state_of(objects), torch.get_rng_state(), random.getstate()
    with Run(folder) as run:
        run.track({"tensor": tensor, "counts": counts, **objects})
        with pytest.raises(RuntimeError, match="poisoned"):
            run.resume()
        assert run.step == 0
    assert_same((state_of(objects), torch.get_rng_state(), random.getstate()), before)
    assert tensor.sum() == 0 and counts == {"n": 0}


def test_a_model_whose_hook_fails_is_taken_back(folder):
    saved(folder, model=make_model())
    model = make_model()
    failures = [RuntimeError("hook")]

    def hook(*_):
        if failures:
            raise failures.pop()

    model.head.register_load_state_dict_post_hook(hook)
    before = state_of({"model": model})
    with pytest.raises(RuntimeError, match="hook"):
        resumed(folder, {"model": model})
    assert_same(state_of({"model": model}), before)


def test_only_and_skip_reach_inside_objects(folder):
    old = trained(outputs=5)
    saved(folder, **old, box=Box(count=7, stop=True))
    new = {**trained(), "box": Box(count=0, stop=False)}
    head, rng = new["model"].head.weight.clone(), torch.get_rng_state()
    resumed(folder, new, only=["model", "box"], skip=["model.head", "box.stop"])
    assert torch.equal(new["model"].body.weight, old["model"].body.weight)
    assert torch.equal(new["model"].head.weight, head)
    assert new["box"].values == {"count": 7, "stop": False}
    assert torch.equal(torch.get_rng_state(), rng)
    for typo in ("optimiser", "box.stpo"):
        with pytest.raises(ValueError, match=f"'{typo}', which matches nothing"):
            resumed(folder, new, only=["box"], skip=[typo])


def test_strict_decides_on_names_that_one_side_lacks(folder):
    saved(folder, model=make_model())
    grown = make_model().append(nn.Linear(2, 2))
    with pytest.raises(MismatchError, match="file lacks '3.weight'"):
        resumed(folder, {"model": grown})
    with pytest.warns(UserWarning, match="not exact.*'3.weight'"):
        resumed(folder, {"model": grown}, strict=False)
    with pytest.raises(MismatchError, match="no key matches"):
        resumed(folder, {"model": nn.Linear(3, 3)}, strict=False)
    with pytest.raises(MismatchError, match="'ema'.*no such entry"):
        resumed(folder, {"model": make_model(), "ema": make_model()})


def test_forgetting_to_track_something_is_reported(folder):
    saved(folder, **trained())
    with pytest.warns(UserWarning, match="'optimizer', 'scheduler' was saved"):
        resumed(folder, {"model": make_model()})
    resumed(folder, {"model": make_model()}, only=["model"])


def test_a_scheduler_that_is_in_no_entry_is_reported_at_the_first_save(folder, tmp_path):
    objects = trained()
    scheduler = objects.pop("scheduler")
    with Run(folder) as run:
        run.track(objects)
        with pytest.warns(UserWarning, match="scheduler of 'optimizer' is not tracked"):
            run.save(1)
        run.save(2)
    saved(tmp_path / "wrapped", **objects, box=Box(inner=[scheduler.state_dict()]))
    with Run(tmp_path / "extra") as run:
        run.track(objects)
        run.save(1, state={"schedule": scheduler.state_dict()})


def scheduled(make):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0, momentum=0.9)
    return {"model": model, "optimizer": optimizer, "scheduler": make(optimizer)}


def next_rate(objects):
    objects["optimizer"].step()
    objects["scheduler"].step()
    return objects["optimizer"].param_groups[0]["lr"]


@pytest.mark.parametrize("chained", [False, True])
def test_a_scheduler_that_holds_one_of_torchs_functions_resumes(folder, chained):
    def make(optimizer):
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1.0, total_steps=20)
        scheduler.anneal_func = scheduler._annealing_cos  # As older torch does.
        return torch.optim.lr_scheduler.ChainedScheduler([scheduler]) if chained else scheduler

    before, after = scheduled(make), scheduled(make)
    next_rate(before)
    saved(folder, **before)
    resumed(folder, after)
    assert next_rate(after) == next_rate(before)


def halved(rate):
    return rate / 2


class Switching(torch.optim.lr_scheduler.LRScheduler):
    curve = float

    def get_lr(self):
        return [self.curve(rate) for rate in self.base_lrs]


def test_a_users_function_in_a_scheduler_is_never_dropped(folder):
    before, after = scheduled(Switching), scheduled(Switching)
    before["scheduler"].curve = halved
    with pytest.warns(UserWarning, match="'scheduler.curve' holds .*halved"):
        saved(folder, **before)
    resumed(folder, after, allow=[halved])
    assert next_rate(after) == 0.5


def test_optimizer_state_never_goes_to_another_parameter(folder):
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    saved(folder, model=model, optimizer=torch.optim.Adam(model.parameters()))
    swapped = torch.optim.Adam([*model[1].parameters(), *model[0].parameters()])
    with pytest.raises(MismatchError, match="was 'model.0.weight'.*now 'model.1.weight'"):
        resumed(folder, {"model": model, "optimizer": swapped})
    with pytest.raises(MismatchError, match="was Adam and is now SGD"):
        resumed(folder, {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.1)})


def test_float32_moments_of_bfloat16_parameters_are_not_rounded(folder):
    parameter = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
    optimizer = torch.optim.SGD([parameter], 0.1, momentum=0.9)
    moment = optimizer.state[parameter]["momentum_buffer"] = torch.randn(3)
    saved(folder, parameter=parameter, optimizer=optimizer)
    resumed(folder, {"parameter": parameter, "optimizer": optimizer})
    assert_same(optimizer.state[parameter]["momentum_buffer"], moment)


def test_a_skipped_optimizer_takes_its_schedulers_rate(folder):
    saved(folder, **trained())
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    with pytest.warns(UserWarning, match="'optimizer' starts afresh, but 'scheduler'"):
        resumed(folder, objects, skip=["optimizer"])
    assert optimizer.param_groups[0]["lr"] == 0.5 and not optimizer.state


@pytest.mark.parametrize("layout", ["bare", "wrapped", "nested", "checkpoint"])
def test_init_gives_a_new_run_its_weights_and_is_then_ignored(folder, tmp_path, path, layout):
    source = trained()
    weights = source["model"].state_dict()
    if layout == "checkpoint":
        path = saved(tmp_path / "other", **source).path
    else:
        wrapped = {f"module.{key}": value for key, value in weights.items()}
        torch.save(
            {"bare": weights, "wrapped": wrapped, "nested": {"state_dict": weights}}[layout], path
        )
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters())
    with Run(folder) as run:
        run.track(model=model, optimizer=optimizer)
        assert run.resume(init=path) is None and run.step == 0 and not optimizer.state
        assert_same(model.state_dict(), weights)
        run.save(1)
        assert run.resume(init=tmp_path / "gone.pt").step == 1


def test_wrappers_leave_no_trace_in_the_keys(folder):
    def wrapped():
        model = make_model()
        model.norm = torch.compile(model.norm)
        model.head = nn.DataParallel(torch.compile(model.head))
        return torch.compile(nn.DataParallel(model))

    source, plain, target = wrapped(), make_model(), wrapped()
    stored = torch.load(saved(folder, model=source).path)["model"]
    assert list(stored) == list(plain.state_dict())
    assert stored._metadata == plain.state_dict()._metadata
    for model in (plain, target):
        resumed(folder, {"model": model})
        assert_same(list(model.state_dict().values()), list(source.state_dict().values()))


def test_ddp_leaves_no_trace_in_the_keys(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meet", world_size=1, rank=0)
    try:
        checkpoint = saved(folder, model=nn.parallel.DistributedDataParallel(make_model()))
    finally:
        torch.distributed.destroy_process_group()
    assert list(torch.load(checkpoint.path)["model"]) == list(make_model().state_dict())


def test_trainable_leaves_frozen_parameters_out(folder):
    old, new = make_model(), make_model()
    for model in (old, new):
        model.body.requires_grad_(False)
    stored = torch.load(saved(folder, model=Trainable(old)).path)["model"]
    assert "body.weight" not in stored and "norm.running_mean" in stored
    with pytest.warns(UserWarning, match="frozen 'body.weight', 'body.bias' is not in the file"):
        resumed(folder, {"model": Trainable(new)})
    assert torch.equal(new.head.weight, old.head.weight)
    assert not torch.equal(new.body.weight, old.body.weight)


def test_trainable_loads_its_entry_outside_a_run_and_still_checks_it(folder):
    old, new, wider = make_model(), make_model(), make_model(outputs=5)
    for model in (old, new, wider):
        model.body.requires_grad_(False)
    state = saved(folder, model=Trainable(old)).load()["model"]
    Trainable(new).load_state_dict(state)
    assert torch.equal(new.head.weight, old.head.weight)
    with pytest.raises(MismatchError, match=r"shape \(2, 3\) in the state dict"):
        Trainable(wider).load_state_dict(state)
    with pytest.raises(MismatchError, match="the state dict lacks 'body.weight', 'body.bias'. No"):
        Trainable(make_model()).load_state_dict(state)
    with pytest.raises(MismatchError, match="lacks 'body.weight'.*freeze that and track Trainable"):
        resumed(folder, {"model": make_model()})


def test_one_error_names_all_that_changed_shape(folder):
    saved(folder, model=make_model())
    model, changed = make_model(outputs=5), ["model.head.weight", "model.head.bias"]
    with pytest.raises(MismatchError, match="1 more changed shape") as caught:
        resumed(folder, {"model": model})
    assert f"skip={changed}" in str(caught.value)
    assert resumed(folder, {"model": model}, skip=changed).step == 1


def test_a_file_from_an_older_script_says_what_keeps_it_from_resuming(folder, path):
    objects = {"model": make_model(), "box": Box(x=1)}
    torch.save({"model_state_dict": objects["model"].state_dict(), "box": {}, "epoch": 7}, path)
    with pytest.warns(UserWarning, match="counts by 'epoch'.*goes on from step 0"):
        with pytest.raises(MismatchError, match="'model_state_dict'.*track it under that name"):
            resumed(folder, objects, path)
        assert resumed(folder, objects, path, only=["box"]).step == 0


def test_generators_go_on_from_where_they_were(folder):
    generators = {
        "python": random.Random(1),
        "torch": torch.Generator().manual_seed(1),
        "pcg": np.random.default_rng(1),
        "philox": np.random.Generator(np.random.Philox(1)),
        "legacy": np.random.RandomState(1),
    }

    def draw():
        own = [each.random() for name, each in generators.items() if name != "torch"]
        shared = [random.gauss(0, 1), np.random.randn(), torch.rand(1).item()]
        return [*own, *shared, torch.rand(1, generator=generators["torch"]).item()]

    draw()
    torch.load(saved(folder, **generators).path)
    expected = draw()
    resumed(folder, generators)
    assert draw() == expected


@dataclasses.dataclass
class Progress:
    epoch: int = 0
    losses: list = dataclasses.field(default_factory=list)
    helper: object = None


def test_containers_are_restored_in_place(folder):
    def make(value):
        return {
            "progress": Progress(value, [0.5] * value, nn.Linear(1, 1)),
            "things": {
                "learned": nn.Parameter(torch.full((2,), float(value))),
                "grown": torch.ones(value),
                "nets": [nn.Linear(1, 1)],
                "inner": {"n": value, f"key{value}": 0},
            },
            "array": np.full(3, value),
            "memory": collections.deque(range(value), maxlen=9),
        }

    old, new = make(3), make(1)
    torch.load(saved(folder, **old).path)
    learned, inner, net = (new["things"][key] for key in ("learned", "inner", "nets"))
    resumed(folder, new)
    assert (new["progress"].epoch, new["progress"].losses) == (3, [0.5] * 3)
    assert torch.equal(new["progress"].helper.weight, old["progress"].helper.weight)
    assert learned is new["things"]["learned"] and learned.tolist() == [3, 3]
    assert inner == {"n": 3, "key3": 0} and len(new["things"]["grown"]) == 3
    assert torch.equal(net[0].bias, old["things"]["nets"][0].bias)
    assert new["array"].tolist() == [3] * 3 and new["memory"] == old["memory"]
    with pytest.raises(MismatchError, match="'progress.helper'.*create it"):
        resumed(folder, {**new, "progress": Progress()})


def test_one_initial_tensor_under_two_keys_gets_both_values(folder):
    saved(folder, sums={"a": torch.ones(2), "b": torch.full((2,), 2.0)})
    sums = dict.fromkeys("ab", torch.zeros(2))
    resumed(folder, {"sums": sums})
    assert (sums["a"].tolist(), sums["b"].tolist()) == ([1, 1], [2, 2])


def test_a_dict_that_jax_cannot_walk_is_saved_beside_jax(run):
    pytest.importorskip("jax")
    run.track(counts={1: 1, None: 2})
    assert run.save(1).wait().load()["counts"] == {1: 1, None: 2}


def test_a_stale_jax_container_is_reported(run):
    import jax.numpy as jnp

    run.track(params={"w": jnp.zeros(2)})
    run.save(1)
    with pytest.warns(UserWarning, match="stale.*state="):
        run.save(2)


class Tokenizer:
    pass


def test_classes_in_tracked_state_need_allow(folder):
    with pytest.warns(UserWarning, match="allow="):
        saved(folder, things={"tokenizer": Tokenizer()})
    things = {}
    with pytest.raises(waypost.UnsafeError, match="things.tokenizer"):
        resumed(folder, {"things": things})
    resumed(folder, {"things": things}, allow=[Tokenizer])
    assert type(things["tokenizer"]) is Tokenizer


def test_an_object_that_was_tracked_after_resume_cannot_be_saved_over(folder):
    saved(folder, weights=torch.ones(2))
    with Run(folder) as run:
        run.resume()
        run.track(weights=torch.zeros(2))
        for call in (run.due, run.save):
            with pytest.raises(ValueError, match="'weights' was tracked after resume"):
                call(2)
        run.resume()
        assert run.save(2).wait().load()["weights"].sum() == 2


def test_lists_inside_a_dict_stay_the_callers(folder):
    saved(folder, log={"losses": [7, 8], "seen": {1}, "recent": collections.deque([3], 2)})
    log = {"losses": [0] * 5, "seen": set(), "recent": collections.deque(maxlen=2)}
    held = list(log.values())
    resumed(folder, {"log": log}, strict=False)
    assert held == [[7, 8], {1}, collections.deque([3])]


def test_a_view_in_a_container_is_replaced_and_not_written_through(folder):
    saved(folder, cache={"batch": torch.ones(2)}, memory=[torch.ones(2)])
    dataset, other = torch.zeros(9), torch.zeros(2)
    cache, memory = {"batch": dataset[:2]}, [other]
    resumed(folder, {"cache": cache, "memory": memory})
    assert dataset.sum() == other.sum() == 0 and cache["batch"].sum() == memory[0].sum() == 2


def test_records_that_are_added_after_track_come_back(folder):
    history = []
    with Run(folder) as run:
        run.track(history=history)
        history.append(argparse.Namespace(loss=0.5))
        run.save(1)
    again = []
    resumed(folder, {"history": again})
    assert again == history


def test_a_new_field_is_not_dropped(folder):
    saved(folder, args=argparse.Namespace(old=1))
    args = argparse.Namespace(old=0, new=2)
    with pytest.raises(MismatchError, match="lacks 'new'"):
        resumed(folder, {"args": args})
    with pytest.warns(UserWarning, match="lacks 'new'|'args.old' was built as 0") as caught:
        resumed(folder, {"args": args}, strict=False)
    assert len(caught) == 2
    assert args == argparse.Namespace(old=1, new=2)


class Copying(Box):
    def load_state_dict(self, state):
        self.values["x"].copy_(state["x"])


def test_other_objects_are_checked_by_class_and_shape(folder):
    saved(folder, box=Copying(x=torch.ones(1)))
    with pytest.raises(MismatchError, match="was Copying and is now Box"):
        resumed(folder, {"box": Box()})
    box = Copying(x=torch.zeros(4))
    with pytest.raises(MismatchError, match=r"'box.x' has shape \(1,\)"):
        resumed(folder, {"box": box})
    assert box.values["x"].sum() == 0


def test_a_layer_that_was_trained_and_then_frozen_is_still_saved(run):
    model = make_model()
    run.track(model=Trainable(model))
    model.body.requires_grad_(False)
    assert "body.weight" in run.save(1).wait().load()["model"]


def test_different_values_are_not_loaded_into_tied_parameters(folder):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    saved(folder, model=model)
    model[1].weight = model[0].weight
    with pytest.raises(MismatchError, match="tied here"):
        resumed(folder, {"model": model})


def test_a_slip_in_skip_shows_in_a_new_run_already(run):
    with pytest.warns(UserWarning, match="'optimzer', which is not tracked"):
        run.resume(skip=["optimzer"])


def test_a_tracked_global_generator_is_restored_although_rng_is_skipped(folder):
    saved(folder, generator=torch.default_generator)
    expected = torch.rand(2)
    resumed(folder, {"generator": torch.default_generator}, skip=["rng"])
    assert torch.equal(torch.rand(2), expected)
