"""A DDP job that saves when SLURM pre-empts it, and goes on from that step. See torchrun.sbatch."""

import argparse
import os
import signal
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

from waypost import Last
from waypost.distributed import Run


def train(folder: str, steps: int) -> None:
    is_first = dist.get_rank() == 0
    torch.manual_seed(dist.get_rank())  # Each rank draws its own batches.
    layers = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Dropout(0.1), nn.Linear(1024, 1))
    model = nn.parallel.DistributedDataParallel(layers)
    optimizer = torch.optim.AdamW(model.parameters())

    with Run(
        folder,
        keep=[Last(2)],
        every=timedelta(minutes=10),
        stop_on=[signal.SIGTERM, signal.SIGUSR1],
    ) as run:
        run.track(model=model, optimizer=optimizer)
        run.resume()
        for step in range(run.step + 1, steps + 1):
            batch = torch.randn(32, 64)
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(batch), batch.sin().sum(1, keepdim=True))
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            if run.due(step, last=step == steps):
                run.save(step, {"loss": loss})
            if is_first and step % 20 == 0:
                print(f"step {step}: loss {loss.item():.3f}", flush=True)
            if run.stopping:
                break
        run.wait()
        if is_first:  # No rank leaves the block before this one does, so the job cannot end yet.
            print(f"Step {run.step} is saved.", flush=True)
            if run.step < steps and "REQUEUE_FILE" in os.environ:
                Path(os.environ["REQUEUE_FILE"]).touch()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    dist.init_process_group("gloo")  # On GPUs, "nccl".
    train(args.folder, args.steps)
    dist.destroy_process_group()
