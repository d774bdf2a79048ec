"""Tells who calls the plug-in, and whether that caller may use a file as soon as it is saved.

Lightning passes a plug-in only the checkpoint and the path, and no hook of the trainer tells a
`ModelCheckpoint`'s save from another. So this file reads the stack, by the names of public classes
and methods alone. A save whose caller it does not recognize waits, which is slow but safe.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from waypost import _core
from waypost.lightning._packages import TRAINER_PACKAGES, classes

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.loggers import Logger


class _Call(NamedTuple):
    method: str
    owner: object  # The `self` of one of Lightning's methods, and otherwise None.
    is_lightnings: bool


def _calls() -> Iterator[_Call]:
    """The calls that led here, innermost first, without Waypost's own."""
    prefixes = tuple(f"{package}." for package in TRAINER_PACKAGES)
    frame = inspect.currentframe()
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(prefixes):
            yield _Call(frame.f_code.co_name, frame.f_locals.get("self"), True)
        elif not module.startswith("waypost."):
            yield _Call(frame.f_code.co_name, None, False)
        frame = frame.f_back


def asking_callback(method: str) -> ModelCheckpoint | None:
    """The callback that asks for `method`, unless a signal handler or an override is between."""
    askers = (call.owner for call in _calls() if not call.is_lightnings or call.method != method)
    asker = next(askers, None)
    return asker if isinstance(asker, classes("callbacks", "ModelCheckpoint")) else None


def saving_trainer() -> Trainer | None:
    """The trainer whose `save_checkpoint` is running."""
    owners = (call.owner for call in _calls() if call.method == "save_checkpoint")
    return next((each for each in owners if isinstance(each, classes("trainer", "Trainer"))), None)


def finishing_trainer() -> Trainer | None:
    """The trainer that is tearing its strategy down, as it does on every rank."""
    askers = (call.owner for call in _calls() if call.is_lightnings and call.method != "teardown")
    asker = next(askers, None)
    return asker if isinstance(asker, classes("trainer", "Trainer")) else None


def may_be_used_at_once(trainer: Trainer) -> bool:
    """Whether anything may open the file that is being saved, without asking the plug-in."""
    callback = asking_callback("save_checkpoint")
    plain_loads = [kind.load_checkpoint for kind in classes("strategies", "Strategy")]
    return (
        callback is None
        or type(callback) not in classes("callbacks", "ModelCheckpoint")
        # After a kill, a link to a file that was not written yet would make "last" start over.
        or callback.save_last == "link"
        # FSDP, for one, saves through the plug-in, but neither loads through it nor tears it down.
        or type(trainer.strategy).load_checkpoint not in plain_loads
        or any(_may_upload(logger) for logger in trainer.loggers)
    )


def _may_upload(logger: Logger) -> bool:
    local = classes("loggers", "Logger") + classes("loggers", "TensorBoardLogger")
    idle = [kind.after_save_checkpoint for kind in local]
    return bool(getattr(logger, "_log_model", type(logger).after_save_checkpoint not in idle))


def show_pending_saves(trainer: Trainer) -> None:
    """`ModelCheckpoint` looks on disk for a free name, and would give one name to two saves."""
    for callback in trainer.checkpoint_callbacks:
        if isinstance(callback, classes("callbacks", "ModelCheckpoint")):
            vars(callback).setdefault("file_exists", functools.partial(_file_exists, callback))


def _file_exists(callback: ModelCheckpoint, path: str, trainer: Trainer) -> bool:
    if not os.path.exists(path):
        _core.await_saves_to(path)
    return type(callback).file_exists(callback, path, trainer)
