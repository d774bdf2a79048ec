"""Saves when SLURM pre-empts the job, and goes on from that step when it is started again."""

import argparse
import signal
import sys
import warnings
from datetime import timedelta

import torch
from torch import nn
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import waypost

warnings.filterwarnings("ignore", "'set_vital'")  # torchdata still calls this part of torch.

UNFINISHED = 75  # The exit status on which job.sbatch asks to be requeued.


def train(folder: str, steps: int) -> bool:
    """Returns whether training is complete."""
    torch.manual_seed(0)
    inputs = torch.randn(4096, 64)
    data = TensorDataset(inputs, inputs.sin().sum(1, keepdim=True))
    loader = StatefulDataLoader(data, 32, shuffle=True, num_workers=2, persistent_workers=True)
    model = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Dropout(0.1), nn.Linear(1024, 1))
    optimizer = torch.optim.AdamW(model.parameters())

    with waypost.Run(
        folder,
        keep=[waypost.Last(2)],
        every=timedelta(minutes=10),
        stop_on=[signal.SIGTERM, signal.SIGUSR1],
        overlap=True,
    ) as run:
        # Tracking the loader also makes its workers outlive the signals.
        run.track(model=model, optimizer=optimizer, loader=loader)
        run.resume()
        batches = (batch for _ in range(steps) for batch in loader)
        for step in range(run.step + 1, steps + 1):
            batch, targets = next(batches)
            optimizer.zero_grad()
            loss = nn.functional.mse_loss(model(batch), targets)
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            if run.due(step, last=step == steps):
                run.save(step, {"loss": loss})
            if step % 20 == 0:
                print(f"step {step}: loss {loss.item():.3f}", flush=True)
            if run.stopping:
                break
    print(f"Step {run.step} is saved.")  # Leaving the block has waited until it was durable.
    return run.step >= steps


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=100_000)
    args = parser.parse_args()
    sys.exit(0 if train(args.folder, args.steps) else UNFINISHED)
