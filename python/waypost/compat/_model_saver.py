"""A QuCumber callback that saves every few epochs."""

import contextlib
import copy
import importlib
import numbers
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from waypost._arguments import PathLike
from waypost._core import CompatWriter, Draft, Shape
from waypost._errors import UsageError, some
from waypost._files import save
from waypost.compat._arguments import also_named, to_folder, to_whole
from waypost.compat._catalog import Catalog, staged


class _Word(str):
    """Formats as a string does, and as itself in a field that takes only numbers."""

    def __format__(self, spec: str) -> str:
        try:
            return format(str(self), spec)
        except ValueError:
            return str(self)


_INITIAL = _Word("initial")
_ANY_EPOCH = _Word("\0" * 64)  # It is too long for a field to pad it.


def _check_period(period: Any) -> None:
    try:
        usable = period != 0 and 0 % period == 0
    except TypeError:
        raise TypeError(f"period must be a number of epochs, not {period!r}") from None
    if not usable:
        raise UsageError(f"period cannot be {period}; pass 1 to save at every epoch")


def _check_file_name(file_name: object) -> None:
    if not isinstance(file_name, str):
        raise TypeError(f"file_name must be a string such as 'epoch_{{}}.pt', not {file_name!r}")
    try:
        sample = file_name.format(1)
    except (LookupError, ValueError, AttributeError, TypeError) as error:
        raise UsageError(
            f"file_name {file_name!r} cannot take an epoch ({error!r}); write it as 'epoch_{{}}.pt'"
        ) from None
    if os.path.basename(sample) in ("", ".", ".."):
        raise UsageError(f"file_name {file_name!r} must name a file, as 'epoch_{{}}.pt' does")


def _copied(value: Any) -> Any:
    """Dicts are copied at every depth. What they hold may be large, and is shared."""
    if not isinstance(value, dict):
        return value
    copied = copy.copy(value)
    for key, item in value.items():
        copied[key] = _copied(item)
    return copied


def _state_with(metadata: Any, model: Any) -> Any:
    """The state dict of a model that has no `save`, with the metadata's entries beside its own."""
    if not isinstance(metadata, Mapping):
        raise TypeError(f"the metadata function must return a dict, not {type(metadata).__name__}")
    contents = copy.copy(model.state_dict())
    if both := contents.keys() & metadata.keys():
        raise UsageError(f"the metadata and the model both have {some(both)}; rename it")
    contents.update(metadata)
    return contents


@contextlib.contextmanager
def _holding_a_copy(path: Path, earlier: Path) -> Iterator[None]:
    """Lets a state append to an earlier save of the same name, or keep that as a backup."""
    if not (earlier.is_file() and os.access(earlier, os.R_OK)):
        yield
        return
    path.touch(0o600)
    shutil.copyfile(earlier, path)
    # The copy is dated back, so that a write shows even where times are coarse.
    os.utime(path, (earlier.stat().st_mtime - 10,) * 2)
    copied_ns = path.stat().st_mtime_ns
    yield
    if path.is_file() and path.stat().st_mtime_ns == copied_ns:
        path.unlink()  # Nothing was written, and the earlier save is not this epoch's.


class _Callback:
    """The hooks at which a saver has nothing to do."""

    @also_named(state="nn_state")
    def on_train_end(self, state: Any) -> None:
        """Does nothing."""

    @also_named(state="nn_state")
    def on_epoch_start(self, state: Any, epoch: int) -> None:
        """Does nothing."""

    @also_named(state="nn_state")
    def on_batch_start(self, state: Any, epoch: int, batch: int) -> None:
        """Does nothing."""

    @also_named(state="nn_state")
    def on_batch_end(self, state: Any, epoch: int, batch: int) -> None:
        """Does nothing."""


def _inherit_from_qucumber() -> None:
    """QuCumber's `CallbackList` takes only subclasses of its `CallbackBase`.

    That base is added when the first saver is made, since importing QuCumber takes seconds.
    """
    with contextlib.suppress(Exception):  # A QuCumber that is absent or broken is not in use.
        base = importlib.import_module("qucumber.callbacks").CallbackBase
        ModelSaver.__bases__ = (_Callback, base)


