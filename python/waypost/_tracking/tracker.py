"""The tracked objects of a run, saved and restored as one."""

import functools
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from waypost import _core
from waypost._codec.decode import Decoding, has_torch
from waypost._codec.encode import encoded
from waypost._codec.leaf_types import find_leaf_types, with_leaf_types
from waypost._codec.safety import Allowed
from waypost._errors import UsageError, some
from waypost._templates.storing import without_refs
from waypost._tracking.advice import INIT_ALONE, completing_advice
from waypost._tracking.applying import apply_changes
from waypost._tracking.attributes import marks_after_resume, marks_of
from waypost._tracking.base import Capturing, Restoring, Tracked, is_module
from waypost._tracking.containers import TrackedFields, TrackedItems, adapt
from waypost._tracking.exactness import ExactnessChecks
from waypost._tracking.generators import devices_in_use, global_states, renumbered
from waypost._tracking.inventory import Inventory, descend, may_hide_state
from waypost._tracking.mixing import MixedObjects
from waypost._tracking.reading import Reading
from waypost._tracking.schedules import plan_lone_restores, plan_new_schedule
from waypost._tracking.selection import Selection
from waypost._tracking.settings import BuiltSettings
from waypost._tracking.trained import frozen_weights_hint, trained_paths


@dataclass(frozen=True)
class ResumeOptions:
    only: list[str] | None
    skip: list[str]
    strict: bool
    allowed: Allowed
    has_init: bool = False
    max_staging_bytes: int | None = None


def _is_same(one: Tracked, other: Tracked) -> bool:
    """Whether both track one object, or a tuple that is written out twice."""
    if type(one.obj) is tuple and type(other.obj) is tuple:
        return list(map(id, one.obj)) == list(map(id, other.obj))
    return type(one) is type(other) and one.obj is other.obj


