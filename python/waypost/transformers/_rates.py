"""Notices a new `learning_rate`, which the Trainer ignores when it resumes."""

import os
from typing import Any

from waypost._errors import Error, warn
from waypost._files import load


def warn_of_ignored_rate(checkpoint: Any, rate: float, optimizer: Any, scheduler: Any) -> None:
    """Call it after the user's callbacks, since one of those may have applied the rate."""
    try:
        arguments = load(os.path.join(checkpoint, "training_args.bin"), unknown="opaque")
        saved = arguments.state["learning_rate"]
    except (Error, OSError, AttributeError, KeyError, TypeError):
        return  # The Trainer needs no such file, and a subclass may save anything under that name.
    in_use = [*getattr(scheduler, "base_lrs", ()), *(each["lr"] for each in optimizer.param_groups)]
    if saved != rate and rate not in in_use:
        warn(
            f"learning_rate is {rate:g}, but the Trainer goes on with the schedule of the "
            f"checkpoint's {saved:g}. To apply the new one, use a callback, as the guide to "
            "recovering from a NaN shows"
        )
