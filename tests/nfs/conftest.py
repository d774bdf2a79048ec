"""The mounts and the machines of the tests that `make test-nfs` runs in its guest."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import pytest
from machine import Machine

EXPORT = Path("/export")
_V3 = ("/export", "vers=3,nolock,proto=tcp,mountproto=tcp")
# The path on the server and the options, for each of two mounts. The caches have their defaults.
PAIRS = {
    "v4": [("/", "vers=4.2,clientaddr=127.0.0.1"), ("/", "vers=4.1,clientaddr=127.0.0.1")],
    "v3-nolock": [_V3, _V3],
}


def pytest_sessionstart():
    if not Path("/arguments").exists() or not EXPORT.is_mount():
        pytest.exit("these tests need their guest; run them with `make test-nfs`", returncode=1)


@pytest.fixture(scope="session", params=PAIRS)
def mounts(request, tmp_path_factory):
    """Two mounts of the one export, which share no cache."""
    with contextlib.ExitStack() as stack:
        points = []
        for remote, options in PAIRS[request.param]:
            point = tmp_path_factory.mktemp("mount")
            options += ",nosharecache,addr=127.0.0.1"
            command = ["mount", "-i", "-t", "nfs", "-o", options, f"127.0.0.1:{remote}", point]
            subprocess.run(command, check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", point], check=True)
            points.append(point)
        assert points[0].stat().st_dev != points[1].stat().st_dev
        yield points


@pytest.fixture
def folder():
    """The run's folder as the server has it, through no cache. It does not exist yet."""
    return Path(tempfile.mkdtemp(dir=EXPORT)) / "run"


@pytest.fixture
def start(mounts, folder):
    """Starts a machine on mount 0 or 1. There, `folder` is the run's path on that mount."""
    with contextlib.ExitStack() as stack:

        def start_machine(name, mount):
            path = mounts[mount] / folder.relative_to(EXPORT)
            return stack.enter_context(contextlib.closing(Machine(name, path)))

        yield start_machine
