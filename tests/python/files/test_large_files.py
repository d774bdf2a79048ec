"""Sizes and counts at which a field of 16, 31 or 32 bits overflows, against stock torch."""

import zipfile

import pytest
import safetensors
import torch

import waypost
from support import data_offset, flip

GIB = 1 << 30
pytestmark = pytest.mark.timeout(1200)


@pytest.fixture
def path(path):
    yield path
    for each in path.parent.iterdir():  # pytest would keep the gigabytes of its last three runs.
        each.unlink()


def state_of(size):
    """The period is a prime, so bytes that are read from a wrapped offset differ."""
    large = torch.arange(251, dtype=torch.uint8).repeat(size // 251 + 1)[:size]
    return {"before": torch.arange(3), "large": large, "after": torch.arange(5.0), "note": "end"}


def assert_exact(loaded, state):
    assert list(loaded) == list(state)
    for name, value in state.items():
        same = loaded[name] == value if name == "note" else torch.equal(loaded[name], value)
        assert same, name


def assert_every_reader_is_exact(path, state):
    assert waypost.verify(path) == waypost.Report(checksummed=True, problems=[])
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() is None
    for load in (waypost.load, torch.load):
        for mmap in (False, True):
            assert_exact(load(path, mmap=mmap), state)


SIZES = {
    "1 MiB": 1 << 20,  # Keeps the test itself working where the others are skipped.
    "file under 2 GiB": 2 * GIB - 8192,
    "2 GiB - 1": 2 * GIB - 1,
    "2 GiB + 1": 2 * GIB + 1,
    "file under 4 GiB": 4 * GIB - 8192,
    "4 GiB - 2": 4 * GIB - 2,  # Its size fits in 32 bits, and the next offset does not.
    "4 GiB - 1": 4 * GIB - 1,  # The value by which zip says that a size does not fit.
    "4 GiB + 4001": 4 * GIB + 4001,
}


def sizes(*names):
    marks = {name: [pytest.mark.slow] * (SIZES[name] > GIB) for name in names}
    return pytest.mark.parametrize(
        "size", [pytest.param(SIZES[name], id=name, marks=marks[name]) for name in names]
    )


@sizes(*SIZES)
def test_a_large_tensor_and_what_follows_it_pass_torch(path, size):
    state = state_of(size)
    waypost.save(state, path)
    assert_every_reader_is_exact(path, state)


@sizes("1 MiB", "4 GiB + 4001")
def test_a_large_background_save_is_exact_and_checked_to_its_last_byte(path, size):
    state = state_of(size)
    waypost.save_async(state, path).wait()
    assert_exact(torch.load(path, mmap=True), state)
    flip(path, data_offset(path, "data/1") + size - 1)
    assert waypost.verify(path).problems == ["tensor 'large' does not match its checksum"]


@sizes("1 MiB", "4 GiB + 4001")
def test_a_large_file_of_torchs_loads(path, size):
    state = state_of(size)
    torch.save(state, path)
    assert_exact(waypost.load(path), state)


@sizes("1 MiB", "4 GiB + 4001")
def test_a_large_safetensors_file_passes_the_stock_library(path, size):
    state, path = state_of(size), path.with_suffix(".safetensors")
    del state["note"]
    waypost.save(state, path)
    assert_exact(waypost.load(path), state)
    with safetensors.safe_open(path, "pt") as file:
        assert_exact({name: file.get_tensor(name) for name in state}, state)


@pytest.mark.parametrize(
    "records",
    [*(pytest.param(edge, marks=pytest.mark.slow) for edge in (65_535, 65_536)), 66_000],
)
def test_more_tensors_than_a_plain_zip_can_count_pass_torch(path, records):
    def count_records():
        with zipfile.ZipFile(path) as archive:
            return len(archive.namelist())

    waypost.save([], path)
    count = records - count_records()
    waypost.save(list(torch.arange(count).unbind()), path)
    assert count_records() == records
    for load in (waypost.load, torch.load):
        assert [each.item() for each in load(path)] == list(range(count))
