"""Optimizers and schedulers of odd shapes: inside each other, or with state that torch casts."""

import collections
import copy
import time
import warnings

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn
from torch.optim import lr_scheduler as lrs

from support import assert_same
from support.resuming import resumed, saved
from waypost import MismatchError, Run


class Mixed(torch.optim.Optimizer):
    """Its state has other types than its bfloat16 parameters, at several depths."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            state = self.state[p]
            if not state:
                state["moment"] = torch.zeros(p.shape)
                state["deep"] = {"pair": ([torch.zeros(p.shape)], torch.tensor([257, 1001]))}
                state["recent"] = collections.deque(maxlen=2)
                state["mode"], state["scale"] = "fast", np.float32(1)
            state["moment"].lerp_(p.grad.float(), 0.1)
            state["deep"]["pair"][0][0].add_(state["moment"].square())
            state["recent"].append(p.grad.float() / 3)
            state["scale"] *= 0.9
            p -= self.param_groups[0]["lr"] * (state["moment"] + sum(state["recent"]))


class SharingGroups(torch.optim.Optimizer):
    """Leaves its inner optimizer and its count out of its state dict."""

    def __init__(self, inner):
        super().__init__(inner.param_groups, {})
        self.inner, self.param_groups, self.count = inner, inner.param_groups, 0

    def step(self):
        self.count += 1
        if self.count % 4:
            self.inner.step()


class Delegating(torch.optim.Optimizer):
    def __init__(self, inner):
        self.optimizer, self.defaults = inner, inner.defaults
        self.state, self.param_groups = inner.state, inner.param_groups

    def step(self):
        self.optimizer.step()

    def state_dict(self):
        return {"wrapped": self.optimizer.state_dict()}

    def load_state_dict(self, state):
        self.optimizer.load_state_dict(state["wrapped"])


class Forgetful:
    def __init__(self, inner):
        self.parts, self.count = [inner], 0
        self.config = OmegaConf.create({"unset": "???"})  # Reading it raises.

    def step(self):
        self.count += 1
        self.parts[0].step()

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        vars(self).update(state)


class Exposing(Forgetful):
    def state_dict(self):
        return {"parts": self.parts, "count": self.count}


class WarmUp(lrs.LRScheduler):
    def __init__(self, optimizer, then):
        self.then = then
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 1:
            self.then.step()


class ForgetfulWarmUp(WarmUp):
    def state_dict(self):
        return {"last_epoch": self.last_epoch}


class ExposingWarmUp(WarmUp):
    def state_dict(self):
        return dict(vars(self))


def build(wrap, warm_up, seed):
    torch.manual_seed(seed)
    model = nn.Linear(3, 2).bfloat16()
    inner = Mixed(model.parameters())
    optimizer = wrap(inner)
    scheduled = optimizer if isinstance(optimizer, torch.optim.Optimizer) else inner
    then = lrs.CosineAnnealingLR(scheduled, 9)
    return (
        {"model": model, "optimizer": optimizer, "scheduler": warm_up(scheduled, then)},
        inner,
        then,
    )


def train(folder, until, seed, wrap, warm_up):
    objects, inner, then = build(wrap, warm_up, seed)
    with Run(folder) as run, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected call of")
        run.track(objects)
        run.resume()
        assert objects["scheduler"].then is then
        for _ in range(run.step, until):
            objects["model"].zero_grad()
            objects["model"](torch.randn(4, 3).bfloat16()).square().sum().backward()
            objects["optimizer"].step()
            objects["scheduler"].step()
        run.save(until, wait=True)
    state = copy.deepcopy(inner.state_dict())
    for each in state["state"].values():
        each["scale"], each["recent"] = repr(each["scale"]), list(each["recent"])
    return objects["model"].state_dict(), state, then.last_epoch


WRAPS = [lambda inner: inner, SharingGroups, Delegating, Forgetful, Exposing]
WRAPS += [lambda inner: Forgetful(Delegating(SharingGroups(inner)))]


@pytest.mark.parametrize("wrap", WRAPS)
@pytest.mark.parametrize("warm_up", [WarmUp, ForgetfulWarmUp, ExposingWarmUp])
def test_inner_objects_resume_exactly_and_where_they_are(tmp_path, wrap, warm_up):
    for until in (3, 5):
        train(tmp_path / "stopped", until, 0 if until == 3 else 1, wrap, warm_up)
    resumed = train(tmp_path / "stopped", 8, 2, wrap, warm_up)
    assert_same(resumed, train(tmp_path / "straight", 8, 0, wrap, warm_up))


def test_a_wrapper_that_saves_its_inner_optimizer_is_stored_as_it_is(folder):
    train(folder, 2, 0, Delegating, ExposingWarmUp)
    stored = torch.load(folder / "latest.pt", weights_only=False)
    assert list(stored["optimizer"]) == ["wrapped"] and stored["scheduler"]["optimizer"] is None


class Failing(Forgetful):
    def load_state_dict(self, state):
        if state["count"]:
            raise RuntimeError("failing")


@pytest.mark.parametrize("wrap", WRAPS)
def test_a_failed_resume_leaves_inner_objects_as_they_were(folder, wrap):
    failing = Failing(None)
    for seed in (0, 1):
        objects, inner, then = build(wrap, WarmUp, seed)
        with Run(folder) as run:
            run.track(objects, failing=failing)
            for _ in range(3 - seed):
                objects["model"](torch.randn(4, 3).bfloat16()).sum().backward()
                objects["optimizer"].step()
                objects["model"].zero_grad()
                objects["scheduler"].step()
            failing.count = 1 - seed
            if seed == 0:
                run.save(1)
                continue
            group, moment = inner.param_groups[0], inner.state[objects["model"].bias]["moment"]
            rate = group["lr"]
            with pytest.raises(RuntimeError, match="failing"):
                run.resume()
    assert inner.param_groups[0] is group and group["lr"] == rate and then.last_epoch == 1
    assert inner.state[objects["model"].bias]["moment"] is moment
    assert objects["scheduler"].then is then


def test_a_pickled_copy_of_an_inner_scheduler_goes_into_the_live_one(folder, path):
    def make():
        optimizer = torch.optim.SGD([torch.zeros(1)], 0.1)
        return WarmUp(optimizer, lrs.ExponentialLR(optimizer, 0.5))

    old, new = make(), make()
    old.then.last_epoch, live = 7, new.then
    torch.save({"scheduler": old.state_dict(), "step": 1}, path)
    with Run(folder) as run:
        run.track(scheduler=new)
        run.resume(path, skip=["rng"], allow=[lrs.ExponentialLR, torch.optim.SGD])
    assert new.then is live and live.last_epoch == 7 and live.optimizer is new.optimizer


def test_an_inner_object_that_is_gone_is_refused(folder):
    for wrapper in (Exposing(torch.optim.SGD([torch.zeros(1)], 0.1)), Exposing(None)):
        with Run(folder) as run:
            run.track(wrapper=wrapper)
            if wrapper.parts[0] is not None:
                run.save(1)
                continue
            with pytest.raises(MismatchError, match="'parts.0' has state; create that"):
                run.resume()


def test_hydras_lists_in_an_optimizer_need_no_allow(folder):
    for _ in range(2):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.param_groups[0]["betas"] = OmegaConf.create([0.8, 0.9])
        with Run(folder) as run:
            run.track(model=model, optimizer=optimizer)
            run.resume()
            run.save(run.step + 1)
    assert optimizer.param_groups[0]["betas"] == [0.8, 0.9]


HOLDERS = {
    "list": lambda master: [master],
    "tuple": lambda master: (master,),
    "deep": lambda master: {"layers": [{"weights": (master, 1)}]},
}


@pytest.mark.parametrize("hold", HOLDERS.values(), ids=HOLDERS)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_master_weights_are_warned_of_and_resume_once_tracked(tmp_path, hold, requires_grad):
    def train(folder, until, is_tracked):
        master = torch.ones(3, requires_grad=requires_grad)
        optimizer = torch.optim.Adam([master], 0.1)
        with Run(tmp_path / folder) as run:
            run.track(optimizer=optimizer, **{"masters": hold(master)} if is_tracked else {})
            run.resume()
            for step in range(run.step + 1, until + 1):
                master.grad = master.detach() * step
                optimizer.step()
                optimizer.zero_grad()
                run.save(step)
        return master

    with pytest.warns(UserWarning, match=r"steps 1 tensor\(s\) that nothing tracked") as caught:
        train("warned", 2, is_tracked=False)
    assert len(caught) == 1
    train("stopped", 2, is_tracked=True)
    assert torch.equal(train("stopped", 4, True), train("straight", 4, True))


@pytest.mark.parametrize("copied", [False, True])
def test_parameters_that_are_passed_as_state_are_no_cause_for_a_warning(run, copied):
    model = nn.Linear(2, 2)
    run.track(optimizer=torch.optim.Adam(model.parameters()))
    state = copy.deepcopy(model.state_dict()) if copied else model.state_dict()
    assert "model" in run.save(1, state={"model": state}).wait().load()


class Meter:
    def __init__(self, saved):
        self.window, self.total, self.seconds, self.saved = 10, 0, 0.0, saved

    def state_dict(self):
        return {name: getattr(self, name) for name in self.saved}

    def load_state_dict(self, state):
        vars(self).update(state)


@pytest.mark.parametrize("saved", [[], ["window"]])
def test_a_state_dict_that_shows_no_change_is_warned_of(run, saved):
    run.track(forgetful=(forgetful := Meter(saved)), sound=(sound := Meter(["total", "window"])))
    run.save(1)
    for meter in (forgetful, sound):
        meter.total, meter.seconds = 10, 0.5
    with pytest.warns(
        UserWarning, match="'forgetful' has changed its 'total', 'seconds'"
    ) as caught:
        run.save(2)
    assert len(caught) == 1


class Nesting(torch.optim.Optimizer):
    """Keeps a count in the inner table, and stores a copy of that table under a key of its own."""

    def __init__(self, parameters):
        self.inner = torch.optim.Adam(parameters)
        self.state, self.param_groups, self.defaults = self.inner.state, self.inner.param_groups, {}

    def step(self):
        self.inner.step()
        self.state["own"] = {"count": self.state["own"].get("count", 0) + 1}

    def state_dict(self):
        inner = self.inner.state_dict()
        return {
            "base": inner | {"state": {key: dict(each) for key, each in inner["state"].items()}}
        }

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["base"])


def test_a_wrapper_that_nests_and_copies_its_table_is_stored_once_and_takes_a_skip(folder):
    def build():
        model = torch.nn.Linear(1, 1)
        model(torch.ones(1)).backward()
        return {"model": model, "optimizer": Nesting(model.parameters())}

    (old := build())["optimizer"].step()
    assert list(saved(folder, **old).load()["optimizer"]) == ["base"]
    resumed(folder, new := build(), skip=["optimizer.base.state.0.exp_avg"])
    assert not new["optimizer"].state[new["model"].weight]["exp_avg"].any()
    new["optimizer"].step()
    assert new["optimizer"].state["own"] == {"count": 2}


class CastingAverage:
    """Casts what it loads to the weights' dtype, as torch-ema does."""

    def __init__(self, value):
        self.shadows = [torch.tensor([value])]

    def state_dict(self):
        return {"shadows": self.shadows}

    def load_state_dict(self, state):
        self.shadows = [each.bfloat16() for each in state["shadows"]]


def test_an_average_that_casts_as_it_loads_keeps_its_dtype_after_a_failure_too(folder):
    class Refusing(CastingAverage):
        def load_state_dict(self, state):
            if state["shadows"][0] == 1:
                raise RuntimeError("no")

    saved(folder, average=CastingAverage(1.001), last=Refusing(1.0))
    average = CastingAverage(2.001)
    with pytest.raises(RuntimeError, match="no"):
        resumed(folder, {"average": average, "last": Refusing(0.0)})
    assert_same(average.shadows, [torch.tensor([2.001])])
    resumed(folder, {"average": average}, skip=["last"])
    assert_same(average.shadows, [torch.tensor([1.001])])


def test_a_time_beside_a_state_that_has_not_moved_is_no_cause_for_a_warning(run):
    class Stopper:
        def __init__(self):
            self.bad, self.last_seen = 0, time.time() - 1

        def state_dict(self):
            return {"bad": self.bad}

        def load_state_dict(self, state):
            self.bad = state["bad"]

    run.track(stopper=(stopper := Stopper()))
    stopper.last_seen = time.time()
    assert run.save(1).wait().load()["stopper"] == {"bad": 0}
