"""How long it takes to get the state back into a model and a new optimizer."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import waypost
from harness import Row, Setting, evict, faster, medians, read_file, timed
from workload import Workload


def resume(setting: Setting) -> list[Row]:
    work, folder = Workload(), setting.folder
    model = work.model
    with waypost.Run(folder / "run") as run:
        run.track(work.tracked())
        ours = run.save(1, wait=True).wait().path
    torch.save(work.state(), folder / "torch.pt")
    safetensors.torch.save_file(work.flat_tensors(), folder / "flat.safetensors")
    groups = work.optimizer.state_dict()["param_groups"]
    del work, run

    def with_waypost(path: Path, optimizer: torch.optim.Optimizer) -> None:
        with waypost.Run(path.parent) as run:
            run.track(model=model, optimizer=optimizer)
            run.resume()

    def with_torch(path: Path, optimizer: torch.optim.Optimizer) -> None:
        state = torch.load(path)
        model.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])

    def with_safetensors(path: Path, optimizer: torch.optim.Optimizer) -> None:
        states: dict[Any, dict[str, torch.Tensor]] = {}
        for key, tensor in safetensors.torch.load_file(path).items():
            owner, name = key.split("/")
            states.setdefault(owner if owner == "model" else int(owner), {})[name] = tensor
            # It only maps the file. Touching each page is the least that makes it read.
            tensor.view(-1)[::1024].sum()
        model.load_state_dict(states.pop("model"))
        optimizer.load_state_dict({"state": states, "param_groups": groups})

    def measure(
        load: Callable[[Path, torch.optim.Optimizer], None],
        path: Path,
        prepare: Callable[[Path], None],
    ) -> float:
        optimizer = torch.optim.Adam(model.parameters())
        prepare(path)
        seconds = timed(lambda: load(path, optimizer))
        assert len(optimizer.state) == len(groups[0]["params"])
        return seconds

    peers = {
        "run.resume": (with_waypost, ours),
        "torch.load": (with_torch, folder / "torch.pt"),
        "safetensors": (with_safetensors, folder / "flat.safetensors"),
    }
    rows = []
    for cache, prepare, targets in (("warm", read_file, (4, None)), ("cold", evict, (None, 1))):
        print(f" {cache} cache")
        times = medians(
            {name: functools.partial(measure, *peer, prepare) for name, peer in peers.items()},
            setting.rounds,
        )
        title, seconds = f"Checked resume, {cache} cache", times["run.resume"]
        rows += [
            faster(title, seconds, "`torch.load`", times["torch.load"], targets[0]),
            faster(title, seconds, "safetensors", times["safetensors"], targets[1]),
        ]
    return rows
