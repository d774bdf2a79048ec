"""The tracked objects of one rank.

Shared objects are the same on every rank, or are DTensors, and are stored once. A rank's own
objects are stored for each rank: those given to `track_local`, loaders, FSDP1's optimizers, and the
global generators. So are the entries of shared objects in which the ranks turn out to differ.

A `Batches`, or a loader that Accelerate has prepared, is shared, so that a job of another size
still finds its epoch. Like a module's buffers, its entries may rightly differ: a rank may have a
seed of its own, or a longer stream.
"""

import dataclasses
import json
import math
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from waypost import _core
from waypost._codec.decode import Decoding
from waypost._devices.memory import local_part
from waypost._errors import UsageError, some
from waypost._tracking import ResumeOptions, Tracker
from waypost._tracking.base import Capturing, Restoring, Tracked, is_loader, is_module
from waypost._tracking.batches import TrackedPosition
from waypost._tracking.inner import stored_optimizers
from waypost._tracking.loaders import TrackedLoader
from waypost._tracking.modules import all_modules
from waypost._tracking.optimizer_loading import parameters_of
from waypost._tracking.optimizers import TrackedOptimizer
from waypost._tracking.selection import Selection
from waypost._tracking.stateful import TrackedStateful
from waypost._trees import KeyPath, dotted, walk
from waypost.distributed._flat import Captured, flatten, map_entries, marker
from waypost.distributed._layouts import Layouts
from waypost.distributed._wrappers import fsdp1_optimizers, refuse_unrestorable

RANKS = "ranks"  # The top-level dict of what each rank saved for itself.
_DIFFERING = "differing.entries"  # In there. No tracked name has a dot.


class _FittingRestoring(Restoring):
    fit: Callable[[Tracked, Any, Restoring], Any]

    def add(self, tracked: Tracked, saved: Any) -> None:
        super().add(tracked, self.fit(tracked, saved, self))


