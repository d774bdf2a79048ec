"""What the ranks do under torchrun. Each launch plays the parts named on its command line."""

import resource
import signal
import sys
import threading
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader
from torchdata.stateful_dataloader.sampler import StatefulDistributedSampler

from support import cpu_fsdp
from waypost._mirror.bucket import Bucket
from waypost.distributed import Run

BATCHES, LAST_STEP = 5, 12
STOP_STEP = BATCHES + 3


def train_with_ddp(root, name, until):
    rank = dist.get_rank()
    torch.manual_seed(rank)
    layers = [nn.Linear(4, 32), nn.BatchNorm1d(32), nn.Dropout(0.3), nn.Linear(32, 1)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [4, 10])
    count = BATCHES * 4 * 2
    data = TensorDataset(torch.arange(count), torch.arange(count * 4.0).view(count, 4).sin())
    sampler = StatefulDistributedSampler(data, seed=1)
    loader = StatefulDataLoader(data, batch_size=4, sampler=sampler)
    seen = []
    with Run(root / name, every=4) as run:
        run.track(model=model, optimizer=optimizer, scheduler=scheduler)
        run.track_local(loader=loader, seen=seen)
        run.resume()
        step = run.step
        while step < until:
            sampler.set_epoch(step // BATCHES)
            for numbers, inputs in loader:
                model(inputs).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                seen.append(numbers.tolist())
                step += 1
                if run.due(step, last=step == until):
                    run.save(step)
                if step == until:
                    break
    outcome = [model.module.state_dict(), optimizer.state_dict(), seen, torch.rand(3)]
    torch.save(outcome, root / f"{name}-{until}-{rank}.pt")


def make_sharded(seed):
    """Rows that do not divide evenly, a tie, and a tensor with fewer rows than there are ranks."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 5), nn.Linear(5, 7), nn.Linear(7, 1))
    model[2].weight = model[0].weight
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    # On a CPU, torch 2.6 takes a second gathering of the parameters for a change to them.
    fully_shard(model[1], mesh=mesh, reshard_after_forward=cpu_fsdp.IS_NATIVE)
    fully_shard(model, mesh=mesh)
    return model, torch.optim.Adam(model.parameters(), lr=0.1)


def step_sharded(model, optimizer):
    # On a CPU, torch 2.6 sums the ranks' gradients where it should average them.
    summed = 1 if cpu_fsdp.IS_NATIVE else dist.get_world_size()
    (model(torch.arange(7)).square().mean() / summed).backward()
    optimizer.step()
    optimizer.zero_grad()


def whole(value):
    if isinstance(value, dict):
        return {key: whole(item) for key, item in value.items()}
    if isinstance(value, DTensor):
        return value.full_tensor().detach().clone()
    return value.clone() if isinstance(value, torch.Tensor) else value


def record_two_steps(model, optimizer, path, **more):
    states = []
    for _ in range(2):
        states.append(whole({"model": model.state_dict(), "optimizer": optimizer.state_dict()}))
        step_sharded(model, optimizer)
    if dist.get_rank() == 0:
        torch.save({"saved": states[0], "next": states[1], **more}, path)


def save_sharded(root):
    model, optimizer = make_sharded(0)
    step_sharded(model, optimizer)
    with Run(root / "fsdp") as run:
        run.track(model=model, optimizer=optimizer)
        run.track_local(own={"rank": dist.get_rank()})
        run.save(1, {"loss": 0.5})
    weights, moments = get_state_dict(model, optimizer)
    dcp.save({"model": weights, "optimizer": moments, "step": 1}, checkpoint_id=root / "stock/1")
    record_two_steps(model, optimizer, root / "fsdp.pt")


def resume_sharded(root):
    for kind, source in [("fsdp", "latest"), ("from-stock", root / "stock/1")]:
        model, optimizer = make_sharded(1)
        own = {"rank": None}
        with Run(root / kind) as run, warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run.track(model=model, optimizer=optimizer)
            if kind == "fsdp":
                run.track_local(own=own)
            assert run.resume(source).step == run.step == 1
        told = [str(each.message) for each in caught]
        path = root / f"{kind}-on-{dist.get_world_size()}.pt"
        record_two_steps(model, optimizer, path, own=own, warnings=told)


def load_with_stock(root):
    model, optimizer = make_sharded(2)
    step_sharded(model, optimizer)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    dcp.load(state, checkpoint_id=root / "fsdp/latest")
    state = whole(state)
    if dist.get_rank() == 0:
        torch.save(state, root / "loaded-with-stock.pt")


def die_in_a_save(root):
    with Run(root / "killed", timeout=20) as run:
        run.track(weights={name: torch.ones(100_000) for name in "ab"})
        run.save(1).wait()
        if dist.get_rank() == 1:  # The kernel kills it when its file grows past this size.
            signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
        run.save(2, wait=True)


def exit_unclosed(root):
    put, log = Bucket.put, root / f"uploaded-{dist.get_rank()}"

    def put_at_exit(bucket, source, key, before):
        threading.main_thread().join()  # By then the process group is destroyed.
        put(bucket, source, key, before)
        with log.open("a") as file:
            print(key, file=file)

    Bucket.put = put_at_exit
    run = Run(root / "unclosed", mirror=root / "mirror")
    run.track(weights={name: torch.ones(100_000) for name in "ab"})
    run.save(1)


PARTS = {
    "straight": lambda root: train_with_ddp(root, "straight", LAST_STEP),
    "stop": lambda root: train_with_ddp(root, "stopped", STOP_STEP),
    "go-on": lambda root: train_with_ddp(root, "stopped", LAST_STEP),
    "save-sharded": save_sharded,
    "resume-sharded": resume_sharded,
    "load-with-stock": load_with_stock,
    "die": die_in_a_save,
    "exit-unclosed": exit_unclosed,
}

if __name__ == "__main__":
    warnings.filterwarnings("error", module="__main__|waypost.*", category=UserWarning)
    cpu_fsdp.enable()
    dist.init_process_group("gloo")
    for part in sys.argv[2:]:
        PARTS[part](Path(sys.argv[1]))
    dist.barrier()
    dist.destroy_process_group()
