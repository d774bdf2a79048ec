"""`waypost drill` on jobs that need no torch, and so start quickly."""

import signal
import subprocess
import sys
import textwrap
import time

import numpy as np
import pytest

import waypost
from support import CLI, cli
from support.drills import drill, drill_text, job, keys, start_drill, survivors

PREAMBLE = """
import os, subprocess, sys, time
import waypost
sys.modules["torch"] = None
state = {"total": 0}

def train(run, steps=9):
    for step in range(run.step + 1, steps + 1):
        state["total"] += step
        if run.due(step):
            run.save(step)

def resumed(folder="run", **options):
    run = waypost.Run(folder, **options)
    run.track(state=state)
    run.resume()
    return run
"""


def script(code):
    return [sys.executable, "-c", PREAMBLE + textwrap.dedent(code)]


def regression(*changes):
    return job("regression", "run", *changes)


def everything_in(folder):
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in folder.rglob("*")}


def save_real_run(folder):
    with waypost.Run(folder) as run:
        run.track(state={"total": -1})
        run.save(500)
    return everything_in(folder)


def test_a_sound_job_is_exact_and_its_folder_is_never_made(tmp_path):
    report = drill(tmp_path, regression(), "exact", saves=5)
    assert report["steps"] == [1, 2, 3, 4, 5] and report["restarts"] == 5
    assert report["left_out"] == ["rng.python"] and not report["causes"]
    assert "An epoch ended" in report["notes"][0]
    assert [path.name for path in tmp_path.iterdir()] == ["scratch"]


def test_an_evaluation_that_was_never_reached_is_named(tmp_path):
    code = 'with resumed(keep=waypost.Best(1, "val_loss", "min")) as run: train(run)'
    report = drill(tmp_path, script(code), "exact", saves=2)
    assert "No save had the metric 'val_loss'" in report["notes"][-1]
    late = """
        with resumed(keep=waypost.Best(1, "val_loss", "min")) as run:
            for step in range(run.step + 1, 9):
                state["total"] += step
                run.report(run.save(step).wait(), {"val_loss": step})
    """
    assert "val_loss" not in str(drill(tmp_path, script(late), "exact", saves=3)["notes"])


def test_clocks_and_unused_generators_are_left_out_and_named(tmp_path):
    text = drill_text(tmp_path, regression("timed"), "--saves", 2, status=0)
    assert text.startswith("exact: ") and "No epoch ended" in text
    assert all(f"- {name}\n" in text for name in ("log.elapsed", "log.pid", "log.id", "rng.python"))


@pytest.mark.parametrize(
    ("flaw", "step", "entry", "cause"),
    [
        ("prefetch", 2, "data.position", "holds a prefetched batch"),
        ("epoch from step", 4, "data.epoch", "works the epoch out from the step"),
        ("skips in each epoch", 4, "data.position", "number of batches to skip"),
        ("untracked data", 2, "weights", "trained on other data"),
        ("untracked noise", 2, "weights", "a generator of the job's own"),
        ("untracked schedule", 2, "weights", "not tracked: a scheduler"),
        ("untracked scaler", 2, "weights", "a GradScaler or a counter is not tracked"),
        ("untracked average", 2, "metrics.average_loss", "average of the weights (EMA)"),
        ("new average", 2, "average", "is made anew after resume()"),
        ("untracked counts", 2, "log.seen", "'log.seen' has the value that it had at the first"),
        ("counter as state", 2, "counts.seen", "as state, which resume() does not restore"),
        ("reseeds", 2, "rng.numpy.state.pos", "seeds it again after resume()"),
        ("off by one", 1, None, "range(run.step + 1, steps + 1)"),
        ("no resume", 2, None, "did not call resume()"),
        ("looks for latest", 2, None, "look in run.path"),
        ("ends early", 3, None, "runs out of epochs or batches"),
        ("counts from restart", 3, None, "trains past its end"),
        ("new folder", None, None, "Give the run a fixed folder"),
    ],
)
def test_the_first_cause_points_at_the_flaw(tmp_path, flaw, step, entry, cause):
    report = drill(tmp_path, regression(flaw), "not exact", saves=4)
    assert report["step"] == step and cause in report["causes"][0], report
    assert entry in keys(report) if entry else not keys(report)


