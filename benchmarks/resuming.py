"""How long a new process takes to get the state back into a model and an optimizer."""

import dataclasses
import functools
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import safetensors.torch
import torch

import waypost
from harness import (
    Chart,
    Row,
    Setting,
    claim_memory,
    evict,
    faster,
    medians,
    read_file,
    settle,
    timed,
)
from workload import Workload, make_model, unflatten_into

Load = Callable[[Path, torch.nn.Module, torch.optim.Optimizer], None]


def _with_waypost(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    with waypost.Run(path.parent) as run:
        run.track(model=model, optimizer=optimizer)
        run.resume()


def _with_torch(
    path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer, mmap: bool = False
) -> None:
    state = torch.load(path, mmap=mmap)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


def _with_safetensors(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    unflatten_into(safetensors.torch.load_file(path), model, optimizer)


def _with_safetensors_copied(
    path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer
) -> None:
    """The first write to a mapped page is slow, so a copy of the moments can be quicker."""
    flat = safetensors.torch.load_file(path)
    flat |= {key: each.clone() for key, each in flat.items() if not key.startswith("model/")}
    unflatten_into(flat, model, optimizer)


def _measure(load: Load, path: Path, prepare: Callable[[Path], None], then_step: bool) -> float:
    with torch.device("meta"):
        model = make_model()
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().zero_()
        parameter.grad = torch.full_like(parameter, 0.01) if then_step else None
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    settle()
    prepare(path)
    claim_memory()
    seconds = timed(lambda: load(path, model, optimizer))
    seconds += timed(optimizer.step) if then_step else 0
    assert len(optimizer.state) == len(list(model.parameters()))
    return seconds


def _in_new_process(
    load: Load, path: Path, prepare: Callable[[Path], None], then_step: bool
) -> float:
    """As after a restart. In one process, each peer would inherit the last one's heap."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["__main__", "torch._dynamo", "transformers.models.gpt2.modeling_gpt2"]
    )
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_measure, load, path, prepare, then_step).result()


def resume(setting: Setting) -> list[Row]:
    work, folder = Workload(fused=True), setting.folder
    with waypost.Run(folder / "run") as run:
        run.track(work.tracked())
        ours = run.save(1, wait=True).wait().path
    torch.save(work.state(), folder / "torch.pt")
    safetensors.torch.save_file(work.flat_tensors(), folder / "flat.safetensors")
    del work, run

    peers: dict[str, tuple[Load, Path]] = {
        "run.resume": (_with_waypost, ours),
        "safetensors, mapped": (_with_safetensors, folder / "flat.safetensors"),
        "safetensors, copied": (_with_safetensors_copied, folder / "flat.safetensors"),
        "torch.load, mapped": (functools.partial(_with_torch, mmap=True), folder / "torch.pt"),
        "torch.load": (_with_torch, folder / "torch.pt"),
    }
    rows = []
    for title, prepare, then_step, targets in (
        ("Resume and first step, warm cache", read_file, True, dict.fromkeys(peers, 1)),
        ("Resume and first step, cold cache", evict, True, dict.fromkeys(peers, 1)),
        ("Resume alone, warm cache", read_file, False, {"torch.load": 5}),
    ):
        print(f" {title}")
        times = medians(
            {
                name: functools.partial(_in_new_process, *peer, prepare, then_step)
                for name, peer in peers.items()
            },
            setting.rounds,
        )
        seconds = times.pop("run.resume")
        rows += [
            faster(title, seconds, name, times[name], targets.get(name))
            for name in sorted(times, key=times.__getitem__)
        ]
        if len(rows) == len(times):
            chart = Chart(title, {"Waypost, checked": seconds, **times})
            rows[0] = dataclasses.replace(rows[0], chart=chart)
    return rows
