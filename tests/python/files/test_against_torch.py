"""Seeded random values must load as torch itself loads them, whichever side wrote the file."""

import argparse
import collections
import io
import itertools
import os
import pickle
import random

import numpy as np
import pytest
import torch

import waypost
from support import raw_bytes

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*loading refuses", "ignore:TypedStorage is", "ignore:.*[sS]parse"
)

DTYPES = [
    getattr(torch, name)
    for name in [
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "complex64",
        "int8",
        "uint8",
        "int16",
        "int32",
        "int64",
        "bool",
    ]
]
SCALARS = [None, True, 0, -(2**40), 2**70, -0.0, float("inf"), 1j, "", "é\n", b"\0\xff", range(3)]
SCALARS += [torch.float16, torch.device("cpu"), torch.Size([2, 3]), bytearray(b"ab"), {1}]
Pair = collections.namedtuple("Pair", "first second")


class Marked(torch.Tensor):
    pass


class Maker:
    def __init__(self, seed):
        self.random, self.made = random.Random(seed), []
        self.numbers = np.random.default_rng(seed)

    def array(self):
        shape = [self.random.choice([0, 1, 2, 3, 30]) for _ in range(self.random.randrange(3))]
        return np.asarray(self.numbers.random(shape) * 100)

    def tensor(self):
        tensor = torch.from_numpy(self.array()).to(self.random.choice(DTYPES), copy=True)
        is_float = tensor.is_floating_point()
        forms = [
            lambda: tensor,
            lambda: tensor.t(),
            lambda: tensor.conj(),
            lambda: tensor.reshape(-1)[1::2],
            lambda: tensor.expand(2, *tensor.shape),
            lambda: [tensor, tensor.view(-1)[1:]],
            lambda: [tensor.storage(), tensor],
            lambda: tensor.requires_grad_(is_float),
            lambda: torch.nn.Parameter(tensor, is_float),
            lambda: tensor.as_subclass(Marked),
            lambda: tensor.to("meta"),
            lambda: tensor.float().to_sparse() if not tensor.is_complex() else tensor,
        ]
        return self.random.choice(forms)()

    def numpy_value(self):
        array = self.array().astype(self.random.choice(["f2", "f4", ">f8", "i1", "u4", "?", "U3"]))
        return self.random.choice([array, array.T, array.reshape(-1)[::-1], *array.flat[:1]])

    def value(self, depth=3, in_object=False):
        """Outside objects, NumPy values change their type on purpose, so there are none."""

        def some(inside=in_object):
            return [self.value(depth - 1, inside) for _ in range(self.random.randrange(1, 4))]

        forms = [self.tensor, self.tensor, lambda: self.random.choice(SCALARS)]
        forms += [self.numpy_value] * 2 * in_object
        forms += [lambda: self.random.choice(self.made)] * bool(self.made)
        forms += 2 * bool(depth) * [
            some,
            lambda: tuple(some()),
            lambda: dict(zip([1, "1", (1, None)], some(), strict=False)),
            lambda: collections.OrderedDict(zip("abc", some(), strict=False)),
            lambda: collections.deque(some(True), 5),
            lambda: argparse.Namespace(items=some(True)),
            lambda: Pair(some(True), 0),
        ]  # fmt: skip
        self.made.append(value := self.random.choice(forms)())
        return value


def dense_count(tensor):
    return 1 if 0 in tensor.stride() else tensor.numel()


def describe(root):
    """Plain data that shows types, bits, which objects are the same, and which memory is shared."""
    numbers, alive, memory = {}, [], []

    def visit(value):
        is_mutable = isinstance(value, list | dict | argparse.Namespace | torch.Tensor)
        if is_mutable and id(value) in numbers:
            return "again", numbers[id(value)]
        if is_mutable:
            numbers[id(value)] = len(numbers)
            alive.append(value)
        if isinstance(value, torch.Tensor):
            traits = value.dtype, value.shape, value.requires_grad, value.layout, value.device
            if value.is_meta or value.is_sparse:
                return type(value), traits, value.is_meta or raw_bytes(value.to_dense())
            if value.numel():
                memory.append(
                    range(
                        value.data_ptr(),
                        value.data_ptr() + value.element_size() * dense_count(value),
                    )
                )
            return type(value), traits, raw_bytes(value)
        if isinstance(value, torch.TypedStorage):
            memory.append(range(value.data_ptr(), value.data_ptr() + value.nbytes()))
            return (
                value.dtype,
                value.device,
                value.device.type == "cpu" and value.untyped().tolist(),
            )
        if isinstance(value, np.ndarray | np.generic):
            return type(value), value.dtype.name, value.shape, value.tolist()
        if isinstance(value, argparse.Namespace):
            return type(value), visit(vars(value))
        if isinstance(value, dict):
            return type(value), [(key, visit(item)) for key, item in value.items()]
        if isinstance(value, list | tuple | collections.deque):
            return type(value), [visit(item) for item in value]
        return type(value), repr(value)

    described = visit(root)
    pairs = itertools.combinations(memory, 2)
    return described, [max(a.start, b.start) < min(a.stop, b.stop) for a, b in pairs]


def through(save, load, value, saving):
    file = io.BytesIO()
    save(value, file, **saving)
    file.seek(0)
    return load(file, weights_only=False)


@pytest.mark.parametrize("first_seed", range(0, int(os.environ.get("WAYPOST_VALUES", 300)), 100))
def test_every_pairing_of_saver_and_loader_agrees_with_torch_alone(first_seed):
    for seed in range(first_seed, first_seed + 100):
        maker = Maker(seed)
        value = [maker.value() for _ in range(3)]
        saving = {
            "pickle_module": pickle,
            "pickle_protocol": maker.random.randrange(2, 6),
            "_use_new_zipfile_serialization": maker.random.random() < 0.7,
        }
        expected = through(torch.save, torch.load, value, saving)
        for save, load in [
            (torch.save, waypost.load),
            (waypost.save, torch.load),
            (waypost.save, waypost.load),
        ]:
            found = through(save, load, value, saving)
            assert describe(found) == describe(expected), (seed, save, load)
