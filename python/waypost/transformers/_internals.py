"""All that `attach` assumes of Transformers and PEFT beyond their public API.

The Trainer's own `_save_checkpoint` still makes each checkpoint, so the files are those of the
installed version. While it runs, its output goes to a hidden folder, and the functions by which it
writes large files are replaced.
"""

import contextlib
import fnmatch
import os
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol
from unittest.mock import patch

import numpy
import torch
import transformers
from transformers import Trainer
from transformers.utils.import_utils import is_sagemaker_mp_enabled

from waypost.transformers._renamed import load_renamed, warn_if_renamed

# The releases from the first up to, but without, the second.
KNOWN_VERSIONS = (4, 46), (6, 0)
# Each of these writes part of a checkpoint, and subclasses override them.
SAVING_METHODS = (
    "_maybe_log_save_evaluate",
    "_save_checkpoint",
    "save_model",
    "_save",
    "_save_optimizer_and_scheduler",
    "_save_scaler",
    "_save_rng_state",
)
# The names under which the writers of large files are called, as (module, attribute).
FILE_WRITERS = (
    ("torch", "save"),
    ("safetensors.torch", "save_file"),
    ("transformers.modeling_utils", "safe_save_file"),
    ("peft.peft_model", "safe_save_file"),
)
# These callbacks have an `on_save` that reads no checkpoint unless this attribute is set.
UPLOAD_SWITCHES = {"WandbCallback": "_log_model", "MLflowCallback": "_log_artifacts"}
_LARGE_TORCH_FILES = ("optimizer.pt", "pytorch_model*.bin", "adapter_model.bin")


class Hooks(Protocol):
    """`stock` is the Trainer's own method, ready to be called."""

    def train(self, stock: Callable[[Any], Any], resume_from_checkpoint: Any) -> Any: ...
    def save(self, stock: Callable[[], object]) -> None: ...
    def after_evaluating(self) -> None: ...


class Hooked(Trainer):
    """Lies between a trainer's own classes and `Trainer`, so that `super()` calls get here."""

    waypost_hooks: Hooks
    waypost_loads = 0  # How many loads have got as far as this class.

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        stock = super().train
        return self.waypost_hooks.train(
            lambda source: stock(source, *args, **kwargs), resume_from_checkpoint
        )

    def _save_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        stock = super()._save_checkpoint
        self.waypost_hooks.save(lambda: stock(*args, **kwargs))

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        super()._maybe_log_save_evaluate(*args, **kwargs)
        self.waypost_hooks.after_evaluating()

    def _load_rng_state(self, checkpoint: Any) -> None:
        with loadable_rng_state():
            super()._load_rng_state(checkpoint)

    def _load_from_checkpoint(self, resume_from_checkpoint: Any, *args: Any, **kwargs: Any) -> None:
        with _loading_renamed(self, resume_from_checkpoint):
            super()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        with _loading_renamed(self, self.state.best_model_checkpoint):
            super()._load_best_model()


def _version() -> tuple[int, ...]:
    return tuple(map(int, transformers.__version__.split(".")[:2]))


def _loading_renamed(trainer: Any, checkpoint: Any) -> contextlib.AbstractContextManager[Any]:
    """The Trainer hands the names that did not match to a method that only logs them."""
    trainer.waypost_loads += 1
    log = trainer._issue_warnings_after_load
    dtype_option = "dtype" if _version() >= (4, 56) else "torch_dtype"

    def complete(result: Any) -> None:
        if result.missing_keys and result.unexpected_keys:  # So they may have been renamed.
            unloaded = load_renamed(trainer.model, checkpoint, result.missing_keys, dtype_option)
            if not unloaded:
                return
        log(result)

    return patch.object(trainer, "_issue_warnings_after_load", complete)


@contextlib.contextmanager
def checking_own_loads(trainer: Any) -> Iterator[None]:
    """A subclass that loads without `super()` may leave the renamed weights out too."""

    def checked(name: str) -> contextlib.AbstractContextManager[Any]:
        own = getattr(trainer, name)

        def load(*args: Any, **kwargs: Any) -> Any:
            before = trainer.waypost_loads
            result = own(*args, **kwargs)
            if trainer.waypost_loads == before:
                checkpoint = args[0] if args else trainer.state.best_model_checkpoint
                remedy = f"have your subclass's {name} call super()"
                warn_if_renamed(trainer.args, trainer.model, checkpoint, remedy)
            return result

        return patch.object(trainer, name, load)

    with checked("_load_from_checkpoint"), checked("_load_best_model"):
        yield


def loadable_rng_state() -> contextlib.AbstractContextManager[object]:
    """Before 4.47, the Trainer saves a NumPy array that torch 2.6 and later refuse to load."""
    if _version() >= (4, 47):
        return contextlib.nullcontext()
    array = numpy.zeros(1, numpy.uint32)
    needed: list[Any] = [array.__reduce__()[0], numpy.ndarray, numpy.dtype, type(array.dtype)]
    return torch.serialization.safe_globals(needed)


def hook(trainer: Any, hooks: Hooks) -> None:
    if not isinstance(trainer, Hooked):
        kind = type(trainer)
        bases = (Hooked,) if kind is Trainer else (kind, Hooked)
        trainer.__class__ = type(kind.__name__, bases, {"__module__": kind.__module__})
    trainer.waypost_hooks = hooks


