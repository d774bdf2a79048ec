"""Stories of a run with a mirror, in which either side may be damaged and the folder lost."""

import contextlib
import shutil

from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule
from retention_model import Harm, Place
from retention_shapes import RunStory
from retention_story import (
    any_harm,
    files_in,
    offsets,
    some_saves,
)

from support.harms import flip_in_journal, harm_file, journal_events, journal_lines, parse_line
from support.shapes import DistributedFolders, SingleFiles, Uploads


class MirroredStory(RunStory):
    """A run with a mirror. Each step waits for the uploads, so that no story depends on timing.

    The model does not predict transfers. It checks each one that it sees, and what must be there.
    """

    def __init__(self):
        super().__init__()
        self.mirror = self.job.mirror = self.folder.with_name("mirror")
        self.there = Place(self.history)
        self.exits.enter_context(Uploads.without_threads())

    def start(self, resume=True):
        super().start(resume=True)  # A folder that is behind its mirror must resume.

    def stop(self):
        if self.running:
            super().stop()
            self.follow_the_uploads()
            # Closing applies the rules once more, to what was held for an upload.
            files, in_doubt = files_in(self.folder), self.in_doubt_for_the_job()
            may_go = self.here.to_retire(self.rules, in_doubt)
            self.here.remove([each for each in may_go if not each.files.keys() & files.keys()])
            self.forget_unseen_damage(self.here, files)

    def resumable(self):
        return self.here.with_copies_from(self.there)

    def resume_latest(self):
        super().resume_latest()
        if self.history and not self.resumable().sound():
            self.start_over()
        else:
            self.follow_the_downloads()

    def start_over(self):
        """Takes the advice for a run that has no sound checkpoint on either side."""
        with contextlib.suppress(OSError):  # The mirror may be behind.
            super().stop()
        shutil.rmtree(self.mirror)
        self.there.harms.clear()
        self.delete_the_folder()
        for each in (self.history, self.commits, self.may_be_forgotten):
            each.clear()
        self.start()

    def load(self, save):
        loaded = super().load(save)
        self.follow_the_downloads()
        return loaded

    def load_the_best(self):
        loaded = super().load_the_best()
        self.follow_the_downloads()
        return loaded

    @contextlib.contextmanager
    def editing(self):
        self.need_a_job()  # Otherwise the edit would be lost with the folder.
        yield self.view()
        Uploads.wait(self.job.run, start=True)
        self.follow_the_uploads()

    def save_at(self, step, metrics, pin):
        save = super().save_at(step, metrics, pin)
        Uploads.wait(self.job.run)
        self.follow_the_uploads()
        assert save in self.there.sound()
        if "journal" not in self.unsound:
            assert not self.there.to_retire(self.rules)
        return save

    def enter_arrivals(self, source, target, files):
        for save in source.sound():
            if target.harms.get(save, True) and save.files.items() <= files.items():
                target.harms[save] = None
                self.links_are_stale |= target is self.here

    def follow_the_downloads(self):
        Uploads.wait(self.job.run)
        files = files_in(self.folder)
        self.enter_arrivals(self.there, self.here, files)
        # A damaged checkpoint is set aside for the mirror's.
        self.foreign = {key: files[key] for key in files if ".replaced" in key} | self.foreign
        self.read_journal()
        self.follow_the_uploads()

    def follow_the_uploads(self):
        there, files = self.there, files_in(self.mirror)
        self.enter_arrivals(self.here, there, files)
        self.forget_unseen_damage(there, files)
        if self.journal_was_harmed:
            self.read_saves(there, self.mirror)
        gone = [each for each in there.sound() if not each.files.keys() <= files.keys()]
        lost = set(gone) - set(there.to_retire(self.rules, self.in_doubt_for_the_job()))
        assert not lost, "sound checkpoints that the rules want are gone from the mirror"
        there.remove(gone)
        assert files.keys() == self.files_of(there).keys()
        assert not [key for key, data in self.files_of(there).items() if data != files[key]]
        # Hidden damage fills a slot until it is found, so what it displaces may not go up.
        if not self.here.having(Harm.HIDDEN) and not there.having(Harm.HIDDEN):
            both = self.resumable()
            assert set(both.line()) - set(both.to_retire(self.rules)) <= set(there.sound())

    def has_unclaimed_damage(self):
        return super().has_unclaimed_damage() or any(".replaced" in key for key in self.foreign)

    def delete_the_folder(self):
        self.let_go()
        shutil.rmtree(self.folder)
        self.here.harms, self.foreign, self.unsound = {}, {}, set()

    @precondition(lambda self: self.history)
    @rule(saves=some_saves)
    def lose_the_folder(self, saves):
        self.stop()
        self.delete_the_folder()
        if self.journal_was_harmed:
            self.read_reports(self.read_saves(self.there, self.mirror))
        is_unsound = not all(map(parse_line, journal_lines(self.mirror)))
        if is_unsound:
            self.may_be_forgotten |= self.there.unjournaled
        self.start()
        if is_unsound and self.history:  # The doubt comes back with the run.
            self.unsound.add("journal")
            self.check_warned_of(self.unsound)
        self.train(saves)

    @precondition(lambda self: self.there.sound())
    @rule(harm=any_harm, alive=st.booleans(), lose=st.booleans(), saves=some_saves)
    def harm_a_checkpoint_in_the_mirror(self, harm, alive, lose, saves):
        self.harm(self.there, self.mirror, harm, alive)
        (self.lose_the_folder if lose else self.train)(saves)

    @precondition(lambda self: self.there.sound())
    @rule(line=st.none() | st.integers(0, 40), offset=offsets, lose=st.booleans())
    def harm_the_mirrors_bookkeeping(self, line, offset, lose):
        self.need_a_job()
        self.stop()
        self.was_harmed = True
        if line is None:
            harm_file(self.mirror / ".waypost/settings", "rewritten", offset)
        elif journal_events(self.mirror):
            flip_in_journal(self.mirror, line, offset)
            self.journal_was_harmed = True
        self.lose_the_folder([]) if lose else self.start()


class MirroredFiles(MirroredStory):
    shape = SingleFiles


class MirroredDistributed(MirroredStory):
    shape = DistributedFolders
