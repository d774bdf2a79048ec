"""How long a save holds training up, and how soon it is durable."""

import dataclasses
import itertools
import mmap
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import safetensors.torch
import torch
from torch.distributed.checkpoint.staging import DefaultStager

import waypost
from harness import (
    Chart,
    Row,
    Setting,
    faster,
    medians,
    ms,
    remove,
    sync_file,
    then_remove,
    timed,
    within,
)
from peers import (
    Wait,
    dcp_save,
    dcp_stager,
    start_dcp,
    start_lightning,
    start_orbax,
    torch_save_and_sync,
    torch_save_quickly,
)
from waypost import _core
from workload import Workload

_CHUNK = 8 << 20


def _stall(start: Callable[[], Wait], path: Path | None = None) -> float:
    waits = []
    seconds = timed(lambda: waits.append(start()))
    waits[0]()
    if path is not None:
        remove(path)
    return seconds


def _huge_pages(size_bytes: int) -> mmap.mmap:
    memory = mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


def _bare_copy(work: Workload) -> Callable[[], float]:
    """What the memory can do: streaming stores to warm huge pages, with all addresses known."""
    target = torch.frombuffer(_huge_pages(work.size_bytes()), dtype=torch.uint8).zero_()
    tensors = work.flat_tensors().values()
    offsets = itertools.accumulate((each.nbytes for each in tensors), initial=0)
    rows = [(at, each.data_ptr(), each.nbytes) for at, each in zip(offsets, tensors, strict=False)]

    def measure() -> float:
        placed = [(target.data_ptr() + at, source, size) for at, source, size in rows]
        return timed(lambda: _core.copy_memory(placed))

    return measure


def stall(setting: Setting) -> list[Row]:
    work, steps, target = Workload(), itertools.count(1), setting.folder / "peer"
    run = waypost.Run(setting.folder / "run", keep=[waypost.Last(1)])
    run.track(work.tracked())
    overlapping = waypost.Run(setting.folder / "overlap", keep=[waypost.Last(1)], overlap=True)
    overlapping.track(work.tracked())

    kept, background = dcp_stager(background=False), dcp_stager(background=True)

    def dcp(stager: DefaultStager | None) -> Callable[[], float]:
        return lambda: _stall(lambda: start_dcp(work.state(), target, stager), target)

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
            "overlap": lambda: _stall(lambda: overlapping.save(next(steps)).wait),
            "Orbax": lambda: _stall(lambda: start_orbax(work, target), target),
            "Lightning": lambda: _stall(lambda: start_lightning(work.state(), target), target),
            "first, after due": lambda: first(True),
            "first, without due": lambda: first(False),
            "torch.save": then_remove(target, lambda: torch.save(work.state(), target)),
            "torch.save, no checksums": then_remove(
                target, lambda: torch_save_quickly(work.state(), target)
            ),
            "bare copy": _bare_copy(work),
            "DCP, defaults": dcp(None),
            "DCP, kept stager": dcp(kept),
            "DCP, background stager": dcp(background),
        },
        setting.rounds,
    )
    run.close()
    overlapping.close()
    chart = {
        "Waypost, overlap=True": times["overlap"],
        "Waypost": times["run.save"],
        "Orbax, asynchronous": times["Orbax"],
        "Lightning, asynchronous": times["Lightning"],
        **{name: seconds for name, seconds in times.items() if name.startswith("DCP")},
        **{name: seconds for name, seconds in times.items() if name.startswith("torch")},
    }
    measure, ours = "`run.save` blocks", times["run.save"]
    return [
        dataclasses.replace(
            faster(measure, ours, "DCP with a kept stager", times["DCP, kept stager"], 1.8),
            chart=Chart("Training waits for a save of 1.49 GB", chart),
        ),
        within(measure, ours, "a bare streaming copy", times["bare copy"], 1.1),
        faster(measure, ours, "DCP with its defaults", times["DCP, defaults"], 8),
        faster(
            measure, ours, "`torch.save` with no checksums", times["torch.save, no checksums"], None
        ),
        faster(measure, ours, "`torch.save` with its defaults", times["torch.save"], 10),
        faster(measure, ours, "Orbax's `AsyncCheckpointer`", times["Orbax"], None),
        faster(measure, ours, "Lightning's `AsyncCheckpointIO`", times["Lightning"], None),
        *(
            faster("With `overlap=True`", times["overlap"], peer, times[name], target)
            for peer, name, target in (
                ("DCP with a kept stager in the background", "DCP, background stager", 2),
                ("`torch.save` with its defaults", "torch.save", 100),
            )
        ),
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
    raw = _huge_pages(work.size_bytes() // 4096 * 4096)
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

    def synced(start: Callable[[], Wait]) -> Callable[[], float]:
        def save() -> None:
            start()()
            sync_file(target)

        return then_remove(target, save)

    times = medians(
        {
            "Orbax": synced(lambda: start_orbax(work, target)),
            "Lightning": synced(lambda: start_lightning(work.state(), target)),
            "run.save + wait": run_save,
            "waypost.save": then_remove(target, lambda: waypost.save(work.state(), target)),
            "torch.save + fsync": then_remove(
                target, lambda: torch_save_and_sync(work.state(), target)
            ),
            "torch.save, no checksums + fsync": then_remove(
                target, lambda: torch_save_and_sync(work.state(), target, torch_save_quickly)
            ),
            "DCP": then_remove(target, lambda: dcp_save(work.state(), target)),
            "safetensors + fsync": then_remove(target, safetensors_save),
            "raw": then_remove(target, lambda: _write_raw(memoryview(raw), target)),
        },
        setting.rounds,
    )
    run.close()
    peers = {
        "safetensors + fsync": times["safetensors + fsync"],
        "DCP's save": times["DCP"],
        "torch.save, no checksums + fsync": times["torch.save, no checksums + fsync"],
        "torch.save + fsync": times["torch.save + fsync"],
        "Orbax + fsync": times["Orbax"],
        "Lightning + fsync": times["Lightning"],
    }
    fastest_first = sorted(peers, key=peers.__getitem__)
    targets = {fastest_first[0]: 1, "torch.save + fsync": 1.8}
    rows = []
    for name, shown in (("run.save + wait", fastest_first), ("waypost.save", fastest_first[:1])):
        measure, ours = f"Until durable, `{name.split()[0]}`", times[name]
        rows += [faster(measure, ours, peer, peers[peer], targets.get(peer)) for peer in shown]
        rows.append(within(measure, ours, "a raw direct write", times["raw"], 1.15))
    chart = Chart("Until the save is durable", {"Waypost": times["run.save + wait"], **peers})
    return [dataclasses.replace(rows[0], chart=chart), *rows[1:]]
