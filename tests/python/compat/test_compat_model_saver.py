"""`waypost.compat.ModelSaver`: the QuCumber callback."""

import json
import math
import os
import signal
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import waypost
from support import cli, cli_json, damage, names
from support.compat import assert_killed, copy_sample, exit_code, fork, net, samples, value_of
from waypost.compat import ModelSaver


class State:
    """Saves itself as QuCumber's states do, and changes the metadata as they do."""

    def __init__(self, value=0.0):
        self.rbm = net(value)

    def save(self, location, metadata):
        if "unitary_dict" in metadata:
            raise ValueError("Invalid key in metadata; unitary_dict cannot be a key!")
        metadata["unitary_dict"] = {}
        torch.save({"rbm_am": self.rbm.state_dict(), **metadata}, location)


def train(saver, state, epochs):
    saver.on_train_start(state)
    for epoch in epochs:
        saver.on_epoch_start(state, epoch)
        saver.on_batch_start(state, epoch, 0)
        saver.on_batch_end(state, epoch, 0)
        saver.on_epoch_end(state, epoch)
    saver.on_train_end(state)


def test_every_period_is_saved_with_its_own_copy_of_the_metadata(folder):
    metadata = {"note": "x"}
    saver = ModelSaver(2, folder, "epoch_{}.pt", metadata=metadata)
    assert (saver.period, saver.path, saver.metadata) == (2, folder, metadata) and folder.is_dir()
    train(saver, State(), range(1, 6))
    assert names(folder) == ["epoch_2.pt", "epoch_4.pt", "epoch_initial.pt"]
    assert list(torch.load(folder / "epoch_4.pt")) == ["rbm_am", "note", "unitary_dict"]
    assert metadata == {"note": "x"}
    cli("verify", folder)
    damage(folder / "epoch_4.pt")
    cli("verify", folder, status=1)


def test_metadata_alone_and_plain_modules_are_saved(folder):
    train(ModelSaver(1, folder, "m{}.pt", True, lambda _, n: {"KL": n / 2}, True), None, [1])
    assert [torch.load(folder / n) for n in ("minitial.pt", "m1.pt")] == [{"KL": 0}, {"KL": 0.5}]
    train(ModelSaver(1, folder, "{}/net.pt", save_initial=False), net(3), [1])
    model = net()
    model.load_state_dict(torch.load(folder / "1" / "net.pt"))
    assert value_of(model) == 3
    with pytest.raises(ValueError, match="both have 'bias'"):
        train(ModelSaver(1, folder, "n{}.pt", metadata={"bias": 1}), model, [])


def test_a_numeric_format_takes_initial_and_resuming_keeps_it(folder):
    for value in (1, 2):
        train(ModelSaver(1, folder, "e{:03d}.pt"), State(value), [1])
    assert value_of(torch.load(folder / "einitial.pt")["rbm_am"]) == 1
    assert value_of(torch.load(folder / "e001.pt")["rbm_am"]) == 2


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"period": 0}, ValueError),
        ({"period": "5"}, TypeError),
        ({"period": math.nan}, ValueError),
        ({"metadata": "note"}, TypeError),
        ({"file_name": "{epoch}.pt"}, ValueError),
        ({"file_name": "{}/"}, ValueError),
    ],
)
def test_wrong_arguments_fail_at_once(folder, change, error):
    with pytest.raises(error, match=next(iter(change))):
        ModelSaver(**{"period": 1, "folder_path": folder, "file_name": "{}.pt", **change})


@pytest.mark.parametrize(
    ("period", "template", "expected"),
    [
        (4 / 2, "{}.pt", ["2.pt", "initial.pt"]),
        (1.5, ".{}.pt", [".3.pt", ".initial.pt"]),
        (-3, "{:0>9}.pt", ["000000003.pt", "00initial.pt"]),
        (math.inf, "{}.pt", ["initial.pt"]),
    ],
)
def test_any_period_and_template_of_the_original_is_taken(folder, period, template, expected):
    train(ModelSaver(period, folder, template), State(), [1, 2, 3])
    assert sorted(os.listdir(folder)) == sorted([".waypost", *expected])


