"""Random jobs from `zoo`, stopped anywhere and started with another seed, against unbroken ones.

WAYPOST_JOBS sets how many jobs are tried.
"""

import dataclasses
import os
import random
import re
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import zoo
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import waypost
from support import assert_same, needs_torch

pytestmark = needs_torch("2.6")


@pytest.fixture(autouse=True, scope="module")
def compiles_nothing():
    """`torch.compile` still adds its wrapper, which is all that a checkpoint could show of it."""
    with torch.compiler.set_stance("force_eager"):
        yield


@dataclasses.dataclass(frozen=True)
class Recipe:
    model: str = "dense"
    optimizer: str = "Adam"
    scheduler: str = "none"
    average: str = "none"
    metric: str = "none"
    loader: str = "shuffled"
    precision: str = "float32"
    parts: int = 1  # The batches whose gradients make one update.
    unfreezes: bool = False
    is_trainable: bool = False
    is_reversed: bool = False  # The objects are tracked in the opposite order.
    overlap: bool = False


TABLES = {
    "model": zoo.MODELS,
    "optimizer": zoo.OPTIMIZERS,
    "scheduler": zoo.SCHEDULERS,
    "average": zoo.AVERAGES,
    "metric": zoo.METRICS,
    "loader": zoo.LOADERS,
    "precision": ["float32", "bfloat16", "scaled"],
}


def workable(recipe):
    """Drops the parts that torch or timm cannot train together, with or without a stop."""
    changes = {}
    if recipe.model in ("lazy", "pruned", "observed"):  # These cannot be copied, or grow later.
        changes["average"] = "none"
    if recipe.model == "lazy" and recipe.optimizer in ("Adagrad", "LBFGS"):
        changes["optimizer"] = "Adam"
    if recipe.model in ("observed", "orthogonal") and recipe.precision == "bfloat16":
        changes["precision"] = "float32"
    if recipe.optimizer == "LBFGS":
        changes |= {"precision": "float32", "parts": 1, "unfreezes": False}
    return dataclasses.replace(recipe, **changes)


class Job:
    def __init__(self, recipe, seed, wrapper):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        self.recipe, self.model = recipe, zoo.MODELS[recipe.model]()
        self.dtype = torch.bfloat16 if recipe.precision == "bfloat16" else torch.float32
        self.model.to(self.dtype)
        self.average = zoo.AVERAGES[recipe.average](self.model)
        self.parameters = [each for each in self.model.parameters() if each.requires_grad]
        groups = [{"params": self.parameters}]
        if len(self.parameters) > 1 and recipe.optimizer != "LBFGS":
            groups = [{"params": self.parameters[:1], "lr": 0.02}, {"params": self.parameters[1:]}]
        self.optimizer = zoo.OPTIMIZERS[recipe.optimizer](groups)
        self.scheduler = zoo.SCHEDULERS[recipe.scheduler](self.optimizer)
        self.late = self.parameters[-1] if recipe.unfreezes and len(groups) > 1 else None
        if self.late is not None:
            nn.init.constant_(self.late.requires_grad_(False), 0.1)
        self.wrapped = zoo.WRAPPERS[wrapper](self.model)
        self.scaler = torch.amp.GradScaler(
            "cpu", growth_interval=2, enabled=recipe.precision == "scaled"
        )
        self.metric = zoo.METRICS[recipe.metric]()
        self.batches = waypost.Batches(zoo.LOADERS[recipe.loader]())

    def objects(self):
        model = waypost.Trainable(self.wrapped) if self.recipe.is_trainable else self.wrapped
        others = ("optimizer", "scheduler", "scaler", "average", "metric", "batches")
        objects = [("model", model), *((name, getattr(self, name)) for name in others)]
        objects = objects[::-1] if self.recipe.is_reversed else objects
        return {name: each for name, each in objects if each is not None}

    def backward(self, images, labels, step):
        scores = self.wrapped(images.to(self.dtype)).float()
        loss = nn.functional.cross_entropy(scores, labels)
        overflows = step == 4 and self.scaler.is_enabled()
        self.scaler.scale(loss * float("inf") if overflows else loss).backward()
        if self.metric is not None:
            self.metric.update(scores.detach(), labels)
        return loss.detach()

    def train(self, step):
        """Returns all that the step leaves behind, read without the help of any checkpoint."""
        if step == 3 and self.late is not None:
            self.late.requires_grad_(True)
        parts = [next(self.batches) for _ in range(self.recipe.parts)]

        def closure():
            self.optimizer.zero_grad()
            return sum(self.backward(*part, step) for part in parts)

        if self.recipe.optimizer == "LBFGS":
            loss = self.optimizer.step(closure)
        else:
            loss = closure()
            self.scaler.step(self.optimizer)
            self.scaler.update()
        if self.scheduler is not None:
            zoo.step_scheduler(self.scheduler, step, loss.item())
        if isinstance(self.average, torch.optim.swa_utils.AveragedModel):
            self.average.update_parameters(self.model)
        elif self.average is not None:
            self.average.update(self.model)
        modules = [each for each in (self.model, self.average) if each is not None]
        return {
            "loss": loss,
            "tensors": [
                tensor.detach().clone()
                for module in modules
                for tensor in (*module.parameters(), *module.buffers())
            ],
            "rates": [float(group["lr"]) for group in self.optimizer.param_groups],
            "scale": self.scaler.get_scale(),
            "metric": None if self.metric is None else self.metric.compute(),
        }


