"""Two gloo ranks save the workload, replicated as under DDP and sharded by FSDP2."""

import itertools
import multiprocessing
import os
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from harness import Row, Setting, faster, medians, remove, timed
from peers import dcp_stager, start_dcp
from waypost import Last
from waypost.distributed import Run
from workload import make_model

RANKS = 2
PEERS = ("run.save", "DCP, kept stager", "DCP, defaults", "run.save, durable", "DCP save")
TCPStore: Any = vars(dist)["TCPStore"]  # Which torch's types do not export.
Make = Callable[[], nn.Module]


def _make_state(make: Make, sharded: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    model = make()
    if sharded:
        fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,)))
    optimizer = torch.optim.Adam(model.parameters())
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    optimizer.zero_grad()
    return {"model": model, "optimizer": optimizer}


def _serve(rank: int, folder: Path, make: Make, sharded: bool, orders: Connection) -> None:
    """Times the peer that each order names, until the order is None."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)  # As torchrun does.
    store = TCPStore("127.0.0.1", orders.recv(), is_master=False)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    dcp: Any = torch.distributed.checkpoint
    tracked, steps, target = _make_state(make, sharded), itertools.count(1), folder / "peer"
    run = Run(folder / "run", keep=[Last(1)])
    run.track(tracked)
    stager = dcp_stager(background=False)

    def state() -> dict[str, Any]:
        return {name: each.state_dict() for name, each in tracked.items()}

    waits: list[Callable[[], object]] = []
    work: list[Callable[[], object]] = [
        lambda: waits.append(run.save(next(steps)).wait),
        lambda: waits.append(start_dcp(state(), target, stager)),
        lambda: waits.append(start_dcp(state(), target)),
        lambda: run.save(next(steps)).wait(),
        lambda: dcp.save(state(), checkpoint_id=target),
    ]
    orders.send(None)
    while (peer := orders.recv()) is not None:
        dist.barrier()
        seconds = timed(work[PEERS.index(peer)])
        while waits:
            waits.pop()()
        dist.barrier()
        if rank == 0:  # So that no peer's time includes removing an older checkpoint.
            for path in (target, *(each.path for each in run.checkpoints)):
                remove(path)
        orders.send(seconds)
    run.close()
    dist.destroy_process_group()


def _measure(setting: Setting, make: Make, sharded: bool) -> dict[str, float]:
    context = multiprocessing.get_context("spawn")
    store = TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    pipes, ranks = [], []
    for rank in range(RANKS):
        ours, theirs = context.Pipe()
        arguments = (rank, setting.folder, make, sharded, theirs)
        ranks.append(context.Process(target=_serve, args=arguments, daemon=True))
        ranks[-1].start()
        theirs.close()
        pipes.append(ours)

    def order(message: object) -> list[Any]:
        for pipe in pipes:
            pipe.send(message)
        return [pipe.recv() for pipe in pipes]

    def peer(name: str) -> Callable[[], float]:
        return lambda: float(max(order(name)))  # Training waits for the slower rank.

    order(store.port)
    times = medians({name: peer(name) for name in PEERS}, setting.rounds)
    for pipe in pipes:
        pipe.send(None)
    for process in ranks:
        process.join()
    remove(setting.folder / "run")
    return times


def distributed(setting: Setting, make: Make = make_model) -> list[Row]:
    rows = []
    for kind, sharded in (("replicated", False), ("FSDP2", True)):
        print(f" {kind}")
        times = _measure(setting, make, sharded)
        stall, kept_stall, default_stall, durable, their_durable = (times[name] for name in PEERS)
        where = f"{RANKS} ranks, {kind}"
        rows += [
            faster(f"`run.save` blocks, {where}", stall, "DCP with a kept stager", kept_stall, 1),
            faster(f"`run.save` blocks, {where}", stall, "DCP with its defaults", default_stall, 5),
            faster(f"Until durable, {where}", durable, "DCP's `save`", their_durable, 1.5),
        ]
    return rows
