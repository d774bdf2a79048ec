"""How long a new process takes to get the state back into a model and an optimizer."""

import dataclasses
import functools
import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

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
from workload import Workload, make_model

Load = Callable[[Path, torch.nn.Module, torch.optim.Optimizer], None]


def _with_waypost(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    with waypost.Run(path.parent) as run:
        run.track(model=model, optimizer=optimizer)
        run.resume()


def _with_torch(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    state = torch.load(path)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])


def _with_safetensors(path: Path, model: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
    states: dict[Any, dict[str, torch.Tensor]] = {}
    for key, tensor in safetensors.torch.load_file(path).items():
        owner, name = key.split("/")
        states.setdefault(owner if owner == "model" else int(owner), {})[name] = tensor
        # It only maps the file. Touching each page is the least that makes it read.
        tensor.view(-1)[::1024].sum()
    model.load_state_dict(states.pop("model"))
    optimizer.load_state_dict({**optimizer.state_dict(), "state": states})


def _measure(load: Load, path: Path, prepare: Callable[[Path], None]) -> float:
    with torch.device("meta"):
        model = make_model()
    for parameter in model.to_empty(device="cpu").parameters():
        parameter.detach().zero_()
    optimizer = torch.optim.Adam(model.parameters())
    settle()
    prepare(path)
    claim_memory()
    seconds = timed(lambda: load(path, model, optimizer))
    assert len(optimizer.state) == len(list(model.parameters()))
    return seconds


def _in_new_process(load: Load, path: Path, prepare: Callable[[Path], None]) -> float:
    """As after a restart. In one process, each peer would inherit the last one's heap."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["__main__", "torch._dynamo"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_measure, load, path, prepare).result()


def resume(setting: Setting) -> list[Row]:
    work, folder = Workload(), setting.folder
    with waypost.Run(folder / "run") as run:
        run.track(work.tracked())
        ours = run.save(1, wait=True).wait().path
    torch.save(work.state(), folder / "torch.pt")
    safetensors.torch.save_file(work.flat_tensors(), folder / "flat.safetensors")
    del work, run

    peers = {
        "run.resume": (_with_waypost, ours),
        "torch.load": (_with_torch, folder / "torch.pt"),
        "safetensors": (_with_safetensors, folder / "flat.safetensors"),
    }
    rows = []
    for cache, prepare, targets in (("warm", read_file, (4, None)), ("cold", evict, (None, 1))):
        print(f" {cache} cache")
        times = medians(
            {
                name: functools.partial(_in_new_process, *peer, prepare)
                for name, peer in peers.items()
            },
            setting.rounds,
        )
        title, seconds = f"Checked resume, {cache} cache", times["run.resume"]
        rows += [
            faster(title, seconds, "`torch.load`", times["torch.load"], targets[0]),
            faster(title, seconds, "safetensors", times["safetensors"], targets[1]),
        ]
    names = ("Waypost, checked", "torch.load, unchecked", "safetensors, unchecked")
    chart = Chart("Resume from disk", dict(zip(names, times.values(), strict=True)))
    return [*rows[:-1], dataclasses.replace(rows[-1], chart=chart)]
