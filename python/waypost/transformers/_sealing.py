"""Seals the checkpoints that a Trainer writes in place. To seal is to sync and checksum."""

import numbers
from pathlib import Path
from typing import Any

from transformers import TrainerCallback, TrainerState, TrainingArguments

from waypost import _core
from waypost._arguments import PathLike, to_path
from waypost._errors import relaying, warn
from waypost.transformers._ranks import wait_for_all_ranks
from waypost.transformers._renamed import warn_if_renamed

# This attribute of the arguments keeps `save_total_limit` during training. They outlive the
# callback when training fails and is tried again.
_LIMIT = "_waypost_save_total_limit"
_TIMINGS = ("_runtime", "_per_second", "_preparation_time")


@relaying
def latest_checkpoint(output_dir: PathLike) -> str | None:
    """The newest sound `checkpoint-N`, for `resume_from_checkpoint`; None in a new run.

    Reads every byte of it, changes nothing, and warns of newer ones that it passes over. Raises
    `DamagedError` if there are checkpoints and none is sound.
    """
    _core.refuse_in_drill("the Transformers Trainer")
    found = _core.newest_sound_trainer_checkpoint(to_path(output_dir, "output_dir"))
    return None if found is None else str(found)


class SealCheckpoints(TrainerCallback):
    """Syncs and checksums each `checkpoint-N`, and only then applies `save_total_limit`.

    Folders without a seal are never deleted. List it after any callback that changes their files.
    Training ends with `DamagedError` if `load_best_model_at_end` has loaded damaged weights.
    """

    _active = False
    _folder: _core.TrainerFolder | None = None  # Only a rank that saves has one.

    @relaying
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        """Opens the folder, and takes `save_total_limit` over from the Trainer."""
        _core.refuse_in_drill("the Transformers Trainer")
        self._active, self._folder = not state.is_hyper_param_search, None
        if not self._active:
            warn("the checkpoints of a hyperparameter search are not sealed")
            return
        if args.should_save:
            limit = args.save_total_limit or getattr(args, _LIMIT, 0)
            self._folder = _core.TrainerFolder.open(output_dir_of(args), retires=limit > 0)
            self._seen = _save_times(args)
            self._sealed_step = state.global_step
        if state.global_step:
            resumed = output_dir_of(args) / f"checkpoint-{state.global_step}"
            self._after_load(args, kwargs.get("model"), resumed)
        take_over_limit(args)
        self.on_step_end(args, state, control)

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        """Leaves a mark in `trainer_state.json`, by which a missing seal means a cut-off save."""
        if self._active:
            states: Any = state.stateful_callbacks
            states["SealCheckpoints"] = {"step": state.global_step}

    @relaying
    def on_save(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        """Waits for all ranks, seals the new folder, and rotates."""
        if self._active:
            wait_for_all_ranks(args)  # Each rank writes files of its own.
            self._seal(args, state, {state.global_step})

    @relaying
    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: Any, **kwargs: Any
    ) -> None:
        """Seals what is left, and hands `save_total_limit` back."""
        if not self._active:
            return
        wait_for_all_ranks(args)
        self._seal(args, state, set())
        wait_for_all_ranks(args)
        hand_back_limit(args)
        self._active, self._folder = False, None
        # No event comes between the last save and the load, so the check has to follow it.
        check_loaded_best(args, state)
        if args.load_best_model_at_end and state.best_model_checkpoint:
            self._after_load(args, kwargs.get("model"), Path(state.best_model_checkpoint))

    def _after_load(self, args: TrainingArguments, model: Any, checkpoint: Path) -> None:
        remedy = "call waypost.transformers.attach(trainer) before train()"
        warn_if_renamed(args, model, checkpoint, remedy)

    def _seal(self, args: TrainingArguments, state: TrainerState, steps: set[int]) -> None:
        if self._folder is None:
            return
        times, least_kept = _save_times(args), 1
        if getattr(args, "enable_jit_checkpoint", False):
            # A save on SIGTERM comes with no `on_save`. Folders outside this stretch of steps were
            # touched or copied in by somebody else, and a seal would vouch for them.
            changed = {step for step, _ in times.items() - self._seen.items()}
            steps = steps | {at for at in changed if self._sealed_step <= at <= state.global_step}
            # Such a save may overwrite the newest folder when a kill is likely, so two are kept.
            least_kept = 2
        for step in sorted(steps):
            self._folder.seal(describe_save(args, state, step, least_kept))
            self._sealed_step = step
        self._seen = times


def output_dir_of(args: TrainingArguments) -> Path:
    return to_path(args.output_dir or "", "output_dir")


def take_over_limit(args: TrainingArguments) -> None:
    """The Trainer would delete older checkpoints while the new one is not yet durable."""
    if args.save_total_limit is not None:
        setattr(args, _LIMIT, args.save_total_limit)
        args.save_total_limit = None


def hand_back_limit(args: TrainingArguments) -> None:
    args.save_total_limit = vars(args).pop(_LIMIT, args.save_total_limit)


def describe_save(
    args: TrainingArguments, state: TrainerState, step: int, least_kept: int = 1
) -> _core.TrainerSave:
    limit = getattr(args, _LIMIT, 0)
    best = Path(state.best_model_checkpoint or "").name
    kept = max(limit, least_kept) if limit > 0 else 0
    return _core.TrainerSave(step, _metrics_at(state, step), kept, best, _ranking(args))


def check_loaded_best(args: TrainingArguments, state: TrainerState) -> None:
    if args.load_best_model_at_end and state.best_model_checkpoint:
        _core.check_loaded_best(state.best_model_checkpoint)


def _save_times(args: TrainingArguments) -> dict[int, int]:
    """When the Trainer last finished writing the folder of each step."""
    return {
        int(step): path.stat().st_mtime_ns
        for path in output_dir_of(args).glob("checkpoint-*/trainer_state.json")
        if (step := path.parent.name.removeprefix("checkpoint-")).isdecimal()
    }


def _metrics_at(state: TrainerState, step: int) -> dict[str, float]:
    return {
        name: float(value)
        for line in reversed(state.log_history)
        if line.get("step") == step and "train_runtime" not in line
        for name, value in line.items()
        if isinstance(value, numbers.Real) and name != "step" and not name.endswith(_TIMINGS)
    }


def _ranking(args: TrainingArguments) -> _core.Best | None:
    if args.metric_for_best_model is None:
        return None
    metric = "eval_" + args.metric_for_best_model.removeprefix("eval_")
    return _core.Best(1, metric, bool(args.greater_is_better))
