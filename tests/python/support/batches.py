"""Datasets and samplers for the tests of `Batches`. Spawned workers can import them from here."""

import io
import itertools
import random

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import waypost


def seed_globals(seed):
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)


def draws():
    """A number from each global generator. The normal ones leave a second one cached."""
    return random.gauss(0, 1), float(np.random.randn()), torch.rand(()).item()


def as_it_is(samples):
    return samples


def loader_of(dataset, batch_size=3, workers=0, **options):
    """Its batches are lists, which compare with `==`."""
    options.setdefault("collate_fn", as_it_is)
    if workers:
        options.setdefault("multiprocessing_context", "fork")
    return DataLoader(dataset, batch_size, num_workers=workers, **options)


class Noisy(Dataset):
    """A sample is its index, the epoch that the dataset was told, and its draws."""

    def __init__(self, length=8):
        self.length, self.epoch = length, None

    def __len__(self):
        return self.length

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, index):
        return int(index), self.epoch, *draws()


class Stream(IterableDataset):
    """Has no length and no state. The workers get shares of different sizes."""

    def __init__(self, length=11):
        self.length, self.epoch, self.loaded = length, None, 0

    def set_epoch(self, epoch):
        self.epoch = epoch

    def share(self):
        info = get_worker_info()
        if info is None or info.num_workers == 1:
            return range(self.length)
        bounds = [0, *range(2, 2 * info.num_workers, 2), self.length]
        return range(bounds[info.id], bounds[info.id + 1])

    def sample(self, index):
        self.loaded += 1
        return index, self.epoch, *draws()

    def __iter__(self):
        return map(self.sample, random.sample(self.share(), len(self.share())))


class Resetting(Stream):
    """Goes back to the start once it has ended, and counts its passes."""

    def __init__(self, length=11):
        super().__init__(length)
        self.state = {"place": 0, "passes": 0}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state

    def __iter__(self):
        for index in self.share()[self.state["place"] :]:
            self.state["place"] += 1
            yield *self.sample(index), self.state["passes"]
        self.state.update(place=0, passes=self.state["passes"] + 1)


class Staying(Stream):
    """Stays at its end, and uses a loaded state for one pass, as Hugging Face's datasets do."""

    place = start = 0

    def state_dict(self):
        return {"place": torch.tensor(self.place)}

    def load_state_dict(self, state):
        self.start = int(state["place"])

    def __iter__(self):
        self.place, self.start = self.start, 0
        return self._rest()

    def _rest(self):
        for index in self.share()[self.place :]:
            self.place += 1
            yield self.sample(index)


def stored(state):
    """What stock torch reads back, without running any code."""
    torch.save(state, buffer := io.BytesIO())
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


def record(batches, count=None):
    """The batches, each with all that describes it."""
    return [
        (batch, batches.epoch, batches.ends_epoch, batches.done, stored(batches.state_dict()))
        for batch in itertools.islice(batches, count)
    ]


def assert_resumes_everywhere(make_loader, *make_others, epochs=3):
    """Restarts after every batch, with the other loaders by turns. Returns the unbroken batches."""
    seed_globals(0)
    unbroken = record(waypost.Batches(make_loader(), epochs))
    makers = itertools.cycle(make_others or [make_loader])
    for step, (_, *described, state) in enumerate(unbroken, 1):
        seed_globals(step)
        resumed = waypost.Batches(next(makers)(), epochs)
        resumed.load_state_dict(state)
        assert [resumed.epoch, resumed.ends_epoch, resumed.done] == described
        assert record(resumed, 5) == unbroken[step : step + 5], f"after step {step}"
    return [batch for batch, *_ in unbroken]
