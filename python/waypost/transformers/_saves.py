"""Writes the checkpoints of one call of `train`, by the steps in `trainer_saves.hpp`."""

import contextlib
import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from waypost import _core
from waypost._codec.encode import encoded
from waypost._devices.pinning import unpin_released
from waypost._errors import relaying, warn
from waypost._tracking.trained import joined
from waypost.transformers import _internals
from waypost.transformers._ranks import from_first_rank, on_any_rank, wait_for_all_ranks
from waypost.transformers._rates import warn_of_ignored_rate
from waypost.transformers._readers import may_be_used_at_once
from waypost.transformers._sealing import (
    check_loaded_best,
    describe_save,
    hand_back_limit,
    output_dir_of,
    take_over_limit,
)


def warn_of_sealing(cause: str) -> None:
    warn(
        f"attach cannot save in the background with {cause}. The Trainer writes each checkpoint "
        "while training waits, and it is sealed afterwards"
    )


class Saves:
    """Every rank makes the same calls, and rank 0 writes."""

    def __init__(self, trainer: Any, wait: bool | None) -> None:
        self._trainer, self._args, self._wait = trainer, trainer.args, wait
        self._writer: _core.TrainerSaves | None = None
        self._scratch = from_first_rank(self._args, self._open)
        self._numbers = itertools.count()
        self._has_waited: bool | None = None  # Of the save that `seal` has yet to follow, if any.
        self.stop_save = _internals.StopSave.take_over(trainer, self._finish_stop_save)
        self.has_evaluated = False  # Since the last save.
        self.resumed_from: Any = None  # The path of a checkpoint, if any.
        self._callbacks = [_Before(self), _After(self)]
        self.order_callbacks()

    def _other_callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [each for each in callbacks if each not in self._callbacks]

    def order_callbacks(self) -> None:
        """The Trainer appends a callback that it restores, or that is added during training."""
        first, last = self._callbacks
        self._trainer.callback_handler.callbacks = [first, *self._other_callbacks(), last]

    def _open(self) -> Path:
        self._writer = _core.TrainerSaves.open(output_dir_of(self._args))
        return self._writer.scratch()

    def _must_wait(self) -> bool:
        is_pushed = self._args.push_to_hub and self._args.hub_strategy != "end"
        if is_pushed or _internals.has_offloaded_weights(self._trainer):
            return True
        if self._wait is not None:
            return self._wait
        return may_be_used_at_once(self._trainer, self._callbacks)

    @relaying
    def save(self, stock: Callable[[], object]) -> None:
        args, state, writer = self._args, self._trainer.state, self._writer
        written = self._scratch / str(next(self._numbers)) / f"checkpoint-{state.global_step}"
        waits, self.has_evaluated = self._must_wait(), False
        self.order_callbacks()
        if writer is not None:
            writer.begin(state.global_step, waits)
        hand_back_limit(args)  # The arguments are saved too. The hidden folder has none to rotate.
        try:
            with (
                _internals.diverted(self._trainer, written.parent) as push,
                self._writing_large_files(written),
            ):
                stock()
                wait_for_all_ranks(args)  # Each rank writes files of its own.
        finally:
            take_over_limit(args)
        if writer is not None:
            writer.publish(written, describe_save(args, state, state.global_step))
        self._has_waited = waits
        wait_for_all_ranks(args)
        push()

    def _trained_keys(self, value: Any, path: Path) -> list[str]:
        """PEFT saves its adapters under other names than they have, so any unknown key counts."""
        if path.stem == "optimizer":
            return ["state"]
        model = self._trainer.model
        others = {name for name, _ in model.named_buffers(remove_duplicate=False)}
        parameters = model.named_parameters(remove_duplicate=False)
        others |= {name for name, each in parameters if not each.requires_grad}
        return [str(key) for key in value if key not in others] if isinstance(value, dict) else []

    def _writing_large_files(self, folder: Path) -> contextlib.AbstractContextManager[None]:
        if (writer := self._writer) is None:
            return contextlib.nullcontext()

        def write(value: Any, path: Path) -> None:
            with encoded(value, vet=False) as snapshot:
                writer.write(snapshot, path, joined(self._trained_keys(value, path)))

        return _internals.large_files_written_by(write, folder)

    @relaying
    def seal(self) -> None:
        """Takes in what callbacks have changed since a save that waited, and retires."""
        args, state = self._args, self._trainer.state
        has_waited, self._has_waited = self._has_waited, None
        wait_for_all_ranks(args)
        if self._writer is None or has_waited is False:
            return
        if not (output_dir_of(args) / f"checkpoint-{state.global_step}").is_dir():
            return  # A subclass has chosen not to save.
        if has_waited is None:
            warn_of_sealing("a subclass whose _save_checkpoint does not call super()")
        self._writer.seal(describe_save(args, state, state.global_step))

    @relaying
    def finish(self) -> None:
        """On return, every rank can open every checkpoint."""
        from_first_rank(self._args, self._wait_for_writer)

    def _wait_for_writer(self) -> None:
        if self._writer is not None:
            self._writer.wait()

    def _finish_stop_save(self) -> None:
        self.seal()
        self.finish()

    def has_stopped(self) -> bool:
        return self.stop_save is not None and self.stop_save.has_saved

    def renew_stop_save(self) -> None:
        """That save comes before its step's evaluation, which a resume would then leave out."""
        if self.stop_save is not None and self.has_stopped() and self.has_evaluated:
            self.stop_save.execute_jit_checkpoint()

    def close(self) -> None:
        self._trainer.callback_handler.callbacks = self._other_callbacks()
        if self.stop_save is not None:
            self.stop_save.hand_back()
        try:
            self._wait_for_writer()
        finally:
            if self._writer is not None:
                self._writer.close()
            unpin_released()


class _Before(TrainerCallback):
    """Comes before the other callbacks."""

    def __init__(self, saves: Saves) -> None:
        self._saves = saves

    def on_train_begin(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        take_over_limit(args)
        self._saves.order_callbacks()

    def on_step_end(self, args: TrainingArguments, *_: Any, **kwargs: Any) -> None:
        if (stop_save := self._saves.stop_save) is not None:
            stop_save.is_checkpoint_requested = on_any_rank(args, stop_save.has_signal())

    on_epoch_end = on_step_end

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any
    ) -> None:
        self._saves.finish()


class _After(TrainerCallback):
    """Comes after the other callbacks."""

    def __init__(self, saves: Saves) -> None:
        self._saves = saves

    def on_train_begin(self, args: TrainingArguments, *_: Any, **parts: Any) -> None:
        if args.should_save and self._saves.resumed_from:
            warn_of_ignored_rate(
                self._saves.resumed_from,
                args.learning_rate,
                parts["optimizer"],
                parts["lr_scheduler"],
            )

    def on_evaluate(self, *_: Any, **kwargs: Any) -> None:
        self._saves.has_evaluated = True

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        """An unbroken run would not evaluate where a signal has cut the epoch short."""
        if self._saves.has_stopped() and not float(state.epoch or 0).is_integer():
            control.should_evaluate = control.should_save = False

    def on_save(self, *_: Any, **kwargs: Any) -> None:
        self._saves.seal()

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, *_: Any, **kwargs: Any
    ) -> None:
        check_loaded_best(args, state)
