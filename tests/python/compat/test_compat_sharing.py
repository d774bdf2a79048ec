"""Helpers of different kinds that save to one folder leave each other's files alone."""

import os

import torch

from support import cli, names
from support.compat import net, sgd
from waypost.compat import Checkpoint, CheckpointManager, ModelSaver, TrainCheckpoints


def train_save(checkpoints, steps, score):
    model = net(steps)
    return checkpoints.save(steps, score, model, sgd(model))


def grouped(folder, max_n):
    checkpoint = Checkpoint(folder, max_n)
    checkpoint.add_model("enc", net())
    checkpoint.add_checkpoints()
    return checkpoint


def test_prune_keeps_to_the_files_of_the_helper_whose_rules_it_has(folder):
    manager, saver = CheckpointManager(folder), ModelSaver(1, folder, "model_{}.pth")
    for step in (1, 2, 3):
        manager.save(net(), None, step / 10, step=step)
        saver.on_epoch_end(net(), step)
        train_save(TrainCheckpoints(folder, 0), step, step)
    for suffix in "ab":
        grouped(folder, 0).checkpoint(suffix)
    grouped(folder, 1).checkpoint("c")  # It tracks "b", and retires that itself.
    before = set(names(folder))
    cli("prune", folder)
    assert before - set(names(folder)) == {"model_enc_a.pth"}


def test_links_and_direction_go_by_a_helpers_own_files(folder):
    train_save(TrainCheckpoints(folder), 1, 5.0)
    CheckpointManager(folder, mode="max", keep=1).save(net(), None, 0.1, step=2)
    grouped(folder, 1).checkpoint("e003Xs0.010")
    train_save(TrainCheckpoints(folder, 1, save_latest=False), 4, 6.0)
    assert [os.readlink(folder / name) for name in ("best.ckpt", "latest.ckpt")] == ["1.ckpt"] * 2


def test_a_reset_of_the_best_abandons_no_other_helpers_files(folder):
    checkpoints = TrainCheckpoints(folder)
    train_save(checkpoints, 1, 1.0)
    grouped(folder, 2).checkpoint("a")
    checkpoints.restore(train_save(checkpoints, 2, 2.0), net(), reset_best_ckpt=True)
    train_save(checkpoints, 3, 9.0)
    cli("prune", folder)
    assert names(folder) == ["3.ckpt", "best.ckpt", "latest.ckpt", "model_enc_a.pth"]
    assert grouped(folder, 2).checkpoints == ["a"]


def test_a_model_saver_does_not_cost_an_old_best_its_score(folder):
    folder.mkdir()
    counters = {"steps": 1, "best_ckpt_score": 0.1, "best_ckpt_iteration": 1}
    torch.save({**counters, "model_state": net().state_dict()}, folder / "1.ckpt")
    ModelSaver(1, folder, "epoch_{}.pt", save_initial=False).on_epoch_end(net(), 1)
    best = train_save(TrainCheckpoints(folder, 1), 2, 5.0)
    assert best.resolve(strict=True).name == "1.ckpt"
