"""`waypost drill` on jobs in torch. Each start takes seconds, so these make few saves."""

import sys
import tempfile

import pytest

import waypost
from support import ROOT
from support.drills import drill, job, keys


def torchrun(*command):
    options = ["--nproc-per-node=2", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    options += ["--local-addr=127.0.0.1", "--max-restarts=1"]
    return [sys.executable, "-m", "torch.distributed.run", *options, *command[1:]]


def test_a_job_with_batches_and_a_worker_is_exact_across_the_end_of_an_epoch(tmp_path):
    with tempfile.TemporaryDirectory() as short:  # A worker's socket needs a short path.
        command = ["env", f"TMPDIR={short}", *job("network", "run", "workers")]
        report = drill(tmp_path, command, "exact")
    assert "An epoch ended" in report["notes"][0] and not report["warnings"]


def test_a_plain_shuffled_loader_is_found(tmp_path):
    report = drill(tmp_path, job("network", "run", "plain loader"), "not exact", saves=2)
    assert "rng.torch" in keys(report) and "DataLoader" in report["causes"][0]
    assert "waypost.Batches" in report["causes"][0]


@pytest.mark.parametrize(
    ("flaw", "remedy"),
    [("stays in eval mode", "model.train()"), ("samples after the save", "save() the last thing")],
)
def test_a_job_that_has_batches_is_not_told_to_use_them(tmp_path, flaw, remedy):
    causes = drill(tmp_path, job("network", "run", flaw), "not exact", saves=2)["causes"]
    assert remedy in causes[0] and "Batches" not in "".join(causes)


def test_an_untracked_scheduler_is_found_and_its_warning_is_shown(tmp_path):
    report = drill(tmp_path, job("network", "run", "untracked scheduler"), "not exact", saves=2)
    assert keys(report) == ["optimizer.param_groups.0.lr"]
    assert "run.track(scheduler=scheduler)" in report["causes"][0]
    assert "is not tracked" in report["warnings"][0]


def test_two_ranks_under_torchrun_are_exact(tmp_path):
    report = drill(tmp_path, torchrun(*job("two_ranks", "run")), "exact", saves=2)
    assert report["left_out"][-1] == "ranks.1.rng.python"
    assert [path.name for path in tmp_path.iterdir()] == ["scratch"]


def test_a_flaw_in_the_state_of_one_rank_is_found(tmp_path):
    report = drill(tmp_path, job("two_ranks", "run", "resets"), "not exact", saves=2)
    assert keys(report) == ["ranks.1.own.seen"] and "starts over" in report["causes"][0]


def test_the_digits_example_is_exact(tmp_path):
    command = [sys.executable, ROOT / "examples/train_digits.py", "run"]
    assert not drill(tmp_path, command, "exact", saves=2)["warnings"]


def test_the_plug_ins_ask_to_be_stopped_before_they_touch_a_folder(tmp_path, monkeypatch):
    """A real drill would import each framework anew. The test of a compat helper runs one."""
    pytest.importorskip("lightning")
    pytest.importorskip("transformers")
    from waypost import lightning
    from waypost.transformers import SealCheckpoints, latest_checkpoint

    def refuse(what):
        raise waypost.UsageError(what)

    monkeypatch.setattr(waypost._core, "refuse_in_drill", refuse)
    with pytest.raises(waypost.UsageError, match="CheckpointIO"):
        lightning.CheckpointIO()
    with pytest.raises(waypost.UsageError, match="lightning.latest_checkpoint"):
        lightning.latest_checkpoint(tmp_path)
    with pytest.raises(waypost.UsageError, match="Trainer"):
        latest_checkpoint(tmp_path)
    with pytest.raises(waypost.UsageError, match="Trainer"):
        SealCheckpoints().on_train_begin(None, None, None)
