"""Lets FSDP2 train on a CPU with torch 2.6, where only two calls that do nothing are missing."""

import torch

IS_NATIVE = hasattr(torch.cpu.Stream, "record_event")


def enable():
    if not IS_NATIVE:
        torch.cpu.Stream.record_event = torch.cpu.Stream.wait_event = lambda *_: None
