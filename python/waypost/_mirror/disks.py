"""What a mirror on a mounted disk needs, and fsspec does not do."""

import errno
import os
from pathlib import Path

from waypost import _core
from waypost._mirror.calls import Progress

_CANNOT_SYNC = (errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP)


def sync(target: int | str | Path) -> None:
    """Syncs a descriptor or a path. A file system that cannot is let off; one that fails is not."""
    descriptor = os.dup(target) if isinstance(target, int) else os.open(target, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
    finally:
        os.close(descriptor)


def renew(folder: str, progress: Progress) -> None:
    """Has a shared mount forget what it has cached of a folder, and of the names in it."""
    _core.renew_listing(folder)
    try:
        names = os.listdir(folder)
    except OSError:
        return  # The listing that follows reports it.
    for name in names:
        progress.call()
        _core.revalidate(Path(folder, name))


def make_root(root: Path) -> None:
    """A disk that is not mounted leaves an empty folder, or none, where its files would be."""
    if root.exists():
        return
    parent = root.parent
    if not (parent.is_dir() and (parent.is_mount() or any(parent.iterdir()))):
        raise FileNotFoundError(
            f"{str(parent)!r} is missing or empty, as if its disk were not mounted; if this is "
            "the right place, create the mirror's folder first"
        )
    root.mkdir(exist_ok=True)
    sync(parent)
