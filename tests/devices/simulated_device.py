"""A simulated accelerator, "sim", which torch takes for a real device.

Its memory is host memory, which is counted, and is overwritten once it is freed. Its kernels are
the CPU's, queued on the streams of `simulated_streams.py`. A process that has called `install`
keeps the device for good, and torch then takes it for the machine's accelerator. There is no
allocator in C++, so a bare storage cannot be made on it, as `torch.load` would.
"""

import ctypes
import weakref
from collections import deque

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import simulated_streams as streams

aten = torch.ops.aten
_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_GARBAGE = 0xEE
_blocks = {}  # The host's storage behind each allocation, by address.
_freed = deque()
_bytes = {"now": 0, "peak": 0}
_libraries = []


def _reuse_freed():
    """A caching allocator hands memory on at once, to later work on the same stream."""
    while _freed:
        stream, block = _freed.popleft()
        del _blocks[block.data_ptr()]
        _bytes["now"] -= block.nbytes
        stream.give(lambda block=block: block.fill_(_GARBAGE))


def memory_allocated(device=None):
    with streams.lock:
        _reuse_freed()
    return _bytes["now"]


def max_memory_allocated(device=None):
    return _bytes["peak"]


def reset_peak_memory_stats(device=None):
    _bytes["peak"] = memory_allocated()


def _allocate(size_bytes, dtype, device):
    """DLPack is the one way to make a tensor of any device over given memory."""
    index = streams._index(device)
    count = max(1, -(-size_bytes // dtype.itemsize))
    block = torch.full((count * dtype.itemsize,), _GARBAGE, dtype=torch.uint8)
    lease = (ctypes.c_char * block.nbytes).from_address(block.data_ptr())
    weakref.finalize(lease, _freed.append, (streams.current_stream(index), block)).atexit = False
    with streams.lock:
        _blocks[block.data_ptr()] = block.untyped_storage()
        _bytes["now"] = memory_allocated() + block.nbytes
        _bytes["peak"] = max(_bytes.values())
    capsule = torch.utils.dlpack.to_dlpack(torch.frombuffer(lease, dtype=dtype))
    pointer_in = ctypes.pythonapi.PyCapsule_GetPointer
    pointer_in.restype, pointer_in.argtypes = ctypes.c_void_p, [ctypes.py_object, ctypes.c_char_p]
    extension_device = 12
    place = (ctypes.c_int32 * 2).from_address(pointer_in(capsule, b"dltensor") + 8)
    place[:] = extension_device, index
    return torch.from_dlpack(capsule)


def _empty_strided(size, stride, dtype=None, device=None, **_):
    form = torch.empty_strided(size, stride, dtype=dtype, device="meta")
    flat = _allocate(form.untyped_storage().nbytes(), form.dtype, device)
    return _set(flat, flat.untyped_storage(), 0, size, stride)


def _empty(size, dtype=None, device=None, memory_format=None, **_):
    form = torch.empty(size, device="meta", memory_format=memory_format)
    return _empty_strided(size, form.stride(), dtype, device)


def _set(tensor, storage, offset, size, stride=()):
    stride = stride or torch.empty(size, device="meta").stride()
    set_ = aten.set_.source_Storage_storage_offset
    return set_.redispatch(_CPU, tensor, storage, offset, size, stride)


def _set_whole(tensor, storage):
    return _set(tensor, storage, 0, [storage.nbytes() // tensor.element_size()])


def _resize(tensor, size, memory_format=None):
    if list(tensor.shape) != list(size):
        assert not tensor.numel(), "only an empty tensor can be resized here"
        _set(tensor, _empty(size, tensor.dtype, tensor.device).untyped_storage(), 0, size)
    return tensor


def _on_host(tensor):
    """The same memory, as a tensor of the CPU."""
    if tensor.is_cpu:
        return tensor
    storage = _blocks[tensor.untyped_storage().data_ptr()]
    alias = torch.empty(0, dtype=tensor.dtype)
    return alias.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def _copy(source, into, non_blocking=False):
    stream = streams.current_stream((source if into.is_cpu else into).device)
    host = into if into.is_cpu else source if source.is_cpu else None
    target, values = _on_host(into), _on_host(source)
    stream.give(lambda: target.copy_(values))
    if streams.settings.garbles_copies and stream.is_side and non_blocking and into.is_cpu:
        stream.give(lambda: target.view(-1)[:1].add_(1))
    is_queued = host is None or (non_blocking and streams.is_pinned(host.data_ptr(), host.nbytes))
    if not is_queued:
        stream.synchronize()
    return into


def _run_kernel(op, *args, **options):
    tensors = [each for each in tree_leaves((args, options)) if isinstance(each, torch.Tensor)]
    device = next(each.device for each in tensors if not each.is_cpu)
    assert all(each.device == device or each.ndim == 0 for each in tensors), f"{op} mixes devices"
    stream = streams.current_stream(device)
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | options
    outputs = [
        given[each.name]
        for each in op._schema.arguments
        if each.alias_info is not None and each.alias_info.is_write
    ]
    if torch.Tag.nondeterministic_seeded in op.tags and "generator" in str(op._schema):
        options = options | {"generator": streams.generators[device.index]}
    aliases = {
        id(each): _on_host(each) if each.device == device else each.clone() for each in tensors
    }
    args, options = tree_map_only(torch.Tensor, lambda each: aliases[id(each)], (args, options))
    # A kernel whose results have no memory yet runs at once, which the rules allow too.
    is_queued = outputs and len(op._schema.returns) <= len(outputs) and "generator" not in options
    if is_queued and all(each.numel() for each in tree_leaves(outputs)):
        stream.give(lambda: _without_autograd(op, args, options))
        returned = outputs[: len(op._schema.returns)]
        return tuple(returned) if len(returned) > 1 else next(iter(returned), None)
    stream.run()
    originals = {id(aliases[id(each)]): each for each in tree_leaves(outputs)}

    def to_device(result):
        tensor = originals.get(id(result))
        if tensor is None:
            tensor = _empty_strided(result.shape, result.stride(), result.dtype, device)
        _on_host(_resize(tensor, result.shape)).copy_(result)
        return tensor

    return tree_map_only(torch.Tensor, to_device, _without_autograd(op, args, options))


def _without_autograd(op, args, options):
    with torch.no_grad():
        return op(*args, **options)


def _item(tensor):
    streams.current_stream(tensor.device).synchronize()
    return _on_host(tensor).item()


def install():
    from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

    from waypost._devices import seam

    for function in (memory_allocated, max_memory_allocated, reset_peak_memory_stats):
        setattr(streams, function.__name__, function)
    _setup_privateuseone_for_python_backend(streams.TYPE, streams)
    kernels, others = torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")
    _libraries.extend([kernels, others])
    own = {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "set_.source_Storage_storage_offset": _set,
        "set_.source_Storage": _set_whole,
        "resize_": _resize,
        "_copy_from": _copy,
        "_local_scalar_dense": _item,
    }
    for name in ("as_strided", "view", "_reshape_alias", "unfold"):
        view = getattr(aten, name).default
        own[name] = lambda *args, view=view, **options: view.redispatch(_CPU, *args, **options)
    for name, kernel in own.items():
        kernels.impl(name, kernel, "PrivateUse1")
    others.fallback(_run_kernel, "PrivateUse1")
    torch.autograd.set_multithreading_enabled(False)  # torch would start threads for one device.
    seam.STREAMED_TYPES.add(streams.TYPE)
