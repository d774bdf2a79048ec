"""`waypost prune`, `pin` and `unpin`, over every shape of checkpoint that a test applies to."""

import contextlib
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import waypost
from support import cli, cli_json, names, save_losses, start_python, steps
from support.harms import harm_file
from support.shapes import CompatGroups, DistributedFolders, SingleFiles, TrainerFolders
from waypost import Best, Last, Run

BEST = Best(1, "eval_loss", "min")
KEEP = [Last(1), BEST]
RUNS = [SingleFiles, DistributedFolders]
RANKED = [*RUNS, TrainerFolders]  # These also have rewinds, which compat groups lack.


def only(shapes):
    return pytest.mark.parametrize("job", shapes, indirect=True)


@pytest.fixture(params=[*RANKED, CompatGroups])
def job(request, folder):
    return request.param(folder)


def save(job, step, loss=0):
    return job.folder / job.save(step, step, {"eval_loss": loss})


def save_and_hold(job, losses):
    """Leaves checkpoints that the rules would have retired."""
    with contextlib.ExitStack() as holds:
        for step, loss in enumerate(losses, 1):
            path = save(job, step, loss)
            holds.enter_context(waypost.open(job.folder).hold(path))


@pytest.fixture
def loose(job):
    """Five checkpoints, of which the rules keep two: step 5, and step 2, which is the best.

    Groups are not ranked, so there step 2 is pinned.
    """
    losses = [0.5, 0.1, 0.2, 0.6, 0.7]
    if isinstance(job, TrainerFolders):
        with job.running([Last(2), BEST]):  # The Trainer's limit counts the best.
            save_and_hold(job, losses)
    elif isinstance(job, CompatGroups):
        with job.running([]):
            save_and_hold(job, losses[:4])
        with job.running([Last(1)]):  # It does not track the earlier job's.
            save(job, 5)
        waypost.open(job.folder).pin(2)
    else:
        with job.running([]):
            save_and_hold(job, losses)
        with job.running(KEEP):
            pass
    return job.folder


def harm(job, step, kind="flipped", key=0):
    harm_file(job.folder / job.keys(job.name(step))[key], kind)


def names_of(job, kept):
    """What the folder holds when it has just these steps."""
    keys = [key for step in kept for key in job.keys(job.name(step))]
    links = [link + job.suffix for link in ("best", "latest")] if job.has_links else []
    return sorted({*links, *(key.partition("/")[0] for key in keys)} - {".waypost"})


def listed(result, key="removed"):
    return [row["step"] for row in result[key]]


def state_of(folder):
    paths = [folder, *folder.rglob("*")]
    return {path: (path.lstat().st_mtime_ns, path.lstat().st_size) for path in paths}


def test_prune_applies_the_current_rules_and_keeps_the_history(job, loose):
    size = sum(each.size for each in waypost.open(loose).checkpoints if each.step in (1, 3, 4))
    result = cli_json("prune", loose)
    assert (listed(result), result["freed"], result["kept"]) == ([1, 3, 4], size, 2)
    reasons = ["saved under other rules"] * 3
    if isinstance(job, TrainerFolders):  # Its rules last changed when the best grew old.
        reasons[-1] = "no rule keeps it"
    assert [row["reason"] for row in result["removed"]] == reasons
    assert names(loose) == names_of(job, [2, 5])
    assert len(waypost.open(loose).history) == 5
    assert "Removed 0 checkpoints" in cli("prune", loose).stdout


def test_prune_spares_the_pinned_the_held_the_damaged_and_what_is_not_the_runs(job, loose):
    for key in job.keys(job.name(1)):
        copy = loose / job.key_of_copy(key, 0)
        copy.parent.mkdir(exist_ok=True)
        shutil.copy(loose / key, copy)
    (loose / "notes.txt").write_text("mine")
    harm(job, 4, "cut")
    cli("pin", loose, 1)
    before = names(loose)
    with waypost.open(loose).hold(3):
        result = cli_json("prune", loose, status=1)
    assert (listed(result), listed(result, "held"), listed(result, "damaged")) == ([], [3], [4])
    assert names(loose) == before
    assert listed(cli_json("prune", loose, status=1)) == [3]


@pytest.mark.parametrize("key", [0, -1], ids=["first file", "file with the record"])
@pytest.mark.parametrize("kind", ["flipped", "cut", "emptied"])
def test_nothing_is_pruned_in_favour_of_a_damaged_checkpoint(job, loose, kind, key):
    harm(job, 5, kind, key)
    result = cli_json("prune", loose, status=1)
    assert (listed(result), listed(result, "damaged")) == ([1, 3], [5])
    assert names(loose) == names_of(job, [2, 4, 5])
    with job.running(KEEP), pytest.warns() if type(job) in RANKED else contextlib.nullcontext():
        assert job.resume() == (job.name(4), 4)


