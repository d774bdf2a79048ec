"""Other tools' ways to save. Each starts a save, and returns what waits for it to end."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from harness import sync_file
from workload import Workload

Wait = Callable[[], object]


def torch_save_and_sync(state: Any, path: Path) -> None:
    torch.save(state, path)
    sync_file(path)


def dcp_stager(background: bool) -> DefaultStager:
    """One that is kept between saves reuses its memory, which makes DCP the fastest peer."""
    # Pinning and non-blocking copies need a GPU, and shared memory only serves a writer process.
    options = StagingOptions(
        use_pinned_memory=False,
        use_shared_memory=False,
        use_async_staging=background,
        use_non_blocking_copy=False,
    )
    return DefaultStager(options)


def start_dcp(state: Any, folder: Path, stager: DefaultStager | None = None) -> Wait:
    dcp: Any = torch.distributed.checkpoint
    warnings.filterwarnings("ignore", "torch.distributed is")
    alone = not torch.distributed.is_initialized()
    started = dcp.async_save(state, checkpoint_id=folder, async_stager=stager, no_dist=alone)
    # With a stager that copies in the background, the result holds two futures.
    wait: Wait = getattr(started, "upload_completion", started).result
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
