"""What the tests of `waypost.compat` share."""

import json
import os
import shutil
import signal
import time

import pytest
import torch

from support import SAMPLES


def net(value=0.0):
    """A model that tells which save it came from."""
    model = torch.nn.Linear(2, 2)
    torch.nn.init.constant_(model.weight, value)
    return model


def value_of(model):
    state = model.state_dict() if isinstance(model, torch.nn.Module) else model
    return state["weight"][0, 0].item()


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)


def truncate(path):
    os.truncate(path, os.path.getsize(path) // 2)


def samples(convention):
    """Parametrizes a test over the folders that an original helper wrote."""
    found = [
        pytest.param(path.parent, id=path.parent.name)
        for path in sorted(SAMPLES.glob("runs/*/expected.json"))
        if json.loads(path.read_text())["convention"] == convention
    ]
    absent = pytest.param(None, marks=pytest.mark.skip(reason=f"no sample runs in {SAMPLES}"))
    return pytest.mark.parametrize("sample", found or [absent])


def copy_sample(sample, folder):
    """Returns what the folder is expected to hold."""
    expected = json.loads((sample / "expected.json").read_text())
    shutil.copytree(sample / "run", folder, copy_function=shutil.copyfile)
    folder.chmod(0o755)
    for link, target in expected["symlinks"].items():
        (folder / link).symlink_to(target)
    return expected


class Stored:
    """Takes and gives back any state dict, in place of a model whose class is not here."""

    def __init__(self, state=None):
        self.state = {} if state is None else state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Deadly:
    """Kills the process that pickles it."""

    def __reduce__(self):
        os.kill(os.getpid(), signal.SIGKILL)


def fork(work):
    if (pid := os.fork()) == 0:
        status = 1
        torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        try:
            work()
            status = 0
        finally:
            os._exit(status)
    return pid


def exit_code(pid):
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def assert_killed(work):
    assert exit_code(fork(work)) == -signal.SIGKILL


def kill_after(pid, ready, delay_s):
    """Kills a child that long after it has written a byte to the pipe."""
    assert os.read(ready, 1)
    time.sleep(delay_s)
    os.kill(pid, signal.SIGKILL)
    assert exit_code(pid) == -signal.SIGKILL
