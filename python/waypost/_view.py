"""Looking at a run."""

from pathlib import Path

from waypost import _core
from waypost._arguments import PathLike, to_path
from waypost._checkpoint import Checkpoint, Selector, from_native, to_selector


def _optional(native: _core.Checkpoint | None) -> Checkpoint | None:
    return None if native is None else from_native(native)


class RunView:
    """A run, without the writer's lock. Each use sees the folder as it is then."""

    def __init__(self, native: _core.View) -> None:
        self._view = native

    @property
    def path(self) -> Path:
        return self._view.path()

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The committed checkpoints, oldest first, without those known to be damaged."""
        return [from_native(native) for native in self._view.checkpoints()]

    @property
    def history(self) -> list[Checkpoint]:
        """Every save that was ever committed, retired ones too, oldest first."""
        return [from_native(native) for native in self._view.history()]

    @property
    def latest(self) -> Checkpoint | None:
        return _optional(self._view.latest())

    @property
    def best(self) -> Checkpoint | None:
        """By the first `Best` rule; None without one."""
        return _optional(self._view.best())

    @property
    def worst(self) -> Checkpoint | None:
        """The worst that is still kept, by the first `Best` rule; None without one."""
        return _optional(self._view.worst())

    def pin(self, checkpoint: Selector) -> Checkpoint:
        """Keeps a checkpoint for good. Takes what `resume` does; safe beside a live writer."""
        return from_native(self._view.pin(to_selector(checkpoint)))

    def unpin(self, checkpoint: Selector) -> Checkpoint:
        """Hands a checkpoint back to the keep rules, which apply at the next save."""
        return from_native(self._view.unpin(to_selector(checkpoint)))

    def __repr__(self) -> str:
        return f"<waypost.{type(self).__name__} {str(self.path)!r}>"


def open(path: PathLike) -> RunView:
    """Opens a run for a notebook or an evaluator. Takes no writer's lock."""
    return RunView(_core.View.open(to_path(path, "the run's folder")))
