"""Reads and sets the state of NumPy's global generator, ten times as fast as NumPy does.

Without workers that is done for every batch, and NumPy's `get_state` and `set_state` would take
half of all the time that a `Batches` adds. The state has two parts:

- The Mersenne Twister's words and position, which are copied from the address that NumPy publishes.
- Perhaps a normal number, left over from the last pair. It shows as a draw that moves nothing.
"""

import ctypes
import functools
import struct
from typing import Any, NamedTuple

import numpy as np

_GLOBAL: Any = np.random  # Its type stubs lack the functions for the bit generator.
_TWISTER = struct.Struct("624Ii")


class _State(NamedTuple):
    bit_generator: Any  # This keeps the memory alive.
    address: int
    twister: bytes
    left_over: float | None


@functools.cache
def _has_known_layout() -> bool:
    if not hasattr(np.random, "get_bit_generator"):  # It came with NumPy 1.24.
        return False
    sample = np.random.MT19937(1)
    told = sample.state["state"]
    found = _TWISTER.unpack(ctypes.string_at(sample.ctypes.state_address, _TWISTER.size))
    return found == (*told["key"].tolist(), told["pos"])


def get_state() -> Any:
    bit_generator: Any = _GLOBAL.get_bit_generator() if _has_known_layout() else None
    if type(bit_generator) is not np.random.MT19937:
        return np.random.get_state(legacy=False)
    address = bit_generator.ctypes.state_address
    twister = ctypes.string_at(address, _TWISTER.size)
    normal = np.random.standard_normal()
    was_left_over = ctypes.string_at(address, _TWISTER.size) == twister
    state = _State(bit_generator, address, twister, normal if was_left_over else None)
    set_state(state)  # This undoes the draw.
    return state


def set_state(state: Any) -> None:
    if not isinstance(state, _State):
        np.random.set_state(state)
        return
    _GLOBAL.set_bit_generator(state.bit_generator)  # This drops a left-over number.
    if state.left_over is None:
        ctypes.memmove(state.address, state.twister, _TWISTER.size)
    else:
        *words, position = _TWISTER.unpack(state.twister)
        _GLOBAL.set_state(("MT19937", words, position, 1, state.left_over))
