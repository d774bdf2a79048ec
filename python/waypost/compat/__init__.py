"""Replacements for five hand-written checkpoint helpers, with their calls, names and files."""

from waypost import _public
from waypost.compat._checkpoint import Checkpoint
from waypost.compat._checkpoint_manager import CheckpointManager
from waypost.compat._companions import (
    BlackHole,
    count_parameters,
    get_new_log_dir,
    inverse_normalize_tensor,
    normalize_tensor,
    seed_all,
)
from waypost.compat._model_saver import ModelSaver
from waypost.compat._shared_storage import SharedStorage
from waypost.compat._train_checkpoints import TrainCheckpoints

__all__ = [
    "BlackHole",
    "Checkpoint",
    "CheckpointManager",
    "ModelSaver",
    "SharedStorage",
    "TrainCheckpoints",
    "count_parameters",
    "get_new_log_dir",
    "inverse_normalize_tensor",
    "normalize_tensor",
    "seed_all",
]

_public.publish(__name__)
