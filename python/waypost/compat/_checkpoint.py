"""Several models and their optimizers in each checkpoint, a file for each."""

import logging
import os
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

from waypost import _core
from waypost._arguments import PathLike
from waypost._core import CompatWriter, Draft, EntryStatus, FolderCheckpoint, Shape
from waypost._errors import UsageError, relaying, some, warn
from waypost._runs.rules import Best, Last
from waypost._tracking.stateful import state_to_save
from waypost.compat._arguments import also_named, to_folder, to_limit, to_whole
from waypost.compat._catalog import Catalog, transaction, write
from waypost.compat._states import load_states
from waypost.compat._suffix_files import (
    SuffixFiles,
    file_name,
    has_file,
    name_for,
    suffix_in,
    suffix_of,
)

_LAYOUT = "multimodel"
# The original prints what it does not find. A filter could hide a warning, or make it an error.
_log = logging.getLogger("waypost")


class _BadName(UsageError, AssertionError):
    """The original checked names with `assert`."""


def _check_new_suffix(suffix: object) -> None:
    if not isinstance(suffix, str):
        raise TypeError(f"a suffix must be a string such as 'e020Xs0.928', not {suffix!r}")
    if any(character in suffix for character in "_/\0"):
        raise _BadName(f"the suffix {suffix!r} must hold no '_' or '/'")


