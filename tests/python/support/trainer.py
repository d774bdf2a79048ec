"""A training job with every source of state that an exact resume must cover."""

import json
import os
import random
import signal
import sys

import numpy as np
import torch
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import waypost

STEPS = 14  # An epoch has five batches, the last of them short.


def train(folder, stop_after=STEPS, die=False, own_generator=False, **loader_options):
    """Seeded only when new, so a resume owes everything to the checkpoint."""
    seed = int.from_bytes(os.urandom(3), "little") if os.path.exists(folder) else 0
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)
    data = [(torch.linspace(-i, i, 6).sin(), i) for i in range(18)]
    generator = torch.Generator().manual_seed(seed) if own_generator else None
    loader = StatefulDataLoader(data, 4, shuffle=True, generator=generator, **loader_options)
    model = nn.Sequential(nn.Linear(6, 16), nn.BatchNorm1d(16), nn.Dropout(0.5), nn.Linear(16, 18))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=STEPS)
    if hasattr(torch.amp, "GradScaler"):
        scaler = torch.amp.GradScaler("cpu", growth_interval=3)
    else:  # An older torch scales only on CUDA.
        scaler = torch.cuda.amp.GradScaler(enabled=False)
    seen = []

    with waypost.Run(folder, keep=[waypost.Last(1)], every=1) as run:
        run.track(model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler)
        run.track(loader=loader, seen=seen)
        run.resume()
        batches = (batch for _ in range(STEPS) for batch in loader)
        for step in range(run.step + 1, stop_after + 1):
            inputs, labels = next(batches)
            seen.append(labels.tolist())
            inputs = inputs + random.random() * np.random.randn()
            optimizer.zero_grad()
            scaler.scale(nn.functional.cross_entropy(model(inputs), labels)).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()
            if run.due(step):
                run.save(step)
        if die:
            run.wait()
            os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    assert os.getpgrp() == os.getpid(), "this ends its whole process group, so it needs its own"
    train(sys.argv[1], **json.loads(sys.argv[2]))
