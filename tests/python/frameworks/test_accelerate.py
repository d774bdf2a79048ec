"""What a run tracks of an accelerator, how it follows the loop, and what it refuses."""

import copy
import functools
import multiprocessing
import os
import runpy
import signal
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, LinearLR
from torch.utils.data import DataLoader

pytest.importorskip("accelerate")

from accelerate import DistributedDataParallelKwargs, DistributedType

import waypost
from support import ROOT
from support.accelerated import (
    SAMPLES,
    SetUp,
    Stream,
    after,
    build,
    new_accelerator,
    on_processes,
    shuffled,
    train,
    train_on,
)
from support.advice import arguments_in, error_of, warning_of
from waypost.accelerate import Run

EXAMPLE = ROOT / "examples" / "lora_with_accelerate.py"
EARLIER = Path(__file__).with_name("accelerate_with_wrappers.pt")


def forked(test):
    @functools.wraps(test)
    def run_in_fork(*args, **options):
        on_processes(1, lambda _: test(*args, **options))

    return run_in_fork


def indices(batches):
    return [[int(row[0]) for row in batch] for batch in batches]


def names_in(checkpoint):
    return checkpoint.load().keys() - {"step", "metrics", "ranks"}


@forked
def test_several_of_a_kind_and_those_prepared_later_are_restored(folder):
    def start(seed):
        torch.manual_seed(seed)
        accelerator, parts, counts = new_accelerator(), [], {"steps": 0}
        with Run(accelerator, folder) as run:
            for _ in range(2):
                model = nn.Linear(3, 1)
                optimizer = torch.optim.Adam(model.parameters())
                parts.append(accelerator.prepare(model, optimizer, LinearLR(optimizer)))
            loader = accelerator.prepare(shuffled())
            run.track(counts=counts)
            run.resume(1 if seed else "latest")
            for batch, _ in zip(loader, range(2 - counts["steps"]), strict=False):
                for model, optimizer, scheduler in parts:
                    accelerator.backward(model(batch).sum())
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                counts["steps"] += 1
                run.save(counts["steps"], wait=True)
        return [(model.weight.tolist(), each.get_last_lr()) for model, _, each in parts]

    assert start(0) == start(1)
    kinds = ["model", "optimizer", "scheduler"]
    expected = {*kinds, *(f"{kind}_1" for kind in kinds), "loader", "counts"}
    assert names_in(waypost.open(folder).latest) == expected


@forked
def test_what_is_tracked_by_hand_takes_the_place_of_the_runs_own_entry(folder):
    job = build(SetUp(in_batches=True))
    job.model[0].requires_grad_(False)
    other = {"count": 1}
    with Run(job.accelerator, folder) as run:
        run.track(net=waypost.Trainable(job.model), parts={"optimizer": job.optimizer})
        run.track(scheduler=other, loader=job.loader, data=job.batches)
        with pytest.raises(TypeError):
            run.track(registered=object())
        saved = run.save(1).wait()
        run.resume()
    expected = {"net", "parts", "scheduler", "scheduler_1", "loader", "loader_1", "data"}
    assert names_in(saved) == {*expected, "registered"}
    assert list(saved.load()["net"]) == ["2.weight", "2.bias"]
    assert saved.load()["scheduler"] == other


@forked
def test_a_compiled_model_leaves_no_trace_in_the_keys(folder):
    job = build(SetUp(options={"dynamo_backend": "eager"}))
    assert hasattr(job.model, "_orig_mod")
    with Run(job.accelerator, folder) as run:
        run.track(model=job.model)
        saved = run.save(1).wait()
    assert "model_1" not in names_in(saved) and "0.weight" in saved.load()["model"]


@forked
def test_a_loader_prepared_too_late_is_warned_of_unless_it_only_evaluates(folder):
    job = build(SetUp())
    with Run(job.accelerator, folder) as run:
        run.resume()
        assert len(list(job.accelerator.prepare(DataLoader(range(4), 2)))) == 2
        run.save(1)
        late = job.accelerator.prepare(shuffled())
        for _ in late:
            warning_of("prepared too late.*then call resume", run.save, 2)
            break
        message = warning_of("no position for 'loader_2', 'loader_3'", run.resume)
        run.resume(**arguments_in(message))
        for _ in late:
            assert "loader_3" in names_in(run.save(3).wait())
            break


