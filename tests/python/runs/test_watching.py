"""`hold`, `follow` and `report`."""

import math
import os
import shutil
import signal
import subprocess
import sys
import tempfile

import pytest

import waypost
from support import ROOT, cli, cli_json, save_losses, start_python, steps
from waypost import Best, Last, Run

LATE = [Last(1), Best(1, "val", "min")]


def save(run, *numbers):
    for step in numbers:
        run.save(step).wait()


def save_unscored(run, *numbers):
    with pytest.warns(UserWarning, match="none is retired"):
        save(run, *numbers)


def test_a_checkpoint_stays_until_its_last_hold_ends(folder):
    with Run(folder, keep=[Last(1)]) as run:
        save(run, 1)
        with waypost.open(folder).hold("latest") as held:
            with run.hold(1):
                save(run, 2)
            save(run, 3)
            assert steps(run) == [1, 3] and held.load()["step"] == 1
        save(run, 4)
        assert steps(run) == [4]
        with pytest.raises(ValueError, match="retired"), run.hold(held):
            pass


def test_a_hold_and_a_followers_backlog_die_with_their_process(folder):
    code = """
        import sys, waypost
        run = waypost.open(sys.argv[1])
        for checkpoint in run.follow():
            if checkpoint.step == 2:
                print("holding", flush=True)
                sys.stdin.read()
    """
    with Run(folder, keep=LATE) as run:
        run.save(1, {"val": 0})
        save(run, 2)
        with start_python(code, folder, stdin=subprocess.PIPE) as follower:
            assert follower.stdout.readline() == "holding\n"
            save(run, 3, 4)
            assert steps(run) == [1, 2, 3, 4]
            follower.kill()
        save(run, 5)
        assert steps(run) == [1, 5]


def test_follow_yields_each_once_in_commit_order_and_holds_it(folder):
    with Run(folder, keep=[Last(2)]) as run:
        save(run, 1, 2)
        follower = waypost.open(folder).follow(timeout=0)
        assert next(follower).step == 1
        save(run, 3, 4)
        assert steps(run) == [1, 3, 4]
        assert next(follower).step == 3
        save(run, 4)
        assert steps(run) == [3, 4, 4]
        assert [each.commit for each in follower] == [4, 5]


def test_leaving_the_loop_lets_go(folder):
    with Run(folder, keep=[Last(1)]) as run:
        save(run, 1)
        for _ in run.follow():
            break
        save(run, 2)
        assert steps(run) == [2]


def test_following_an_empty_folder_ends_and_leaves_it_empty(tmp_path):
    assert list(waypost.open(tmp_path).follow(timeout=0.05)) == []
    assert not any(tmp_path.iterdir())
    with pytest.raises(ValueError, match="timeout"):
        waypost.open(tmp_path).follow(timeout=-1)


def test_follow_goes_on_into_a_new_run_in_the_same_folder(folder):
    with Run(folder) as run:
        save(run, 1, 2)
    follower = waypost.open(folder).follow(timeout=0)
    assert [next(follower).step, next(follower).step] == [1, 2]
    shutil.rmtree(folder)
    with Run(folder) as run:
        save(run, 7)
    assert [each.step for each in follower] == [7]


def test_ctrl_c_gets_through_a_waiting_follower(tmp_path):
    code = """
        import signal, sys, waypost
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            list(waypost.open(sys.argv[1]).follow())
        except KeyboardInterrupt:
            sys.exit(signal.SIGINT)
    """
    with start_python(code, tmp_path) as follower:
        assert follower.wait() == signal.SIGINT


def test_an_evaluator_that_falls_behind_misses_nothing(folder):
    values = {1: 5, 2: 4, 3: 1, 4: 3, 5: 2, 6: 6, 7: 7, 8: 8, 9: 9}
    with Run(folder, keep=LATE) as run:
        view = waypost.open(folder)
        follower = view.follow(timeout=0)
        save(run, 1)
        for checkpoint in follower:
            save(run, *(step for step in range(run.step + 1, run.step + 4) if step in values))
            view.report(checkpoint.step, {"val": values[checkpoint.step]})
    assert {each.step: each.metrics["val"] for each in view.history} == values
    cli("prune", folder)
    assert steps(view) == [3, 9]


