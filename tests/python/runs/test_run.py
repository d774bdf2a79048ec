"""Saving through a Run: its arguments, its schedule and its memory."""

import os
import signal
import threading
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch

import waypost
from support import assert_same, steps
from waypost import Best, Every, Last, Run


def test_a_checkpoint_is_a_plain_torch_file(run):
    model = torch.nn.Linear(2, 2)
    run.track({"model": model}, counts={"seen": 5})
    checkpoint = run.save(3, {"loss": 0.5}, {"note": "hi"}).wait()
    for options in ({}, {"mmap": True}):
        file = torch.load(str(checkpoint.path), **options)
        assert set(file) == {"model", "counts", "note", "step", "metrics", "rng"}
        assert_same(file["model"], model.state_dict())
        assert (file["step"], file["metrics"], file["note"]) == (3, {"loss": 0.5}, "hi")
    assert checkpoint == run.latest and run.step == 3
    assert checkpoint.size == os.path.getsize(checkpoint)
    assert abs(checkpoint.time.timestamp() - time.time()) < 600


@pytest.mark.parametrize("max_staging_bytes", [None, 0, 1000, 10**9])
def test_each_save_holds_the_state_at_its_call(folder, max_staging_bytes):
    state = {"tensor": torch.zeros(5_000_000), "list": []}
    with Run(folder, max_staging_bytes=max_staging_bytes) as run:
        run.track(state=state)
        for step in range(1, 5):
            state["tensor"] += 1
            state["list"].append(step)
            pending = run.save(step)
            assert pending.done() or max_staging_bytes in (None, 10**9)
        state["tensor"].zero_()
    for step, checkpoint in enumerate(run.checkpoints, 1):
        saved = checkpoint.load()["state"]
        assert saved["tensor"].unique().tolist() == [step] and len(saved["list"]) == step
    assert steps(run) == [1, 2, 3, 4]


def test_memory_threads_and_descriptors_level_off(folder):
    def usage():
        run.wait()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        return resident, len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))

    with Run(folder, keep=[Last(1)]) as run:
        run.track(tensor=torch.ones(4 << 20))
        run.save(1)
        before = usage()
        for step in range(2, 201):
            run.save(step)
        after = usage()
    assert after[0] - before[0] < 8 << 20
    assert after[1] <= before[1] + 1 and after[2] == before[2]


def test_other_threads_run_during_a_blocking_save(path):
    """The save can end only if this thread gets the GIL while it is under way."""
    tensor = torch.ones(50_000_000)
    saver = threading.Thread(target=waypost.save, args=(tensor, path))
    saver.start()
    seen_unfinished = False
    while saver.is_alive():
        seen_unfinished |= any(name.startswith(".") for name in os.listdir(path.parent))
    assert seen_unfinished and waypost.verify(path).ok


def test_due_follows_steps_and_last(folder):
    with Run(folder, every=[4, 6]) as run:
        assert [step for step in range(14) if run.due(step, last=step == 13)] == [4, 6, 8, 12, 13]
        assert not run.stopping


def test_due_follows_the_time_since_the_last_save(folder):
    with Run(folder, every=timedelta(hours=1)) as run:
        assert not run.due(1)
    with Run(folder, every=timedelta(milliseconds=20)) as run:
        time.sleep(0.03)
        assert run.due(1) and run.due(2)


def test_a_stop_signal_only_sets_a_flag_and_the_old_handler_comes_back(folder):
    calls = []
    previous = signal.signal(signal.SIGUSR1, lambda *_: calls.append("old"))
    try:
        with Run(folder, stop_on=[signal.SIGUSR1]) as run:
            assert not run.due(1)
            signal.raise_signal(signal.SIGUSR1)
            assert not run.stopping and not calls and steps(run) == []
            assert run.due(2) and run.stopping
        signal.raise_signal(signal.SIGUSR1)
        assert calls == ["old"]
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_opening_a_run_again_closes_the_earlier_handle(folder, tmp_path):
    first = Run(folder)
    first.track(tensor=torch.ones(3_000_000))
    first.save(1)
    (tmp_path / "alias").symlink_to(folder)
    with Run(tmp_path / "alias") as second:
        assert steps(second) == [1]
        with pytest.raises(ValueError, match="closed"):
            first.save(2)
        first.close()
        assert second.save(2).wait().step == 2


def test_a_run_stays_where_it_was_opened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Run("relative/run") as run:
        monkeypatch.chdir("/")
        assert run.save(1).wait().path.parent == tmp_path / "relative" / "run"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep": 3}, "Last"),
        ({"keep": []}, "keep is empty"),
        ({"every": 0}, "at least 1"),
        ({"every": 0.5}, "integer"),
        ({"every": timedelta(0)}, "positive"),
        ({"filename": "best.pt"}, "neither the step nor a metric"),
        ({"filename": "{step"}, "unmatched"),
        ({"filename": "{}.pt"}, "no name"),
        ({"filename": "a/{step}.pt"}, "plain name"),
        ({"filename": "{step:q}.pt"}, "format"),
        ({"filename": "{step}.safetensors"}, "torch files"),
        ({"stop_on": [signal.SIGKILL]}, "signal 9"),
        ({"stop_on": ["TERM"]}, "SIGTERM"),
        ({"max_staging_bytes": -1}, "negative"),
    ],
)
def test_a_wrong_option_fails_before_anything_is_created(folder, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Run(folder, **options)
    assert not folder.exists()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: Last(0), "at least 1"),
        (lambda run: Last(True), "integer"),
        (lambda run: Best(-1, "loss", "min"), "at least 1"),
        (lambda run: Best(1, "loss", "lowest"), "'min' or 'max'"),
        (lambda run: Best(1, "loss"), "mode"),
        (lambda run: Every(-5), "at least 1"),
        (lambda run: run.track(step={}), "reserved"),
        (lambda run: run.track(taken={}), "already"),
        (lambda run: run.track({"a.b": {}}), "dot"),
        (lambda run: run.track(torch.nn.ReLU()), "needs a name"),
        (lambda run: run.track(epoch=3), "state="),
        (lambda run: run.track(config={"f": lambda: 0}), "'config.f'"),
        (lambda run: run.track(data=torch.utils.data.DataLoader([1])), "StatefulDataLoader"),
        (lambda run: waypost.Trainable({}), "Module"),
        (lambda run: run.save(-1), "negative"),
        (lambda run: run.save(1.5), "integer"),
        (lambda run: run.save(1, 0.3), "dict"),
        (lambda run: run.save(1, {"loss": "0.3"}), "'loss'"),
        (lambda run: run.save(1, {"loss": torch.ones(2)}), "one real number"),
        (lambda run: run.save(1, state={"rng": 0}), "reserved"),
        (lambda run: run.save(1, state={"taken": 0}), "already"),
        (lambda run: run.resume(only=["modle"]), "'modle'"),
        (lambda run: run.resume(5), "no checkpoint of step 5"),
        (lambda run: run.is_best({"loss": 1}), "Best rule"),
        (lambda run: run.wait(-1), "timeout"),
    ],
)
def test_a_wrong_argument_fails_when_it_is_given(run, call, message):
    run.track(taken={})
    with pytest.raises((TypeError, ValueError), match=message):
        call(run)
    assert steps(run) == [] and run.step == 0


def test_open_needs_a_folder(tmp_path):
    with pytest.raises(FileNotFoundError):
        waypost.open(tmp_path / "missing")
    assert waypost.open(tmp_path).checkpoints == [] and not os.listdir(tmp_path)