def cut_short(folder, source="latest", sets_epoch=False, epochs=3):
    """Trains on two batches of each epoch, and saves after the loop."""
    job, seen = build(SetUp()), {}
    with Run(job.accelerator, folder) as run:
        run.resume(source)
        for epoch in range(run.epoch, epochs):
            pairs = zip(range(2), job.loader, strict=False)
            seen[epoch + 1] = [train_on(job, batch) for _, batch in pairs]
            del pairs
            if sets_epoch:
                job.loader.set_epoch(epoch + 1)
            run.save(epoch + 1)
    return seen


@forked
def test_a_loop_that_cuts_its_epochs_short_is_exact_once_that_is_known(tmp_path):
    with pytest.warns(UserWarning, match=r"call loader.set_epoch\(epoch \+ 1\)") as seen:
        whole = cut_short(tmp_path / "a")
    assert len(seen) == 1
    assert cut_short(tmp_path / "a", 2) == after(whole, 2) != {}
    assert cut_short(tmp_path / "b", sets_epoch=True) == whole
    assert cut_short(tmp_path / "b", 1, sets_epoch=True) == after(whole, 1)


@forked
def test_a_job_that_leaves_the_loop_and_then_saves_goes_on_in_mid_epoch(tmp_path):
    def until(folder, last):
        job, seen = build(SetUp()), []
        with Run(job.accelerator, folder) as run:
            run.resume()
            step = run.step
            while step < last:
                for batch in job.loader:
                    seen.append(train_on(job, batch))
                    if (step := step + 1) == last:
                        break
            run.save(step)
        return seen

    parts = [facts for last in (1, 5, 7, 12) for facts in until(tmp_path / "b", last)]
    assert parts == until(tmp_path / "a", 12)


@forked
def test_evaluating_on_the_training_loader_is_no_epoch(folder):
    def start(source):
        job, seen = build(SetUp()), {}
        with Run(job.accelerator, folder) as run:
            run.resume(source)
            step = run.step
            for epoch in range(run.epoch, 3):
                for batch in job.loader:
                    seen[step := step + 1] = (epoch, train_on(job, batch))
                    if step % 3 == 0:
                        assert len(list(job.loader)) == 5
                        run.save(step)
        return seen

    whole = start("latest")
    assert len(whole) == 15 and start(9) == after(whole, 9)


@forked
def test_a_loop_that_takes_one_batch_at_a_time_gets_new_ones(folder):
    job = build(SetUp())
    with Run(job.accelerator, folder):
        seen = [str(train_on(job, next(iter(job.loader)))["batch"]) for _ in range(4)]
    assert len(set(seen)) == 4


@forked
def test_a_loop_that_starts_from_another_epoch_is_warned_of(folder):
    train(SetUp(), folder, saves_in=[2])
    job = build(SetUp())
    with Run(job.accelerator, folder) as run:
        run.resume(13)
        job.loader.set_epoch(job.loader.iteration)
        warning_of(r"saved in epoch 2.*set_epoch\(0\)", job.loader.set_epoch, 0)
        assert len(list(job.loader)) == 5


@forked
def test_a_seedable_sampler_keeps_the_order_that_it_has_without_a_run(folder):
    set_up = SetUp(loading={"use_seedable_sampler": True})
    bare, job = build(set_up).loader, build(set_up)
    with Run(job.accelerator, folder):
        assert [indices(job.loader) for _ in "ab"] == [indices(bare) for _ in "ab"]
        assert len(list(copy.deepcopy(job.loader))) == 5


