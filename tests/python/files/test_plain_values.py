"""A plain value is saved without a pickle in between, and must give the very same file."""

import io
import pickle
import random
from collections import OrderedDict
from types import SimpleNamespace

import pytest
import torch

import waypost
from waypost._codec import encode


class OwnPickler(pickle.Pickler):
    """Any pickler but the stock one takes the long way."""


def saved(value, pickler=pickle.Pickler):
    file = io.BytesIO()
    waypost.save(value, file, SimpleNamespace(Pickler=pickler))
    return file.getvalue()


def random_value(draw, earlier, depth=0):
    base = torch.arange(24.0).reshape(2, 3, 4)
    leaves = [
        lambda: draw.choice([None, True, 0, -1, 2**40, -0.0, float("inf"), "", "naïve"]),
        lambda: f"text {draw.random()}",
        lambda: base.to(draw.choice([torch.bfloat16, torch.int8, torch.bool, torch.complex64])),
        lambda: draw.choice(
            [base[1], base[:, 1], base.mT, base[:0], base[0, 0, 0], base.expand(2, -1, -1, -1)]
        ),
        lambda: torch.nn.Parameter(base, requires_grad=draw.random() < 0.5),
        lambda: (base * 1j).conj(),
        lambda: torch._neg_view(base),
        lambda: draw.choice(earlier),
    ]
    if depth == 4 or (depth and draw.random() < 0.5):
        value = draw.choice(leaves)()
    else:
        items = [random_value(draw, earlier, depth + 1) for _ in range(draw.randrange(5))]
        keys = draw.sample(["a", "b", 1, 2.5, None, f"key {draw.random()}"], len(items))
        ordered = OrderedDict(zip(keys, items, strict=True))
        if keys and draw.random() < 0.5:
            ordered.move_to_end(keys[0])
            ordered._metadata = {"version": 1}
        value = draw.choice([items, tuple(items), dict(ordered), ordered])
    earlier.append(value)
    return value


@pytest.mark.parametrize("seed", range(4))
def test_both_ways_give_the_same_bytes(seed, monkeypatch):
    draw = random.Random(seed)
    values = [random_value(draw, [0]) for _ in range(50)]
    expected = [saved(each, OwnPickler) for each in values]
    monkeypatch.delattr(encode, "_encode")  # None of these may need the pickler.
    assert [saved(each) for each in values] == expected


def cyclic():
    value = [torch.ones(2)]
    value += [value, value]
    return value


def with_attribute():
    tensor = torch.ones(2)
    tensor.note = "kept"
    return tensor


@pytest.mark.parametrize(
    "odd",
    [cyclic(), 2**70, "\udc80", b"bytes", {(1, 2): 3}, torch.eye(2).to_sparse(), with_attribute()],
    ids=["cycle", "large", "surrogate", "bytes", "key", "sparse", "attribute"],
)
def test_what_is_not_plain_goes_to_the_pickler(odd):
    value = {"before": torch.zeros(3), "odd": odd}
    assert saved(value) == saved(value, OwnPickler)
