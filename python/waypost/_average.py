"""The mean of several checkpoints."""

import os
from collections.abc import Iterable
from typing import Any, Literal

from waypost import _core
from waypost._arguments import PathLike, check_choice, to_path
from waypost._checkpoint import Checkpoint
from waypost._codec.decode import Decoding, decode, has_torch
from waypost._codec.safety import allowed_classes
from waypost._errors import relaying


@relaying
def average(
    paths: Iterable[PathLike | Checkpoint],
    key: str | None = None,
    *,
    keep_rest: bool = False,
    allow: Iterable[Any] = (),
    unknown: Literal["error", "opaque"] = "error",
) -> Any:
    """Returns the mean of the floating and complex tensors, each in its own dtype, on the CPU.

    Integers, booleans and all that is no tensor come from the newest input: the last committed
    if all are of one run, and otherwise the last named. Tied tensors stay tied.

    Args:
        paths: Files, or the checkpoints of a run.
        key: A dotted path, such as "model". Only that part is averaged and returned.
        keep_rest: Returns the whole of the newest input, with the mean in place of `key`.
        allow: As in `load`.
        unknown: As in `load`.

    Raises:
        MismatchError: A tensor is missing from an input, or has another dtype or shape there.
    """
    if isinstance(paths, str | bytes | os.PathLike) or not isinstance(paths, Iterable):
        raise TypeError(f"paths must be a list of checkpoints, not {paths!r}")
    if key is not None and not isinstance(key, str):
        raise TypeError(f"key must be a dotted path such as 'model', not {key!r}")
    check_choice(unknown, "unknown", "error", "opaque")
    files = [to_path(path, "a file to average") for path in paths]
    how = Decoding(
        allowed_classes(allow), unknown == "opaque", use_torch=has_torch(), map_location="cpu"
    )
    return decode(_core.Loader.from_average(files, key, bool(keep_rest)), how)
