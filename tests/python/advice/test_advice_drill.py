"""A job that a drill could not judge is exact once the drill's advice is followed."""

import re
import shlex
import sys

from support import cli
from support.drills import drill

JOB = """
import sys
sys.modules["torch"] = None
import waypost
state = {{"total": 0}}
run = waypost.Run("run")
run.track(state=state)
{start}
open({log}, "a").close()
for step in range({first}, 4):
    state["total"] += step
    {save}
"""
SOUND = {
    "log": "run.path / 'log'",
    "start": "run.resume()",
    "first": "run.step + 1",
    "save": "run.due(step) and run.save(step)",
}


def write_job(home, **changes):
    (home / "train.py").write_text(JOB.format(**SOUND | changes))
    return [sys.executable, "train.py"]


def test_a_job_with_any_one_flaw_is_advised_to_become_the_sound_one(tmp_path):
    for flaw, result, advice in [
        ({"start": ""}, "not exact", "Call run.resume() after run.track()"),
        ({"first": "1"}, "not exact", "range(run.step + 1, steps + 1)"),
        ({"save": ""}, "cannot tell", "Call run.save(step) whenever run.due(step)"),
        ({"log": "'run/log'"}, "cannot tell", "through run.path"),
    ]:
        report = drill(tmp_path, write_job(tmp_path, **flaw), result, saves=2)
        assert advice in " ".join(report["causes"])
    drill(tmp_path, write_job(tmp_path), "exact", saves=2)


def test_a_job_gets_its_input_through_the_command_that_is_shown(tmp_path):
    command = write_job(tmp_path, start="input(); run.resume()")
    causes = " ".join(drill(tmp_path, command, "cannot tell", saves=2)["causes"])
    shown = re.search("as in: (sh -c '.*?')", causes)[1]
    (tmp_path / "input").write_text("yes\n")
    drill(tmp_path, shlex.split(shown.replace("python", f'"{sys.executable}"')), "exact", saves=2)


def test_the_command_goes_where_the_example_has_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    write_job(tmp_path)
    example = cli("drill", status=2).stderr.partition("as in: ")[2]
    _, *arguments = shlex.split(example.replace("python", shlex.quote(sys.executable)))
    assert "bit for bit" in cli(*arguments).stdout