@pytest.mark.parametrize("keyword", ["state", "nn_state"])
def test_hooks_take_the_state_under_either_name(folder, keyword):
    saver, state = ModelSaver(1, folder, "{}.pt"), {keyword: State()}
    saver.on_train_start(**state)
    saver.on_epoch_start(**state, epoch=1)
    saver.on_batch_start(**state, epoch=1, batch=0)
    saver.on_batch_end(**state, epoch=1, batch=0)
    saver.on_epoch_end(**state, epoch=1)
    saver.on_train_end(**state)
    assert names(folder) == ["1.pt", "initial.pt"]


def test_metadata_alone_may_be_any_value(folder):
    train(ModelSaver(1, folder, "{}.pt", False, lambda _, epoch: [epoch], True), None, [1])
    assert torch.load(folder / "1.pt") == [1]


def test_qucumbers_own_list_takes_the_saver(tmp_path):
    """This QuCumber has only the plain class that the real one's lists ask for."""
    (tmp_path / "qucumber").mkdir()
    (tmp_path / "qucumber/callbacks.py").write_text("class CallbackBase: pass")

    def work():
        sys.path.insert(0, str(tmp_path))
        saver = ModelSaver(1, tmp_path / "saves", "{}.pt")
        from qucumber.callbacks import CallbackBase

        assert isinstance(saver, CallbackBase) and type(saver) is ModelSaver

    assert exit_code(fork(work)) == 0


class Untidy(State):
    """Writes beside its path in every usual way."""

    def save(self, location, metadata):
        path = Path(location)
        super().save(location, metadata)
        path.with_suffix(".json").write_text(json.dumps({"of": path.name}))
        Path(f"{path}.d").mkdir(exist_ok=True)
        Path(f"{path}.d/part").write_text(str(value_of(self.rbm)))
        (path.parent / "config.txt").write_text(path.name)
        with open(path.parent / "log.txt", "a") as log:
            print(path.stem, file=log)
        (path.parent / "last").unlink(missing_ok=True)
        (path.parent / "last").symlink_to(path)


def test_all_that_the_state_writes_ends_up_beside_the_file(folder):
    saver = ModelSaver(1, folder, "e{}.pt", save_initial=False)
    train(saver, Untidy(1), [1, 10])
    train(saver, Untidy(2), [1])
    own = [f"e{epoch}{ending}" for epoch in (1, 10) for ending in (".json", ".pt", ".pt.d")]
    assert sorted(os.listdir(folder)) == [".waypost", "config.txt", *own, "last", "log.txt"]
    assert json.loads((folder / "e10.json").read_text()) == {"of": "e10.pt"}
    assert (folder / "log.txt").read_text().split() == ["e1", "e10", "e1"]
    assert (folder / "e1.pt.d/part").read_text() == "2.0"
    assert value_of(waypost.load(folder / "last")["rbm_am"]) == 2
    assert [row["name"] for row in cli_json("ls", folder)["checkpoints"]] == ["e10.pt", "e1.pt"]
    cli("verify", folder)


def test_a_state_may_rotate_its_other_files(folder):
    def rotate(location, metadata):
        beside = Path(location).parent
        (beside / "old").mkdir(exist_ok=True)
        for source, target in (("b", "old/c"), ("a", "b"), ("z", "a")):
            if (beside / source).exists():
                (beside / source).replace(beside / target)
        (beside / "z").write_text(Path(location).name)

    train(ModelSaver(1, folder, "e{}", False), SimpleNamespace(save=rotate), [1, 2, 3, 4, 5])
    rotated = [(folder / name).read_text() for name in ("z", "a", "b", "old/c")]
    assert rotated == ["e5", "e4", "e3", "e2"]


