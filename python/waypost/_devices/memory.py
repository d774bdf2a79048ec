"""Tells whether a tensor still has the memory that its shape claims."""

from typing import Any

# These dtypes pack their values, although `element_size` gives a byte for each.
_VALUES_PER_BYTE = {"torch.quint4x2": 2, "torch.quint2x4": 4}


def lacks_memory(tensor: Any) -> bool:
    """FSDP and offloading free or shrink a storage, and leave the shape. A read would then crash.

    The tensor is strided, and no wrapper of others.
    """
    if not (tensor.is_cpu or tensor.is_cuda) or not (count := tensor.numel()):
        return False
    if not tensor.is_contiguous():
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        count = 1 + sum((size - 1) * stride for size, stride in axes)
    needed_bytes = (tensor.storage_offset() + count) * tensor.element_size()
    held_bytes = tensor.untyped_storage().nbytes()
    if held_bytes < needed_bytes:
        return bool(held_bytes * _VALUES_PER_BYTE.get(str(tensor.dtype), 1) < needed_bytes)
    return not tensor.data_ptr()


def is_freed(tensor: Any) -> bool:
    """Like `lacks_memory`, for a tensor of any kind. One that wraps others has none to lose."""
    import torch

    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return False
    with torch._C.DisableTorchFunctionSubclass():
        return tensor.layout is torch.strided and not tensor.is_nested and lacks_memory(tensor)
