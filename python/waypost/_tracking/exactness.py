"""Warns, at the first save that shows it, of state that a resume would lose."""

import sys
import weakref
from collections.abc import Collection, Mapping
from typing import Any

from waypost._errors import warn
from waypost._tracking.base import Capturing
from waypost._tracking.containers import TrackedFields, TrackedItems
from waypost._tracking.inventory import Inventory, descend
from waypost._tracking.refs import TrackedRef
from waypost._tracking.schedules import warn_of_unsaved_schedules
from waypost._tracking.unheld import OptimizersInModules, UnheldTensors


class ExactnessChecks:
    """The checks that look at several objects or several saves. Each kind has its own besides."""

    def __init__(self) -> None:
        self.protected_loaders: weakref.WeakSet[Any] = weakref.WeakSet()  # Tracked or not.
        self._warned: set[tuple[str, str]] = set()  # Paths and topics.
        self._unheld = UnheldTensors()
        self._in_modules = OptimizersInModules()
        self._schedules_checked = False
        self._jax_leaves: dict[str, list[weakref.ref[Any]]] = {}

    def check_save(
        self, inventory: Inventory, entries: Mapping[str, Any], capturing: Capturing
    ) -> None:
        """Also issues the warnings that the objects have left in `capturing`."""
        self._check_untracked_loaders(inventory, capturing)
        self._unheld.warn(inventory.everything, entries, capturing)
        self._in_modules.warn(inventory, entries, capturing)
        if not self._schedules_checked:
            warn_of_unsaved_schedules(inventory.everything, entries, capturing)
            self._schedules_checked = True
        for topic, message in capturing.warnings.items():
            if topic not in self._warned:
                self._warned.add(topic)
                warn(message)
        self.watch_gradients(inventory, is_save=True, exempt=capturing.gradients_seen_to)
        self._warn_of_stale_jax_state(inventory, entries)

    def watch_gradients(
        self, inventory: Inventory, is_save: bool, exempt: Collection[int] = ()
    ) -> None:
        """`exempt` has the ids of the optimizers whose gradients this save does not lose."""
        if optimizers := [(each.path, each.obj) for each in inventory.optimizers]:
            from waypost._tracking.gradients import watch_gradients

            watch_gradients(optimizers, self._warned, is_save, exempt)

    def _check_untracked_loaders(self, inventory: Inventory, capturing: Capturing) -> None:
        if any(getattr(each, "persistent_workers", False) for each in self.protected_loaders):
            from waypost._tracking.loaders import warn_of_untracked_workers

            tracked = {each.loader() for each in inventory.everything}
            warn_of_untracked_workers(set(self.protected_loaders) - tracked, capturing)

    def _warn_of_stale_jax_state(self, inventory: Inventory, entries: Mapping[str, Any]) -> None:
        if (jax := sys.modules.get("jax")) is None:
            return
        for tracked in inventory.everything:
            name = tracked.path
            if tracked.level or not isinstance(tracked, TrackedFields | TrackedItems):
                continue
            if any(isinstance(each, TrackedRef) for each in descend(tracked)):
                continue
            try:
                leaves = jax.tree_util.tree_leaves(entries[name])
            except (TypeError, ValueError):  # It is no JAX tree, as with keys that have no order.
                continue
            arrays = [leaf for leaf in leaves if isinstance(leaf, jax.Array)]
            earlier = [id(reference()) for reference in self._jax_leaves.get(name, ())]
            if arrays and earlier == [id(array) for array in arrays]:
                warn(
                    f"{name!r} holds the very same JAX arrays as at the last save. If the loop "
                    "rebinds it, the tracked one is stale: track a waypost.Ref of it and assign "
                    f"that one's .value, or pass it as save(step, state={{{name!r}: ...}}) instead"
                )
            self._jax_leaves[name] = [weakref.ref(array) for array in arrays]
