"""Two real mounts of one folder stand for two machines, each with its own caches and locks."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import pytest

import waypost
from support import cli, mounts
from waypost import Best, Last

KEEP = [Last(1), Best(1, "loss", "min")]


@pytest.fixture(params=["bindfs", "sshfs", "bindfs and the server's own disk"])
def places(request, tmp_path):
    """The run's folder as the trainer's machine, another machine and the server see it."""
    export = tmp_path / "export"
    mount = mounts.sshfs if request.param == "sshfs" else mounts.bindfs
    with contextlib.ExitStack() as stack:
        away = stack.enter_context(mount(export, tmp_path / "away"))
        on_server = "server" in request.param
        home = export if on_server else stack.enter_context(mount(export, tmp_path / "home"))
        yield home / "run", away / "run", export / "run"


def steps(folder):
    return [each.step for each in waypost.open(folder).checkpoints]


@contextlib.contextmanager
def on_another_node(code, folder):
    """Runs `code` under another host name and process table, and kills it as the block ends."""
    script = "import socket, sys, waypost; socket.sethostname('node7'); folder = sys.argv[1]\n"
    script += code + "\nprint(flush=True); input()"
    command = ["unshare", "--uts", "--pid", "--kill-child", sys.executable, "-c", script, folder]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        try:
            assert job.stdout.readline() == b"\n"
            with open(f"/proc/{job.pid}/task/{job.pid}/children") as children:
                pid = int(children.read())
            yield pid
            os.kill(pid, signal.SIGKILL)
            job.wait()
        finally:
            job.kill()


def let_pass(seconds, export):
    """Makes the claims as old as they would be after that long without their processes."""
    for claim in (export / ".waypost" / "claims").iterdir():
        if claim.name.endswith("node7"):
            os.utime(claim, (time.time() - seconds,) * 2)


def test_a_first_pin_and_a_hold_from_another_machine_are_kept(places):
    home, away, export = places
    assert not away.exists()  # That is now cached.
    with waypost.Run(home, keep=Last(1)) as run:
        run.save(1, wait=True)
        visitor = waypost.open(away)
        visitor.pin(1)
        run.save(2, wait=True)
        with visitor.hold(2) as held:
            run.save(3, wait=True)
            assert steps(export) == [1, 2, 3] and held.load()["step"] == 2
        visitor.unpin(1)
        run.save(4, wait=True)
        assert steps(export) == [4]
        with pytest.raises(waypost.UsageError, match="step 3"):
            visitor.pin(3)


def test_an_evaluator_on_another_machine_keeps_the_true_best(places):
    home, away, export = places
    losses = {1: 0.5, 2: 0.4, 3: 0.1, 4: 0.3, 5: 0.2, 6: 0.6}
    with waypost.Run(home, keep=KEEP) as run:
        visitor = waypost.open(away)
        follower = visitor.follow(timeout=0)
        run.save(1, wait=True)
        for checkpoint in follower:
            for step in range(run.step + 1, min(checkpoint.step + 3, 7)):
                run.save(step, wait=True)
            visitor.report(checkpoint, {"loss": losses[checkpoint.step]})
        assert run.best.step == 3
        cli("prune", away)
        assert steps(export) == [3, 6]
    history = waypost.open(export).history
    assert {each.step: each.metrics["loss"] for each in history} == losses
    assert os.readlink(export / "best.pt") == "step-00000003.pt"


def test_a_live_writer_is_refused_and_a_dead_one_replaced(places):
    home, away, export = places
    first = on_another_node("run = waypost.Run(folder); run.save(1, wait=True)", home)
    with first, pytest.raises(waypost.BusyError, match="on node7"):
        waypost.Run(away)
    let_pass(30, export)
    with waypost.Run(away) as run:
        assert run.resume().step == 1
        run.save(2)
    assert [each.step for each in waypost.open(export).history] == [1, 2]


def test_a_writer_that_was_replaced_saves_no_more(places):
    home, away, export = places
    with waypost.Run(home) as run:
        run.save(1, wait=True)
        for claim in (export / ".waypost" / "claims").iterdir():
            claim.unlink()  # As the next writer does, after a long stall of this one.
        code = "run = waypost.Run(folder); run.resume(); run.save(2).wait()"
        with on_another_node(code, away), pytest.raises(OSError, match="another job has opened"):
            run.save(3, wait=True)
    assert steps(export) == [1, 2]


def test_the_hold_of_a_dead_machine_lapses(places):
    home, away, export = places
    with waypost.Run(home, keep=Last(1)) as run:
        run.save(1, wait=True)
        with on_another_node("hold = waypost.open(folder).hold(1); hold.__enter__()", away):
            pass
        run.save(2, wait=True)
        assert steps(export) == [1, 2]
        let_pass(120, export)
        run.save(3, wait=True)
        assert steps(export) == [3]


def test_a_server_that_sets_no_times_hides_no_pin_and_no_live_writer(tmp_path):
    export, options = tmp_path / "export", "-P setstat,fsetstat,lsetstat"
    with (
        mounts.sshfs(export, tmp_path / "home", options) as home,
        mounts.sshfs(export, tmp_path / "away", options) as away,
        waypost.Run(home / "run", keep=Last(1)) as run,
    ):
        for step in (1, 2):
            run.save(step, wait=True)
            waypost.open(away / "run").pin(step)
        run.save(3, wait=True)
        assert steps(export / "run") == [1, 2, 3]
        with pytest.raises(waypost.BusyError):
            waypost.Run(away / "run")


def test_a_look_and_a_load_get_past_what_was_cached(places):
    home, away, _ = places
    with waypost.Run(home, keep=Last(1)) as run:
        for step in (1, 2):
            run.save(step, wait=True)
            waypost.save({"text": "x" * 100 * step}, home / "notes.pt")
            assert waypost.open(away).latest.step == step
            assert len(waypost.load(away / "notes.pt")["text"]) == 100 * step


def test_folders_for_pins_and_reports_are_as_open_to_other_users_as_the_run(places):
    home, away, export = places
    with waypost.Run(home) as run:
        run.save(1, wait=True)
        (export / ".waypost").chmod(0o777)
        waypost.open(away).pin(1)
        for loss in (1, 2):  # The first may make the journal its own, and the second cannot.
            waypost.open(away).report(1, {"loss": loss})
    for name in ("pins", "additions"):
        assert (export / ".waypost" / name).stat().st_mode & 0o777 == 0o777
