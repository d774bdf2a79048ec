"""The order of an epoch, as a function of the seed and the epoch.

Samplers are the user's own objects, since the loop may change them between epochs. They can get
their order from three places, and each is pinned down in its own way:

- The global generators, and generators among their attributes, are seeded for each epoch. They have
  those states only while a sampler runs.
- `set_epoch` is called.
- A sampler may remember earlier epochs, as by shuffling a list in place or counting its calls. That
  shows as a change in its attributes, and a resume then runs it through the earlier epochs.
"""

import collections
import contextlib
import itertools
import pickle
from collections.abc import Iterator
from typing import Any

from torch.utils.data import Dataset, Sampler

from waypost._batches.position import Position
from waypost._batches.seeding import (
    Generator,
    as_generator,
    get_states,
    global_generators,
    preserved,
    seed_all,
    set_states,
)

_READ_AHEAD = 32  # Swapping the generators' states is slow, so it is done once for so many batches.
# The samplers of these modules remember no earlier epoch.
_FORGETFUL = ("torch.utils.data.", "torchdata.", "accelerate.")
_MOST_INNER = 1024  # A longer list holds indices, and no samplers.

Attributes = dict[tuple[int, str], bytes | None]  # Pickled, by the sampler's number and by name.


def _attributes(obj: object) -> dict[str, Any]:
    return getattr(obj, "__dict__", {})


def _inner_samplers(sampler: Any) -> Iterator[Any]:
    for name, value in _attributes(sampler).items():
        is_short_list = isinstance(value, list | tuple) and len(value) <= _MOST_INNER
        for each in value if is_short_list else (value,):
            is_named_so = "sampler" in name and hasattr(each, "__iter__") and _attributes(each)
            if isinstance(each, Sampler) or is_named_so:
                yield each


def _pickled(value: Any) -> bytes | None:
    """Only data counts. Any other object may be as large as a model, and gives None."""
    is_data = isinstance(value, int | float | list | dict | set | collections.deque | None)
    if (is_data or hasattr(value, "__array__")) and not isinstance(value, Dataset):
        with contextlib.suppress(Exception):  # Its items may refuse in any way.
            return pickle.dumps(value)
    return None


def _detached(indices: Any) -> Any:
    """A batch sampler may refill the list that it has yielded, or yield a lazy view of itself."""
    return list(indices) if type(indices) is list or isinstance(indices, Iterator) else indices


class Samplers:
    """A loader's batch sampler or sampler, and all the samplers inside it."""

    def __init__(self, loader: Any) -> None:
        self._dataset = loader.dataset
        self._is_batched = loader.batch_sampler is not None
        self.all = [loader.batch_sampler if self._is_batched else loader.sampler]
        for sampler in self.all:  # The list grows, from the outermost to the innermost.
            known = {id(each) for each in (*self.all, self._dataset)}
            self.all += [each for each in _inner_samplers(sampler) if id(each) not in known]
        self._at_start: Attributes | None = None  # When the epoch that is under way began.
        self._at_first: Attributes | None = None  # When the first epoch of this process began.
        self._changed: set[tuple[int, str]] = set()

    def own_generators(self) -> list[Generator]:
        values = {id(value): value for each in self.all for value in _attributes(each).values()}
        return [each for each in map(as_generator, values.values()) if each is not None]

    def _pickled_attributes(self) -> Attributes:
        return {
            (number, name): None if value is self._dataset else _pickled(value)
            for number, sampler in enumerate(self.all)
            if not type(sampler).__module__.startswith(_FORGETFUL)
            for name, value in _attributes(sampler).items()
        }

    def end_epoch(self) -> bool:
        """Returns whether iterating has changed any sampler so far."""
        if self._at_start is not None:
            now, before, self._at_start = self._pickled_attributes(), self._at_start, None
            self._changed.update(key for key in now if now[key] != before.get(key))
        return bool(self._changed)

    def go_back_to(self, position: Position) -> None:
        """Makes the samplers remember what they did when the position's epoch began."""
        self.end_epoch()
        first = self._at_first or {}
        for number, name in self._changed:
            if (number, name) not in first:
                vars(self.all[number]).pop(name, None)
            elif (pickled := first[number, name]) is not None:
                vars(self.all[number])[name] = pickle.loads(pickled)
        for epoch in range(position.epoch if position.sampler_remembers else 0):
            collections.deque(self.indices(position.seed, epoch, 0), maxlen=0)
            self.end_epoch()

    @contextlib.contextmanager
    def seeded(self, seed: int, epoch: int) -> Iterator[list[Generator]]:
        """Within the block, the generators are as at the start of that epoch."""
        generators = [*global_generators(), *self.own_generators()]
        with preserved(generators):
            seed_all(generators, seed, "order", epoch)
            yield generators

    def indices(self, seed: int, epoch: int, skipped: int) -> Iterator[Any]:
        """Yields the indices of each of the epoch's batches, after so many."""
        with self.seeded(seed, epoch) as generators:
            for sampler in reversed(self.all):  # The outermost has the last word.
                if callable(getattr(sampler, "set_epoch", None)):
                    sampler.set_epoch(epoch)
            self._at_start = self._pickled_attributes()
            if self._at_first is None:
                self._at_first = self._at_start
            batches = iter(self.all[0])
            if self._is_batched:
                batches = map(_detached, batches)
            collections.deque(itertools.islice(batches, skipped), maxlen=0)
            states = get_states(generators)
        while True:
            with preserved(generators):
                set_states(generators, states)
                ahead = list(itertools.islice(batches, _READ_AHEAD))
                states = get_states(generators)
            yield from ahead
            if len(ahead) < _READ_AHEAD:
                return
