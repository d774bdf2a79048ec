"""`waypost.compat.ModelSaver`: the QuCumber callback."""

import os
import signal

import pytest
import torch

from support import cli, cli_json, damage, names
from support.compat import assert_killed, copy_sample, net, samples, value_of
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
        ({"period": 1.5}, TypeError),
        ({"metadata": "note"}, TypeError),
        ({"file_name": "{epoch}.pt"}, ValueError),
        ({"file_name": ".{}.pt"}, ValueError),
    ],
)
def test_wrong_arguments_fail_at_once(folder, change, error):
    with pytest.raises(error, match=next(iter(change))):
        ModelSaver(**{"period": 1, "folder_path": folder, "file_name": "{}.pt", **change})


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