def test_the_report_names_the_step_the_entries_and_the_restarts_that_were_exact(tmp_path):
    text = drill_text(tmp_path, regression("epoch from step"), status=1)
    assert text.startswith("not exact: Restarted after step 3,")
    assert f"at step 4 in '{tmp_path / 'run'}'" in text and "the first 2 were exact" in text
    assert ["data.epoch", "1", "->", "0"] in [line.split() for line in text.splitlines()]


def test_the_sign_of_a_zero_counts_and_nan_equals_nan(tmp_path):
    code = """
        import numpy as np
        run = resumed()
        zero = -0.0 if run.step else 0.0
        for step in range(run.step + 1, 4):
            extra = {"tensor": np.array([zero]), "list": [1.0] * 40 + [zero]}
            run.save(step, {"loss": np.nan}, {**extra, "nan": np.array([np.nan])})
    """
    assert keys(drill(tmp_path, script(code), "not exact")) == ["tensor", "list"]


def test_a_coarse_clock_is_left_out_and_so_is_what_the_user_names(tmp_path):
    code = """
        run = resumed()
        state["starts"] = state.get("starts", 0) + 1
        for step in range(run.step + 1, 4):
            state["total"] += step
            state["hours"] = state["starts"] / 1000
            run.save(step, {"elapsed": state["starts"]})
    """
    report = drill(tmp_path, script(code), "not exact", saves=2)
    assert keys(report) == ["state.starts"] and "--ignore" in report["causes"][0]
    report = drill(tmp_path, script(code), "exact", "--ignore", "state.starts", saves=2)
    assert {"metrics.elapsed", "state.hours", "state.starts"} <= set(report["left_out"])


def test_weights_that_do_not_repeat_get_advice_on_seeding(tmp_path):
    report = drill(tmp_path, regression("unseeded"), "cannot tell")
    assert "does not repeat itself" in report["summary"] and "weights" in keys(report)
    assert "numpy.random.seed(0)" in report["causes"][0] and "'rng.numpy'" in report["causes"][0]


def test_keys_that_do_not_repeat_hide_no_flaw_beside_them(tmp_path):
    code = """
        import numpy as np
        run = resumed()
        for count, step in enumerate(range(run.step + 1, 9)):
            state.update({"weights": np.array([count / 2]), f"started {time.time()}": True})
            run.save(step)
    """
    report = drill(tmp_path, script(code), "not exact", saves=2)
    assert keys(report) == ["state.weights"] and "state.*" in report["left_out"]


def test_weights_in_plain_numbers_must_repeat_too(tmp_path):
    code = "import random; state['total'] = random.random(); train(resumed())"
    assert "state.total" in keys(drill(tmp_path, script(code), "cannot tell"))


@pytest.mark.parametrize(
    ("code", "steps", "note"),
    [
        ("train(resumed(), 2)", [1, 2], "ended after 2 saves, of the 3"),
        (
            """
            run = resumed(keep=waypost.Last(1))
            for step in range(run.step + 1, 999):
                state["total"] += step
                if step % 100 == 0:
                    run.save(step)
            """,
            [100, 200, 300],
            "Nothing after step 300",
        ),
        ("run = resumed(); run.save(run.step); train(run)", [0, 1, 2], "after step 2"),
        ("train(resumed(), 1); train(resumed(), 2); train(resumed())", [1, 2, 3], "after step 3"),
        ("train(resumed('a'), 2); train(resumed('b'))", [1, 2, 1], "after step 1"),
        (
            """
            first, second = resumed("a"), waypost.Run("b")
            second.resume()
            for step in range(first.step + 1, 9):
                state["total"] += second.step
                first.save(step), second.save(step)
            """,
            [1, 2, 3],
            "was not killed between them",
        ),
        (
            """
            run = resumed()
            for step in range(run.step + 1, 9):
                run.save(step)
            """,
            [1, 2, 3],
            "No tracked value changed",
        ),
    ],
    ids=["short", "by epoch", "at start", "reopened", "stages", "two runs", "idle"],
)
def test_jobs_may_save_in_their_own_ways(tmp_path, code, steps, note):
    report = drill(tmp_path, script(code), "exact")
    assert report["steps"] == steps and note in " ".join(report["notes"])


def test_the_job_gets_no_further_than_the_save_at_which_it_is_killed(tmp_path):
    code = """
        run = resumed()
        for step in range(run.step + 1, 9):
            run.save(step)
            with open("passed", "a") as file:
                file.write(f"{step} ")
    """
    drill(tmp_path, script(code), "exact")
    # Each unbroken trial passes two saves. Of the restarted starts, only the last passes one.
    assert (tmp_path / "passed").read_text().split() == ["1", "2", "1", "2", "2"]


