"""Other tools' ways to save. Each starts a save, and returns what waits for it to end."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint

from harness import sync_file
from workload import Workload

Wait = Callable[[], object]


def torch_save_and_sync(state: Any, path: Path) -> None:
    torch.save(state, path)
    sync_file(path)


def start_dcp(state: Any, folder: Path) -> Wait:
    dcp: Any = torch.distributed.checkpoint
    warnings.filterwarnings("ignore", "torch.distributed is")
    wait: Wait = dcp.async_save(state, checkpoint_id=folder, no_dist=True).result
    return wait


def start_lightning(state: Any, path: Path) -> Wait:
    from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

    plugin = AsyncCheckpointIO(TorchCheckpointIO())
    plugin.save_checkpoint(state, path)
    return plugin.teardown


@functools.cache
def _orbax() -> Any:
    import orbax.checkpoint

    # Compressing random weights would cost it time, and save little.
    handler = orbax.checkpoint.PyTreeCheckpointHandler(use_compression=False)
    return orbax.checkpoint.AsyncCheckpointer(handler)


def start_orbax(work: Workload, folder: Path) -> Wait:
    arrays = {key.replace("/", "."): each.numpy() for key, each in work.flat_tensors().items()}
    _orbax().save(folder.absolute(), arrays)
    wait: Wait = _orbax().wait_until_finished
    return wait
