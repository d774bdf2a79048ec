"""The tracked objects of a run, saved and restored as one."""

import functools
import json
import sys
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from waypost import _core
from waypost._codec.decode import Decoding, decode, has_torch
from waypost._codec.encode import encoded
from waypost._codec.safety import Allowed
from waypost._errors import UsageError, some, warn
from waypost._tracking.applying import apply_changes
from waypost._tracking.attributes import marks_of
from waypost._tracking.base import (
    Capturing,
    Restoring,
    Tracked,
    is_module,
    is_optimizer,
)
from waypost._tracking.containers import TrackedFields, TrackedItems, adapt
from waypost._tracking.generators import global_states
from waypost._tracking.inner import optimizers_within
from waypost._tracking.numpy_scalars import find_scalars, with_scalars
from waypost._tracking.optimizer_loading import parameters_of
from waypost._tracking.schedules import (
    plan_lone_restores,
    plan_new_schedule,
    warn_of_unsaved_schedules,
)
from waypost._tracking.selection import Selection
from waypost._tracking.settings import BuiltSettings
from waypost._tracking.stateful import TrackedStateful
from waypost._tracking.unheld import UnheldTensors


@dataclass(frozen=True)
class ResumeOptions:
    only: list[str] | None
    skip: list[str]
    strict: bool
    allowed: Allowed


def _descend(tracked: Tracked) -> Iterator[Tracked]:
    yield tracked
    for child in tracked.children():
        yield from _descend(child)


def _may_hide_state(tracked: Tracked) -> bool:
    """Whether the object may have optimizers or counters in its attributes."""
    is_ours = type(tracked.obj).__module__.startswith("waypost")
    return is_optimizer(tracked.obj) or (isinstance(tracked, TrackedStateful) and not is_ours)


def _identity(tracked: Tracked) -> object:
    """What is equal for two tracks of one object, or of a tuple that is written out twice."""
    return type(tracked), tuple(map(id, tracked.obj)) if type(tracked.obj) is tuple else id(
        tracked.obj
    )


