"""Keep rules, pins, links and history."""

import math
import os
import shutil
import time
from datetime import timedelta

import numpy as np
import pytest
import torch

import waypost
from support import damage, names, save_losses, steps
from waypost import Best, Every, Last, Run

BEST_2 = [Best(2, "loss", "min")]


def link(folder, name):
    return torch.load(folder / name)["step"]


@pytest.mark.parametrize(
    ("keep", "losses", "kept", "best"),
    [
        (None, [3, 2, 1], [1, 2, 3], None),
        ([Last(2)], [1, 2, 3, 4], [3, 4], None),
        ([Last(1), Best(1, "loss", "min")], [0.1, 0.5, 0.6], [1, 3], 1),
        ([Best(2, "loss", "max")], [2, 6, 4, -1], [2, 3, 4], 2),
        (BEST_2, [1, 1, 1, 1], [1, 2, 4], 1),
        (BEST_2, [math.nan, math.inf, 5, math.nan, 9], [3, 5], 3),
        ([Best(1, "loss", "max"), Best(1, "loss", "min")], [5, 1, 9, 4], [2, 3, 4], 3),
        ([Every(3)], [0] * 8, [1, 3, 6, 8], None),
    ],
)
@pytest.mark.parametrize("restart", [False, True])
def test_rules_keep_the_same_with_or_without_restarts(folder, keep, losses, kept, best, restart):
    run = Run(folder, keep=keep)
    for step, loss in enumerate(losses, 1):
        if restart:
            run = Run(folder, keep=keep)
            run.resume()
        run.save(step, {"loss": loss})
    run.close()
    view = waypost.open(folder)
    assert steps(view) == kept
    assert (view.best and view.best.step) == best
    assert view.latest.step == link(folder, "latest.pt") == len(losses)
    links = ["latest.pt"] if best is None else ["best.pt", "latest.pt"]
    assert names(folder) == links + [f"step-{step:08d}.pt" for step in kept]
    assert best is None or link(folder, "best.pt") == best
    np.testing.assert_equal([each.metrics["loss"] for each in view.history], losses)


def test_every_keeps_the_first_save_in_each_interval_of_time(folder):
    with Run(folder, keep=[Every(timedelta(seconds=0.25))]) as run:
        for step in range(1, 13):
            run.save(step).wait()
            time.sleep(0.06)
        firsts = {}
        for each in run.history:
            firsts.setdefault(each.time.timestamp() // 0.25, each.step)
        assert steps(run) == sorted({*firsts.values(), 12})


def test_best_worst_and_is_best(folder):
    with Run(folder, keep=BEST_2) as run:
        assert run.is_best({"loss": 9}) and run.best is None
        for step, loss in enumerate([torch.tensor(3.0, requires_grad=True), np.float32(1), 2], 1):
            run.save(step, {"loss": loss})
        assert run.is_best({"loss": 0.5})
        assert not any(run.is_best(each) for each in ({"loss": 1}, {"loss": math.nan}, {}))
        run.wait()
        assert (run.best.step, run.worst.step) == (2, 3)


def test_pins_outlast_rules_and_restarts(folder):
    with Run(folder, keep=[Last(1)]) as run:
        first = run.save(1, pin=True).wait()
        assert first.pinned
        assert waypost.open(folder).pin(run.save(2).wait()).pinned
        save_losses(run, [0, 0], first=3)
    with Run(folder, keep=[Last(1)]) as run:
        run.save(5).wait()
        assert [(each.step, each.pinned) for each in run.checkpoints] == [
            (1, True),
            (2, True),
            (5, False),
        ]
        run.unpin(first)
        run.unpin(2)
        run.save(6).wait()
        assert steps(run) == [6]
        with pytest.raises(ValueError, match="retired"):
            run.pin(first)


def test_a_best_metric_that_nothing_has_stops_all_retiring(folder):
    with Run(folder, keep=[Last(1), Best(1, "val_loss", "min")]) as run:
        with pytest.warns(UserWarning, match="'val_loss'.*none is retired"):
            save_losses(run, [1, 2, 3])
        assert steps(run) == [1, 2, 3]


def test_opening_deletes_nothing_and_other_rules_checkpoints_stay(folder):
    with Run(folder, keep=[Last(3)]) as run:
        save_losses(run, [1, 2, 3])
    with Run(folder, keep=[Last(1)]) as run:
        assert steps(run) == [1, 2, 3]
        save_losses(run, [4, 5], first=4)
        assert steps(run) == [1, 2, 3, 5]


def test_foreign_files_and_copies_stay_and_fill_no_slot(folder, tmp_path):
    with Run(tmp_path / "other") as other:
        stranger = other.save(99).wait().path
    with Run(folder, keep=[Last(2)]) as run:
        shutil.copy(run.save(1).wait().path, folder / "step-00000050.pt")
        shutil.copy(stranger, folder)
        torch.save({}, folder / "step-00000060.pt")
        waypost.save({}, folder / "step-00000070.pt")
        (folder / "notes.txt").write_text("mine")
    with Run(folder, keep=[Last(2)]) as run:
        assert run.resume().step == 1
        save_losses(run, [0, 0, 0], first=2)
        assert steps(run) == [3, 4]
    kept = [f"step-{step:08d}.pt" for step in (3, 4, 50, 60, 70, 99)]
    assert names(folder) == ["latest.pt", "notes.txt", *kept]


def test_nothing_is_retired_in_favour_of_a_damaged_survivor(folder):
    with Run(folder, keep=[Best(1, "loss", "min")]) as run:
        save_losses(run, [0.1, 0.2])
        best = run.best.path
    damage(best)
    warns = pytest.warns(UserWarning, match="step-00000001.pt' is damaged")
    with Run(folder, keep=[Best(1, "loss", "min")]) as run, warns:
        save_losses(run, [0.3], first=3)
    assert best.exists()
    assert steps(waypost.open(folder)) == [2, 3] and link(folder, "best.pt") == 2


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 500)])
def test_a_survivor_that_is_lost_during_the_run_frees_its_slot(folder, harm):
    with Run(folder, keep=[Best(1, "loss", "min")]) as run:
        save_losses(run, [0.1, 0.2])
        harm(run.best.path)
        save_losses(run, [0.3], first=3)
        assert steps(run) == [2, 3]


