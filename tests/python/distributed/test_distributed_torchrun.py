"""DDP and FSDP2 under torchrun. A launch is slow, so the tests share a few."""

from pathlib import Path

import pytest
import torch

import waypost
from support import ROOT, assert_same, cli, cli_json, cpu_fsdp, names, steps
from support.ranks import torchrun

JOB = Path(__file__).with_name("distributed_job.py")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("torchrun")
    first = torchrun(2, JOB, folder, "straight", "stop", "save-sharded", "die", succeeds=False)
    assert "SIGXFSZ" in first.stderr, first.stderr
    torchrun(2, JOB, folder, "go-on", "resume-sharded", "exit-unclosed")
    torchrun(1, JOB, folder, "resume-sharded")
    torchrun(3, JOB, folder, "resume-sharded", "load-with-stock")
    return folder


def assert_same_state(actual, expected):
    assert_same(dict(actual["model"]), expected["model"])
    # Stock DCP names the parameters, and keeps no order of keys.
    moments = [list(each["optimizer"]["state"].values()) for each in (actual, expected)]
    torch.testing.assert_close(*moments, rtol=0, atol=0)
    assert len(moments[0]) == 6


@pytest.mark.parametrize("rank", [0, 1])
def test_ddp_resumes_exactly_in_mid_epoch(root, rank):
    straight, stopped = (torch.load(root / f"{n}-12-{rank}.pt") for n in ("straight", "stopped"))

    assert steps(waypost.open(root / "stopped")) == [4, 8, 12]
    assert len(straight[2]) == 12
    assert straight[2] != torch.load(root / f"straight-12-{1 - rank}.pt")[2]
    assert_same(stopped, straight)


def test_ddp_state_loads_in_one_process_with_no_trace_of_the_wrapper(root):
    model, optimizer, seen, _ = torch.load(root / "straight-12-0.pt")
    loaded = waypost.open(root / "straight").latest.load()

    assert_same([loaded["model"], loaded["optimizer"]], [model, optimizer])
    assert loaded["model"]._metadata == model._metadata
    assert loaded["scheduler"]["milestones"] == {4: 1, 10: 1}
    assert (loaded["step"], len(loaded["ranks"]), loaded["ranks"][0]["seen"]) == (12, 2, seen)


@pytest.mark.parametrize("source", ["fsdp", "from-stock"])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_fsdp2_saved_on_two_ranks_resumes_on_any_number(root, source, size):
    expected, resumed = torch.load(root / "fsdp.pt"), torch.load(root / f"{source}-on-{size}.pt")

    assert_same_state(resumed["saved"], expected["saved"])
    torch.testing.assert_close(resumed["next"]["model"], expected["next"]["model"])


@pytest.mark.parametrize("size", [1, 2, 3])
def test_a_ranks_own_state_comes_back_only_at_the_same_world_size(root, size):
    resumed = torch.load(root / f"fsdp-on-{size}.pt")

    if size == 2:
        assert (resumed["own"], resumed["warnings"]) == ({"rank": 0}, [])
    else:
        assert resumed["own"] == {"rank": None}
        (warning,) = resumed["warnings"]
        assert f"was 2 and is now {size}, so each rank's own 'own', 'rng' stays" in warning


def test_stock_dcp_loads_our_folder_on_another_number_of_ranks(root):
    expected = torch.load(root / "fsdp.pt")["saved"]

    assert_same_state(torch.load(root / "loaded-with-stock.pt"), expected)


def test_a_rank_killed_in_mid_save_commits_nothing(root):
    folder = root / "killed"
    assert any(folder.glob(".step-00000002*/__1_0.distcp"))
    assert steps(waypost.open(folder)) == [1]
    cli("verify", folder)

    waypost.Run(folder, filename="step-{step:08d}").close()
    assert names(folder) == ["latest", "step-00000001"]


def test_each_rank_uploads_its_own_file_at_an_exit_without_close(root):
    uploaded = [(root / f"uploaded-{rank}").read_text().split() for rank in range(2)]

    assert [[Path(key).name for key in keys] for keys in uploaded] == [
        ["__0_0.distcp", ".metadata", ".waypost-record"],
        ["__1_0.distcp"],
    ]
    assert steps(waypost.open(root / "mirror")) == [1]
    cli("verify", root / "mirror")


@pytest.mark.parametrize("name", ["fsdp/step-00000001", "stock/1"])
def test_the_command_line_takes_both_kinds_of_folder(root, name, tmp_path):
    folder, expected = root / name, torch.load(root / "fsdp.pt")["saved"]

    for listed in (folder, folder.parent):
        (row,) = cli_json("ls", listed)["checkpoints"]
        assert (row["name"], row["step"], row["status"]) == (folder.name, 1, "ok")
        assert cli("verify", listed).stdout.count(folder.name) >= 1
    shown = cli("show", folder, "--stats", "--key", "model").stdout
    assert "distributed checkpoint, 7 tensors" in shown
    cli("convert", folder, tmp_path / "joined.pt")
    assert_same_state(torch.load(tmp_path / "joined.pt"), expected)
    cli("diff", folder, tmp_path / "joined.pt")
    assert_same_state(waypost.load(folder), expected)


def test_tied_shards_are_stored_once_and_stay_tied(root):
    model = waypost.load(root / "fsdp/latest", keys=["model"])["model"]

    assert model["0.weight"].data_ptr() == model["2.weight"].data_ptr()


@pytest.mark.skipif(not cpu_fsdp.IS_NATIVE, reason="this torch's FSDP2 cannot train on a CPU")
@pytest.mark.usefixtures("unwarned")
def test_the_example_learns(tmp_path):
    done = torchrun(2, ROOT / "examples/distributed.py", tmp_path / "run", "--steps", "60")
    first, *_, last = waypost.open(tmp_path / "run").history

    assert "starting a new run on 2 ranks" in done.stdout
    assert (last.step, last.metrics["loss"] < first.metrics["loss"] / 2) == (60, True)
    cli("verify", tmp_path / "run")
