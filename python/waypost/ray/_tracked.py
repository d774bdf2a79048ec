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

        # Workers must not see the values of a resume that fails for another object.
        restoring.changes.append(
            Change(
                self.path, lambda: self.obj.load_state_dict(state), lambda: undo, hard_to_undo=True
            )
        )

    def _contents(self) -> Any:
        """The store's state dict, or None if its actor died and lost the contents."""
        for _ in range(2):  # After another handle refills the store, the first call still raises.
            with contextlib.suppress(DamagedError):
                return self.obj.state_dict()
        return None
