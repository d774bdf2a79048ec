"""Gets a run's staging memory ready before its first save."""

from waypost import _core
from waypost._devices.pinning import PinningAhead, unpin_released
from waypost._devices.seam import device_named
from waypost._tracking import Tracker


class StagingPreparer:
    def __init__(self) -> None:
        self.is_needed = True  # The first save shows the true size, and ends the need.
        self._calls = 0
        self._pinning: PinningAhead | None = None

    def on_due(self, engine: _core.Engine, tracker: Tracker) -> None:
        """An optimizer has no state before its first step, so this looks again now and then."""
        self._calls += 1
        if not self.is_needed or self._calls.bit_count() > 1:
            return
        size_bytes = tracker.size_bytes()
        if (staging := engine.expect_state(size_bytes)) is not None:
            self.cancel()
            unpin_released()
            if devices := tracker.devices():
                self._pinning = PinningAhead(staging, size_bytes, device_named(devices[0]))

    def wait(self) -> None:
        if self._pinning is not None:
            self._pinning.wait()

    def cancel(self) -> None:
        if self._pinning is not None:
            self._pinning.cancel()
