"""`Batches` over datasets, transforms and collators that keep state of their own."""

import functools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import IterableDataset

from support.batches import assert_resumes_everywhere, loader_of, record
from waypost import Batches

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Jitter:
    def __init__(self):
        self.numpy, self.python = np.random.default_rng(), random.Random()

    def __call__(self, index):
        return index, self.numpy.random(), self.python.random()


class Transformed:
    def __init__(self, transform):
        self.transform = transform

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.transform(index)


def enclosing(jitter):
    return lambda index: jitter(index)


@pytest.mark.parametrize(
    "hide",
    [
        lambda jitter: jitter,
        enclosing,
        lambda jitter: jitter.__call__,
        lambda jitter: functools.partial(lambda steps, index: steps[0](index), [jitter]),
    ],
)
def test_a_transforms_own_generators_are_seeded_for_each_batch(hide):
    def make(workers=0):
        return loader_of(Transformed(hide(Jitter())), 3, workers)

    batches = assert_resumes_everywhere(make, make, functools.partial(make, 2), epochs=2)
    assert len({draw for batch in batches for _, *draws in batch for draw in draws}) == 24


def test_a_generator_that_the_loop_shares_gets_its_state_back():
    jitter = Jitter()
    before = jitter.python.getstate()
    list(Batches(loader_of(Transformed(jitter)), 1))
    assert jitter.python.getstate() == before


class Masking:
    """Makes its generator at its first call, as Hugging Face's masking collator does."""

    generator = None

    def __call__(self, samples):
        self.generator = self.generator or torch.Generator().manual_seed(1)
        return samples, torch.rand((), generator=self.generator).item(), random.random()


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(6))


@pytest.mark.parametrize("dataset", [range(6), Counting()])
def test_a_collators_late_generator_is_seeded_too(dataset):
    batches = assert_resumes_everywhere(lambda: loader_of(dataset, 2, collate_fn=Masking()))
    assert len({batch[1] for batch in batches}) == 9


def resumed_after(count, make, then=None):
    state = record(Batches(make(), 1, seed=0), count)[-1][-1]
    batches = Batches((then or make)(), 1)
    batches.load_state_dict(state)
    return list(batches)


@pytest.mark.parametrize(
    "form", [torch.tensor, np.array, str, lambda number: {"key": "same", "label": number}]
)
def test_a_stream_that_does_not_repeat_itself_is_reported(form):
    class Unseeded(IterableDataset):
        def __iter__(self):
            return map(form, random.SystemRandom().sample(range(10**9), 6))

    with pytest.warns(UserWarning, match="another batch than it would have. Give each shuffle"):
        resumed_after(1, lambda: loader_of(Unseeded()))


@pytest.fixture
def stream():
    datasets = pytest.importorskip("datasets")
    return lambda: datasets.Dataset.from_dict({"x": range(16)}).to_iterable_dataset(num_shards=4)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stream_of_hugging_face_loses_nothing_in_its_shuffle_buffer(stream, workers):
    def make():
        return loader_of(stream().shuffle(seed=1, buffer_size=6).map(dict), 4, workers)

    batches = assert_resumes_everywhere(make, epochs=2)
    assert sorted(row["x"] for batch in batches for row in batch) == sorted([*range(16)] * 2)


def test_a_state_dict_that_says_too_little_is_reported_with_a_remedy_that_works(stream):
    def make(is_replayed=False):
        noisy = stream().map(
            lambda rows: {"x": [random.random() for _ in rows["x"]]}, batched=True, batch_size=6
        )
        if is_replayed:
            noisy.state_dict = None
        return loader_of(noisy, 4)

    with pytest.warns(UserWarning, match="set dataset.state_dict = None"):
        resumed_after(1, make)
    assert resumed_after(1, make, lambda: make(True)) == list(Batches(make(), 1, seed=0))[1:]
