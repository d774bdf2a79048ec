import re
import subprocess
import sys

import pytest

import waypost
from support import ROOT


@pytest.mark.usefixtures("unwarned")
def test_self_play_learns_and_resumes_its_store_after_a_kill(folder):
    command = [sys.executable, ROOT / "examples/self_play.py", folder]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        assert "Step 20" in first.stdout.readline()
        next(waypost.open(folder).follow(timeout=120))
        first.kill()
        first.stdout.read()  # Ends once the actors have noticed, and gone too.
    before = waypost.open(folder).latest.load()

    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout

    assert f"Resumed at step {before['step']}, after {before['store']['games']} games" in output
    after = waypost.open(folder).latest.load()["store"]
    earlier = before["store"]["__series__"]["reward"]
    assert after["__series__"]["reward"][: len(earlier)] == earlier
    assert after["games"] > before["store"]["games"]
    # A random first player scores 0.3.
    assert float(re.search(r"then (\S+)\.$", output)[1]) > 0.6
