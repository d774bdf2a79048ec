"""The public wrapper by which a run leaves out a model's frozen parameters."""

from collections.abc import Mapping
from typing import Any

from waypost._tracking.applying import copy_into
from waypost._tracking.base import is_module
from waypost._tracking.registry import register


class Trainable:
    """Tracks a model without the frozen parameters that never change. Buffers are kept."""

    def __init__(self, model: Any) -> None:
        if not is_module(model):
            raise TypeError(f"Trainable takes a torch.nn.Module, not {type(model).__name__}")
        self._model = model
        self._base: Any = None  # Its record of the frozen parameters, whose class needs torch.

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads the entry that a run saved, as an evaluator must. Only frozen keys may be absent.

        Raises:
            MismatchError: Names or shapes differ. The model is then unchanged.
        """
        copy_into(self, "model", state, "the state dict", source="the state dict")


register(lambda obj: isinstance(obj, Trainable), "waypost._tracking.modules:TrackedTrainable")
