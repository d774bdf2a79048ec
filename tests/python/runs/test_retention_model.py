"""Random histories of a run, against a plain model of what the design says is kept."""

import contextlib
import math
import os
import shutil
import subprocess
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import waypost
from support import CLI, data_offset, flip
from waypost import Best, Every, Last


@dataclass(eq=False)
class Save:
    number: int
    step: int
    metrics: dict
    rules: frozenset
    parent: "Save | None"
    path: Path
    pinned: bool
    harm: str | None = None  # Only reading the whole file shows that it was "flipped".


def ancestry(save):
    return [] if save is None else [*ancestry(save.parent), save]


def ranking(saves, best):
    sign = 1 if best.mode == "min" else -1
    scored = [each for each in saves if not math.isnan(each.metrics.get(best.metric, math.nan))]
    return sorted(scored, key=lambda each: (sign * each.metrics[best.metric], each.number))


def wanted_by(keep, saves):
    if isinstance(keep, Last):
        return saves[-keep.n :]
    if isinstance(keep, Best):
        return ranking(saves, keep)[: keep.n]
    return {each.step // keep.interval: each for each in reversed(saves)}.values()


class Model:
    """Saves form a tree. The rules see the sound ones on the way to the newest."""

    def __init__(self):
        self.history, self.present, self.held, self.rules = [], [], [], []

    def sound(self):
        return [each for each in self.present if not each.harm]

    def line(self):
        ancestors = ancestry(self.present[-1]) if self.present else []
        return [each for each in self.sound() if each in ancestors]

    def latest(self):
        return (self.line() or self.sound() or [None])[-1]

    def lacks_a_metric(self):
        named = {each.metric for each in self.rules if isinstance(each, Best)}
        return bool(named - {name for each in self.line() for name in each.metrics})

    def unwanted(self):
        line = self.line()
        wanted = [each for keep in self.rules for each in wanted_by(keep, line)]
        return [each for each in line[:-1] if each not in wanted] if self.rules else []

    def remove(self, saves):
        if not self.lacks_a_metric():
            going = [each for each in saves if not each.pinned and each not in self.held]
            self.present = [each for each in self.present if each not in going]

    def add(self, save):
        self.history.append(save)
        self.present.append(save)
        self.remove([each for each in self.unwanted() if each.rules == save.rules])

    def prune(self):
        if line := self.line():
            older = [each for each in self.sound() if each.number < line[-1].number]
            self.remove(self.unwanted() + [each for each in older if each not in line])


counts = st.integers(1, 3)
any_rule = st.one_of(
    st.builds(Last, counts),
    st.builds(
        Best, counts, st.sampled_from(["loss", "loss", "bleu"]), st.sampled_from(["min", "max"])
    ),
    st.builds(Every, st.integers(2, 6)),
)
any_rules = (
    st.lists(any_rule, min_size=1, max_size=3, unique=True) | st.just([Last(1)]) | st.just([])
)
scores = st.sampled_from([-1.0, 0.0, 0.5, 1.0, 2.0, math.inf, math.nan])
any_metrics = st.one_of(
    st.fixed_dictionaries({"loss": scores}),
    st.fixed_dictionaries({}, optional={"loss": scores, "bleu": scores}),
)
choices = st.integers(0, 11)
needs_a_checkpoint = precondition(lambda self: self.model.sound())


class Retention(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.exits, self.holds = contextlib.ExitStack(), contextlib.ExitStack()
        self.folder = Path(self.exits.enter_context(tempfile.TemporaryDirectory()))
        self.exits.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "(?s).*(damaged|none is retired|was saved as)")
        self.model, self.number, self.run = Model(), np.zeros(4, np.int64), None
        self.foreign = {}

    def teardown(self):
        self.holds.close()
        if self.run:
            self.run.close()
        self.exits.close()

    def choose(self, choice):
        sound = self.model.sound()
        return sound[-1 - choice % len(sound)]

    def open(self, resume):
        self.run = waypost.Run(self.folder, keep=self.model.rules or None)
        self.run.track(number=self.number)
        self.parent = self.model.present[-1] if self.model.present else None
        self.may_count_anew = False
        if resume and self.model.sound():
            self.resume("latest", self.model.latest())
        elif resume and self.model.present:
            with pytest.raises(waypost.DamagedError):
                self.run.resume()

    def resume(self, source, expected):
        assert self.run.resume(source, skip=["rng"]).path == expected.path
        assert (self.number == expected.number).all()
        self.parent, self.may_count_anew = expected, True

    @initialize(rules=any_rules)
    def start(self, rules):
        self.model.rules = rules
        self.open(resume=False)

    def save(self, stride, metrics, pin=False):
        step = max(0, (self.parent.step if self.parent else 0) + stride)
        earlier = [each for each in ancestry(self.parent) if each.step <= step]
        self.number[:] = number = len(self.model.history)
        path = self.run.save(step, metrics, pin=pin).wait().path
        assert path not in [each.path for each in self.model.present]
        rules, parent = frozenset(self.model.rules), earlier[-1] if earlier else None
        self.parent = Save(number, step, dict(metrics), rules, parent, path, pin)
        self.may_count_anew = False
        self.model.add(self.parent)

    @rule(saves=st.lists(st.tuples(st.integers(0, 3), any_metrics), min_size=1, max_size=4))
    def train(self, saves):
        for stride, metrics in saves:
            self.save(stride, metrics)
            self.the_folder_holds_what_the_model_does()

    @rule(metrics=any_metrics, pin=st.booleans())
    def save_one(self, metrics, pin):
        self.save(1, metrics, pin)

    @precondition(lambda self: self.may_count_anew)
    @rule(back=st.integers(1, 6), metrics=any_metrics)
    def count_anew(self, back, metrics):
        self.save(-back, metrics)

    @rule(rules=st.none() | any_rules, resume=st.booleans())
    def restart(self, rules, resume):
        self.run.close()
        self.model.rules = self.model.rules[::-1] if rules is None else rules
        self.open(resume)

    @needs_a_checkpoint
    @rule(choice=choices)
    def rewind(self, choice):
        self.resume(self.choose(choice).path, self.choose(choice))

    @needs_a_checkpoint
    @rule(choice=choices)
    def pin_or_unpin(self, choice):
        save, view = self.choose(choice), waypost.open(self.folder)
        save.pinned = not save.pinned
        (view.pin if save.pinned else view.unpin)(save.path)

    @needs_a_checkpoint
    @rule(choice=choices)
    def hold_another(self, choice):
        self.holds.close()
        self.model.held = [self.choose(choice)]
        self.holds.enter_context(waypost.open(self.folder).hold(self.choose(choice).path))

    @needs_a_checkpoint
    @rule(choice=choices, name=st.sampled_from(["loss", "bleu"]), score=scores)
    def report(self, choice, name, score):
        self.choose(choice).metrics[name] = score
        waypost.open(self.folder).report(self.choose(choice).path, {name: score})

    @needs_a_checkpoint
    @rule(choice=choices, harm=st.sampled_from(["flipped", "cut", "emptied", "deleted"]))
    def harm_between_jobs(self, choice, harm):
        save = self.choose(choice)
        self.run.close()
        # Nothing reads one with a NaN in its favour, yet it shows that the metric's name is right.
        unread = harm == "flipped" and any(map(math.isnan, save.metrics.values()))
        save.harm = "cut" if unread else harm
        if save.harm == "flipped":
            flip(save.path, data_offset(save.path, "data/0.numpy"))
        elif save.harm == "deleted":
            save.path.unlink()
            self.model.present.remove(save)
        else:
            os.truncate(save.path, 700 if save.harm == "cut" else 0)
        self.open(resume=True)

    @needs_a_checkpoint
    @rule(choice=choices)
    def copy_by_hand(self, choice):
        copy = self.folder / f"step-{9000 + len(self.foreign):08d}.pt"
        self.foreign[copy] = Path(shutil.copy(self.choose(choice).path, copy)).read_bytes()

    @needs_a_checkpoint
    @rule()
    def prune(self):
        done = subprocess.run([CLI, "prune", self.folder], capture_output=True, text=True)
        harmed = self.model.present != self.model.sound()
        assert done.returncode <= (2 if self.model.lacks_a_metric() else harmed), done.stderr
        self.model.prune()

    @invariant()
    def the_folder_holds_what_the_model_does(self):
        model, view = self.model, waypost.open(self.folder)
        # Damage that nothing had a reason to look for does not save a file from the rules.
        model.present = [x for x in model.present if x.harm != "flipped" or x.path.exists()]
        assert set(self.folder.glob("step-*")) == {x.path for x in model.present} | {*self.foreign}
        assert all(path.read_bytes() == data for path, data in self.foreign.items())
        doubtful = [each.path for each in model.present if each.harm == "flipped"]
        listed = [(x.path, x.pinned) for x in view.checkpoints if x.path not in doubtful]
        assert listed == [(each.path, each.pinned) for each in model.sound()]
        assert [each.step for each in view.history] == [each.step for each in model.history]
        if model.sound() and not doubtful:
            self.assert_points_to(model.latest(), view.latest, "latest.pt")
            for best in [each for each in model.rules if isinstance(each, Best)][:1]:
                self.assert_points_to(
                    next(iter(ranking(model.line(), best)), None), view.best, "best.pt"
                )

    def assert_points_to(self, save, checkpoint, link):
        assert (checkpoint and checkpoint.path) == (save and save.path)
        if save is None:
            assert not os.path.lexists(self.folder / link)
        else:
            assert (
                waypost.load(self.folder / link, keys=["number"])["number"] == save.number
            ).all()


TestRetention = Retention.TestCase
TestRetention.settings = settings(
    max_examples=int(os.environ.get("WAYPOST_HISTORIES", "50")),
    stateful_step_count=25,
    phases=["generate"],
)
