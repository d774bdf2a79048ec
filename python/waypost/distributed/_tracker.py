"""The tracked objects of one rank.

Shared objects are the same on every rank, or are DTensors, and are stored once. A rank's own
objects are stored for each rank: those given to `track_local`, loaders, and the global generators.
"""

import dataclasses
import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from waypost import _core
from waypost._codec.decode import Decoding
from waypost._errors import UsageError, some
from waypost._tracking import ResumeOptions, Tracker
from waypost._tracking.base import Capturing, Restoring, Tracked, is_loader, is_module
from waypost._tracking.modules import all_modules
from waypost._tracking.optimizers import TrackedOptimizer
from waypost._trees import KeyPath, dotted
from waypost.distributed._flat import flatten, map_entries, marker
from waypost.distributed._layouts import Layouts

RANKS = "ranks"  # The top-level dict of what each rank saved for itself.


@dataclass(frozen=True)
class Captured:
    shared: dict[str, tuple[KeyPath, Any]]  # By key.
    first_only: set[str]  # The keys whose values may rightly differ from rank 0's.
    outline: dict[str, Any]
    own: dict[str, Any]
    notes: str


class _FittingRestoring(Restoring):
    fit: Callable[[Tracked, Any, Restoring], Any]

    def add(self, tracked: Tracked, saved: Any) -> None:
        super().add(tracked, self.fit(tracked, saved, self))


