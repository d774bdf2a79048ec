"""Where the memory of a tensor or a NumPy array is, and whether it is still there."""

from collections.abc import Hashable
from typing import Any

from waypost._devices.seam import has_address

# These dtypes pack their values, although `element_size` gives a byte for each.
_VALUES_PER_BYTE = {"torch.quint4x2": 2, "torch.quint2x4": 4}


def lacks_memory(tensor: Any) -> bool:
    """FSDP and offloading free or shrink a storage, and leave the shape. A read would then crash.

    The tensor is strided, and no wrapper of others.
    """
    if not has_address(tensor) or not (count := tensor.numel()):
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


def local_part(array: Any) -> Any:
    """This rank's shard of a DTensor. Any other tensor or array is its own."""
    return array._local_tensor if type(array).__name__ == "DTensor" else array


def _is_numpy(array: Any) -> bool:
    return hasattr(array, "__array_interface__")


def is_ordinary(tensor: Any) -> bool:
    """Whether the tensor is no more than a view of its storage."""
    import torch

    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg())


def is_dense(array: Any) -> bool:
    """Whether the elements, in some order of the axes, fill one stretch of memory."""
    if _is_numpy(array):
        return bool(array.flags.forc)
    return bool(array.is_contiguous() or in_memory_order(array).is_contiguous())


def in_memory_order(tensor: Any) -> Any:
    return tensor.permute(sorted(range(tensor.ndim), key=tensor.stride, reverse=True))


def storage_of(array: Any) -> Any:
    """A tensor's storage, or None if there is none to speak of."""
    array = local_part(array)
    return None if _is_numpy(array) or not has_address(array) else array.untyped_storage()


def count_users(storage: Any) -> int:
    """The number of tensors on a storage. torch has no public way to ask."""
    import torch

    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def host_address(array: Any) -> int | None:
    if _is_numpy(array):
        return int(array.__array_interface__["data"][0])
    return int(array.data_ptr()) if array.is_cpu else None


def memory_of(array: Any) -> Hashable:
    """A value that is equal for arrays that start at the same place, as far as that can be told."""
    array = local_part(array)
    if _is_numpy(array):
        return host_address(array)
    address = array.data_ptr() if is_ordinary(array) and has_address(array) else 0
    if address and not array.is_cpu:
        return array.device, address
    return address or ("object", id(array))
