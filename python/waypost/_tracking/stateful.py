"""Anything else with `state_dict` and `load_state_dict`."""

import copy
from collections.abc import Mapping
from typing import Any

from waypost._tracking.base import Capturing, Change, Restoring, Tracked, Undo, is_tensor, mismatch

_GENERATOR = "_generator_state"


def on_devices(saved: Any, current: Any, origins: Mapping[int, str], depth: int = 0) -> Any:
    """Moves each tensor to the device of its counterpart, or else to the one it was saved from."""
    if is_tensor(saved):
        from waypost._tensors import usable_device

        origin = origins.get(id(saved))
        device = current.device if is_tensor(current) else origin and usable_device(origin)
        if device and device != saved.device:
            return saved.detach().to(device).requires_grad_(saved.requires_grad)
    elif depth < 16 and isinstance(saved, dict) and (origins or isinstance(current, Mapping)):
        counterparts = current if isinstance(current, Mapping) else {}
        for key, value in saved.items():
            saved[key] = on_devices(value, counterparts.get(key), origins, depth + 1)
    elif depth < 16 and type(saved) in (list, tuple):
        others = current if isinstance(current, list | tuple) else ()
        if origins or others:
            items = [
                on_devices(value, others[i] if i < len(others) else None, origins, depth + 1)
                for i, value in enumerate(saved)
            ]
            if any(new is not old for new, old in zip(items, saved, strict=True)):
                return type(saved)(items)
    return saved


class TrackedStateful(Tracked):
    def capture(self, capturing: Capturing) -> Any:
        return self.obj.state_dict()

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        current = self.obj.state_dict()
        state = restoring.selection.merge(
            self.path, current, on_devices(saved, current, restoring.origins)
        )

        def back_up() -> Undo:
            before = copy.deepcopy(current)
            return lambda: self.obj.load_state_dict(before)

        restoring.changes.append(
            Change(self.path, lambda: self.obj.load_state_dict(state), back_up)
        )


class TrackedLoader(Tracked):
    """torchdata's StatefulDataLoader, whose `state_dict` starts an iterator if there is none."""

    def capture(self, capturing: Capturing) -> Any:
        state = self.obj.state_dict()
        if self.obj.generator is None:
            return state
        # Its own state misses the draws that each new iterator makes from this generator.
        return {**state, _GENERATOR: self.obj.generator.get_state()}

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        # Closing over `restoring` would make a cycle that keeps the loaded state alive.
        loader, file = self.obj, restoring.file
        state = dict(restoring.expect_mapping(self.path, saved))
        generator_state = state.pop(_GENERATOR, None)

        def apply() -> None:
            loader.load_state_dict(state)
            try:
                # Starts the iterator now, before the global generators get their saved states.
                loader.state_dict()
            except (AssertionError, KeyError) as error:
                raise mismatch(
                    file,
                    self.path,
                    f"its position does not fit ({error}); was num_workers changed? "
                    f"To start the epoch afresh, pass skip=[{self.path!r}]",
                ) from error
            if generator_state is not None and loader.generator is not None:
                loader.generator.set_state(generator_state)

        def back_up() -> Undo:
            attributes = dict(vars(loader))
            generators = (loader.generator, getattr(loader.sampler, "generator", None))
            states = [(each, each.get_state()) for each in generators if each is not None]

            def undo() -> None:
                vars(loader).update(attributes)
                for generator, before in states:
                    generator.set_state(before)

            return undo

        restoring.changes.append(Change(self.path, apply, back_up, late=True))
