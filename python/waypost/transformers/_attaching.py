"""`attach`: chooses how each call of a Trainer's `train` saves, and what it resumes from."""

import contextlib
from collections.abc import Callable
from typing import Any, TypeVar

from transformers import Trainer

from waypost import _core
from waypost._errors import relaying, warn
from waypost.transformers import _internals
from waypost.transformers._ranks import from_first_rank
from waypost.transformers._saves import Saves, warn_of_sealing
from waypost.transformers._sealing import (
    SealCheckpoints,
    hand_back_limit,
    latest_checkpoint,
)

_Trainer = TypeVar("_Trainer", bound=Trainer)


def attach(trainer: _Trainer, *, wait: bool | None = None) -> _Trainer:
    """Makes a Trainer save in the background, into its usual folders. Returns the same Trainer.

    `train(resume_from_checkpoint=True)` then takes the newest sound checkpoint, and starts anew if
    there is none yet. A failed background save is raised by the next save, or when training ends.

    Args:
        wait: Whether a save is durable before training goes on. By default it is only where a
            callback or a subclass may use the files at once. A push to the hub always waits.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach takes a Trainer, and not {type(trainer).__name__}")
    if not isinstance(wait, bool | None):
        raise TypeError(f"wait must be True, False or None, not {wait!r}")
    _core.refuse_in_drill("the Transformers Trainer")
    _internals.hook(trainer, _Attachment(trainer, wait))
    return trainer


class _AttachedSealer(SealCheckpoints):
    def _after_load(self, *_: object) -> None:
        """There is nothing to warn of, since an attached Trainer checks its own loads."""


class _Attachment:
    """Stays with a trainer, and gives each call of `train` its way of saving."""

    def __init__(self, trainer: Any, wait: bool | None) -> None:
        self._trainer, self._wait = trainer, wait
        self._saves: Saves | None = None

    @relaying
    def train(self, stock: Callable[[Any], Any], resume_from_checkpoint: Any) -> Any:
        trainer, handler = self._trainer, self._trainer.callback_handler
        if _internals.is_searching(trainer):
            warn("the checkpoints of a hyperparameter search are left to the Trainer")
            return stock(resume_from_checkpoint)
        sealers = [each for each in handler.callbacks if isinstance(each, SealCheckpoints)]
        with contextlib.ExitStack() as stack:
            stack.callback(hand_back_limit, trainer.args)
            stack.enter_context(_internals.checking_own_loads(trainer))
            for each in sealers:  # This object does their work.
                handler.remove_callback(each)
                stack.callback(handler.add_callback, each)
            if unknown := _internals.unknown_setup(trainer):
                warn_of_sealing(unknown)
                handler.add_callback(sealer := _AttachedSealer())
                stack.callback(handler.remove_callback, sealer)
            else:
                saves = stack.enter_context(contextlib.closing(Saves(trainer, self._wait)))
                stack.enter_context(_internals.before_loading_best(trainer, saves.finish))
                stack.callback(setattr, self, "_saves", None)
                self._saves = saves
            source = self._choose_checkpoint(resume_from_checkpoint)
            if self._saves is not None:
                self._saves.resumed_from = source
            return stock(source)

    @relaying
    def _choose_checkpoint(self, source: Any) -> Any:
        args = self._trainer.args
        if source is True:
            return from_first_rank(args, lambda: latest_checkpoint(args.output_dir))
        if source and args.should_save:
            _core.check_named_checkpoint(source)
        return source

    def save(self, stock: Callable[[], object]) -> None:
        if self._saves is None:
            stock()
        else:
            self._saves.save(stock)

    def after_evaluating(self) -> None:
        if self._saves is not None:
            self._saves.renew_stop_save()
