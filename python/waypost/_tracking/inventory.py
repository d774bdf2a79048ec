"""All the tracked objects of a run at one moment, with those inside containers."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from waypost._devices.memory import memory_of
from waypost._devices.seam import has_streams
from waypost._tracking.arrays import TrackedArray
from waypost._tracking.base import Restoring, Tracked, is_module, is_optimizer, is_tensor
from waypost._tracking.containers import TrackedFields, fields_of
from waypost._tracking.inner import optimizers_within
from waypost._tracking.optimizer_loading import parameters_of
from waypost._tracking.stateful import TrackedStateful


def descend(tracked: Tracked) -> Iterator[Tracked]:
    yield tracked
    for child in tracked.children():
        yield from descend(child)


def may_hide_state(tracked: Tracked) -> bool:
    """Whether the object may have optimizers or counters in its attributes."""
    is_ours = type(tracked.obj).__module__.startswith("waypost")
    return is_optimizer(tracked.obj) or (isinstance(tracked, TrackedStateful) and not is_ours)


class Inventory:
    """Each save or resume takes a new one, since a container's contents may have changed."""

    def __init__(self, top: Iterable[Tracked]) -> None:
        self.everything: list[Any] = [each for tracked in top for each in descend(tracked)]
        self.modules = [each for each in self.everything if is_module(each.obj)]
        self.optimizers = [each for each in self.everything if is_optimizer(each.obj)]
        self._ids = {id(each.obj) for each in self.everything}
        self._ids |= {id(each.wrapper.obj) for each in self.everything if each.wrapper}
        self._names: dict[int, str] | None = None
        self._stepped: set[int] | None = None
        self._filled: set[object] | None = None

    def tracked_ids(self) -> Collection[int]:
        return self._ids

    def parameters_by_name(self) -> Mapping[str, Any]:
        return dict(pair for module in self.modules for pair in module.named_parameters())

    def parameter_names(self) -> Mapping[int, str]:
        """The paths of the modules' parameters, by id."""
        if self._names is None:
            # A shared parameter gets its least name, so that the order of tracking does not matter.
            pairs = sorted(self.parameters_by_name().items(), reverse=True)
            self._names = {id(parameter): name for name, parameter in pairs}
        return self._names

    def stepped_ids(self) -> Collection[int]:
        """The ids of the parameters of all optimizers, inner ones too."""
        if self._stepped is None:
            self._stepped = {
                id(parameter)
                for each in filter(may_hide_state, self.everything)
                for optimizer in optimizers_within(each.obj)
                for parameter in parameters_of(optimizer)
            }
        return self._stepped

    def filled_memory(self) -> Collection[object]:
        """The memory of the modules and the tracked arrays, which a resume fills in any case."""
        if self._filled is None:
            arrays = [tensor for each in self.modules for tensor in each.tensors()]
            for each in self.everything:
                if isinstance(each, TrackedArray | TrackedFields):
                    arrays += each.fillable_arrays(Restoring("")).values()
            self._filled = set(map(memory_of, arrays))
        return self._filled

    def devices(self) -> list[Any]:
        """The devices with streams that hold the tracked tensors, in order of first use."""
        tensors = [tensor for each in self.modules for tensor in each.tensors()]
        tensors += [each.obj for each in self.everything if is_tensor(each.obj)]
        if not tensors:  # A dict's contents come and go, so they count only if there is no more.
            dicts = [each.obj for each in self.everything if isinstance(each, TrackedFields)]
            tensors = [one for each in dicts for one in fields_of(each).values() if is_tensor(one)]
        return list(dict.fromkeys(each.device for each in tensors if has_streams(each)))