class Tracker:
    def __init__(self) -> None:
        self._tracked: dict[str, Tracked] = {}
        self._unrestored: set[str] = set()  # The last resume found these entries untracked.
        self._jax_leaves: dict[str, list[weakref.ref[Any]]] = {}
        self._schedules_checked = False
        self._early_looks = 16  # So many calls of `due` show whether a loop accumulates gradients.
        self._built = BuiltSettings()
        self._first_marks: dict[str, dict[str, object]] = {}  # By path, from the time of `add`.
        self._unheld = UnheldTensors()
        self._interruption: BaseException | None = None
        self._warned: set[tuple[str, str]] = set()
        self.protected: weakref.WeakSet[Any] = weakref.WeakSet()  # Loaders, tracked or not.

    def _all(self, test: Callable[[Any], bool] = lambda obj: True) -> list[Any]:
        """The `Tracked` of each object that passes the test, inside containers too."""
        return [each for top in self._tracked.values() for each in _descend(top) if test(each.obj)]

    def _parameter_names(self) -> Callable[[], Mapping[int, str]]:
        @functools.cache
        def names() -> Mapping[int, str]:
            pairs = [pair for module in self._all(is_module) for pair in module.named_parameters()]
            # A shared parameter gets its least name, so that the order of tracking does not matter.
            pairs.sort(key=lambda pair: pair[0], reverse=True)
            return {id(parameter): name for name, parameter in pairs}

        return names

    def _tracked_ids(self) -> Callable[[], Collection[int]]:
        return functools.cache(lambda: {id(each.obj) for each in self._all()})

    def _stepped_ids(self) -> Callable[[], Collection[int]]:
        @functools.cache
        def ids() -> Collection[int]:
            optimizers = [
                one
                for each in self._all()
                if _may_hide_state(each)
                for one in optimizers_within(each.obj)
            ]
            return {id(parameter) for each in optimizers for parameter in parameters_of(each)}

        return ids

    def add(self, objects: Mapping[Any, Any], on_loader: Callable[[Any], None]) -> None:
        """Adds all the objects, or raises and adds none."""
        added = {}
        for name, obj in objects.items():
            if name in self._tracked and _identity(adapt(name, obj)) == _identity(
                self._tracked[name]
            ):
                continue  # A notebook's cell has been run again.
            self.check_name(name)
            if "." in name:
                raise UsageError(
                    f"the name {name!r} cannot hold a dot, which skip= reads as a path"
                )
            added[name] = adapt(name, obj)
        for name, tracked in added.items():
            found: list[Any] = list(_descend(tracked))
            self._check_added(found)
            tracked.first_paths = {each.path for each in found}
            for each in found:
                each.start_watching()
                each.warn_if_inexact()
                if (loader := each.loader()) is not None:
                    on_loader(loader)
            if isinstance(tracked, TrackedFields | TrackedItems) and not tracked.children():
                with encoded({name: tracked.capture(Capturing(dict))}):
                    pass  # A value that cannot be saved fails now, and not at the first save.
        self._tracked.update(added)
        tracked_ids = self._tracked_ids()
        for each in (one for tracked in added.values() for one in _descend(tracked)):
            self._built.add(each, tracked_ids)
            if _may_hide_state(each):
                self._first_marks[each.path] = marks_of(each.obj)

    def _check_added(self, found: list[Tracked]) -> None:
        """A subclass may refuse an object, or one inside it, by raising here."""

    def check_name(self, name: object) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a name must be a string, not {name!r}")
        _core.check_entry_name(name, set(self._tracked))

    def check_restored(self) -> None:
        """Going on with an object that was tracked too late would save over the run's progress."""
        if late := self._unrestored & self._tracked.keys():
            raise UsageError(
                f"{some(sorted(late))} was tracked after resume(), and so was not restored. Call "
                "track() first, or resume() again; to start it afresh, name it in skip="
            )
        if self._early_looks:
            self._early_looks -= 1
            self._watch_gradients(is_save=False)

    def _watch_gradients(self, is_save: bool) -> None:
        if optimizers := [(each.path, each.obj) for each in self._all(is_optimizer)]:
            from waypost._tracking.gradients import watch_gradients

            watch_gradients(optimizers, self._warned, is_save)

    def size_bytes(self) -> int:
        return sum(each.size_bytes() for each in self._all())

    def stepped_tensors(self) -> tuple[list[Any], list[Any], list[Any]]:
        """The optimizers' parameters and state, and the parameters that a forward pass changes."""
        parameters, state, renormed = [], [], []
        for each in self._all():
            if is_module(each.obj):
                renormed += each.renormed_weights()
            elif is_optimizer(each.obj) and each.runs_step_hooks():
                parameters += each.parameters()
                state += each.state_values()
        return parameters, state, renormed

    def capture(
        self, extra: Mapping[str, Any], scattered: list[str] | None = None
    ) -> tuple[dict[str, Any], str]:
        """Returns the file's entries, and its notes. `scattered` is as in `Capturing`."""
        capturing = Capturing(
            self._parameter_names(),
            scattered=scattered,
            tracked_ids=self._tracked_ids(),
            first_marks=self._first_marks,
        )
        entries = {name: each.capture(capturing) for name, each in self._tracked.items()}
        scalars = {name: found for name in entries if (found := find_scalars(entries[name]))}
        entries.update(extra)
        entries["rng"] = global_states()  # This is last, since capturing a loader can draw.
        self._check_untracked_loaders(capturing)
        everything = self._all()
        self._unheld.warn(everything, entries, capturing)
        if not self._schedules_checked:
            warn_of_unsaved_schedules(everything, entries, capturing)
            self._schedules_checked = True
        for topic, message in capturing.warnings.items():
            if topic not in self._warned:
                self._warned.add(topic)
                warn(message)
        self._watch_gradients(is_save=True)
        self._warn_of_stale_jax_state(entries)
        notes = {"tracked": list(self._tracked), "paths": capturing.notes}
        return entries, json.dumps(notes | {"built": self._built.by_path, "scalars": scalars})

    def _check_untracked_loaders(self, capturing: Capturing) -> None:
        if any(getattr(loader, "persistent_workers", False) for loader in self.protected):
            from waypost._tracking.loaders import warn_of_untracked_workers

            tracked = {each.loader() for each in self._all()}
            warn_of_untracked_workers(set(self.protected) - tracked, capturing)

    def _warn_of_stale_jax_state(self, entries: Mapping[str, Any]) -> None:
        jax = sys.modules.get("jax")
        for name, tracked in self._tracked.items():
            if jax is None or not isinstance(tracked, TrackedFields | TrackedItems):
                continue
            leaves = jax.tree_util.tree_leaves(entries[name])
            arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
            earlier = [id(reference()) for reference in self._jax_leaves.get(name, ())]
            if arrays and earlier == [id(array) for array in arrays]:
                warn(
                    f"{name!r} holds the very same JAX arrays as at the last save. If the loop "
                    "rebinds it, the tracked one is stale: pass it as "
                    f"save(step, state={{{name!r}: ...}}) instead"
                )
            self._jax_leaves[name] = [weakref.ref(array) for array in arrays]

    def check_options(self, options: ResumeOptions) -> None:
        known = [*self._tracked, "rng"]
        for pattern in options.only or ():
            if pattern.partition(".")[0] not in known:
                raise UsageError(f"only= names {pattern!r}, but what is tracked is {some(known)}")

    def unknown_skips(self, options: ResumeOptions) -> list[str]:
        """Warnings for a new run, where no file shows whether a name in `skip` is a typo."""
        names = [
            each for each in options.skip if each.partition(".")[0] not in (*self._tracked, "rng")
        ]
        return [f"skip= names {some(names)}, which is not tracked"] if names else []

    def restore(self, loader: _core.Loader, options: ResumeOptions) -> list[str]:
        """Restores all that is selected, or raises and changes nothing. Returns warnings."""
        restoring, how, notes = self._begin(loader, options)
        selection, present = restoring.selection, loader.keys()
        wanted = [name for name in self._tracked if selection.wants(name)]
        found = [name for name in wanted if name in present]
        with_rng = selection.wants("rng")
        names = found + ["rng"] * (with_rng and "rng" in present)
        saved = self._read(loader, names, how, restoring)

        for name in wanted:
            if name not in present:
                problem = f"the file has no such entry, only {some(present)}"
                if not found:
                    restoring.refuse(name, f"{problem}; for starting weights, use init=")
                if len(present) > len({*found, "step", "metrics", "rng"} & {*present}):
                    problem += "; if it is one of those, track it under that name"
                restoring.refuse_or_warn(name, problem)
        for name in found:
            saved[name] = with_scalars(saved[name], notes.get("scalars", {}).get(name))
            restoring.add(self._tracked[name], saved[name])
        last_time = notes.get("built", {})
        for each in restoring.restored:
            plan_new_schedule(each, saved, self._built.changed(each, last_time), restoring)
        plan_lone_restores(self._all(), restoring)
        untracked = [name for name in notes.get("tracked", []) if name not in self._tracked]
        if (left := [name for name in untracked if selection.wants(name)]) and self._tracked:
            restoring.warnings.append(
                f"the resume is not exact: {some(left)} was saved, but is not tracked now. "
                "Track it before resuming, or name it in skip="
            )
        rng = self._choose_rng(saved.get("rng"), restoring) if with_rng else {}
        apply_changes(restoring, rng, self._postpone)
        self._unrestored = set(left)
        return restoring.warnings + self._built.warnings(restoring, last_time)

    def _postpone(self, interruption: BaseException) -> None:
        self._interruption = interruption

    def raise_interruption(self) -> None:
        """Raises a Ctrl-C that came too late to stop the last resume, now that it is complete."""
        if self._interruption is not None:
            try:
                raise self._interruption
            finally:
                self._interruption = None

    def initialize(self, loader: _core.Loader, options: ResumeOptions) -> list[str]:
        """Loads the models alone, from a checkpoint or from a bare state dict."""
        restoring, how, _ = self._begin(loader, options)
        restoring.weights_only = True
        wanted = [each for name, each in self._tracked.items() if restoring.selection.wants(name)]
        models = [each for each in wanted if is_module(each.obj)]
        models = models or [each for each in wanted if options.only is not None]
        if not models:
            raise UsageError("init= gives a tracked model its weights; track one, or use only=")
        present = loader.keys()
        sources = {each.path: each for each in models if each.path in present}
        if not sources and len(models) == 1:
            usual = ("model", "state_dict", "model_state_dict", "model_state")
            sources = dict.fromkeys([key for key in usual if key in present][:1], models[0])
        saved = (
            self._read(loader, list(sources), how, restoring) if sources else decode(loader, how)
        )
        for key, model in sources.items():
            restoring.add(model, saved[key])
        if not sources and len(models) == 1:
            restoring.add(models[0], saved)
        for model in models:
            if model not in restoring.restored:
                complain = restoring.refuse_or_warn if sources else restoring.refuse
                complain(model.path, f"the file has no such entry, only {some(present)}")
        apply_changes(restoring, {}, self._postpone)
        return restoring.warnings

    def _read(
        self, loader: _core.Loader, names: list[str], how: Decoding, restoring: Restoring
    ) -> Any:
        """Loads these top-level entries."""
        loader.select(names)
        return decode(loader, how)

    def _begin(
        self, loader: _core.Loader, options: ResumeOptions
    ) -> tuple[Restoring, Decoding, dict[str, Any]]:
        notes = json.loads(loader.notes or "{}")
        how = Decoding(options.allowed, use_torch=has_torch(), map_location="cpu")
        restoring = Restoring(
            loader.name,
            Selection(options.only, options.skip),
            options.strict,
            self._parameter_names(),
            notes.get("paths", {}),
            how.origins,
            tracked_ids=self._tracked_ids(),
            stepped_ids=self._stepped_ids(),
        )
        for name in (*self._tracked, *loader.keys(), "rng"):
            restoring.selection.wants(name)
        restoring.selection.unmatched -= {
            each for each in options.skip if loader.has(each.encode(errors="surrogatepass"))
        }
        return restoring, how, notes

    @staticmethod
    def _choose_rng(saved: Any, restoring: Restoring) -> dict[str, Any]:
        if not isinstance(saved, Mapping) or "python" not in saved:
            restoring.warnings.append(
                f"the resume is not exact: {restoring.file} has no state for the random "
                "generators. Pass skip=['rng'] if that is expected"
            )
            return {}
        selection, current = restoring.selection, global_states()
        return {
            kind: selection.merge(f"rng.{kind}", current.get(kind), saved[kind])
            for kind in saved
            if selection.wants(f"rng.{kind}")
        }
