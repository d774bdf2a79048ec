"""Frees a native store whose last process was killed, which is how Ray ends most workers.

Otherwise it would stay in /dev/shm until a store is next opened on that node.
"""

import subprocess
import sys
from pathlib import Path

from waypost import _core

# Members hold a shared lock on the folder, so the exclusive one comes when all have gone. Joining
# any store then sweeps. The fork and the session keep it clear of Ray's killing of children.
_SWEEPER = """
import fcntl, os, sys
folder = os.open(sys.argv[1], os.O_RDONLY)
if os.fork() == 0:
    fcntl.flock(folder, fcntl.LOCK_EX)
    os.close(folder)
    if os.path.exists(sys.argv[1]):
        sys.path.insert(0, sys.argv[2])
        from waypost import _core
        _core.Store.join("none")
"""


def create_swept_store(name: str) -> _core.Store:
    store = _core.Store.create(name)
    packages = Path(__file__).parents[2]
    subprocess.run(
        [sys.executable, "-I", "-S", "-c", _SWEEPER, store.folder, packages],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
        check=False,  # Without a sweeper the store works all the same.
    )
    return store
