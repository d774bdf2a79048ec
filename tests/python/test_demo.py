import os
import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.usefixtures("unwarned")
def test_the_demo_is_killed_and_resumes_to_equal_weights(tmp_path):
    done = subprocess.run(
        [sys.executable, ROOT / "examples" / "demo.py"],
        env={**os.environ, "TMPDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert done.returncode == 0, done.stderr
    for line in ("Killed while", "Resumed from step", "equal, bit for bit", "step-00000300.pt"):
        assert line in done.stdout
