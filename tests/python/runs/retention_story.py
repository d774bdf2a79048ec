"""Random stories of a run, each step of which is checked against `retention_model`.

The oracle has two parts. After every step the folder holds, byte for byte, the checkpoints that
the model does, and so no sound one that the rules want is gone. And a resume gives the newest
sound one, with the contents that were saved.
"""

import contextlib
import itertools
import math
import os
import re
import shutil
import subprocess
import tempfile
import warnings
from collections import Counter
from pathlib import Path

from hypothesis import note
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from retention_model import Harm, Place, Save, best_rules

import waypost
from support import CLI
from support.harms import flip_in_journal, harm_file, journal_events, tear_journal
from waypost import Best, Every, Last

# No story cuts the power, so none need wait for a disk.
IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None
METRICS = ["eval_loss", "eval_bleu"]
SCORES = [-1.0, 0.0, 0.5, 1.0, 2.0, math.inf, math.nan]
HARMS = ["flipped", "flipped", "rewritten", "rewritten", "cut", "emptied", "deleted", "removed"]


def any_combination(*choices):
    """One of each, in a single draw: a draw takes Hypothesis about as long as a save takes."""
    return st.sampled_from(list(itertools.product(*choices)))


counts = st.integers(1, 3)
any_rule = st.one_of(
    st.builds(Last, counts),
    st.builds(
        Best, counts, st.sampled_from(METRICS[:1] + METRICS), st.sampled_from(["min", "max"])
    ),
    st.builds(Every, st.integers(2, 6)),
)
any_rules = (
    st.lists(any_rule, min_size=1, max_size=3, unique=True) | st.just([Last(1)]) | st.just([])
)
ALL_METRICS = [{METRICS[0]: score} for score in SCORES] * 9 + [
    {name: score for name, score in zip(METRICS, scores, strict=True) if score is not None}
    for scores in itertools.product([*SCORES, None, None], repeat=2)
]
any_metrics = st.sampled_from(ALL_METRICS)
any_save = any_combination([1, 0, 2, 3], ALL_METRICS)
any_saves = st.lists(any_save, min_size=1, max_size=4)
some_saves = st.lists(any_save, max_size=1) | st.lists(any_save, min_size=3, max_size=4)
# Checkpoints count from the newest, on which most decisions rest.
choices = st.sampled_from([0, 0, 0, *range(12)])
offsets = st.integers(-1, 500)
any_harm = st.tuples(choices, any_combination(HARMS, range(12)), offsets)
any_hidden_harm = st.tuples(
    st.sampled_from([0, 0, 1]), any_combination(["flipped", "rewritten"], [0, 0, 1]), offsets
)
any_report = any_combination(METRICS, SCORES)
COMMANDS = [
    [],
    ["prune"],
    ["resume_again", "resume_again"],
    ["resume_again", "prune"],
    ["prune", "repair", "prune"],
]
sequels = st.tuples(st.sampled_from(COMMANDS), some_saves)
needs_a_checkpoint = precondition(lambda self: self.here.sound())


def files_in(root):
    """The bytes of all but links and bookkeeping, by key."""
    files, folders = {}, ["", ".waypost/groups/"]
    for below in folders:
        with contextlib.suppress(FileNotFoundError):
            for entry in os.scandir(f"{root}/{below}"):
                if entry.is_file(follow_symlinks=False):
                    with open(entry, "rb", buffering=0) as file:
                        files[below + entry.name] = file.read()
                elif entry.name != ".waypost" and not entry.is_symlink():
                    folders.append(f"{below}{entry.name}/")
    return files


def labels_of(checkpoint):
    """With the metrics as text, in which NaN equals NaN."""
    return checkpoint.step, checkpoint.pinned, repr(sorted(checkpoint.metrics.items()))


