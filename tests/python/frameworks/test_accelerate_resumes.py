"""A job that uses Accelerate goes on from any save as the unbroken job did."""

import dataclasses
import traceback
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


@pytest.fixture(scope="module", params=[1, 2])
def results(request, tmp_path_factory):
    """By rank and set-up. The set-ups share their processes, which leave results in files."""
    folder = tmp_path_factory.mktemp("accelerate")

    def job(rank):
        found = {}
        for name, set_up in SET_UPS.items():
            try:
                found[name] = (
                    *unbroken_and_resumed(set_up, folder / name),
                    as_accelerate_runs_it(set_up),
                )
            except Exception:
                found[name] = traceback.format_exc()
        torch.save(found, folder / f"{rank}.pt")

    on_processes(request.param, job)
    return [torch.load(folder / f"{rank}.pt") for rank in range(request.param)]


def of(results, name):
    for found in results:
        assert not isinstance(found[name], str), found[name]
    return [found[name] for found in results]


@pytest.mark.parametrize("name", SET_UPS)
def test_a_resume_from_any_save_is_exact(results, name):
    for whole, resumed, _ in of(results, name):
        assert len(resumed) >= 3
        for step, shown in resumed.items():
            assert shown == after(whole, step), f"from step {step}"


@pytest.mark.parametrize("name", SET_UPS)
def test_batches_are_cut_and_gradients_synced_as_without_a_run(results, name):
    def outline(steps):
        facts = [each for each in steps if "batch" in each]
        return [(len(e["batch"]), len(e["gathered"]), e["syncs"], e["ends"]) for e in facts]

    for whole, _, bare in of(results, name):
        assert outline(whole.values()) == outline(bare) * SET_UPS[name].epochs


@pytest.mark.parametrize("name", sorted(SET_UPS.keys() - {"weighted", "dispatched, drop_last"}))
def test_the_processes_share_each_epoch_and_every_epoch_has_its_own_order(results, name):
    orders = [
        [
            int(row[0])
            for whole, _, _ in of(results, name)
            for facts in whole.values()
            if facts["epoch"] == epoch
            for row in facts.get("batch", ())
        ]
        for epoch in (0, 1)
    ]
    assert set(orders[0]) == set(orders[1]) == set(range(SAMPLES))
    assert orders[0] != orders[1]


def test_the_scaler_has_skipped_steps_and_grown(results):
    scales = [each["scale"] for each in of(results, "scaler")[0][0].values() if "scale" in each]
    assert len(set(scales)) > 2


@pytest.mark.parametrize(("size", "in_batches"), [(1, True), (2, False)])
def test_a_killed_job_ends_as_an_unbroken_one(tmp_path, size, in_batches):
    set_up = SetUp(in_batches=in_batches, options={"mixed_precision": "bf16"})
    wholes = on_processes(size, lambda _: train(set_up, tmp_path / "whole", saves_in=()))
    for step in (1, 7):  # The first is in the middle of an accumulation.
        dying = partial(train, set_up, tmp_path / "killed", dies_after=step)
        on_processes(size, lambda _, dying=dying: dying(), dying=range(size))
    rests = on_processes(size, lambda _: train(set_up, tmp_path / "killed", seed=9))
    assert rests == [after(whole, 7) for whole in wholes] and all(rests)