def test_a_second_save_of_a_step_gets_a_suffix(run):
    pending = [run.save(5, state={"n": n}) for n in range(3)]
    assert [each.wait().path.name for each in pending] == [
        "step-00000005.pt",
        "step-00000005-2.pt",
        "step-00000005-3.pt",
    ]
    assert run.latest.load()["n"] == run.resume(5).load()["n"] == 2


def test_going_back_without_a_resume_is_refused(folder):
    with Run(folder, keep=[Last(3)]) as run:
        save_losses(run, [0, 0, 0], first=500)
    with Run(folder, keep=[Last(3)], every=100) as run:
        for call in (run.due, run.save):
            with pytest.raises(ValueError, match=r"before step 502.*resume\(\)"):
                call(1)
        assert steps(run) == [500, 501, 502]


def test_a_rewind_takes_later_checkpoints_out_of_the_ranking_and_keeps_them(folder):
    keep = [Last(2), Best(1, "loss", "min")]
    with Run(folder, keep=keep) as run:
        save_losses(run, [0.5, 0.6, 0.1])
        run.resume(2)
        assert run.is_best({"loss": 0.4})
        save_losses(run, [0.4], first=3)
    with Run(folder, keep=keep) as run:
        assert run.resume().path.name == "step-00000003-2.pt"
        save_losses(run, [0.7, 0.8], first=4)
        assert [each.metrics["loss"] for each in run.checkpoints] == [0.1, 0.4, 0.7, 0.8]
        assert run.best.metrics == {"loss": 0.4}


def test_counting_anew_after_a_resume_does_not_retire_the_later_steps(folder):
    with Run(folder, keep=[Last(1)]) as run:
        run.save(900)
        run.resume()
        save_losses(run, [0, 0])
        assert steps(run) == [900, 2]


@pytest.mark.parametrize("state_too", [True, False])
def test_a_folder_copied_without_links_or_times_goes_on(folder, tmp_path, state_too):
    keep = [Last(1), Best(1, "loss", "min")]
    with Run(folder, keep=keep) as run:
        save_losses(run, [0.2, 0.3])
    copy = tmp_path / "copy"
    shutil.copytree(folder, copy, copy_function=shutil.copy)
    if not state_too:
        shutil.rmtree(copy / ".waypost")
    os.utime(copy / "step-00000002.pt", (0, 0))
    assert (waypost.open(copy).best.step, waypost.open(copy).latest.step) == (1, 2)
    with Run(copy, keep=keep) as run:
        assert run.resume().step == 2
        save_losses(run, [0.1], first=3)
    assert names(copy) == ["best.pt", "latest.pt", "step-00000003.pt"]
    assert link(copy, "best.pt") == 3