def before_loading_best(
    trainer: Any, call: Callable[[], object]
) -> contextlib.AbstractContextManager[Any]:
    """This goes ahead of a subclass's own method too, which may never call `super()`."""
    stock = trainer._load_best_model

    def load_best() -> None:
        call()
        stock()

    return patch.object(trainer, "_load_best_model", load_best)


def is_searching(trainer: Any) -> bool:
    return trainer.hp_search_backend is not None


def unknown_setup(trainer: Any) -> str | None:
    """What keeps this trainer's saves from being taken over, if anything does."""
    first, end = KNOWN_VERSIONS
    if not first <= _version() < end:
        return f"Transformers {transformers.__version__}"
    strategy: str = trainer.accelerator.distributed_type.value
    if strategy != "NO" and not strategy.startswith("MULTI_"):
        return strategy
    is_sharded = getattr(trainer, "is_distributed_loading_by_transformers", False)
    if is_sharded or is_sagemaker_mp_enabled():
        return "model parallelism"
    if trainer.args.save_on_each_node:
        return "save_on_each_node"
    if Path(trainer._get_output_dir(None)) != Path(trainer.args.output_dir):
        return "a subclass that moves the checkpoints"
    return None


def has_offloaded_weights(trainer: Any) -> bool:
    places = set(getattr(trainer.model, "hf_device_map", {}).values())
    return len(places) > 1 and bool(places & {"cpu", "disk"})


@contextlib.contextmanager
def diverted(trainer: Any, parent: Path) -> Iterator[Callable[[], None]]:
    """Makes the Trainer put its checkpoint in `parent`. Gives what pushes it to the hub later."""
    state, output_dir = trainer.state, trainer.args.output_dir
    save_to_json, push = state.save_to_json, trainer._push_from_checkpoint

    def final_path(step: int) -> str:
        return os.path.join(output_dir, f"checkpoint-{step}")

    def correct_best() -> None:
        best_step = getattr(state, "best_global_step", None)
        if Path(state.best_model_checkpoint or "").parent == parent:
            state.best_model_checkpoint = final_path(state.global_step)
        elif best_step and os.path.isdir(final_path(best_step)):
            state.best_model_checkpoint = final_path(best_step)

    def save_state(path: str) -> None:
        correct_best()
        save_to_json(path)

    with (
        patch.object(trainer, "_get_output_dir", lambda trial=None: str(parent)),
        patch.object(trainer, "_push_from_checkpoint", lambda folder: None),
        patch.object(state, "save_to_json", save_state),
    ):
        try:
            yield lambda: push(final_path(state.global_step)) if trainer.args.push_to_hub else None
        finally:
            correct_best()


@contextlib.contextmanager
def large_files_written_by(write: Callable[[Any, Path], None], folder: Path) -> Iterator[None]:
    """Only this thread's plain calls for files in `folder` go to `write`."""
    thread = threading.get_ident()

    def replacement(stock: Callable[..., Any], is_torch: bool) -> Callable[..., Any]:
        def save(*args: Any, **kwargs: Any) -> Any:
            is_ours = (
                threading.get_ident() == thread
                and len(args) == 2
                and kwargs == ({} if is_torch else {"metadata": {"format": "pt"}})
                and isinstance(args[1], str | Path)
                and (path := Path(args[1])).is_relative_to(folder)
                and _is_large(path.name, is_torch)
            )
            return write(args[0], path) if is_ours else stock(*args, **kwargs)

        return save

    with contextlib.ExitStack() as stack:
        for module, name in FILE_WRITERS:
            if (stock := getattr(sys.modules.get(module), name, None)) is not None:
                ours = replacement(stock, module == "torch")
                stack.enter_context(patch.object(sys.modules[module], name, ours))
        yield


def _is_large(name: str, is_torch: bool) -> bool:
    patterns = _LARGE_TORCH_FILES if is_torch else ("*.safetensors",)
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


class StopSave:
    """Stands in for the manager of `enable_jit_checkpoint`, which saves on SIGTERM.

    That manager saves at the next event, even in the middle of a step, and on each rank at a time
    of its own. Its callback sees the request here only once `is_checkpoint_requested` is set.
    """

    def __init__(self, callback: Any, finish: Callable[[], object]) -> None:
        self.is_checkpoint_requested = False
        self.has_saved = False
        self._callback, self._manager, self._finish = callback, callback.jit_manager, finish
        callback.jit_manager = self

    @classmethod
    def take_over(cls, trainer: Any, finish: Callable[[], object]) -> "StopSave | None":
        """`finish` makes the save durable."""
        for callback in trainer.callback_handler.callbacks:
            if getattr(callback, "jit_manager", None) is not None:
                return cls(callback, finish)
        return None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def has_signal(self) -> bool:
        return bool(self._manager.is_checkpoint_requested)

    def execute_jit_checkpoint(self) -> None:
        self.is_checkpoint_requested = self._manager.is_checkpoint_requested = False
        trainer = self._manager.trainer
        trainer._save_checkpoint(trainer.model, None)
        self._finish()
        self.has_saved = True

    def hand_back(self) -> None:
        self._callback.jit_manager = self._manager
