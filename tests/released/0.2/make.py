"""How Waypost 0.2 wrote `files/`, which every later release must open. Never write them again.

They hold what 0.1 could not write. The job is that of 0.1's `make.py`, whose arithmetic is exact.
"""

import math
import os
import runpy
import tempfile
import warnings
from pathlib import Path
from types import SimpleNamespace

import torch

first = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[1] / "0.1" / "make.py")))
CONFIG = {"optimizer": {"rate": 0.5}, "name": "é"}
LOSSES = {1: 1.0, 2: 4.0, 3: 3.0, 4: 2.0, 5: 5.0}
DIVERGED_AT = 5
REWOUND_TO = 3


def rules():
    import waypost

    return [waypost.Last(2), waypost.Best(1, "loss", "min", only=["model"])]


def extras():
    """What 0.2 can track, each as it is built. `mask` holds NaN from the start."""
    import waypost

    tuned = torch.nn.ParameterDict({"base": torch.ones(2), "mask": torch.full((2,), math.nan)})
    tuned["base"].requires_grad_(False)
    return {
        "tuned": waypost.Trainable(tuned),
        "batches": waypost.Batches(torch.utils.data.DataLoader(range(8), 2), seed=1),
        "counter": waypost.Ref({"seen": 0}),
    }


def write_run(path, **options):
    import waypost

    objects, more = first.trained(0), extras()
    with waypost.Run(path, keep=rules(), config=CONFIG, **options) as run:
        run.track(objects, **more)
        for (step, loss), batch in zip(LOSSES.items(), more["batches"], strict=False):
            first.train(**objects)
            more["counter"].value = {"seen": more["counter"].value["seen"] + int(batch.sum())}
            if step == DIVERGED_AT:
                objects["model"].weight.data[0, 0] = math.nan
            first.seed(step)
            run.save(step, {"loss": loss}, wait=True)


def write_rank(rank, rendezvous):
    from waypost.distributed import Run

    torch.distributed.init_process_group("gloo", f"file://{rendezvous}", world_size=2, rank=rank)
    with Run("ranks", keep=rules()) as run:
        model = torch.nn.Linear(2, 2)
        run.track(model=model)
        run.track_local(own={"rank": rank})
        for step in (1, 2, 3):
            for parameter in model.parameters():
                torch.nn.init.constant_(parameter, 10 * step + rank)
            run.save(step, {"loss": LOSSES[step]})


def write_long_mirror(path):
    """A journal past 64 kB goes to a mirror in additions."""
    import waypost

    with waypost.Run(path, keep=waypost.Last(1), mirror=Path("long").absolute().as_uri()) as run:
        for step in (1, 2, 3):
            run.save(step, {f"{'m' * 990}{each}": step for each in range(34 if step < 3 else 1)})
            run.wait()


def main():
    from transformers import TrainerCallback

    import waypost
    from waypost.transformers import attach

    files = Path(__file__).with_name("files")
    files.mkdir()
    os.chdir(files)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    warnings.filterwarnings("ignore", "training has diverged|the ranks differ")
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(
            write_rank, (f"{scratch}/meet",), 2, start_method="fork"
        )
        write_run(scratch + "/run", mirror=Path("mirror").absolute().as_uri())
        write_long_mirror(scratch + "/long")
    write_run("run")
    waypost.open("run").rewind(REWOUND_TO)
    trainer = first.trainer("trainer", 3, TrainerCallback())
    attach(trainer)
    trainer.train()
    # Not every way of copying a repository keeps links, and `writer` names this machine.
    for path in list(Path().rglob("*")):
        if path.is_symlink() or path.name == "writer":
            path.unlink()


if __name__ == "__main__":
    main()
