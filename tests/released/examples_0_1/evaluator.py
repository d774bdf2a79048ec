"""Evaluates checkpoints in a process of its own, so that training never stops for validation.

Start the two in either order:

    python examples/evaluator.py evaluate runs/spiral
    python examples/evaluator.py train runs/spiral
"""

import argparse
import math
from pathlib import Path

import torch
from torch import nn

import waypost
from waypost import Best, Last


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 3)
    )


def spirals(count: int, seed: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Points on three noisy spiral arms, and the arm of each."""
    generator = torch.Generator().manual_seed(seed)
    arms = torch.arange(count) % 3
    radii = torch.rand(count, generator=generator)
    angles = 5 * radii + arms * 2 * math.pi / 3 + 0.5 * torch.randn(count, generator=generator)
    return torch.stack([radii * angles.cos(), radii * angles.sin()], dim=1), arms


def train(folder: Path, steps: int) -> None:
    """Overfits a small sample, so the best checkpoint is not the last. It never sees val_loss."""
    torch.manual_seed(0)
    points, arms = spirals(150, seed=1)
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=5e-3)
    with waypost.Run(folder, keep=[Last(1), Best(2, "val_loss", "min")], every=25) as run:
        run.track(model=model, optimizer=optimizer)
        run.resume()
        for step in range(run.step + 1, steps + 1):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(points), arms)
            loss.backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            if run.due(step, last=step == steps):
                run.save(step, metrics={"train_loss": loss})


@torch.no_grad()
def evaluate(folder: Path, steps: int, timeout: float) -> None:
    points, arms = spirals(3000, seed=2)
    model = make_model().eval()
    folder.mkdir(parents=True, exist_ok=True)  # The trainer may not have started yet.
    run = waypost.open(folder)
    print(f"Following {folder}.", flush=True)
    for checkpoint in run.follow(timeout=timeout):
        if "val_loss" not in checkpoint.metrics:  # An earlier evaluator may have done it.
            model.load_state_dict(checkpoint.load(keys=["model"])["model"])
            loss = nn.functional.cross_entropy(model(points), arms)
            run.report(checkpoint.step, {"val_loss": loss})
            print(f"step {checkpoint.step:5d}  val_loss {loss:.4f}", flush=True)
        if checkpoint.step >= steps:
            break
    if best := run.best:
        print(f"The best is step {best.step}, with val_loss {best.metrics['val_loss']:.4f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("role", choices=["train", "evaluate"])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, default=600, help="where training ends")
    parser.add_argument("--timeout", type=float, default=120, help="seconds to wait for a save")
    args = parser.parse_args()
    torch.set_num_threads(1)  # The two share a machine.
    if args.role == "train":
        train(args.folder, args.steps)
    else:
        evaluate(args.folder, args.steps, args.timeout)
