"""`waypost ls` and `waypost.runs` on a folder of runs, and what `ls` shows of writers and holds."""

import json
import math
import os
import shutil
import signal
import subprocess
import time
import zlib

import pytest
import torch

import waypost
from support import CLI, ROOT, cli, cli_json, save_losses, start_python
from support.sweeps import BY_LOSS, plain_files, ranked, snapshot, trial
from waypost import Best, Last, Run

WRITER = """
    import sys, time, waypost
    run = waypost.Run(sys.argv[1])
    run.save(1).wait()
    with run.hold(1):
        print("ready", flush=True)
        time.sleep(100)
"""


def found(folder):
    return [str(run.path.relative_to(folder)) for run in waypost.runs(folder)]


def states(folder):
    listing = cli_json("ls", folder)
    return dict(zip(ranked(listing), ranked(listing, "state"), strict=True))


def held(folder):
    return [row["step"] for row in cli_json("ls", folder)["checkpoints"] if row["held"]]


def test_runs_are_ranked_by_their_own_rule_with_the_config_keys_that_differ(tmp_path):
    for name, lr, losses in [("a", 0.1, [3, 2, 4]), ("b", 0.2, [1, 5]), ("c", 0.3, [math.nan])]:
        config = {"opt": {"lr": lr, "name": "sgd"}, "sizes": [1, 2], "one": 1.0 if lr > 0.1 else 1}
        trial(tmp_path / name, losses, config=config | ({"extra": [lr]} if name == "b" else {}))
    trial(tmp_path / "d", [])
    before = snapshot(tmp_path)
    listing = cli_json("ls", tmp_path)
    assert ranked(listing, "path") == [str(tmp_path / name) for name in "bacd"]
    assert ranked(listing, "score") == [1, 2, None, None]
    assert ranked(listing, "step") == [1, 2, None, None]
    assert (listing["metric"], listing["mode"], listing["checkpoints"]) == ("loss", "min", [])
    assert listing["config_keys"] == ["extra", "opt.lr"]
    first = listing["runs"][0]
    assert first["config"] == {"extra": [0.2], "opt.lr": 0.2}
    assert first["size"] == sum(each.size for each in waypost.open(first["path"]).checkpoints)
    assert waypost.load(first["best"]["path"])["step"] == 1 and first["latest"]["step"] == 2
    lines = [line.split() for line in cli("ls", tmp_path).stdout.splitlines()]
    assert lines[1] == ["RUN", "loss", "STEP", "LATEST", "SIZE", "STATE", "extra", "opt.lr"]
    assert lines[2][:4] + lines[2][6:] == ["b", "1", "1", "2", "closed", "[0.2]", "0.2"]
    assert snapshot(tmp_path) == before


def test_a_metric_takes_its_mode_from_any_rule_and_late_reports_count(tmp_path):
    for name, accuracy in [("a", 0.9), ("b", 0.5), ("c", 0.7)]:
        with Run(tmp_path / name, keep=[*BY_LOSS, Best(1, "acc", "max")]) as run:
            for step in range(1, 6):
                run.save(step, {"loss": accuracy + step, "acc": accuracy - abs(step - 3)}).wait()
    assert ranked(cli_json("ls", tmp_path)) == ["b", "c", "a"]
    waypost.open(tmp_path / "b").report(5, {"acc": 0.8})
    listing = cli_json("ls", tmp_path, "--metric", "acc")
    assert (ranked(listing), ranked(listing, "step")) == (["a", "b", "c"], [3, 5, 3])
    assert cli_json("ls", tmp_path, "--metric", "acc", "--mode", "min")["runs"][0]["name"] == "b"
    assert "they have 'acc'" in cli("ls", tmp_path, "--metric", "ac", "--mode", "min").stdout
    cli("ls", tmp_path, "--mode", "min", status=2)
    cli("ls", tmp_path / "a", "--metric", "acc", status=2)


@pytest.mark.parametrize("filename", ["step-{step}.pt", 'é "%{step}.pt'])
def test_a_run_is_summed_up_as_its_own_listing_has_it(tmp_path, filename):
    folder = trial(tmp_path / "a", [5, 1, 4, 3, 2, 6], [Last(3), *BY_LOSS], filename=filename)
    os.truncate(waypost.open(folder).best.path, 0)  # Only the journal knows it now.
    own, (run,) = cli_json("ls", folder, status=1), cli_json("ls", tmp_path, status=1)["runs"]
    assert (run["best"]["name"], run["latest"]["name"]) == (own["best"], own["latest"])
    assert (run["count"], run["damaged"], run["score"], own["runs"]) == (4, 1, 2, [])
    assert "closed, 1 damaged" in cli("ls", tmp_path, status=1).stdout


def test_runs_are_found_at_depth_but_not_inside_runs_or_hidden_folders(tmp_path):
    root = tmp_path / "root"
    names = ["lr=0.1/checkpoints", "multirun/2026-01-01/10-00-00/0", "step_100"]
    for name in [*names, "step_100/inner", ".trash/old", "../outside/a", "../outside/b"]:
        trial(root / name, [1])
    torch.save({}, root / "lr=0.1" / "best.pt")
    plain_files(root / "old", [1])
    plain_files(root / "old" / "backup", [1])
    (root / "data").mkdir()
    torch.save({}, root / "data" / "train.pt")
    links = {"again": "step_100", "loop": "loop", "up": "..", "self": ".", "far": "../outside/a"}
    for link, target in links.items():
        (root / link).symlink_to(target)
    assert found(root) == sorted([*names, "far", "old"]) == sorted(ranked(cli_json("ls", root)))
    assert found(root / "step_100") == ["."] and found(root / "data") == []
    assert [run.latest.step for run in waypost.runs(root)] == [1] * 5
    with pytest.raises(FileNotFoundError):
        waypost.runs(root / "missing")


