"""Seeds random generators for one piece of work, and then gives them their own states back."""

import contextlib
import functools
import hashlib
import importlib.util
import random
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

_SEED_LIMIT = 2**63 - 1


class Generator(NamedTuple):
    """A generator of Python, NumPy or torch, behind one set of functions."""

    get_state: Callable[[], Any]
    set_state: Callable[[Any], object]
    seed: Callable[[int], object]
    draw_seed: Callable[[], int]


def _of_python(source: Any) -> Generator:
    return Generator(source.getstate, source.setstate, source.seed, lambda: source.getrandbits(63))


def _of_torch(source: torch.Generator) -> Generator:
    def draw_seed() -> int:
        return int(torch.randint(_SEED_LIMIT, (), generator=source, device=source.device))

    return Generator(source.get_state, source.set_state, source.manual_seed, draw_seed)


def _of_random_state(source: Any) -> Generator:
    return Generator(
        lambda: source.get_state(legacy=False),
        source.set_state,
        lambda seed: source.seed(seed % 2**32),
        lambda: int(source.randint(_SEED_LIMIT, dtype="int64")),
    )


def _of_bit_generator(source: Any) -> Generator:
    return Generator(
        lambda: source.state,
        lambda state: setattr(source, "state", state),
        lambda seed: setattr(source, "state", type(source)(seed).state),
        lambda: int(source.random_raw()) % _SEED_LIMIT,
    )


def as_generator(obj: object) -> Generator | None:
    """Returns None if the object is no random generator that can be seeded."""
    if isinstance(obj, torch.Generator):
        return _of_torch(obj)
    if isinstance(obj, random.Random) and not isinstance(obj, random.SystemRandom):
        return _of_python(obj)
    if (numpy_random := sys.modules.get("numpy.random")) is not None:
        if isinstance(obj, numpy_random.RandomState):
            return _of_random_state(obj)
        if isinstance(obj, numpy_random.Generator):
            return _of_bit_generator(obj.bit_generator)
    return None


@functools.cache
def global_generators() -> tuple[Generator, ...]:
    """Those of torch on the CPU, of Python, and of NumPy if it is installed."""
    found = (_of_torch(torch.default_generator), _of_python(random))
    if importlib.util.find_spec("numpy") is None:
        return found
    from waypost._batches.numpy_state import get_state, set_state

    numpy = _of_random_state(importlib.import_module("numpy.random"))
    return (*found, numpy._replace(get_state=get_state, set_state=set_state))


def derive_seeds(count: int, key: tuple[int | str, ...]) -> tuple[int, ...]:
    """Seeds that depend only on the key. Every exact resume relies on this never changing."""
    return struct.unpack(f"<{count}Q", hashlib.shake_128(repr(key).encode()).digest(8 * count))


def seed_all(generators: Sequence[Generator], *key: int | str) -> None:
    """Each gets another seed, since torch and NumPy would make the same numbers from one."""
    for generator, seed in zip(generators, derive_seeds(len(generators), key), strict=True):
        generator.seed(seed)


def get_states(generators: Sequence[Generator]) -> list[Any]:
    return [generator.get_state() for generator in generators]


def set_states(generators: Sequence[Generator], states: Sequence[Any]) -> None:
    for generator, state in zip(generators, states, strict=True):
        generator.set_state(state)


@contextlib.contextmanager
def preserved(generators: Sequence[Generator]) -> Iterator[None]:
    """Undoes all that the block does to the generators."""
    states = get_states(generators)
    try:
        yield
    finally:
        set_states(generators, states)
