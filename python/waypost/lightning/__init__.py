"""Durable, checked, background saves for Lightning: `Trainer(plugins=[CheckpointIO()])`."""

from typing import Any

from waypost import _core
from waypost._arguments import PathLike, to_path
from waypost._devices.pinning import unpin_released
from waypost._errors import relaying
from waypost._files import load, save, save_async
from waypost.lightning import _callers
from waypost.lightning._packages import Interface

__all__ = ["CheckpointIO", "latest_checkpoint"]


@relaying
def latest_checkpoint(folder: PathLike) -> str | None:
    """The sound `.ckpt` file with the highest step, for `ckpt_path`; None in a new run.

    Reads every byte of it, changes nothing, and warns of newer ones that it passes over, because
    they are damaged or hold only weights. Raises `DamagedError` if there are checkpoints and none
    is sound, and `UsageError` if they are not of a kind that it can resume from.
    """
    _core.refuse_in_drill("waypost.lightning.latest_checkpoint")
    _core.finish_file_saves()
    found = _core.newest_sound_lightning_checkpoint(to_path(folder, "folder"))
    return None if found is None else str(found)


class CheckpointIO(Interface):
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
        self._last_save_waited = True

    @relaying
    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: PathLike, storage_options: Any = None
    ) -> None:
        """Writes a torch file atomically, at once or in the background; see `wait`."""
        if storage_options is not None:
            raise TypeError(
                "waypost's CheckpointIO writes local files, and takes no storage_options"
            )
        trainer = _callers.saving_trainer()
        wait = self._wait
        if wait is None:
            wait = trainer is None or _callers.may_be_used_at_once(trainer)
        self._last_save_waited = wait
        if wait:
            _core.finish_file_saves()
            save(checkpoint, path)
            return
        if trainer:
            _callers.show_pending_saves(trainer)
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
        wait = self._wait
        if wait is None:
            wait = self._last_save_waited or not _callers.asking_callback("remove_checkpoint")
        if wait:
            _core.finish_file_saves()

    @relaying
    def teardown(self) -> None:
        """Waits for every save, and frees the staging memory."""
        trainer = _callers.finishing_trainer()
        _core.release_file_staging()
        unpin_released()
        # Only rank 0 saves, and the others may load what it saved as soon as `fit` returns.
        if trainer and trainer.state.fn == "fit" and not trainer.interrupted:
            trainer.strategy.barrier("waypost.teardown")
        _core.finish_file_saves()