class Story(RuleBasedStateMachine):
    """The steps that all shapes share. A subclass adds what is documented for its own shape.

    A step that needs the job to have ended stops it, and the next that needs a job starts one. So
    several faults can come between two jobs.
    """

    shape = None
    keep_rules = any_rules
    # Without its manifest, a checkpoint of several files is this.
    without_manifest = Harm.NO_RECORD

    def __init__(self):
        super().__init__()
        self.exits, self.holds = contextlib.ExitStack(), contextlib.ExitStack()
        top = self.exits.enter_context(tempfile.TemporaryDirectory(dir=IN_MEMORY))
        self.folder = Path(top, "run")
        self.folder.mkdir()
        self.warnings = self.exits.enter_context(warnings.catch_warnings(record=True))
        warnings.simplefilter("ignore")
        warnings.simplefilter("always", UserWarning)
        self.job, self.running = self.shape(self.folder), False
        self.history = []
        self.here = Place(self.history)
        self.commits = {}  # The save that has each commit number.
        self.remains = {}  # The files of each damaged checkpoint.
        self.foreign = {}  # The files that are not the run's.
        self.keep, self.rules = [], []  # What the job was given, and what the folder has stored.
        self.parent, self.may_count_anew = None, False
        self.unsound = set()  # Of "journal" and "settings".
        self.saves_in_doubt = 0  # How many there were when the job saw the journal's damage.
        self.may_be_forgotten = set()  # Saves that the history may lack.
        self.was_harmed = self.journal_was_harmed = self.links_are_stale = False

    def teardown(self):
        with self.exits:
            self.holds.close()
            self.stop()

    # What a job does.

    def start(self, resume=True):
        self.stop()
        self.job.open(self.keep)
        self.running, self.may_count_anew = True, False
        self.saves_in_doubt = len(self.history)
        self.job_has_opened()
        self.parent = self.here.head()
        if resume:
            self.resume_latest()

    def job_has_opened(self):
        self.rules = self.keep
        self.writer_has_opened()

    def writer_has_opened(self):
        self.check_warned_of(self.unsound)
        if "settings" in self.unsound and self.here.head() is None:
            self.may_be_forgotten.update(self.history)  # Nothing else had the run's id.
        self.unsound.discard("settings")
        self.links_are_stale = False
        self.read_journal()

    def stop(self):
        if self.running:
            self.running = False
            self.job.close()

    def need_a_job(self):
        if not self.running:
            self.start()

    def resumable(self):
        return self.here

    def newest_sound(self):
        """The checkpoints of which a resume must give one."""
        return [self.resumable().latest()]

    def resume_latest(self):
        place = self.resumable()
        try:
            loaded = self.job.resume()
        except waypost.DamagedError:
            assert place.harms and not place.sound()
            return
        if loaded is None:
            assert place.head() is None
        else:
            self.resumed(loaded, *self.newest_sound())

    def resumed(self, loaded, *expected):
        assert loaded in [(each.name, each.number) for each in expected if each], expected
        self.parent, self.may_count_anew = self.history[loaded[1]], True

    def load(self, save):
        return self.job.load(save.name)

    def in_doubt(self, saves):
        if "journal" not in self.unsound:
            return []
        return [each for each in saves if each.imported or best_rules(self.rules)]

    def in_doubt_for_the_job(self):
        return self.in_doubt(self.history[: self.saves_in_doubt])

    def step_after(self, stride):
        return max(0, (self.parent.step if self.parent else 0) + stride)

    def save(self, stride, metrics, pin=False):
        self.need_a_job()
        step = self.step_after(stride)
        self.parent = self.save_at(step, metrics, pin)
        self.may_count_anew = self.links_are_stale = False
        self.check_files()

    def save_at(self, step, metrics, pin):
        """Saves, and applies the keep rules to the model. Returns the new save."""
        raise NotImplementedError

    def add(self, name, step, metrics, parent, pin):
        save = Save(len(self.history), name, step, metrics, frozenset(self.rules), parent, pin)
        self.take_files(save)
        self.history.append(save)
        self.here.harms[save] = None
        return save

    def take_files(self, save):
        for key in self.job.keys(save.name):
            with contextlib.suppress(FileNotFoundError):  # An old group has no manifest yet.
                save.files[key] = (self.folder / key).read_bytes()
        if commit := re.search(rb'"commit":(\d+)', save.files.get(key, b"")):
            self.commits[int(commit[1])] = save

    def retire(self, among=None):
        self.here.remove(self.here.to_retire(self.rules, self.in_doubt_for_the_job(), among))

    @initialize(data=st.data(), saves=any_saves)
    def begin(self, data, saves):
        self.keep = data.draw(self.keep_rules)
        self.start(resume=False)
        self.train(saves)

    @rule(saves=any_saves)
    def train(self, saves):
        for stride, metrics in saves:
            self.save(stride, metrics)

    @rule(metrics=any_metrics, pin=st.booleans())
    def save_one(self, metrics, pin):
        self.save(1, metrics, pin)

    @precondition(lambda self: self.running and self.may_count_anew)
    @rule(back=st.integers(1, 6), metrics=any_metrics)
    def count_anew(self, back, metrics):
        self.save(-back, metrics)

    @rule(data=st.data(), other_rules=st.booleans(), resume=st.booleans(), saves=some_saves)
    def restart(self, data, other_rules, resume, saves):
        self.keep = data.draw(self.keep_rules) if other_rules else self.keep[::-1]
        self.start(resume)
        self.check_history()
        self.train(saves)

    @rule()
    def resume_again(self):
        self.need_a_job()
        self.resume_latest()

    @needs_a_checkpoint
    @rule(choice=st.integers(0, 11), metrics=st.none() | any_metrics)
    def rewind(self, choice, metrics):
        self.need_a_job()
        save = self.choose(choice)
        self.resumed(self.load(save), save)
        if metrics is not None:
            self.save(1, metrics)

    # What others do beside it.

    def choose(self, choice, place=None):
        sound = (place or self.here).sound()
        return sound[-1 - choice % len(sound)]

    def view(self):
        return waypost.open(self.folder)

    def hold(self, save):
        self.holds.enter_context(self.view().hold(self.folder / save.name))
        self.here.held.append(save)

    def let_go(self):
        self.holds.close()
        self.here.held.clear()

    @contextlib.contextmanager
    def editing(self):
        yield self.view()

    @needs_a_checkpoint
    @rule(choice=choices)
    def pin_or_unpin(self, choice):
        with self.editing() as view:
            save = self.choose(choice)
            save.pinned = not save.pinned
            (view.pin if save.pinned else view.unpin)(self.folder / save.name)

    @needs_a_checkpoint
    @rule(choice=st.none() | choices)
    def hold_another_or_none(self, choice):
        self.let_go()
        if choice is not None:
            self.hold(self.choose(choice))

    @needs_a_checkpoint
    @rule(choice=choices, late=any_report)
    def report(self, choice, late):
        with self.editing() as view:
            save = self.choose(choice)
            view.report(self.folder / save.name, dict([late]))
            save.late_metrics.update([late])

    @needs_a_checkpoint
    @rule(choice=choices)
    def copy_by_hand(self, choice):
        nth = len(self.foreign)
        for key, data in self.choose(choice).files.items():
            key = self.job.key_of_copy(key, nth)
            (self.folder / key).parent.mkdir(exist_ok=True)
            (self.folder / key).write_bytes(data)
            self.foreign[key] = data

    def command(self, name):
        done = subprocess.run([CLI, name, self.folder], capture_output=True, text=True)
        note(done.stdout + done.stderr)
        return done.returncode

    @needs_a_checkpoint
    @rule()
    def prune(self):
        status = self.command("prune")
        if "settings" not in self.unsound:
            self.here.remove(self.here.to_prune(self.rules, self.in_doubt(self.history)))
        self.check_files()
        self.check_listing(self.view())
        known = [each for each in self.here.having(*Harm) if self.here.known_as(each)]
        if self.unsound or set(known) - set(self.here.having(Harm.HIDDEN)):
            assert status == 1
        else:
            assert status <= self.has_unclaimed_damage()
        self.read_journal()
        self.check_history()

    def has_unclaimed_damage(self):
        return bool(self.here.having(Harm.NO_RECORD, Harm.DISOWNED))

    @precondition(lambda self: "journal" in self.unsound and self.here.sound())
    @rule()
    def repair(self):
        self.stop()
        assert self.command("repair") == ("settings" in self.unsound)
        self.unsound.discard("journal")
        self.read_journal()

    # What goes wrong.

    def delete_by_hand(self, place, root, save):
        shutil.rmtree(root / save.name, ignore_errors=True)
        for key in save.files:
            (root / key).unlink(missing_ok=True)
        place.remove([save])

    def harm(self, place, root, harm, alive):
        if not place.sound():
            return
        choice, (kind, which), offset = harm
        save = self.choose(choice, place)
        if any(map(math.isnan, save.metrics.values())):
            # Nothing reads one with a NaN in its favour, yet it shows that the metric's name is
            # right. So the rules depend on whether its damage was seen, and it must be in view.
            kind, alive = "cut" if kind in ("flipped", "rewritten") else kind, False
        if not alive or kind == "flipped":  # A writer reads a checkpoint's bytes only once.
            self.stop()
        if save not in place.harms:
            return
        self.was_harmed = self.links_are_stale = True
        keys = list(save.files)
        if kind == "removed" or (kind == "deleted" and len(keys) == 1):
            self.delete_by_hand(place, root, save)
            return
        key = keys[which % len(keys)]
        if kind == "deleted" and key.startswith(".waypost/groups/"):
            kind = "emptied"  # A writer restores a manifest that is gone, so that is no harm.
        note(f"{key} is {kind}")
        harm_file(root / key, kind, offset)
        left = [root / each for each in keys if (root / each).exists()]
        self.remains[place, save] = {str(x.relative_to(root)): x.read_bytes() for x in left}
        if key == keys[-1] and (len(keys) > 1 or kind == "emptied"):
            place.harms[save] = self.without_manifest if kind == "deleted" else Harm.NO_RECORD
        else:
            place.harms[save] = Harm.HIDDEN if kind in ("flipped", "rewritten") else Harm.EVIDENT

    def go_on(self, sequel):
        """Most harm shows only in what comes next, so a story seldom leaves that to chance."""
        commands, saves = sequel
        for command in commands:
            if self.here.sound() and (command != "repair" or "journal" in self.unsound):
                getattr(self, command)()
        self.train(saves)

    @needs_a_checkpoint
    @rule(harms=st.lists(any_harm, min_size=1, max_size=2), alive=st.booleans(), sequel=sequels)
    def harm_checkpoints(self, harms, alive, sequel):
        for harm in harms:
            self.harm(self.here, self.folder, harm, alive)
        self.go_on(sequel)

    @rule(saves=st.lists(any_save, min_size=2, max_size=4), harm=any_hidden_harm, sequel=sequels)
    def prune_a_backlog_with_a_harmed_survivor(self, saves, harm, sequel):
        """An evaluator lets go of what it held, and prune must not trust what would remain."""
        for stride, metrics in saves:
            self.save(stride or 1, metrics)
            self.hold(self.parent)
        self.let_go()
        self.harm(self.here, self.folder, harm, alive=True)
        if self.here.sound():
            self.prune()
        self.go_on(sequel)

    @needs_a_checkpoint
    @rule(choice=choices, late=any_report, offset=offsets, sequel=sequels)
    def report_and_harm_the_report(self, choice, late, offset, sequel):
        self.report(choice, late)
        self.harm_the_bookkeeping("journal", -1, offset, sequel)

    @needs_a_checkpoint
    @rule(
        kind=st.sampled_from(["journal", "torn", "settings"]),
        line=st.integers(0, 40),
        offset=offsets,
        sequel=sequels,
    )
    def harm_the_bookkeeping(self, kind, line, offset, sequel):
        self.stop()
        if kind == "settings" and kind not in self.unsound:
            harm_file(self.folder / ".waypost/settings", "flipped", offset)
            self.unsound.add(kind)
        elif kind == "journal" and journal_events(self.folder):
            flip_in_journal(self.folder, line, offset)
            self.unsound.add(kind)
            self.journal_was_harmed = True
            self.here.harms.update(dict.fromkeys(self.here.having(Harm.FOUND), Harm.HIDDEN))
            self.read_journal()
        elif kind == "torn" and journal_events(self.folder):
            tear_journal(self.folder, offset)
        if self.unsound:
            self.was_harmed = self.links_are_stale = True
        if self.unsound or not self.was_harmed:
            assert self.command("verify") == bool(self.unsound)
        self.go_on(sequel)

    def read_journal(self):
        """Takes out of the model what only an unsound line of the journal said."""
        if self.journal_was_harmed:
            self.read_reports(self.read_saves(self.here, self.folder))

    def read_saves(self, place, root):
        events = journal_events(root)
        saved = [self.commits.get(each["saved"]["commit"]) for each in events if "saved" in each]
        place.unjournaled = set(self.history) - set(saved)
        if "journal" in self.unsound:
            self.may_be_forgotten |= place.unjournaled
        return events

    def read_reports(self, events):
        for save in self.history:
            save.late_metrics = {}
        for event in events:
            if "reported" in event:
                late = {name: float(score) for name, score in event["metrics"].items()}
                self.commits[event["reported"]].late_metrics.update(late)

    # The oracle.

    def files_of(self, place):
        return {
            key: data
            for save, harm in place.harms.items()
            for key, data in (self.remains[place, save] if harm else save.files).items()
        }

    def forget_unseen_damage(self, place, files):
        """Damage that nothing had a reason to look for saves no checkpoint from the rules."""
        place.remove([x for x in place.having(Harm.HIDDEN) if not x.files.keys() & files.keys()])

    def check_files(self):
        files = files_in(self.folder)
        self.forget_unseen_damage(self.here, files)
        lost = [each for each in self.here.sound() if not each.files.keys() <= files.keys()]
        assert not lost, "sound checkpoints that the rules want are gone"
        expected = self.files_of(self.here) | self.foreign
        assert files.keys() == expected.keys()
        assert not [key for key, data in files.items() if data != expected[key]]

    def check_listing(self, view):
        here, listed = self.here, {each.path.name: each for each in view.checkpoints}
        for save in here.having(Harm.HIDDEN):
            if save.name not in listed:
                here.harms[save] = Harm.FOUND
        expected = here.having(None, Harm.HIDDEN)
        assert list(listed) == [each.name for each in expected]
        assert list(map(labels_of, listed.values())) == list(map(labels_of, expected))

    def check_history(self):
        history = [(each.path.name, each.step) for each in self.view().history]
        every = [(each.name, each.step) for each in self.history]
        if self.may_be_forgotten:
            forgotten = Counter((each.name, each.step) for each in self.may_be_forgotten)
            assert Counter(every) - forgotten <= Counter(history) <= Counter(every)
        else:
            assert history == every

    def check_latest_and_best(self, view):
        if self.here.sound() and not self.here.having(Harm.HIDDEN):
            self.assert_points_to(self.here.latest(), view.latest, "latest")
            if best_rules(self.rules) and "settings" not in self.unsound:
                self.assert_points_to(self.here.best(self.rules), view.best, "best")

    def assert_points_to(self, save, checkpoint, link):
        assert (checkpoint and checkpoint.path.name) == (save and save.name)
        if self.job.has_links and not self.links_are_stale:
            link = self.folder / (link + self.job.suffix)
            if save is None:
                assert not os.path.lexists(link)
            else:
                assert os.readlink(link) == save.name

    def check_warned_of(self, files):
        said = [str(each.message) for each in self.warnings]
        for file in files:
            assert any(re.search(f"/{file}'.* damaged", each) for each in said), file

    def check_warnings(self):
        expected = "none is retired|was saved as|which this run did not save"
        expected += "|damaged|passing over" * self.was_harmed
        for each in self.warnings:
            assert re.search(expected, str(each.message)), each.message
        self.warnings.clear()

    @invariant()
    def the_folder_holds_what_the_model_does(self):
        self.check_files()
        view = self.view()
        self.check_listing(view)
        self.check_latest_and_best(view)
        self.check_warnings()
