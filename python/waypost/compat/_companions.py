"""The small functions that travel with `CheckpointManager`."""

import itertools
import math
import os
import random
import sys
import time
from typing import Any

from waypost._arguments import PathLike
from waypost._codec.decode import has_torch
from waypost._errors import UsageError
from waypost._tracking.base import is_tensor
from waypost.compat._arguments import to_whole


class BlackHole:
    """Any attribute, call, index or `with` gives itself. Assignment is ignored."""

    def __getattr__(self, name: str) -> "BlackHole":
        if name.startswith("__") and name.endswith("__"):  # Or copy and pickle would be misled.
            raise AttributeError(name)
        return self

    def __setattr__(self, name: str, value: Any) -> None:
        pass

    def __call__(self, *args: Any, **kwargs: Any) -> "BlackHole":
        return self

    def __getitem__(self, key: Any) -> "BlackHole":
        return self

    def __setitem__(self, key: Any, value: Any) -> None:
        pass

    def __iter__(self) -> Any:
        return iter(())  # Indexing alone would make a loop endless.

    def __enter__(self) -> "BlackHole":
        return self

    def __exit__(self, *exception: object) -> None:
        pass


def get_new_log_dir(root: PathLike = "./logs", prefix: str = "", postfix: str = "") -> str:
    """Creates `root/<prefix>YYYY_MM_DD__HH_MM_SS<postfix>`. If taken, uses the next free second."""
    seconds = itertools.count(int(time.time()))
    while True:
        stamp = time.strftime("%Y_%m_%d__%H_%M_%S", time.localtime(next(seconds)))
        path = os.path.join(os.fsdecode(root), f"{prefix}{stamp}{postfix}")
        try:
            os.makedirs(path)
        except FileExistsError:
            if not os.path.lexists(path):
                raise
        else:
            return path


def seed_all(seed: int = 42) -> None:
    """Seeds Python, NumPy, torch and CUDA, and makes cuDNN deterministic."""
    import numpy

    seed = to_whole(seed, "seed")
    if not 0 <= seed < 2**32:
        raise UsageError(f"seed must be from 0 to 2**32 - 1, not {seed}")
    random.seed(seed)
    numpy.random.seed(seed)
    os.environ["PYTHONHASHSEED"] = str(seed)
    if has_torch():
        import torch

        torch.manual_seed(seed)  # Every CUDA device too.
        torch.backends.cudnn.enabled = True
        torch.backends.cudnn.deterministic = True
        torch.backends.cudnn.benchmark = False


def count_parameters(model: Any) -> int:
    """The elements of the parameters that need gradients."""
    return sum(each.numel() for each in model.parameters() if each.requires_grad)


def _beside(tensor: Any, value: Any) -> Any:
    """Brings a mean or a std to the tensor's framework and device. Gradients still reach it."""
    if not is_tensor(tensor):
        return value.detach().cpu().numpy() if is_tensor(value) else value
    import torch

    if not is_tensor(value) and getattr(value, "ndim", 0) > 0:
        value = torch.as_tensor(value.copy())  # torch takes no array with a negative stride.
    return value.to(tensor.device) if is_tensor(value) else value


def _has_zero(value: Any) -> bool:
    """False where that cannot be known: under `torch.compile` and `torch.vmap`."""
    if is_tensor(value):
        torch = sys.modules["torch"]
        is_compiling = hasattr(torch.compiler, "is_compiling") and torch.compiler.is_compiling()
        if is_compiling or torch._C._functorch.is_batchedtensor(value):
            return False
    zeros = value == 0
    return bool(zeros.any() if hasattr(zeros, "any") else zeros)


def _features(tensor: Any, mean: Any, std: Any, sigma: Any) -> list[tuple[Any, Any]]:
    """An offset and a scale for each feature. Checks all before anything is changed."""
    import numpy

    torchs = is_tensor(tensor)
    if not (
        tensor.is_floating_point() or tensor.is_complex() if torchs else tensor.dtype.kind in "fc"
    ):
        raise TypeError(f"{tensor.dtype} cannot be normalized in place; convert it to floats first")
    shape, count = tuple(tensor.shape), len(mean)
    if not shape or count > shape[-1] or count > len(std):
        raise UsageError(
            f"{count} means do not fit {len(std)} values of std and the last axis of the shape "
            f"{shape}"
        )
    if _has_zero(sigma):
        raise UsageError("sigma cannot be zero")
    sigma = _beside(tensor, sigma)
    features = [(_beside(tensor, mean[i]), _beside(tensor, std[i]) / sigma) for i in range(count)]
    for index, feature in enumerate(features):
        # Under `torch.compile` of torch 2.6, NumPy cannot be asked about plain numbers.
        shapes = [
            tuple(each.shape) if hasattr(each, "shape") else numpy.shape(each)
            for each in feature
            if type(each) not in (int, float)
        ]
        if not any(shapes):
            continue
        result = numpy.broadcast_shapes(shape[:-1], *shapes)
        if math.prod(result) != math.prod(shape[:-1]):
            raise UsageError(f"mean[{index}] and std[{index}] must broadcast to {shape[:-1]}")
    return features


def normalize_tensor(tensor: Any, mean: Any, std: Any, sigma: Any = 1) -> Any:
    """In place, on the first `len(mean)` features of the last axis: (x - mean) / (std / sigma).

    `mean[i]` and `std[i]` broadcast against `tensor[..., i]`, and gradients reach all arguments.
    """
    features = _features(tensor, mean, std, sigma)
    if any(_has_zero(scale) for _, scale in features):
        raise UsageError("std cannot be zero; use a std of 1 for a constant feature")
    for index, (offset, scale) in enumerate(features):
        tensor[..., index] = (tensor[..., index] - offset) / scale
    return tensor


def inverse_normalize_tensor(tensor: Any, mean: Any, std: Any, sigma: Any = 1) -> Any:
    """Undoes `normalize_tensor`, in place."""
    for index, (offset, scale) in enumerate(_features(tensor, mean, std, sigma)):
        feature = tensor[..., index]
        if getattr(scale, "requires_grad", False):
            feature = feature.clone()  # The scale's gradient needs the values that are replaced.
        tensor[..., index] = feature * scale + offset
    return tensor
