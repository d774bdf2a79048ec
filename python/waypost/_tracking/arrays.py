"""Tracks a tensor or a NumPy array, which a resume fills in place."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from waypost._devices.memory import is_dense, is_freed, is_ordinary, local_part, memory_of
from waypost._tracking.base import Capturing, Change, Restoring, Tracked, is_a, is_tensor


def is_array(obj: Any) -> bool:
    return is_tensor(obj) or is_a(obj, "numpy", "ndarray")


def is_stepped(obj: Any, restoring: Restoring) -> bool:
    """Whether this is a tensor that an optimizer may hold, so that no other can take its place."""
    if not is_tensor(obj):
        return False
    return bool(obj.requires_grad and obj.is_leaf) or id(obj) in restoring.stepped_ids()


def is_view(array: Any) -> bool:
    return (array._base if is_tensor(array) else array.base) is not None


def can_fill(array: Any) -> bool:
    """Whether the array's bytes can be overwritten, with nothing else changing."""
    array = local_part(array)
    if not is_tensor(array):
        is_plain = type(array).__name__ in ("ndarray", "memmap") and not array.dtype.hasobject
        return bool(is_plain and array.flags.writeable and is_dense(array))
    if not is_ordinary(array) or array.is_meta or array.is_inference():
        return False
    return is_dense(array) and not is_freed(array)


def is_same_memory(live: Any, saved: Any) -> bool:
    """Whether the saved value is the live one, as it is once a resume has streamed into that."""
    if not is_array(saved) or memory_of(live) != memory_of(saved):
        return False
    return bool(live.shape == saved.shape and live.dtype == saved.dtype)


class TrackedArray(Tracked):
    def capture(self, capturing: Capturing) -> Any:
        return self.obj.detach() if is_tensor(self.obj) else self.obj

    def size_bytes(self) -> int:
        try:
            return int(self.obj.nbytes)
        except RuntimeError:  # A sparse or sharded tensor has no such size.
            return 0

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
        if is_same_memory(self.obj, saved):
            return
        if can_fill(self.obj) and can_fill(saved):  # That cannot fail, and so needs no backup.
            restoring.changes.append(Change(self.path, partial(self._assign, saved), None))
        else:
            restoring.plan_assignment(self.path, self._assign, saved, self._copy)

    def fillable_arrays(self, restoring: Restoring) -> Mapping[str, Any]:
        return {self.path: self.obj} if can_fill(self.obj) else {}

    def _copy(self) -> Any:
        return self.obj.detach().to("cpu", copy=True) if is_tensor(self.obj) else self.obj.copy()

    def _assign(self, value: Any) -> None:
        if is_tensor(self.obj):
            import torch

            with torch.no_grad():
                self.obj.copy_(value)
        else:
            self.obj[...] = value