def test_the_real_run_and_its_mirror_stay_as_they_are(tmp_path):
    before = save_real_run(tmp_path / "run")
    (tmp_path / "link").symlink_to("run")
    code = """
        run = resumed(mirror=f"file://{os.getcwd()}/mirror", keep=waypost.Last(1))
        assert [each.step for each in waypost.open("link").checkpoints][-1:] in ([], [run.step])
        if run.step:
            assert waypost.load("run/latest.pt")["step"] == run.step
            waypost.open("./run/").pin("latest")
        waypost.save({"note": 1}, "run/notes/extra.pt")
        assert waypost.load(run.path / "notes/extra.pt") == {"note": 1}
        train(run)
    """
    assert drill(tmp_path, script(code), "exact")["steps"] == [1, 2, 3]
    assert everything_in(tmp_path / "run") == before and not (tmp_path / "mirror").exists()


def test_nothing_before_or_after_the_job_changes_a_real_run(tmp_path):
    for name in ("run", "other"):
        with waypost.Run(tmp_path / name, keep=waypost.Last(1)) as run:
            run.save(1, pin=True).wait()
            run.save(2).wait()
            run.unpin(1)  # So a prune has something to remove.
        with (tmp_path / name / ".waypost/journal").open("a") as journal:
            journal.write("damaged\n" * 2 if name == "other" else "")
    before = [everything_in(tmp_path / name) for name in ("run", "other")]
    code = """
        def tidy(folder):
            for words in (["prune"], ["repair"], ["pin", "latest"], ["unpin", "latest"]):
                subprocess.run([sys.argv[1], words[0], folder, *words[1:]])
            if (view := waypost.open(folder)).latest:
                view.report(view.latest, {"late": 1})
        tidy("run"), tidy("other")
        waypost.save({"note": 1}, "run/notes/first.pt")
        with resumed() as run:
            train(run, 2)
        tidy("run")
    """
    drill(tmp_path, [*script(code), CLI], "exact")
    assert [everything_in(tmp_path / name) for name in ("run", "other")] == before


@pytest.mark.parametrize(
    "code",
    [
        """
        run = waypost.Run("run")
        run.track(state=state)
        if os.path.exists("run/latest.pt"):
            run.resume("run/latest.pt")
        train(run)
        """,
        """
        latest = waypost.open("run").latest
        run = waypost.Run("run")
        run.track(state=state)
        if latest:
            run.resume(latest)
        train(run)
        """,
    ],
    ids=["by path", "by view"],
)
def test_a_job_that_finds_its_real_checkpoint_gets_the_scratch_one(tmp_path, code):
    before = save_real_run(tmp_path / "run")
    assert drill(tmp_path, script(code), "exact")["steps"] == [1, 2, 3]
    assert everything_in(tmp_path / "run") == before


def test_starting_weights_are_read_from_where_they_are(tmp_path):
    waypost.save({"weights": np.full(2, 7.0)}, tmp_path / "run/pretrained.pt")
    code = """
        import numpy as np
        weights, run = np.zeros(2), waypost.Run("run")
        run.track(weights=weights, state=state)
        if not run.resume(init="run/pretrained.pt", only=["weights", "state"], strict=False):
            assert weights[0] == 7
        train(run)
    """
    drill(tmp_path, script(code), "exact", saves=2)


def test_resuming_from_a_fixed_file_is_a_flaw(tmp_path):
    save_real_run(tmp_path / "other")
    code = "run = waypost.Run('run'); run.resume('other/latest.pt'); train(run, 999)"
    report = drill(tmp_path, script(code), "not exact", saves=2)
    assert "not from its own newest checkpoint" in report["causes"][0]


@pytest.mark.parametrize(
    ("code", "summary", "cause"),
    [
        ("pass", "status 0 before its first save", "opened no waypost.Run"),
        ("resumed()", "status 0 before its first save", "never saved"),
        ("train(resumed(), 1)", "after one save", "needs two saves"),
        ("train(resumed(), 2); 1 / 0", "status 1 after 2 saves", "ZeroDivisionError"),
        ("input()", "status 1", "no standard input"),
        ("resumed(); open('run/log', 'w')", "status 1", "run.path"),
        ("open('lock', 'x'); train(resumed())", "does not repeat itself", "left something behind"),
        ("run = resumed(); [run.save(time.time_ns()) for _ in 'abc']", "not repeat", "the clock"),
    ],
)
def test_a_job_that_fails_or_never_saves_cannot_be_judged(tmp_path, code, summary, cause):
    report = drill(tmp_path, script(code), "cannot tell")
    assert summary in report["summary"] and cause in " ".join(report["causes"])


