"""A small job with Adam, for the tests of divergence, slim checkpoints and full disks."""

import contextlib
import math

import torch
from torch import nn

import waypost
import waypost.distributed

RUNS = {"file": waypost.Run, "folder": waypost.distributed.Run}


class Job:
    def __init__(self, width=4):
        self.model = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width))
        self.optimizer = torch.optim.Adam(self.model.parameters())
        self.width = width

    @contextlib.contextmanager
    def running(self, folder, kind=waypost.Run, **options):
        with kind(folder, **options) as run:
            run.track(model=self.model, optimizer=self.optimizer)
            yield run

    def train(self, diverges=False):
        loss = self.model(torch.randn(4, self.width)).sin().mean()
        self.optimizer.zero_grad()
        (loss * (math.nan if diverges else 1)).backward()
        self.optimizer.step()

    def save_losses(self, run, losses, diverges_at=None):
        """Returns the model's state at each step."""
        states = {}
        for step, loss in enumerate(losses, run.step + 1):
            self.train(step == diverges_at)
            states[step] = {key: each.clone() for key, each in self.model.state_dict().items()}
            run.save(step, {} if loss is None else {"loss": loss}).wait()
        return states


def steps_where(folder, flag):
    return [each.step for each in waypost.open(folder).checkpoints if getattr(each, flag)]