class RankTracker(Tracker):
    def __init__(
        self, rank: int, size: int, ranks_here: int, of_all_ranks: Callable[[set[str]], set[str]]
    ) -> None:
        """`ranks_here` counts the ranks on this machine. `of_all_ranks` returns once all ranks have
        come as far in a resume, with the union of what they passed. It raises if one fails."""
        super().__init__()
        self._ranks_here = ranks_here
        self._rank, self._size, self._ask_ranks = rank, size, of_all_ranks
        self.local: set[str] = set()
        self._layouts = Layouts({}, {})
        # These two describe the checkpoint that was opened last.
        self._shared_keys: Collection[str] = ()
        self._reads_overlap = ranks_here > 1

    def _check_added(self, found: list[Tracked]) -> None:
        refuse_unrestorable(found)

    def _of_all_ranks(self, ours: set[str]) -> set[str]:
        return self._ask_ranks(ours)

    def check_name(self, name: object) -> None:
        if name == RANKS:
            raise UsageError(f"the name {RANKS!r} is reserved in a distributed run; choose another")
        super().check_name(name)

    def has_name(self, name: str) -> bool:
        return name in self._tracked

    def everything(self) -> list[Tracked]:
        return self._inventory().everything

    def holds(self, obj: Any) -> bool:
        """Whether the object is tracked, alone or in a container."""
        return id(obj) in self._inventory().tracked_ids()

    def forget(self, name: str) -> None:
        del self._tracked[name]
        for by_path in (self._built.by_path, self._first_marks):
            for path in [each for each in by_path if each.partition(".")[0] == name]:
                del by_path[path]

    def _own_names(self) -> set[str]:
        """A loader's position is a rank's own, however it was tracked."""
        everything = self._inventory().everything
        loaders = {name for name, each in self._tracked.items() if isinstance(each, TrackedLoader)}
        sharded = {each.path.partition(".")[0] for each in fsdp1_optimizers(everything)}
        return self.local | loaders | sharded

    def size_bytes(self) -> int:
        own = self._own_names()
        sizes = [
            (each.path.partition(".")[0] in own, each.size_bytes())
            for each in self._inventory().everything
        ]
        shared = sum(size for is_own, size in sizes if not is_own)
        share = min(shared, shared // self._size * 9 // 8)  # Shares are never quite even.
        return share + sum(size for is_own, size in sizes if is_own)

    def capture_share(self, extra: Mapping[str, Any]) -> Captured:
        scattered: list[str] = []
        state, notes, searched = self.capture(extra, scattered)
        own = {name: state.pop(name) for name in (*sorted(self._own_names()), "rng")}
        scattered = [path for path in scattered if path.partition(".")[0] not in own]
        shared, outline = flatten(state)
        outline[RANKS] = {rank: marker(f"{RANKS}.{rank}") for rank in range(self._size)}
        keys = self._keys_by_role(shared)
        extra_keys = {key for key, (path, _) in shared.items() if path[0] in extra}
        sole = {key for path in scattered for key in shared if key.startswith(path + ".")}
        facts = json.loads(notes) | {
            "world_size": self._size,
            "dtensors": [key for key, (_, value) in shared.items() if isinstance(value, DTensor)],
        }
        return Captured(
            shared=shared,
            extra=extra_keys,
            buffers=keys["buffer"],
            sole=sole,
            trained=keys["trained"],
            frozen=keys["frozen"],
            objects=[name for name in state if name not in extra],
            scattered=scattered,
            outline=outline,
            whole=state,
            own=own,
            notes=facts,
            searched=searched,
        )

    def _keys_by_role(self, shared: Mapping[str, tuple[KeyPath, Any]]) -> dict[str, set[str]]:
        """Sorts out the tensors that belong to a module or an optimizer, and the positions."""
        everything = self._inventory().everything
        optimizers = [each for each in everything if isinstance(each, TrackedOptimizer)]
        modules = [
            one for each in everything if is_module(each.obj) for one in all_modules(each.obj)
        ]
        roles = {  # By memory.
            _memory_of(parameter): "trained" if parameter.requires_grad else "frozen"
            for module in modules
            for parameter in module._parameters.values()
            if parameter is not None
        }
        roles |= {
            _memory_of(buffer): "buffer"
            for module in modules
            for buffer in module._buffers.values()
            if buffer is not None
        }
        states = tuple(f"{each.path}.state." for each in optimizers)
        keys: dict[str, set[str]] = {"buffer": set(), "trained": set(), "frozen": set()}
        positions = tuple(
            f"{each.path}." for each in everything if isinstance(each, TrackedPosition)
        )
        for key, (_, value) in shared.items():
            if key.startswith(positions):
                keys["buffer"].add(key)
            elif isinstance(value, torch.Tensor):
                role = "trained" if key.startswith(states) else roles.get(_memory_of(value))
                if role is not None:
                    keys[role].add(key)
        return keys

    def own_part(self, captured: Captured, differing: set[str]) -> tuple[dict[str, Any], str]:
        """Returns what this rank stores for itself, and its notes."""
        values = {name: value for name, value in captured.whole.items() if name in differing}
        values |= {
            key: value
            for key, (path, value) in (captured.shared.items() if differing else ())
            if key in differing and path[0] not in differing
        }
        notes = captured.notes | {"differing": [k for k in values if k not in captured.buffers]}
        if self._rank == 0:  # Its values are the shared ones, but any replica may supply a DTensor.
            values = {key: value for key, value in values.items() if _holds_a_dtensor(value)}
        return captured.own | ({_DIFFERING: values} if values else {}), json.dumps(notes)

    def _bare_names(self) -> dict[int, str]:
        """The parameters' names by id, as DCP's `get_state_dict` gives them."""
        return {
            id(parameter): name.removeprefix(each.path + ".")
            for each in self._inventory().modules
            for name, parameter in each.named_parameters()
        }

    def prepare_layouts(self) -> None:
        own, capturing = self._own_names(), Capturing(dict, scattered=[])
        everything = [
            each for each in self._inventory().everything if each.path.partition(".")[0] not in own
        ]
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
            f"{path}.state.{label}": parameter
            for each in everything
            if isinstance(each, TrackedOptimizer | TrackedStateful)
            for path, optimizer in stored_optimizers(each.path, each.obj)
            for number, parameter in enumerate(parameters_of(optimizer))
            for label in (number, names.get(id(parameter), number))
            if isinstance(parameter, DTensor)
        }
        self._layouts = Layouts(live, parameters)
        self._shared_keys, self._reads_overlap = (), self._ranks_here > 1

    def open(self, path: Path) -> tuple[_core.Loader, str]:
        """Returns what this rank needs of a checkpoint, and the id of the save that made it."""
        self.prepare_layouts()
        if not _core.is_dcp_folder(path):
            return _core.Loader.from_path(path, True), ""
        folder = _core.DcpFolder.open(path)
        self._shared_keys = shapes = folder.shapes()
        blocks = self._layouts.blocks(shapes)
        # Ranks that mostly read shards of their own gain nothing from the page cache.
        wanted = sum(math.prod(blocks[key][2] if key in blocks else shapes[key]) for key in shapes)
        self._reads_overlap = wanted * self._ranks_here > 1.1 * sum(map(math.prod, shapes.values()))
        return folder.loader(self._rank, self._size, blocks), folder.attempt

    def restore(self, loader: _core.Loader, options: ResumeOptions) -> list[str]:
        notes = json.loads(loader.notes or "{}")
        options = dataclasses.replace(options, skip=self._own_paths(options.skip))
        self._layouts.were_dtensors = set(notes.get("dtensors", ()))
        saved_size = notes.get("world_size", 1 if notes else self._size)
        if saved_size == self._size:
            return super().restore(loader, options)
        # Earlier releases stored a prepared loader for each rank.
        loaders = {name for name, each in self._tracked.items() if is_loader(each.obj)}
        own = [*sorted(self._own_names() | (loaders - {*loader.keys()})), "rng"]
        asked = own if options.only is None else [each.partition(".")[0] for each in options.only]
        left = [name for name in own if name in asked and name not in options.skip]
        notices = super().restore(loader, dataclasses.replace(options, skip=options.skip + own))
        if left:
            skip = Selection(options.only, options.skip).skip_argument(left)
            notices.append(
                f"the resume is not exact: the world size was {saved_size} and is now "
                f"{self._size}, so each rank's own {some(left)} stays as it is. Pass {skip} "
                "if that is expected"
            )
        return notices

    def _own_paths(self, paths: list[str]) -> list[str]:
        """`show` prints a rank's own entries under "ranks.N", which this rank reads without."""
        translated, own = [], [*self._own_names(), "rng"]
        for path in paths:
            top, _, rest = path.partition(".")
            rank, _, rest = rest.partition(".")
            if top != RANKS or not (rank.isdigit() or path == RANKS):
                translated.append(path)
            elif not rest and rank in ("", str(self._rank)):
                translated += own
            elif rank == str(self._rank):
                translated.append(rest.removeprefix(_DIFFERING + "."))
        return translated

    def _begin(
        self, loader: _core.Loader, options: ResumeOptions
    ) -> tuple[Restoring, Decoding, dict[str, Any]]:
        plain, how, notes = super()._begin(loader, options)
        restoring = _FittingRestoring(**vars(plain))
        restoring.fit, restoring.confirm = self._fit, lambda: self._ask_ranks(set())
        return restoring, dataclasses.replace(how, is_shared=self._reads_overlap), notes

    def _read(
        self,
        loader: _core.Loader,
        names: list[str],
        restoring: Restoring,
        decode: Callable[[], Any],
    ) -> Any:
        """Puts this rank's values in the place of rank 0's, where they differed."""
        notes = json.loads(loader.notes or "{}")
        saved_size = notes.get("world_size", 1)
        self._check_fsdp1(names, saved_size, restoring)
        lost = [key for key in notes.get("differing", ()) if key.partition(".")[0] in names]
        if saved_size != self._size and (lost := list(filter(restoring.selection.wants, lost))):
            restoring.warnings.append(
                f"the resume is not exact: {some(lost)} differed between the {saved_size} ranks "
                f"that saved it, and all {self._size} now get rank 0's"
            )
        if _DIFFERING not in loader.keys():  # noqa: SIM118 (a Loader is no dict)
            return super()._read(loader, names, restoring, decode)
        loader.select([_DIFFERING])
        loader.plan(None, True)
        restoring.superseded = {path.removeprefix(f"{_DIFFERING}.") for path in loader.paths()}
        saved = super()._read(loader, [*names, _DIFFERING], restoring, decode)
        ours = saved.pop(_DIFFERING)

        def choose(path: KeyPath, value: Any) -> Any:
            return ours.get(dotted(path), value)

        changed = {key.partition(".")[0] for key in ours} & saved.keys()
        return saved | {
            name: ours[name] if name in ours else map_entries(saved[name], (name,), choose)
            for name in changed
        }

    def _check_fsdp1(self, names: list[str], saved_size: int, restoring: Restoring) -> None:
        """Waypost 0.1 stored one rank's shard of such an optimizer as if all ranks had it."""
        for each in fsdp1_optimizers(self._inventory().everything) if saved_size > 1 else ():
            is_wanted = each.path.partition(".")[0] in names and restoring.selection.wants(
                each.path
            )
            if is_wanted and any(
                key.startswith(f"{each.path}.state.") for key in self._shared_keys
            ):
                restoring.refuse_or_warn(
                    each.path,
                    "the file has one state for all ranks, and under FSDP1 each needs its own",
                )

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


def _holds_a_dtensor(value: Any) -> bool:
    return any(isinstance(each, DTensor) for _, each, _ in walk(value))


def _memory_of(tensor: torch.Tensor) -> int:
    """A number that is the same for a tensor and the detached view that `state_dict` gives."""
    local = local_part(tensor)
    plain = type(local) in (torch.Tensor, torch.nn.Parameter) and local.layout is torch.strided
    # Empty tensors have no memory to tell them apart by.
    return local.data_ptr() if plain and (local is tensor or local.numel()) else id(tensor)