def test_a_dry_run_writes_nothing_and_foretells_what_a_damaged_newest_changes(job, loose):
    harm(job, 5)
    before = state_of(loose)
    foretold = cli_json("prune", loose, "--dry-run", status=1)
    assert state_of(loose) == before
    assert cli_json("prune", loose, status=1) == {**foretold, "dry_run": False}
    assert (listed(foretold), listed(foretold, "damaged")) == ([1, 3], [5])


@only(RANKED)
def test_a_dry_run_writes_nothing_and_foretells_what_a_damaged_best_changes(job, loose):
    harm(job, 2)
    before = state_of(loose)
    foretold = cli_json("prune", loose, "--dry-run", status=1)
    assert state_of(loose) == before
    assert cli_json("prune", loose, status=1) == {**foretold, "dry_run": False}
    assert (listed(foretold), listed(foretold, "damaged")) == ([1, 4], [2])
    assert waypost.open(loose).best.step == 3
    assert not job.has_links or os.readlink(loose / f"best{job.suffix}") == job.name(3)


@only(RANKED)  # A group's record is in `.waypost`.
def test_a_dry_run_creates_no_state_in_a_bare_copy(job, folder):
    with job.running([Last(1)]):
        save_and_hold(job, [0, 0])
    shutil.rmtree(folder / ".waypost")
    before = state_of(folder)
    assert f"would remove  {job.name(1)}" in cli("prune", folder, "--dry-run").stdout
    assert state_of(folder) == before
    cli("prune", folder)
    assert [each.step for each in waypost.open(folder).history] == [1, 2]


@only(RANKED)
@pytest.mark.parametrize("sound", [True, False])
def test_abandoned_checkpoints_go_only_in_favour_of_a_sound_rewind(job, folder, sound):
    with job.running([]):
        for step in (1, 3, 4, 5):
            save(job, step)
        waypost.open(folder).pin(4)
        job.load(job.name(1))
        save(job, 2)
    if not sound:
        harm(job, 2)
    result = cli_json("prune", folder, status=0 if sound else 1)
    removed = [(row["step"], row["reason"]) for row in result["removed"]]
    assert removed == ([(3, "abandoned"), (5, "abandoned")] if sound else [])


@only(RUNS)
def test_a_metric_that_nothing_has_stops_prune(job, loose):
    with job.running([Best(1, "typo", "min")]):
        pass
    assert "'typo'" in cli("prune", loose).stdout
    assert steps(waypost.open(loose)) == [1, 2, 3, 4, 5]


def test_a_folder_that_is_no_run_is_refused_and_untouched(tmp_path):
    waypost.save({}, tmp_path / "step-00000001.pt")
    before = state_of(tmp_path)
    assert "not the folder of a Waypost run" in cli_json("prune", tmp_path, status=2)["error"]
    cli("pin", tmp_path / "step-00000001.pt", status=2)
    assert state_of(tmp_path) == before


@only(RUNS)
def test_an_open_writer_copes_with_what_prune_removed(job, loose):
    with job.running(KEEP):
        cli("prune", loose)
        job.run.report(2, {"eval_loss": 9})  # Step 3 would now be the best, were it still there.
        save(job, 6, 0.8)
        assert steps(job.run) == [2, 5, 6] and job.run.best.step == 5
    assert os.readlink(loose / f"best{job.suffix}") == job.name(5)


def test_a_job_goes_on_rotating_after_prune_has_removed_some_of_its_checkpoints(job, folder):
    with job.running([Last(2)]):
        save_and_hold(job, [0, 0, 0, 0])
        assert listed(cli_json("prune", folder)) == [1, 2]
        save(job, 5)
    assert steps(waypost.open(folder)) == [4, 5]


def test_pruning_beside_a_busy_job_disturbs_no_save(job, folder):
    with job.running([Last(2)]), ThreadPoolExecutor(1) as pool:
        save(job, last := 1)
        prunes = pool.submit(lambda: [cli("prune", folder).stderr for _ in range(15)])
        while not prunes.done():
            save(job, last := last + 1)
        save(job, last := last + 1)
    assert prunes.result() == [""] * 15
    view = waypost.open(folder)
    assert steps(view) == [last - 1, last]
    assert [each.step for each in view.history] == list(range(1, last + 1))
    cli("verify", folder)


