"""What the device tests share. They need only the standard library, torch and Waypost.

`benchmarks/gpu.py` runs them, on CUDA or on the simulated device.
"""

import contextlib
import functools
import gc
import tempfile
import unittest
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.utils._pytree import tree_flatten_with_path, tree_map_only

import simulated_streams
from waypost._devices import downloads, late_downloads, pinning, uploads

IS_SIMULATED = hasattr(torch, simulated_streams.TYPE)
TYPE = simulated_streams.TYPE if IS_SIMULATED else "cuda"
DEVICE, backend = f"{TYPE}:0", getattr(torch, TYPE)
WIDTH = 160  # A square matrix of this width is large enough to be copied late.

needs_simulation = unittest.skipUnless(IS_SIMULATED, "it looks inside the simulated device")
needs_hardware = unittest.skipIf(IS_SIMULATED, "the simulated device has no such thing")


def _free_the_ring():
    """It was pinned in the tests' small pieces."""
    pinning._processes[-1].idle_rings.clear()
    gc.collect()
    pinning.unpin_released()


class DeviceCase(unittest.TestCase):
    def setUp(self):
        self.scope = contextlib.ExitStack()
        self.addCleanup(self.scope.close)
        enter = self.scope.enter_context
        self.folder = Path(enter(tempfile.TemporaryDirectory()))
        enter(warnings.catch_warnings())
        warnings.filterwarnings("error", category=UserWarning, module="test_|device_case|waypost")
        warnings.filterwarnings("ignore", "Failed to initialize NumPy")
        # Small tensors then span several pieces, marks and halves of the ring.
        self.scope.callback(_free_the_ring)
        enter(mock.patch.object(pinning, "PIECE_BYTES", 1 << 20))
        enter(mock.patch.object(downloads, "_MARK_BYTES", 1 << 17))
        enter(mock.patch.object(uploads, "_HALF_BYTES", 1 << 16))
        vars(late_downloads.trial).update(passed=None, is_told=False)
        torch.manual_seed(0)

    def simulate(self, **options):
        """Returns the simulation's settings, which also hold what it has seen."""
        settings = simulated_streams.Settings(**options)
        self.scope.enter_context(mock.patch.object(simulated_streams, "settings", settings))
        self.scope.callback(settings.threads_may_go.set)
        return settings

    def assert_same(self, one, other):
        (ours, our_form), (theirs, their_form) = (
            tree_flatten_with_path(on_host(each)) for each in (one, other)
        )
        self.assertEqual(our_form, their_form)
        for (path, a), (_, b) in zip(ours, theirs, strict=True):
            is_same = a.dtype == b.dtype and a.equal(b) if torch.is_tensor(a) else a == b
            self.assertTrue(is_same, f"{path} differs")

    def assert_holds(self, pending, expected):
        saved = torch.load(pending.wait(60).path, map_location="cpu")
        self.assert_same({name: saved[name] for name in expected}, expected)


def at_both_timings(test):
    """In the simulation, the test runs with copies as late, and as early, as the rules allow."""

    @functools.wraps(test)
    def run(self):
        if not IS_SIMULATED:
            test(self)
            return
        outer, top = simulated_streams.settings, self.folder
        for copies in ("late", "early"):
            self.folder = top / copies
            vars(late_downloads.trial).update(passed=None, is_told=False)
            self.simulate(copies=copies, dropped_wait=outer.dropped_wait).waits = outer.waits
            test(self)
            backend.synchronize()

    run.is_about_timing = True
    return run


def keep_busy():
    """Has the host run ahead of a real device, as it does in training."""
    if not IS_SIMULATED:
        backend._sleep(10**8)


def on_host(tree):
    return tree_map_only(torch.Tensor, lambda each: each.detach().to("cpu", copy=True), tree)


def state_of(**objects):
    """A copy on the device, which takes its turn on the stream and so makes nobody wait."""
    states = {name: each.state_dict() for name, each in objects.items()}
    return tree_map_only(torch.Tensor, lambda each: each.detach().clone(), states)


def make_model(device=DEVICE):
    layers = nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.Dropout(), nn.Linear(WIDTH, WIDTH)
    return nn.Sequential(*layers).to(device)


def backward(model):
    keep_busy()
    batch = torch.randn(8, WIDTH, device=model[0].weight.device)
    model(batch).square().mean().backward()


def train(model, optimizer, steps=1):
    for _ in range(steps):
        backward(model)
        optimizer.step()
        optimizer.zero_grad()


def start_training(run, device=DEVICE, **options):
    model = make_model(device)
    optimizer = torch.optim.Adam(model.parameters(), **options)
    run.track(model=model, optimizer=optimizer)
    train(model, optimizer)
    return model, optimizer
