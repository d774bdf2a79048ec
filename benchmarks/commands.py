"""The speed and the memory of the command line."""

import functools
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch

import waypost
from harness import Row, Setting, evict, faster, medians, read_file, timed, within
from workload import Workload

CLI = Path(sys.executable).with_name("waypost")
RUN_SIZES = (1_000, 10_000)
SWEEP_RUNS = 1_000

# A child's peak starts from its parent's, so the parent must be a small process.
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


def _seconds(*command: str | Path) -> float:
    return timed(lambda: subprocess.run(command, check=True, stdout=subprocess.DEVNULL))


def _show(path: Path, rounds: int) -> Row:
    load = "import sys, torch; torch.load(sys.argv[1])"
    read_file(path)
    times = medians(
        {
            "show": lambda: _seconds(CLI, "show", path),
            "python": lambda: _seconds(sys.executable, "-c", load, path),
        },
        rounds,
    )
    return faster("`show`", times["show"], "importing torch and loading", times["python"], 50)


def _verify(path: Path, cache: str, prepare: Callable[[Path], None], rounds: int) -> Row:
    def verify() -> float:
        prepare(path)
        return _seconds(CLI, "verify", path)

    def read() -> float:
        prepare(path)
        return timed(lambda: read_file(path))

    times = medians({f"verify, {cache}": verify, "read": read}, rounds)
    ours = times[f"verify, {cache}"]
    return within(f"`verify`, {cache} cache", ours, "reading the file", times["read"], 1.25)


def peak(command: str, *arguments: str | Path) -> Row:
    output = subprocess.check_output([sys.executable, "-S", "-c", PEAK, CLI, command, *arguments])
    megabytes = int(output) / 1e6
    return Row(f"Peak memory, `{command}`", f"{megabytes:.0f} MB", "256 MB", megabytes < 256)


def _ls(folder: Path, rounds: int) -> Row:
    def each(size: int) -> float:
        return _seconds(CLI, "ls", folder / str(size))

    for size in RUN_SIZES:
        with waypost.Run(folder / str(size)) as run:
            for step in range(1, size + 1):
                run.save(step, {"loss": 1 / step})
    times = medians({f"ls {size}": functools.partial(each, size) for size in RUN_SIZES}, rounds)
    few, many = (times[f"ls {size}"] / size * 1e6 for size in RUN_SIZES)
    result = f"{few:.0f} µs at {RUN_SIZES[0]:,} checkpoints, {many:.0f} µs at {RUN_SIZES[1]:,}"
    return Row("`ls`, for each checkpoint", result, "linear", many <= 1.5 * few)


def _sweep(folder: Path, rounds: int) -> Row:
    """Each run keeps 3 of 100 saves of 600 tensors. Ten are trained, and the others are copies."""
    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2) for _ in range(100)))
    optimizer = torch.optim.RMSprop(model.parameters())
    model(torch.ones(2)).sum().backward()
    optimizer.step()
    keep: list[waypost.Last | waypost.Best] = [waypost.Last(2), waypost.Best(1, "val_loss", "min")]
    paths = [folder / f"lr={each % 10},seed={each}" / "checkpoints" for each in range(SWEEP_RUNS)]
    for trial, path in enumerate(paths[:10]):
        config = {"optimizer": {"lr": trial}, "model": {f"option_{n}": n for n in range(50)}}
        with waypost.Run(path, keep=keep, config=config) as run:
            run.track(model=model, optimizer=optimizer)
            for step in range(1, 101):
                run.save(step, {"loss": 1 / step, "val_loss": trial + abs(step - 50) / 7})
    for trial, path in enumerate(paths[10:]):
        shutil.copytree(paths[trial % 10], path, symlinks=True)
    seconds = medians({"ls sweep": lambda: _seconds(CLI, "ls", folder)}, rounds)["ls sweep"]
    return Row(f"`ls` of {SWEEP_RUNS:,} runs", f"{seconds * 1e3:.0f} ms", "1 s", seconds < 1)


def commands(setting: Setting) -> list[Row]:
    path, flat = setting.folder / "state.pt", setting.folder / "state.safetensors"
    waypost.save(Workload().state(), path)
    return [
        _show(path, setting.rounds),
        _verify(path, "warm", read_file, setting.rounds),
        _verify(path, "cold", evict, setting.rounds),
        peak("convert", path, flat),
        peak("diff", path, path),
        peak("average", path, flat, "-o", setting.folder / "mean.pt"),
        _ls(setting.folder, setting.rounds),
        _sweep(setting.folder / "sweep", setting.rounds),
    ]
