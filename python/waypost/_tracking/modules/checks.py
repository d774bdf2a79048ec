"""Says how a file's state fails to fit a model. All names here are bare."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any, NoReturn

import torch

from waypost._devices.memory import lacks_memory
from waypost._devices.seam import has_address
from waypost._errors import some
from waypost._tracking.base import Restoring
from waypost._tracking.modules.undoing import has_shape
from waypost._tracking.selection import covering

_MOST_SINGLE_KEYS = 8  # Beyond this, advice names the modules that hold the keys.

Reshaped = tuple[str, tuple[int, ...], tuple[int, ...]]  # A name, the file's shape, the model's.


def is_plain(value: Any) -> bool:
    """Whether copying to or from the value, shapes being equal, is sure to work."""
    return (
        type(value) in (torch.Tensor, torch.nn.Parameter)
        and value.layout == torch.strided
        and not value.is_quantized
        and not value.is_inference()
        and (0 not in value.stride() or not has_address(value))
    )


def find_reshaped(pairs: Iterable[tuple[str, Any, Any]]) -> list[Reshaped]:
    """Takes names with their saved and live values. torch loads one number into a scalar."""
    return [
        (key, tuple(saved.shape), tuple(live.shape))
        for key, saved, live in pairs
        if has_shape(saved) and has_shape(live) and saved.shape != live.shape
        if (saved.shape, live.shape) != ((1,), ())
    ]


class Checks:
    def __init__(
        self, path: str, restoring: Restoring, saved: Collection[str], live: Collection[str]
    ) -> None:
        """`saved` and `live` are all the keys of the file's state and of the model's."""
        self._path, self._restoring, self._saved, self._live = path, restoring, saved, live

    def keys(
        self, offered: int, missing: list[str], unexpected: list[str], accepted: bool = False
    ) -> None:
        """`offered` counts the file's selected keys. If the model `accepted` them, this warns."""
        path, restoring = self._path, self._restoring
        if len(unexpected) >= offered and (missing or unexpected):
            restoring.refuse(
                path,
                f"no key matches: the file has {some(self._saved)}, "
                f"and the model {some(self._live)}",
            )
        problems = []
        if missing:
            problems.append(f"the file lacks {some(missing)}")
            if restoring.notes.get(path, {}).get("partial"):
                problems[0] += (
                    "; it leaves out what was frozen, so freeze that and track Trainable()"
                )
        if unexpected:
            problems.append(f"the model lacks {some(unexpected)}")
        if unexpected and not accepted and restoring.strict and not restoring.source:
            problems = [
                f"{', and '.join(problems)}. If training changed the model, as pruning does, make "
                "the same change before resume()"
            ]
        for problem in problems:
            if accepted:
                restoring.warnings.append(f"the resume of {path!r} is not exact: {problem}")
            else:
                to_skip = [f"{path}.{each}" for each in self._covering([*missing, *unexpected])]
                restoring.refuse_or_warn(path, problem, to_skip)

    def shapes(self, reshaped: Sequence[Reshaped]) -> None:
        if reshaped:
            (key, before, now), *others = reshaped
            more = f", and {len(others)} more changed shape" if others else ""
            keys = [each[0] for each in reshaped]
            if len(keys) > _MOST_SINGLE_KEYS:
                keys = self._covering(keys)
            self._restoring.refuse_with_remedy(
                self._path,
                f"{key!r} has shape {before} in the file and {now} here{more}",
                "to leave what changed as it is, pass {skip}",
                [self._path_to_skip(each) for each in keys],
            )

    def _covering(self, keys: list[str]) -> list[str]:
        """The shortest names that hold these keys and no other of the file's or the model's."""
        others = {*map(str, self._saved), *self._live}.difference(keys)
        return covering([*map(str, keys)], others)

    def _path_to_skip(self, key: str) -> str:
        """If loading has renamed the key, only its module's path covers the file's name too."""
        while key and not any(f"{each}.".startswith(f"{key}.") for each in self._saved):
            key = key.rpartition(".")[0]
        return f"{self._path}.{key}" if key else self._path

    def memory(self, pairs: Iterable[tuple[str, Any, Any]]) -> None:
        """Takes names with their saved and live values, which are plain."""
        if freed := [key for key, _, live in pairs if lacks_memory(live)]:
            self._restoring.refuse(
                self._path,
                f"the storage of {some(freed)} was freed or shrunk, as FSDP and offloading do",
                "load while the model is gathered",
            )

    def values(self, pairs: Iterable[tuple[str, Any, Any]]) -> None:
        """Takes names with their saved and live values."""
        path, restoring = self._path, self._restoring
        converted = []
        first_at: dict[object, tuple[str, Any]] = {}
        for key, saved, live in pairs:
            if not has_shape(live):
                continue
            if not has_shape(saved):
                restoring.refuse(path, f"{key!r} is a {type(saved).__name__} in the file")
            if live.is_meta != saved.is_meta:
                restoring.refuse(path, f"{key!r} is on the meta device, which holds no values")
            if saved.dtype != live.dtype:
                converted.append(key)
            has_place = is_plain(live) and has_address(live) and live.numel() > 0
            if has_place and saved.shape == live.shape:
                place = (live.device, live.data_ptr(), live.shape, live.stride())
                twin, value = first_at.setdefault(place, (key, saved))
                if value.data_ptr() != saved.data_ptr() and not torch.equal(value, saved):
                    restoring.refuse_or_warn(
                        path,
                        f"{twin!r} and {key!r} are tied here, but differ in the file",
                        [f"{path}.{key}"],
                    )
        if converted:
            restoring.warnings.append(
                f"the resume of {path!r} is not exact: {some(converted)} changed dtype"
            )

    def refuse(self, problem: str) -> NoReturn:
        self._restoring.refuse(self._path, problem)
