"""The advice of `Batches` works when it is followed once. test_advice_tracking.py has more."""

import os
import random

import pytest
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset
from torch.utils.data.datapipes.iter import IterableWrapper

from support.advice import arguments_in, error_of, warning_of
from support.batches import Noisy, loader_of
from support.resuming import resumed, saved
from waypost import Batches


def restarted(make, count):
    """Returns what an unbroken and a restarted job get after `count` batches."""
    old, new = make(), make()
    for _ in range(count):
        next(old)
    new.load_state_dict(old.state_dict())
    return list(old), list(new)


def test_a_rank_resumes_quietly_from_its_own_state(recwarn):
    def make(rank):
        sampler = DistributedSampler(range(8), 2, rank)
        return Batches(loader_of(Noisy(), 2, sampler=sampler), 1, seed=rank)

    warning_of("Save each rank's own state", make(1).load_state_dict, make(0).state_dict())
    expected, actual = restarted(lambda: make(1), 1)
    assert expected == actual != [] and not recwarn.list


class Counting(IterableDataset):
    epoch = -1

    def __iter__(self):
        self.epoch += 1
        return iter(range(self.epoch, self.epoch + 3))


class Told(IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        return iter(range(self.epoch, self.epoch + 3))


class Drawing(IterableDataset):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return (self.source.random() for _ in range(3))


@pytest.mark.parametrize(
    ("advice", "flawed", "mended"),
    [
        ("take the epoch from set_epoch", Counting, Told),
        ("from the global generators", lambda: Drawing(random.Random()), lambda: Drawing(random)),
    ],
    ids=["the epoch", "the draws"],
)
def test_a_stream_goes_on_exactly_once_it_is_mended(advice, flawed, mended, recwarn):
    def follow(dataset):
        return restarted(lambda: Batches(loader_of(dataset(), 1), 2, seed=0), 4)

    warning_of(advice, follow, flawed)
    expected, actual = follow(mended)
    assert expected == actual != [] and not recwarn.list


def test_a_sampler_that_the_loop_changes_resumes_once_that_is_tracked(tmp_path, recwarn):
    def follow(is_tracked):
        def make():
            batches = Batches(loader_of(range(4), 1, sampler=(order := [0, 1, 2, 3])), 2, seed=0)
            return order, {"batches": batches} | ({"order": order} if is_tracked else {})

        order, old = make()
        order.reverse()
        next(old["batches"])
        saved(tmp_path / str(is_tracked), **old)
        resumed(tmp_path / str(is_tracked), new := make()[1])
        return list(old["batches"]) == list(new["batches"])

    warning_of("track whatever the loop changes in it", follow, False)
    assert follow(True) and not recwarn.list


def test_workers_are_kept_between_epochs_with_the_argument_that_is_shown():
    class Keeping(DataLoader):
        def __iter__(self):
            return iter(())

    class Workers(list):
        def __getitem__(self, index):
            return os.getpid()

    arguments = arguments_in(error_of(TypeError, "keep workers", Batches, Keeping(range(1))))
    first, second = Batches(loader_of(Workers([0]), 1, 1, **arguments), 2)
    assert first == second != [os.getpid()]


def test_a_shuffling_data_pipe_resumes_as_an_iterable_dataset():
    class Shuffling(IterableDataset):
        def __iter__(self):
            return iter(random.sample(range(99), 8))

    loader = DataLoader(IterableWrapper(range(8)).shuffle())
    # A StatefulDataLoader is no way out, since it shuffles such a pipe anew at a resume.
    error_of(TypeError, "Use an IterableDataset instead$", Batches, loader)
    expected, actual = restarted(lambda: Batches(loader_of(Shuffling(), 1), 1), 2)
    assert expected == actual != []
