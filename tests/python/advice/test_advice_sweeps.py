"""The advice about sweeps and other programs' folders works when it is followed once."""

import re
import shutil

import pytest

import waypost
from support import cli, cli_json, steps
from support.advice import error_of, paste, warning_of
from support.sweeps import plain_files, ranked, trial
from waypost import Best, UsageError


@pytest.mark.parametrize(
    ("modes", "cause"), [([], "none of the runs has a Best rule"), (["min", "max"], "the highest")]
)
def test_a_mode_that_the_runs_do_not_settle_is_given_as_advised(tmp_path, modes, cause):
    for n in range(2):
        trial(tmp_path / str(n), [n], [Best(1, "loss", modes[n])] if modes else [])
    message = cli_json("ls", tmp_path, "--metric", "loss", status=2)["error"]
    assert cause in message
    orders = [
        ranked(cli_json("ls", tmp_path, "--metric", "loss", *flag.split()))
        for flag in re.findall(r"--mode \w+", message)
    ]
    assert orders == [["0", "1"], ["1", "0"]]


def test_runs_that_rank_differently_are_ranked_as_advised(tmp_path):
    for n, mode in enumerate(["min", "max", "max"]):
        trial(tmp_path / str(n), [n], [Best(1, "loss", mode)])
    advice = "2 by 'loss' (max), 1 by 'loss' (min). The first is used; choose with --metric and"
    assert advice in cli("ls", tmp_path).stdout
    assert ranked(cli_json("ls", tmp_path)) == ["2", "1", "0"]
    chosen = cli_json("ls", tmp_path, "--metric", "loss", "--mode", "min")
    assert (ranked(chosen), chosen["notes"]) == (["0", "1", "2"], [])


def test_what_is_taken_for_a_dataset_is_listed_by_the_advised_command(tmp_path):
    first = plain_files(tmp_path / "my data", [1]) / "step_1.pt"
    for n in range(2000):
        first.with_name(f"{n}.pt").hardlink_to(first)
    message = warning_of("taken for a dataset", waypost.runs, tmp_path)
    assert message in cli("ls", tmp_path).stdout
    assert "2001 checkpoints" in paste(message.partition("run: ")[2])


def test_another_programs_checkpoint_is_kept_and_followed_as_advised(tmp_path, folder):
    view = waypost.open(plain_files(folder, [1]))
    error_of(UsageError, "to keep one, copy it, .* read 'checkpoints' again", view.pin, 1)
    assert waypost.load(shutil.copy(view.latest, tmp_path))["step"] == 1
    plain_files(folder, [1, 2])
    assert steps(view) == [1, 2]


def test_a_run_behind_a_url_is_opened_as_advised(tmp_path):
    (tmp_path / "mirrors" / "a").mkdir(parents=True)
    url = f"file://{tmp_path}/mirrors"
    trial(tmp_path / "run", [1], mirror=f"{url}/a")
    error_of(UsageError, "call waypost.open with each run's URL", waypost.runs, url)
    assert steps(waypost.open(f"{url}/a")) == [1]
