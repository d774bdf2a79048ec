"""`config=`, `Checkpoint.info`, settings that a resume replaces, and the paths of `skip=`."""

import argparse
import ast
import collections
import dataclasses
import enum
import getpass
import math
import os
import pathlib
import random
import socket
import subprocess
import sys
import warnings
import zipfile

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch.optim import lr_scheduler as lrs

import waypost
from support import CLI, ROOT, assert_same, cli_json
from waypost import Run


class Activation(enum.Enum):
    GELU = 1


@dataclasses.dataclass(frozen=True)
class Shape:
    depth: int = 2
    sizes: tuple = (3, 4)


def saved_with(folder, config):
    with Run(folder, config=config) as run:
        run.resume()
        return run.save(run.step + 1).wait()


PLAIN = {"depth": 2, "sizes": [3, 4]}
CONFIGS = [PLAIN, Shape(), argparse.Namespace(**PLAIN), OmegaConf.create(PLAIN)]


@pytest.mark.parametrize("config", CONFIGS, ids=lambda each: type(each).__name__)
def test_each_kind_of_config_is_stored_as_plain_data(folder, config):
    checkpoint = saved_with(folder, config)
    assert checkpoint.info["config"] == waypost.open(folder).latest.info["config"] == PLAIN
    assert set(torch.load(checkpoint.path)) == {"step", "metrics", "rng"}
    saved_with(folder, PLAIN)


def test_odd_values_in_a_config_are_the_same_at_each_start(folder):
    def config():
        return {
            "clip": math.inf,
            "unset": math.nan,
            "seed": 2**64 - 1,
            "text": "naïve \x1b[2J \udcff",
            "out": pathlib.Path("a/b"),
            "dtype": torch.bfloat16,
            "act": Activation.GELU,
            "norm": torch.nn.LayerNorm,
            "mean": np.array([0.5, 0.25], np.float32),
            "rate": np.float32(0.5),
            "tags": {"b", "a"},
            "drops": {30: 0.1},
            "thing": object(),
            "shape": Shape(),
        }

    stored = saved_with(folder, config()).info["config"]
    assert math.isnan(stored.pop("unset"))
    assert stored == {
        "clip": math.inf,
        "seed": 2**64 - 1,
        "text": "naïve \x1b[2J \udcff",
        "out": "a/b",
        "dtype": "torch.bfloat16",
        "act": "GELU",
        "norm": "torch.nn.modules.normalization.LayerNorm",
        "mean": [0.5, 0.25],
        "rate": 0.5,
        "tags": ["a", "b"],
        "drops": {30: 0.1},
        "thing": "<object object>",
        "shape": PLAIN,
    }
    checkpoint = saved_with(folder, config())
    shown = subprocess.run([CLI, "show", checkpoint], capture_output=True, text=True).stdout
    assert "config.shape.depth" in shown and "versions.torch" in shown and "\x1b" not in shown
    assert cli_json("show", checkpoint.path)["info"]["config"]["clip"] == "inf"


def test_a_wrong_config_is_refused_before_the_folder_is_made(folder):
    cycle = {}
    cycle["self"] = cycle
    with pytest.raises(TypeError, match=r"vars\(config\)"):
        Run(folder, config=object())
    with pytest.raises(waypost.LimitError, match="holds itself"):
        Run(folder, config=cycle)
    assert not folder.exists()


def test_a_changed_config_is_listed_once_and_never_changed(folder):
    saved_with(folder, {"lr": 0.1, "model": {"depth": 2, "old": 1}, "betas": [0.9, 0.99], "n": 1})
    config = {"lr": 0.2, "model": {"depth": 2, "new": "x"}, "betas": (0.9, 0.95), "n": 1.0}
    with pytest.warns(UserWarning) as caught:
        saved_with(folder, config)
    (message,) = [str(each.message) for each in caught]
    changes = (
        "'betas.1' was 0.99 and is now 0.95; 'lr' was 0.1 and is now 0.2; "
        "'model.new' is new, as 'x'; 'model.old' was 1 and is gone."
    )
    assert changes in message and config["lr"] == 0.2
    saved_with(folder, config)
    assert saved_with(folder, None).info["config"] is None


