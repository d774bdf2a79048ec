"""Durable, checked, background saves for Lightning: `Trainer(plugins=[CheckpointIO()])`."""

import functools
import inspect
import os
from typing import Any, TypeVar

try:
    import lightning.pytorch as pl
except ModuleNotFoundError as error:
    if error.name != "lightning":
        raise
    raise ModuleNotFoundError(
        "waypost.lightning needs Lightning; run: pip install 'waypost[lightning]'", name=error.name
    ) from None
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import Logger, TensorBoardLogger
from lightning.pytorch.plugins.io import CheckpointIO as _Interface
from lightning.pytorch.trainer.states import TrainerFn

from waypost import _core
from waypost._arguments import PathLike, to_path
from waypost._devices.pinning import unpin_released
from waypost._errors import relaying
from waypost._files import load, save, save_async

__all__ = ["CheckpointIO"]

_T = TypeVar("_T")


class CheckpointIO(_Interface):
    """Saves, loads and removes a Lightning trainer's checkpoints. Lightning chooses what is kept.

    A removal waits for the saves before it, and is cancelled if one failed. A load waits too, and
    so does the end of `fit`. A failed background save is raised by the next of these or by the
    next save.

    Args:
        wait: Whether a save is durable before it returns. By default `ModelCheckpoint` saves in the
            background, unless something may use the file at once, and every other caller waits.
    """

    def __init__(self, *, wait: bool | None = None) -> None:
        if not isinstance(wait, bool | None):
            raise TypeError(f"wait must be True, False or None, not {wait!r}")
        _core.refuse_in_drill("waypost.lightning.CheckpointIO")
        self._wait = wait

    @relaying
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        """Writes a torch file atomically, at once or in the background; see `wait`."""
        if storage_options is not None:
            raise TypeError(
                "waypost's CheckpointIO writes local files, and takes no storage_options"
            )
        callback = _direct_saver()
        trainer = _caller(pl.Trainer, "save_checkpoint")
        wait = self._wait
        if wait is None:
            wait = callback is None or trainer is None or _may_be_used_at_once(callback, trainer)
        if wait:
            _core.finish_file_saves()
            save(checkpoint, path)
            return
        for each in trainer.checkpoint_callbacks if trainer else []:
            if isinstance(each, ModelCheckpoint):
                vars(each).setdefault("file_exists", functools.partial(_file_exists, each))
        save_async(checkpoint, path)

    @relaying
    def load_checkpoint(
        self, path: PathLike, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Checks every checksum. Only `weights_only=False` lets the file run code."""
        _core.finish_file_saves()
        checkpoint: dict[str, Any] = load(
            path, map_location, weights_only=weights_only is not False
        )
        return checkpoint

    @relaying
    def remove_checkpoint(self, path: PathLike) -> None:
        """Removes the file once the saves before this call are durable."""
        _core.remove_after_saves(to_path(path, "the checkpoint to remove"))
        unasked = self._wait is None and _caller(ModelCheckpoint, "_remove_checkpoint") is None
        if self._wait or unasked:
            _core.finish_file_saves()

    @relaying
    def teardown(self) -> None:
        """Waits for every save, and frees the staging memory."""
        trainer = _caller(pl.Trainer, "_teardown")
        _core.release_file_staging()
        unpin_released()
        # Only rank 0 saves, and the others may load what it saved as soon as `fit` returns.
        if trainer and trainer.state.fn == TrainerFn.FITTING and not trainer.interrupted:
            trainer.strategy.barrier("waypost.teardown")
        _core.finish_file_saves()


def _caller(kind: type[_T], method: str) -> _T | None:
    """The object whose `method` is on the stack. Lightning does not tell a plug-in its caller."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == method and isinstance(owner := frame.f_locals.get("self"), kind):
            return owner
        frame = frame.f_back
    return None


def _direct_saver() -> ModelCheckpoint | None:
    """The callback that asks for this save, unless a signal handler or an override is between."""
    frame = inspect.currentframe()
    while frame is not None:
        package, method = frame.f_globals.get("__package__") or "", frame.f_code.co_name
        passes_it_on = package.startswith("lightning.") and method == "save_checkpoint"
        if package.partition(".")[0] != "waypost" and not passes_it_on:
            owner = frame.f_locals.get("self") if method == "_save_checkpoint" else None
            return owner if isinstance(owner, ModelCheckpoint) else None
        frame = frame.f_back
    return None


def _may_be_used_at_once(callback: ModelCheckpoint, trainer: pl.Trainer) -> bool:
    # After a kill, a link to a file that was not written yet would make "last" start over.
    return (
        type(callback) is not ModelCheckpoint
        or callback.save_last == "link"
        or any(_may_upload(logger) for logger in trainer.loggers)
    )


def _may_upload(logger: Logger) -> bool:
    idle = (Logger.after_save_checkpoint, TensorBoardLogger.after_save_checkpoint)
    return bool(getattr(logger, "_log_model", type(logger).after_save_checkpoint not in idle))


def _file_exists(callback: ModelCheckpoint, path: str, trainer: pl.Trainer) -> bool:
    """`ModelCheckpoint` looks on disk for a free name, and would give one name to two saves."""
    if not os.path.exists(path):
        _core.await_saves_to(path)
    return type(callback).file_exists(callback, path, trainer)
