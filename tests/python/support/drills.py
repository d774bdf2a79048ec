"""Running `waypost drill` on the jobs in `cli/drill_jobs`."""

import json
import os
import subprocess
import sys
from pathlib import Path

from support import CLI, ROOT
from support.ranks import LOOPBACK

JOBS = ROOT / "tests/python/cli/drill_jobs"
RESULTS = {"exact": 0, "not exact": 1, "cannot tell": 2}


def job(name, *args):
    return [sys.executable, JOBS / f"{name}.py", *args]


def start_drill(home, command, *options, scratch=None):
    """Starts a drill in the folder `home`, below which its scratch folder lies too."""
    scratch = scratch or home / "scratch"
    scratch.mkdir(exist_ok=True)
    return subprocess.Popen(
        [CLI, "drill", *map(str, options), "--", *map(str, command)],
        cwd=home,
        env=os.environ | LOOPBACK | {"TMPDIR": str(scratch)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def survivors(home):
    """The processes that still work in `home`, as all of a drill's do."""
    found = []
    for link in Path("/proc").glob("[0-9]*/cwd"):
        try:
            if link.readlink() == home.resolve():
                found.append(int(link.parent.name))
        except OSError:  # It has ended, or is another user's.
            continue
    return found


def drill_text(home, command, *options, status):
    """Returns what a drill prints, and checks that it leaves no process and no scratch folder."""
    with start_drill(home, command, *options) as process:
        text = process.stdout.read()
    assert process.returncode == status, text
    assert not survivors(home) and not list(home.glob("scratch/waypost-drill-*"))
    return text


def drill(home, command, result, *options, saves=3):
    text = drill_text(home, command, "--json", "--saves", saves, *options, status=RESULTS[result])
    report = json.loads(text)
    assert report["result"] == result
    return report


def keys(report):
    return [each["key"] for each in report["differences"]]
