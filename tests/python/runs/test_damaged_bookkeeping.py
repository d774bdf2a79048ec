"""Nothing is retired on the word of a journal or settings that cannot be read."""

import shutil

import pytest
import torch

import waypost
from support import cli, cli_json, flip, save_losses, steps
from waypost import Best, Last, Run, compat

KEEP = [Last(1), Best(1, "loss", "min")]


def train_with_reports(folder, **options):
    with Run(folder, keep=KEEP, **options) as run:
        for step, loss in [(1, 0.125), (2, 0.5), (3, 0.75)]:
            run.save(step, {"loss": 9}, wait=True)
            run.report(step, {"loss": loss})


def lose_the_best_report(folder):
    journal = folder / ".waypost" / "journal"
    flip(journal, journal.read_bytes().index(b"0.125") + 2)


def test_a_damaged_report_keeps_all_that_it_could_be_about_until_a_repair(folder):
    train_with_reports(folder)
    lose_the_best_report(folder)
    with pytest.warns(UserWarning, match="waypost repair"):
        assert waypost.open(folder).best.step == 3
    found = [each for each in cli_json("verify", folder, status=1)["files"] if not each["ok"]]
    assert [each["path"] for each in found] == [str(folder / ".waypost" / "journal")]
    assert "waypost repair" in cli("ls", folder).stdout
    assert (
        "waypost repair"
        in cli("average", folder, "--best", 1, "-o", folder.parent / "mean.pt").stderr
    )
    assert cli_json("prune", folder, status=1)["removed"] == []

    with pytest.warns(UserWarning, match="journal.* is damaged"):
        run = Run(folder, keep=KEEP)
    with run:
        save_losses(run, [0.9, 0.8, 0.95, 0.99], first=4)
        assert steps(run) == [1, 3, 5, 7]  # Later saves rotate among themselves.
        run.report(1, {"loss": 0.125})
        assert len(cli_json("repair", folder)["dropped"]) == 1
        save_losses(run, [1], first=8)
        assert steps(run) == [1, 8]
    cli("verify", folder)


@pytest.mark.parametrize("loss", ["deleted", "emptied"])
@pytest.mark.parametrize("saves_first", [False, True])
def test_a_journal_that_lost_its_lines_does_not_cost_the_best(folder, loss, saves_first):
    with pytest.warns(UserWarning, match="none is retired"), Run(folder, keep=KEEP) as run:
        for step in (1, 2, 3):
            run.save(step, wait=True)
            run.report(step, {"loss": step})
    journal = folder / ".waypost" / "journal"
    journal.unlink() if loss == "deleted" else journal.write_text("")
    for step in (4, 5) if saves_first else ():
        with pytest.warns(UserWarning, match="lines are missing"), Run(folder, keep=KEEP) as run:
            save_losses(run, [step], first=step)
    assert "lines are missing" in cli("verify", folder, status=1).stdout

    waypost.open(folder).report(1, {"loss": 1})
    cli("repair", folder)
    cli("prune", folder)
    assert steps(waypost.open(folder)) == [1, 5 if saves_first else 3]


def test_a_lost_report_that_made_a_save_worse_does_not_cost_the_next_best(folder):
    with Run(folder, keep=KEEP) as run:
        save_losses(run, [0.0625])
        run.report(1, {"loss": 0.125})
    lose_the_best_report(folder)
    with pytest.warns(UserWarning, match="damaged"), Run(folder, keep=KEEP) as run:
        save_losses(run, [0.1, 0.5], first=2)
    assert steps(waypost.open(folder)) == [1, 2, 3]


def test_rules_that_need_no_metric_go_on(folder):
    train_with_reports(folder)
    lose_the_best_report(folder)
    with pytest.warns(UserWarning, match="damaged"), Run(folder, keep=Last(1)) as run:
        save_losses(run, [1], first=4)
    assert len(cli_json("prune", folder, status=1)["removed"]) == 2


def test_prune_does_not_guess_the_rules_that_damaged_settings_held(folder):
    with Run(folder) as run:
        save_losses(run, [1, 2])
    with Run(folder, keep=Last(1)) as run:
        save_losses(run, [3], first=3)
    Run(folder, keep=Last(2)).close()
    flip(folder / ".waypost" / "settings", 40)
    assert "Start the program" in cli("prune", folder, status=1).stderr
    assert "Start the program" in cli("verify", folder, status=1).stdout
    assert steps(waypost.open(folder)) == [1, 2, 3]

    with pytest.warns(UserWarning, match="settings.* was damaged"):
        Run(folder, keep=Last(2)).close()
    cli("prune", folder)
    assert steps(waypost.open(folder)) == [2, 3]


def test_damage_in_a_mirrors_journal_comes_back_with_the_run(tmp_path, folder):
    mirror = tmp_path / "mirror"
    train_with_reports(folder, mirror=mirror)
    shutil.rmtree(folder)
    lose_the_best_report(mirror)
    with pytest.warns(UserWarning, match="damaged"), Run(folder, keep=KEEP, mirror=mirror) as run:
        run.resume()
        save_losses(run, [0.9], first=4)
    assert (mirror / "step-00000001.pt").exists()


def test_an_imported_file_stays_pinned_when_its_line_is_dropped(folder):
    folder.mkdir()
    old, model = folder / "ckpt_9.000000_1.pt", torch.nn.Linear(1, 1)
    torch.save({}, old)
    compat.CheckpointManager(folder).save(model, None, 1, step=2)
    waypost.open(folder).pin(old)
    flip(folder / ".waypost" / "journal", 20)
    cli("repair", folder)
    compat.CheckpointManager(folder, keep=1).save(model, None, 2, step=3)
    assert old.exists()