@forked
def test_another_accumulation_or_batch_size_is_said(folder):
    train(SetUp(epochs=1), folder)
    job = build(SetUp(options={"gradient_accumulation_steps": 3}))
    with Run(job.accelerator, folder) as run:
        run.resume(2)
        assert job.accelerator.step == 0
        warning_of("gradient_accumulation_steps was 2 and is now 3", run.resume, 1)
        assert all(each.grad is None for each in job.model.parameters())
    job = build(SetUp(functools.partial(shuffled, batch_size=2)))
    with Run(job.accelerator, folder) as run:
        message = error_of(waypost.MismatchError, "batch size was 4 and is now 2", run.resume, 2)
        run.resume(2, **arguments_in(message.partition("first epoch")[2]))
        assert len(list(job.loader)) == 10


@pytest.mark.parametrize("loading", [{}, {"split_batches": True}, {"dispatch_batches": True}])
def test_another_number_of_processes_finishes_the_epoch(folder, loading):
    set_up = SetUp(loading=loading, epochs=2)
    before = on_processes(2, lambda _: train(set_up, folder, saves_in=[1]))
    step = min(number for number, facts in before[0].items() if facts["epoch"] == 1)

    def alone(_):
        with pytest.warns(UserWarning, match="the resume.* is not exact"):
            return train(set_up, folder, step, saves_in=())

    shown = [each[step] for each in before] + list(on_processes(1, alone)[0].values())
    seen = [int(row[0]) for facts in shown for row in facts.get("batch", ())]
    assert sorted(seen) == list(range(SAMPLES))


def test_a_save_that_loses_ddps_record_of_used_parameters_warns(folder):
    def job(_):
        handler = DistributedDataParallelKwargs(find_unused_parameters=True)
        built = build(SetUp(options={"kwargs_handlers": [handler]}))
        with Run(built.accelerator, folder) as run:
            batches = iter(built.loader)
            for _ in range(2):
                train_on(built, next(batches))
            run.save(2)
            train_on(built, next(batches))
            train_on(built, next(iter(built.loader)))
            warning_of("find_unused_parameters.*only if accelerator.sync_gradients", run.save, 4)

    on_processes(2, job)


@forked
def test_what_cannot_be_restored_is_refused_at_once(folder):
    job = build(SetUp())
    with pytest.raises(TypeError, match="first argument must be an Accelerator"):
        Run(folder, job.accelerator)
    stream = job.accelerator.prepare(DataLoader(Stream(), 4))
    with pytest.raises(TypeError, match="skip_first_batches"):
        waypost.Batches(job.accelerator.skip_first_batches(stream, 1))
    job.accelerator.state.distributed_type = DistributedType.DEEPSPEED
    with pytest.raises(waypost.UsageError, match=r"under DeepSpeed.*save_state"):
        Run(job.accelerator, folder)
    assert not folder.exists()


@pytest.mark.parametrize("changed", ["optimizer", "scheduler"])
@forked
def test_a_plain_run_checks_the_classes_inside_the_wrappers(folder, changed):
    def start(make_optimizer, make_scheduler):
        model = nn.Linear(2, 1)
        optimizer = make_optimizer(model.parameters())
        prepared = new_accelerator().prepare(model, optimizer, make_scheduler(optimizer))
        with waypost.Run(folder) as run:
            run.track(dict(zip(("model", "optimizer", "scheduler"), prepared, strict=True)))
            run.resume()
            run.save(run.step + 1)

    start(torch.optim.Adam, LinearLR)
    others = {
        "optimizer": ("was Adam and is now RMSprop", torch.optim.RMSprop, LinearLR),
        "scheduler": ("was LinearLR", torch.optim.Adam, lambda each: CosineAnnealingLR(each, 9)),
    }
    error_of(waypost.MismatchError, others[changed][0], start, *others[changed][1:])


