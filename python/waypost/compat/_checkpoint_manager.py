"""Checkpoints that are named and ranked by a score."""

import contextlib
import math
import os
from collections.abc import Callable, Iterable
from typing import Any, Literal

from waypost import _core
from waypost._arguments import PathLike, check_choice, to_integer, to_list, to_path
from waypost._core import Draft, EntryStatus, FolderCheckpoint, Mode, Shape
from waypost._errors import DamagedError, UsageError, warn
from waypost._files import load
from waypost._runs.rules import Best, Rule
from waypost.compat._arguments import to_folder, to_score, to_whole
from waypost.compat._catalog import Catalog, transaction, write
from waypost.compat._companions import BlackHole

_NO_LOGGER = BlackHole()


def _scored(listed: list[FolderCheckpoint]) -> list[FolderCheckpoint]:
    """In the order in which they are imported: an old file with no step is not the latest."""
    scored = [
        each
        for each in listed
        if each.name.startswith("ckpt_")
        and "score" in each.metrics
        and each.status != EntryStatus.DAMAGED
    ]
    return sorted(scored, key=lambda h: 0 if h.commit > 0 else 1 if h.step is None else 2)


def _step_of(found: FolderCheckpoint) -> int | None:
    """The catalog records no step as -1, so only the name tells the two apart."""
    return _core.describe_name("scored", found.name)[0] if found.step is None else found.step


class CheckpointManager:
    """Saves `ckpt_<score>_<step>.pt`, and finds the best and the latest.

    Args:
        mode: Whether a lower or a higher score is better.
        keep: How many of the best to keep, or keep rules over the metric "score". The newest
            always stays, and None keeps all.

    Attributes:
        save_dir, logger: As given.
        ckpts: A `{"score", "file", "iteration"}` for each sound checkpoint.
    """

    def __init__(
        self,
        save_dir: PathLike,
        logger: Any = _NO_LOGGER,
        mode: Literal["min", "max"] = "min",
        keep: int | Rule | Iterable[Rule] | None = None,
    ) -> None:
        check_choice(mode, "mode", "min", "max")
        self.save_dir = save_dir
        self.logger = logger
        self._mode = mode
        self.ckpts: list[dict[str, Any]] = []
        self._catalog = Catalog(
            to_folder(save_dir, "save_dir"),
            "scored",
            self._rules(keep),
            Best(1, "score", mode),
            later_step_wins=True,
        )
        self._catalog.create()
        listed, earlier_mode = self._catalog.survey()
        committed = any(each.commit for each in listed)
        if (
            keep is not None
            and earlier_mode is not None
            and earlier_mode != Mode[mode]
            and committed
        ):
            raise UsageError(
                f"{str(self._catalog.path)!r} was kept with mode={earlier_mode.name!r}, so "
                f"{mode!r} would delete its best; pass that mode, or choose another folder"
            )
        self._list(listed)

    def save(self, model: Any, args: Any, score: Any, others: Any = None, step: Any = None) -> bool:
        """Saves `args`, the model's `state_dict` and `others`, durably, and returns True."""
        metrics = {"score": to_score(score)}
        step = None if step is None else to_whole(step, "step")
        with self._catalog.writing() as writer:
            listed = _scored(writer.checkpoints())
            old = [each for each in listed if each.awaits_import]
            writer.import_files(
                [(Draft(x.name, Shape.FILE, x.step, x.metrics), [x.name]) for x in old]
            )
            name = self._name_for(metrics["score"], step, listed)
            writer.confine([name, *(each.name for each in listed)])
            draft = Draft(name, Shape.FILE, step, metrics)
            with transaction(writer, draft):
                write(writer, {"args": args, "state_dict": model.state_dict(), "others": others})
                writer.commit()
            self._list(writer.checkpoints())
        return True

    def get_best_ckpt_idx(self) -> int | None:
        """An index into `ckpts`, or None. Ties go to the later step, and NaN is worst."""
        return next(iter(self._best_first()), None)

    def get_worst_ckpt_idx(self) -> int | None:
        """Like `get_best_ckpt_idx`, for the worst score."""
        opposite = Mode.max if self._mode == "min" else Mode.min
        return next(iter(self._unscored() + self._ranked(opposite)), None)

    def get_latest_ckpt_idx(self) -> int | None:
        """Like `get_best_ckpt_idx`, for the highest step."""
        return next(iter(self._latest_first()), None)

    def load_best(self, map_location: Any = None, **options: Any) -> Any:
        """Takes the arguments of `waypost.load`. Passes over a damaged file, with a warning."""
        return self._load_first(self._best_first, map_location, options)

    def load_latest(self, map_location: Any = None, **options: Any) -> Any:
        """Like `load_best`, by the highest step."""
        return self._load_first(self._latest_first, map_location, options)

    def load_selected(self, file: PathLike, map_location: Any = None, **options: Any) -> Any:
        """Loads one file of the folder. Takes the arguments of `waypost.load`."""
        return load(self._catalog.path / to_path(file, "file"), map_location, **options)

    def _rules(self, keep: int | Rule | Iterable[Rule] | None) -> list[Rule]:
        return [
            rule if isinstance(rule, Rule) else Best(to_integer(rule, "keep"), "score", self._mode)
            for rule in to_list(keep)
        ]

    def _list(self, listed: list[FolderCheckpoint]) -> None:
        self.ckpts[:] = (
            {"score": each.metrics["score"], "file": each.name, "iteration": _step_of(each)}
            for each in _scored(listed)
        )

    def _name_for(self, score: float, step: int | None, listed: list[FolderCheckpoint]) -> str:
        """Adds decimals for as long as the name is that of a different score, or is pinned."""
        exact = {
            each.name: each.metrics["score"] for each in listed if not (each.old or each.pinned)
        }
        decimals = 6
        while True:
            name = f"ckpt_{score:.{decimals}f}_{'' if step is None else step}.pt"
            free = not os.path.lexists(self._catalog.path / name)
            if free or exact.get(name) == score or not math.isfinite(score):
                return name
            decimals += 1

    def _ranked(self, mode: Mode) -> list[int]:
        return _core.rank([(each["score"], each["iteration"]) for each in self.ckpts], mode, True)

    def _latest_first(self) -> list[int]:
        """With equal scores, the rule for ties orders them by step."""
        return _core.rank([(0, each["iteration"]) for each in self.ckpts], Mode.max, True)

    def _unscored(self) -> list[int]:
        return [index for index in self._latest_first() if math.isnan(self.ckpts[index]["score"])]

    def _best_first(self) -> list[int]:
        return self._ranked(Mode[self._mode]) + self._unscored()

    def _load_first(
        self, order: Callable[[], list[int]], map_location: Any, options: dict[str, Any]
    ) -> Any:
        files: list[str] = []
        loaded = []

        def attempt(index: int) -> str:
            try:
                loaded.append(self.load_selected(files[index], map_location, **options))
            except DamagedError as error:
                self.ckpts[:] = [each for each in self.ckpts if each["file"] != files[index]]
                return str(error)
            return ""

        while not loaded:
            self._list(self._catalog.checkpoints())  # Another process may be saving here.
            if not (files := [self.ckpts[index]["file"] for index in order()]):
                raise OSError("No checkpoints found.")
            with contextlib.suppress(FileNotFoundError):  # That process has just retired it.
                fallback = _core.Fallback(files, attempt)
                fallback.require_sound(
                    f"load from {str(self._catalog.path)!r}", "Restore a copy of one"
                )
        if fallback.passed_over:
            warn(f"the next in line is loaded, passing over damaged files:{fallback.passed_over}")
        return loaded[0]
