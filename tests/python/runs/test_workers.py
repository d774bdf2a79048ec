"""Data workers: the random numbers that they draw, and the signals that reach them."""

import copy
import itertools
import pickle
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import waypost
from support import steps

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'")

DRAWS = {
    "random": lambda index: random.random(),
    "numpy.random": lambda index: np.random.rand(),
    "torch": lambda index: torch.rand(1).item(),
}


class Noisy(torch.utils.data.Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return 16

    def __getitem__(self, index):
        return index + self.draw(index)


class Remembering(Noisy):
    def state_dict(self):
        return {"torch": torch.get_rng_state(), "python": random.getstate()}

    def load_state_dict(self, state):
        torch.set_rng_state(state["torch"])
        random.setstate(state["python"])


def batches(folder, dataset, until, **options):
    """All that the run has seen once it reaches that step. An epoch has eight."""
    for seed in (random.seed, np.random.seed, torch.manual_seed):
        seed(1 if folder.exists() else 0)
    start = "fork" if options.get("num_workers") else None  # The datasets hold lambdas.
    loader, seen = (
        StatefulDataLoader(dataset, 2, shuffle=True, multiprocessing_context=start, **options),
        [],
    )
    with waypost.Run(folder) as run:
        run.track(loader=loader, seen=seen)
        run.resume()
        endless = (batch for _ in range(until) for batch in loader)
        while len(seen) < until:
            seen.append(torch.as_tensor(next(endless)).tolist())
        run.save(until)
    return seen


EXACT = {
    "no workers": (Noisy(lambda index: sum(draw(index) for draw in DRAWS.values())), 0),
    "own generator": (Noisy(lambda index: np.random.default_rng(index).random()), 2),
    "state_dict": (Remembering(lambda index: random.random() + torch.rand(1).item()), 2),
}


@pytest.mark.parametrize(("dataset", "workers"), EXACT.values(), ids=EXACT)
def test_a_dataset_that_draws_resumes_identically_and_quietly(tmp_path, dataset, workers):
    options = {"num_workers": workers, "worker_init_fn": np.random.seed}
    batches(tmp_path / "stopped", dataset, 3, **options)
    resumed = batches(tmp_path / "stopped", dataset, 11, **options)
    assert resumed == batches(tmp_path / "straight", dataset, 11, **options)


INEXACT = {
    **{name: (name, Noisy(draw), None) for name, draw in DRAWS.items()},
    "left out of state_dict": ("numpy.random", Remembering(DRAWS["numpy.random"]), None),
    "collate_fn": ("random", range(16), lambda items: [x + random.random() for x in items]),
}


@pytest.mark.parametrize(("name", "dataset", "collate"), INEXACT.values(), ids=INEXACT)
def test_draws_that_workers_cannot_resume_are_reported(tmp_path, name, dataset, collate):
    options = {"num_workers": 2, "collate_fn": collate}
    batches(tmp_path / "stopped", dataset, 3, **options)
    with pytest.warns(UserWarning, match=f"'loader' is not exact.*generators of '{name}', which"):
        resumed = batches(tmp_path / "stopped", dataset, 7, **options)
    straight = batches(tmp_path / "straight", dataset, 7, **options)
    assert resumed != straight and np.array_equal(np.floor(resumed), np.floor(straight))


def test_persistent_workers_that_draw_are_reported_at_the_first_save(tmp_path):
    options = {"num_workers": 2, "persistent_workers": True}
    with pytest.warns(UserWarning, match=r"workers of 'loader' .*'torch'.*waypost\.Batches"):
        batches(tmp_path / "drawing", Noisy(DRAWS["torch"]), 3, **options)
    for name in ("own generator", "state_dict"):
        batches(tmp_path / name, EXACT[name][0], 3, **options)


def last_epoch(folder, epochs, draw, shuffle, is_persistent=True, use_batches=False):
    """A loop that saves between epochs, and only protects its loader."""
    torch.manual_seed(0)
    options = {"persistent_workers": is_persistent, "multiprocessing_context": "fork"}
    loader = torch.utils.data.DataLoader(Noisy(draw), 8, shuffle, num_workers=1, **options)
    with waypost.Run(folder) as run:
        run.protect(loader)
        if use_batches:
            run.track(batches=(loader := waypost.Batches(loader)))
        run.resume()
        for epoch in range(run.step + 1, epochs + 1):
            seen = [batch.tolist() for batch in itertools.islice(loader, 2)]
            run.save(epoch)
    return seen


def resumes_exactly(folder, *args, **options):
    last_epoch(folder / "stopped", 1, *args, **options)
    resumed = last_epoch(folder / "stopped", 3, *args, **options)
    return resumed == last_epoch(folder / "straight", 3, *args, **options)


@pytest.mark.parametrize(
    ("draw", "shuffle", "cause"),
    [(DRAWS["random"], False, "generators of 'random'"), (float, True, "as for shuffling")],
    ids=["draws", "shuffles"],
)
def test_a_protected_loaders_persistent_workers_are_reported_with_remedies(
    tmp_path, draw, shuffle, cause
):
    with pytest.warns(UserWarning, match=f"{cause}.*Batches.*persistent_workers=False") as seen:
        assert not resumes_exactly(tmp_path / "persistent", draw, shuffle)
    assert [each.category for each in seen].count(UserWarning) == 3  # Once in each job.
    assert resumes_exactly(tmp_path / "restarting", draw, shuffle, is_persistent=False)
    assert resumes_exactly(tmp_path / "batches", draw, shuffle, use_batches=True)


def test_persistent_workers_in_a_job_that_draws_nothing_get_no_warning(tmp_path):
    assert resumes_exactly(tmp_path, float, shuffle=False)


def test_a_protected_loader_keeps_its_functions_and_can_be_copied(folder):
    loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1, collate_fn=sum)
    for _ in range(2):
        with waypost.Run(folder, stop_on=[signal.SIGUSR1]) as run:
            run.protect(loader)
    assert loader.collate_fn is sum and loader.worker_init_fn is None
    for each in (loader, copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
        assert list(each) == [1, 5]
    assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])


SIGNAL_AS_WORKERS_START = """
import os, signal, sys

def signal_the_job():
    assert os.getpgrp() == int(os.environ["JOB"])
    os.killpg(0, signal.SIGTERM)

if __name__ == "__mp_main__":  # A spawned worker, before its imports.
    signal_the_job()

if __name__ == "__main__":
    import waypost
    from torch.utils.data import DataLoader

    os.environ["JOB"] = str(os.getpid())
    os.register_at_fork(after_in_child=signal_the_job)
    for method in sys.argv[2:]:
        loader = DataLoader(range(9), num_workers=1, multiprocessing_context=method)
        with waypost.Run(f"{sys.argv[1]}/{method}", stop_on=[signal.SIGTERM]) as run:
            run.protect(loader)
            for step, _ in enumerate(loader, 1):
                if run.due(step):
                    run.save(step)
                if run.stopping:
                    break
"""


def test_a_sigterm_that_arrives_as_workers_start_still_gives_a_save(tmp_path):
    methods = ["fork", "spawn", "forkserver"]
    (tmp_path / "job.py").write_text(SIGNAL_AS_WORKERS_START)
    command = [sys.executable, tmp_path / "job.py", tmp_path, *methods]
    subprocess.run(command, start_new_session=True, timeout=240, check=True)
    assert [steps(waypost.open(tmp_path / method)) for method in methods] == [[1]] * 3
