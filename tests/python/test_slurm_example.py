"""The batch scripts run under bash, with two-line stand-ins for `srun` and `scontrol`."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed.launcher import LaunchConfig

import waypost
from support import ROOT, steps
from support.ranks import LOOPBACK

STAND_INS = {
    "srun": 'exec "$@"',
    "scontrol": 'if [ "$1" = show ]; then echo 127.0.0.1; else echo "scontrol $*"; fi',
}
ONE_NODE = {"SLURM_JOB_ID": "7", "SLURM_NNODES": "1", "SLURM_NODEID": "0"}


def family(pid):
    """The process and its descendants."""
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    return [
        pid,
        *(
            each
            for path in lists
            for child in path.read_text().split()
            for each in family(int(child))
        ),
    ]


@contextlib.contextmanager
def job(tmp_path, folder, script):
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    path = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    with subprocess.Popen(
        ["bash", script.name, folder],
        cwd=script.parent,
        env=os.environ | LOOPBACK | ONE_NODE | {"PATH": path, "MASTER_PORT": port},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for pid in family(process.pid):  # torchrun's workers have groups of their own.
                    os.kill(pid, signal.SIGKILL)


@pytest.mark.usefixtures("unwarned")
@pytest.mark.parametrize(
    ("examples", "requeue"),
    [("examples", "requeue Incomplete 7"), ("tests/released/examples_0_1", "requeue 7")],
)
def test_a_job_signalled_with_its_workers_saves_once_requeues_and_goes_on(
    examples, requeue, tmp_path, folder
):
    saved = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        with job(tmp_path, folder, ROOT / examples / "slurm/job.sbatch") as process:
            first_report = 20 * (max(saved, default=0) // 20 + 1)
            assert process.stdout.readline().startswith(f"step {first_report}:")
            os.killpg(process.pid, number)
            output = process.communicate(timeout=120)[0]
        saved.append(waypost.open(folder).latest.step)
        assert process.returncode == 75 and steps(waypost.open(folder)) == saved
        assert output.endswith(f"Step {saved[-1]} is saved.\nscontrol {requeue}\n")


@pytest.mark.usefixtures("unwarned")
def test_a_torchrun_job_signalled_with_its_launcher_saves_requeues_and_goes_on(tmp_path, folder):
    if not hasattr(LaunchConfig, "signals_to_handle"):
        pytest.skip("this torchrun lacks --signals-to-handle")
    saved = []
    for number in (signal.SIGUSR1, signal.SIGTERM):
        with job(tmp_path, folder, ROOT / "examples/slurm/torchrun.sbatch") as process:
            first_report = 20 * (max(saved, default=0) // 20 + 1)
            assert process.stdout.readline().startswith(f"step {first_report}:")
            shell_launcher_and_workers = family(process.pid)
            assert len(shell_launcher_and_workers) == 4
            for pid in shell_launcher_and_workers:
                os.kill(pid, number)
            output = process.communicate(timeout=120)[0]
        saved.append(waypost.open(folder).latest.step)
        assert process.returncode == 75 and steps(waypost.open(folder)) == saved
        assert output.endswith(f"Step {saved[-1]} is saved.\nscontrol requeue Incomplete 7\n")
