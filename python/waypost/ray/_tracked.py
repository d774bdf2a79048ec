"""How a `Run` restores the store, which may have lost its contents."""

import contextlib
from typing import Any

from waypost._errors import DamagedError
from waypost._tracking.base import Change, Restoring
from waypost._tracking.stateful import TrackedStateful


class TrackedStore(TrackedStateful):
    """Any state fits a store, and its views need no copy to go back to."""

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        self._check_class(restoring)
        current = self._contents()
        state = restoring.selection.merge(self.path, current, saved)

        def undo() -> None:
            # Emptying a refilled store would pass the loss off as a store with no keys.
            if current is not None:
                self.obj.load_state_dict(current)

        # Late, so that workers do not see the values of a resume that fails for another object.
        restoring.changes.append(
            Change(self.path, lambda: self.obj.load_state_dict(state), lambda: undo, late=True)
        )

    def _contents(self) -> Any:
        """None if they are lost."""
        for _ in range(2):  # After another handle has refilled it, this one is told so once.
            with contextlib.suppress(DamagedError):
                return self.obj.state_dict()
        return None
