"""The public class."""

import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from waypost._arguments import to_integer
from waypost._batches.accelerate_adapter import is_prepared_loader
from waypost._batches.fitting import Fit, accept, fit, refusing_state
from waypost._batches.position import Position, to_state
from waypost._errors import UsageError

# This has each `Batches` over a prepared loader, oldest first, with the loader's id.
_over_prepared: "weakref.WeakKeyDictionary[Batches, int]" = weakref.WeakKeyDictionary()


def batches_over(prepared: Any) -> list["Batches"]:
    return [batches for batches, loader_id in _over_prepared.items() if loader_id == id(prepared)]


class Batches:
    """The batches of all epochs of a `DataLoader` in one loop, which resumes exactly at any step.

    The order, and what loading draws from the global generators of Python, NumPy and torch, depend
    only on the seed, the epoch, the batch's number and the rank. `set_epoch` is called on the
    samplers and on the dataset. After a `break`, another loop goes on with the next batch;
    after an exception, with the batch that failed. `len()` counts the batches of all `epochs`.

    Args:
        loader: A torch `DataLoader`, which Accelerate may have prepared. It is left as it is, and
            can still be used on its own.
        epochs: How many to yield. None goes on for ever, and raises `UsageError` at an empty one.
        seed: By default it is drawn from the generator that the loader or its sampler was given, or
            else from torch's global one. It is part of the state, so a resume replaces it.

    Raises:
        TypeError: The loader is of a subclass that iterates in a way of its own.
    """

    def __init__(self, loader: Any, epochs: int | None = None, *, seed: int | None = None) -> None:
        from waypost._batches.prepared import PreparedSource  # These import torch.
        from waypost._batches.source import Source

        self._epochs = None if epochs is None else to_integer(epochs, "epochs")
        if self._epochs is not None and self._epochs < 0:
            raise UsageError(f"epochs cannot be {epochs}; pass None to go on for ever")
        self._source = PreparedSource(loader) if is_prepared_loader(loader) else Source(loader)
        self._own_seed = self._source.draw_seed() if seed is None else to_integer(seed, "seed")
        self._position = Position(self._own_seed)
        self._reading: Iterator[tuple[Any, Position]] | None = None  # It holds the workers.
        if is_prepared_loader(loader):
            _over_prepared[self] = id(loader)

    @property
    def epoch(self) -> int:
        """The epoch of the batch last yielded, from 0."""
        return self._position.epoch

    @property
    def ends_epoch(self) -> bool:
        """Whether the batch last yielded is the last of its epoch."""
        return self._position.ends_epoch

    @property
    def done(self) -> bool:
        """Whether the batch last yielded is the last of all."""
        return self._epochs is not None and self.epoch + self.ends_epoch >= self._epochs

    def __len__(self) -> int:
        """The number of batches in all epochs, those already yielded included."""
        if self._epochs is None:
            raise TypeError("a Batches without epochs= goes on for ever, and has no len()")
        return self._epochs * self._source.batches_per_epoch(self._position.seed)

    def __bool__(self) -> bool:
        return True  # Python would otherwise ask `len`, which may raise.

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        if self.done:
            self._source.end_loop()
            raise StopIteration
        # After any exception `_reading` stays None, so that another try starts from the position.
        reading, self._reading = self._reading, None
        reading = reading or self._source.read(self._position, self._epochs)
        if (found := next(reading, None)) is None:  # The epochs that were left are empty.
            last_epoch = (self._epochs or 1) - 1
            self._position = self._position._replace(epoch=last_epoch, ends_epoch=True)
            self._source.end_loop()
            raise StopIteration
        batch, self._position = found
        if not self.done:
            self._reading = reading
        return batch

    def state_dict(self) -> dict[str, Any]:
        """Returns the position: a few numbers, and the state of a dataset that has one."""
        return to_state(self._source.with_dataset_state(self._position), self._source.layout())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next batch the one after those that had been yielded. Loads no data itself.

        Raises:
            MismatchError: The batch size or the dataset's length differs. Nothing is then changed.
        """
        with refusing_state():
            fitted = self._fit(state)
        accept(fitted)
        self._move_to(fitted.position)

    def _set_seed(self, seed: int) -> None:
        """Has an effect only before the first batch, and so never on a resumed position."""
        if self._position == Position(self._own_seed):
            self._own_seed, self._position = seed, Position(seed)

    def _fit(self, state: Any) -> Fit:
        own_seed = None if self._source.shares_seed else self._own_seed
        return fit(state, self._source.layout(), own_seed)

    def _move_to(self, position: Position) -> None:
        self._position, self._reading = position, None
