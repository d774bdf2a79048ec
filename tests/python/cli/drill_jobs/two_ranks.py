"""A job for two gloo ranks, each with a generator of its own. Rank 1 may forget its own counter."""

import os
import sys

import torch
import torch.distributed as dist

from waypost.distributed import Run

folder, *changes = sys.argv[1:]
if "RANK" in os.environ:
    dist.init_process_group("gloo")
else:  # Forking is much quicker than a launcher.
    rendezvous = f"file://{os.getcwd()}/rendezvous-{os.getpid()}"
    dist.init_process_group("gloo", rendezvous, rank=int(os.fork() == 0), world_size=2)
rank = dist.get_rank()
torch.manual_seed(rank)
weights, own = torch.zeros(4), {"seen": 0}

with Run(folder, every=1000, mirror="mirror") as run:
    run.track(weights=weights)
    run.track_local(own=own)
    run.resume()
    if rank == 1 and "resets" in changes:
        own["seen"] = 0
    for step in range(run.step + 1, 10):
        gradient = torch.randn(4)
        dist.all_reduce(gradient)
        weights -= gradient
        own["seen"] += 1
        if run.due(step):
            run.save(step)
dist.destroy_process_group()
