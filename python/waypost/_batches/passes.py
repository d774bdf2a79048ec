"""Makes `for batch in loader` resumable, for a loader that Accelerate has prepared.

A pass is one such loop. Each pass starts an epoch, as with any loader, except that the first one
after a resume finishes the pass in which the save came, even if no batch of it is left.

A save may also come after `break` has left a pass. The job may then be stopping, or may end each
epoch early. The resume finishes that pass too, unless one of these shows that it is over:

- No optimizer stepped in it, as in an evaluation.
- The loop has called `set_epoch`.
- The loop has started a pass anew after an earlier `break`.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from waypost._batches import accelerate_adapter as adapter
from waypost._batches.fitting import Fit, accept, fit, refusing_state
from waypost._batches.position import Position, to_state
from waypost._batches.prepared import PreparedSource
from waypost._batches.source import Reader
from waypost._errors import warn


class _Steps:
    """Counts the steps of all the optimizers in this process."""

    def __init__(self) -> None:
        self.count = 0
        self.empty_passes = 0  # Such a pass also ends any that `zip` has joined with it.
        uncompiled: Any = torch.compiler.disable
        register_optimizer_step_post_hook(uncompiled(self._add))

    def _add(self, *_: object) -> None:
        self.count += 1


_steps = functools.cache(_Steps)


class Progress(NamedTuple):
    """What a state dict holds beside the position."""

    is_inside: bool = False  # The position is in a pass that is not over.
    is_training: bool = False  # An optimizer has stepped in that pass.
    iteration: int = 0  # Accelerate's number for the epoch, which every pass advances.
    training_epoch: int = 0  # The loop's number for it, which only training advances.
    has_trained: bool = False
    breaks_epochs: bool = False  # The loop has started a pass anew after a `break`.
    knows_epoch: bool = True  # Accelerate's own state dicts do not.
    counter: str = ""  # What the job saved with the epoch's last batch that may count its epochs.


class Guess(NamedTuple):
    """Where a loop goes on after a save at an epoch's last batch."""

    is_in_saved_epoch: bool
    counter: str  # As in `Progress`. Without one the loop can only go by the step.


@dataclasses.dataclass(eq=False)
class _Pass:
    position: Position
    is_training: bool = False
    is_resumed: bool = False  # It is from a checkpoint, and no loop has taken it up yet.
    was_saved_after_break: bool = False
    mark: object = None  # How far training had come when the loop took it up.
    has_stepped: bool = False  # Training has gone on since then.
    asked_at: int | None = None  # `_Steps.empty_passes` when the loop asked for this resumed pass.
    yielded: int = 0


