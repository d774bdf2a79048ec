"""Checksums by which a resume notices that a loader gives other batches than it did."""

import itertools
import operator
import zlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch

_CHECKED_INDICES = 4
_CHECKED_ITEMS = 64  # Of each container.
_CHECKED_VALUES = 1024  # Of each array.
_MOST_LEVELS = 4


def _plain(indices: Any) -> Any:
    """The first few indices, without any whose text could differ in another process."""
    if type(indices) in (int, str):
        return indices
    if isinstance(indices, list | tuple | range) or getattr(indices, "ndim", 0) > 0:
        return [_plain(each) for each in indices[:_CHECKED_INDICES]]
    try:
        return operator.index(indices)
    except TypeError:
        return None


def checksum_of_indices(indices: Any) -> int:
    return zlib.crc32(ascii(_plain(indices)).encode())


def _leaves(batch: Any, level: int = 0) -> Iterator[Any]:
    if not isinstance(batch, Mapping | list | tuple):
        yield batch
    elif level < _MOST_LEVELS:
        # The order of a dict's keys may come from a set, and then differs between processes.
        keys = sorted(batch, key=str) if isinstance(batch, Mapping) else range(len(batch))
        for key in itertools.islice(keys, _CHECKED_ITEMS):
            yield from _leaves(batch[key], level + 1)


def _numbers(value: Any) -> Any:
    """A sample of an array, or a number itself. Anything else gives None."""
    if type(value) is torch.Tensor:
        is_dense = value.layout is torch.strided
        is_dense = is_dense and not (value.is_nested or value.is_meta or value.is_quantized)
    else:
        is_dense = type(value).__name__ == "ndarray" and value.dtype.kind in "biuf"
    if not is_dense:
        return value if type(value) in (int, float) else None
    flat = value.reshape(-1)
    return flat[:: len(flat) // _CHECKED_VALUES + 1].tolist()


def checksum_of_batch(batch: Any) -> int:
    """Text counts only in a batch without numbers, since it may be a path that has moved."""
    leaves = list(_leaves(batch))
    sample = [each for each in map(_numbers, leaves) if each is not None]
    sample = sample or [each[:_CHECKED_VALUES] for each in leaves if type(each) in (str, bytes)]
    return zlib.crc32(ascii(sample).encode())
