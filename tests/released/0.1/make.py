"""How Waypost 0.1 wrote `files/`, which every later release must open. Never write them again.

The first functions use torch alone, so the tests take their expected values from them. All the
arithmetic is exact, and so the same in every version of torch.
"""

import argparse
import os
import random
import tempfile
from pathlib import Path

import numpy as np
import torch

DTYPES = "bool uint8 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 float8_e5m2"
LOSSES = {1: 4.0, 2: 1.0, 3: 5.0, 4: 3.0, 5: 6.0}


def tensors():
    tied = torch.arange(6.0).reshape(2, 3)
    each = {name: torch.arange(4).to(getattr(torch, name)) for name in DTYPES.split()}
    return {**each, "tied": tied, "twin": tied, "array": np.arange(4, dtype=np.int16)}


def values():
    flat = tensors()
    return {
        **flat,
        "view": flat["tied"].t(),
        "parameter": torch.nn.Parameter(torch.ones(2)),
        "plain": [None, True, 2**70, 0.5, "é", b"\xff", (1, 2)],
        "args": argparse.Namespace(rate=0.5),
    }


def trained(steps):
    model = torch.nn.Linear(2, 2)
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.5)
    for _ in range(steps):
        train(model, optimizer)
    return {"model": model, "optimizer": optimizer}


def train(model, optimizer):
    for parameter in model.parameters():
        parameter.grad = torch.arange(1.0, parameter.numel() + 1).view_as(parameter)
    optimizer.step()


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def trainer(folder, steps, callback):
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(2))

        def forward(self, x):
            return {"loss": (self.weight * x).sum()}

    arguments = TrainingArguments(
        str(folder), max_steps=steps, save_steps=1, save_total_limit=1, optim="sgd",
        learning_rate=0.5, lr_scheduler_type="constant", max_grad_norm=0,
        use_cpu=True, report_to="none", disable_tqdm=True,
    )  # fmt: skip
    return Trainer(Model(), arguments, train_dataset=[{"x": torch.ones(2)}], callbacks=[callback])


def write_run(path, keep, **options):
    import waypost

    objects = trained(0)
    with waypost.Run(path, keep=keep, **options) as run, waypost.SharedStore() as store:
        run.track(objects, store=store, own=(own := np.random.PCG64()))
        for step, loss in LOSSES.items():
            train(**objects)
            store["weights"] = objects["model"].state_dict()
            store.increment("games")
            store.append("reward", -loss, t=step)
            seed(step)
            own.state = np.random.PCG64(step).state
            run.save(step, {"loss": loss}, {"epoch": 10 * step}, wait=True)
            if step == 2:
                run.report(2, {"bleu": 0.25})
        run.pin(5)


def write_rank(rank, rendezvous):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    from waypost.distributed import Run

    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", world_size=2, rank=rank)
    rows = torch.arange(8.0).reshape(2, 2, 2)[rank]
    with Run("distributed") as run:
        run.track(
            trained(2),
            shards={"rows": DTensor.from_local(rows, init_device_mesh("cpu", (2,)), [Shard(0)])},
        )
        run.track_local(own={"rank": rank})
        seed(rank)
        run.save(2, {"loss": 1.0})


def write_compat():
    from waypost import compat

    several = compat.Checkpoint("compat/several", max_n=2)
    saver = compat.ModelSaver(2, "compat/saver", "epoch_{}.pt", metadata={"loss": 0.5})
    scored = compat.CheckpointManager("compat/scored", keep=1)
    queue = compat.TrainCheckpoints("compat/queue", num_ckpts=1)
    model, optimizer = trained(0).values()
    several.add_model("net", model, optimizer)
    saver.on_train_start(model)
    for step, suffix in enumerate("cba", 1):  # Their names sort against their age.
        train(model, optimizer)
        several.checkpoint(suffix)
        saver.on_epoch_end(model, step)
        scored.save(model, argparse.Namespace(rate=0.5), LOSSES[step], step=step)
        queue.save(step, LOSSES[step], model, optimizer)
    storage = compat.SharedStorage({"weights": model.state_dict(), "training_step": 3}, None)
    storage.add_timestamp_info("reward", 1.5, 7)
    storage.save_checkpoint("compat/model.checkpoint")


def main():
    import waypost
    from waypost.transformers import SealCheckpoints

    files = Path(__file__).with_name("files")
    files.mkdir()
    os.chdir(files)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(
            write_rank, (f"{scratch}/meet",), 2, start_method="fork"
        )
        write_run(scratch + "/run", [waypost.Last(1)], mirror=Path("mirror").absolute().as_uri())
    write_run("run", [waypost.Last(1), waypost.Best(1, "loss", "min"), waypost.Every(100)])
    waypost.save(values(), "values.pt")
    waypost.save(tensors(), "tensors.safetensors")
    write_compat()
    trainer("trainer", 3, SealCheckpoints()).train()
    # Not every way of copying a repository keeps links, and `writer` names this machine.
    for path in list(Path().rglob("*")):
        if path.is_symlink() or path.name == "writer":
            path.unlink()


if __name__ == "__main__":
    main()
