"""What the documentation says of each shape of checkpoint, added to the stories of `Story`."""

import contextlib
import itertools

from hypothesis import strategies as st
from hypothesis.stateful import initialize, precondition, rule
from retention_model import Harm, ancestry, best_rules, trainer_rules
from retention_story import (
    METRICS,
    Story,
    any_saves,
)

import waypost
from support.harms import parse_line
from support.shapes import CompatGroups, DistributedFolders, SingleFiles, TrainerFolders
from waypost import Best, Last

LIMITS = [[Last(1)], [Last(2)], [Last(3)], []]
RANKINGS = [[Best(1, METRICS[0], "min")], [Best(1, METRICS[0], "max")], []]


class RunStory(Story):
    """`waypost.Run` and `waypost.distributed.Run`, in which a save follows what was resumed."""

    def load_the_best(self):
        with contextlib.suppress(waypost.UsageError, waypost.DamagedError):  # There is none.
            return self.job.resume("best")

    def save_at(self, step, metrics, pin):
        name = self.job.save(len(self.history), step, metrics, pin)
        assert name not in [each.name for each in self.here.harms]
        earlier = [each for each in ancestry(self.parent) if each.step <= step]
        save = self.add(name, step, metrics, earlier[-1] if earlier else None, pin)
        self.retire()
        return save

    @precondition(lambda self: best_rules(self.keep))
    @rule(then_latest=st.booleans())
    def resume_the_best(self, then_latest):
        self.need_a_job()
        best = self.resumable().best(self.rules)
        loaded = self.load_the_best()
        if loaded or best:
            self.resumed(loaded, best)
        if then_latest:
            self.resume_latest()


class Files(RunStory):
    shape = SingleFiles


class Distributed(RunStory):
    shape = DistributedFolders


class OverwritingStory(Story):
    """Shapes whose names are another tool's, so that a step that is saved again is replaced."""

    def step_after(self, stride):
        return max(1, super().step_after(stride))

    def drop_namesake(self, name):
        self.here.remove([each for each in self.here.harms if each.name == name])


class Trainer(OverwritingStory):
    """A save abandons the higher steps, and its rules follow from the limit and from the best."""

    shape = TrainerFolders
    keep_rules = st.sampled_from([limit + ranking for ranking in RANKINGS for limit in LIMITS])
    without_manifest = Harm.DISOWNED

    def job_has_opened(self):
        if "settings" in self.unsound:
            self.rules = list(self.here.head().rules) if self.here.head() else []
        self.writer_has_opened()

    def newest_sound(self):
        if self.here.line():
            return super().newest_sound()
        # Among abandoned folders, the Trainer's own order is by step.
        return [self.here.latest(), max(self.here.sound(), key=lambda x: x.step, default=None)]

    def save_at(self, step, metrics, pin):
        earlier = [each for each in ancestry(self.here.head()) if each.step < step]
        replaced = [x for x in self.here.harms if x.step == step and self.here.known_as(x)]
        pinned = any(self.here.known_as(each).pinned for each in replaced)
        name = self.job.save(len(self.history), step, metrics)
        self.drop_namesake(name)
        save = self.add(name, step, metrics, earlier[-1] if earlier else None, pinned)
        by_the_sound, *by_others = self.possible_rules(save)
        # The rules are chosen anew after the seal if retiring finds damage.
        sealed_with = self.rules_in(save.files[self.job.keys(name)[-1]])
        self.rules = self.rules_in((self.folder / ".waypost/settings").read_bytes())
        assert all(each in [by_the_sound, *by_others] for each in (sealed_with, self.rules))
        save.rules = frozenset(sealed_with)
        line, in_doubt = self.here.line(), self.in_doubt_for_the_job()
        unwanted = self.here.to_retire(by_the_sound, in_doubt, among=line)
        going = self.here.to_retire(self.rules, in_doubt, among=line)
        self.here.remove(x for x in going if x in unwanted and x.name != self.job.best)
        if pin:
            save.pinned = self.view().pin(self.folder / name).pinned
        return save

    def possible_rules(self, save):
        """The rules if all damage were known, and then if some that is hidden were to count."""
        limit = next((each.n for each in self.keep if isinstance(each, Last)), None)
        hidden, sound = self.here.having(Harm.HIDDEN), self.here.sound()
        for count in range(len(hidden) + 1):
            for unseen in itertools.combinations(hidden, count):
                line = [each for each in ancestry(save) if each in unseen or each in sound]
                yield trainer_rules(limit, self.job.ranking, self.job.best, line)

    def rules_in(self, line):
        stored = parse_line(line)["rules"]
        return [
            Last(x["last"]) if "last" in x else Best(x["best"], x["metric"], x["mode"])
            for x in stored
        ]


class Compat(OverwritingStory):
    """There are no rewinds. The limit judges only what the helper tracks, from its first save."""

    shape = CompatGroups
    keep_rules = st.sampled_from(LIMITS)

    @initialize(data=st.data(), saves=any_saves, old=st.sampled_from([0, 0, 1, 3]))
    def begin(self, data, saves, old):
        self.keep = data.draw(self.keep_rules)
        for step in range(1, old + 1):
            name = self.job.save_as_the_original_did(len(self.history), step)
            self.add(name, step, {}, self.here.head(), pin=False).imported = True
        self.start()
        self.save(1, {})
        self.train(saves)

    def job_has_opened(self):
        self.has_saved = False

    def harm(self, place, root, harm, alive):
        super().harm(place, root, harm, alive)
        self.read_journal()

    def read_journal(self):
        """Deletes groups that lost both their manifest and their line in the journal.

        Their files are then read as another program's, and nothing can tell their place.
        """
        super().read_journal()
        for save in self.here.unjournaled.intersection(self.here.having(Harm.NO_RECORD)):
            self.delete_by_hand(self.here, self.folder, save)

    def resume_latest(self):
        super().resume_latest()
        if not self.here.having(Harm.HIDDEN):
            newest = self.here.sound()[-self.keep[0].n if self.keep else 0 :]
            assert self.job.helper.checkpoints == [each.name for each in newest]

    def save_at(self, step, metrics, pin):
        tracked = [*self.job.helper.checkpoints, self.job.name(step)]
        name = self.job.save(len(self.history), step, {})
        for save in self.here.sound():
            if save.imported and self.job.keys(save.name)[-1] not in save.files:
                self.take_files(save)
        if not self.has_saved:
            self.rules, self.has_saved = self.keep, True
            self.writer_has_opened()
        self.read_journal()
        self.drop_namesake(name)
        save = self.add(name, step, {}, self.history[-1] if self.history else None, pin=False)
        self.retire(among=[each for each in self.here.harms if each.name in tracked])
        if pin:
            save.pinned = self.view().pin(self.folder / name).pinned
        return save
