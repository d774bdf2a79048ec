"""Whatever uses a file waits for its background save, however the path is spelled."""

import os
import subprocess

import pytest
import torch

import waypost
from waypost import _core

SPELLINGS = ["link/x.pt", "real/deep/../x.pt", "inner/../x.pt", "./real//x.pt", "mounted/x.pt"]


@pytest.fixture
def spelling(request, tmp_path, monkeypatch):
    """Another path to `real/x.pt`."""
    monkeypatch.chdir(tmp_path)
    os.makedirs("real/deep")
    for link, target in [
        ("link", "real"),
        ("inner", "real/deep"),
        ("alias.pt", "link/x.pt"),
        ("chain.pt", tmp_path / "alias.pt"),
    ]:
        os.symlink(target, link)
    if not request.param.startswith("mounted"):
        yield request.param
        return
    os.mkdir("mounted")
    if subprocess.run(["mount", "--bind", "real", "mounted"], capture_output=True).returncode:
        pytest.skip("cannot mount here")
    yield request.param
    subprocess.run(["umount", "--lazy", tmp_path / "mounted"], check=True)


def save_slowly(path):
    return waypost.save_async({"v": "old", "t": torch.zeros(10_000_000)}, path)


@pytest.mark.parametrize("spelling", [*SPELLINGS, "real/new/../x.pt"], indirect=True)
def test_a_later_save_wins(spelling):
    older = save_slowly("real/x.pt")
    waypost.save({"v": "new"}, spelling)
    older.wait()
    assert waypost.load("real/x.pt") == {"v": "new"}


@pytest.mark.parametrize("spelling", [*SPELLINGS, "alias.pt", "chain.pt"], indirect=True)
def test_a_reader_waits_for_the_save(spelling):
    save_slowly("real/x.pt")
    assert waypost.load(spelling, keys=["v"]) == {"v": "old"}
    pending = save_slowly("link/x.pt")
    assert waypost.verify(spelling).ok and pending.done()


@pytest.mark.parametrize("spelling", ["link/x.pt"], indirect=True)
def test_a_save_outlives_an_earlier_removal_of_its_folder(spelling, tmp_path):
    save_slowly("other.pt")
    _core.remove_after_saves(tmp_path / "real" / "deep")
    waypost.save({"v": "new"}, "link/deep/x.pt")
    _core.finish_file_saves()
    assert waypost.load("real/deep/x.pt") == {"v": "new"}


def test_a_loop_of_links_is_an_error_while_a_save_is_pending(tmp_path):
    os.symlink("loop.pt", tmp_path / "loop.pt")
    pending = save_slowly(tmp_path / "x.pt")
    with pytest.raises(OSError, match="symbolic links"):
        waypost.load(tmp_path / "loop.pt")
    pending.wait()
