"""Reads a checkpoint for a resume, in bounded memory.

A home is a tensor or array that a saved one is read straight into. It then stands for the saved one
in the state that is loaded, so loading copies nothing.

Where one more copy of the state fits, the file is read once, and the only homes are new ones: the
device memory for an optimizer's first moments, and the buffers that become JAX arrays. Otherwise
the resume is streamed:

1. A rehearsal verifies the file and plans the resume, with live tensors as homes that stay unread.
   Whatever fails up to here has changed nothing.
2. The file is read again, into the homes. From here on, a failure leaves the objects mixed.
3. The resume is planned again, and applied.
4. If loading code has written over a home, steps 2 and 3 are repeated without that home, and only
   its object is loaded again.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from waypost import _core
from waypost._codec.decode import Decoding, decode
from waypost._codec.homes import Form, Homes
from waypost._devices.memory import local_part
from waypost._tracking.base import Restoring, Tracked
from waypost._tracking.containers import TrackedFields, TrackedItems
from waypost._tracking.in_place import fingerprints
from waypost._tracking.inventory import descend
from waypost._tracking.refs import TrackedRef


class Reading:
    """The reads of one checkpoint."""

    def __init__(
        self, limit_bytes: int | None, of_all_ranks: Callable[[set[str]], set[str]]
    ) -> None:
        """`of_all_ranks` returns the union of the sets that the ranks pass."""
        self._limit_bytes, self._of_all_ranks = limit_bytes, of_all_ranks
        self._claim: _core.MemoryClaim | None = None
        self.is_streamed = False
        self.names: set[str] = set()  # Those of the objects that receive something.
        self._barred: set[str] = set()  # These paths get no home.
        self._owners: dict[str, str] = {}  # The name of each live home's object, by path.
        self._to_repeat: set[str] = set()
        self._filled: dict[str, Any] = {}  # Live homes, by path.
        self._fingerprints: dict[str, int] = {}

    def decode(
        self,
        loader: _core.Loader,
        how: Decoding,
        restoring: Restoring,
        receivers: Mapping[str, Tracked],
    ) -> Any:
        """`receivers` are by their keys in the file. The key "" is for the whole file.

        The first call decides whether to stream. If so, it makes `restoring` a rehearsal.
        """
        self.names = {each.path for each in receivers.values()}
        if not self.is_streamed:
            self._claim = _core.claim_memory(loader.stored_bytes(), self._limit_bytes)
            lacks_room = self._of_all_ranks({"room"} if self._claim is None else set())
            self.is_streamed = restoring.is_rehearsal = bool(lacks_room)
        live, devices, for_jax = self._places(receivers, restoring)

        def find(path: str, form: Form) -> Any:
            if path in live and form.fits(live[path]):
                return live[path]
            if path in for_jax:
                return form.allocate_for_jax()
            device = devices.get(path.rpartition(".")[0])
            is_moment = form.shape and not form.is_numpy
            return form.allocate(device) if device is not None and is_moment else None

        homes = Homes(find, are_read=not restoring.is_rehearsal)
        has_homes = live or devices or for_jax
        value = decode(loader, dataclasses.replace(how, homes=homes) if has_homes else how)
        if homes.are_read:
            self._filled = {path: one for path, one in homes.used.items() if live.get(path) is one}
            self._fingerprints = fingerprints(self._filled)
        return value

    def _places(
        self, receivers: Mapping[str, Tracked], restoring: Restoring
    ) -> tuple[dict[str, Any], dict[str, Any], set[str]]:
        """Returns the live homes, the devices for new ones, and the places of JAX arrays, all by
        their paths in the file."""
        selection = restoring.selection.skipping([])  # Asking the original would count as a match.
        live: dict[str, Any] = {}
        devices: dict[str, Any] = {}
        for_jax: set[str] = set()
        for key, top in receivers.items():

            def in_file(found: Mapping[str, Any], key: str = key, top: Tracked = top) -> Any:
                return {
                    (key + path.removeprefix(top.path)).removeprefix("."): value
                    for path, value in found.items()
                    if selection.wants(path) and not selection.is_divided(path)
                }

            for each in descend(top):
                devices |= in_file(each.devices_of_new_state())
                live |= in_file(each.fillable_arrays(restoring)) if self.is_streamed else {}
                if isinstance(each, TrackedRef | TrackedFields | TrackedItems):
                    for_jax.update(in_file(dict.fromkeys(each.jax_paths())))
            self._owners = dict.fromkeys(live, top.path) | self._owners
        allowed = live.keys() - self._barred - restoring.superseded
        return {path: local_part(live[path]) for path in allowed}, devices, for_jax

    def must_repeat(self) -> bool:
        """Call it after a streamed resume was applied."""
        now = fingerprints(self._filled)
        spoiled = {path for path in now if now[path] != self._fingerprints[path]}
        self._barred |= spoiled
        self._to_repeat = self._of_all_ranks({self._owners[path] for path in spoiled})
        self._filled = {}
        return bool(self._to_repeat)

    def drop_repeated_changes(self, restoring: Restoring) -> None:
        """Loading an object twice may not give what loading it once does."""
        if self._to_repeat:
            changes = restoring.changes
            changes[:] = [one for one in changes if one.path.partition(".")[0] in self._to_repeat]

    def close(self) -> None:
        if self._claim is not None:
            self._claim.release()