@only([SingleFiles])
def test_pruning_beside_saves_that_overlap_disturbs_none(loose):
    code = """
        import select, sys, warnings, waypost
        warnings.simplefilter("error")
        keep = [waypost.Last(1), waypost.Best(1, "eval_loss", "min")]
        with waypost.Run(sys.argv[1], keep=keep) as run:
            run.save(6, {"eval_loss": 1}).wait()
            print("saving", flush=True)
            while not select.select([sys.stdin], [], [], 0)[0]:
                run.save(run.step + 1, {"eval_loss": 1}, state={"blob": bytes(100_000)})
            run.save(run.step + 1, {"eval_loss": 1})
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


def test_pin_and_unpin_take_a_path_or_a_run_and_a_choice(job, loose):
    choices = [([loose / job.name(3)], 3), ([loose, 4], 4), ([loose, "latest"], 5)]
    if type(job) in RANKED:
        choices.append(([loose, "best"], 2))
    if job.has_links:
        choices.append(([loose / f"best{job.suffix}"], 2))
    cli("unpin", loose, 2)
    for which, step in choices:
        for command, pinned in [("pin", [step]), ("unpin", [])]:
            result = cli_json(command, *which)
            assert (result["step"], result["pinned"]) == (step, bool(pinned))
            assert [each.step for each in waypost.open(loose).checkpoints if each.pinned] == pinned


def test_pin_says_what_is_wrong(loose):
    for which, message in [
        ([loose], "say which"),
        ([loose, "worst"], "not a step"),
        ([loose, 99], "no checkpoint of step 99"),
        ([loose / "gone.pt"], "expected a checkpoint"),
    ]:
        assert message in cli("pin", *which, status=2).stderr


def test_names_are_escaped(folder):
    with Run(folder, filename="\x1b[31m{step}.pt") as run:
        save_losses(run, [0, 0])
    Run(folder, keep=[Last(1)]).close()
    for output in (cli("pin", folder, 2).stdout, cli("prune", folder).stdout):
        assert "[31m" in output and "\x1b" not in output


def sweep_of(top):
    for name in ("a", "deep/b"):
        with waypost.Run(top / name) as run:
            save_losses(run, [2, 1, 3, 4])
    return [waypost.open(top / name) for name in ("a", "deep/b")]


def test_a_folder_of_runs_is_pruned_by_other_rules_as_the_dry_run_said(tmp_path):
    runs, (outside, _) = sweep_of(tmp_path / "sweep"), sweep_of(tmp_path / "elsewhere")
    (tmp_path / "sweep" / "link").symlink_to(outside.path)
    runs[1].pin(1)
    keep = ["--keep", "last:1", "--keep", "best:1:loss:min"]
    planned = cli_json("prune", *keep, tmp_path / "sweep", "--dry-run")
    assert "Would free" in cli("prune", *keep, tmp_path / "sweep", "-n").stdout
    assert [steps(run) for run in runs] == [[1, 2, 3, 4]] * 2
    done = cli_json("prune", *keep, tmp_path / "sweep")
    assert [each["removed"] for each in done["runs"]] == [x["removed"] for x in planned["runs"]]
    assert done["freed"] == planned["freed"] > 0
    assert [steps(run) for run in (*runs, outside)] == [[2, 4], [1, 2, 4], [1, 2, 3, 4]]
    assert cli_json("ls", runs[0].path)["rules"] == [] and runs[0].best is None


def test_one_bad_path_does_not_keep_the_others_from_being_pruned(tmp_path):
    first, second = sweep_of(tmp_path)
    paths = [first.path, tmp_path / "missing", second.path, first.path]
    done = cli_json("prune", *paths, "--keep", "every:3", status=2)
    assert ["error" in each for each in done["runs"]] == [True, False, False]
    assert steps(first) == steps(second) == [1, 3, 4]


def test_a_misspelt_rule_or_metric_removes_nothing(tmp_path):
    run, _ = sweep_of(tmp_path)
    refusal = cli("prune", tmp_path, "--keep", "last:1", "--keep", "best:1:loss", status=2)
    assert "best:3:val_loss:min" in refusal.stderr
    assert "'los'" in cli("prune", tmp_path, "--keep", "best:1:los:min").stdout
    with pytest.warns(UserWarning, match="'los'"):
        assert run.prune(waypost.Best(1, "los", "min")) == []
    assert steps(run) == [1, 2, 3, 4]


def test_python_prunes_as_the_command_does(tmp_path):
    run, _ = sweep_of(tmp_path)
    assert run.prune() == []
    assert run.prune(waypost.Last(2), dry_run=True) == run.checkpoints[:2]
    assert [each.step for each in run.prune(waypost.Last(2))] == [1, 2] and steps(run) == [3, 4]
