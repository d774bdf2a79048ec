"""Real gloo ranks on loopback: forked, or started by torchrun."""

import contextlib
import multiprocessing
import os
import socket
import subprocess
import sys
import tempfile
import warnings
from datetime import timedelta
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it, which each fork would do again.
import torch.distributed as dist

from support import cpu_fsdp
from support.faults import child

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}


def on_ranks(size, job, *, dying=()):
    """Calls `job(rank)` in each of `size` forks that form a group, and returns their results."""
    results = [multiprocessing.Pipe(duplex=False) for _ in range(size)]

    def rank_main(rank, rendezvous):
        os.environ.update(LOOPBACK)
        cpu_fsdp.enable()
        warnings.resetwarnings()
        warnings.filterwarnings("error", category=UserWarning, module="test_.*|waypost.*")
        dist.init_process_group(
            "gloo", f"file://{rendezvous}", timedelta(seconds=120), world_size=size, rank=rank
        )
        torch.manual_seed(rank)
        results[rank][1].send(job(rank))

    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(child(rank_main, rank, Path(scratch) / "store"))
            for rank in range(size)
        ]
        for rank, process in enumerate(processes):
            process.join(180)
            assert (process.exitcode != 0) == (rank in dying), f"rank {rank}; see stderr"
        return [receiver.recv() if receiver.poll() else None for receiver, _ in results]


def torchrun(size, script, *args, succeeds=True):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = [f"--nproc-per-node={size}", "--master-addr=127.0.0.1", f"--master-port={port}"]
    done = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *options, script, *map(str, args)],
        env=os.environ | LOOPBACK | {"PYTHONPATH": str(Path(__file__).parents[1])},
        capture_output=True,
        text=True,
        timeout=280,
    )
    assert (done.returncode == 0) == succeeds, done.stdout + done.stderr
    return done