@forked
def test_a_plain_run_takes_the_accelerator_and_starts_a_stateful_loaders_next_epoch(folder):
    def start(source):
        job, seen = build(SetUp(loading={"use_stateful_dataloader": True})), {}
        with waypost.Run(folder) as run:
            run.track({name: obj for name, obj in vars(job).items() if obj is not None})
            run.resume(source)
            step = run.step
            for _ in range(step // len(job.loader), 2):
                for batch in job.loader:
                    seen[step := step + 1] = train_on(job, batch)
                    run.save(step)
        return seen

    whole = start("latest")
    assert [start(step) for step in (3, 5)] == [after(whole, step) for step in (3, 5)]


@pytest.mark.parametrize("is_stateful", [False, True])
@pytest.mark.parametrize("way", ["protect", "track", "batches"])
@forked
def test_workers_outlive_a_stop_signal(folder, way, is_stateful):
    loader = functools.partial(shuffled, batch_size=1, num_workers=1)
    job = build(
        SetUp(
            loader, {"use_stateful_dataloader": is_stateful}, in_batches=way == "batches", epochs=1
        )
    )
    plain = functools.partial(waypost.Run, folder)
    opening = plain if way == "protect" else functools.partial(Run, job.accelerator, folder)
    with opening(stop_on=signal.SIGTERM) as run:
        if way == "protect":
            run.protect(job.loader)
        batches = iter(job.batches or job.loader)
        next(batches)
        (worker,) = multiprocessing.active_children()
        os.kill(worker.pid, signal.SIGTERM)
        os.kill(os.getpid(), signal.SIGTERM)
        time.sleep(0.1)
        assert len(list(batches)) == SAMPLES - 1
        assert run.due(1) and run.stopping


def earlier_job():
    """The job that saved `EARLIER` after its second step, when wrappers were tracked as such."""
    torch.manual_seed(0)
    accelerator = new_accelerator({"use_stateful_dataloader": True})
    model = nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.1)
    loader = DataLoader(torch.arange(10.0).view(-1, 1), 2)
    prepared = accelerator.prepare(model, optimizer, LinearLR(optimizer), loader)
    objects = dict(zip(("model", "optimizer", "scheduler", "loader"), prepared, strict=True))

    def steps():
        for batch in objects["loader"]:
            accelerator.backward(objects["model"](batch).square().sum())
            objects["optimizer"].step()
            objects["scheduler"].step()
            objects["optimizer"].zero_grad()
            yield model.weight.item()

    return accelerator, objects, steps()


@pytest.mark.parametrize("is_plain", [False, True])
@forked
def test_a_checkpoint_of_the_wrappers_themselves_resumes(folder, is_plain):
    whole = list(earlier_job()[2])
    accelerator, objects, steps = earlier_job()
    with waypost.Run(folder) if is_plain else Run(accelerator, folder) as run:
        run.track(objects)
        run.resume(EARLIER)
        assert list(steps) == pytest.approx(whole[2:], rel=1e-6)


def test_the_example_ends_in_the_same_adapter_after_a_stop(tmp_path):
    peft = pytest.importorskip("peft")
    example = runpy.run_path(str(EXAMPLE))

    def fine_tune(name, stops=False):
        def stop_at_the_third_batch(module, *_):
            calls.extend([module] * isinstance(module, peft.PeftModel))
            if stops and len(calls) == 3:
                os.kill(os.getpid(), signal.SIGTERM)

        calls = []
        nn.modules.module.register_module_forward_hook(stop_at_the_third_batch)
        example["train"](tmp_path / name, None, 3, "bf16")

    on_processes(1, lambda _: fine_tune("whole"))
    on_processes(1, lambda _: fine_tune("stopped", stops=True))
    assert waypost.open(tmp_path / "stopped").latest.step == 3
    on_processes(1, lambda _: fine_tune("stopped"))

    whole, stopped = (
        peft.PeftModel.from_pretrained(example["base_model"](None), tmp_path / name / "adapter")
        for name in ("whole", "stopped")
    )
    torch.testing.assert_close(stopped.state_dict(), whole.state_dict(), rtol=0, atol=0)
    counts = torch.arange(8).view(1, -1)
    base = example["base_model"](None).eval()
    assert whole(input_ids=counts, labels=counts).loss < base(counts, labels=counts).loss
    saved = waypost.open(tmp_path / "whole").latest.load(keys=["model"])["model"]
    assert saved and all("lora_" in key for key in saved)
