"""What saves cost, and `Overhead`. The benchmarks measure how well it keeps to its share."""

import time

import numpy as np
import pytest

import waypost
import waypost.distributed
from support import cli_json
from support.advice import error_of
from support.ranks import on_ranks
from waypost import Overhead


class Slow:
    def __init__(self, seconds):
        self.seconds = seconds

    def state_dict(self):
        time.sleep(self.seconds)
        return {"weights": np.zeros(1000)}

    def load_state_dict(self, state):
        pass


def test_stats_add_up_the_saves_and_outlast_the_run(folder):
    with waypost.Run(folder) as run:
        assert (run.stats.saves, run.stats.overhead) == (0, 0)
        run.track(slow=Slow(0.05))
        run.save(1)
        run.save(2, wait=True)
        with pytest.raises(waypost.UsageError):
            run.save(1)
    stats = run.stats
    assert stats.saves == 2 and stats.bytes == sum(each.size for each in run.checkpoints)
    assert stats.blocked_s >= 0.1 and stats.write_s > 0 and 0 < stats.overhead < 1
    assert run.stats == stats


def test_ls_gives_each_saves_duration_for_retired_ones_too(folder):
    with waypost.Run(folder, keep=waypost.Last(1)) as run:
        for step in (1, 2):
            run.save(step)
    listing = cli_json("ls", folder)
    durations = [each["duration"] for each in listing["history"]]
    assert min(durations) > 0 and [listing["checkpoints"][0]["duration"]] == durations[1:]


def test_an_overhead_waits_until_training_has_paid_for_the_last_save(folder):
    with waypost.Run(folder, every=[Overhead(0.25), 10**9]) as run:
        run.track(slow=Slow(0.05))
        assert run.due(1)
        started = time.monotonic()
        run.save(1)
        while not run.due(2):
            time.sleep(0.005)
        assert time.monotonic() - started >= 0.19
    with waypost.Run(folder, every=[Overhead(1e-9), 10]) as run:
        run.save(2).wait()
        assert [run.due(3), run.due(3, last=True), run.due(10)] == [False, True, True]


def test_ranks_go_by_the_one_whose_saves_cost_most(folder):
    def job(rank):
        with waypost.distributed.Run(folder, every=Overhead(0.5)) as run:
            answers = [run.due(1)]
            run.save(1).wait()
            while not run.due(2):
                time.sleep(0.005)
            run._engine.note_blocked(1000 * rank)
            return [*answers, run.due(3), run.due(3, last=rank == 0)]

    assert on_ranks(2, job) == [[True, False, True]] * 2


def test_a_share_must_lie_between_0_and_1(folder):
    for share in (0, 1, 5, -0.1, float("nan")):
        error_of(waypost.UsageError, "such as 0.01 for 1%", Overhead, share)
    error_of(TypeError, "must be a number", Overhead, "1%")
    twice = [Overhead(0.01), Overhead(0.02)]
    error_of(waypost.UsageError, "more than one Overhead", waypost.Run, folder, every=twice)