class ModelSaver(_Callback):
    """Saves `file_name.format(epoch)` when `epoch % period == 0`. Deletes nothing.

    Args:
        folder_path: Is created if it is missing.
        save_initial: Also saves `file_name.format("initial")` at the start, unless it exists.
        metadata: A dict, or a function of `(state, epoch)` that gives one.
        metadata_only: The file holds just that dict.

    Each argument is kept as an attribute, and `path` is the resolved folder.
    """

    def __init__(
        self,
        period: float,
        folder_path: PathLike,
        file_name: str,
        save_initial: bool = True,
        metadata: Mapping[str, Any] | Callable[[Any, int], Any] | None = None,
        metadata_only: bool = False,
    ) -> None:
        _check_period(period)
        if not (metadata is None or isinstance(metadata, Mapping) or callable(metadata)):
            raise TypeError(
                f"metadata must be a dict, a function or None, not {type(metadata).__name__}"
            )
        _check_file_name(file_name)
        self.period = period
        self.folder_path = folder_path
        self.file_name = file_name
        self.save_initial = save_initial
        self.metadata = metadata
        self.metadata_only = metadata_only
        self.path = to_folder(folder_path, "folder_path").resolve()
        self._catalog = Catalog(self.path, "qucumber")
        self._catalog.create()
        self._imported: Path | None = None  # The folder whose old files are recorded.
        _inherit_from_qucumber()

    @also_named(state="nn_state")
    def on_train_start(self, state: Any) -> None:
        """Saves "initial", as epoch 0, if `save_initial` and that file is not there yet."""
        if not self.metadata_only and not any(hasattr(state, a) for a in ("save", "state_dict")):
            raise TypeError(f"{type(state).__name__} has neither save nor state_dict to save it by")
        if self.save_initial and not self._has_initial():
            self._save(state, 0, self._path_for(_INITIAL))

    @also_named(state="nn_state")
    def on_epoch_end(self, state: Any, epoch: int) -> None:
        """Saves if `epoch` is a multiple of `period`."""
        if epoch % self.period == 0:
            self._save(state, epoch, self._path_for(epoch))

    def _path_for(self, epoch: object) -> Path:
        return Path(self.path, self.file_name.format(epoch))

    def _has_initial(self) -> bool:
        """The state may have added an extension to the name, as `numpy.savez` does."""
        path = self._path_for(_INITIAL)
        return path.exists() or any(
            each.commit > 0 and each.name.startswith(f"{path.name}.")
            for each in Catalog(path.parent, "plain").checkpoints()
        )

    def _metadata_for(self, state: Any, epoch: int) -> Any:
        given = self.metadata(state, epoch) if callable(self.metadata) else self.metadata
        if isinstance(given, Mapping) and not isinstance(given, dict):
            given = dict(given)
        return {} if given is None else _copied(given)

    def _save(self, state: Any, epoch: int, path: Path) -> None:
        metadata = self._metadata_for(state, epoch)
        metrics = {
            key: float(value)
            for key, value in (metadata.items() if isinstance(metadata, Mapping) else ())
            if isinstance(key, str) and key != "epoch" and isinstance(value, numbers.Real)
        }
        # Only the initial file shows the template. Without it, the folder is a plain one.
        self._catalog.layout = "qucumber" if self._path_for(_INITIAL).exists() else "plain"
        self._catalog.path = path.parent
        # It is a group, since a file that `state.save` writes has no room for the record.
        draft = Draft(path.name, Shape.GROUP, to_whole(epoch, "epoch"), metrics)
        with self._catalog.writing() as writer:
            if self._imported != path.parent:
                self._import_old(writer)
                self._imported = path.parent
            with staged(writer, draft) as hidden_path:
                self._write(hidden_path, path, state, metadata)
                writer.commit()

    def _import_old(self, writer: CompatWriter) -> None:
        """Only its own files: another helper would retire one that is recorded with no score."""
        pieces = self._path_for(_ANY_EPOCH).name.split(_ANY_EPOCH)
        own = re.compile(r"[ 0]*(\d+|initial)[ 0]*".join(map(re.escape, pieces)))
        old = [
            each
            for each in writer.checkpoints()
            if each.awaits_import and list(each.files) == [each.name] and own.fullmatch(each.name)
        ]
        writer.import_files([(Draft(x.name, Shape.FILE, x.step, x.metrics), [x.name]) for x in old])

    def _write(self, path: Path, final_path: Path, state: Any, metadata: Any) -> None:
        if self.metadata_only:
            save(metadata, path)
        elif callable(getattr(state, "save", None)):
            with _holding_a_copy(path, final_path):
                state.save(str(path), metadata)
        else:
            save(_state_with(metadata, state), path)
