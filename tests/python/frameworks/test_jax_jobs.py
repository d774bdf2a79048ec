"""Real JAX processes: on several devices, on two hosts, and killed half-way."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

import waypost
from support import ROOT, cli

pytest.importorskip("jax")
JOB = Path(__file__).with_name("jax_job.py")
EXAMPLE = ROOT / "examples" / "train_with_flax.py"


@pytest.fixture
def start(monkeypatch, tmp_path):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # Compiling is most of each process's time, so a test's processes share what they compile.
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", str(tmp_path / "compiled"))
    monkeypatch.setenv("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    started = []

    def start_one(*args, devices):
        environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices), "XLA_FLAGS": ""}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen([sys.executable, *args], env=environment, **pipes))
        return started[-1]

    yield start_one
    for process in started:
        process.kill()
        process.wait()


def finish(process):
    output = process.communicate(timeout=110)[0]
    assert process.returncode == 0, output
    return output


def test_shardings_follow_the_template_to_any_number_of_devices(start, folder):
    finish(start(JOB, "move_between_meshes", folder, devices=4))


def test_arrays_that_span_hosts_are_refused_and_the_advice_works(start, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    for process in [start(JOB, "span_two_hosts", folder, address, r, devices=1) for r in "01"]:
        finish(process)


def test_the_drill_finds_a_jax_job_exact(start, folder):
    report = cli("drill", "--saves", 2, "--", sys.executable, JOB, "count_to_three", folder)
    assert "exact" in report.stdout


def test_the_example_ends_as_an_unbroken_job_does_after_a_kill(start, tmp_path, unwarned):
    pytest.importorskip("flax")
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    killed = start(EXAMPLE, broken, "--steps=1000000", devices=2)
    while not (broken / "latest.pt").exists() and killed.poll() is None:
        time.sleep(0.005)
    killed.kill()
    killed.wait()
    steps = f"--steps={waypost.open(broken).latest.step + 25}"
    assert "Resumed from step" in finish(start(EXAMPLE, broken, steps, devices=2))
    finish(start(EXAMPLE, whole, steps, devices=2))
    for key in ("state", "best"):
        cli("diff", whole / "latest.pt", broken / "latest.pt", "--key", key)
