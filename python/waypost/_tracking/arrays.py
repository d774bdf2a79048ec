"""Tracks a tensor or a NumPy array, which a resume fills in place."""

from typing import Any

from waypost._devices.memory import is_freed
from waypost._tracking.base import Capturing, Restoring, Tracked, is_a, is_tensor


def is_array(obj: Any) -> bool:
    return is_tensor(obj) or is_a(obj, "numpy", "ndarray")


class TrackedArray(Tracked):
    def capture(self, capturing: Capturing) -> Any:
        return self.obj.detach() if is_tensor(self.obj) else self.obj

    def size_bytes(self) -> int:
        return int(self.obj.nbytes) if not getattr(self.obj, "is_sparse", False) else 0

    def fits(self, saved: Any) -> bool:
        same_kind = is_array(saved) and is_tensor(saved) == is_tensor(self.obj)
        return same_kind and saved.shape == self.obj.shape and saved.dtype == self.obj.dtype

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        if restoring.selection.skips_inside(self.path):  # Such as a part of a sparse tensor.
            return
        if not self.fits(saved):
            theirs, ours = (
                f"{each.dtype} {tuple(each.shape)}" if is_array(each) else type(each).__name__
                for each in (saved, self.obj)
            )
            restoring.refuse(self.path, f"it is {theirs} in the file and {ours} here")
        if is_tensor(self.obj) and is_freed(self.obj):
            restoring.refuse(self.path, "its storage was freed or shrunk; give it its memory back")
        restoring.plan_assignment(self.path, self._assign, saved, self._copy)

    def _copy(self) -> Any:
        return self.obj.detach().clone() if is_tensor(self.obj) else self.obj.copy()

    def _assign(self, value: Any) -> None:
        if is_tensor(self.obj):
            import torch

            with torch.no_grad():
                self.obj.copy_(value)
        else:
            self.obj[...] = value
