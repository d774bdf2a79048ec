"""Real FUSE mounts of a test's own folder. None of them opens a socket.

Each is a context manager that shows the folder `source` at `point`, and yields `point`. Both are
created if they are missing. Two mounts of one source stand for two machines, since each has its
own caches and its own locks.
"""

import contextlib
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

_SFTP_FOLDERS = "/usr/lib/openssh:/usr/libexec/openssh:/usr/lib/ssh"


def _program(name, package, folders=None):
    if os.geteuid() != 0 or not os.access("/dev/fuse", os.R_OK | os.W_OK):
        pytest.skip(f"mounting with {package} needs root and /dev/fuse")
    return shutil.which(name, path=folders) or pytest.skip(f"needs {name}, from {package}")


@contextlib.contextmanager
def _served(command, source, point):
    """Runs a file system's server, which must stay in the foreground, until the block ends."""
    source, point = Path(source), Path(point)
    source.mkdir(parents=True, exist_ok=True)
    point.mkdir(parents=True, exist_ok=True)
    assert not point.is_mount() and not any(point.iterdir()), f"{point} is in use"
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        )
        try:
            deadline = time.monotonic() + 60
            while not point.is_mount():
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    said = log.read().decode(errors="replace")
                    if "Operation not permitted" in said:  # Root in a container may not mount.
                        pytest.skip(f"mounting is not allowed here: {said}")
                    raise RuntimeError(f"{command[0]} did not mount {point}: {said}")
                time.sleep(0.01)
            try:
                yield point
            finally:
                subprocess.run(["umount", "--lazy", point], check=True)
        finally:
            server.kill()
            server.wait()


@contextlib.contextmanager
def bindfs(source, point, *options):
    """Caches sizes, names and the absence of names for 30 s, as an NFS client does.

    `options` are more mount options. With "subtype=drive" the mount's type is "fuse.drive".
    """
    all_options = ",".join(["attr_timeout=30,negative_timeout=30,entry_timeout=30", *options])
    command = [_program("bindfs", "bindfs"), "-f", "-o", all_options, source, point]
    with _served(command, source, point):
        yield Path(point)


@contextlib.contextmanager
def sshfs(source, point, server_options=""):
    """Has sshfs's default options. An SFTP server on a pipe takes the place of ssh."""
    program = _program("sshfs", "sshfs")
    sftp = _program("sftp-server", "openssh-sftp-server", _SFTP_FOLDERS)
    with tempfile.TemporaryDirectory() as scripts:
        ssh = Path(scripts) / "ssh"
        ssh.write_text(f"#!/bin/sh\nexec {sftp} {server_options}\n")
        ssh.chmod(0o755)
        remote = f"unused:{Path(source).absolute()}"
        with _served([program, "-f", "-o", f"ssh_command={ssh}", remote, point], source, point):
            yield Path(point)


@contextlib.contextmanager
def rclone(source, point, cache_mode, *options):
    """`cache_mode` is rclone's `--vfs-cache-mode`, and `options` are more of its arguments.

    With "writes", a file reaches `source` some seconds after it is closed, or never if the block
    ends first. The option "--vfs-write-back=0" starts each upload at once.
    """
    program = _program("rclone", "rclone")
    _program("fusermount3", "fuse3")
    with tempfile.TemporaryDirectory() as cache:
        command = [program, "mount", "--config", "/dev/null", "--cache-dir", cache]
        command += ["--vfs-cache-mode", cache_mode, *options, Path(source).absolute(), point]
        with _served(command, source, point):
            yield Path(point)
