"""A Run inside Ray Train. The worker is killed once; Ray starts another, and that one resumes.

It also publishes its weights to a store, from which any node can pull them.
"""

import argparse
import os
import signal
import tempfile
from typing import Any

import ray
import ray.train
import torch
from ray.train.torch import TorchTrainer
from torch import nn

import waypost
from waypost.ray import SharedStore

STEPS = 200
KILLED_AT = 130


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Dropout(0.1), nn.Linear(64, 1))


def train(folder: str, store: SharedStore | None = None) -> nn.Module:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = make_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    with waypost.Run(folder, every=50) as run:
        run.track(model=model, optimizer=optimizer)
        run.resume()
        if store is not None:
            attempt = store.increment("attempts")
            store.append("began after", run.step, t=attempt)
        for step in range(run.step + 1, STEPS + 1):
            inputs = torch.randn(32, 8)
            loss = nn.functional.mse_loss(model(inputs), inputs.sin().sum(1, keepdim=True))
            optimizer.zero_grad()
            torch.autograd.backward(loss)
            optimizer.step()
            if run.due(step):
                run.save(step, metrics={"loss": loss})
                # A resumed worker repeats steps, and readers should not go back with it.
                if store is not None and step > store.get("step", 0):
                    store.update({"weights": model.state_dict(), "step": step})
            if store is not None and (attempt, step) == (1, KILLED_AT):
                os.kill(os.getpid(), signal.SIGKILL)
    return model


def train_in_worker(config: dict[str, Any]) -> None:
    with SharedStore.open(config["store"]) as store:
        train(config["folder"], store)


def main(folder: str) -> None:
    ray.init(include_dashboard=False, ignore_reinit_error=True)
    # The driver creates the store, so that it outlives every worker.
    with SharedStore() as store:
        TorchTrainer(
            train_in_worker,
            train_loop_config={"folder": os.path.join(folder, "run"), "store": store.name},
            scaling_config=ray.train.ScalingConfig(num_workers=1),
            run_config=ray.train.RunConfig(
                storage_path=os.path.join(folder, "ray"),
                failure_config=ray.train.FailureConfig(max_failures=1),
            ),
        ).fit()
        for attempt, step in store.series("began after"):
            print(f"Attempt {attempt} began after step {step}.")
        trained = make_model()
        store.pull("weights", into=trained)

    with tempfile.TemporaryDirectory() as scratch:
        unbroken = train(scratch)
    if not all(map(torch.equal, trained.parameters(), unbroken.parameters())):
        raise SystemExit("The weights differ from those of an unbroken run.")
    print("The weights and those of an unbroken run are equal, bit for bit.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="an empty folder that every node can reach")
    main(os.path.abspath(parser.parse_args().folder))
