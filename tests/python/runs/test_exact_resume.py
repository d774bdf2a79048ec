"""A stopped and resumed run equals an uninterrupted one, bit for bit."""

import functools
import gc
import json
import signal
import subprocess
import sys

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import waypost
from support import assert_same, trainer
from support.faults import in_child

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'")


def final_state(folder):
    state = torch.load(folder / "latest.pt")
    assert state["step"] == len(state["seen"]) == trainer.STEPS
    del state["loader"]  # It holds seeds that nothing uses.
    return state


def train_in_new_process(folder, **options):
    command = [sys.executable, trainer.__file__, folder, json.dumps(options)]
    status = subprocess.run(command, start_new_session=True, timeout=180).returncode
    assert status == (-signal.SIGKILL if options.get("die") else 0)


@pytest.mark.parametrize("workers", [0, 2])
def test_killed_in_mid_epoch_and_restarted_in_a_new_process(tmp_path, workers):
    train_in_new_process(tmp_path / "straight", num_workers=workers)
    train_in_new_process(tmp_path / "killed", num_workers=workers, stop_after=7, die=True)
    train_in_new_process(tmp_path / "killed", num_workers=workers)
    assert_same(final_state(tmp_path / "killed"), final_state(tmp_path / "straight"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"own_generator": True},
        {"num_workers": 2},
        {"num_workers": 2, "own_generator": True},
        {"num_workers": 2, "persistent_workers": True},
    ],
    ids=str,
)
def test_stopped_at_every_step(tmp_path, options):
    trainer.train(tmp_path / "straight", **options)
    for step in range(1, trainer.STEPS + 1):
        trainer.train(tmp_path / "stopped", stop_after=step, **options)
    assert_same(final_state(tmp_path / "stopped"), final_state(tmp_path / "straight"))


def test_a_changed_number_of_workers_is_refused(folder):
    trainer.train(folder, stop_after=2)
    with pytest.raises(waypost.MismatchError, match="num_workers"):
        trainer.train(folder, num_workers=2)


def test_a_resume_leaves_no_garbage_that_holds_the_state(folder):
    trainer.train(folder, stop_after=1)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        trainer.train(folder, stop_after=2)
        gc.collect()
        kinds = {type(each).__module__ for each in gc.garbage}
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
    assert not [kind for kind in kinds if kind.startswith("waypost")]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_that_the_loop_gives_its_epoch(tmp_path, workers):
    def train(folder, until):
        sampler = torch.utils.data.DistributedSampler(range(8), num_replicas=1, rank=0)
        loader = StatefulDataLoader(range(8), 2, sampler=sampler, num_workers=workers)
        seen = []
        with waypost.Run(folder) as run:
            run.track(loader=loader, seen=seen)
            run.resume()
            for epoch in range(len(seen) // 4, 3):
                sampler.set_epoch(epoch)
                for batch in loader:
                    seen.append(batch.tolist())
                    if len(seen) == until:
                        run.save(until)
                        return seen
        raise AssertionError("the data ran out")

    train(tmp_path / "stopped", 6)
    assert train(tmp_path / "stopped", 11) == train(tmp_path / "straight", 11)


def test_a_loader_that_cannot_resume_exactly_says_so(run, folder):
    sampler = torch.utils.data.WeightedRandomSampler([1.0] * 8, 8)
    with pytest.warns(UserWarning, match="WeightedRandomSampler does not remember"):
        run.track(loader=StatefulDataLoader(range(8), 2, sampler=sampler))
    run.save(1)
    with waypost.Run(folder) as again:
        again.track(loader=StatefulDataLoader(range(8), 4))
        with pytest.raises(waypost.MismatchError, match="batch_size was 2 and is now 4"):
            again.resume()


def test_a_new_process_for_every_step(tmp_path):
    torch.optim.SGD([torch.ones(1)], 0.1)  # Its slow imports are then done once, before the forks.
    in_child(trainer.train, tmp_path / "straight")
    for step in range(1, trainer.STEPS + 1):
        in_child(functools.partial(trainer.train, tmp_path / "stopped", stop_after=step))
    assert_same(final_state(tmp_path / "stopped"), final_state(tmp_path / "straight"))