def test_what_a_follower_passed_without_a_report_is_retired(folder):
    with Run(folder, keep=LATE) as run:
        run.save(1, {"val": 0})
        follower = run.follow()
        save(run, 2, 3, 4)
        assert [next(follower).step for _ in range(3)] == [1, 2, 3]
        save(run, 5)
        assert steps(run) == [1, 3, 4, 5]
        assert os.listdir(folder / ".waypost" / "followers") == ["3"]


def test_everything_follows_a_report_after_the_trainer_has_finished(folder):
    with Run(folder, keep=LATE) as run:
        save_unscored(run, 1, 2, 3)
    view = waypost.open(folder)
    view.report(1, {"val": 0.5, "top1": 0.9})
    view.report(3, {"val": math.nan})
    assert view.report(view.checkpoints[1], {"val": 0.2}).metrics == {"val": 0.2}
    assert os.readlink(folder / "best.pt") == cli_json("ls", folder)["best"] == "step-00000002.pt"
    view.report(1, {"val": 0.1})
    assert os.readlink(folder / "best.pt") == "step-00000001.pt"
    with Run(folder, keep=LATE) as run:
        assert run.resume("best").metrics == {"val": 0.1, "top1": 0.9}
        assert run.is_best({"val": 0.05}) and not run.is_best({"val": 0.15})
        run.resume()
        save(run, 4)
        assert steps(run) == [1, 4] and run.history[1].metrics == {"val": 0.2}


def test_a_retired_step_takes_a_report_and_an_unknown_one_does_not(folder):
    with Run(folder, keep=[Last(1)]) as run:
        save_losses(run, [1, 2])
        run.report(1, {"val": 3})
        assert run.history[0].metrics == {"loss": 1, "val": 3}
        with pytest.raises(ValueError, match="no checkpoint of step 9"):
            run.report(9, {"val": 3})
        with pytest.raises(ValueError, match="no metrics"):
            run.report(2, {})


def test_a_report_goes_to_the_save_of_that_step_that_is_held(run):
    save(run, 5, 5)
    for checkpoint in run.follow(timeout=0):
        run.report(5, {"val": checkpoint.commit})
    run.report(5, {"more": 0})
    assert [each.metrics for each in run.checkpoints] == [{"val": 1}, {"val": 2, "more": 0}]


@pytest.mark.usefixtures("unwarned")
def test_the_example_evaluator_beside_its_trainer_keeps_the_true_best(folder, monkeypatch):
    # If the trainer is quick, it rightly says that nobody has reported the metric yet.
    monkeypatch.setenv("PYTHONWARNINGS", os.environ["PYTHONWARNINGS"] + ",ignore:no checkpoint in")
    example = [sys.executable, ROOT / "examples" / "evaluator.py"]
    with subprocess.Popen([*example, "evaluate", folder], stdout=subprocess.PIPE) as evaluator:
        assert evaluator.stdout.readline().startswith(b"Following")
        subprocess.run([*example, "train", folder], check=True)
        output = evaluator.stdout.read().decode()
    assert evaluator.returncode == 0
    cli("prune", folder)
    view = waypost.open(folder)
    ranked = [each.step for each in sorted(view.history, key=lambda c: c.metrics["val_loss"])]
    assert sorted(ranked) == list(range(25, 601, 25))
    assert ranked[0] < 600 and steps(view) == sorted({*ranked[:2], 600})
    assert waypost.load(folder / "best.pt")["step"] == ranked[0]
    assert f"The best is step {ranked[0]}," in output


@pytest.mark.skipif(os.getuid() != 0, reason="changing user needs root")
def test_one_who_may_only_read_can_follow_and_hold():
    code = """
        import os, sys, warnings, waypost
        warnings.simplefilter("error")
        os.seteuid(65534)
        for checkpoint in waypost.open(sys.argv[1]).follow(timeout=0):
            print(checkpoint.step, flush=True)
            sys.stdin.readline()
    """
    with tempfile.TemporaryDirectory() as folder, Run(folder, keep=[Last(1)]) as run:
        os.chmod(folder, 0o755)
        save(run, 1)
        with start_python(code, folder, stdin=subprocess.PIPE) as follower:
            assert follower.stdout.readline() == "1\n"
            save(run, 2, 3)
            assert steps(run) == [1, 3]
            assert follower.communicate("\n")[0] == "3\n"
        assert follower.returncode == 0
