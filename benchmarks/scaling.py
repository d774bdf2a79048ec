"""Many small tensors, and how costs grow with bytes, tensors and kept checkpoints."""

import functools
import itertools
from collections.abc import Callable, Mapping
from pathlib import Path

import safetensors.torch
import torch

import waypost
from harness import Row, Setting, faster, medians, read_file, sync_file, then_remove, timed
from peers import torch_save_and_sync, torch_save_quickly

SMALL_COUNT, SMALL_FLOATS = 20_000, 256
LARGE_FLOATS = 12_500_000


def _tensors(count: int, floats: int) -> dict[str, torch.Tensor]:
    return {f"layers.{number}.weight": torch.rand(floats) for number in range(count)}


def _loading(load: Callable[[Path], object], path: Path) -> Callable[[], float]:
    def peer() -> float:
        kept = []  # Freeing the tensors is no part of loading them.
        return timed(lambda: kept.append(load(path)))

    return peer


def small(setting: Setting) -> list[Row]:
    state, target = _tensors(SMALL_COUNT, SMALL_FLOATS), setting.folder / "peer"

    def safetensors_save(path: Path) -> None:
        safetensors.torch.save_file(state, path)
        sync_file(path)

    def quick_save(path: Path) -> None:
        torch_save_and_sync(state, path, torch_save_quickly)

    peers: dict[str, tuple[Callable[[Path], None], Callable[[Path], object]]] = {
        "waypost": (functools.partial(waypost.save, state), waypost.load),
        "torch": (functools.partial(torch_save_and_sync, state), torch.load),
        "torch at its fastest": (quick_save, functools.partial(torch.load, mmap=True)),
        "safetensors": (safetensors_save, safetensors.torch.load_file),
    }
    savers, loaders = {}, {}
    for name, (save, load) in peers.items():
        save(setting.folder / name)
        read_file(setting.folder / name)
        savers[name] = then_remove(target, functools.partial(save, target))
        loaders[name] = _loading(load, setting.folder / name)
    rows = []
    for verb, timers, goal in (("Save and sync", savers, 4), ("Load", loaders, 5)):
        times = medians(timers, setting.rounds, claim_bytes=256 << 20)
        measure = f"{verb} {SMALL_COUNT:,} tensors of {SMALL_FLOATS * 4:,} bytes"
        rows += [
            faster(measure, times["waypost"], peer, times[peer], target)
            for peer, target in (("safetensors", 1), ("torch at its fastest", 1), ("torch", goal))
        ]
    return rows


def _growth(measure: str, unit: str, costs: Mapping[str, float]) -> Row:
    (few, before), (many, after) = costs.items()
    result = f"{before:,.1f} {unit} at {few}, {after:,.1f} at {many}: {after / before:.2f}x"
    return Row(measure, result, "within 1.3x", after / before <= 1.3)


def _saves_and_loads(
    setting: Setting, states: Mapping[str, Mapping[str, torch.Tensor]], claim_bytes: int
) -> dict[str, dict[str, float]]:
    target = setting.folder / "peer"
    savers = {
        name: then_remove(target, functools.partial(waypost.save, state, target))
        for name, state in states.items()
    }
    saves = medians(savers, setting.rounds, claim_bytes)
    for name, state in states.items():
        waypost.save(state, setting.folder / name)
        read_file(setting.folder / name)
    loaders = {name: _loading(waypost.load, setting.folder / name) for name in states}
    loads = medians(loaders, setting.rounds, claim_bytes)
    for name in states:
        (setting.folder / name).unlink()
    return {"`save`": saves, "`load`": loads}


def _by_bytes(setting: Setting) -> list[Row]:
    large = _tensors(100, LARGE_FLOATS)
    states = {"0.5 GB": dict(itertools.islice(large.items(), 10)), "5 GB": large}
    size_gb = {name: len(state) * LARGE_FLOATS * 4 / 1e9 for name, state in states.items()}
    return [
        _growth(f"{call}, for each GB", "ms", {n: t * 1e3 / size_gb[n] for n, t in times.items()})
        for call, times in _saves_and_loads(setting, states, 6 << 30).items()
    ]


def _by_tensors(setting: Setting) -> list[Row]:
    states = {f"{count:,}": _tensors(count, SMALL_FLOATS) for count in (5_000, 50_000)}
    return [
        _growth(
            f"{call}, for each tensor",
            "µs",
            {n: t * 1e6 / len(states[n]) for n, t in times.items()},
        )
        for call, times in _saves_and_loads(setting, states, 512 << 20).items()
    ]


def _by_checkpoints(setting: Setting) -> Row:
    steps, batch = itertools.count(1), 20

    def save(run: waypost.Run, count: int) -> float:
        def work() -> None:
            for step in itertools.islice(steps, count):
                run.save(step, {"loss": 1 / step}, wait=True)

        return timed(work) / count

    runs = {}
    for kept in (100, 1_000):
        keep: list[waypost.Last | waypost.Best] = [
            waypost.Last(kept),
            waypost.Best(3, "loss", "min"),
        ]
        run = runs[f"{kept:,} kept"] = waypost.Run(setting.folder / str(kept), keep=keep)
        run.track(weights=torch.rand(SMALL_FLOATS))
        save(run, kept)
    savers = {name: functools.partial(save, run, batch) for name, run in runs.items()}
    times = medians(savers, setting.rounds, claim_bytes=16 << 20)
    for run in runs.values():
        run.close()
    costs = {name: seconds * 1e3 for name, seconds in times.items()}
    return _growth("A durable save of 1 kB that retires another", "ms", costs)


def growth(setting: Setting) -> list[Row]:
    return [*_by_bytes(setting), *_by_tensors(setting), _by_checkpoints(setting)]
