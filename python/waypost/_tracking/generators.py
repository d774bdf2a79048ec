"""Random generators: those that are tracked, and the global ones that every save includes."""

import importlib
import importlib.util
import random
import sys
from collections.abc import Callable, Mapping
from typing import Any

from waypost._devices.seam import STREAMED_TYPES
from waypost._tracking.base import Capturing, Restoring, Tracked, is_a


def _plain(state: Any) -> Any:
    """NumPy's states hold uint32 arrays, which older versions of torch cannot load."""
    if isinstance(state, Mapping):
        return {key: _plain(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def _accessors(obj: Any) -> Any:
    """The functions that get and set a generator's state, or None for any other object."""
    if isinstance(obj, random.Random) and not isinstance(obj, random.SystemRandom):
        return obj.getstate, obj.setstate
    if is_a(obj, "torch", "Generator"):
        return obj.get_state, obj.set_state
    if is_a(obj, "numpy.random", "RandomState"):
        return lambda: _plain(obj.get_state(legacy=False)), obj.set_state
    bits = obj.bit_generator if is_a(obj, "numpy.random", "Generator") else obj
    if is_a(bits, "numpy.random", "BitGenerator"):
        return lambda: _plain(bits.state), lambda state: setattr(bits, "state", state)
    return None


def is_generator(obj: Any) -> bool:
    return _accessors(obj) is not None


class TrackedGenerator(Tracked):
    def __init__(self, path: str, obj: Any) -> None:
        super().__init__(path, obj)
        self._get, self._set = _accessors(obj)

    def capture(self, capturing: Capturing) -> Any:
        return self._get()

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        saved = restoring.selection.merge(self.path, self._get(), saved)
        restoring.plan_assignment(self.path, self._set, saved, self._get)


def _device_kinds() -> list[str]:
    return [*sorted(STREAMED_TYPES), "xpu"]


def _device_states(torch: Any) -> dict[str, Any]:
    """The states of the devices in use. Asking another device would initialize it."""
    states = {}
    for kind in _device_kinds():
        backend = getattr(torch, kind, None)
        if backend is not None and backend.is_initialized():
            states[kind] = backend.get_rng_state_all()
    if (xla := sys.modules.get("torch_xla.core.xla_model")) is not None:
        states["xla"] = xla.get_rng_state()
    return states


def global_states() -> dict[str, Any]:
    states: dict[str, Any] = {"python": random.getstate()}
    if (numpy := sys.modules.get("numpy")) is not None:
        states["numpy"] = _plain(numpy.random.get_state(legacy=False))
    if (torch := sys.modules.get("torch")) is not None:
        states["torch"] = torch.get_rng_state()
        states.update(_device_states(torch))
    return states


def devices_in_use(holding_tensors: Callable[[], list[Any]]) -> dict[str, list[int]]:
    """The indexes of the job's devices, by kind: those that hold tensors, or else the current."""
    backends = {kind: getattr(sys.modules.get("torch"), kind, None) for kind in STREAMED_TYPES}
    started = {kind: each for kind, each in backends.items() if each and each.is_initialized()}
    devices = holding_tensors() if started else []
    return {
        kind: [each.index for each in devices if each.type == kind] or [backend.current_device()]
        for kind, backend in started.items()
    }


def renumbered(saved: list[Any], current: list[Any], moves: Mapping[int, int]) -> list[Any]:
    """The devices' saved states, each at the index that its device has now."""
    states = [*saved[: len(current)], *current[len(saved) :]]
    for before, now in moves.items():
        states[now] = saved[before]
    return states


def set_global_states(states: Mapping[str, Any]) -> list[str]:
    """Sets the global generators, and returns the names of those that this process lacks."""
    return [kind for kind, state in states.items() if not _set_global_state(kind, state)]


def _set_global_state(kind: str, state: Any) -> bool:
    if kind == "python":
        random.setstate(state)
        return True
    package = {"numpy": "numpy", "xla": "torch_xla"}.get(kind, "torch")
    if sys.modules.get(package) is None and importlib.util.find_spec(package) is None:
        return False
    module = importlib.import_module("torch_xla.core.xla_model" if kind == "xla" else package)
    if kind == "numpy":
        module.random.set_state(state)
    elif kind in ("torch", "xla"):
        module.set_rng_state(state)
    elif kind in _device_kinds() and hasattr(module, kind):
        backend = getattr(module, kind)
        if backend.device_count() > 0:
            backend.init()  # Otherwise a queued `manual_seed` would be applied after this.
        backend.set_rng_state_all(state[: backend.device_count()])
        return bool(backend.device_count() >= len(state))
    else:
        return False
    return True
