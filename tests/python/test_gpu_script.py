"""The script for real hardware, and with it all of tests/devices, on the simulated device."""

import re
import subprocess
import sys

import pytest

from support import ROOT, needs_torch

# Only torch and Waypost may be needed, so importing any of these fails.
SCRIPT = """
import runpy, sys
sys.modules.update(dict.fromkeys(["pytest", "transformers", "matplotlib", "hypothesis"]))
sys.path.insert(0, "benchmarks")
runpy.run_path("benchmarks/gpu.py", run_name="__main__")
"""


@needs_torch("2.11")
@pytest.mark.timeout(600)
def test_the_device_tests_pass_and_every_row_is_printed(tmp_path):
    command = [sys.executable, "-c", SCRIPT, "--simulated", "--rounds=1", f"--folder={tmp_path}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    ran, skipped = re.search(r"Of (\d+) tests, 0 failed and (\d+) were", done.stdout).groups()
    assert int(ran) >= 28 and int(skipped) == 2
    for peer in ("bare pinned transfer", "DCP", "`torch.save`", "`torch.load`", "safetensors"):
        assert re.search(rf"^\|.* against .*{peer}.*\| (yes|\*\*no\*\*) \|$", done.stdout, re.M), (
            peer
        )
    assert not any(tmp_path.iterdir())
