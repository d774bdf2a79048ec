"""A run for a job that uses Hugging Face Accelerate, on any number of processes.

with waypost.accelerate.Run(accelerator, "runs/demo", every=100) as run:
    run.resume()
    for epoch in range(run.epoch, epochs):
        for batch in loader: ...
"""

import dataclasses
import itertools
import json
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

try:
    from accelerate import Accelerator  # type: ignore[import-untyped, unused-ignore]
except ModuleNotFoundError as error:
    if error.name != "accelerate":
        raise
    raise ModuleNotFoundError(
        "waypost.accelerate needs Accelerate; run: pip install 'waypost[accelerate]'",
        name=error.name,
    ) from None

from waypost import _core
from waypost._arguments import PathLike
from waypost._batches import accelerate_adapter as adapter
from waypost._batches.batches import Batches, batches_over
from waypost._batches.passes import Guess, Passes
from waypost._checkpoint import Checkpoint, Selector
from waypost._errors import UsageError, relaying, some, warn
from waypost._tracking import ResumeOptions
from waypost._tracking.containers import adapt
from waypost._tracking.epoch_counters import find_counter, is_named_as_epoch
from waypost._tracking.inventory import Inventory
from waypost._tracking.selection import Selection
from waypost.distributed._run import Run as _DistributedRun

__all__ = ["Run"]

_ACCELERATOR = "accelerator"
_REFUSED = {"DEEPSPEED": "DeepSpeed", "MEGATRON_LM": "Megatron-LM", "XLA": "XLA"}


