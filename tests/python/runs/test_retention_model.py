"""Random stories of each shape of run, against a plain model of what is to be kept.

`retention_model` is the model, and `retention_story` has the steps and the oracle.
WAYPOST_HISTORIES sets how many stories of each shape are told.
"""

import os

import pytest
from hypothesis import settings
from hypothesis.stateful import run_state_machine_as_test
from retention_mirror import MirroredDistributed, MirroredFiles
from retention_shapes import Compat, Distributed, Files, Trainer
from retention_slim import SlimDistributed, SlimFiles

# How many stories each class tells by default, and how many steps each has.
STORIES = {
    Files: (50, 12),
    Distributed: (50, 12),
    Trainer: (50, 12),
    Compat: (50, 12),
    SlimFiles: (30, 12),
    SlimDistributed: (15, 12),
    MirroredFiles: (20, 8),
    MirroredDistributed: (20, 8),
}


@pytest.mark.parametrize("story", STORIES, ids=lambda story: story.__name__)
def test_no_wanted_checkpoint_is_lost_and_resume_gives_the_newest_sound_one(story):
    count, steps = STORIES[story]
    count = int(os.environ.get("WAYPOST_HISTORIES", count))
    limits = settings(max_examples=count, stateful_step_count=steps, phases=["generate"])
    run_state_machine_as_test(story, settings=limits)