def test_files_that_a_state_swaps_are_kept_with_a_warning(folder):
    def swap(location, metadata):
        for source, target in ("at", "ba", "tb"):
            Path(location).with_name(source).replace(Path(location).with_name(target))

    saver = ModelSaver(1, folder, "e{}", False)
    for name in "ab":
        (folder / name).write_text(name)
    with pytest.warns(UserWarning, match="both keep their names"):
        train(saver, SimpleNamespace(save=swap), [1])
    assert [(folder / name).read_text() for name in "ab"] == ["a", "b"]


def test_a_state_finds_the_earlier_save_of_its_name(folder):
    def back_up_and_append(location, metadata):
        if os.path.exists(location):
            Path(f"{location}.bak").write_text(Path(location).read_text())
        with open(location, "a") as file:
            file.write("x")

    state = SimpleNamespace(save=back_up_and_append)
    train(ModelSaver(1, folder, "rows.txt", False), state, [1, 2, 3])
    assert [(folder / name).read_text() for name in ("rows.txt", "rows.txt.bak")] == ["xxx", "xx"]


def test_a_failed_save_leaves_the_earlier_side_files(folder):
    def fail(location, metadata):
        Path(location).with_suffix(".json").write_text("new")
        raise KeyError

    saver = ModelSaver(1, folder, "e{}.pt", save_initial=False)
    train(saver, Untidy(1), [1])
    before = sorted(os.listdir(folder))
    with pytest.raises(KeyError):
        train(saver, SimpleNamespace(save=fail), [1])
    assert sorted(os.listdir(folder)) == before and "e1.pt" in (folder / "e1.json").read_text()


def test_a_state_may_add_an_extension_or_write_nothing(folder):
    for value in (1, 2):
        state = SimpleNamespace(save=lambda path, _, value=value: np.savez(path, w=value))
        train(ModelSaver(1, folder, "e{}"), state, [1])
    train(ModelSaver(1, folder, "e{}"), SimpleNamespace(save=lambda *_: None), [2])
    assert {name: np.load(folder / name)["w"] for name in names(folder)} == {
        "e1.npz": 2,
        "einitial.npz": 1,
    }


def test_a_rewritten_file_is_sound_again_after_the_next_save(folder):
    saver = ModelSaver(1, folder, "e{}.pt")
    train(saver, State(), [1])
    torch.save({"edited": True}, folder / "e1.pt")
    train(saver, State(), [2])
    assert waypost.load(folder / "e1.pt") == {"edited": True}
    cli("verify", folder)


def test_a_kill_inside_the_states_own_save_leaves_the_earlier_file(folder):
    class Dying:
        def save(self, location, metadata):
            with open(location, "wb") as file:
                file.write(b"PK")
            os.kill(os.getpid(), signal.SIGKILL)

    saver = ModelSaver(1, folder, "{}.pt", save_initial=False)
    train(saver, State(1), [1])
    assert_killed(lambda: train(saver, Dying(), [1]))
    assert value_of(torch.load(folder / "1.pt")["rbm_am"]) == 1
    train(saver, State(), [2])
    assert names(folder) == ["1.pt", "2.pt"]


@samples("qucumber")
def test_an_original_folder_goes_on(sample, folder):
    expected = copy_sample(sample, folder)
    before = {name: (folder / name).read_bytes() for name in names(folder)}
    train(ModelSaver(5, folder, "epoch_{}.pt", metadata={"KL": 0.15}), State(), range(16, 21))
    assert {name: (folder / name).read_bytes() for name in before} == before
    listing = cli_json("ls", folder, "--metric", "KL", "--mode", "min")
    assert [row["step"] for row in listing["checkpoints"]] == [0, 5, 10, 15, 20]
    assert listing["best"] == (expected["best"] or "epoch_20.pt")
    assert listing["latest"] == "epoch_20.pt"
    train(ModelSaver(5, folder, "epoch_{}.pt"), State(7), [15])
    assert value_of(torch.load(folder / "epoch_15.pt")["rbm_am"]) == 7
    cli("verify", folder)