class Passes:
    @classmethod
    def of(cls, loader: Any) -> "Passes":
        """Takes over the loops over the loader, unless that has been done."""
        passes = adapter.delegate_of(loader)
        if passes is None:
            adapter.delegate(loader, passes := cls(loader))
        return passes  # type: ignore[no-any-return]

    def __init__(self, loader: Any) -> None:
        self.source = PreparedSource(loader)
        # By Accelerate's own rule, a stateful loader that was saved at its last batch starts the
        # next epoch. Programs that track one by hand have been written to that rule.
        self.finishes_ended_pass = not loader.use_stateful_dataloader
        # This is None if the loop has shown that it goes on in the saved epoch, and else a guess.
        self.guess_of_loop: Guess | None = None
        # A pass in which a scaler has skipped every step has trained too.
        self.may_have_skipped_step: Callable[[], bool] = lambda: True
        self._loader = loader
        self._open: list[_Pass] = []
        self._has_peeked = False
        self._move_to(Position(self.source.draw_own_seed()), Progress(iteration=loader.iteration))

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the loader is a bare one."""
        return type(None), ()

    def _move_to(self, position: Position, progress: Progress) -> None:
        self._progress, self._last = progress, position  # `_last` is where the last pass ended.
        self._loader.iteration = progress.iteration
        # This is the pass that a resume or a `break` has left unfinished.
        self._held = _Pass(position, progress.is_training, True) if progress.is_inside else None
        self._open.clear()
        self._idle: Reader | None = None  # It has read up to `_last`, and may keep its workers.
        self._is_unread = True
        self._first: tuple[_Pass, Position, Progress] | None = None  # And the state before it.

    def _mark(self) -> object:
        return _steps().count, adapter.is_accumulating(self._loader)

    def _observe(self, one: _Pass) -> None:
        one.has_stepped |= one.mark != self._mark()
        one.is_training |= one.has_stepped

    @staticmethod
    def _was_cut(one: _Pass) -> bool:
        return one.asked_at not in (None, _steps().empty_passes)

    def _undo_peek(self) -> None:
        """A script may look at one batch before it trains, and does so again at every start."""
        if self._first is not None and not self._has_peeked:
            first, position, progress = self._first
            if first.yielded == 1 and first.mark == self._mark() and not self._was_cut(first):
                self._move_to(position, progress)
                self._has_peeked = True

    def _end(self, one: _Pass) -> None:
        self._last, self._held = one.position, None
        self._loader.iteration += 1
        if one.is_training:
            epoch = self._progress.training_epoch + 1
            self._progress = self._progress._replace(training_epoch=epoch, has_trained=True)

    def _end_after_break(self, one: _Pass) -> None:
        self._end(one)
        self._progress = self._progress._replace(breaks_epochs=True)
        if one.was_saved_after_break:
            warn(
                "the latest save came after the loop had left a prepared loader in mid-epoch, so a "
                "resume from it would go on with the rest of that epoch, and would not be exact. "
                "Later saves are exact. For this one to be, call loader.set_epoch(epoch + 1) "
                "before save()"
            )

    def set_seed(self, seed: int) -> None:
        """Has an effect only before the first pass, and so never on a resumed position."""
        if self._is_unread and not self._last.batch:
            self._last = self._last._replace(seed=seed)

    def set_epoch(self, epoch: int) -> None:
        self.guess_of_loop = None
        if not self._open:
            self._undo_peek()
        if (held := self._held) is not None and not held.is_resumed:
            self._end_after_break(held)
        elif held is not None and not self._progress.knows_epoch:
            held.position = held.position._replace(epoch=epoch)
            self._progress = self._progress._replace(training_epoch=epoch)
        elif held is not None and epoch != held.position.epoch:
            if epoch != held.position.epoch + 1:
                warn(
                    f"the resume is not exact: the loader was saved in epoch {held.position.epoch}"
                    f", but the loop calls set_epoch({epoch}). Start the loop at the saved epoch, "
                    "as in: for epoch in range(loader.iteration, epochs)"
                )
            self._end(held)

    def note_counter(self, find: Callable[[int], str]) -> None:
        """`find` takes the epoch. It is called only if a save now would come at a last batch."""
        position, progress = self.progress()
        is_at_end = progress.is_inside and progress.is_training and position.ends_epoch
        counter = find(progress.training_epoch) if is_at_end else ""
        self._progress = self._progress._replace(counter=counter)

    def _start(self) -> tuple[Position, Reader]:
        """Where the next epoch starts, and a reader for it."""
        last, epoch, idle = self._last, self._loader.iteration, self._idle
        seed = adapter.agreed_seed(self._loader, last.seed)
        if (last.seed, last.epoch + 1, last.ends_epoch) == (seed, epoch, True):
            start = last.next_epoch()
        else:
            idle, is_mapped = None, self.source.layout().streams is None
            snapshots = last.snapshots if is_mapped and self._is_unread else ()
            start = Position(seed, epoch, 0, False, None, last.sampler_remembers, 0, snapshots)
        return start, idle or self.source.reader(start, rewinds=self._is_unread)

    def __iter__(self) -> Iterator[Any]:
        """A resumed pass is claimed here and not at its first batch, which `zip` may never take."""
        self._undo_peek()
        if (held := self._held) is not None and held.is_resumed:
            if held.position.ends_epoch:
                self._end(held)
                if self._is_loop_in_saved_epoch():
                    return self._empty_pass()
            elif self._was_cut(held):
                self._end_after_break(held)
            else:
                held.asked_at = _steps().empty_passes
        return self._read()

    def _is_loop_in_saved_epoch(self) -> bool:
        if (guess := self.guess_of_loop) is None:
            return True
        if guess.counter:
            where = "that epoch" if guess.is_in_saved_epoch else "the next epoch"
            warn(
                f"the save came at an epoch's last batch, and {guess.counter!r} may be the loop's "
                f"count of epochs. The loader takes it that the loop goes on in {where}; if not, "
                "the job is an epoch off. To make sure, start the loop at run.epoch"
            )
        return guess.is_in_saved_epoch

    @staticmethod
    def _empty_pass() -> Iterator[Any]:
        _steps().empty_passes += 1
        yield from ()

    def _read(self) -> Iterator[Any]:
        self._undo_peek()
        if self._held is not None and not self._held.is_resumed:
            self._end_after_break(self._held)
        before = self.progress()
        if (one := self._held) is not None:
            reader = None if one.position.ends_epoch else self.source.reader(one.position)
        else:
            start, reader = self._start()
            one = _Pass(start)
        one.is_resumed, one.mark, self._held, self._idle = False, self._mark(), None, None
        self._progress = self._progress._replace(knows_epoch=True)
        self._first = (one, *before) if self._is_unread else None
        self._is_unread &= reader is None
        self._open.append(one)
        batches, is_complete = reader.read(one.position) if reader else (), False
        try:
            for batch, position in batches:
                one.position, one.yielded = position, one.yielded + 1
                yield batch
                self._observe(one)
            is_complete = True
        finally:
            self._close(one, is_complete, reader)

    def _close(self, one: _Pass, is_complete: bool, reader: Reader | None) -> None:
        if one in self._open:  # Otherwise a resume or a later pass has taken its place.
            self._observe(one)
            place = self._open.index(one)
            del self._open[0 if one.is_training else place : place + 1]
            is_wasted = is_complete and one.is_training and one.yielded and not one.has_stepped
            if is_wasted and not self.may_have_skipped_step():
                warn(
                    "the resume is not exact: a loop that does not train has used up the rest of "
                    "the loader's epoch. Move that loop before resume()"
                )
            is_over = is_complete or one.position.ends_epoch or self._progress.breaks_epochs
            if is_over or not one.is_training:
                self._end(one)
            else:
                self._held = one
            if is_complete:
                self._idle, self._first = reader, None
        if not self._open:
            self.source.end_loop()

    def progress(self) -> tuple[Position, Progress]:
        """What a resume from a save at this moment would get."""
        if not self._open:
            self._undo_peek()
        progress = self._progress._replace(iteration=self._loader.iteration)
        if self._open:
            self._observe(self._open[-1])
        if (one := self._open[-1] if self._open else self._held) is None:
            return self._last, progress._replace(is_inside=False, is_training=False)
        has_trained = progress.has_trained or one.is_training
        return one.position, progress._replace(
            is_inside=True, is_training=one.is_training, has_trained=has_trained
        )

    def state_dict(self) -> dict[str, Any]:
        position, progress = self.progress()
        if self._held is not None and not self._held.is_resumed and not self._open:
            self._held.was_saved_after_break = True
        position = self.source.with_dataset_state(position)
        return to_state(position, self.source.layout()) | progress._asdict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        with refusing_state():
            fitted, progress = self.fit(state)
        accept(fitted)
        self.restore(fitted.position, progress)

    def fit(self, state: Any, noted_epoch: int | None = None) -> tuple[Fit, Progress]:
        """Raises `ValueError`, with the end of a sentence, if the state is of no use at all."""
        if (old := adapter.old_progress(state)) is not None:
            return self._fit_old(*old, noted_epoch)
        fitted = fit(state, self.source.layout(), None)
        for key, default in Progress._field_defaults.items():
            if type(state.get(key)) is not type(default):
                raise ValueError(f"the state is not that of a prepared loader, as it lacks {key!r}")
        return fitted, Progress(*(state[key] for key in Progress._fields))

    def _fit_old(self, count: int, has_ended: bool, epoch: int | None) -> tuple[Fit, Progress]:
        """Earlier releases stored the state dict of Accelerate's stateful loader."""
        is_inside = count > 0 and not has_ended
        number = 0 if epoch is None else epoch
        position = Position(self._last.seed, number, count * is_inside, turn=count * is_inside)
        progress = Progress(is_inside, is_inside, number, number, knows_epoch=epoch is not None)
        warning = (
            f"it was saved with Accelerate's own state, which lacks the order. It goes on after "
            f"{count} batches of another order, so samples of this epoch may be repeated or left "
            "out. Resumes from later saves are exact"
        )
        is_exact = not is_inside or not self.source.is_shuffled()
        return Fit(position, warning=None if is_exact else warning), progress

    def restore(self, position: Position, progress: Progress) -> None:
        self._move_to(position, progress)
        self._has_peeked = False
        if self._held is not None and position.ends_epoch and not self.finishes_ended_pass:
            self._end(self._held)
        self.source.end_loop()
