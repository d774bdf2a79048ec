"""A job that uses Accelerate goes on from any save as the unbroken job did."""

import dataclasses
from functools import partial

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, WeightedRandomSampler

pytest.importorskip("accelerate")

from support.accelerated import (
    SAMPLES,
    RotatingStream,
    Samples,
    SetUp,
    Stream,
    after,
    build,
    on_processes,
    shuffled,
    train,
    train_on,
)

SET_UPS = {
    "default": SetUp(),
    "set_epoch": SetUp(sets_epoch=True, options={"mixed_precision": "bf16"}),
    "stateful": SetUp(loading={"use_stateful_dataloader": True}),
    "seedable": SetUp(loading={"use_seedable_sampler": True}),
    "split": SetUp(loading={"split_batches": True}),
    "uneven": SetUp(partial(shuffled, batch_size=5), {"even_batches": False}),
    "dispatched": SetUp(loading={"dispatch_batches": True}),
    "dispatched and split": SetUp(loading={"dispatch_batches": True, "split_batches": True}),
    "dispatched, drop_last": SetUp(
        partial(shuffled, batch_size=3, drop_last=True), {"dispatch_batches": True}
    ),
    "stream": SetUp(lambda: DataLoader(Stream(), 4)),
    "stream with state": SetUp(lambda: DataLoader(RotatingStream(), 4)),
    "sharded stream": SetUp(lambda: DataLoader(Stream(), 4), {"dispatch_batches": False}),
    "workers": SetUp(partial(shuffled, num_workers=1, persistent_workers=True), epochs=2),
    "own generator": SetUp(lambda: shuffled(generator=torch.Generator().manual_seed(3))),
    "weighted": SetUp(lambda: shuffled(shuffle=None, sampler=WeightedRandomSampler([1] * 19, 19))),
    "batch sampler": SetUp(
        lambda: DataLoader(
            Samples(), batch_sampler=BatchSampler(RandomSampler(range(19)), 4, False)
        )
    ),
    "synchronized generators": SetUp(options={"rng_types": ["torch", "generator"]}),
    "scaler": SetUp(scales=True),
    "buffers": SetUp(normalizes=True),
    "peek": SetUp(peeks=True),
}
IN_BATCHES = ["default", "stateful", "seedable", "dispatched", "stream with state", "scaler"]
SET_UPS |= {
    f"{name}, in Batches": dataclasses.replace(SET_UPS[name], in_batches=True)
    for name in IN_BATCHES
}
# With one process, these are the same as other set-ups.
OF_SEVERAL = {"split", "uneven", "dispatched and split", "buffers", "synchronized generators"}
LEAVING_SAMPLES_OUT = {"weighted", "dispatched, drop_last"}


def unbroken_and_resumed(set_up, folder):
    """Resumes in a job of another seed: from the middle of an accumulation, from an update, from
    the second epoch's last batch, and from after the loop over it."""
    whole = train(set_up, folder / "whole", saves_in=[1])
    second = [step for step, facts in whole.items() if facts["epoch"] == 1]
    resumed = {
        step: train(set_up, folder / "again", folder / f"whole/step-{step:08d}", 50, saves_in=())
        for step in sorted({*second[:2], *second[-2:]})
    }
    return whole, resumed


def as_accelerate_runs_it(set_up):
    job = build(set_up)
    return [train_on(job, batch) for batch in job.loader]


def outline(steps):
    """How the batches were cut, and when the gradients were synced."""
    facts = [each for each in steps if "batch" in each]
    return [(len(e["batch"]), len(e["gathered"]), e["syncs"], e["ends"]) for e in facts]


def check(name, folder):
    """Returns this process's samples in each of the first two epochs."""
    set_up = SET_UPS[name]
    whole, resumed = unbroken_and_resumed(set_up, folder)
    assert len(resumed) >= 3, name
    for step, shown in resumed.items():
        assert shown == after(whole, step), f"{name}, from step {step}"
    assert outline(whole.values()) == outline(as_accelerate_runs_it(set_up)) * set_up.epochs, name
    if set_up.scales:
        assert len({each["scale"] for each in whole.values() if "scale" in each}) > 2, name
    epochs = [[each for each in whole.values() if each["epoch"] == number] for number in (0, 1)]
    return [[int(row[0]) for each in steps for row in each.get("batch", ())] for steps in epochs]


def in_groups(size, names):
    """Several set-ups share their processes, which take long to start."""
    groups = [names[at : at + 7] for at in range(0, len(names), 7)]
    return [pytest.param(size, group, id=f"{size}-from {group[0]}") for group in groups]


@pytest.mark.parametrize(
    ("size", "names"),
    in_groups(1, [name for name in SET_UPS if name not in OF_SEVERAL]) + in_groups(2, [*SET_UPS]),
)
def test_resumes_are_exact_and_epochs_are_shared_as_without_a_run(tmp_path, size, names):
    found = on_processes(size, lambda _: {name: check(name, tmp_path / name) for name in names})
    for name in names:
        first, second = ([index for own in found for index in own[name][at]] for at in (0, 1))
        assert first != second, name
        if name not in LEAVING_SAMPLES_OUT:
            assert set(first) == set(second) == set(range(SAMPLES)), name


@pytest.mark.parametrize(("size", "in_batches"), [(1, True), (2, False)])
def test_a_killed_job_ends_as_an_unbroken_one(tmp_path, size, in_batches):
    set_up = SetUp(in_batches=in_batches, options={"mixed_precision": "bf16"})
    wholes = on_processes(size, lambda _: train(set_up, tmp_path / "whole", saves_in=()))
    for step in (1, 7):  # The first is in the middle of an accumulation.
        dying = partial(train, set_up, tmp_path / "killed", dies_after=step)
        on_processes(size, lambda _, dying=dying: dying(), dying=range(size))
    rests = on_processes(size, lambda _: train(set_up, tmp_path / "killed", seed=9))
    assert rests == [after(whole, 7) for whole in wholes] and all(rests)
