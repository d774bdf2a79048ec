"""The advice on a Trainer's folder works when it is followed once."""

import shutil

import pytest

import waypost
from support import cli
from support.advice import error_of
from support.harms import harm_file
from support.shapes import TrainerFolders

pytest.importorskip("transformers")
from waypost.transformers import latest_checkpoint


def trained(folder, *steps):
    with (job := TrainerFolders(folder)).running([]):
        return [folder / job.save(step, step, {}) for step in steps]


@pytest.mark.parametrize("choice", ["Restore a copy", "move them away"])
def test_a_damaged_checkpoint_is_restored_or_moved_away(folder, tmp_path, choice):
    (path,) = trained(folder, 2)
    shutil.copytree(path, tmp_path / "copy")
    harm_file(path / "optimizer.pt", "rewritten")
    error_of(waypost.DamagedError, choice, latest_checkpoint, folder)
    shutil.move(path, tmp_path / "away")
    if choice == "Restore a copy":
        shutil.copytree(tmp_path / "copy", path)
    assert latest_checkpoint(folder) == (str(path) if path.exists() else None)


def test_the_folder_that_holds_a_checkpoint_is_taken(folder):
    (path,) = trained(folder, 2)
    error_of(ValueError, "pass the output_dir that holds it", latest_checkpoint, path)
    assert latest_checkpoint(path.parent) == str(path)


def test_a_trainer_saves_to_a_subfolder_of_a_run(folder):
    with waypost.Run(folder) as run:
        run.save(1)
    error_of(ValueError, "such as a subfolder", trained, folder, 2)
    assert trained(folder / "trainer", 2)[0].is_dir()
    cli("verify", folder)
    assert waypost.open(folder).latest.step == 1
