"""Other tools' ways to save. Each starts a save, and returns what waits for it to end."""

import functools
import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint
import torch.utils.serialization.config
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from harness import sync_file
from workload import Workload

Wait = Callable[[], object]


def torch_save_and_sync(state: Any, path: Path, save: Callable[..., None] = torch.save) -> None:
    save(state, path)
    sync_file(path)


def torch_save_quickly(state: Any, path: Path, on_gpu: bool = False) -> None:
    """With the two settings that torch's docs offer for speed. The file then has no checksums."""
    config: Any = torch.utils.serialization.config
    with config.patch({"save.compute_crc32": False, "save.use_pinned_memory_for_d2h": on_gpu}):
        torch.save(state, path)


def dcp_stager(background: bool, on_gpu: bool = False) -> DefaultStager:
    """One that is kept between saves reuses its memory, which makes DCP the fastest peer."""
    options = StagingOptions(
        use_pinned_memory=on_gpu,
        use_shared_memory=False,  # That only serves a writer process.
        use_async_staging=background,
        use_non_blocking_copy=on_gpu,
    )
    stager = DefaultStager(options)
    inner: Any = stager._state_dict_stager
    inner.close = lambda: None  # torch 2.11 calls this after each save, and fails at the next.
    return stager


def start_dcp_staging(state: Any, folder: Path, stager: DefaultStager | None) -> tuple[Wait, Wait]:
    """Returns what waits for the copy, as the next optimizer step must, and what for the save."""
    dcp: Any = torch.distributed.checkpoint
    warnings.filterwarnings("ignore", "torch.distributed is")
    alone = not torch.distributed.is_initialized()
    started = dcp.async_save(state, checkpoint_id=folder, async_stager=stager, no_dist=alone)
    if hasattr(started, "upload_completion"):  # The stager copies in the background.
        return started.staging_completion.result, started.upload_completion.result
    return lambda: None, started.result


def start_dcp(state: Any, folder: Path, stager: DefaultStager | None = None) -> Wait:
    return start_dcp_staging(state, folder, stager)[1]


def dcp_save(state: Any, folder: Path) -> None:
    """With a writing thread for each core. It syncs its files."""
    dcp: Any = torch.distributed.checkpoint
    writer = dcp.FileSystemWriter(folder, thread_count=len(os.sched_getaffinity(0)))
    dcp.save(state, storage_writer=writer, no_dist=True)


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
