"""Runs and other programs' folders, for the tests that look at many."""

import torch

import waypost
from support import save_losses

BY_LOSS = (waypost.Last(1), waypost.Best(1, "loss", "min"))


def trial(folder, losses, keep=BY_LOSS, **options):
    with waypost.Run(folder, keep=list(keep) or None, **options) as run:
        save_losses(run, losses)
    return folder


def plain_files(folder, losses):
    folder.mkdir(parents=True, exist_ok=True)
    for step, loss in enumerate(losses, 1):
        torch.save({"step": step, "loss": loss, "w": torch.ones(2)}, folder / f"step_{step}.pt")
    return folder


def snapshot(folder):
    """Changes if anything in the folder is made, removed or written."""
    return {path: path.lstat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def ranked(listing, field="name"):
    return [run[field] for run in listing["runs"]]
