"""`waypost ls` and `waypost verify`."""

import math
import os
import shutil
import subprocess

import pytest
import torch

import waypost
from support import CLI, cli, cli_json, damage, save_losses
from waypost import Best, Last


@pytest.fixture
def filled(folder):
    with waypost.Run(folder, keep=[Last(1), Best(1, "loss", "min")]) as run:
        run.save(0, pin=True, metrics={"loss": math.nan})
        save_losses(run, [0.9, 0.1, 0.5, 0.7])
    return folder


def test_ls_shows_why_each_checkpoint_is_kept(filled):
    (filled / "notes.txt").write_text("")
    listing = cli_json("ls", filled)
    assert [(row["step"], row["metrics"], row["kept_for"]) for row in listing["checkpoints"]] == [
        (0, {"loss": "nan"}, ["pinned"]),
        (2, {"loss": 0.1}, ["best loss #1"]),
        (4, {"loss": 0.7}, ["last"]),
    ]
    assert (listing["best"], listing["latest"]) == ("step-00000002.pt", "step-00000004.pt")
    assert len(listing["history"]) == 5 and listing["other_files"] == ["notes.txt"]
    text = cli("ls", filled).stdout
    assert "best loss #1  <- best" in text and "█▁▅▆" in text and "\x1b" not in text


def test_ls_marks_truncated_files_and_copies(filled):
    shutil.copy(filled / "step-00000002.pt", filled / "keepsake.pt")
    os.truncate(filled / "step-00000004.pt", 1000)
    listing = cli_json("ls", filled, status=1)
    statuses = {row["name"]: row["status"] for row in listing["checkpoints"]}
    assert (statuses["keepsake.pt"], statuses["step-00000004.pt"]) == ("copy", "damaged")
    assert listing["latest"] == "step-00000002.pt"


def test_text_from_files_cannot_reach_the_terminal(folder):
    with waypost.Run(folder) as run:
        run.save(1, {"\x1b[2Jloss": 1.0})
    (folder / "\x1b]0;title\x07").write_text("")
    for output in (cli("ls", folder).stdout, cli("ls", folder, "--json").stdout):
        assert "\x1b" not in output and "[2Jloss" in output


def test_verify_names_the_damaged_tensor(filled, path):
    torch.save({"weight": torch.ones(3)}, path)
    assert cli("verify", filled, path).stdout.count("ok ") == 4
    damage(path)
    assert "tensor 'weight'" in cli("verify", filled, path, status=1).stdout
    damage(filled / "step-00000002.pt")
    report = cli_json("verify", filled, status=1)
    assert not report["ok"] and [file["ok"] for file in report["files"]] == [True, False, True]


def test_what_cannot_be_done_has_status_2(tmp_path):
    for args in (
        ["ls", tmp_path / "missing"],
        ["verify", tmp_path / "missing"],
        ["verify", tmp_path],
    ):
        assert str(args[1]) in cli(*args, status=2).stderr
        assert str(args[1]) in str(cli_json(*args, status=2))
    for args in ([], ["nonsense"], ["verify"], ["ls", "--nonsense"]):
        assert "--help" in cli(*args, status=2).stderr


def test_version_and_help():
    assert cli("--version").stdout.strip() == f"waypost {waypost.__version__}"
    assert "waypost ls runs/demo" in cli("ls", "--help").stdout


def test_verify_reaches_the_runs_below_a_folder(filled, path):
    torch.save(1, path)
    damage(filled / "step-00000002.pt")
    files = cli_json("verify", path.parent, status=1)["files"]
    assert [file["ok"] for file in files] == [True, True, False, True]


def test_output_that_cannot_be_written_is_a_failure(filled):
    with open("/dev/full", "w") as full:
        assert subprocess.run([CLI, "verify", filled], stdout=full).returncode == 2


def test_pin_follows_a_link_from_outside_the_run(filled, path):
    path.symlink_to(filled / "step-00000004.pt")
    cli("pin", path)
    assert waypost.open(filled).latest.pinned


def test_diff_ignores_the_order_of_a_set(path, tmp_path):
    for target, members in ((path, [1, 9]), (tmp_path / "other.pt", [9, 1])):
        torch.save({"seen": set(members)}, target)
    assert cli_json("diff", path, tmp_path / "other.pt")["equal"]


def test_average_refuses_tensors_that_it_cannot_tell_apart(path, tmp_path):
    torch.save({torch.zeros(1): torch.ones(1), torch.zeros(2): torch.ones(1)}, path)
    assert (
        "several tensors" in cli("average", path, path, "-o", tmp_path / "out.pt", status=2).stderr
    )