class Run(_DistributedRun):
    """A `waypost.distributed.Run` that tracks all that the accelerator has prepared or registered.

    The names are "model", "optimizer", "scheduler", "loader", "scaler", "registered" and
    "accelerator", and "batches" for a `Batches` over a prepared loader. The second of a kind is
    named as in "model_1". What is prepared later is tracked from the next `resume`, `due` or
    `save`; a loader must be prepared before `resume`.

    Args:
        accelerator: The job's `Accelerator`.
        path: The folder, which every process must see.
        options: Those of `waypost.distributed.Run`.

    Raises:
        UsageError: The accelerator uses DeepSpeed, Megatron-LM or XLA.
    """

    @relaying
    def __init__(self, accelerator: Accelerator, path: PathLike, **options: Any) -> None:
        if not isinstance(accelerator, Accelerator):
            raise TypeError(
                f"the first argument must be an Accelerator, not {type(accelerator).__name__}, as "
                "in Run(accelerator, path)"
            )
        if (engine := _REFUSED.get(accelerator.distributed_type.name)) is not None:
            raise UsageError(
                f"a run cannot restore a job under {engine}, which keeps state where Waypost does "
                "not reach it. Use accelerator.save_state and accelerator.load_state instead"
            )
        super().__init__(path, **options)
        self._accelerator = accelerator
        self._adopted: dict[str, Any] = {}  # What the run tracks without having been told to.
        self._met: dict[int, Any] = {}  # The accelerator's objects that have been dealt with.
        self._has_warned_of_late_loader = False
        self._has_saved = False
        try:
            super().track_local({_ACCELERATOR: accelerator})
            self._adopt_together("Run()")
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise

    @property
    def epoch(self) -> int:
        """The epoch to go on from after `resume`, as in `range(run.epoch, epochs)`; 0 in a new run.

        It is that of the first prepared loader that has been trained on. After a save inside the
        loop over an epoch it is that epoch, and the loader yields what is left of it.
        """
        for each in self._passes():
            each.guess_of_loop = None
        progress = [each.progress()[1] for each in self._passes()]
        trained = [each.training_epoch for each in progress if each.has_trained]
        if len(set(trained)) > 1 and not self._has_saved:
            warn(
                f"the loaders that were trained on are in the epochs {trained}, and run.epoch is "
                "the first of those. If the loop's epochs are not that loader's, the resume is "
                "not exact: count them in a tracked waypost.Ref"
            )
        return [*trained, *(each.iteration for each in progress), 0][0]

    def _loaders(self) -> list[Any]:
        return adapter.prepared_objects(self._accelerator)["loader"]

    def _passes(self) -> list[Passes]:
        return list(filter(None, map(adapter.delegate_of, self._loaders())))

    def _batches(self) -> list[Batches]:
        return [one for each in self._loaders() for one in batches_over(each)]

    def _adopt(self, with_loaders: bool) -> None:
        """A loader that comes later is left alone, since a job may prepare one to evaluate."""
        objects = adapter.prepared_objects(self._accelerator)
        loaders = objects["loader"] if with_loaders else []
        looped = [each for each in self._batches() if with_loaders or not each.done]
        for kind, found in (objects | {"loader": loaders, "batches": looped}).items():
            for obj in found:
                if id(obj) not in self._met:
                    self._adopt_one(kind, obj)
                    self._met[id(obj)] = obj

    def _adopt_one(self, kind: str, obj: Any) -> None:
        if not self._tracker.holds(adapt(kind, obj).obj):
            names = itertools.chain([kind], (f"{kind}_{number}" for number in itertools.count(1)))
            name = next(each for each in names if not self._tracker.has_name(each))
            super().track({name: obj})
            self._adopted[name] = obj

    def _adopt_together(self, call: str) -> None:
        """The processes take their shares of one order, so all get the first one's seeds."""

        def adopt() -> tuple[list[int], list[int]]:
            self._adopt(with_loaders=True)
            of_loaders = [each.progress()[0].seed for each in self._passes()]
            return of_loaders, [each._own_seed for each in self._batches()]

        seeds, seeds_of_batches = self._ranks.agree(call, adopt)
        for batches, seed in zip(self._batches(), seeds_of_batches, strict=False):
            batches._set_seed(seed)
        for passes, seed in zip(self._passes(), seeds, strict=False):
            passes.set_seed(seed)
            passes.finishes_ended_pass = True
            passes.may_have_skipped_step = partial(adapter.was_step_skipped, self._accelerator)

    def track(self, mapping: Mapping[str, Any] | None = None, /, **objects: Any) -> None:
        """Names further objects, as `waypost.Run.track` does.

        An object that the run tracks by itself is from then on tracked as it is given here. So
        `track(model=Trainable(model))` leaves the frozen weights out.
        """
        given = {**(mapping if isinstance(mapping, Mapping) else {}), **objects}
        wanted = {name: adapt(name, obj) for name, obj in given.items() if isinstance(name, str)}
        ids = Inventory(wanted.values()).tracked_ids()
        displaced = {}
        for name, obj in list(self._adopted.items()):
            ours = adapt(name, obj)
            if type(theirs := wanted.get(name)) is type(ours) and theirs.obj is ours.obj:
                del self._adopted[name]
            elif name in wanted or id(ours.obj) in ids:
                displaced[name] = self._adopted.pop(name)
                self._tracker.forget(name)
        try:
            super().track(mapping, **objects)
        finally:
            for name, obj in displaced.items():
                self._adopt_one(name.partition("_")[0], obj)

    def track_local(self, mapping: Mapping[str, Any] | None = None, /, **objects: Any) -> None:
        """Names objects that are this process's own, registered ones too."""
        self.track(mapping, **objects)
        self._tracker.local.update(mapping or (), objects)

    @relaying
    def resume(
        self,
        source: Selector = "latest",
        *,
        init: PathLike | None = None,
        only: Iterable[str] | None = None,
        skip: Iterable[str] = (),
        strict: bool = True,
        allow: Iterable[Any] = (),
    ) -> Checkpoint | None:
        """Restores every process. Call it after `prepare`; see `waypost.distributed.Run.resume`."""
        self._adopt_together("resume()")
        found = super().resume(source, init=init, only=only, skip=skip, strict=strict, allow=allow)
        own = [each.progress()[1].counter for each in self._passes()]
        counters = self._ranks.agree("resume()", lambda: own)
        for passes, counter in zip(self._passes(), counters, strict=False):
            passes.guess_of_loop = Guess(is_named_as_epoch(counter), counter)
        return found

    def _restore(self, loader: _core.Loader, options: ResumeOptions) -> list[str]:
        """A loader that the file lacks is no reason to refuse it, since nobody asked to track that.
        Nor is the accelerator, which another kind of run does not save, and has no need to save
        between two updates."""
        present, selection = loader.keys(), Selection(options.only, options.skip)
        loaders = [name for name, obj in self._adopted.items() if adapter.is_prepared_loader(obj)]
        new = [name for name in loaders if name not in present and selection.wants(name)]
        left = [*options.skip, *new]
        if _ACCELERATOR not in json.loads(loader.notes or "{}").get("tracked", ()):
            left.append(_ACCELERATOR)
        notices = super()._restore(loader, dataclasses.replace(options, skip=left))
        if new:
            notices.append(
                f"the resume is not exact: {loader.name} has no position for {some(new)}, which "
                f"stays as it is. Pass {selection.skip_argument(new)} if that is expected"
            )
        return notices

    @relaying
    def due(self, step: int, last: bool = False) -> bool:
        """Whether to save now, which may be in the middle of an accumulation."""
        self._adopt(with_loaders=False)
        self._refuse_skipping()
        return super().due(step, last)

    def _refuse_skipping(self) -> None:
        if adapter.is_skipping_loader_active(self._accelerator):
            raise UsageError(
                "the loop reads a loader from skip_first_batches, whose position cannot be saved. "
                "Take that call out: after resume(), the prepared loader skips by itself"
            )

    def _check_save(
        self, step: int, metrics: Mapping[str, Any] | None, state: Mapping[str, Any] | None
    ) -> tuple[int, dict[str, float]]:
        self._adopt(with_loaders=False)
        self._refuse_skipping()
        if not self._has_warned_of_late_loader and any(map(self._is_lost, self._late_loaders())):
            self._has_warned_of_late_loader = True
            warn(
                "a resume would not be exact: the loop reads a loader that was prepared too late "
                "for the run to follow it. Prepare it first, and then call resume()"
            )
        checked = super()._check_save(step, metrics, state)
        self._has_saved = True
        given = {**(state or {}), "metrics": checked[1]}
        for passes in self._passes():
            passes.note_counter(lambda at: find_counter(at, self._tracker.everything(), given))
        return checked

    def _late_loaders(self) -> list[Any]:
        loaders = self._loaders()
        return [
            each for each in loaders if not adapter.delegate_of(each) and not batches_over(each)
        ]

    @staticmethod
    def _is_lost(loader: Any) -> bool:
        has_past = loader.iteration > 0 and adapter.shuffles_by_its_past(loader)
        return has_past or adapter.is_active(loader)
