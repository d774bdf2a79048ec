"""Real faults, confined to processes and disk images that a test makes for itself."""

import contextlib
import ctypes
import errno
import fcntl
import mmap
import multiprocessing
import os
import platform
import re
import shutil
import struct
import subprocess
import sys
import warnings
from pathlib import Path

import pytest


@contextlib.contextmanager
def child(function, *args):
    """Calls it in a fork, which has nothing left to import. The block's end kills it."""

    def call():
        if torch := sys.modules.setdefault("torch", None):  # None keeps `resume` from importing it.
            torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
        function(*args)

    process = multiprocessing.get_context("fork").Process(target=call)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of forking beside the threads of other tests.
        process.start()
    try:
        yield process
    finally:
        process.kill()
        process.join()


def in_child(function, *args):
    with child(function, *args) as process:
        process.join(180)
        assert process.exitcode == 0, "the child failed; its traceback is in the captured stderr"


# By name: the number on x86-64, and on aarch64.
_CALLS = {
    "close": (3, 57),
    "fallocate": (285, 47),
    "fcntl": (72, 25),
    "fdatasync": (75, 83),
    "flock": (73, 32),
    "fsync": (74, 82),
    "link": (86, None),
    "linkat": (265, 37),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "symlink": (88, None),
    "symlinkat": (266, 36),
}
_LOCKING = (fcntl.F_SETLK, fcntl.F_SETLKW, fcntl.F_OFD_SETLK, fcntl.F_OFD_SETLKW)
# Each is a call, or a call and its second argument.
LINKS = ["link", "linkat", "symlink", "symlinkat"]
LOCKS = ["flock", *(("fcntl", command) for command in _LOCKING)]
RENAMES = ["rename", "renameat", "renameat2"]


def refuse(calls, code):
    """Makes the kernel answer these calls with an errno, for good, so use it in a `child`.

    With 0 they succeed and do nothing. It holds for every thread, such as the last save's.
    """
    assert multiprocessing.parent_process() is not None
    column = ["x86_64", "aarch64"].index(platform.machine())
    load, skip_unless_equal, answer = 0x20, 0x15, 0x06  # Classic BPF over `seccomp_data`.
    program = []
    for call in calls:
        name, argument = (call, None) if isinstance(call, str) else call
        if (number := _CALLS[name][column]) is not None:
            tail = (
                [] if argument is None else [(load, 0, 0, 24), (skip_unless_equal, 0, 1, argument)]
            )
            tail.append((answer, 0, 0, 0x0005_0000 | code))
            program += [(load, 0, 0, 0), (skip_unless_equal, 0, len(tail), number), *tail]
    program.append((answer, 0, 0, 0x7FFF_0000))  # Allow.
    packed = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]
    libc.syscall.argtypes = [ctypes.c_long, ctypes.c_ulong, ctypes.c_ulong, ctypes.c_char_p]
    no_new_privileges, seccomp, as_filter, on_all_threads = 38, (317, 277)[column], 1, 1
    header = struct.pack("HP", len(program), ctypes.addressof(packed))
    libc.prctl(no_new_privileges, 1, 0, 0, 0)
    if libc.syscall(seccomp, as_filter, on_all_threads, header):
        raise OSError(ctypes.get_errno(), "could not install a seccomp filter")


def weaken():
    """Like a network mount at its poorest: no links, locks, `fallocate` or flags for `rename`."""
    refuse([*LINKS, *LOCKS, "fallocate"], errno.EOPNOTSUPP)
    refuse(["renameat2"], errno.EINVAL)
    warnings.filterwarnings("ignore", "file locks do not work")


class Ext4Image:
    """A small file system in a new file, whose power can be cut."""

    # Without the habits by which ext4 covers for a program that forgets to sync.
    OPTIONS = "loop,noauto_da_alloc,data=writeback,commit=600"

    def __init__(self, folder):
        self.file = (folder / "disk.img").resolve()
        self.root = (folder / "disk").resolve()
        if os.geteuid() != 0 or not shutil.which("mkfs.ext4"):
            pytest.skip("power cuts need root, and mkfs.ext4 from e2fsprogs")
        self.root.mkdir()
        with open(self.file, "xb") as file:
            file.truncate(256 << 20)
        eager = "lazy_itable_init=0,lazy_journal_init=0"
        subprocess.run(["mkfs.ext4", "-q", "-b4096", "-N2048", "-E", eager, self.file], check=True)
        if problem := self._mount():
            pytest.skip(f"power cuts need a loop device: {problem}")

    def _mount(self):
        command = ["mount", "-t", "ext4", "-o", self.OPTIONS, self.file, self.root]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode and done.stderr

    def _check_is_ours(self, descriptor):
        """By its device, that device's backing file, and the mount that it was opened through."""
        device = os.fstat(descriptor).st_dev
        number = f"{os.major(device)}:{os.minor(device)}"
        backing = Path(f"/sys/dev/block/{number}/loop/backing_file")
        if not backing.exists():
            raise RuntimeError(f"{self.root} is on {number}, which is no loop device")
        if backing.read_text().rstrip("\n") != str(self.file):
            raise RuntimeError(f"{self.root} is not backed by {self.file}")
        details = Path(f"/proc/self/fdinfo/{descriptor}").read_text().split()
        mounts = map(str.split, Path("/proc/self/mountinfo").read_text().splitlines())
        (mount,) = [each for each in mounts if each[0] == details[details.index("mnt_id:") + 1]]
        point = re.sub(r"\\([0-7]{3})", lambda escape: chr(int(escape[1], 8)), mount[4])
        if (mount[2], point, mount[mount.index("-") + 1]) != (number, str(self.root), "ext4"):
            raise RuntimeError(f"{self.root} is not where {self.file} is mounted")

    def cut_power(self):
        """Stops all writing at once, and drops the journal's open transaction."""
        shutdown, without_journal_flush = 0x8004_587D, 2
        descriptor = os.open(self.root, os.O_RDONLY | os.O_DIRECTORY)
        try:
            self._check_is_ours(descriptor)  # The call would stop whatever file system this is.
            fcntl.ioctl(descriptor, shutdown, struct.pack("I", without_journal_flush))
        finally:
            os.close(descriptor)

    def overwrite_free_blocks(self, name, spare_mib):
        """With no sync. Running out of them would force the journal to commit."""
        free = os.statvfs(self.root)
        filler = os.open(self.root / name, os.O_CREAT | os.O_WRONLY | os.O_DIRECT)
        try:
            for _ in range((free.f_bavail * free.f_frsize >> 20) - spare_mib):
                os.write(filler, mmap.mmap(-1, 1 << 20))
        finally:
            os.close(filler)

    def reboot(self):
        subprocess.run(["umount", self.root], check=True)
        problem = self._mount()
        assert not problem

    def remove(self):
        subprocess.run(["umount", "--lazy", self.root], check=True)
        self.file.unlink()