def check(recipe, stops, wrappers):
    """Each start is under the next of the wrappers, and runs to the next of the stops."""
    with warnings.catch_warnings(record=True) as usual:
        warnings.simplefilter("always")
        unbroken = Job(recipe, 0, "none")
        expected = {step: unbroken.train(step) for step in range(1, zoo.STEPS + 1)}
    starts = enumerate(zip([*stops, zoo.STEPS], wrappers[: len(stops) + 1], strict=True))
    with tempfile.TemporaryDirectory() as scratch, warnings.catch_warnings():
        warnings.simplefilter("error")
        # A scheduler takes a first update that a scaler skips for a slip.
        for message in (*(str(each.message) for each in usual), "Detected call of `lr_sched"):
            warnings.filterwarnings("ignore", re.escape(message))
        for seed, (stop, wrapper) in starts:
            job = Job(recipe, seed, wrapper)
            with waypost.Run(Path(scratch) / "run", overlap=recipe.overlap) as run:
                run.track(job.objects())
                run.resume()
                assert run.step == [0, *stops][seed]
                for step in range(run.step + 1, stop + 1):
                    assert_same(job.train(step), expected[step], f"step {step}")
                    run.due(step)
                run.save(stop)


RECIPES = st.builds(
    Recipe,
    **{field: st.sampled_from(list(table)) for field, table in TABLES.items()},
    parts=st.integers(1, 2),
    unfreezes=st.booleans(),
    is_trainable=st.booleans(),
    is_reversed=st.booleans(),
    overlap=st.booleans(),
).map(workable)


@settings(max_examples=int(os.environ.get("WAYPOST_JOBS", 60)))
@given(
    RECIPES,
    st.lists(st.integers(0, zoo.STEPS - 1), min_size=1, max_size=2, unique=True).map(sorted),
    st.lists(st.sampled_from(list(zoo.WRAPPERS)), min_size=3, max_size=3),
)
def test_a_stopped_job_goes_on_as_an_unbroken_one(recipe, stops, wrappers):
    check(recipe, stops, wrappers)


@pytest.mark.parametrize("number", range(max(map(len, TABLES.values()))))
def test_every_part_of_the_zoo_is_in_some_job(number):
    parts = {field: list(table)[number % len(table)] for field, table in TABLES.items()}
    recipe = Recipe(**parts, unfreezes=number % 2 == 0, is_trainable=number % 4 < 2)
    check(workable(recipe), [2, 5], ["none"] * 3)
