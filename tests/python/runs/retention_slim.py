"""Stories of a run in which checkpoints diverge, and are made slim. Nothing is damaged in these."""

import dataclasses
import math

import torch
from hypothesis import strategies as st
from hypothesis.stateful import rule
from retention_model import needless_in_whole
from retention_shapes import RunStory
from retention_story import any_metrics, any_rule, needs_a_checkpoint

import waypost
from support.shapes import DistributedFolders, SingleFiles

slim_rule = any_rule.map(lambda keep: dataclasses.replace(keep, only=["model"]))


class WithAParameter:
    """Adds to a shape an entry that can diverge, and that a slim checkpoint lacks."""

    def open(self, keep):
        super().open(keep)
        self.parameter = torch.nn.Parameter(torch.zeros(3))
        self.run.track(parameter=self.parameter)

    def keys(self, name):
        members = sorted(each.name for each in (self.folder / name).glob("*.distcp"))
        return [f"{name}/{each}" for each in members] + super().keys(name)[bool(members) :]

    def resume(self, source="latest"):
        checkpoint = self.run.resume(source, only=["model"])
        return checkpoint and (checkpoint.path.name, self.number())

    def save(self, *args):
        name = super().save(*args)
        self.run._engine.apply_retention(None)  # This waits for the rewrites, as `close` does.
        return name


class SlimStory(RunStory):
    keep_rules = st.lists(slim_rule | slim_rule | any_rule, min_size=1, max_size=3, unique=True)
    harm_checkpoints = harm_the_bookkeeping = report_and_harm_the_report = None
    prune_a_backlog_with_a_harmed_survivor = copy_by_hand = None
    diverges = False

    def save_at(self, step, metrics, pin):
        self.job.parameter.data.fill_(math.nan if self.diverges else 0)
        return super().save_at(step, metrics, pin)

    def add(self, *args):
        save = super().add(*args)
        save.diverged = self.diverges
        return save

    @needs_a_checkpoint
    @rule(metrics=st.lists(any_metrics, min_size=1, max_size=3))
    def diverge(self, metrics):
        self.diverges = True
        self.train([(1, each) for each in metrics])
        self.diverges = False

    def newest_sound(self):
        """A good checkpoint that a rewind has left behind is better than a diverged one."""
        line = self.here.line()
        whole = [each for each in self.here.sound() if not each.slim]
        return [max(whole, key=lambda each: (not each.diverged, each in line, each.number))]

    def retire(self, among=None):
        self.make_slim(lambda each: each.rules == frozenset(self.rules))
        super().retire(among)

    def command(self, name):
        status = super().command(name)
        self.make_slim(lambda each: True)
        return status

    def make_slim(self, is_reached):
        for save in needless_in_whole(self.rules, self.here.line()):
            if is_reached(save) and save not in self.here.held and not save.slim:
                save.slim, save.files = True, {}
                self.take_files(save)
                loaded = waypost.load(self.folder / save.name)
                assert "parameter" not in loaded and loaded["step"] == save.step

    def check_listing(self, view):
        super().check_listing(view)
        listed = [(each.slim, each.diverged) for each in view.checkpoints]
        assert listed == [(each.slim, each.diverged) for each in self.here.sound()]

    def check_warnings(self):
        self.warnings[:] = [each for each in self.warnings if "diverged" not in str(each.message)]
        super().check_warnings()


class SlimFiles(SlimStory):
    class shape(WithAParameter, SingleFiles):
        pass


class SlimDistributed(SlimStory):
    class shape(WithAParameter, DistributedFolders):
        pass
