"""A file that is replaced keeps its mode, group and owner."""

import contextlib
import os
import shutil
import stat
import struct
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import waypost
from support import cli
from waypost import compat

STATE = {"w": torch.ones(3)}
USER, GROUP, OTHER_USER = 4001, 4002, 4003
ACL = "system.posix_acl_access"

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give files away")


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def permissions_of(path):
    return mode_of(path), os.stat(path).st_uid, os.stat(path).st_gid


def by_command(command):
    def replace(path):
        source = path.with_name("source")
        waypost.save(STATE, source)
        output = [path] if command == "convert" else [source, "-o", path]
        cli(command, source, *output, "--force")

    return replace


def by_model_saver(state):
    return lambda path: compat.ModelSaver(1, path.parent, "{}.ckpt").on_epoch_end(state, 1)


def by_train_checkpoints(path):
    optimizer = SimpleNamespace(state_dict=dict)
    compat.TrainCheckpoints(path.parent).save(1, 0.5, torch.nn.Linear(1, 1), optimizer)


WAYS = {
    "save": lambda path: waypost.save(STATE, path),
    "save_async": lambda path: waypost.save_async(STATE, path).wait(),
    "convert": by_command("convert"),
    "average": by_command("average"),
    "ModelSaver": by_model_saver(torch.nn.Linear(1, 1)),
    "state.save": by_model_saver(SimpleNamespace(save=lambda to, _: torch.save(STATE, to))),
    "TrainCheckpoints": by_train_checkpoints,
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_of_replacing_a_file_keeps_its_permissions(tmp_path, way):
    path = tmp_path / "1.ckpt"
    WAYS[way](path)
    assert mode_of(path) == 0o644
    if os.geteuid() == 0:
        os.chown(path, USER, GROUP)
    for mode in (0o600, 0o664, 0o440):
        path.chmod(mode)
        before, inode = permissions_of(path), path.stat().st_ino
        WAYS[way](path)
        assert permissions_of(path) == before and path.stat().st_ino != inode


def test_a_link_passes_on_the_mode_of_the_file_that_it_leads_to(path, tmp_path):
    waypost.save(STATE, path)
    path.chmod(0o600)
    for name, target, mode in [("link", path, 0o600), ("dangling", tmp_path / "gone", 0o644)]:
        (tmp_path / name).symlink_to(target)
        waypost.save(STATE, tmp_path / name)
        assert mode_of(tmp_path / name) == mode


def test_a_states_own_save_finds_a_private_file_which_stays_if_it_writes_nothing(tmp_path):
    path = tmp_path / "1.ckpt"
    WAYS["state.save"](path)
    path.chmod(0o600)
    modes, inode = [], path.stat().st_ino
    by_model_saver(SimpleNamespace(save=lambda to, _: modes.append(mode_of(to))))(path)
    assert modes == [0o600] and path.stat().st_ino == inode and waypost.verify(path).ok


@contextlib.contextmanager
def acting_as(user, groups):
    before = os.getgroups(), os.getegid()
    os.setgroups(groups)
    os.setegid(user)
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)
        os.setgroups(before[0])
        os.setegid(before[1])


@needs_root
@pytest.mark.parametrize(
    ("groups", "old", "new"),
    [
        ([GROUP], 0o660, (0o660, USER, GROUP)),
        ([], 0o660, (0o600, USER, USER)),
        ([], 0o664, (0o644, USER, USER)),
        ([], 0o604, (0o600, USER, USER)),
    ],
)
def test_another_users_file_is_replaced_without_letting_anyone_in(groups, old, new):
    with tempfile.TemporaryDirectory() as folder:  # Only root may enter pytest's own folders.
        os.chmod(folder, 0o777)
        path = Path(folder, "file.pt")
        waypost.save(STATE, path)
        os.chown(path, OTHER_USER, GROUP)
        path.chmod(old)
        with acting_as(USER, groups):
            waypost.save(STATE, path)
        assert permissions_of(path) == new


def let_one_user_read(path, attribute):
    """As `setfacl -m u:USER:r` does to a private file."""
    entries = [(0x01, 6, -1), (0x02, 4, USER), (0x04, 0, -1), (0x10, 4, -1), (0x20, 0, -1)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    try:
        os.setxattr(path, attribute, acl)
    except OSError:
        pytest.skip("needs a file system with access control lists")
    return acl


def test_an_access_control_list_is_kept(path):
    waypost.save(STATE, path)
    acl = let_one_user_read(path, ACL)
    waypost.save(STATE, path)
    assert os.getxattr(path, ACL) == acl


def test_the_folders_default_list_lets_nobody_new_in(path, tmp_path):
    waypost.save(STATE, path)
    path.chmod(0o640)
    let_one_user_read(tmp_path, "system.posix_acl_default")
    waypost.save(STATE, path)
    assert ACL not in os.listxattr(path) and mode_of(path) == 0o640


@needs_root
def test_a_file_system_that_refuses_chmod_and_chown_takes_the_save(tmp_path):
    disk, mounted = tmp_path / "disk", tmp_path / "mounted"
    disk.mkdir()
    mounted.mkdir()
    waypost.save({"step": 1}, disk / "file.pt")
    os.chown(disk / "file.pt", USER, GROUP)
    (disk / "file.pt").chmod(0o640)
    command = ["bindfs", "--chmod-deny", "--chown-deny", "--chgrp-deny", disk, mounted]
    if not shutil.which("bindfs") or subprocess.run(command, capture_output=True).returncode != 0:
        pytest.skip("needs bindfs and FUSE")
    try:
        waypost.save({"step": 2}, mounted / "file.pt")
    finally:
        subprocess.run(["umount", mounted], check=True)
    assert waypost.load(disk / "file.pt") == {"step": 2} and mode_of(disk / "file.pt") == 0o600
