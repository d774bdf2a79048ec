"""A save in the middle of gradient accumulation is reported, and no other save is."""

import copy
import io

import pytest
import torch
from torch import nn

from support import needs_torch
from waypost import Run


class Job:
    def __init__(self, to_none):
        self.model, self.critic = nn.Linear(2, 2), nn.Linear(2, 1)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        self.judge = torch.optim.SGD(self.critic.parameters(), lr=0.1)
        self.to_none = to_none

    def loss(self):
        return self.critic(self.model(torch.randn(4, 2))).sin().mean()

    def clear(self, optimizer=None):
        (optimizer or self.optimizer).zero_grad(self.to_none)


def clears_after_the_update(job, step):
    job.loss().backward()
    if step % 3 == 0:
        job.optimizer.step()
        job.clear()


def clears_before_the_first_part(job, step):
    if step % 3 == 1:
        job.clear()
    job.loss().backward()
    if step % 3 == 0:
        nn.utils.clip_grad_norm_(job.model.parameters(), 0.1)
        job.optimizer.step()


def clears_at_the_top(job, step):
    job.clear()
    job.loss().backward()
    job.optimizer.step()


def clears_through_data(job, step):
    for parameter in job.model.parameters():
        if parameter.grad is not None:
            parameter.grad.data.zero_()
    job.loss().backward()
    job.optimizer.step()


def trains_the_critic_first(job, step):
    for optimizer in (job.judge, job.optimizer):
        job.clear(optimizer)
        job.loss().backward()
        optimizer.step()


def trains_the_critic_last_and_seldom(job, step):
    for optimizer in (job.optimizer, job.judge)[: 1 + step % 2]:
        job.clear(optimizer)
        job.loss().backward()
        optimizer.step()


def skips_some_updates(job, step):
    job.clear()
    job.loss().backward()
    if step % 2:
        job.optimizer.step()


def updates_by_hand(job, step):
    job.clear()
    job.loss().backward()
    for parameter in job.model.parameters():
        parameter.data -= 0.1 * parameter.grad


def overwrites_gradients(job, step):
    parameters = list(job.model.parameters())
    for parameter, new in zip(parameters, torch.autograd.grad(job.loss(), parameters), strict=True):
        if parameter.grad is None or job.to_none:
            parameter.grad = new
        else:
            parameter.grad.data.copy_(new)
    job.optimizer.step()


def clears_in_a_closure(job, step):
    job.optimizer.step(lambda: (job.clear(), job.loss().backward()))


@pytest.fixture(params=[True, False], ids=["to none", "to zero"])
def job(request):
    return Job(request.param)


def train(run, job, loop, steps):
    run.track(model=job.model, optimizer=job.optimizer, critic=job.critic, judge=job.judge)
    for step in steps:
        loop(job, step)
        if run.due(step):
            run.save(step)


@pytest.mark.parametrize(
    "loop",
    [
        clears_at_the_top,
        clears_through_data,
        trains_the_critic_first,
        trains_the_critic_last_and_seldom,
        skips_some_updates,
        updates_by_hand,
        overwrites_gradients,
        clears_in_a_closure,
    ],
)
@pytest.mark.filterwarnings("error")
def test_gradients_that_no_update_will_use_are_not_reported(folder, job, loop):
    with Run(folder, every=1) as run:
        train(run, job, loop, range(1, 7))
        torch.save(job.model, io.BytesIO())
        copy.deepcopy(job.optimizer)
    assert run.step == 6


@pytest.mark.parametrize("loop", [clears_after_the_update, clears_before_the_first_part])
@pytest.mark.filterwarnings("error")
def test_only_the_save_that_cuts_an_accumulation_is_reported_and_only_once(folder, job, loop):
    with Run(folder, every=3) as run:
        train(run, job, loop, range(1, 8))
        with pytest.warns(UserWarning, match=r"accumulating for 'optimizer'.*optimizer.step\(\)"):
            run.save(7)
        for step in (8, 9):
            loop(job, step)
            run.save(step)


@pytest.mark.parametrize("loop", [clears_after_the_update, clears_before_the_first_part])
def test_a_save_in_the_very_first_accumulation_is_reported_by_its_update(run, job, loop):
    train(run, job, loop, [1])
    run.save(1)
    loop(job, 2)
    with pytest.warns(UserWarning, match="accumulating for 'optimizer'"):
        loop(job, 3)


def test_a_lone_optimizer_needs_no_update_to_show_that_it_accumulates(run, job):
    run.track(model=job.model, optimizer=job.optimizer)
    for step in (1, 2):
        clears_after_the_update(job, step)
        run.due(step)
    with pytest.warns(UserWarning, match="accumulating for 'optimizer'"):
        run.save(2)


@needs_torch("2.3")
@pytest.mark.filterwarnings("error")
def test_an_accumulated_update_that_a_scaler_skips_is_not_reported(folder, job):
    scaler = torch.amp.GradScaler("cpu")

    def loop(job, step):
        if step % 2:
            job.clear()
        scaler.scale(job.loss() * (float("inf") if step == 6 else 1)).backward()
        if step % 2 == 0:
            scaler.step(job.optimizer)
            scaler.update()

    with Run(folder, every=2) as run:
        train(run, job, loop, range(1, 11))
    assert scaler.get_scale() == 2**15