class Checkpoint:
    """Keeps the last `max_n` checkpoints, or all if that is 0 or less.

    Attributes:
        path, max_n: As given. Both may be changed.
        models: By name, `{"model": ..., "opt": ...}`.
        checkpoints: The tracked suffixes, oldest first. Only these are ever deleted.
    """

    def __init__(self, path: PathLike, max_n: int = 3) -> None:
        self.path = path
        self.max_n = max_n
        self.models: dict[str, dict[str, Any]] = {}
        self.checkpoints: list[str] = []
        self._given_path = path
        self._catalog = Catalog(to_folder(path, "path"), _LAYOUT, ranking=Best(1, "score", "max"))
        self._room()  # A wrong `max_n` fails now.

    def __len__(self) -> int:
        return len(self.checkpoints)

    def limit(self) -> int:
        """Returns `max_n`."""
        return self.max_n

    def add_model(self, name: str, model: Any, opt: Any = None) -> None:
        """Registers a model, and its optimizer, under a name that is not yet taken."""
        if name in self.models:
            raise _BadName(f"the model {name!r} is already added; choose another name")
        if "/" in str(name):
            raise _BadName(f"the name {name!r} is part of a file name, and cannot hold '/'")
        for kind, obj in (("model", model), ("opt", opt)):
            if obj is not None and not hasattr(obj, "state_dict"):
                raise TypeError(f"{kind} needs state_dict, and {type(obj).__name__} lacks it")
        self.models[name] = {"model": model, "opt": opt}

    def checkpoint(self, suffix: str) -> list[str]:
        """Saves all as one, then retires the oldest beyond `max_n`, and returns their suffixes."""
        _check_new_suffix(suffix)
        if not any(self._parts(suffix)):
            _log.warning("nothing is saved as %r; call add_model first", suffix)
            return []
        with self._folder().writing() as writer:
            listed = self._import_old(writer)
            replaced = [each for each in self._own(listed) if suffix_of(each) == suffix]
            listed = self._split_off_others(writer, replaced, listed)
            name = replaced[0].name if replaced else self._free_name(suffix, listed)
            rivals = [each for each in listed if suffix_of(each) != suffix]
            writer.confine([name, *(each.name for each in self._deletable(rivals))])
            notes = {"save": uuid.uuid4().hex}  # Tells the files apart even without the catalog.
            with transaction(writer, self._draft(name, suffix)):
                for file, obj in self._parts(suffix):
                    write(writer, state_to_save(obj), file, notes)
                retired = writer.commit()
            if replaced[1:]:
                writer.remove([each.name for each in replaced[1:]])
            self._track(writer.checkpoints(), [suffix])
        return [suffix_in(each) for each in retired]

    @relaying
    def load(self, suffix: Any, map_location: Any = "cpu", *, allow: Iterable[Any] = ()) -> bool:
        """Loads all, or raises and changes nothing. Logs a missing checkpoint, and gives False."""
        if suffix is None:
            return False
        suffix, listed = format(suffix), self._folder().checkpoints()
        if (files := self._find(listed, suffix)) is None:
            return False
        objects = dict(self._parts(suffix))
        states = files.read(list(objects), map_location, allow)
        where = f"the checkpoint {suffix!r} in {str(self._catalog.path)!r}"
        load_states(where, {file: (obj, states[file]) for file, obj in objects.items()})
        self._offer(listed, suffix, force=False)
        return True

    def find(self, suffix: Any, force: bool = False) -> tuple[bool, dict[str, dict[str, str]]]:
        """Whether every model's file exists, and the paths. Tracks it if there is room."""
        suffix, listed = format(suffix), self._folder().checkpoints()
        exists = self._find(listed, suffix) is not None
        if exists:
            self._offer(listed, suffix, force)
        folder = os.path.expanduser(os.fsdecode(self.path))
        return exists, {
            name: {kind: os.path.join(folder, file_name(kind, name, suffix)) for kind in entry}
            for name, entry in self.models.items()
        }

    def add_checkpoints(self, name: str | None = None) -> None:
        """Tracks the newest `max_n` complete checkpoints. As in the original, `name` is unused."""
        listed = self._folder().checkpoints()
        self._track(listed, [suffix_of(each) for each in listed])
        if self._room():
            del self.checkpoints[: -self._room()]
        damaged = [each for each in self._own(listed) if each.status == EntryStatus.DAMAGED]
        if damaged:
            _log.warning(
                "not tracking %s in %r, since files are missing, damaged or replaced",
                some(map(suffix_of, damaged)),
                str(self._catalog.path),
            )

    @also_named(n="n_remove")
    def clean(self, n: int) -> list[str]:
        """Deletes the oldest `n`, or `n_remove`, that are tracked, and returns their suffixes."""
        n = to_whole(min(n, len(self)), "n")
        if n <= 0:
            return []
        with self._folder().writing() as writer:
            oldest = self._deletable(self._import_old(writer))[:n]
            removed = writer.remove([each.name for each in oldest])
            self._track(writer.checkpoints(), [])
        return [suffix_in(each) for each in removed]

    def _folder(self) -> Catalog:
        """The catalog, as the public attributes now have it."""
        if self.path != self._given_path:
            self._catalog.path, self._given_path = (
                to_folder(self.path, "path").absolute(),
                self.path,
            )
        self._catalog.keep = [Last(self._room())] if self._room() else []
        return self._catalog

    def _room(self) -> int:
        """`max_n` as an integer, which is 0 for no limit."""
        return to_limit(self.max_n, "max_n")

    def _saved_models(self) -> list[str]:
        return [name for name, entry in self.models.items() if entry["model"] is not None]

    def _find(self, listed: list[FolderCheckpoint], suffix: str) -> SuffixFiles | None:
        """Logs why, if there is no such checkpoint."""
        files = SuffixFiles(self._catalog.path, listed, suffix, self._saved_models())
        if (absence := files.absence()) is not None:
            _log.warning("%s", absence)
            return None
        return files

    def _parts(self, suffix: str) -> Iterator[tuple[str, Any]]:
        for name, entry in self.models.items():
            for kind, obj in entry.items():
                if obj is not None:
                    yield file_name(kind, name, suffix), obj

    def _own_files(self, found: FolderCheckpoint) -> list[str]:
        suffix = suffix_of(found)
        names = (file_name(k, name, suffix) for name in self.models for k in ("model", "opt"))
        return [name for name in names if name in found.files]

    def _own(self, listed: list[FolderCheckpoint]) -> list[FolderCheckpoint]:
        """Another object may keep other models in the same folder, under the same suffixes."""
        return [each for each in listed if each.commit > 0 and self._own_files(each)]

    def _other_files(self, found: FolderCheckpoint) -> list[str]:
        """Of models that were saved with ours, and are not added to this object."""
        own = self._own_files(found)
        return [file for file in found.files if file not in own and has_file(found, file)]

    @staticmethod
    def _free_name(suffix: str, listed: list[FolderCheckpoint]) -> str:
        taken = {each.name for each in listed if each.commit > 0}
        return _core.free_name(name_for(suffix), "_", "", taken.__contains__)

    def _split_off_others(
        self, writer: CompatWriter, replaced: list[FolderCheckpoint], listed: list[FolderCheckpoint]
    ) -> list[FolderCheckpoint]:
        """Makes other models' files a checkpoint of their own, or replacing would delete them."""
        for each in replaced:
            safe = {file for other in listed if other.name != each.name for file in other.files}
            if files := [file for file in self._other_files(each) if file not in safe]:
                suffix = suffix_of(each)
                writer.import_files([(self._draft(self._free_name(suffix, listed), suffix), files)])
                listed = writer.checkpoints()
        return listed

    def _has_models(self, found: FolderCheckpoint) -> bool:
        files = (file_name("model", name, suffix_of(found)) for name in self._saved_models())
        return all(has_file(found, file) for file in files)

    def _complete(self, listed: list[FolderCheckpoint]) -> list[FolderCheckpoint]:
        return [h for h in listed if h.status == EntryStatus.CURRENT and self._has_models(h)]

    def _deletable(self, listed: list[FolderCheckpoint]) -> list[FolderCheckpoint]:
        """The tracked. It first stops tracking those that would take other models with them."""
        tracked = set(self.checkpoints)
        own = [each for each in self._own(listed) if suffix_of(each) in tracked]
        if shared := [suffix_of(each) for each in own if self._other_files(each)]:
            warn(
                f"{some(shared)} in {str(self._catalog.path)!r} also holds models that are not "
                "added here, so it stays, and is no longer tracked"
            )
            self.checkpoints[:] = [each for each in self.checkpoints if each not in shared]
        return [each for each in own if suffix_of(each) not in shared]

    def _track(self, listed: list[FolderCheckpoint], suffixes: list[str]) -> None:
        """Adds those that are complete, forgets what is gone, and puts all in order of age."""
        new = {suffix_of(each) for each in self._complete(listed)}.intersection(suffixes)
        wanted = new.union(self.checkpoints)
        self.checkpoints[:] = dict.fromkeys(
            suffix_of(each)
            for each in listed
            if suffix_of(each) in wanted
            and each.status == EntryStatus.CURRENT
            and (self._own_files(each) or not self.models)
        )

    def _offer(self, listed: list[FolderCheckpoint], suffix: str, force: bool) -> None:
        if suffix not in self.checkpoints and (force or not 0 < self._room() <= len(self)):
            self._track(listed, [suffix])
            if self._room():
                self.max_n = max(self.max_n, len(self))

    def _import_old(self, writer: CompatWriter) -> list[FolderCheckpoint]:
        """Imports the untracked too, so that they keep their place in age."""
        listed = writer.checkpoints()
        own = {suffix_of(each) for each in self._own(listed)}
        old = [
            each
            for each in listed
            if each.awaits_import
            and each.name not in own
            and (self._has_models(each) or each.name in self.checkpoints)
            and self._own_files(each)
        ]
        writer.import_files(
            [
                (self._draft(self._free_name(each.name, listed), each.name), self._own_files(each))
                for each in old
            ]
        )
        return writer.checkpoints() if old else listed

    @staticmethod
    def _draft(name: str, suffix: str) -> Draft:
        step, metrics = _core.describe_name(_LAYOUT, suffix)
        return Draft(name, Shape.GROUP, step, metrics)
