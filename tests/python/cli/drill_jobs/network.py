"""A sound job in torch. Each further argument plants one flaw, or changes the loader."""

import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import waypost

folder, *changes = sys.argv[1:]
torch.manual_seed(0)
data = TensorDataset(torch.randn(8, 4), torch.randn(8, 1))
loader = DataLoader(data, 4, shuffle=True, num_workers=int("workers" in changes))
model = nn.Sequential(nn.Linear(4, 8192), nn.Dropout(0.2), nn.Linear(8192, 1))
has_scheduler = "untracked scheduler" in changes

with waypost.Run(folder, every=1000, overlap=True) as run:
    run.track(model=model)
    if has_scheduler:  # The other jobs do without torch's optimizers, which take seconds to import.
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 10)
        run.track(optimizer=optimizer)
    if "plain loader" in changes:
        batches = (batch for _ in range(5) for batch in loader)
    else:
        batches = waypost.Batches(loader, epochs=5)
        run.track(batches=batches)
    run.resume()
    for step, (inputs, targets) in enumerate(batches, run.step + 1):
        model.zero_grad()
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        if has_scheduler:
            optimizer.step()
            scheduler.step()
        else:
            for parameter in model.parameters():
                parameter.data -= 1e-4 * parameter.grad
        if run.due(step):
            run.save(step, {"loss": loss})
        if "stays in eval mode" in changes:
            model.eval()
        if "samples after the save" in changes:
            torch.rand(1)
