"""What a loop changes beside the weights: numbers and modes in a model, and optimizer groups."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from support import assert_same, run_python
from support.resuming import resumed, saved
from waypost import MismatchError, Run


class Warming(nn.Linear):
    def __init__(self):
        super().__init__(2, 2)
        self.calls, self.scale, self.is_warm, self.mean = 0, 1.0, False, np.zeros(2)
        self.center = torch.zeros(2)
        self.register_forward_pre_hook(lambda *_: None)

    def forward(self, inputs):
        self.calls += 1
        self.scale = self.scale * (0.5 if self.is_warm else 0.9)
        self.is_warm = self.calls > 1
        self.mean, self.center = self.mean + self.calls, self.center + self.scale
        return super().forward(inputs) * self.scale + self.center + float(self.mean[0])


class Growing(nn.Linear):
    """Its number describes a table that a new process does not have."""

    def __init__(self):
        super().__init__(2, 2)
        self.length, self.table = 0, None

    def forward(self, inputs):
        if self.length < len(inputs):
            self.length, self.table = len(inputs), torch.ones(len(inputs), 1)
        return super().forward(inputs) * self.table


def freeze_the_norm(model, optimizer):
    model[1].eval().requires_grad_(False)


def unfreeze(model, optimizer):
    optimizer.add_param_group({"params": model[0].requires_grad_().parameters(), "lr": 0.5})


def train(folder, first_layer, change, steps):
    torch.manual_seed(0)
    model = nn.Sequential(first_layer(), nn.BatchNorm1d(2, affine=True), nn.Linear(2, 1))
    model[0].requires_grad_(False)
    optimizer = torch.optim.Adam(model[1:].parameters())
    with Run(folder) as run:
        run.track(model=model, optimizer=optimizer)
        run.resume()
        for step in range(run.step + 1, steps + 1):
            if step == 2 and change:
                change(model, optimizer)
            optimizer.zero_grad()
            model(torch.randn(4, 2)).square().sum().backward()
            optimizer.step()
            run.save(step)
    return model.state_dict(), optimizer.state_dict()


@pytest.mark.parametrize(
    ("layer", "change"),
    [(Warming, None), (Growing, None), (Growing, freeze_the_norm), (Warming, unfreeze)],
)
def test_a_job_that_restarts_at_every_step_ends_as_an_unbroken_one(tmp_path, layer, change):
    for steps in range(1, 6):
        restarted = train(tmp_path / "restarted", layer, change, steps)
    assert_same(restarted, train(tmp_path / "unbroken", layer, change, 5))


def test_a_number_can_be_skipped_and_stays_after_a_failure(folder):
    with Run(folder) as run:
        run.track(model=(old := Warming()), tensor=torch.zeros(1))
        old.calls, old.scale = 7, float("inf")
        run.save(1)
    new = Warming()
    with pytest.raises(MismatchError):
        resumed(folder, {"model": new, "tensor": torch.zeros(2)})
    assert (new.calls, new.scale) == (0, 1)
    resumed(folder, {"model": new}, skip=["tensor", "model.calls"])
    assert (new.calls, new.scale) == (0, float("inf"))


def test_a_model_that_was_pruned_in_training_is_told_to_prune_first(folder):
    old, new = nn.Linear(4, 4), nn.Linear(4, 4)
    saved(folder, model=prune.l1_unstructured(old, "weight", 0.5))
    with pytest.raises(MismatchError, match="'weight_orig'.*make the same change before resume"):
        resumed(folder, {"model": new})
    resumed(folder, {"model": prune.identity(new, "weight")})
    assert_same(new.state_dict(), old.state_dict())


def policy():
    model = nn.Sequential(nn.Linear(2, 2))
    model[0].optimizer = torch.optim.Adam(model.parameters())
    return model


def step(model, optimizer):
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def test_an_optimizer_in_a_modules_attribute_is_warned_of_once_it_has_stepped(run):
    run.track(model=(model := policy()), target=policy())
    run.save(1)
    step(model, model[0].optimizer)
    with pytest.warns(UserWarning, match="'model.0.optimizer' is not in its module's state_dict"):
        run.save(2)


def test_such_an_optimizer_may_be_tracked_or_passed_as_state(run):
    one, other = policy(), policy()
    run.track(one=one, other=other, optimizer=one[0].optimizer)
    for model in (one, other):
        step(model, model[0].optimizer)
    assert run.save(1, state={"passed": other[0].optimizer.state_dict()}).wait().step == 1


def test_one_tracked_scheduler_does_not_stand_for_another(run):
    models = [policy(), policy()]
    optimizers = [each[0].optimizer for each in models]
    schedulers = [torch.optim.lr_scheduler.StepLR(each, 2) for each in optimizers]
    run.track(models=models, optimizers=optimizers, scheduler=schedulers[0])
    with pytest.warns(UserWarning, match="the scheduler of 'optimizers.1' is not tracked"):
        run.save(1)


def test_accumulation_is_seen_through_accelerates_optimizer(folder):
    """It runs in a process of its own, since an `Accelerator` changes global state."""
    code = """
        import sys, accelerate, pytest, torch, waypost
        accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
        model = torch.nn.Linear(2, 2)
        model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters()))
        with waypost.Run(sys.argv[1]) as run, pytest.warns(UserWarning) as seen:
            run.track(model=model, optimizer=optimizer)
            for step in (1, 2):
                with accelerator.accumulate(model):
                    accelerator.backward(model(torch.ones(2)).sum())
                    optimizer.step()
                    optimizer.zero_grad()
                run.save(step)
        print(*(each.message for each in seen))
    """
    assert "while gradients were accumulating" in run_python(code, folder).stdout