class RankTracker(Tracker):
    def __init__(self, rank: int, size: int, confirm: Callable[[], object]) -> None:
        """`confirm` returns once all ranks have come as far in a resume; it raises if one fails."""
        super().__init__()
        self._rank, self._size, self._confirm = rank, size, confirm
        self.local: set[str] = set()
        self._layouts = Layouts({}, {})

    def check_name(self, name: object) -> None:
        if name == RANKS:
            raise UsageError(f"the name {RANKS!r} is reserved in a distributed run; choose another")
        super().check_name(name)

    def _own_names(self) -> set[str]:
        """A loader's position is a rank's own, however it was tracked."""
        return self.local | {
            each.path for each in self._all(is_loader) if each.path in self._tracked
        }

    def size_bytes(self) -> int:
        own = self._own_names()
        sizes = [(each.path.partition(".")[0] in own, each.size_bytes()) for each in self._all()]
        shared = sum(size for is_own, size in sizes if not is_own)
        share = min(shared, shared // self._size * 9 // 8)  # Shares are never quite even.
        return share + sum(size for is_own, size in sizes if is_own)

    def capture_share(self, extra: Mapping[str, Any]) -> Captured:
        state, notes = self.capture(extra)
        own = {name: state.pop(name) for name in (*sorted(self._own_names()), "rng")}
        shared, outline = flatten(state)
        outline[RANKS] = {rank: marker(f"{RANKS}.{rank}") for rank in range(self._size)}
        # DDP sends rank 0's buffers to the others at each forward pass.
        buffers = {
            _memory_of(buffer)
            for each in self._all(is_module)
            for module in all_modules(each.obj)
            for buffer in module._buffers.values()
            if buffer is not None
        }
        first_only = {
            key
            for key, (path, value) in shared.items()
            if path[0] in extra
            or (buffers and isinstance(value, torch.Tensor) and _memory_of(value) in buffers)
        }
        facts = {
            "world_size": self._size,
            "dtensors": [key for key, (_, value) in shared.items() if isinstance(value, DTensor)],
        }
        return Captured(shared, first_only, outline, own, json.dumps(json.loads(notes) | facts))

    def _bare_names(self) -> dict[int, str]:
        """The parameters' names by id, as DCP's `get_state_dict` gives them."""
        return {
            id(parameter): name.removeprefix(each.path + ".")
            for each in self._all(is_module)
            for name, parameter in each.named_parameters()
        }

    def prepare_layouts(self) -> None:
        own, capturing = self._own_names(), Capturing(dict)
        everything = [each for each in self._all() if each.path.partition(".")[0] not in own]
        holders = {each.path for each in everything if each.children()}
        live: dict[str, DTensor] = {}

        def note(path: KeyPath, value: Any) -> None:
            if isinstance(value, DTensor):
                live[dotted(path)] = value

        for each in everything:
            if each.path in holders:  # Capturing it would start a loader inside.
                map_entries(each._contents(), (each.path,), note)
            elif not is_loader(each.obj):
                map_entries(each.capture(capturing), (each.path,), note)
        names = self._bare_names()
        parameters = {
            f"{each.path}.state.{label}": parameter
            for each in everything
            if isinstance(each, TrackedOptimizer)
            for number, parameter in enumerate(each.parameters())
            for label in (number, names.get(id(parameter), number))
            if isinstance(parameter, DTensor)
        }
        self._layouts = Layouts(live, parameters)

    def open(self, path: Path) -> tuple[_core.Loader, str]:
        """Returns what this rank needs of a checkpoint, and the id of the save that made it."""
        self.prepare_layouts()
        if not _core.is_dcp_folder(path):
            return _core.Loader.from_path(path, True), ""
        folder = _core.DcpFolder.open(path)
        blocks = self._layouts.blocks(folder.shapes())
        return folder.loader(self._rank, self._size, blocks), folder.attempt

    def restore(self, loader: _core.Loader, options: ResumeOptions) -> list[str]:
        notes = json.loads(loader.notes or "{}")
        self._layouts.were_dtensors = set(notes.get("dtensors", ()))
        saved_size = notes.get("world_size", 1 if notes else self._size)
        if saved_size == self._size:
            return super().restore(loader, options)
        own = [*sorted(self._own_names()), "rng"]
        asked = own if options.only is None else [each.partition(".")[0] for each in options.only]
        left = [name for name in own if name in asked and name not in options.skip]
        notices = super().restore(loader, dataclasses.replace(options, skip=options.skip + own))
        if left:
            notices.append(
                f"the resume is not exact: the world size was {saved_size} and is now "
                f"{self._size}, so each rank's own {some(left)} stays as it is. Name it in skip= "
                "if that is expected"
            )
        return notices

    def _begin(
        self, loader: _core.Loader, options: ResumeOptions
    ) -> tuple[Restoring, Decoding, list[str]]:
        plain, how, names = super()._begin(loader, options)
        restoring = _FittingRestoring(**vars(plain))
        restoring.fit, restoring.confirm = self._fit, self._confirm
        return restoring, how, names

    def _fit(self, tracked: Tracked, saved: Any, restoring: Restoring) -> Any:
        if tracked.path in self._tracked and tracked.path not in self._own_names():
            saved = map_entries(saved, (tracked.path,), self._layouts.fit, torch.Tensor)
        is_stock = isinstance(tracked, TrackedOptimizer) and tracked.path not in restoring.notes
        if is_stock and isinstance(saved, dict) and "param_groups" in saved:
            return self._from_stock_dcp(tracked, saved, restoring)
        return saved

    def _from_stock_dcp(self, optimizer: Any, saved: dict[str, Any], restoring: Restoring) -> Any:
        """Stock DCP turns keys into strings, drops an empty dict, and may name the parameters."""
        labels = [label for group in saved["param_groups"] for label in group["params"]]
        names = self._bare_names()
        for label, parameter in zip(labels, optimizer.parameters(), strict=False):
            if isinstance(label, str) and (name := names.get(id(parameter), label)) != label:
                restoring.refuse(optimizer.path, f"{name!r} would get the state of {label!r}")
        by_text = {str(label): label for label in labels}
        state = saved.get("state", {})
        return saved | {"state": {by_text.get(key, key): value for key, value in state.items()}}


def _memory_of(tensor: torch.Tensor) -> int:
    """A number that is the same for a tensor and the detached view that `state_dict` gives."""
    plain = type(tensor) is torch.Tensor and tensor.layout is torch.strided
    return tensor.data_ptr() if plain else id(tensor)
