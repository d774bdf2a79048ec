"""The ways in which people write the loop over epochs, each resumed from every save."""

import argparse
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

pytest.importorskip("accelerate")

import waypost
from support.accelerated import new_accelerator, on_processes
from waypost.accelerate import Run


class Job:
    """Its loaders have three, three and two batches."""

    def __init__(self, source):
        self.accelerator, self.source, self.seen = new_accelerator(), source, []
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(1, 4), nn.Dropout(0.2))
        loaders = [DataLoader(torch.arange(size)[:, None], 2, True) for size in (6.0, 6.0, 4.0)]
        self.model, self.optimizer, self.loader, self.twin, self.short = self.accelerator.prepare(
            model, torch.optim.Adam(model.parameters()), *loaders
        )

    def resume(self, run):
        found, self.run = run.resume(self.source or "latest"), run
        self.step = run.step
        return found

    def train(self, *batches, **saved):
        loss = self.model(torch.cat(batches)).square().mean()
        self.accelerator.backward(loss)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.step += 1
        self.seen.append((self.step, loss.item()))
        if self.run.due(self.step, last=not self.source):
            self.run.save(self.step, **saved)


def outcomes(loop, folder):
    """Whether each resume was exact, and all the warnings."""

    def start(source):
        job = Job(source)
        with Run(job.accelerator, folder) as run:
            loop(job, run)
        return job.seen

    def start_all(_):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            whole = start(None)
            exact = [start(step) == whole[step:] for step in range(1, len(whole) + 1)]
        return exact, {str(each.message) for each in caught if each.category is UserWarning}

    return on_processes(1, start_all)[0]


def by_step(job, run):
    job.resume(run)
    for _ in range(run.step // len(job.loader), 2):
        for batch in job.loader:
            job.train(batch)


def by_step_beside_settings(job, run):
    run.track(args=argparse.Namespace(num_train_epochs=20, rate=0.1))
    by_step(job, run)


def one_based(job, run):
    job.resume(run)
    for epoch in range(run.epoch, 2):
        job.loader.set_epoch(epoch + 1)
        for batch in job.loader:
            job.train(batch)


def zipped(*names):
    def loop(job, run):
        job.resume(run)
        for _ in range(run.epoch, 3):
            for batches in zip(*(getattr(job, name) for name in names), strict=False):
                job.train(*batches)

    return loop


@pytest.mark.parametrize(
    "loop",
    [
        by_step,
        by_step_beside_settings,
        one_based,
        zipped("loader", "twin"),
        zipped("loader", "short"),
        zipped("short", "loader"),
    ],
)
def test_these_loops_resume_exactly_and_quietly(folder, loop):
    exact, warned = outcomes(loop, folder)
    assert all(exact) and len(exact) >= 6 and not warned


def counts_in_a_ref(job, run):
    run.track(ep=(epoch := waypost.Ref(0)))
    job.resume(run)
    while epoch.value < 2:
        for batch in job.loader:
            job.train(batch)
        epoch.value += 1


def counts_in_the_state(job, run):
    found = job.resume(run)
    for epoch in range(found.load()["progress"]["epoch"] if found else 0, 2):
        for batch in job.loader:
            job.train(batch, state={"progress": {"epoch": epoch}})


@pytest.mark.parametrize("loop", [counts_in_a_ref, counts_in_the_state])
def test_a_counter_of_the_jobs_own_is_followed_and_the_guess_is_told(folder, loop):
    exact, (warning,) = outcomes(loop, folder)
    assert all(exact) and "goes on in that epoch" in warning


def logs_the_epoch(job, run):
    job.resume(run)
    for epoch in range(run.step // len(job.loader), 2):
        for batch in job.loader:
            job.train(batch, metrics={"epoch": epoch})


def looks_at_all_the_data(job, run):
    job.resume(run)
    mean = sum(batch.sum() for batch in job.loader) / 6
    for _ in range(run.epoch, 2):
        for batch in job.loader:
            job.train(batch - mean)


def trains_on_one_and_then_the_other(job, run):
    job.resume(run)
    for _ in range(run.epoch, 2):
        for loader in (job.loader, job.short):
            for batch in loader:
                job.train(batch)


@pytest.mark.parametrize(
    ("loop", "text"),
    [
        (logs_the_epoch, "'metrics.epoch' may be the loop's count"),
        (looks_at_all_the_data, "Move that loop before resume()"),
        (trains_on_one_and_then_the_other, "are in the epochs"),
    ],
)
def test_a_loop_that_cannot_be_followed_is_warned_of(folder, loop, text):
    exact, warned = outcomes(loop, folder)
    assert not all(exact) and any(text in each for each in warned)


def test_skipping_by_hand_is_refused(folder):
    def skip(_):
        job = Job(None)
        with (
            Run(job.accelerator, folder) as run,
            pytest.raises(ValueError, match="skips by itself"),
        ):
            job.resume(run)
            for batch in job.accelerator.skip_first_batches(job.loader, 1):
                job.train(batch)

    on_processes(1, skip)
