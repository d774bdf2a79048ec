"""The folders that Accelerate's own `save_state` writes."""

import os
import shutil

import pytest
import torch

import waypost
from support import cli, cli_json, steps
from support.sweeps import ranked

pytest.importorskip("accelerate")

from accelerate.utils import ProjectConfiguration

from support.accelerated import new_accelerator, on_processes

NAMES = {
    "automatic": "checkpoints/checkpoint_{}",
    "diffusers": "checkpoint-{}",
    "epochs": "epoch_{}",
    "steps": "step_{}",
}
ORDER = ["optimizer.bin", "scheduler.bin", "random_states_0.pkl", "custom_checkpoint_0.pkl"]


def save_in_each_way(root):
    project = ProjectConfiguration(f"{root}/automatic", automatic_checkpoint_naming=True)
    accelerator = new_accelerator(project_config=project)
    model = torch.nn.Linear(2, 2)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    accelerator.register_for_checkpointing(torch.nn.Linear(1, 1))
    for n in (9, 10, 11):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        model.bias.data.fill_(n)
        project.automatic_checkpoint_naming, project.iteration = True, n
        accelerator.save_state()
        project.automatic_checkpoint_naming = False
        accelerator.save_state(f"{root}/steps/step_{n}")
        accelerator.save_state(f"{root}/epochs/epoch_{n}", safe_serialization=False)
        accelerator.save_state(f"{root}/diffusers/checkpoint-{n}")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("accelerate")
    on_processes(1, lambda rank: save_in_each_way(root))
    return root


@pytest.mark.parametrize("kind", NAMES)
def test_saves_are_listed_and_loaded(saved, kind):
    listing = cli_json("ls", saved / kind)
    assert (listing["layout"], listing["runs"], listing["other_files"]) == ("accelerate", [], [])
    assert listing["latest"] == NAMES[kind].format(11)
    view = waypost.open(saved / kind)
    assert [each.load()["model"]["bias"][0] for each in view.checkpoints] == [9, 10, 11]
    state = view.latest.load()
    assert sorted(state) == sorted(["model", *(name.partition(".")[0] for name in ORDER)])
    assert state["optimizer"]["state"][0]["step"] == 3
    cli("verify", saved / kind)


def test_each_project_is_one_run_of_a_sweep(saved):
    assert ranked(cli_json("ls", saved)) == list(NAMES)


@pytest.mark.parametrize("kind", NAMES)
def test_a_save_that_was_cut_off_anywhere_is_damaged(saved, folder, kind):
    shutil.copytree(saved / kind, folder)
    last = folder / NAMES[kind].format(11)
    for file in reversed([*last.glob("*model*"), *(last / name for name in ORDER)]):
        for size in (file.stat().st_size // 2, 0, None):
            file.unlink() if size is None else os.truncate(file, size)
            assert cli_json("ls", folder, status=1)["latest"] == NAMES[kind].format(10)
            assert steps(waypost.open(folder)) == [9, 10]
            with pytest.raises(waypost.DamagedError):
                waypost.load(last)
        cli("verify", folder, status=1)
        cli("verify", last, status=1)


def test_the_only_save_is_damaged_if_it_was_cut_off(saved, folder):
    save = folder / "checkpoints" / "checkpoint_0"
    save.mkdir(parents=True)
    shutil.copy(saved / "steps" / "step_9" / "model.safetensors", save)
    (row,) = cli_json("ls", folder, status=1)["checkpoints"]
    assert "cut off" in row["problem"] and waypost.open(folder).latest is None


def test_final_weights_stay_listed_and_exports_are_not_called_damaged(saved, folder):
    shutil.copytree(saved / "steps", folder)
    shutil.copytree(saved / "epochs" / "epoch_9", folder / "epoch_99")
    torch.save({"w": torch.ones(1)}, folder / "pytorch_model.bin")
    (folder / "step_12").mkdir()
    (folder / "step_12" / "config.json").write_text("{}")
    listing = cli_json("ls", folder)
    assert {row["name"]: row["step"] for row in listing["checkpoints"]} == {
        **{f"step_{n}": n for n in (9, 10, 11)},
        "epoch_99": None,
        "pytorch_model.bin": None,
    }
    assert (listing["latest"], listing["other_files"]) == ("step_11", ["step_12"])


def test_the_random_states_of_fewer_processes_are_noted(saved, folder):
    shutil.copytree(saved / "steps", folder)
    shutil.copy(folder / "step_10/random_states_0.pkl", folder / "step_10/random_states_1.pkl")
    assert "'step_11' has the random states of 1 of the 2" in cli("ls", folder).stdout
