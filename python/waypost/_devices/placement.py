"""Finds the devices that loaded tensors can go to."""

from typing import Any


def usable_device(name: str) -> Any:
    """The `torch.device` of that name, or None if this machine lacks it."""
    import torch

    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError):
        return None
