"""The names of a `Checkpoint`'s files, and finding and reading those that have one suffix.

The catalog knows a checkpoint by a name that is made from its suffix. Where several objects use one
suffix, the later names end in "_2", "_3" and so on.
"""

import errno
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from waypost import _core
from waypost._codec.decode import Decoding, decode, has_torch
from waypost._codec.safety import allowed_classes
from waypost._core import FolderCheckpoint
from waypost._errors import DamagedError, some, warn
from waypost._files import verify


def file_name(kind: str, model: object, suffix: str) -> str:
    return f"{kind}_{model}_{suffix}.pth"


def name_for(suffix: str) -> str:
    """A name in the catalog cannot be empty or hidden, so such a suffix gets "_" in front."""
    return f"_{suffix}" if suffix[:1] in ("", ".") else suffix


def suffix_in(name: str) -> str:
    return name.removeprefix("_").partition("_")[0]


def suffix_of(found: FolderCheckpoint) -> str:
    return suffix_in(found.name)


def has_file(found: FolderCheckpoint, file: str) -> bool:
    return file in found.files and (found.files[file].intact or found.files[file].path.exists())


class SuffixFiles:
    """The files that a load of one suffix would read.

    They are those of the listed checkpoint that has every model. A link, or a file that Waypost did
    not save, counts by its name alone, as it did for the original.
    """

    def __init__(
        self, folder: Path, listed: list[FolderCheckpoint], suffix: str, models: Iterable[object]
    ) -> None:
        self._folder = folder
        self._where = f"{suffix!r} in {str(folder)!r}"
        self._model_files = [file_name("model", model, suffix) for model in models]
        whole = [each for each in listed if all(has_file(each, f) for f in self._model_files)]
        owners = [*whole[:1], *(each for each in listed if each.old)]
        self._members = {  # The first owner of a file has the last word.
            file: member for each in reversed(owners) for file, member in each.files.items()
        }

    def absence(self) -> str | None:
        """Says why there is no such checkpoint, unless there is one."""
        absent = [file for file in self._model_files if self._path_of(file) is None]
        if not absent:
            return None
        missing = [file for file in absent if not (self._folder / file).is_file()]
        why = f"it lacks {some(missing)}" if missing else "no one save holds all the models"
        return f"there is no checkpoint {self._where}: {why}"

    def read(self, files: list[str], map_location: Any, allow: Iterable[Any]) -> dict[str, Any]:
        """The contents of each file. Raises unless all are sound, and of one save."""
        loaders = {file: self._open(file) for file in files}
        saves = {file: self._save_of(file, loader) for file, loader in loaders.items()}
        classes = allowed_classes(allow)
        states = {
            file: decode(
                loader, Decoding(classes, use_torch=has_torch(), map_location=map_location)
            )
            for file, loader in loaders.items()
        }
        if others := [file for file in files if saves[file] != saves[files[0]]]:
            raise DamagedError(
                f"the checkpoint {self._where} has files of different saves: {others[0]!r} is not "
                f"the file that was saved with {files[0]!r}. Load another or, if they belong "
                "together, give each file a new suffix with torch.save(torch.load(old), new)"
            )
        for file in files:
            if self._was_replaced(file) and not verify(self._folder / file).checksummed:
                warn(
                    f"{file!r} of the checkpoint {self._where} has changed since it was saved, and "
                    "has no checksums to tell an edit from damage"
                )
        return states

    def _path_of(self, file: str) -> Path | None:
        member = self._members.get(file)
        if member is not None and (member.intact or member.path.exists()):
            return member.path
        path = self._folder / file
        return path if path.is_symlink() and path.is_file() else None

    def _was_replaced(self, file: str) -> bool:
        return file in self._members and not self._members[file].intact

    def _open(self, file: str) -> _core.Loader:
        if (path := self._path_of(file)) is None:
            problem = (
                "the checkpoint lacks this file; to load without it, add the model with no opt"
            )
            raise FileNotFoundError(errno.ENOENT, problem, str(self._folder / file))
        return _core.Loader.from_path(path, True)

    def _save_of(self, file: str, loader: _core.Loader) -> tuple[str | None, bool]:
        """The id of the save that wrote it. Other files are only told by whether they are new."""
        save = json.loads(loader.notes or "{}").get("save")
        return save, save is None and self._was_replaced(file)