def test_info_holds_the_commit_and_nothing_of_the_machine(tmp_path):
    code = tmp_path / "it's code"
    code.mkdir()
    script = code / "train.py"
    script.write_text(
        "import sys, waypost, omegaconf\n"
        "given = {'lr': 1, 'peak': '${lr}', 'key': '${oc.env:KEY}', 'copy': '${key}'}\n"
        "with waypost.Run(sys.argv[1], config=omegaconf.OmegaConf.create(given)) as run:\n"
        "    run.save(1)\n"
    )

    def git(*arguments):
        author = ["-c", "user.name=Test", "-c", "user.email=test@localhost"]
        return subprocess.check_output(["git", *author, *arguments], cwd=code, text=True).strip()

    def info(name):
        command = [sys.executable, script, tmp_path / name, "--token=hunter2"]
        subprocess.run(command, cwd=tmp_path, env=os.environ | {"KEY": "hunter2"}, check=True)
        return waypost.open(tmp_path / name).latest.info

    assert info("outside")["git"] is None
    git("init", "--quiet")
    git("add", ".")
    git("commit", "--quiet", "--message", "Train")
    (code / "log.txt").touch()
    clean = info("clean")
    assert clean["git"] == {"commit": git("rev-parse", "HEAD"), "dirty": False}
    assert clean["config"] == {"lr": 1, "peak": 1, "key": "${oc.env:KEY}", "copy": "${oc.env:KEY}"}
    assert clean["versions"]["waypost"] == waypost.__version__
    stored = zipfile.ZipFile(tmp_path / "clean" / "latest.pt").read("archive/.waypost/info")
    for secret in ("hunter2", str(tmp_path), socket.gethostname(), getpass.getuser()):
        assert len(secret) < 4 or secret.encode() not in stored
    script.write_text(script.read_text() + "\n")
    assert info("edited")["git"]["dirty"] is True


def test_a_checkpoint_of_the_first_release_has_empty_info():
    path = ROOT / "tests" / "released" / "0.1" / "files" / "run" / "step-00000001.pt"
    assert cli_json("show", path)["info"] == {"config": None, "git": None, "versions": {}}


def warm_then_cosine(optimizer, steps):
    parts = [lrs.LinearLR(optimizer, 0.1, total_iters=2), lrs.CosineAnnealingLR(optimizer, steps)]
    return lrs.SequentialLR(optimizer, parts, [2])


SCHEDULES = {
    "none": lambda optimizer, steps: None,
    "cosine": lrs.CosineAnnealingLR,
    "restarts": lrs.CosineAnnealingWarmRestarts,
    "milestones": lambda optimizer, steps: lrs.MultiStepLR(optimizer, [steps - 2]),
    "lambda": lambda optimizer, steps: lrs.LambdaLR(optimizer, lambda step: step / 4),
    "cycle": lambda opt, steps: lrs.OneCycleLR(opt, opt.defaults["lr"], total_steps=steps + 1),
    "sequence": warm_then_cosine,
    "chain": lambda optimizer, steps: lrs.ChainedScheduler(
        [lrs.ExponentialLR(optimizer, 0.9), lrs.PolynomialLR(optimizer, steps)]
    ),
}


def rates(folder, schedule, lr, steps, until, skip=()):
    """Trains, and returns the rate and the betas of each step."""
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.Adam(model.parameters(), lr)
    scheduler = SCHEDULES[schedule](optimizer, steps)
    seen = []
    with Run(folder) as run:
        run.track(model=model, optimizer=optimizer, schedulers=[scheduler])
        run.resume(skip=skip)
        for _ in range(run.step, until):
            seen.append((optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]))
            optimizer.step()
            if scheduler is not None:
                scheduler.step()
        run.save(until)
    return seen


