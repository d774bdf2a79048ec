"""The batch script runs under bash, with two-line stand-ins for `srun` and `scontrol`."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

import waypost
from support import ROOT, steps


@contextlib.contextmanager
def job(tmp_path, folder):
    for name, body in {"srun": 'exec "$@"', "scontrol": 'echo "scontrol $*"'}.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    path = f"{tmp_path}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    with subprocess.Popen(
        ["bash", "job.sbatch", folder],
        cwd=ROOT / "examples/slurm",
        env={**os.environ, "PATH": path, "SLURM_JOB_ID": "7", "OMP_NUM_THREADS": "1"},
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def test_a_job_signalled_with_its_workers_saves_once_requeues_and_goes_on(tmp_path, folder):
    saved = []
    for number in (signal.SIGTERM, signal.SIGUSR1):
        with job(tmp_path, folder) as process:
            first_report = 20 * (max(saved, default=0) // 20 + 1)
            assert process.stdout.readline().startswith(f"step {first_report}:")
            os.killpg(process.pid, number)
            output = process.communicate(timeout=120)[0]
        saved.append(waypost.open(folder).latest.step)
        assert process.returncode == 75 and steps(waypost.open(folder)) == saved
        assert output.endswith(f"Step {saved[-1]} is saved.\nscontrol requeue 7\n")
