"""Files written by many versions of torch and by public projects read as real torch reads them."""

import hashlib
import json
from collections import deque
from collections.abc import Mapping

import numpy as np
import pytest
import torch

import waypost
from support import SAMPLES, cli, raw_bytes

EXPECTED = sorted((SAMPLES / "corpus").rglob("*.expected.json"))
pytestmark = [
    pytest.mark.skipif(not EXPECTED, reason="no sample files; set WAYPOST_SAMPLES"),
    pytest.mark.filterwarnings("ignore::UserWarning"),
]


def child(value, item):
    if isinstance(value, waypost.Opaque):
        parts = [part for part in (value.items, value.state, value.args) if part is not None]
        for part in parts[:-1]:
            try:
                return child(part, item)
            except (LookupError, TypeError, StopIteration):
                pass
        return child(parts[-1], item)
    if isinstance(item, dict):
        return next(each for key, each in value.items() if repr(key) == item["repr"])
    return value[item] if isinstance(value, Mapping | list | tuple | deque) else vars(value)[item]


def follow(value, path):
    for item in path:
        value = child(value, item)
    return value


def check(value, expected):
    for entry in expected["tensors"] + expected.get("object_tensors", []):
        tensor = follow(value, entry["path"])
        tensor = torch.tensor(tensor) if isinstance(tensor, np.ndarray) else tensor
        facts = (str(tensor.dtype).removeprefix("torch."), list(tensor.shape))
        assert facts == (entry["dtype"].removeprefix("torch."), entry["shape"]), entry["path"]
        if entry.get("sha256"):
            plain = tensor.int_repr() if tensor.is_quantized else tensor.to_dense()
            assert hashlib.sha256(raw_bytes(plain)).hexdigest() == entry["sha256"], entry["path"]
    for entry in expected["scalars"]:
        assert repr(follow(value, entry["path"])) == entry["repr"], entry["path"]


@pytest.mark.parametrize(
    "facts", EXPECTED, ids=lambda path: f"{path.parent.name}/{path.name[:-14]}"
)
def test_a_sample_matches_its_expected_values_and_saves_again(facts, path):
    sample = facts.with_name(facts.name.removesuffix(".expected.json"))
    expected = json.loads(facts.read_text())
    if not all(
        hasattr(torch, each["dtype"].removeprefix("torch.")) for each in expected["tensors"]
    ):
        pytest.skip("this torch lacks one of the dtypes")
    for mmap in (True, False):
        value = waypost.load(sample, "cpu", unknown="opaque", mmap=mmap)
        check(value, expected)
    if any("float4" in entry["dtype"] for entry in expected["tensors"]):
        with pytest.raises(waypost.Error, match="NumPy has no"):
            waypost.load(sample, framework="numpy")
    else:
        waypost.load(sample, framework="numpy", unknown="opaque")
    assert waypost.verify(sample).ok
    cli("verify", sample)

    waypost.save(value, path)
    check(waypost.load(path, unknown="opaque"), expected)