def advice_in(caught):
    (message,) = [str(each.message) for each in caught]
    assert "the checkpoint's values won" in message
    return ast.literal_eval(message.rpartition("skip=")[2])


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(("lr", "steps"), [(0.01, 6), (0.1, 12), (0.01, 12)])
def test_following_the_advice_gives_the_new_schedule(tmp_path, schedule, lr, steps):
    if lr == 0.1 and schedule in ("none", "lambda"):
        steps, lr = 6, 0.5  # These have no length.
    for name in ("warned", "followed"):
        rates(tmp_path / name, schedule, 0.1, 6, until=3)
        rates(tmp_path / name, schedule, 0.1, 6, until=5)
    with pytest.warns(UserWarning) as caught:
        old = rates(tmp_path / "warned", schedule, lr, steps, until=6)
    assert old == rates(tmp_path / "old", schedule, 0.1, 6, until=6)[5:]
    skip = advice_in(caught)
    new = rates(tmp_path / "followed", schedule, lr, steps, until=6, skip=skip)
    new += rates(tmp_path / "followed", schedule, lr, steps, until=7, skip=skip)
    assert new == rates(tmp_path / "new", schedule, lr, steps, until=7)[5:]


@dataclasses.dataclass
class TrainConfig:
    lr: float
    model: dict


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("config", dict),
        ("hparams", dict),
        ("anything", lambda values: argparse.Namespace(**values)),
        ("anything", lambda values: TrainConfig(**values)),
        ("anything", OmegaConf.create),
    ],
)
def test_a_tracked_config_says_which_value_won(tmp_path, name, make):
    def start(folder, lr, model, skip=()):
        config = make({"lr": lr, "model": model})
        with Run(tmp_path / folder) as run:
            run.track({name: config})
            run.resume(skip=skip)
            run.save(run.step + 1)
        return (
            (config["lr"], config["model"]) if type(config) is dict else (config.lr, config.model)
        )

    for folder in ("warned", "warned", "followed"):
        start(folder, 0.1, {"depth": 2, "old": 1})
    match = f"'{name}.lr' was built as 0.2, and is now 0.1"
    with pytest.warns(UserWarning, match=match) as caught:
        assert start("warned", 0.2, {"depth": 2, "new": 1}) == (0.1, {"depth": 2, "old": 1})
    followed = start("followed", 0.2, {"depth": 2, "new": 1}, advice_in(caught))
    assert followed == (0.2, {"depth": 2, "new": 1})


def test_progress_that_each_start_builds_differently_is_no_setting(folder):
    for started in (1.0, 2.0):
        with Run(folder) as run:
            run.track(progress=(progress := {"started": started}))
            run.resume()
            run.save(run.step + 1)
    assert progress == {"started": 1.0}


class Note:
    def __init__(self, value):
        self.text, self.count = str(value), value


def everything(value):
    torch.manual_seed(value)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler = lrs.SequentialLR(
        optimizer, [lrs.ConstantLR(optimizer), lrs.MultiStepLR(optimizer, [3])], [1]
    )
    things = {
        "pairs": {("a", 1): value, 2.0: value, None: value},
        "rows": [{"n": value}, torch.full((1,), value)],
        "recent": collections.deque([torch.full((1,), value)], 3),
        "seen": {value},
        "note": Note(value),
        "a.b": value,
    }
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "things": things,
        "generators": (np.random.default_rng(value), random.Random(value)),
        "batches": waypost.Batches(torch.utils.data.DataLoader(range(8), 2), seed=value),
    }


def step_once(objects):
    objects["model"](torch.randn(4, 2)).square().sum().backward()
    objects["optimizer"].step()
    objects["optimizer"].zero_grad()
    objects["scheduler"].step()


