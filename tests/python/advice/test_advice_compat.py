"""The advice of `waypost.compat` works when it is followed once."""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch

import waypost
from support import cli, names
from support.advice import error_of, warning_of
from support.compat import net, value_of
from waypost.compat import (
    Checkpoint,
    CheckpointManager,
    ModelSaver,
    SharedStorage,
    normalize_tensor,
)


def example_in(message):
    return re.search(r"as '(.*?)'", message)[1]


def with_models(folder, max_n=3, **models):
    checkpoint = Checkpoint(folder, max_n)
    for name, model in models.items():
        checkpoint.add_model(name, model)
    return checkpoint


def test_a_checkpoint_is_saved_with_the_model_the_name_and_the_suffix_that_are_advised(
    folder, caplog
):
    checkpoint = Checkpoint(folder)
    suffix = example_in(error_of(TypeError, "such as", checkpoint.checkpoint, 20))
    checkpoint.checkpoint(suffix)
    assert "call add_model first" in caplog.text
    checkpoint.add_model("a", net(1))
    error_of(ValueError, "choose another name", checkpoint.add_model, "a", net(2))
    checkpoint.add_model("b", net(2))
    checkpoint.checkpoint(suffix)
    assert with_models(folder, a=(a := net()), b=(b := net())).load(suffix)
    assert (value_of(a), value_of(b)) == (1, 2)


def test_another_checkpoint_loads_where_one_has_files_of_different_saves(folder):
    checkpoint = with_models(folder, a=net(1), b=net(1))
    checkpoint.checkpoint("old"), checkpoint.checkpoint("new")
    shutil.copy(folder / "model_a_old.pth", folder / "model_a_new.pth")
    checkpoint = with_models(folder, a=(model := net()), b=net())
    error_of(waypost.DamagedError, "Load another", checkpoint.load, "new")
    assert checkpoint.load("old") and value_of(model) == 1


def test_each_checkpoint_object_cleans_what_prune_leaves_to_it(folder):
    objects = [with_models(folder, 2, **{name: net()}) for name in "ab"]
    for name, checkpoint in zip("ab", objects, strict=True):
        checkpoint.checkpoint(f"{name}1"), checkpoint.checkpoint(f"{name}2")
    assert "use clean() of each Checkpoint object" in cli("prune", folder, status=2).stderr
    assert [checkpoint.clean(1) for checkpoint in objects] == [["a1"], ["b1"]]
    assert names(folder) == ["model_a_a2.pth", "model_b_b2.pth"]


def test_a_manager_with_another_mode_works_in_another_folder(tmp_path):
    CheckpointManager(tmp_path / "a", mode="max").save(net(), None, 1)
    error_of(ValueError, "choose another folder", CheckpointManager, tmp_path / "a", keep=1)
    assert CheckpointManager(tmp_path / "b", keep=1).save(net(), None, 1)


@pytest.mark.parametrize("wrong", [None, "epoch_{epoch}.pt", "{}/"])
def test_a_saver_takes_the_period_and_the_file_name_that_are_shown(folder, wrong):
    period = int(
        re.search(r"pass (\d)", error_of(ValueError, "period", ModelSaver, 0, folder, "a"))[1]
    )
    message = error_of((TypeError, ValueError), "file_name", ModelSaver, period, folder, wrong)
    saver = ModelSaver(period, folder, example_in(message))
    saver.on_epoch_end(net(), 1), saver.on_epoch_end(net(), 2)
    assert names(folder) == ["epoch_1.pt", "epoch_2.pt"]


def test_metadata_is_saved_once_it_is_renamed(folder):
    def save(**metadata):
        ModelSaver(1, folder, "{}.pt", metadata=metadata).on_epoch_end(net(), 1)

    error_of(ValueError, "'bias'; rename it", save, bias=3)
    save(offset=3)
    assert list(waypost.load(folder / "1.pt")) == ["weight", "bias", "offset"]


class Texts:
    """A state that writes its own file, and then does what it is told with that file's folder."""

    def __init__(self, then=lambda folder: None):
        self.then = then

    def save(self, path, metadata):
        Path(path).write_text("saved")
        self.then(Path(path).parent)


def test_files_that_a_save_could_not_swap_are_swapped_after_it(folder):
    def swap(inside):
        for old, new in ("at", "ba", "tb"):
            os.rename(inside / old, inside / new)

    saver = ModelSaver(1, folder, "{}.txt")
    (folder / "a").write_text("a"), (folder / "b").write_text("b")
    warning_of("swap them after the save", saver.on_epoch_end, Texts(swap), 1)
    saver.on_epoch_end(Texts(), 2)
    swap(folder)
    assert [(folder / name).read_text() for name in ("a", "b", "2.txt")] == ["b", "a", "saved"]


@pytest.mark.parametrize("choice", ["Use another copy", "if you replaced the file yourself"])
def test_a_replaced_file_is_restored_or_its_record_is_deleted(folder, path, choice):
    class Legacy:
        def save(self, path, metadata):
            torch.save(metadata, path, _use_new_zipfile_serialization=False)

    ModelSaver(1, folder, "{}.pt", metadata={"n": 1}).on_epoch_end(Legacy(), 1)
    shutil.copy(file := folder / "1.pt", path)
    Legacy().save(file, {"n": 2})
    message = error_of(waypost.DamagedError, choice, waypost.load, file)
    if choice == "Use another copy":
        shutil.copy(path, file)
    else:
        os.remove(re.search("delete '(.*)'", message)[1])
    assert waypost.load(file) == {"n": 1 if choice == "Use another copy" else 2}
    cli("verify", folder)


def test_a_tensor_is_normalized_as_floats_and_with_a_std_of_1():
    tensor = torch.tensor([[3, 5]])
    error_of(TypeError, "convert it to floats", normalize_tensor, tensor, [1, 5], [2, 0])
    error_of(ValueError, "use a std of 1", normalize_tensor, tensor.float(), [1, 5], [2, 0])
    assert normalize_tensor(tensor.float(), [1, 5], [2, 1]).tolist() == [[1, 0]]


def test_set_info_takes_each_form_that_it_names():
    storage = SharedStorage({}, None)
    error_of(TypeError, "a string and a value, or one dict", storage.set_info, "a")
    storage.set_info("a", 1), storage.set_info({"b": 2})
    assert storage.get_checkpoint() == {"a": 1, "b": 2}
