"""Nothing damaged loads silently."""

import io
import os

import pytest
import torch

import waypost
from support import assert_same, damage, data_offset, flip, needs_torch, rezip

STATE = {
    "model": {"weight": torch.arange(6.0), "empty": torch.zeros(0)},
    "bias": torch.ones(3),
    "step": 7,
}


def saved_bytes(save):
    file = io.BytesIO()
    save(STATE, file)
    return file.getvalue()


def changed(data, offset, mask):
    return io.BytesIO(data[:offset] + bytes([data[offset] ^ mask]) + data[offset + 1 :])


@pytest.mark.parametrize("mask", [0x01, 0x80, 0xFF])
def test_every_flipped_byte_of_our_file_is_refused(mask):
    data = saved_bytes(waypost.save)
    for offset in range(len(data)):
        with pytest.raises(waypost.DamagedError, match="tensor|record"):
            waypost.load(changed(data, offset, mask))


@pytest.mark.parametrize("mask", [0x01, 0xFF])
def test_no_flipped_byte_of_torchs_file_loads_as_wrong_values(mask):
    data = saved_bytes(torch.save)
    for offset in range(len(data)):
        try:
            loaded = waypost.load(changed(data, offset, mask))
        except waypost.DamagedError:
            continue
        assert_same(loaded, STATE, f"byte {offset}")


@pytest.mark.parametrize("save", [waypost.save, torch.save])
def test_every_truncation_is_refused(save):
    data = saved_bytes(save)
    for size in range(len(data)):
        with pytest.raises(waypost.DamagedError):
            waypost.load(io.BytesIO(data[:size]))


@pytest.mark.parametrize("save", [waypost.save, torch.save])
@pytest.mark.parametrize("mmap", [False, True])
def test_a_changed_tensor_is_named(path, save, mmap):
    save(STATE, path)
    damage(path)
    with pytest.raises(waypost.DamagedError, match="file.pt.*tensor 'model.weight'"):
        waypost.load(path, mmap=mmap)
    report = waypost.verify(path)
    assert not report.ok and report.checksummed
    assert report.problems == ["tensor 'model.weight' does not match its checksum"]


def test_a_truncated_tensor_is_named(path):
    waypost.save(STATE, path)
    os.truncate(path, data_offset(path, "data/2") + 4)
    with pytest.raises(waypost.DamagedError, match="cut short.*tensor 'bias'"):
        waypost.load(path)
    assert "tensor 'bias'" in waypost.verify(path).problems[0]


def test_what_is_sound_can_be_salvaged(path):
    waypost.save(STATE, path)
    damage(path)
    assert_same(waypost.load(path, keys=["bias"]), {"bias": STATE["bias"]})
    assert not torch.equal(waypost.load(path, verify=False)["model"]["weight"], torch.arange(6.0))


def test_damage_is_found_in_any_chunk_whether_cached_or_not(path):
    waypost.save({"large": torch.randn(6_000_000)}, path)
    for offset in (5000, 2**22 - 1, 2**22, 2**23, 23_999_999):
        flip(path, offset)
        assert not waypost.verify(path).ok
        path.read_bytes()
        assert not waypost.verify(path).ok
        flip(path, offset)
        with open(path) as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        assert waypost.verify(path).ok


@pytest.mark.parametrize(
    "change",
    [
        lambda name, data: bytes(len(data)) if name.endswith("data/0") else data,
        lambda name, data: None if name.endswith("digest") else data,
    ],
)
def test_a_change_is_refused_even_with_fresh_zip_checksums(path, tmp_path, change):
    waypost.save(STATE, path)
    rezip(path, tmp_path / "edited.pt", change)
    with pytest.raises(waypost.DamagedError, match="changed, added or removed"):
        waypost.load(tmp_path / "edited.pt")


def test_bytes_after_the_end_are_refused(path):
    path.write_bytes(saved_bytes(waypost.save) + b"more")
    assert not waypost.verify(path).ok


@needs_torch("2.6")
def test_verify_says_when_a_file_has_no_checksums(path):
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(STATE, path)
    finally:
        torch.serialization.set_crc32_options(True)
    assert waypost.verify(path) == waypost.Report(checksummed=False, problems=[])
    assert_same(waypost.load(path), STATE)