def test_each_path_that_show_prints_works_in_skip(folder):
    with Run(folder) as run, warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*allow=")
        run.track(old := everything(1))
        step_once(old)
        checkpoint = run.save(1, {"loss": 1}, state={"extra": {"n": 1}}).wait()
    shown = cli_json("show", checkpoint.path)
    paths = {each["key"] for each in shown["tensors"] + shown["values"]}
    paths |= {path.rpartition(".")[0] for path in paths if path.count(".") > 1} - {"things.a"}
    assert len(paths) > 100

    def resumed(*skip):
        with Run(folder) as run, warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*(afresh|not exact)")
            run.track(new := everything(2))
            run.resume(skip=skip, allow=[Note])
        return new

    for path in sorted(paths):
        step_once(resumed(path))

    inner = ["pairs.(a, 1)", "pairs.2", "rows.0.n", "recent.0", "seen.args", "note.text", "a.b"]
    assert {f"things.{each}" for each in inner} <= paths
    new = resumed("optimizer.state.0.exp_avg", *(f"things.{each}" for each in inner))
    things = new["things"]
    assert things["pairs"] == {("a", 1): 2, 2.0: 2, None: 1} and things["seen"] == {2}
    assert things["rows"] == [{"n": 2}, 1] and things["recent"][0] == things["a.b"] == 2
    assert vars(things["note"]) == {"text": "2", "count": 1}
    state, before = (each["optimizer"].state_dict()["state"][0] for each in (new, old))
    assert_same(state, before | {"exp_avg": torch.zeros(2, 2)})
    with pytest.raises(waypost.UsageError, match="'things.note.txt', which matches nothing"):
        resumed("things.note.txt")


def test_skip_reaches_into_a_modules_extra_state(folder):
    class Annealed(torch.nn.Linear):
        def get_extra_state(self):
            return dict(self.settings)

        def set_extra_state(self, state):
            self.settings = state

    old, new = Annealed(2, 2), Annealed(2, 2)
    old.settings, new.settings = {"heat": 1, "count": 7}, {"heat": 2, "count": 0}
    with Run(folder) as run:
        run.track(model=old)
        run.save(1)
    with Run(folder) as run:
        run.track(model=new)
        run.resume(skip=["model._extra_state.heat"])
    assert new.settings == {"heat": 2, "count": 7}
    assert_same(new.weight, old.weight)


def test_skip_reaches_into_a_stateful_loader(folder):
    stateful = pytest.importorskip("torchdata.stateful_dataloader")

    class Scaled(list):
        def state_dict(self):
            return {"scale": self.scale}

        def load_state_dict(self, state):
            self.scale = state["scale"]

    def build(scale):
        dataset = Scaled(range(8))
        dataset.scale = scale
        return stateful.StatefulDataLoader(dataset, batch_size=2)

    old, new = build(1), build(2)
    with Run(folder) as run:
        run.track(loader=old)
        next(iter(old))
        run.save(1)
    with Run(folder) as run:
        run.track(loader=new)
        run.resume(skip=["loader.dataset_state.scale"])
    assert next(iter(new)).tolist() == [2, 3] and new.dataset.scale == 2


def test_a_nested_dict_of_a_configs_own_class_is_filled_and_needs_no_allow(folder):
    class Node(dict):
        pass

    old, new = (Node(model=Node(depth=2)) for _ in range(2))
    with Run(folder) as run:
        run.track(config=old)
        old["model"]["depth"] = 3
        run.save(1)
    inner = new["model"]
    with Run(folder) as run:
        run.track(config=new)
        run.resume()
    assert new["model"] is inner and inner == {"depth": 3}


def test_a_config_may_be_of_an_attrs_class(folder):
    attrs = pytest.importorskip("attrs")
    config = attrs.make_class("Config", ["lr"], slots=True)(0.5)
    with Run(folder, config=config) as run:
        assert run.save(1).wait().info["config"] == {"lr": 0.5}
