"""`waypost prune`, `pin` and `unpin`."""

import os
import shutil
import subprocess

import pytest

import waypost
from support import cli, cli_json, damage, names, save_losses, start_python, steps
from waypost import Best, Last, Run

KEEP = [Last(1), Best(1, "loss", "min")]


@pytest.fixture
def loose(folder):
    """Five checkpoints from before the run had rules, of which step 2 is the best."""
    with Run(folder) as run:
        save_losses(run, [0.5, 0.1, 0.2, 0.6, 0.7])
    Run(folder, keep=KEEP).close()
    return folder


def listed(result, key="removed"):
    return [row["step"] for row in result[key]]


def state_of(folder):
    paths = [folder, *folder.rglob("*")]
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in paths}


def test_prune_applies_the_current_rules_and_keeps_the_history(loose):
    size = sum(each.size for each in waypost.open(loose).checkpoints if each.step in (1, 3, 4))
    result = cli_json("prune", loose)
    assert (listed(result), result["freed"], result["kept"]) == ([1, 3, 4], size, 2)
    assert {row["reason"] for row in result["removed"]} == {"saved under other rules"}
    assert names(loose) == ["best.pt", "latest.pt", "step-00000002.pt", "step-00000005.pt"]
    assert len(waypost.open(loose).history) == 5
    assert "Removed 0 checkpoints" in cli("prune", loose).stdout


def test_prune_spares_the_pinned_the_held_the_damaged_and_what_is_not_the_runs(loose):
    shutil.copy(loose / "step-00000001.pt", loose / "copy.pt")
    (loose / "notes.txt").write_text("mine")
    os.truncate(loose / "step-00000004.pt", 900)
    cli("pin", loose, 1)
    before = names(loose)
    with waypost.open(loose).hold(3):
        result = cli_json("prune", loose, status=1)
    assert (listed(result), listed(result, "held"), listed(result, "damaged")) == ([], [3], [4])
    assert names(loose) == before
    assert listed(cli_json("prune", loose, status=1)) == [3]


def test_a_dry_run_writes_nothing_and_foretells_what_a_damaged_survivor_changes(loose):
    damage(loose / "step-00000002.pt")
    before = state_of(loose)
    foretold = cli_json("prune", loose, "--dry-run", status=1)
    assert state_of(loose) == before
    assert cli_json("prune", loose, status=1) == {**foretold, "dry_run": False}
    assert (listed(foretold), listed(foretold, "damaged")) == ([1, 4], [2])
    assert os.readlink(loose / "best.pt") == "step-00000003.pt"


def test_a_dry_run_creates_no_state_in_a_bare_copy(folder):
    with Run(folder, keep=[Last(1)]) as run, run.hold(run.save(1).wait()):
        run.save(2).wait()
    shutil.rmtree(folder / ".waypost")
    before = state_of(folder)
    assert "would remove  step-00000001.pt" in cli("prune", folder, "--dry-run").stdout
    assert state_of(folder) == before
    cli("prune", folder)
    assert [each.step for each in waypost.open(folder).history] == [1, 2]


@pytest.mark.parametrize("sound", [True, False])
def test_abandoned_checkpoints_go_only_in_favour_of_a_sound_rewind(folder, sound):
    with Run(folder) as run:
        save_losses(run, [0, 0, 0, 0])
        run.pin(3)
        run.resume(1)
        newest = run.save(2).wait()
    if not sound:
        damage(newest.path)
    result = cli_json("prune", folder, status=0 if sound else 1)
    removed = [(row["step"], row["reason"]) for row in result["removed"]]
    assert removed == ([(2, "abandoned"), (4, "abandoned")] if sound else [])


def test_a_metric_that_nothing_has_stops_prune(loose):
    Run(loose, keep=[Best(1, "typo", "min")]).close()
    assert "'typo'" in cli("prune", loose).stdout
    assert steps(waypost.open(loose)) == [1, 2, 3, 4, 5]


def test_a_folder_that_is_no_run_is_refused_and_untouched(tmp_path):
    waypost.save({}, tmp_path / "step-00000001.pt")
    before = state_of(tmp_path)
    assert "not the folder of a Waypost run" in cli_json("prune", tmp_path, status=2)["error"]
    cli("pin", tmp_path / "step-00000001.pt", status=2)
    assert state_of(tmp_path) == before


def test_an_open_writer_copes_with_what_prune_removed(loose):
    with Run(loose, keep=KEEP) as run:
        cli("prune", loose)
        run.report(2, {"loss": 9})  # Step 3 would now be the best, were it still there.
        save_losses(run, [0.8], first=6)
        assert steps(run) == [2, 5, 6] and run.best.step == 5
    assert os.readlink(loose / "best.pt") == "step-00000005.pt"


def test_pruning_beside_a_busy_trainer_disturbs_no_save(loose):
    code = """
        import select, sys, warnings, waypost
        warnings.simplefilter("error")
        keep = [waypost.Last(1), waypost.Best(1, "loss", "min")]
        with waypost.Run(sys.argv[1], keep=keep) as run:
            run.save(6, {"loss": 1}).wait()
            print("saving", flush=True)
            while not select.select([sys.stdin], [], [], 0)[0]:
                run.save(run.step + 1, {"loss": 1}, state={"blob": bytes(100_000)})
            run.save(run.step + 1, {"loss": 1})
        print(run.step)
    """
    with start_python(code, loose, stdin=subprocess.PIPE) as trainer:
        assert trainer.stdout.readline() == "saving\n"
        for _ in range(15):
            assert cli("prune", loose).stderr == ""
        last = int(trainer.communicate("stop")[0])
    assert trainer.returncode == 0
    view = waypost.open(loose)
    assert steps(view) == [2, last]
    assert [each.step for each in view.history] == list(range(1, last + 1))
    cli("verify", loose)


@pytest.mark.parametrize(
    ("path", "which", "step"),
    [
        ("step-00000003.pt", [], 3),
        ("best.pt", [], 2),
        ("", [4], 4),
        ("", ["best"], 2),
        ("", ["latest"], 5),
    ],
)
def test_pin_and_unpin_take_a_path_or_a_run_and_a_choice(loose, path, which, step):
    for command, pinned in [("pin", [step]), ("unpin", [])]:
        result = cli_json(command, loose / path, *which)
        assert (result["step"], result["pinned"]) == (step, bool(pinned))
        assert [each.step for each in waypost.open(loose).checkpoints if each.pinned] == pinned


@pytest.mark.parametrize(
    ("path", "which", "message"),
    [
        ("", [], "say which"),
        ("", ["worst"], "not a step"),
        ("", [99], "no checkpoint of step 99"),
        ("gone.pt", [], "expected a checkpoint"),
    ],
)
def test_pin_says_what_is_wrong(loose, path, which, message):
    assert message in cli("pin", loose / path, *which, status=2).stderr


def test_names_are_escaped(folder):
    with Run(folder, filename="\x1b[31m{step}.pt") as run:
        save_losses(run, [0, 0])
    Run(folder, keep=[Last(1)]).close()
    for output in (cli("pin", folder, 2).stdout, cli("prune", folder).stdout):
        assert "[31m" in output and "\x1b" not in output
