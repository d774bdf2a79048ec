"""Loads the weights that `save_pretrained` has stored under older names.

It does that for many models, such as ViT and Mixtral, and may also split their tensors. Only
`from_pretrained` undoes it. The Trainer loads by name, and so leaves those weights as they were.
"""

import contextlib
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import PreTrainedModel

from waypost._errors import warn


def load_renamed(model: Any, checkpoint: Any, missing: list[str], dtype_option: str) -> list[str]:
    """Gives those of the `missing` names that are still not loaded, and warns of them."""
    cause = "it does not have them under those names"
    if isinstance(model, PreTrainedModel):
        try:
            weights = _read(model, checkpoint, dtype_option)
        except Exception as error:  # The model's own constructor runs, and may raise anything.
            cause = f"from_pretrained failed with {error!r}"
        else:
            missing = model.load_state_dict(weights, strict=False).missing_keys
    if missing:
        warn(
            f"the Trainer left {len(missing)} of the model's tensors, such as {missing[0]!r}, "
            f"unloaded from {os.fspath(checkpoint)!r}, since {cause}. If they were saved under "
            "other names, build the model from that folder, as from_pretrained does"
        )
    return missing


def warn_if_renamed(model: Any, checkpoint: Path) -> None:
    """For a callback, which hears of a load only afterwards, and is not told what it was from."""
    if not isinstance(model, PreTrainedModel):  # Its trainer may load in a way of its own.
        return
    saved: set[str] = set()
    for path in checkpoint.glob("model*.safetensors"):
        # A file that cannot be opened is not one that the Trainer has loaded.
        with contextlib.suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
            saved.update(file.keys())
    names = model.state_dict().keys()
    if (older := saved - names) and names - saved:
        warn(
            f"{os.fspath(checkpoint)!r} has {len(older)} tensors, such as {min(older)!r}, under "
            "names that the model does not have, and the Trainer does not load those. Call "
            "waypost.transformers.attach(trainer) before train(), which does"
        )


def _read(model: Any, checkpoint: Any, dtype_option: str) -> dict[str, torch.Tensor]:
    # `from_pretrained` gives all weights one dtype, which must not round any of them.
    dtypes = {each.dtype for each in model.state_dict().values() if each.is_floating_point()}
    dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
    with torch.random.fork_rng(devices=[]):
        twin, report = type(model).from_pretrained(
            checkpoint, output_loading_info=True, **{dtype_option: dtype}
        )
    absent = set(report["missing_keys"])
    return {name: each for name, each in twin.state_dict().items() if name not in absent}
