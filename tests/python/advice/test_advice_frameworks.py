"""The advice on a Trainer's folder works when it is followed once."""

import shutil

import pytest
import torch

import waypost
from support import cli, cli_json, flip
from support.advice import error_of
from support.harms import harm_file
from support.shapes import TrainerFolders

pytest.importorskip("transformers")
from transformers import Trainer, TrainerCallback, TrainingArguments

from waypost.transformers import SealCheckpoints, latest_checkpoint
from waypost.transformers._internals import loadable_rng_state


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


class Line(torch.nn.Linear):
    def forward(self, x, labels):
        return {"loss": (super().forward(x) - labels).square().sum()}


def trainer_for(folder, steps, *callbacks, **options):
    options |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "save_steps": 1}
    rows = [{"x": torch.ones(1), "labels": torch.ones(1)}]
    arguments = TrainingArguments(str(folder), max_steps=steps, **options)
    callbacks = [*callbacks, SealCheckpoints()]
    return Trainer(
        Line(1, 1), arguments, train_dataset=rows, eval_dataset=rows, callbacks=callbacks
    )


def test_a_trainer_goes_on_from_a_changed_checkpoint_that_is_passed_by_its_path(folder):
    trainer_for(folder, 1).train()
    file = (path := folder / "checkpoint-1") / "optimizer.pt"
    torch.save(torch.load(file) | {"state": {}}, file)
    error_of(waypost.DamagedError, "pass its path to the Trainer", latest_checkpoint, folder)
    with loadable_rng_state():
        trainer_for(folder, 2).train(resume_from_checkpoint=str(path))
    assert latest_checkpoint(folder) == str(folder / "checkpoint-2")


def test_a_checkpoint_that_verify_passes_takes_the_place_of_a_damaged_best(folder):
    class Damaging(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            if state.global_step == 2:
                flip(file := folder / "checkpoint-1/model.safetensors", file.stat().st_size - 4)

    worst_loss = {"metric_for_best_model": "loss", "greater_is_better": True}  # It is the first.
    ranked = {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True}
    trainer = trainer_for(folder, 2, Damaging(), **worst_loss, **ranked)
    error_of(waypost.DamagedError, "a checkpoint that `waypost verify` passes", trainer.train)
    (sound,) = (
        each["path"] for each in cli_json("verify", folder, status=1)["files"] if each["ok"]
    )
    assert sound == str(folder / "checkpoint-2")
    trainer.model.load_state_dict(waypost.load(f"{sound}/model.safetensors"))
