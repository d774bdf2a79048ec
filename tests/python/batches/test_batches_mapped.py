"""`Batches` over map-style datasets: samplers, workers and random draws."""

import functools
import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils import data
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from support.batches import (
    Noisy,
    as_it_is,
    assert_resumes_everywhere,
    draws,
    loader_of,
    record,
    seed_globals,
)
from waypost import Batches

pytestmark = pytest.mark.filterwarnings("ignore:'set_vital'", "ignore:This DataLoader will create")


class Drawing(data.Sampler):
    """Draws from all three global generators, and only when it is asked for an index."""

    def __iter__(self):
        for _ in range(8):
            yield int(sum(draws()) * 1000) % 8


class Shuffling(data.Sampler):
    def __init__(self):
        self.indices = list(range(8))

    def __iter__(self):
        random.shuffle(self.indices)
        return iter(self.indices)


class Counting(data.Sampler):
    calls = 0

    def __iter__(self):
        yield from random.Random(self.calls).sample(range(8), 8)
        self.calls += 1


class Owning(data.Sampler):
    def __init__(self):
        self.python, self.numpy = random.Random(), np.random.default_rng()
        self.legacy = np.random.RandomState()

    def __iter__(self):
        return iter(self.python.sample([*self.legacy.permutation(self.numpy.permutation(8))], 8))


class Refilling:
    """A batch sampler that yields one list again and again."""

    def __iter__(self):
        batch = []
        for index in np.random.permutation(8):
            batch.append(index)
            if len(batch) == 2:
                yield batch
                batch.clear()


class Together(Noisy):
    def __getitems__(self, indices):
        return [(index, "together", draws()) for index in indices]


class Slicing(Noisy):
    def __getitem__(self, indices):
        return [(index, draws()) for index in indices]


def shuffled(samples):
    return random.sample(samples, len(samples))


def sampled_by(make_sampler):
    return lambda: loader_of(Noisy(), sampler=make_sampler())


def a_generator():
    return torch.Generator().manual_seed(random.getrandbits(32))


LOADERS = {
    "in order": lambda: loader_of(Noisy()),
    "shuffle": lambda: loader_of(Noisy(), shuffle=True),
    "generator": lambda: loader_of(Noisy(), shuffle=True, generator=a_generator()),
    "drop_last": lambda: loader_of(Noisy(), shuffle=True, drop_last=True),
    "one batch": lambda: loader_of(Noisy(), 8, shuffle=True),
    "no batch size": lambda: loader_of(Noisy(4), None, shuffle=True),
    "replacement": sampled_by(lambda: data.RandomSampler(range(8), True, 7)),
    "weighted": sampled_by(lambda: data.WeightedRandomSampler(range(1, 9), 8)),
    "subset": sampled_by(lambda: data.SubsetRandomSampler([1, 3, 4, 5, 7], a_generator())),
    "distributed": sampled_by(lambda: data.DistributedSampler(range(8), 2, 1)),
    "torchdata's": sampled_by(lambda: StatefulDistributedSampler(range(8), 2, 1)),
    "list": sampled_by(lambda: [4, 2, 7, 1]),
    "global draws": sampled_by(Drawing),
    "shuffles in place": sampled_by(Shuffling),
    "counts its epochs": sampled_by(Counting),
    "own generators": sampled_by(Owning),
    "batch sampler": lambda: loader_of(Noisy(), 1, batch_sampler=Refilling()),
    "sampler of batches": lambda: loader_of(
        Slicing(), None, sampler=data.BatchSampler(data.RandomSampler(range(8)), 3, False)
    ),
    "__getitems__": lambda: loader_of(Together(), shuffle=True),
    "random collate_fn": lambda: loader_of(Noisy(), collate_fn=shuffled),
    "StatefulDataLoader": lambda: StatefulDataLoader(Noisy(), 3, True, collate_fn=as_it_is),
}
FIXED_ORDER = {"in order", "list"}


@pytest.mark.parametrize("name", LOADERS)
def test_a_resume_is_exact_after_every_batch(name):
    batches = assert_resumes_everywhere(LOADERS[name])
    samples = batches if name == "no batch size" else list(itertools.chain(*batches))
    size = len(samples) // 3
    orders = {tuple(each[0] for each in samples[start:][:size]) for start in (0, size, 2 * size)}
    assert (len(orders) == 1) == (name in FIXED_ORDER)
    assert len({each[-1] for each in samples}) == len(samples)
    assert (samples[0][1] == "together") == (name == "__getitems__")


