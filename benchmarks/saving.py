"""How long a save holds training up, how soon it is durable, and what it costs in all."""

import itertools
import mmap
import os
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
import torch.distributed.checkpoint

import waypost
from harness import Row, Setting, faster, medians, ms, remove, sync_file, timed, within
from workload import WIDTH, Workload

_CHUNK = 8 << 20
Wait = Callable[[], object]


def _start_dcp(work: Workload, folder: Path) -> Wait:
    dcp: Any = torch.distributed.checkpoint
    warnings.filterwarnings("ignore", "torch.distributed is")
    wait: Wait = dcp.async_save(work.state(), checkpoint_id=folder, no_dist=True).result
    return wait


def _torch_save_and_sync(work: Workload, path: Path) -> None:
    torch.save(work.state(), path)
    sync_file(path)


def _then_remove(path: Path, work: Callable[[], object]) -> Callable[[], float]:
    def peer() -> float:
        seconds = timed(work)
        remove(path)
        return seconds

    return peer


def _stall(start: Callable[[], Wait], path: Path | None = None) -> float:
    waits = []
    seconds = timed(lambda: waits.append(start()))
    waits[0]()
    if path is not None:
        remove(path)
    return seconds


def stall(setting: Setting) -> list[Row]:
    work, steps, target = Workload(), itertools.count(1), setting.folder / "peer"
    run = waypost.Run(setting.folder / "run", keep=[waypost.Last(1)])
    run.track(work.tracked())

    def first(after_due: bool) -> float:
        with waypost.Run(target) as fresh:
            fresh.track(work.tracked())
            if after_due:
                fresh.due(1)
                time.sleep(3)  # Training goes on, while staging is made ready.
            seconds = timed(lambda: fresh.save(1))
        remove(target)
        return seconds

    times = medians(
        {
            "run.save": lambda: _stall(lambda: run.save(next(steps)).wait),
            "first, after due": lambda: first(True),
            "first, without due": lambda: first(False),
            "torch.save": _then_remove(target, lambda: torch.save(work.state(), target)),
            "DCP async_save": lambda: _stall(lambda: _start_dcp(work, target), target),
        },
        setting.rounds,
    )
    run.close()
    measure, ours = "`run.save` blocks, steady state", times["run.save"]
    return [
        faster(measure, ours, "`torch.save`", times["torch.save"], 10),
        faster(measure, ours, "DCP's `async_save`", times["DCP async_save"], 8),
        Row("First save blocks, in a loop that calls `due`", ms(times["first, after due"])),
        Row("First save blocks, without `due`", ms(times["first, without due"])),
    ]


def _write_raw(memory: memoryview, path: Path) -> None:
    """What the disk can do: direct writes of ready memory, with no format and no checksum."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_DIRECT)
    os.posix_fallocate(descriptor, 0, len(memory))
    with ThreadPoolExecutor(4) as pool:
        offsets = range(0, len(memory), _CHUNK)
        written = pool.map(lambda at: os.pwrite(descriptor, memory[at : at + _CHUNK], at), offsets)
        assert sum(written) == len(memory)
    os.close(descriptor)
    sync_file(path)


def durable(setting: Setting) -> list[Row]:
    work, steps, target = Workload(), itertools.count(1), setting.folder / "peer"
    raw = mmap.mmap(-1, work.size_bytes() // 4096 * 4096, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    raw.madvise(mmap.MADV_HUGEPAGE)
    torch.frombuffer(raw, dtype=torch.float32).normal_()
    run = waypost.Run(setting.folder / "run")
    run.track(work.tracked())

    def run_save() -> float:
        step = next(steps)
        seconds = timed(lambda: run.save(step).wait())
        run.checkpoints[-1].path.unlink()
        return seconds

    def safetensors_save() -> None:
        safetensors.torch.save_file(work.flat_tensors(), target)
        sync_file(target)

    times = medians(
        {
            "run.save + wait": run_save,
            "waypost.save": _then_remove(target, lambda: waypost.save(work.state(), target)),
            "torch.save + fsync": _then_remove(target, lambda: _torch_save_and_sync(work, target)),
            "safetensors + fsync": _then_remove(target, safetensors_save),
            "raw": _then_remove(target, lambda: _write_raw(memoryview(raw), target)),
        },
        setting.rounds,
    )
    run.close()
    rows = []
    for name in ("run.save + wait", "waypost.save"):
        measure, ours = f"Until durable, `{name.split()[0]}`", times[name]
        rows += [
            faster(measure, ours, "`torch.save` + fsync", times["torch.save + fsync"], 1.8),
            faster(measure, ours, "safetensors + fsync", times["safetensors + fsync"], 1),
            within(measure, ours, "a raw direct write", times["raw"], 1.15),
        ]
    return rows


def cost(setting: Setting) -> list[Row]:
    """Training keeps every core busy, so background work takes its time from it too."""
    work, steps, target = Workload(), itertools.count(1), setting.folder / "peer"
    run = waypost.Run(setting.folder / "run", keep=[waypost.Last(1)])
    run.track(work.tracked())
    block, batch = work.model.get_submodule("blocks.0"), torch.randn(2, 128, WIDTH)

    def train(count: int) -> None:
        for _ in range(count):
            block(batch).square().mean().backward()

    train(3)
    count = round(5 / timed(lambda: train(5)) * 5)  # Five seconds, in which any save can finish.

    def loop(start: Callable[[], Wait | None]) -> Callable[[], float]:
        def save_and_train() -> None:
            wait = start()
            train(count)
            if wait is not None:
                wait()

        return _then_remove(target, save_and_train)

    times = medians(
        {
            "no save": loop(lambda: None),
            "run.save": loop(lambda: run.save(next(steps)).wait),
            "torch.save + fsync": loop(lambda: _torch_save_and_sync(work, target)),
            "DCP async_save": loop(lambda: _start_dcp(work, target)),
        },
        setting.rounds,
    )
    run.close()
    lost = {name: seconds - times["no save"] for name, seconds in times.items()}
    measure = "Training time lost to one save, in all"
    return [
        faster(measure, lost["run.save"], "`torch.save` + fsync", lost["torch.save + fsync"], None),
        faster(measure, lost["run.save"], "DCP's `async_save`", lost["DCP async_save"], None),
    ]
