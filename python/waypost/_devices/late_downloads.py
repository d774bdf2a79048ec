"""`overlap=True` on a device: copies that go on beside the next forward and backward pass.

1. The training stream sums each block of each late tensor, as it is at the call.
2. The side stream copies the other tensors, and the training stream waits for those alone.
3. The side stream copies the late tensors. The stream of the next optimizer step waits for that.
4. The host sums what has arrived. The save fails by name unless the sums are the same.

The first such download of a process is a trial. The step waits on the host for its result, so that
a copy that went wrong can be made again plainly. If one did, all later ones are made plainly.
"""

import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from waypost import _core
from waypost._devices.copies import Copies, Mark
from waypost._devices.downloads import Download, Piece, copy_plainly
from waypost._devices.seam import device_named
from waypost._errors import warn

WORD_BYTES = 8  # Sums are of such words, so only a tensor that consists of them can be late.
_BLOCK_WORDS = 509  # In an even number of words, flipping every top bit would cancel out.


@dataclass
class Trial:
    passed: bool | None = None
    is_told: bool = False

    def warn_if_failed(self) -> None:
        if self.passed is False and not self.is_told:
            self.is_told = True
            warn(
                "a copy beside training differed from the sums that the device took, and was made "
                "again. No save was lost, but from now on saves wait for their copies from devices"
            )


trial = Trial()


@dataclass(frozen=True)
class Agreement:
    """What a run with `overlap=True` offers to one save."""

    tensors: Mapping[tuple[int, int], Any]  # Those that only a step changes, by address and size.
    snapshot: _core.Snapshot  # It gives them their names.
    changed_between_steps: set[int]  # This gets the addresses of those that break the agreement.


def _sums(tensors: list[Any]) -> list[Any]:
    """Two for each flat tensor of bytes: those of its blocks, and that of a block at its very end.
    Integers add up alike in any order, and so on any device."""
    import torch

    sums = []
    for words in (each.view(torch.int64) for each in tensors):
        blocks = words.unfold(0, _BLOCK_WORDS, _BLOCK_WORDS)
        sums += [blocks.sum(1), words[-_BLOCK_WORDS:].sum(0, keepdim=True)]
    return sums


class LateDownload(Download):
    def __init__(
        self,
        memory: _core.Memory,
        arrival: _core.Arrival,
        agreement: Agreement,
        late: Mapping[tuple[int, int], Piece],
    ) -> None:
        """`late` is in file order, by the number of each storage and the offset in it."""
        super().__init__(memory, arrival)
        self._agreement, self._late = agreement, late
        self._is_trial = trial.passed is None
        self._last_mark: Mark = []
        self._sums: dict[Any, tuple[list[tuple[int, int]], Any]] = {}  # By device.
        self._lock = threading.RLock()
        self._changed: set[tuple[int, int]] = set()
        self._versions = {
            key: (tensor, tensor._version)
            for key, piece in late.items()
            for tensor in [agreement.tensors[piece.view.data_ptr(), piece.size_bytes]]
        }

    def start(self, pieces: list[Piece]) -> None:
        """Takes the pieces that are not late."""
        import torch

        for device in {piece.view.device for piece in self._late.values()}:
            keys = [key for key, piece in self._late.items() if piece.view.device == device]
            self._sums[device] = keys, torch.cat(_sums([self._late[key].view for key in keys]))
        if self._is_trial:  # These may have changed by the time that they could be copied again.
            copy_plainly(pieces, self._memory)
        with Copies(self._memory) as copies:
            for piece in () if self._is_trial else pieces:
                copies.download(*piece)
            copies.hold_training()
            self._start_copies(copies, list(self._late.values()))
        self._pieces += pieces
        self._last_mark = self._marks[-1][0]
        self._follow_in_background()

    def before_step(self) -> None:
        self._compare_versions()
        if self._is_trial:
            self.wait()
        for device, event in self._last_mark:
            device.make_wait(device.training_stream(), event)
        super().before_step()

    def _compare_versions(self) -> None:
        """This happens once: before the first step, or else when the copies have ended."""
        with self._lock:
            versions, self._versions = self._versions, {}
            self._changed |= {key for key, (one, then) in versions.items() if one._version != then}

    def _differing(self) -> set[tuple[int, int]]:
        import torch

        host, differing = torch.frombuffer(self._memory, dtype=torch.uint8), set()
        for device, (keys, sums) in self._sums.items():
            with device_named(device).on_side_stream():  # So this waits for the copies alone.
                expected = sums.cpu()
            for key in keys:
                _, _, size_bytes, at = self._late[key]
                found = torch.cat(_sums([host[at : at + size_bytes]]))
                if not found.equal(expected[: len(found)]):
                    differing.add(key)
                expected = expected[len(found) :]
        return differing

    def _report(self) -> None:
        if not self._is_trial:  # Nothing is written that may have to be copied again.
            self._report_progress()
        differing = self._differing()
        self._compare_versions()
        if self._is_trial and differing and not self._changed:
            for device in self._sums:
                device_named(device).wait_for_all_streams()
            copy_plainly(list(self._late.values()), self._memory)
            if not (differing := self._differing()):
                trial.passed = False
        if culprits := differing | self._changed:
            addresses = (self._late[key].view.data_ptr() for key in culprits)
            self._agreement.changed_between_steps.update(addresses)
            self._arrival.fail_by_name(self._agreement.snapshot, culprits)
            return
        if trial.passed is None:
            trial.passed = True
        self._arrival.finish()

    def _let_go(self) -> None:
        super()._let_go()
        del self._agreement, self._late, self._sums
