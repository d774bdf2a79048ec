"""Each way of saving as a job whose files follow from the step, so that any folder can be checked.

A job has `open(folder)`, which gives the step that it resumed and a function that saves a step;
`newest(folder)`, which checks what a reader finds there; and `names(step)`, a tidy folder's files.
"""

import contextlib
import os
import random
import warnings

import numpy as np

import waypost
from waypost import Best, Last


def weights(step):
    """Sizes for a cached write, for direct I/O and for several chunks; no block's multiple."""
    size = 2_200_000 if step % 16 == 7 else 300_000 if step % 2 else 700
    return np.arange(size + step, dtype=np.int32) + step


def loss(step):
    """Falls, but not steadily, so that the best is now the newest and now an older one."""
    return random.Random(step).uniform(0, 6) - step


def best_steps(newest, count):
    return sorted(range(1, newest + 1), key=loss)[:count]


def assert_exact(saved, step):
    assert np.array_equal(saved, weights(step)), f"step {step} has other values"


def load(path):
    return waypost.load(path, framework="numpy")


class RunJob:
    def kept(self, newest):
        pinned = range(9, newest + 1, 9)
        return {*range(1, newest + 1)[-2:], *best_steps(newest, 2), *pinned}

    def names(self, newest):
        return {"best.pt", "latest.pt", *(f"step-{step:08d}.pt" for step in self.kept(newest))}

    @contextlib.contextmanager
    def open(self, folder):
        state = {}

        def save(step):
            state["weights"] = weights(step)
            run.save(step, {"loss": loss(step)}, pin=step % 9 == 0, wait=step % 3 == 0).wait()

        with waypost.Run(folder, keep=[Last(2), Best(2, "loss", "min")]) as run:
            run.track(state=state)
            warnings.filterwarnings("ignore", ".*ended before it had saved")
            if run.resume(skip=["rng"]):
                assert_exact(state["weights"], run.step)
            yield run.step, save

    def newest(self, folder):
        view = waypost.open(folder)
        listed = view.checkpoints
        newest = listed[-1].step if listed else 0
        assert self.kept(newest) <= {each.step for each in listed}
        # So not even a reader who goes by the names finds a partial file.
        unlisted = set(folder.glob("step-*")) - {each.path for each in listed}
        assert not unlisted, (newest, {path.name: waypost.verify(path) for path in unlisted})
        for path in [*listed, *({"best.pt", "latest.pt"} & set(os.listdir(folder)))]:
            saved = load(folder / path)
            assert_exact(saved["state"]["weights"], saved["step"])
        assert [each.step for each in view.history] == list(range(1, newest + 1))
        assert not listed or view.best.step == best_steps(newest, 1)[0]
        return newest


class FileJob:
    def __init__(self, name):
        self.name = name

    def names(self, newest):
        return {self.name}

    @contextlib.contextmanager
    def open(self, folder):
        def save(step):
            state = {"weights": weights(step), "step": np.array(step)}
            if step % 3:
                waypost.save(state, folder / self.name)
            else:
                waypost.save_async(state, folder / self.name).wait()

        yield self.newest(folder), save

    def newest(self, folder):
        if not (folder / self.name).exists():
            return 0
        saved = load(folder / self.name)
        assert_exact(saved["weights"], int(saved["step"]))
        return int(saved["step"])


JOBS = {"Run": RunJob(), "save": FileJob("model.pt"), "safetensors": FileJob("model.safetensors")}


def leftovers(folder):
    """The files of unfinished saves and removals."""
    return [path for path in folder.rglob(".*") if path.name != ".waypost"]


def check(job, folder, acknowledged):
    """What the rules keep loads exactly and nothing partial shows. Returns the newest step."""
    newest = job.newest(folder) if folder.exists() else 0
    assert newest >= acknowledged, f"step {acknowledged} was acknowledged, and is lost"
    return newest


def advance(job, folder, saves=1):
    with job.open(folder) as (resumed, save):
        for step in range(resumed + 1, resumed + saves + 1):
            save(step)


def assert_tidy(job, folder, newest, links=True):
    assert job.newest(folder) == newest
    assert not leftovers(folder)
    expected = {name for name in job.names(newest) if links or not name.startswith("latest.")}
    assert set(os.listdir(folder)) - {".waypost"} == expected