class Tracker:
    def __init__(self) -> None:
        self.checks = ExactnessChecks()
        self._tracked: dict[str, Tracked] = {}
        self._unrestored: set[str] = set()  # The last resume found these entries untracked.
        self._mixed = MixedObjects()
        self._has_saved = False
        self._early_looks = 16  # So many calls of `due` show whether a loop accumulates gradients.
        self._built = BuiltSettings()
        self._first_marks: dict[str, dict[str, object]] = {}  # By path, from the time of `add`.
        self._interruption: BaseException | None = None

    def _inventory(self) -> Inventory:
        return Inventory(self._tracked.values())

    def add(self, objects: Mapping[Any, Any], on_loader: Callable[[Any], None]) -> None:
        """Adds all the objects, or raises and adds none."""
        added = {}
        for name, obj in objects.items():
            if name in self._tracked and _is_same(adapt(name, obj), self._tracked[name]):
                continue  # A notebook's cell has been run again.
            self.check_name(name)
            if "." in name:
                raise UsageError(
                    f"the name {name!r} cannot hold a dot, which skip= reads as a path"
                )
            added[name] = adapt(name, obj)
        for name, tracked in added.items():
            found: list[Any] = list(descend(tracked))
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
        tracked_ids = self._inventory().tracked_ids
        for each in (one for tracked in added.values() for one in descend(tracked)):
            self._built.add(each, tracked_ids)
            if may_hide_state(each):
                self._first_marks[each.path] = marks_of(each.obj)

    def _check_added(self, found: list[Tracked]) -> None:
        """A subclass may refuse an object, or one inside it, by raising here."""

    def check_name(self, name: object) -> None:
        if not isinstance(name, str):
            raise TypeError(f"a name must be a string, not {name!r}")
        _core.check_entry_name(name, set(self._tracked))

    def check_restored(self) -> None:
        """Going on with an object that is not restored would save over the run's progress."""
        self._mixed.require_none()
        if late := self._unrestored & self._tracked.keys():
            raise UsageError(
                f"{some(sorted(late))} was tracked after resume(), and so was not restored. Call "
                "track() first, or resume() again; to start it afresh, name it in skip="
            )
        if self._early_looks:
            self._early_looks -= 1
            self.checks.watch_gradients(self._inventory(), is_save=False)

    def size_bytes(self) -> int:
        return sum(each.size_bytes() for each in self._inventory().everything)

    def devices(self) -> list[Any]:
        return self._inventory().devices()

    def stepped_tensors(self) -> tuple[list[Any], list[Any], list[Any]]:
        """The optimizers' parameters and state, and the parameters that a forward pass changes."""
        inventory = self._inventory()
        hooked = [
            each
            for each in inventory.optimizers
            if each.runs_step_hooks() and not each.may_be_captured()
        ]
        return (
            [parameter for each in hooked for parameter in each.parameters()],
            [value for each in hooked for value in each.state_values()],
            [weight for each in inventory.modules for weight in each.renormed_weights()],
        )

    def capture(
        self, extra: Mapping[str, Any], scattered: list[str] | None = None
    ) -> tuple[dict[str, Any], str, bytes]:
        """Returns the file's entries, its notes, and the paths at which NaN means a divergence.

        `scattered` is as in `Capturing`.
        """
        inventory = self._inventory()
        capturing = Capturing(
            inventory.parameter_names,
            scattered=scattered,
            tracked_ids=inventory.tracked_ids,
            first_marks=self._first_marks,
        )
        entries = {name: each.capture(capturing) for name, each in self._tracked.items()}
        scalars = {name: found for name in entries if (found := find_leaf_types(entries[name]))}
        trained = trained_paths(inventory, entries, capturing)
        if not self._has_saved and (hint := frozen_weights_hint(inventory)):
            capturing.warn("", "frozen", hint)
        self._has_saved = True
        entries.update(without_refs(dict(extra)))
        entries["rng"] = global_states()  # This is last, since capturing a loader can draw.
        self.checks.check_save(inventory, entries, capturing)
        notes: dict[str, Any] = {"tracked": list(self._tracked), "paths": capturing.notes}
        if used := devices_in_use(inventory.devices):
            notes["devices"] = used
        notes |= {"built": self._built.by_path, "scalars": scalars}
        return entries, json.dumps(notes), trained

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

    def left_out_for_init(self, options: ResumeOptions) -> list[str]:
        """Warnings for a restart whose `only` or `skip` was probably meant for `init` alone."""
        if not options.has_init:
            return []
        models = [name for name, each in self._tracked.items() if is_module(each.obj)]
        only = Selection(options.only, [])
        left = [each for each in options.skip if each.partition(".")[0] in models]
        left += [name for name in self._tracked if not only.wants(name)]
        left += [name for name in models if only.is_divided(name)]
        problem = f"only= and skip= apply to the run's checkpoint too, and leave out {some(left)}"
        return [f"the resume is not exact: {problem}; {INIT_ALONE}"] if left else []

    def restore(self, loader: _core.Loader, options: ResumeOptions) -> list[str]:
        """Restores all that is selected, and returns warnings. A failure changes nothing, unless
        it says that the objects are mixed."""
        return self._read_and_apply(functools.partial(self._restore, loader, options), options)

    def initialize(self, loader: _core.Loader, options: ResumeOptions) -> list[str]:
        """Loads the models alone, from a checkpoint or from a bare state dict."""
        return self._read_and_apply(functools.partial(self._initialize, loader, options), options)

    def _of_all_ranks(self, ours: set[str]) -> set[str]:
        return ours

    def _read_and_apply(
        self, attempt: Callable[[Reading], list[str]], options: ResumeOptions
    ) -> list[str]:
        return self._mixed.resume(attempt, Reading(options.max_staging_bytes, self._of_all_ranks))

    def _restore(self, loader: _core.Loader, options: ResumeOptions, reading: Reading) -> list[str]:
        restoring, how, notes = self._begin(loader, options)
        selection, present = restoring.selection, loader.keys()
        wanted = [name for name in self._tracked if selection.wants(name)]
        found = [name for name in wanted if name in present]
        with_rng = selection.wants("rng")
        names = found + ["rng"] * (with_rng and "rng" in present)
        receivers = {name: self._tracked[name] for name in found}
        saved = self._read(
            loader, names, restoring, lambda: reading.decode(loader, how, restoring, receivers)
        )
        moves = self._device_moves(notes.get("devices", {}), how.origins)

        for name in found:
            pattern = notes.get("scalars", {}).get(name)
            saved[name] = with_leaf_types(saved[name], pattern, how.origins)
        absent = [name for name in wanted if name not in present]
        states = {self._tracked[name]: saved[name] for name in found}

        with completing_advice(restoring, states, absent):
            for name in absent:
                problem = f"the file has no such entry, only {some(present)}"
                renamed = "if it is one of those, track it under that name"
                if not found:
                    fresh = "for the starting weights of a new run, use init="
                    restoring.refuse(name, f"{problem}; {renamed}; {fresh}")
                if restoring.strict and name in notes.get("tracked", ()):
                    restoring.refuse(
                        name, f"the checkpoint is slim; to take the rest, pass only={found}"
                    )
                if len(present) > len({*found, "step", "metrics", "rng"} & {*present}):
                    problem += f"; {renamed}"
                restoring.refuse_or_warn(name, problem)
            for name in found:
                restoring.add(self._tracked[name], saved[name])
            last_time = notes.get("built", {})
            for each in restoring.restored:
                plan_new_schedule(each, saved, self._built.changed(each, last_time), restoring)
            plan_lone_restores(self._inventory().everything, restoring)
            untracked = [name for name in notes.get("tracked", []) if name not in self._tracked]
            if (left := [name for name in untracked if selection.wants(name)]) and self._tracked:
                restoring.warnings.append(
                    f"the resume is not exact: {some(left)} was saved, but is not tracked now. "
                    f"Track it before resuming, or pass {selection.skip_argument(left)}"
                )
            rng = self._choose_rng(saved.get("rng"), moves, restoring) if with_rng else {}
            reading.drop_repeated_changes(restoring)
            apply_changes(restoring, rng, self._postpone)
        if restoring.is_rehearsal:
            return []
        self._unrestored = set(left)
        for each in restoring.restored:
            if (first := self._first_marks.get(each.path)) is not None:
                self._first_marks[each.path] = marks_after_resume(each.obj, first)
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

    def _initialize(
        self, loader: _core.Loader, options: ResumeOptions, reading: Reading
    ) -> list[str]:
        restoring, how, _ = self._begin(loader, options)
        restoring.weights_only = True
        wanted = [each for name, each in self._tracked.items() if restoring.selection.wants(name)]
        models = [each for each in wanted if is_module(each.obj)]
        models = models or [each for each in wanted if options.only is not None]
        if not models:
            raise UsageError(
                f"init= gives a tracked model its weights; track one, or use only=; {INIT_ALONE}"
            )
        present = loader.keys()
        sources = {each.path: each for each in models if each.path in present}
        if not sources and len(models) == 1:
            usual = ("model", "state_dict", "model_state_dict", "model_state")
            sources = dict.fromkeys([key for key in usual if key in present][:1], models[0])
        receivers = sources or ({"": models[0]} if len(models) == 1 else {})
        decode = functools.partial(reading.decode, loader, how, restoring, receivers)
        saved = self._read(loader, list(sources), restoring, decode) if sources else decode()
        states = {model: saved[key] for key, model in sources.items()}
        if not sources and len(models) == 1:
            states = {models[0]: saved}
        absent = [model.path for model in models if model not in states]
        with completing_advice(restoring, states, absent):
            for model, state in states.items():
                restoring.add(model, state)
            for path in absent:
                problem = f"the file has no such entry, only {some(present)}"
                if not sources:
                    restoring.refuse(path, problem)
                restoring.refuse_or_warn(path, problem)
            reading.drop_repeated_changes(restoring)
            apply_changes(restoring, {}, self._postpone)
        return restoring.warnings

    def _read(
        self,
        loader: _core.Loader,
        names: list[str],
        restoring: Restoring,
        decode: Callable[[], Any],
    ) -> Any:
        """Loads these top-level entries."""
        loader.select(names)
        return decode()

    def _begin(
        self, loader: _core.Loader, options: ResumeOptions
    ) -> tuple[Restoring, Decoding, dict[str, Any]]:
        notes = json.loads(loader.notes or "{}")
        how = Decoding(options.allowed, use_torch=has_torch(), map_location="cpu")
        inventory = self._inventory()
        restoring = Restoring(
            loader.name,
            Selection(options.only, options.skip),
            options.strict,
            inventory.parameter_names,
            notes.get("paths", {}),
            how.origins,
            tracked_ids=inventory.tracked_ids,
            stepped_ids=inventory.stepped_ids,
            parameters_by_name=inventory.parameters_by_name,
            filled_memory=inventory.filled_memory,
        )
        for name in (*self._tracked, *loader.keys(), "rng"):
            restoring.selection.wants(name)
        restoring.selection.unmatched -= {
            each for each in options.skip if loader.has(each.encode(errors="surrogatepass"))
        }
        return restoring, how, notes

    def _device_moves(
        self, before: Mapping[str, list[int]], origins: dict[int, str]
    ) -> dict[str, dict[int, int]]:
        """A job may get other devices than last time. Returns each one's new index by its old, for
        each kind that has as many in use as before, and rewrites `origins` to match."""
        now = devices_in_use(self.devices) if before else {}
        moves = {
            kind: dict(zip(before[kind], indexes, strict=True))
            for kind, indexes in now.items()
            if len(before.get(kind, ())) == len(indexes)
        }
        names = {f"{kind}:{a}": f"{kind}:{b}" for kind in moves for a, b in moves[kind].items()}
        origins.update({key: names[name] for key, name in origins.items() if name in names})
        return moves | {kind: {} for kind in now.keys() & before.keys() - moves.keys()}

    @staticmethod
    def _choose_rng(
        saved: Any, moves: Mapping[str, Mapping[int, int]], restoring: Restoring
    ) -> dict[str, Any]:
        if not isinstance(saved, Mapping) or "python" not in saved:
            skip = restoring.selection.skip_argument(["rng"])
            restoring.warnings.append(
                f"the resume is not exact: {restoring.file} has no state for the random "
                f"generators. Pass {skip} if that is expected"
            )
            return {}
        selection, current = restoring.selection, global_states()
        saved = dict(saved)
        for kind in moves.keys() & saved.keys() & current.keys():
            if moves[kind]:
                saved[kind] = renumbered(saved[kind], current[kind], moves[kind])
            elif selection.wants(f"rng.{kind}"):
                restoring.warnings.append(
                    "the resume is not exact: the tracked objects are on another number of "
                    f"{kind} devices than they were, and each device has its own random generator. "
                    f"Pass {selection.skip_argument([f'rng.{kind}'])} if that is expected"
                )
        return {
            kind: selection.merge(f"rng.{kind}", current.get(kind), saved[kind])
            for kind in saved
            if selection.wants(f"rng.{kind}")
        }
