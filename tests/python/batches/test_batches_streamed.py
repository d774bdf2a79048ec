"""`Batches` over iterable datasets."""

import itertools
import time

import pytest
import torch
from torch.utils.data import IterableDataset, get_worker_info

import waypost
from support.batches import Resetting, Staying, Stream, assert_resumes_everywhere, loader_of, record
from waypost import Batches

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")
KINDS = [Stream, Resetting, Staying]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("length", "batch_size", "drop_last"),
    [(7, 3, False), (7, 3, True), (6, 3, False), (2, 3, False), (3, None, False)],
)
def test_a_resume_is_exact_after_every_batch(kind, length, batch_size, drop_last):
    batches = assert_resumes_everywhere(
        lambda: loader_of(kind(length), batch_size, drop_last=drop_last)
    )
    assert len(batches) == 3 * len(list(loader_of(kind(length), batch_size, drop_last=drop_last)))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("workers", "is_persistent"), [(2, False), (3, True)])
def test_workers_with_uneven_shares_resume_exactly(kind, workers, is_persistent):
    def make():
        return loader_of(kind(7), 2, workers, persistent_workers=is_persistent)

    batches = assert_resumes_everywhere(make, epochs=2)
    for epoch in (0, 1):
        told = [each[0] for batch in batches for each in batch if each[1] == epoch]
        assert sorted(told) == list(range(7))
    assert len({each[2] for batch in batches for each in batch}) == 14


class Sharing(Staying):
    """All workers see one epoch number, and worker 1 is slow to set an earlier one."""

    def __init__(self):
        self.length, self.loaded, self._epoch = 4, 0, torch.tensor(0).share_memory_()

    epoch = property(lambda self: int(self._epoch))

    def set_epoch(self, epoch):
        info = get_worker_info()
        time.sleep(0.05 if info and info.id == 1 and epoch == 0 else 0)
        self._epoch.fill_(epoch)

    def load_state_dict(self, state):
        time.sleep(0.2 * get_worker_info().id)
        super().load_state_dict(state)

    def sample(self, index):
        time.sleep(0.1 * (index == 0))
        return index, self.epoch


def test_workers_that_share_their_epoch_number_never_see_an_earlier_one():
    def make():
        return Batches(loader_of(Sharing(), 2, 2, persistent_workers=True), 2)

    (resumed := make()).load_state_dict(record(make(), 2)[-1][-1])
    assert list(resumed) == [[(0, 1), (1, 1)], [(2, 1), (3, 1)]]


def test_the_order_is_the_loaders_own():
    def indices(batches):
        return [[(each[0], each[-1]) for each in batch] for batch in batches]

    ours, bare = (loader_of(Resetting(), 2, 3, persistent_workers=True) for _ in range(2))
    assert indices(Batches(ours, 2)) == indices([*bare, *bare])


def test_the_end_of_an_epoch_is_known_without_a_length():
    batches = Batches(loader_of(Stream(4), 2), 2)
    flags = [(0, False, False), (0, True, False), (1, False, False), (1, True, True)]
    assert [each[1:4] for each in record(batches)] == flags
    with pytest.raises(TypeError, match="len"):
        len(batches)


@pytest.mark.parametrize("kind", [Resetting, Staying])
def test_a_dataset_with_state_loads_no_skipped_sample(kind):
    state = record(Batches(loader_of(kind(1000), 2)), 50)[-1][-1]
    resumed = Batches(loader_of(dataset := kind(1000), 2))
    resumed.load_state_dict(state)
    assert next(resumed)[0][0] == 100
    assert dataset.loaded == 4  # That batch, and the one that shows that the epoch goes on.


@pytest.mark.parametrize("kind", KINDS)
def test_going_back_in_the_same_process_is_exact(kind):
    batches = Batches(loader_of(kind(7)), 2)
    at_first, unbroken = batches.state_dict(), record(batches, 5)
    for step, state in ((3, unbroken[2][-1]), (0, at_first), (1, unbroken[0][-1])):
        batches.load_state_dict(state)
        assert record(batches, 2) == unbroken[step : step + 2]


def test_one_worker_is_as_good_as_none():
    assert_resumes_everywhere(
        lambda: loader_of(Staying(4)),
        lambda: loader_of(Staying(4), workers=1, persistent_workers=True),
        epochs=2,
    )


class Dealt(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        return iter(range(info.id, 9, info.num_workers) if info else range(9))


def test_another_number_of_workers_is_reported_with_the_old_one(folder):
    def job(workers, count):
        batches = Batches(loader_of(Dealt(), None, workers), 1)
        with waypost.Run(folder) as run:
            run.track(batches=batches)
            run.resume(1 if run.latest else "latest")
            seen = list(itertools.islice(batches, count))
            run.save(run.step + 1)
        return seen

    assert job(2, 3) == [0, 1, 2]
    with pytest.warns(UserWarning, match="'batches' is not exact.*set num_workers to 2 again"):
        assert job(0, 2) == [3, 4]
    assert job(2, 2) == [3, 4]


def test_a_failure_comes_after_the_sound_batches_before_it():
    class Failing(IterableDataset):
        is_broken = True

        def __iter__(self):
            yield from (0, 1)
            if self.is_broken:
                raise OSError("the shard is gone")
            yield 2

    batches = Batches(loader_of(dataset := Failing(), None), 1)
    assert [next(batches), next(batches), batches.ends_epoch] == [0, 1, False]
    with pytest.raises(OSError, match="the shard is gone"):
        next(batches)
    dataset.is_broken = False
    assert list(batches) == [2] and batches.done