def test_a_long_epoch_of_lazy_draws_resumes_anywhere():
    class Endless(data.Sampler):
        def __iter__(self):
            while True:
                yield random.randrange(1000)

    def make():
        return Batches(loader_of(range(1000), 1, sampler=Endless()), seed=1)

    unbroken = record(make(), 100)
    assert len({batch[0] for batch, *_ in unbroken}) > 90
    for step in (1, 31, 32, 33, 64):
        (resumed := make()).load_state_dict(unbroken[step - 1][-1])
        assert record(resumed, 100 - step) == unbroken[step:]


def test_the_workers_make_no_difference():
    def with_workers(count, **options):
        return lambda: loader_of(Noisy(), 3, count, shuffle=True, collate_fn=shuffled, **options)

    others = [with_workers(0), with_workers(1), with_workers(3, persistent_workers=True)]
    others.append(with_workers(2, worker_init_fn=seed_globals))
    if torch.__version__ >= "2.6":
        others.append(with_workers(2, in_order=False))
    batches = assert_resumes_everywhere(with_workers(2, persistent_workers=True), *others)
    assert [batch[0][1] for batch in batches] == [0, 0, 0, 1, 1, 1, 2, 2, 2]


def test_spawned_workers_make_no_difference():
    unbroken = record(Batches(loader_of(Noisy(), shuffle=True), 2, seed=1))
    options = {"multiprocessing_context": "spawn", "persistent_workers": True}
    resumed = Batches(loader_of(Noisy(), 3, 1, shuffle=True, **options), 2)
    resumed.load_state_dict(unbroken[0][-1])
    assert record(resumed) == unbroken[1:]


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("batch_size", [3, None])
def test_batches_are_collated_and_pinned_as_by_the_loader(batch_size):
    samples = [{"x": np.full(2, index), "y": (index, "label")} for index in range(5)]
    loader = data.DataLoader(samples, batch_size, pin_memory=True)
    assert repr(list(Batches(loader, 1))) == repr(list(loader))


def mark_dataset(worker_id):
    data.get_worker_info().dataset.epoch = f"worker {worker_id}"


def test_worker_init_fn_sees_the_users_dataset():
    batches = Batches(loader_of(Noisy(), 3, 2, worker_init_fn=mark_dataset), 1)
    assert [batch[0][1] for batch in batches] == ["worker 0", "worker 1", "worker 0"]


@pytest.mark.parametrize("name", ["shuffle", "global draws", "random collate_fn"])
def test_loading_and_the_loop_do_not_share_their_draws(name):
    seed_globals(0)
    alone = [draws() for _ in range(9)]
    expected = list(Batches(LOADERS[name](), 3, seed=5))
    seed_globals(0)
    pairs = [(batch, draws()) for batch in Batches(LOADERS[name](), 3, seed=5)]
    assert pairs == list(zip(expected, alone, strict=True))


def test_numpys_global_generator_may_be_of_another_kind():
    def draws_beside(batches):
        np.random.set_bit_generator(np.random.PCG64(1))
        return [np.random.randn() for _ in batches]

    usual = np.random.get_bit_generator()
    try:
        assert draws_beside(Batches(LOADERS["global draws"](), 1)) == draws_beside(range(3))
    finally:
        np.random.set_bit_generator(usual)


def test_the_seed_decides_and_is_drawn_from_torch():
    def first(torch_seed, seed=None, **options):
        torch.manual_seed(torch_seed)
        return next(Batches(loader_of(Noisy(), 8, shuffle=True, **options), seed=seed))

    def given(seed):
        return {"generator": torch.Generator().manual_seed(seed)}

    assert first(0) == first(0) != first(1)
    assert first(0, seed=7) == first(1, seed=7) != first(0, seed=8)
    assert first(0, **given(3)) == first(1, **given(3)) != first(0, **given(4))
    assert first(0, 7, **given(3)) == first(0, 7, **given(4)) != first(0, 8, **given(3))


def test_what_a_seed_gives_never_changes():
    class Uniform(Noisy):
        def __getitem__(self, index):
            return random.getrandbits(16), np.random.randint(2**16), torch.initial_seed() % 2**16

    batches = Batches(loader_of(Uniform(), None, sampler=Shuffling()), seed=1)
    assert next(batches) == (42227, 18951, 61865)
    assert batches.state_dict()["checksum"] == 2212294583


def test_ranks_with_one_seed_share_the_order_but_not_the_draws():
    def epoch_of(rank):
        sampler = data.DistributedSampler(range(8), 2, rank)
        return next(Batches(loader_of(Noisy(), 4, sampler=sampler), seed=1))

    samples = epoch_of(0) + epoch_of(1)
    assert sorted(each[0] for each in samples) == list(range(8))
    assert len({draw for each in samples for draw in each[2:]}) == 3 * 8


