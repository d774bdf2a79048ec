"""A trainer on one NFS mount, and whoever else uses its run on another.

Each call to a machine returns before the next begins, so these tests ask only that what was
acknowledged on one machine counts on the other. What is kept is read on the server.
"""

import json
import os

import numpy as np
import pytest

import waypost

LOSSES = {1: 0.9, 2: 0.7, 3: 0.1, 4: 0.8, 5: 0.6, 6: 0.5, 7: 0.4, 8: 0.3}
# Large enough to be written with direct I/O.
SIZE = 300_000


def open_run(machine, keep="waypost.Last(1)"):
    machine(f"""
        run = waypost.Run(folder, keep=[{keep}])
        state = {{"weights": np.zeros({SIZE}, np.float32)}}
        run.track(state=state)

        def save(*steps):
            for step in steps:
                state["weights"][:] = step
                run.save(step).wait()
    """)
    return machine


def command(machine, name, *arguments):
    """Runs the `waypost` command on the machine's run, and returns its JSON."""
    status, output, errors = machine(f"""
        import subprocess
        words = ["waypost", {name!r}, folder, *{arguments!r}, "--json"]
        done = subprocess.run(words, capture_output=True, text=True)
        done.returncode, done.stdout, done.stderr
    """)
    assert status == 0, errors
    return json.loads(output)


def kept(folder):
    """The steps on the server, each of which must load exactly."""
    steps = []
    for path in sorted(folder.glob("step-*")):
        saved = waypost.load(path, framework="numpy")
        assert np.array_equal(saved["state"]["weights"], np.full(SIZE, saved["step"]))
        steps.append(saved["step"])
    return steps


EVALUATE = f"""
    checkpoint = next(following)
    weights = checkpoint.load(framework="numpy")["state"]["weights"]
    view.report(checkpoint.step, {{"loss": {LOSSES}[int(weights[0])]}})
    checkpoint.step
"""


def start_evaluating(start):
    trainer = open_run(start("trainer", 0), "waypost.Last(1), waypost.Best(1, 'loss', 'min')")
    trainer("save(1)")
    evaluator = start("evaluator", 1)
    evaluator("view = waypost.open(folder); following = view.follow(timeout=120)")
    assert evaluator(EVALUATE) == 1
    return trainer, evaluator


def assert_the_true_best_is_kept(trainer, evaluator, folder):
    evaluator("following.close()")
    trainer("save(9)")
    assert trainer("run.best.step") == 3
    assert kept(folder) == [3, 9]
    assert os.readlink(folder / "best.pt") == "step-00000003.pt"
    history = waypost.open(folder).history
    assert {each.step: each.metrics.get("loss") for each in history} == LOSSES | {9: None}


@pytest.mark.parametrize("behind", [1, 3])
def test_an_evaluator_sees_every_checkpoint_and_the_true_best_is_kept(start, folder, behind):
    trainer, evaluator = start_evaluating(start)
    steps = list(LOSSES)[1:]
    for first in range(0, len(steps), behind):
        batch = steps[first : first + behind]
        trainer(f"save(*{batch})")
        assert [evaluator(EVALUATE) for _ in batch] == batch
    assert_the_true_best_is_kept(trainer, evaluator, folder)


def test_reports_that_cross_with_saves_are_all_kept(start, folder):
    trainer, evaluator = start_evaluating(start)
    steps = list(LOSSES)[1:]
    trainer.send(f"save(*{steps})")
    assert [evaluator(EVALUATE) for _ in steps] == steps
    trainer.result()
    assert_the_true_best_is_kept(trainer, evaluator, folder)


def test_the_first_pin_counts_although_its_absence_was_cached(start, folder):
    trainer = open_run(start("trainer", 0))
    trainer("save(1, 2)")  # Retiring the first has made the trainer look for pins.
    user = start("user", 1)
    command(user, "pin", "2")
    trainer("save(3, 4)")
    assert kept(folder) == [2, 4]
    command(user, "unpin", "2")
    trainer("save(5)")
    assert kept(folder) == [5]


def test_a_held_checkpoint_stays_until_it_is_let_go(start, folder):
    trainer = open_run(start("trainer", 0))
    trainer("save(1, 2)")
    reader = start("reader", 1)
    reader("hold = waypost.open(folder).hold(2); held = hold.__enter__()")
    trainer("save(3, 4)")
    assert kept(folder) == [2, 4]
    assert reader("held.load(framework='numpy')['state']['weights'][-1]") == 2
    reader("hold.__exit__(None, None, None)")
    trainer("save(5)")
    assert kept(folder) == [5]


def test_prune_beside_the_writer_removes_only_what_no_rule_keeps(start, folder):
    trainer = open_run(start("trainer", 0), "waypost.Last(1), waypost.Best(1, 'loss', 'min')")
    trainer("save(1, 2, 3, 4, 5)")  # All stay, since none has the metric yet.
    user = start("user", 1)
    assert command(user, "prune")["removed"] == []
    trainer(f"for step in range(1, 6): run.report(step, {{'loss': {LOSSES}[step]}})")
    trainer("run.pin(1); hold = run.hold(2); held = hold.__enter__()")
    assert [each["step"] for each in command(user, "prune")["removed"]] == [4]
    assert kept(folder) == [1, 2, 3, 5]
    trainer("hold.__exit__(None, None, None)")
    trainer.send("save(*range(6, 16))")
    for _ in range(5):
        assert command(user, "prune")["damaged"] == []
    trainer.result()
    trainer("save(16)")
    assert kept(folder) == [1, 3, 16]
    assert [each.step for each in waypost.open(folder).history] == list(range(1, 17))
    assert not [message for message in trainer.warnings if "damaged" in message]


def test_a_second_writer_is_refused_until_the_first_has_closed(start, folder):
    first = open_run(start("first", 0))
    first("save(1)")
    second = start("second", 1)
    with pytest.raises(waypost.BusyError, match="on first"):
        open_run(second)
    first("save(2); run.close()")
    assert open_run(second)("run.resume().step") == 2
    second("save(3)")
    assert kept(folder) == [3]


def test_a_killed_writer_is_replaced_with_nobody_deleting_a_file(start, folder):
    first = open_run(start("first", 0))
    first("save(1, 2)")
    second = start("second", 1)
    second("waypost.open(folder).latest.step")  # Now its cache is about to be stale.
    first("save(3)")
    first.kill()
    open_run(second)  # Where locks are not shared, this waits for the first claim to lapse.
    assert second("run.resume().step, state['weights'][-1]") == (3, 3)
    second("save(4)")
    assert kept(folder) == [4]