def test_distributed_runs_and_trainers_folders_are_ranked_too(tmp_path):
    from waypost.distributed import Run as DistributedRun

    trial(tmp_path / "file", [2], config={"lr": 1})
    with DistributedRun(tmp_path / "sharded", keep=list(BY_LOSS), config={"lr": 2}) as run:
        run.track(model=torch.nn.Linear(1, 1))
        save_losses(run, [1, 3, 4])
    plain_files(tmp_path / "plain", [1.5])
    shutil.copytree(ROOT / "tests/released/0.1/files/trainer", tmp_path / "trainer")
    runs = {run["name"]: run for run in cli_json("ls", tmp_path, "--metric", "loss")["runs"]}
    assert [name for name in runs if name != "trainer"] == ["sharded", "plain", "file"]
    assert runs["sharded"]["config"] == {"lr": 2} and runs["trainer"]["count"] > 0
    assert runs["plain"]["state"] == runs["trainer"]["state"] == "unknown"


def test_a_folder_with_checkpoints_and_runs_lists_both(tmp_path):
    shutil.copy(waypost.open(trial(tmp_path / "a", [1])).best, tmp_path / "winner.pt")
    listing = cli_json("ls", tmp_path)
    assert [row["name"] for row in listing["checkpoints"]] == ["winner.pt"]
    assert ranked(listing) == ["a"]
    assert all(text in cli("ls", tmp_path).stdout for text in ("winner.pt", "1 run,"))


def test_a_run_of_a_newer_format_does_not_sink_the_others(tmp_path):
    trial(tmp_path / "good", [1])
    settings = trial(tmp_path / "newer", [0]) / ".waypost" / "settings"
    text = json.dumps(json.loads(settings.read_text()[9:]) | {"version": 99})
    settings.write_text(f"{zlib.crc32(text.encode()):08x} {text}\n")
    assert states(tmp_path) == {"good": "closed", "newer": "unreadable"}
    assert "upgrade Waypost" in cli("ls", tmp_path).stdout
    assert found(tmp_path) == ["good", "newer"]


@pytest.mark.parametrize("name", ["private", "lr=0.1", "checkpoints", "checkpoint-1"])
def test_a_private_folder_does_not_sink_the_others(tmp_path, name):
    trial(tmp_path / "good", [1])
    trial(tmp_path / name / "run", [0]).parent.chmod(0)
    as_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] * (os.getuid() == 0)
    done = subprocess.run([*as_user, CLI, "ls", tmp_path, "--json"], capture_output=True)
    (tmp_path / name).chmod(0o700)
    listing = json.loads(done.stdout)
    assert (done.returncode, ranked(listing)) == (0, ["good"])
    assert f"{name}' was not searched" in listing["notes"][-1]


def test_names_and_config_values_are_escaped_and_many_keys_are_left_to_the_json(tmp_path):
    for n in range(3):
        config = {"\x1b[1m": "\x1b[2J" * (n > 0), "a_name": n, **dict.fromkeys("uvwxy", n > 0)}
        trial(tmp_path / f"\x1b[3{n}m", [n], config=config)
    text = cli("ls", tmp_path).stdout
    assert "\x1b" not in text and "1 more config key" in text and "a_name" not in text


def test_a_killed_writer_is_not_alive_and_holds_nothing(tmp_path, folder):
    with start_python(WRITER, folder) as writer:
        try:
            assert writer.stdout.readline() == "ready\n"
            writer.send_signal(signal.SIGSTOP)
            for claim in (folder / ".waypost" / "claims").iterdir():
                os.utime(claim, (0, 0))  # Its locks outlast the claims that it cannot renew.
            assert states(tmp_path) == {"run": "running"} and held(folder) == [1]
        finally:
            writer.kill()
        os.waitid(os.P_PID, writer.pid, os.WEXITED | os.WNOWAIT)  # Its id is still taken.
        assert states(tmp_path) == {"run": "killed"} and held(folder) == []
    Run(folder).close()
    assert states(tmp_path) == {"run": "closed"}


def test_a_claim_from_another_machine_counts_until_it_lapses(tmp_path, folder):
    trial(folder, [1])
    claims = [
        folder / ".waypost" / "claims" / f"{subject},7,1,0,00000003,00000001,00000001,ab,node2"
        for subject in ("writer,0", "hold,1")
    ]
    for claim in claims:
        claim.touch()
    assert states(tmp_path) == {"run": "running"} and held(folder) == [1]
    for claim in claims:
        os.utime(claim, (time.time() - 200,) * 2)
    assert states(tmp_path) == {"run": "closed"} and held(folder) == []
    assert all(claim.exists() for claim in claims)


def test_holds_are_shown_while_they_last(run, folder):
    save_losses(run, range(7))
    view = waypost.open(folder)
    with view.hold(2), view.hold(3), run.hold(7):
        assert held(folder) == [2, 3, 7]
        assert cli("ls", folder).stdout.count(", held") == 3
    assert held(folder) == []


def test_looking_never_keeps_a_writer_out(tmp_path, folder):
    trial(folder, [1])
    loop = 'for i in $(seq 40); do "$0" ls "$1" > /dev/null || exit; done'
    with subprocess.Popen(["bash", "-c", loop, CLI, tmp_path]) as lookers:
        while lookers.poll() is None:
            Run(folder).close()
    assert lookers.returncode == 0