def test_a_job_that_fails_before_its_resume_is_not_told_that_it_lacks_one(tmp_path):
    code = """
        run = waypost.Run("run")
        run.track(state=state)
        (run.path / "samples").mkdir()
        run.resume()
        train(run)
    """
    causes = drill(tmp_path, script(code), "not exact", saves=2)["causes"]
    assert "FileExistsError" in causes[0] and "did not call" not in " ".join(causes)


def test_a_failure_after_a_restart_shows_the_warnings_and_the_output_as_text(tmp_path):
    code = r"""
        import warnings
        run = resumed()
        if run.step:
            warnings.warn("the cache is cold")
            print("\x1b[2Jloading")
            raise KeyError("best_loss")
        train(run)
    """
    text = drill_text(tmp_path, script(code), "--saves", 2, status=1)
    assert "Restarted after step 1, the job ended with status 1" in text
    assert "- the cache is cold" in text and "first error was: KeyError: 'best_loss'" in text
    assert "[2Jloading" in text and "\x1b" not in text


def test_a_job_that_hangs_is_killed(tmp_path):
    report = drill(tmp_path, ["sh", "-c", "echo waiting; sleep 999"], "cannot tell", "--timeout", 1)
    assert "no save for 1 s" in report["summary"] and report["output"] == ["waiting"]


def test_a_helper_that_is_no_run_is_stopped_before_it_writes(tmp_path):
    code = """
        from waypost.compat import CheckpointManager
        try:
            CheckpointManager("out")
        except Exception:
            time.sleep(999)
    """
    report = drill(tmp_path, script(code), "cannot tell")
    assert "waypost.compat is not a waypost.Run" in report["summary"]
    assert not (tmp_path / "out").exists()


DAEMON = "setsid sh -c 'trap \"\" TERM HUP INT; sleep 999 & exit' ; "


def test_a_launcher_that_retries_and_leaves_daemons_dies_with_all_of_them(tmp_path):
    launcher = ["sh", "-c", DAEMON + 'until "$@"; do :; done', "launcher"]
    arguments = ["--json", "--", "ls", "[a,b]", ""]
    code = f"assert sys.argv[1:] == {arguments}; train(resumed())"
    drill(tmp_path, [*launcher, *script(code), *arguments], "exact", saves=2)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_a_drill_that_is_signalled(tmp_path, number):
    with start_drill(tmp_path, ["sh", "-c", DAEMON + "touch ready; sleep 999"]) as process:
        while not (tmp_path / "ready").exists():
            assert process.poll() is None
            time.sleep(0.01)
        assert len(survivors(tmp_path)) >= 4
        process.send_signal(number)
        process.stdout.read()  # This ends when the drill and its supervisor have.
    assert process.returncode == -number
    assert not survivors(tmp_path) and not list((tmp_path / "scratch").iterdir())


def test_a_process_that_the_drill_only_inherits_is_left_alone():
    code = f"(sleep 1; echo alive) & exec {CLI} drill -- true"
    assert "alive" in subprocess.run(["sh", "-c", code], capture_output=True, text=True).stdout


@pytest.mark.parametrize(("size", "status"), [("5m", 0), ("3m", 2)])
def test_room_for_one_more_checkpoint_than_saves_is_enough(tmp_path, mount, size, status):
    command = script("state['padding'] = bytes(1 << 20); train(resumed())")
    scratch = mount("tmpfs", f"size={size}")
    with start_drill(tmp_path, command, "--saves", 3, scratch=scratch) as process:
        text = process.stdout.read()
    assert process.returncode == status and not list(scratch.iterdir()), text
    assert ("set TMPDIR to a larger disk" in text) == bool(status)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "after --"),
        (["python", "train.py"], "after --"),
        (["--saves", "1", "--", "true"], "at least 2"),
        (["--timeout", "0", "--", "true"], "at least 1"),
        (["--", "./no-such-program"], "could not run the command"),
    ],
)
def test_a_wrong_call_says_what_to_do(arguments, message):
    assert message in cli("drill", *arguments, status=2).stderr
