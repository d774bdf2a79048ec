"""Trains a small FSDP2 model on the CPU. Stop it at any time, and go on with any number of ranks.

torchrun --nproc-per-node 2 examples/distributed.py runs/distributed --steps 200
torchrun --nproc-per-node 3 examples/distributed.py runs/distributed --steps 400
"""

import argparse
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from waypost import Best, Last
from waypost.distributed import Run


def loss_on(model: nn.Module, inputs: torch.Tensor) -> torch.Tensor:
    return nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True).sin())


def train(folder: Path, steps: int) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    held_out = torch.randn(512, 2)
    model = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1))
    fully_shard(model, mesh=init_device_mesh("cpu", (size,)))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.03)
    torch.manual_seed(1 + rank)  # Each rank draws its own batches.

    keep: list[Last | Best] = [Last(2), Best(1, "loss", "min")]
    with Run(folder, keep=keep, every=10, stop_on=[signal.SIGTERM]) as run:
        run.track(model=model, optimizer=optimizer)
        resumed = run.resume()
        if rank == 0:
            start = f"resuming from step {run.step}" if resumed else "starting a new run"
            print(f"{start} on {size} ranks")
        for step in range(run.step + 1, steps + 1):
            optimizer.zero_grad()
            torch.autograd.backward(loss_on(model, torch.randn(64, 2)))
            optimizer.step()
            if run.due(step, last=step == steps):
                with torch.no_grad():
                    loss = loss_on(model, held_out).item()
                run.save(step, {"loss": loss})
                if rank == 0:
                    print(f"step {step}: loss {loss:.4f}")
            if run.stopping:
                break


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small FSDP2 model; start it by torchrun")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    dist.init_process_group("gloo")
    train(args.folder, args.steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
