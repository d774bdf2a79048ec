"""The small functions that travel with `CheckpointManager`."""

import itertools
import os
import random
import time
from typing import Any

from waypost._arguments import PathLike, to_integer
from waypost._codec.decode import has_torch
from waypost._errors import UsageError
from waypost._tracking.base import is_tensor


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

    seed = to_integer(seed, "seed")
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


def _features(tensor: Any, mean: Any, std: Any, sigma: float) -> list[tuple[Any, float, float]]:
    """A view, a mean and a scale for each feature. Checks all before anything is changed."""
    if not (tensor.is_floating_point() if is_tensor(tensor) else tensor.dtype.kind == "f"):
        raise TypeError(f"{tensor.dtype} cannot be normalized in place; convert it to floats first")
    if tensor.ndim == 0 or not len(mean) <= min(len(std), tensor.shape[-1]):
        raise UsageError(
            f"{len(mean)} means do not fit {len(std)} values of std and the last axis of the "
            f"shape {tuple(tensor.shape)}"
        )
    if sigma == 0 or any(float(std[i]) == 0 for i in range(len(mean))):
        raise UsageError("std and sigma cannot be zero; use a std of 1 for a constant feature")
    return [(tensor[..., i], float(mean[i]), float(std[i]) / sigma) for i in range(len(mean))]


def normalize_tensor(tensor: Any, mean: Any, std: Any, sigma: float = 1) -> Any:
    """In place, on the first `len(mean)` features of the last axis: (x - mean) / (std / sigma)."""
    for feature, offset, scale in _features(tensor, mean, std, sigma):
        feature -= offset
        feature /= scale
    return tensor


def inverse_normalize_tensor(tensor: Any, mean: Any, std: Any, sigma: float = 1) -> Any:
    """Undoes `normalize_tensor`, in place."""
    for feature, offset, scale in _features(tensor, mean, std, sigma):
        feature *= scale
        feature += offset
    return tensor
