"""Fits a line, with a mirror. Run it again with an empty folder and more steps: it goes on.

python examples/mirror.py /tmp/first s3://bucket/run --steps 200
python examples/mirror.py /tmp/second s3://bucket/run --steps 400
"""

import argparse

import numpy as np

import waypost
from waypost import Best, Last


def train(folder: str, url: str, steps: int) -> None:
    random = np.random.default_rng(0)
    truth, weights = np.arange(8.0), np.zeros(8)
    keep: list[Last | Best] = [Last(2), Best(1, "error", "min")]
    with waypost.Run(folder, keep=keep, every=50, mirror=url) as run:
        run.track(weights=weights, random=random)
        if run.resume():
            print(f"Resumed from step {run.step}.")
        for step in range(run.step + 1, steps + 1):
            batch = random.normal(size=(16, 8))
            weights -= 0.02 * batch.T @ (batch @ (weights - truth)) / len(batch)
            if run.due(step, last=step == steps):
                run.save(step, {"error": np.abs(weights - truth).max()})
    for checkpoint in waypost.open(url).checkpoints:
        print(f"{checkpoint.path}: error {checkpoint.metrics['error']:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Fits a line, with a mirror.")
    parser.add_argument("folder")
    parser.add_argument("url")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    train(args.folder, args.url, args.steps)
