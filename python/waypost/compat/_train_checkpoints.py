"""A JoeyNMT trainer's `_save_checkpoint` and `init_from_checkpoint`."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Literal

from waypost import _core
from waypost._arguments import PathLike
from waypost._core import Draft, EntryStatus, FolderCheckpoint, Mode, Shape
from waypost._errors import MismatchError, UsageError, some, warn
from waypost._files import load, verify
from waypost._runs.rules import Best
from waypost._tracking.stateful import state_to_save
from waypost.compat._arguments import to_folder, to_limit, to_score, to_whole
from waypost.compat._catalog import Catalog, transaction, write
from waypost.compat._states import as_stateful, load_states, unwrapped_state

_NAME = re.compile(r"\d+(-\d+)?\.ckpt")
# The score again if it was a new best, and otherwise NaN. Each new best beats the one before, so
# the top of these are the last.
_NEW_BEST = "new_best"
# Each counter under "stats_state", with its key at the top level.
_FLAT_COUNTERS = {
    "epochs": "epochs",
    "steps": "steps",
    "total_tokens": "total_tokens",
    "total_correct": "total_correct",
    "best_ckpt_score": "best_ckpt_score",
    "best_ckpt_iter": "best_ckpt_iteration",
}


def _ranked(listed: list[FolderCheckpoint]) -> list[FolderCheckpoint]:
    return [h for h in listed if h.status == EntryStatus.CURRENT and _NAME.fullmatch(h.name)]


def _score_of(found: FolderCheckpoint) -> float:
    return found.metrics.get("score", math.nan)


def _metrics(score: float, new_best: bool) -> dict[str, float]:
    return {"score": score, _NEW_BEST: score if new_best else math.nan}


def _state_of(obj: Any) -> Any:
    return None if obj is None else state_to_save(as_stateful(obj))


def _counters_in(saved: dict[str, Any]) -> dict[str, Any]:
    """As JoeyNMT 2.3 keeps them under "stats_state". Earlier versions use the top level."""
    flat = {
        nested: saved[key] for nested, key in _FLAT_COUNTERS.items() if saved.get(key) is not None
    }
    return {**(saved.get("stats_state") or {}), **flat}


def _with_stats(contents: dict[str, Any], stats: Any) -> dict[str, Any]:
    """Makes the nested counters and the flat ones agree. Only `stats` may have counted tokens."""
    nested = stats.state_dict()
    tokens = contents["total_tokens"] or nested.get("total_tokens", 0)
    contents = {**contents, "total_tokens": tokens}
    return {**contents, "stats_state": {**nested, **_counters_in(contents)}}


class TrainCheckpoints:
    """Saves `<steps>.ckpt`, with the links `best.ckpt` and `latest.ckpt`.

    Args:
        num_ckpts: How many to keep; 0 or less keeps all.
        by_score: Keeps the top `num_ckpts`, and otherwise the last that were a new best.
        save_latest: Also keeps the newest. Without it, one that would not be kept is not written.

    Attributes:
        best_ckpt_score, best_ckpt_iteration: The best score so far, and its step.
    """

    def __init__(
        self,
        model_dir: PathLike,
        num_ckpts: int = 5,
        minimize_metric: bool = True,
        by_score: bool = True,
        save_latest: bool = True,
    ) -> None:
        num_ckpts = to_limit(num_ckpts, "num_ckpts")
        self._minimize = minimize_metric
        self._save_latest = save_latest
        mode: Literal["min", "max"] = "min" if minimize_metric else "max"
        best = Best(1, "score", mode)
        keep = []
        if num_ckpts > 0 and by_score:
            keep = [Best(num_ckpts, "score", mode)]
        elif num_ckpts > 0:  # After a loss, the best may be one that never was a new best.
            keep = [Best(num_ckpts, _NEW_BEST, mode), best]
        self._catalog = Catalog(
            to_folder(model_dir, "model_dir"),
            "joeynmt",
            keep,
            best,
            filename="{step}.ckpt",
            best_link="best.ckpt",
            latest_link="latest.ckpt",
        )
        self._catalog.create()
        listed, earlier_mode = self._catalog.survey()
        self._known = [each.name for each in _ranked(listed)]
        self.best_ckpt_score, self.best_ckpt_iteration = self._best_of(_ranked(listed))
        self._has_scaler = False  # The restored file was of JoeyNMT 2.1 or later.
        self._afresh = False  # The next save leaves the earlier ones out of the ranking.
        if earlier_mode not in (None, Mode[mode]):
            warn(
                f"the checkpoints in {str(self._catalog.path)!r} were ranked the other way than "
                f"minimize_metric={minimize_metric}. They stay, and the next save starts a new "
                "ranking; if the metric has not changed, correct minimize_metric"
            )
            self._reset_best()

    def is_best(self, score: Any) -> bool:
        """Whether it is strictly better than `best_ckpt_score`. NaN never is."""
        return self._beats(to_score(score), self.best_ckpt_score)

    def save(
        self,
        steps: int,
        score: Any,
        model: Any,
        optimizer: Any,
        scheduler: Any = None,
        amp: Any = None,
        train_iter: Any = None,
        total_tokens: int = 0,
        *,
        stats: Any = None,
    ) -> Path:
        """Returns the path of `best.ckpt`, which exists once a score was not NaN.

        `stats` is the `TrainStatistics` of a JoeyNMT 2.3 trainer, which has further counters.
        """
        steps, score = to_whole(steps, "steps"), to_score(score)
        if steps < 0:
            raise UsageError(f"steps cannot be negative, and is {steps}")
        best = (self.best_ckpt_score, self.best_ckpt_iteration)
        best = (score, steps) if self.is_best(score) else best
        with self._catalog.writing() as writer:
            listed = writer.checkpoints()
            self._warn_of_vanished(listed)
            writer.import_files(list(self._old_drafts(_ranked(listed))))
            name, replaces = self._name_for(steps, score, listed)
            rivals = [] if self._afresh else [h for h in _ranked(listed) if h.name != name]
            new_best = self._beats(score, self._best_of(rivals)[0])
            metrics = _metrics(score, new_best)
            writer.confine([name, *(each.name for each in rivals)])
            if self._save_latest or new_best or replaces or writer.would_keep(metrics, steps):
                contents = {
                    "steps": steps,
                    "total_tokens": total_tokens,
                    "best_ckpt_score": best[0],
                    "best_ckpt_iteration": best[1],
                    "model_state": unwrapped_state(model),
                    "optimizer_state": _state_of(optimizer),
                    "scheduler_state": _state_of(scheduler),
                    "amp_state": _state_of(amp),
                    "train_iter_state": _state_of(train_iter),
                }
                if self._has_scaler and amp is not None:  # JoeyNMT's own loader looks there.
                    contents["scaler_state"] = contents["amp_state"]
                if stats is not None:
                    contents = _with_stats(contents, stats)
                with transaction(writer, Draft(name, Shape.FILE, steps, metrics), self._afresh):
                    write(writer, contents)
                    writer.commit()
                self._afresh = False
            self.best_ckpt_score, self.best_ckpt_iteration = best
            self._known = [each.name for each in _ranked(writer.checkpoints())]
        return self._catalog.path / "best.ckpt"

    def restore(
        self,
        path: PathLike,
        model: Any,
        optimizer: Any = None,
        scheduler: Any = None,
        amp: Any = None,
        train_iter: Any = None,
        *,
        stats: Any = None,
        reset_best_ckpt: bool = False,
        reset_optimizer: bool = False,
        reset_scheduler: bool = False,
        reset_iter_state: bool = False,
        map_location: Any = "cpu",
        allow: Iterable[Any] = (),
    ) -> dict[str, Any]:
        """Loads all that is not reset, or raises and changes nothing. Returns the file's counters.

        `best_ckpt_score` becomes the better of the file's and the folder's. After
        `reset_best_ckpt`, the checkpoints so far stay, but leave the ranking.
        """
        saved, source = load(path, map_location, allow=allow), repr(os.fsdecode(path))
        if not isinstance(saved, dict) or saved.get("model_state") is None:
            raise MismatchError(f"{source} has no 'model_state', so no JoeyNMT trainer saved it")
        counters = _counters_in(saved)
        score, iteration = counters.get("best_ckpt_score"), counters.get("best_ckpt_iter")
        score = None if score is None else float(score)
        has_scaler = "scaler_state" in saved
        wanted = {
            "model_state": model,
            "optimizer_state": None if reset_optimizer else optimizer,
            "scheduler_state": None if reset_scheduler else scheduler,
            "train_iter_state": None if reset_iter_state else as_stateful(train_iter),
        }
        if not has_scaler:
            wanted["amp_state"] = amp
        elif saved["scaler_state"] and not reset_optimizer:  # A disabled scaler's state is empty.
            wanted["scaler_state"] = amp
        parts = {
            key: (obj, saved[key])
            for key, obj in wanted.items()
            if obj is not None and saved.get(key) is not None
        }
        if stats is not None and not reset_best_ckpt:
            parts["stats_state"] = (stats, {**stats.state_dict(), **counters})
        load_states(source, parts)
        self._has_scaler = has_scaler
        if reset_best_ckpt:
            self._reset_best()
            score, iteration = self.best_ckpt_score, self.best_ckpt_iteration
        elif score is not None and not self._afresh and self.is_best(score):
            self.best_ckpt_score, self.best_ckpt_iteration = score, iteration or 0
        return {
            "steps": counters.get("steps"),
            "total_tokens": counters.get("total_tokens"),
            "best_ckpt_score": score,
            "best_ckpt_iteration": iteration,
            "train_iter_state": None if reset_iter_state else saved.get("train_iter_state"),
        }

    def _beats(self, score: float, other: float) -> bool:
        return _core.is_better(score, other, Mode.min if self._minimize else Mode.max)

    def _best_of(self, listed: list[FolderCheckpoint]) -> tuple[float, int]:
        scored = [(_score_of(each), each.step or 0) for each in listed]
        # What there is to beat at first comes first, and so wins a tie.
        scored.insert(0, (math.inf if self._minimize else -math.inf, 0))
        return scored[_core.rank(scored, Mode.min if self._minimize else Mode.max, False)[0]]

    def _reset_best(self) -> None:
        self.best_ckpt_score, self.best_ckpt_iteration = self._best_of([])
        self._afresh = True

    def _old_drafts(self, ranked: list[FolderCheckpoint]) -> Iterator[tuple[Draft, list[str]]]:
        for index, old in enumerate(ranked):
            if old.awaits_import:
                score, told = _score_of(old), "score" in old.metrics
                was_best = old.was_best or self._beats(score, self._best_of(ranked[:index])[0])
                metrics = _metrics(score, was_best) if told else {}
                yield Draft(old.name, Shape.FILE, old.step, metrics, pinned=not told), [old.name]

    def _name_for(
        self, steps: int, score: float, listed: list[FolderCheckpoint]
    ) -> tuple[str, bool]:
        """A step's file is replaced, unless pinned or maybe the better. Also says if it is."""
        by_name = {each.name: each for each in listed}

        def is_taken(name: str) -> bool:
            there = by_name.get(name)
            exists = os.path.lexists(self._catalog.path / name)
            return exists and (there is None or not self._gives_way(there, score))

        name = _core.free_name(str(steps), "-", ".ckpt", is_taken)
        return name, os.path.lexists(self._catalog.path / name)

    def _gives_way(self, there: FolderCheckpoint, score: float) -> bool:
        if there.pinned:
            return False
        if there.status == EntryStatus.DAMAGED:
            try:  # A sound file of another program has taken the checkpoint's name, and stays.
                return not verify(self._catalog.path / there.name).foreign
            except OSError:
                return False
        if self._afresh or there.status != EntryStatus.CURRENT or "score" not in there.metrics:
            return False
        other = _score_of(there)
        return math.isnan(other) or score == other or self._beats(score, other)

    def _warn_of_vanished(self, listed: list[FolderCheckpoint]) -> None:
        gone = sorted(set(self._known).difference(each.name for each in listed))
        self._known = [name for name in self._known if name not in gone]
        if gone:
            warn(f"{some(gone)} is already gone from {str(self._catalog.path)!r}")