def test_a_users_own_file_under_a_links_name_is_left_alone(folder):
    folder.mkdir()
    torch.save("mine", folder / "best.pt")
    with Run(folder, keep=BEST_2) as run, pytest.warns(UserWarning, match="best.pt' is not a link"):
        save_losses(run, [1])
    assert torch.load(folder / "best.pt") == "mine"


def test_filenames_may_name_metrics(folder):
    with Run(folder, keep=BEST_2, filename="e{epoch:02d}-{step}-{loss:.3f}.ckpt") as run:
        run.save(7, {"loss": 0.12345, "epoch": 1})
        with pytest.warns(UserWarning, match="'epoch', which this save lacks"):
            run.save(8, {"loss": 1})
    assert names(folder) == ["best.ckpt", "e01-7-0.123.ckpt", "enan-8-1.000.ckpt", "latest.ckpt"]


def test_a_torn_journal_costs_no_later_history(folder):
    with Run(folder, keep=[Last(1)]) as run:
        save_losses(run, [1, 2])
    journal = folder / ".waypost" / "journal"
    os.truncate(journal, journal.stat().st_size - 20)
    with Run(folder, keep=[Last(1)]) as run:
        save_losses(run, [3], first=3)
        assert [each.step for each in run.history] == [1, 2, 3]


def test_a_writer_pins_the_save_that_it_has_just_started(folder):
    with Run(folder, keep=[Last(1)]) as run:
        run.track(tensor=torch.ones(3_000_000))
        run.save(1).wait()
        run.save(2)
        assert run.pin("latest").step == 2


def test_checkpoints_that_arrive_between_opening_and_resuming_keep_their_order(folder, tmp_path):
    with Run(tmp_path / "bucket", keep=[Last(1)]) as run:
        save_losses(run, [0] * 9)
    with Run(folder, keep=[Last(1)]) as run:
        shutil.copy(tmp_path / "bucket" / "step-00000009.pt", folder)
        assert run.resume().step == 9
        assert run.save(10).wait().commit == 10
    assert names(folder) == ["latest.pt", "step-00000010.pt"]


def test_a_newest_checkpoint_that_is_out_of_reach_or_rewritten_is_not_passed_silently(folder):
    with Run(folder) as run:
        save_losses(run, [0, 0])
        newest = run.latest.path
        torch.save(torch.load(newest), newest)
        with pytest.warns(UserWarning, match="step-00000002.pt.*rewritten"):
            assert run.resume().step == 1
        newest.unlink()
        newest.symlink_to(folder.parent / "unmounted" / newest.name)
        with pytest.raises(FileNotFoundError):
            run.resume()


def test_a_long_last_rule_notices_thinning_by_hand(folder):
    with Run(folder, keep=[Last(100)]) as run:
        paths = [run.save(step).wait().path for step in range(1, 101)]
        for path in paths[20:40]:
            path.unlink()
        run.save(101).wait()
    assert paths[0].exists()


def test_links_of_every_extension_that_the_run_has_had_stay_up_to_date(folder):
    from waypost.distributed import Run as FolderRun

    keep = [Last(2), Best(1, "loss", "min")]
    kinds = [(Run, "{step}.pt"), (FolderRun, "{step}"), (Run, "{step}.ckpt"), (FolderRun, "{step}")]
    for step, (kind, filename) in enumerate(kinds, 1):
        with kind(folder, keep=keep, filename=filename) as run:
            run.track(w=torch.ones(2))
            newest = run.save(step, {"loss": -step}).wait().path.name
        if step == 1:
            (folder / "best.mine").symlink_to(newest)
        links = {each.name: os.readlink(each) for each in folder.iterdir() if each.is_symlink()}
        assert links.pop("best.mine") == "1.pt"
        assert set(links.values()) == {newest}
    assert len(links) == 6


def test_the_history_of_deleted_checkpoints_makes_no_rewind_of_a_resume(folder):
    with Run(folder, keep=[Last(1)]) as run:
        run.save(10).wait().path.unlink()
    for step in (1, 2):
        with Run(folder, keep=[Last(1)]) as run:
            run.resume()
            run.save(step)
    assert steps(waypost.open(folder)) == [2]
