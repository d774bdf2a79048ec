"""Small files that ask for much. Each would run out of stack, memory or the test's time."""

import io
import pickle
import struct
import zipfile

import pytest
import torch

import waypost
from support import rezip


def zipped(body, **records):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in {"data.pkl": b"\x80\x02" + body + b".", **records}.items():
            archive.writestr(f"archive/{name}", data)
    return io.BytesIO(file.getvalue())


def text(value):
    return b"X" + struct.pack("<I", len(value)) + value


def tensor(shape, strides, offset=0):
    def numbers(values):
        return b"(" + b"".join(pickle.dumps(each, 2)[2:-1] for each in values) + b"t"

    storage = (
        b"(" + text(b"storage") + b"ctorch\nFloatStorage\n" + text(b"0") + text(b"cpu") + b"K\1tQ"
    )
    geometry = pickle.dumps(offset, 2)[2:-1] + numbers(shape) + numbers(strides)
    body = b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + geometry + b"\x89NtR"
    return zipped(body, **{"data/0": struct.pack("<f", 7)})


DOUBLING = b"K\1" + b"2\x86" * 200  # A tuple of 2**200 items, in 400 bytes.
TOO_MUCH = {
    "nested lists": lambda: zipped(b"]" * 500_000 + b"a" * 499_999),
    "nested tuples": lambda: zipped(b"N" + b"\x85" * 500_000),
    "nested calls": lambda: zipped(b"ca\nb\n" + b")R" * 500_000),
    "key to hash": lambda: zipped(b"}" + DOUBLING + b"Ns"),
    "member to hash": lambda: zipped(b"cbuiltins\nset\n]" + DOUBLING + b"a\x85R"),
    "repeated copies": lambda: zipped(
        b"c_codecs\nencode\nq\0"
        + text(b"x" * 10**6)
        + text(b"latin1")
        + b"\x86q\1]("
        + b"h\0h\1R" * 10**5
        + b"e"
    ),
    "digits": lambda: zipped(b"L" + b"9" * 10**6 + b"L\n"),
    "dimensions": lambda: tensor([1] * 65, [1] * 65),
    "nested JSON": lambda: io.BytesIO(struct.pack("<Q", 10**6 + 5) + b'{"a":' + b"[" * 10**6),
}


@pytest.mark.parametrize("make", TOO_MUCH.values(), ids=TOO_MUCH)
def test_past_a_limit_is_a_limit_error(make):
    with pytest.raises(waypost.LimitError):
        waypost.load(make(), unknown="opaque")


IMPOSSIBLE = {
    "past the storage": lambda: tensor([2], [1]),
    "offset": lambda: tensor([1], [1], offset=1),
    "negative stride": lambda: tensor([2], [-1], offset=1),
    "overflow": lambda: tensor([2**62, 2**62], [2**62, 4]),
    "long string": lambda: zipped(b"\x8d" + struct.pack("<Q", 2**62)),
    "far memo": lambda: zipped(b"Nr\xff\xff\xff\xff"),
}


@pytest.mark.parametrize("make", IMPOSSIBLE.values(), ids=IMPOSSIBLE)
def test_impossible_sizes_are_damage(make):
    with pytest.raises(waypost.DamagedError):
        waypost.load(make())


def test_a_record_shorter_than_its_tensor_is_damage(path, tmp_path):
    torch.save({"weight": torch.ones(4)}, tmp_path / "whole.pt")
    rezip(
        tmp_path / "whole.pt",
        path,
        lambda name, data: data[:8] if name.endswith("data/0") else data,
    )
    with pytest.raises(waypost.DamagedError, match="tensor 'weight'"):
        waypost.load(path)


def test_shared_references_cost_their_size_in_the_file(path):
    value = waypost.load(zipped(DOUBLING))
    assert value[0] is value[1]
    waypost.save(value, path)
    assert path.stat().st_size < 10_000


def test_a_stride_0_tensor_costs_its_storage(path):
    huge = waypost.load(tensor([2**25, 2**25], [0, 0]))
    assert huge[-1, -1] == 7
    waypost.save(huge, path)
    assert path.stat().st_size < 10_000 and torch.load(path).shape == huge.shape
