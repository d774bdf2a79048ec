"""A sound job in NumPy alone, which starts quickly. Each further argument plants one flaw."""

import os
import random
import sys
import time

import numpy as np

import waypost

sys.modules["torch"] = None  # A resume would otherwise import it.
folder, *changes = sys.argv[1:]
STEPS, BATCHES = 12, 3  # Three batches make an epoch.


def has(change):
    return change in changes


if not has("unseeded"):
    np.random.seed(0)
inputs = np.random.default_rng(1).normal(size=(BATCHES, 8, 4))
targets = inputs @ np.arange(4.0)
weights = np.random.normal(size=4)
average = weights.copy()
momentum = np.zeros(4)
noise = np.random.default_rng(2)
data = {"epoch": 0, "position": 0}
schedule = {"lr": 0.1}
scaler = {"scale": 4.0}
counts = {"seen": 0}
log = {}


def next_batch():
    order = np.random.default_rng(data["epoch"]).permutation(BATCHES)
    index = order[data["position"]]
    data["epoch"], data["position"] = divmod(
        data["epoch"] * BATCHES + data["position"] + 1, BATCHES
    )
    return inputs[index] + 0.1 * noise.normal(size=4), targets[index]


def update(gradient):
    if has("untracked scaler") and scaler["scale"] > 2:  # As after an overflow.
        scaler["scale"] /= 2
        return
    momentum[:] = 0.5 * momentum + gradient
    weights[:] -= schedule["lr"] * momentum
    average[:] = 0.9 * average + 0.1 * weights


tracked = {
    "weights": weights,
    "momentum": momentum,
    "average": average,
    "noise": noise,
    "data": data,
    "schedule": schedule,
    "scaler": scaler,
    "counts": counts,
    "log": log,
}
tracked = {name: each for name, each in tracked.items() if not has(f"untracked {name}")}
if has("counter as state"):
    del tracked["counts"]
if has("new folder"):
    folder += str(os.getpid())

with waypost.Run(folder, every=1000, keep=waypost.Last(1)) as run:
    run.track(tracked)
    if has("looks for latest"):
        if os.path.exists(f"{folder}/latest.pt"):
            run.resume()
    elif not has("no resume"):
        run.resume()
    if has("reseeds"):
        np.random.seed(1)
    if has("new average"):
        average[:] = weights
    if has("epoch from step"):
        data["epoch"] = max(run.step - 1, 0) // BATCHES
    if has("prefetch"):
        pending = next_batch()
    skipped = run.step % BATCHES
    first = run.step + (0 if has("off by one") else 1)
    last = run.step + 3 if has("counts from restart") else STEPS
    if has("ends early"):
        last = 4 - 2 * run.step
    for step in range(first, last + 1):
        if has("skips in each epoch") and data["position"] == 0:
            data["position"] = skipped
        if has("prefetch"):
            (batch, target), pending = pending, next_batch()
        else:
            batch, target = next_batch()
        error = (batch * (np.random.random(4) > 0.1)) @ weights - target
        update(batch.T @ error / len(batch))
        schedule["lr"] *= 0.9
        counts["seen"] += len(batch)
        log["seen"] = counts["seen"]
        metrics = {"loss": np.mean(error**2), "average_loss": np.sum((batch @ average) ** 2)}
        if has("timed"):
            log.update(elapsed=time.perf_counter(), pid=os.getpid(), id=random.random())
            metrics["stamp"] = int(time.time())
        if run.due(step):
            run.save(step, metrics, {"counts": counts} if has("counter as state") else None)
