"""Loaders without `Batches`: torchdata's StatefulDataLoader, and what a resume of one misses."""

from collections.abc import Iterable, Mapping, Sized
from typing import Any

import torch.utils.data

from waypost._errors import some, warn
from waypost._tracking.base import (
    Capturing,
    Change,
    Restoring,
    Tracked,
    Undo,
    is_stateful,
    mismatch,
)
from waypost._tracking.workers import drawn_in_workers, shares_its_generator
from waypost._trees import walk

_GENERATOR = "_generator_state"
_STATELESS_SAMPLERS = (
    torch.utils.data.RandomSampler,
    torch.utils.data.SubsetRandomSampler,
    torch.utils.data.WeightedRandomSampler,
)


def _lost_generators(drawn: list[str], state: Mapping[str, Any]) -> list[str]:
    """The generators that the workers drew from, unless the dataset's state seems to hold them."""
    if not drawn:
        return []
    held = {
        len(value)
        for _, value, _ in walk(state.get("_snapshot", {}).get("_worker_snapshots"))
        if isinstance(value, Mapping | tuple | list) or getattr(value, "ndim", None) == 1
    }
    length = {"random": 625, "numpy.random": 624, "torch": len(torch.get_rng_state())}
    return [name for name in drawn if length.get(name) not in held]


def _persistent_draws(name: str, lost: list[str], remedy: str) -> str:
    return (
        f"a resume will not be exact: the persistent workers of {name} draw from the global "
        f"generators of {some(lost)}, which no save can reach. Track waypost.Batches(loader) "
        f"and loop over that{remedy}"
    )


def warn_of_untracked_workers(loaders: Iterable[Any], capturing: Capturing) -> None:
    """A job that saves between epochs need not track its loader, unless the workers persist."""
    name, remedy = "a protected loader", ", or set persistent_workers=False"
    for loader in loaders:
        if not getattr(loader, "persistent_workers", False):
            continue
        if drawn := drawn_in_workers(loader):
            capturing.warn("", "persistent workers", _persistent_draws(name, drawn, remedy))
        elif shares_its_generator(loader):
            capturing.warn(
                "",
                "persistent workers",
                f"a resume will not be exact: starting the persistent workers of {name} again "
                "takes a number from a torch generator that the job draws from too, as for "
                f"shuffling or dropout. Track waypost.Batches(loader) and loop over that{remedy}",
            )


class TrackedLoader(Tracked):
    """The loader's `state_dict` starts an iterator, so it is called only to save or resume."""

    def __init__(self, path: str, obj: Any) -> None:
        if not is_stateful(type(obj)):
            raise TypeError(
                f"cannot track {path!r}: a plain DataLoader does not know its position. Track "
                "waypost.Batches(loader) and loop over that, or use torchdata's StatefulDataLoader"
            )
        super().__init__(path, obj)

    def loader(self) -> Any:
        return self.obj

    def _sampler(self) -> Any:
        return getattr(self.obj.batch_sampler, "sampler", self.obj.sampler)

    def _facts(self) -> dict[str, Any]:
        mapped = not isinstance(self.obj.dataset, torch.utils.data.IterableDataset)
        sized = mapped and isinstance(self.obj.dataset, Sized)
        return {
            "batch_size": self.obj.batch_size,
            "length": len(self.obj.dataset) if sized else None,
        }

    def warn_if_inexact(self) -> None:
        sampler = self._sampler()
        if isinstance(sampler, _STATELESS_SAMPLERS) and not hasattr(sampler, "state_dict"):
            warn(
                f"{self.path!r} will not resume exactly in mid-epoch, since torch's "
                f"{type(sampler).__name__} does not remember its order. Track "
                "waypost.Batches(loader) in its place, or use shuffle=True, or a sampler whose "
                "state_dict and load_state_dict keep its order and its position"
            )

    def capture(self, capturing: Capturing) -> Any:
        epoch = getattr(self._sampler(), "epoch", None)
        drawn = drawn_in_workers(self.obj)
        capturing.notes[self.path] = {
            **self._facts(),
            "epoch": epoch if type(epoch) is int else None,
            "drawn": drawn,
        }
        state = self.obj.state_dict()
        if self.obj.persistent_workers and (lost := _lost_generators(drawn, state)):
            message = _persistent_draws(repr(self.path), lost, ", in place of the loader")
            capturing.warn(self.path, "persistent workers", message)
        if self.obj.generator is None:
            return state
        # The loader's state misses the draws that each new iterator makes from this generator.
        return {**state, _GENERATOR: self.obj.generator.get_state()}

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        # Closing over `restoring` would make a cycle that keeps the loaded state alive.
        loader, file, selection = self.obj, restoring.file, restoring.selection
        state = dict(restoring.expect_mapping(self.path, saved))
        generator_state = state.pop(_GENERATOR, None)
        if generator_state is not None and not selection.wants(f"{self.path}.{_GENERATOR}"):
            generator_state = None
        note, sampler = restoring.notes.get(self.path, {}), self._sampler()
        for fact, value in self._facts().items():
            if note.get(fact, value) != value:
                restoring.refuse_or_warn(
                    self.path, f"its {fact} was {note[fact]} and is now {value}"
                )
        # The next epoch's workers are seeded anew in any case, unless they persist.
        reseeded = state.get("_iterator_finished") and not loader.persistent_workers
        if not reseeded and (lost := _lost_generators(note.get("drawn", []), state)):
            restoring.warnings.append(
                f"the resume of {self.path!r} is not exact: its workers use the global generators "
                f"of {some(lost)}, which start afresh. The order of the samples is kept. To keep "
                "the draws too, use waypost.Batches, or make a generator from each sample's index "
                "and the epoch, or return the generators' states from the dataset's state_dict"
            )

        def set_epoch(epoch: int | None) -> None:
            if epoch is not None and hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

        def apply() -> None:
            set_epoch(note.get("epoch"))  # The loop's own call comes too late for this iterator.
            live = loader.state_dict() if selection.is_divided(self.path) else None
            loader.load_state_dict(selection.merge(self.path, live, state))
            try:
                # This starts the iterator, before the global generators get their saved states.
                loader.state_dict()
            except (AssertionError, KeyError) as error:
                raise mismatch(
                    file,
                    self.path,
                    f"its position does not fit ({error}); was num_workers changed? "
                    f"To start the epoch afresh, pass {selection.skip_argument([self.path])}",
                ) from error
            if generator_state is not None and loader.generator is not None:
                loader.generator.set_state(generator_state)

        def back_up() -> Undo:
            attributes, epoch = dict(vars(loader)), getattr(sampler, "epoch", None)
            generators = (loader.generator, getattr(sampler, "generator", None))
            states = [(each, each.get_state()) for each in generators if each is not None]

            def undo() -> None:
                vars(loader).update(attributes)
                set_epoch(epoch)
                for generator, before in states:
                    generator.set_state(before)

            return undo

        restoring.changes.append(Change(self.path, apply, back_up, hard_to_undo=True))
