"""Loads the weights that `save_pretrained` has stored under older names.

It does that for many models, such as ViT and Mixtral, and may also split their tensors. Only
`from_pretrained` undoes it. The Trainer loads by name, and so leaves those weights as they were.
"""

import contextlib
import functools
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
            weights = _read(model, checkpoint, missing, dtype_option)
        except Exception as error:  # The model's own constructor runs, and may raise anything.
            cause = f"from_pretrained failed with {error!r}"
        else:
            model.load_state_dict(weights, strict=False)
            missing = [name for name in missing if name not in weights]
    if missing:
        warn(
            f"the Trainer left {len(missing)} of the model's tensors, such as {missing[0]!r}, "
            f"unloaded from {os.fspath(checkpoint)!r}, since {cause}. If they were saved under "
            "other names, build the model from that folder, as from_pretrained does"
        )
    return missing


def warn_if_renamed(args: Any, model: Any, checkpoint: Any, remedy: str) -> None:
    """For a load whose result Waypost has not seen, so that only the names can be compared."""
    has_own_files = args.fsdp or args.deepspeed or not isinstance(model, PreTrainedModel)
    if has_own_files or not args.should_save or not checkpoint:
        return
    saved: set[str] = set()
    for path in Path(checkpoint).glob("model*.safetensors"):
        # A file that cannot be opened is not one that the Trainer has loaded.
        with contextlib.suppress(SafetensorError, OSError), safe_open(path, "pt") as file:
            saved.update(file.keys())
    names = model.state_dict().keys()
    if (older := saved - names) and names - saved:
        warn(
            f"{os.fspath(checkpoint)!r} has {len(older)} tensors, such as {min(older)!r}, under "
            "names that the model does not have, and the Trainer does not load those. Unless your "
            f"own code has loaded them, {remedy}"
        )


def _read(
    model: Any, checkpoint: Any, names: list[str], dtype_option: str
) -> dict[str, torch.Tensor]:
    """Gives those of the names that `from_pretrained` loads. It builds its model from the config,
    which may differ from the live one elsewhere, as in a head that was replaced."""
    live = model.state_dict()
    # `from_pretrained` gives all weights one dtype, which must not round any of these.
    dtypes = {live[name].dtype for name in names if live[name].is_floating_point()}
    dtype = functools.reduce(torch.promote_types, dtypes or {torch.float32})
    with torch.random.fork_rng(devices=[]):
        twin, report = type(model).from_pretrained(
            checkpoint,
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **{dtype_option: dtype},
        )
    # Some versions list a mismatch by its name, and others by its name and shapes.
    mismatched = (each if isinstance(each, str) else each[0] for each in report["mismatched_keys"])
    found = set(names).difference(report["missing_keys"], mismatched)
    return {name: each for name, each in twin.state_dict().items() if name in found}
