"""Jobs that use Accelerate. They run in forks, since an `Accelerator` changes global state."""

import dataclasses
import os
import random
import signal
import warnings
from collections.abc import Callable
from types import SimpleNamespace

import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import DataLoaderConfiguration
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, get_worker_info

import waypost
from support.ranks import on_ranks
from waypost.accelerate import Run

SAMPLES = 19  # In batches of 2 or 4, this leaves a short batch and an uneven share.


def on_processes(size, job, **options):
    """As `on_ranks`, with the variables that a launcher sets. Any warning of Waypost's fails."""

    def launched(rank):
        # A Trainer in the parent process leaves its state behind.
        AcceleratorState._reset_state(reset_partial_state=True)
        if size == 1:
            torch.distributed.destroy_process_group()
        else:
            numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size}
            numbers |= {"LOCAL_WORLD_SIZE": size, "MASTER_ADDR": "127.0.0.1"}
            os.environ.update({name: str(value) for name, value in numbers.items()})
        warnings.filterwarnings("error", category=UserWarning, module="support.*")
        warnings.filterwarnings("ignore", "'set_vital'|Detected call of|Seems like `optimizer")
        warnings.filterwarnings("ignore", "the last job in")
        return job(rank)

    return on_ranks(size, launched, **options)


def new_accelerator(loading=None, **options):
    AcceleratorState._reset_state()
    GradientState._reset_state()
    config = DataLoaderConfiguration(**(loading or {}))
    return Accelerator(cpu=True, dataloader_config=config, **options)


def sample(index):
    """The index, and two numbers that stand for random augmentation."""
    return torch.tensor([index, torch.rand(()), random.random()])


class Samples(Dataset):
    def __len__(self):
        return SAMPLES

    def __getitem__(self, index):
        return sample(index)


class Stream(IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        share = list(range(SAMPLES))[info.id :: info.num_workers] if info else [*range(SAMPLES)]
        random.shuffle(share)
        return map(sample, share)


class RotatingStream(IterableDataset):
    """Only its state says where it is, and with which sample an epoch starts."""

    def __init__(self):
        self.state = {"epochs": 0, "offset": 0}

    def __iter__(self):
        while self.state["offset"] < SAMPLES:
            self.state["offset"] += 1
            yield sample((self.state["offset"] + 5 * self.state["epochs"]) % SAMPLES)
        self.state = {"epochs": self.state["epochs"] + 1, "offset": 0}

    def state_dict(self):
        return dict(self.state)

    def load_state_dict(self, state):
        self.state = dict(state)


class Average:
    def __init__(self):
        self.value = 0.0

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def shuffled(**options):
    return DataLoader(Samples(), **{"batch_size": 4, "shuffle": True, **options})


@dataclasses.dataclass
class SetUp:
    loader: Callable = shuffled
    loading: dict = dataclasses.field(default_factory=dict)
    options: dict = dataclasses.field(default_factory=dict)
    in_batches: bool = False
    sets_epoch: bool = False
    scales: bool = False
    normalizes: bool = False
    peeks: bool = False
    epochs: int = 3


def build(set_up, seed=0):
    """Each process has its own seed, so nothing agrees between them by chance."""
    accelerator = new_accelerator(
        set_up.loading, **{"gradient_accumulation_steps": 2, **set_up.options}
    )
    torch.manual_seed(seed + accelerator.process_index)
    random.seed(seed + accelerator.process_index)
    if set_up.scales:  # Accelerate makes a scaler only for a GPU.
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**126, growth_interval=2)
    model = nn.Sequential(nn.Linear(3, 8), nn.Dropout(0.3), nn.Linear(8, 1))
    if set_up.normalizes:
        model.insert(1, nn.BatchNorm1d(8))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    objects = {"model": model, "optimizer": optimizer, "scheduler": scheduler}
    objects |= {"loader": set_up.loader(), "held_out": DataLoader(Samples(), 2)}
    job = SimpleNamespace(**dict(zip(objects, accelerator.prepare(*objects.values()), strict=True)))
    job.accelerator, job.average = accelerator, Average()
    accelerator.register_for_checkpointing(job.average, job.scheduler)
    job.batches = waypost.Batches(job.loader, set_up.epochs) if set_up.in_batches else None
    return job


def train_on(job, batch):
    """Returns all that the step shows."""
    accelerator = job.accelerator
    with accelerator.accumulate(job.model):
        loss = job.model(batch).square().mean()
        accelerator.backward(loss)
        job.optimizer.step()
        job.scheduler.step()
        job.optimizer.zero_grad()
    job.average.value += accelerator.reduce(loss.detach()).item()
    return {
        "batch": batch.tolist(),
        "gathered": accelerator.gather_for_metrics(batch[:, 0].tolist(), use_gather_object=True),
        "syncs": accelerator.sync_gradients,
        "ends": accelerator.gradient_state.end_of_dataloader,
        "numbers": (loss.item(), job.average.value, *job.scheduler.get_last_lr()),
        "weights": [each.tolist() for each in job.model.state_dict().values()],
        "scale": accelerator.scaler and accelerator.scaler.get_scale(),
    }


def evaluate(job):
    """It looks at only a part of the data."""
    return [batch.tolist() for _, batch in zip(range(2), job.held_out, strict=False)]


def train(set_up, folder, source="latest", seed=0, saves_in=range(9), dies_after=None):
    """Returns what each step shows, by step. Closing an epoch counts as a step.

    It saves at every step of the epochs in `saves_in`.
    """
    job, shown = build(set_up, seed), {}
    with Run(job.accelerator, folder) as run:
        run.resume(source)
        step = run.step

        def record(facts):
            nonlocal step
            shown[step := step + 1] = facts
            if facts["epoch"] in saves_in:
                run.save(step, wait=True)
            if step == dies_after:
                job.accelerator.wait_for_everyone()
                os.kill(os.getpid(), signal.SIGKILL)

        if set_up.peeks and run.step % (len(job.loader) + 1) != len(job.loader):
            next(iter(job.loader))
        for batch in job.batches or ():
            facts = train_on(job, batch) | {"epoch": job.batches.epoch}
            record(facts | {"evaluated": job.batches.ends_epoch and evaluate(job)})
        for epoch in () if job.batches else range(run.epoch, set_up.epochs):
            if set_up.sets_epoch:
                job.loader.set_epoch(epoch)
            for batch in job.loader:
                record(train_on(job, batch) | {"epoch": epoch})
            record({"epoch": epoch, "evaluated": evaluate(job)})
    return shown


def after(shown, step):
    return {number: facts for number, facts in shown.items() if number > step}
