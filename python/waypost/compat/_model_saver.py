"""A QuCumber callback that saves every few epochs."""

import copy
import numbers
import os
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from waypost._arguments import PathLike, to_integer, to_path
from waypost._core import CompatWriter, Draft, Shape
from waypost._errors import UsageError, some
from waypost.compat._catalog import Catalog, transaction, write


class _Word(str):
    """Formats as itself, in a field that is meant for a number too."""

    def __format__(self, spec: str) -> str:
        return str(self)


_INITIAL = _Word("initial")


def _check_file_name(file_name: object) -> None:
    if not isinstance(file_name, str):
        raise TypeError(f"file_name must be a string such as 'epoch_{{}}.pt', not {file_name!r}")
    try:
        sample = file_name.format(1)
    except (LookupError, ValueError, AttributeError, TypeError) as error:
        raise UsageError(
            f"file_name {file_name!r} cannot take an epoch ({error!r}); write it as 'epoch_{{}}.pt'"
        ) from None
    if os.path.basename(sample)[:1] in ("", "."):
        raise UsageError(f"file_name {file_name!r} must name a file, with no leading dot")


def _copied(value: Any) -> Any:
    """Dicts are copied at every depth. What they hold may be large, and is shared."""
    if not isinstance(value, dict):
        return value
    copied = copy.copy(value)
    for key, item in value.items():
        copied[key] = _copied(item)
    return copied


class ModelSaver:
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
        period: int,
        folder_path: PathLike,
        file_name: str,
        save_initial: bool = True,
        metadata: Mapping[str, Any] | Callable[[Any, int], Mapping[str, Any]] | None = None,
        metadata_only: bool = False,
    ) -> None:
        if to_integer(period, "period") < 1:
            raise UsageError(f"period must be at least 1, not {period}")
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
        self.path = to_path(folder_path, "folder_path").resolve()
        self._catalog = Catalog(self.path, "qucumber")
        self._catalog.create()
        self._imported: Path | None = None  # The folder whose old files are recorded.

    def on_train_start(self, state: Any) -> None:
        """Saves "initial", as epoch 0, if `save_initial` and that file is not there yet."""
        if not self.metadata_only and not any(hasattr(state, a) for a in ("save", "state_dict")):
            raise TypeError(f"{type(state).__name__} has neither save nor state_dict to save it by")
        if self.save_initial and not self._path_for(_INITIAL).exists():
            self._save(state, 0, self._path_for(_INITIAL))

    def on_epoch_end(self, state: Any, epoch: int) -> None:
        """Saves if `epoch` is a multiple of `period`."""
        if epoch % self.period == 0:
            self._save(state, epoch, self._path_for(epoch))

    def on_train_end(self, state: Any) -> None:
        """Does nothing."""

    def on_epoch_start(self, state: Any, epoch: int) -> None:
        """Does nothing."""

    def on_batch_start(self, state: Any, epoch: int, batch: int) -> None:
        """Does nothing."""

    def on_batch_end(self, state: Any, epoch: int, batch: int) -> None:
        """Does nothing."""

    def _path_for(self, epoch: object) -> Path:
        return Path(self.path, self.file_name.format(epoch))

    def _metadata_for(self, state: Any, epoch: int) -> dict[str, Any]:
        given = self.metadata(state, epoch) if callable(self.metadata) else self.metadata
        if given is not None and not isinstance(given, Mapping):
            raise TypeError(f"the metadata function must return a dict, not {type(given).__name__}")
        return {key: _copied(value) for key, value in (given or {}).items()}

    def _save(self, state: Any, epoch: int, path: Path) -> None:
        metadata = self._metadata_for(state, epoch)
        metrics = {
            key: float(value)
            for key, value in metadata.items()
            if isinstance(key, str) and key != "epoch" and isinstance(value, numbers.Real)
        }
        # Only the initial file shows the template. Without it, the folder is a plain one.
        self._catalog.layout = "qucumber" if self._path_for(_INITIAL).exists() else "plain"
        self._catalog.path = path.parent
        # A group of one, since a file that `state.save` writes has no room for the record.
        draft = Draft(path.name, Shape.GROUP, to_integer(epoch, "epoch"), metrics)
        with self._catalog.writing() as writer:
            if self._imported != path.parent:
                self._import_old(writer)
                self._imported = path.parent
            with transaction(writer, draft):
                self._write(writer, path.name, state, metadata)
                writer.commit()

    def _import_old(self, writer: CompatWriter) -> None:
        """Only its own files: another helper would retire one that is recorded with no score."""
        pieces = self._path_for(_Word("\0")).name.split("\0")
        own = re.compile(r" *(\d+|initial) *".join(map(re.escape, pieces)))
        old = [
            each
            for each in writer.checkpoints()
            if each.awaits_import and list(each.files) == [each.name] and own.fullmatch(each.name)
        ]
        writer.import_files([(Draft(x.name, Shape.FILE, x.step, x.metrics), [x.name]) for x in old])

    def _write(self, writer: CompatWriter, name: str, state: Any, metadata: dict[str, Any]) -> None:
        if self.metadata_only:
            write(writer, metadata, name)
        elif callable(getattr(state, "save", None)):
            state.save(str(writer.scratch_path_of(name)), metadata)
            writer.adopt(name)
        else:
            contents = copy.copy(state.state_dict())
            if both := contents.keys() & metadata.keys():
                raise UsageError(f"the metadata and the model both have {some(both)}; rename it")
            contents.update(metadata)
            write(writer, contents, name)