def test_rank_0s_state_serves_every_rank_that_has_its_seed():
    def make(rank, seed):
        sampler = data.DistributedSampler(range(8), 2, rank)
        return Batches(loader_of(Noisy(), 2, sampler=sampler), 2, seed=seed)

    state = record(make(0, seed=1), 1)[0][-1]
    (resumed := make(1, seed=1)).load_state_dict(state)
    assert list(resumed) == list(make(1, seed=1))[1:]
    with pytest.warns(UserWarning, match="rank 1 was given the state of rank 0.*one seed="):
        make(1, seed=2).load_state_dict(state)


def test_asking_for_the_length_draws_nothing_and_changes_no_order():
    class Planning(data.Sampler):
        plan = None

        def __len__(self):
            self.plan = self.plan or random.sample(range(8), 8)
            return len(self.plan)

        def __iter__(self):
            len(self)
            plan, self.plan = self.plan, None
            yield from plan

    asked, unasked = (Batches(loader_of(range(8), sampler=Planning()), 2, seed=1) for _ in range(2))
    before = random.getstate()
    assert len(asked) == 6 and random.getstate() == before
    assert [next(asked) for _ in range(6)] == [next(unasked) for _ in range(6)]


def test_set_epoch_reaches_inner_samplers_and_datasets():
    class Told(data.BatchSampler):
        def set_epoch(self, epoch):
            self.epoch = epoch

    sampler = data.DistributedSampler(range(4), 1, 0)
    dataset = data.ConcatDataset([data.Subset(Noisy(), [0, 1]), Noisy(2)])
    loader = loader_of(dataset, 1, batch_sampler=Told(sampler, 4, False))
    told = [
        {sampler.epoch, loader.batch_sampler.epoch, *(each[1] for each in batch)}
        for batch in Batches(loader, 3)
    ]
    assert told == [{0}, {1}, {2}]


def test_the_loop_may_change_the_sampler_between_epochs():
    sampler = data.WeightedRandomSampler([1, 0, 0], 4)
    batches, seen = Batches(loader_of(range(3), 2, 1, sampler=sampler), 2), []
    for batch in batches:
        seen += batch
        if batches.ends_epoch:
            sampler.weights = sampler.weights.roll(1)
    assert seen == [0] * 4 + [1] * 4


@pytest.mark.parametrize("name", ["shuffles in place", "counts its epochs", "generator"])
def test_going_back_in_the_same_process_is_exact(name):
    batches = Batches(LOADERS[name](), 3)
    unbroken = record(batches)
    for step in (4, 1, 3, 7):
        batches.load_state_dict(unbroken[step - 1][-1])
        assert [each[:-1] for each in record(batches)] == [each[:-1] for each in unbroken[step:]]


def test_a_sampler_that_gives_another_order_is_reported():
    def make(seed):
        return Batches(
            loader_of(Noisy(), sampler=data.DistributedSampler(range(8), 1, 0, seed=seed))
        )

    state = record(make(0), 1)[0][-1]
    (resumed := make(1)).load_state_dict(state)
    with pytest.warns(UserWarning, match="not exact: the sampler's order for epoch 0"):
        next(resumed)


def test_a_resume_at_batch_100_000_loads_no_skipped_sample():
    loaded = []

    class Logging(Noisy):
        def __getitem__(self, index):
            loaded.append(index)
            return index

    batches = Batches(loader_of(Logging(300_000), 2))
    batches.load_state_dict(batches.state_dict() | {"epoch": 4, "batch": 100_000})
    assert next(batches) == loaded == [200_000, 200_001]


class Visiting(data.Dataset):
    def __init__(self):
        self.visits = [0] * 4

    def __len__(self):
        return 4

    def __getitem__(self, index):
        self.visits[index] += 1
        return index, sum(self.visits)

    def state_dict(self):
        return {"visits": self.visits}

    def load_state_dict(self, state):
        self.visits = state["visits"]


def test_a_map_style_datasets_state_is_saved_or_said_to_be_lost(run):
    make = functools.partial(loader_of, batch_size=2, shuffle=True)
    assert assert_resumes_everywhere(lambda: make(Visiting()))[-1][-1][1] == 12
    with pytest.warns(UserWarning, match="cannot save the state_dict.*num_workers=0"):
        run.track(batches=Batches(make(Visiting(), workers=1)))
