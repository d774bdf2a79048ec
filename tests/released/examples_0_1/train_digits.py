"""Trains a small network on scikit-learn's digits. Stop it at any time, and run it again."""

import argparse
import signal
import warnings

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from tqdm import tqdm

import waypost
from waypost import Best, Last

warnings.filterwarnings("ignore", "'set_vital'")  # torchdata still calls this part of torch.


def make_model() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 8 * 8, 512),
        nn.ReLU(),
        nn.Dropout(0.3),
        nn.Linear(512, 10),
    )


def train(folder: str, steps: int) -> None:
    torch.manual_seed(0)
    digits = load_digits()
    images = torch.tensor(digits.images, dtype=torch.float32).unsqueeze(1) / 16
    labels = torch.tensor(digits.target)
    loader = StatefulDataLoader(TensorDataset(images[300:], labels[300:]), 64, shuffle=True)
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)

    @torch.no_grad()
    def evaluate() -> dict[str, torch.Tensor]:
        logits = model.eval()(images[:300])
        model.train()
        return {
            "val_loss": nn.functional.cross_entropy(logits, labels[:300]),
            "accuracy": (logits.argmax(1) == labels[:300]).float().mean(),
        }

    keep: list[Last | Best] = [Last(2), Best(2, "val_loss", "min")]
    with waypost.Run(folder, keep=keep, every=25, stop_on=[signal.SIGTERM]) as run:
        run.track(model=model, optimizer=optimizer, scheduler=scheduler, loader=loader)
        if run.resume():
            print(f"Resumed from step {run.step}.", flush=True)
        batches = (batch for _ in range(steps) for batch in loader)
        todo = range(run.step + 1, steps + 1)
        for step in tqdm(todo, initial=run.step, total=steps, unit="step", ncols=80):
            inputs, targets = next(batches)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()  # type: ignore[no-untyped-call]
            optimizer.step()
            scheduler.step()
            if run.due(step, last=step == steps):
                run.save(step, metrics=evaluate())
            if run.stopping:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    train(args.folder, args.steps)
