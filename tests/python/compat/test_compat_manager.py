"""`waypost.compat.CheckpointManager` and its companions."""

import argparse
import copy
import math
import os
import random
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

import waypost
from support import assert_same, cli, cli_json, damage, names, needs_torch
from support.compat import (
    Deadly,
    assert_killed,
    copy_sample,
    exit_code,
    fork,
    net,
    samples,
    truncate,
    value_of,
)
from waypost import compat
from waypost.compat import CheckpointManager

ARGS = argparse.Namespace(lr=0.1)


def filled(folder, saves, **options):
    """The model of each `(score, step)` holds its place in the list."""
    manager = CheckpointManager(folder, **options)
    for index, (score, step) in enumerate(saves):
        assert manager.save(net(index), ARGS, score, step=step) is True
    return manager


def picks(manager, field="iteration"):
    getters = (manager.get_best_ckpt_idx, manager.get_worst_ckpt_idx, manager.get_latest_ckpt_idx)
    return [manager.ckpts[get()][field] for get in getters]


def test_best_and_latest_load_after_any_save(folder):
    manager = filled(folder, [(0.5, 900), (torch.tensor(0.125), 1000), (0.3, 10000)])
    assert manager.ckpts[1] == {"score": 0.125, "file": "ckpt_0.125000_1000.pt", "iteration": 1000}
    assert value_of(manager.load_best()["state_dict"]) == 1
    assert value_of(manager.load_latest(map_location="cpu")["state_dict"]) == 2
    saved = manager.load_selected("ckpt_0.500000_900.pt")
    assert list(saved) == ["args", "state_dict", "others"] and saved["args"] == ARGS
    assert torch.load(folder / "ckpt_0.500000_900.pt", weights_only=False)["args"] == ARGS


def test_steps_and_scores_are_whatever_int_and_float_take(folder):
    saves = [("0.5", 1e3), (np.float32(0.25), "7"), (1, -1), (2, -5), (3, torch.tensor(2.9))]
    filled(folder, saves)
    torch.save({}, folder / "ckpt_4.000000_-1.pt")
    assert [each["iteration"] for each in CheckpointManager(folder).ckpts] == [
        1000,
        7,
        -1,
        -5,
        2,
        -1,
    ]
    assert "ckpt_0.500000_1000.pt" in names(folder)
    cli("verify", folder)


def test_a_rewritten_file_is_still_ranked_and_retired(folder):
    manager = filled(folder, [(0.25, 1), (0.5, 2)], keep=1)
    torch.save({"state_dict": net(7).state_dict()}, folder / "ckpt_0.250000_1.pt")
    assert value_of(manager.load_best()["state_dict"]) == 7
    manager.save(net(), ARGS, 0.125, step=3)
    assert names(folder) == ["ckpt_0.125000_3.pt"]


def test_when_all_are_damaged_a_restored_copy_loads(folder, path):
    manager = filled(folder, [(0.5, 1)])
    shutil.copy(file := folder / "ckpt_0.500000_1.pt", path)
    damage(file)
    with pytest.raises(waypost.DamagedError, match="Restore a copy"):
        manager.load_best()
    shutil.copy(path, file)
    assert manager.load_best()["args"] == ARGS


def test_an_empty_folder_has_no_best(folder):
    manager = CheckpointManager(folder)
    assert manager.get_best_ckpt_idx() is manager.get_latest_ckpt_idx() is None
    for load in (manager.load_best, manager.load_latest):
        with pytest.raises(OSError, match=r"^No checkpoints found\.$"):
            load()


def test_stepless_and_stray_names_do_not_stop_the_folder_opening(folder):
    filled(folder, [(0.5, 3), (0.25, None)])
    (folder / "ckpt_notes.txt").write_text("x")
    (folder / "ckpts").mkdir()
    torch.save({}, folder / "ckpt_final.pt")
    assert "ckpt_0.250000_.pt" in names(folder)
    assert picks(CheckpointManager(folder)) == [None, 3, 3]


def test_a_torn_or_damaged_file_never_wins(folder):
    manager = filled(folder, [(0.1, 1), (0.2, 2), (0.3, 3)])
    assert_killed(lambda: manager.save(net(), ARGS, 0.0, Deadly(), 4))
    torch.save(net().state_dict(), folder / "ckpt_0.010000_5.pt")
    truncate(folder / "ckpt_0.010000_5.pt")
    truncate(folder / "ckpt_0.100000_1.pt")
    assert picks(CheckpointManager(folder)) == [2, 3, 3]
    damage(folder / "ckpt_0.200000_2.pt")
    with pytest.warns(UserWarning, match="ckpt_0.200000_2.pt"):
        assert value_of(manager.load_best()["state_dict"]) == 2


@pytest.mark.parametrize(("mode", "sign"), [("min", 1), ("max", -1)])
def test_ties_go_to_the_later_step_and_nan_is_worst_across_restarts(folder, mode, sign):
    saves = [(math.nan, 1), (sign * 0.5, 30), (sign * 0.5, 100), (sign * 0.5, 20), (sign * 9, 2)]
    assert picks(filled(folder, saves, mode=mode)) == [100, 1, 100]
    assert picks(CheckpointManager(folder, mode=mode)) == [100, 1, 100]
    assert cli_json("ls", folder)["best"].endswith("_100.pt")


@pytest.mark.parametrize("step", [None, 5])
def test_scores_equal_to_six_decimals_keep_the_better_model(folder, step):
    filled(folder, [(0.1234561, step), (0.1234564, step), (0.1234564, step)])
    manager = CheckpointManager(folder)
    assert [each["score"] for each in manager.ckpts] == [0.1234561, 0.1234564]
    assert value_of(manager.load_best()["state_dict"]) == 0


def test_a_pinned_file_is_not_replaced(folder):
    manager = CheckpointManager(folder)
    manager.save(net(1), None, 0.5)
    cli("pin", folder / "ckpt_0.500000_.pt")
    manager.save(net(2), None, 0.5)
    assert [value_of(manager.load_selected(c["file"])["state_dict"]) for c in manager.ckpts] == [
        1,
        2,
    ]


def test_a_limit_in_the_other_direction_is_refused_where_all_were_kept(folder):
    CheckpointManager(folder, mode="max").save(net(), None, 0.9)
    with pytest.raises(ValueError, match="mode='max'"):
        CheckpointManager(folder, keep=1)
    assert len(CheckpointManager(folder, mode="max", keep=1).ckpts) == 1


def test_keep_retires_old_files_and_new_alike(folder):
    folder.mkdir()
    for score, step in ((0.2, 1), (0.9, 2), (0.4, 3)):
        torch.save({"state_dict": net().state_dict()}, folder / f"ckpt_{score:.6f}_{step}.pt")
    manager = filled(folder, [(0.4, 4), (0.8, 5)], keep=2)
    assert [each["iteration"] for each in manager.ckpts] == [1, 4, 5] and len(names(folder)) == 3
    with pytest.raises(ValueError, match="would delete its best"):
        CheckpointManager(folder, mode="max", keep=2)
    filled(folder, [(0.9, 6)], keep=waypost.Last(1))
    assert names(folder) == ["ckpt_0.900000_6.pt"]


def test_a_reader_always_finds_a_latest_beside_a_writer_that_retires(folder):
    reader = filled(folder, [(1, 0)], keep=waypost.Last(2))
    writer = fork(lambda: [reader.save(net(n), ARGS, 1, step=n) for n in range(1, 31)])
    seen = [0]
    while seen[-1] < 30 and not os.waitid(os.P_PID, writer, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        seen.append(value_of(reader.load_latest()["state_dict"]))
    assert exit_code(writer) == 0 and seen == sorted(seen)


def test_a_read_only_folder_loads(folder, mount):
    filled(folder, [(0.5, 1), (0.25, 2)])
    point = mount("tmpfs")
    shutil.copytree(folder, point / "run")
    subprocess.run(["mount", "-o", "remount,ro", point], check=True)
    assert value_of(CheckpointManager(point / "run").load_best()["state_dict"]) == 1


@samples("scored")
def test_an_original_folder_reopens_and_goes_on(sample, folder):
    expected = copy_sample(sample, folder)
    manager = CheckpointManager(folder)
    assert picks(manager, "file")[::2] == [expected["best"], expected["latest"]]
    assert_same(manager.load_best(), torch.load(folder / expected["best"], weights_only=False))
    order = [each["file"] for each in manager.ckpts]
    manager.save(net(), ARGS, 7, step=20000)
    assert [each["file"] for each in manager.ckpts] == [*order, "ckpt_7.000000_20000.pt"]
    listing = cli_json("ls", folder)
    assert (listing["best"], listing["latest"]) == (expected["best"], "ckpt_7.000000_20000.pt")
    assert len(listing["checkpoints"]) == len(expected["checkpoints"]) + 1
    cli("verify", folder)


def test_a_black_hole_takes_anything_and_hides_no_error():
    hole = compat.BlackHole()
    hole.level, hole["a"] = 1, 2
    with pytest.raises(KeyError), hole.timer("x") as inside:
        assert inside is hole.level is hole["a"] is hole.info("x", y=1)
        raise KeyError
    assert isinstance(copy.deepcopy(hole), compat.BlackHole) and list(hole) == []


def test_log_folders_are_unique_within_a_second(folder):
    made = {compat.get_new_log_dir(folder, "a_", "_z") for _ in range(3)}
    assert len(made) == 3 and all(map(os.path.isdir, made))
    assert all(re.fullmatch(r"a_\d{4}_\d\d_\d\d__\d\d_\d\d_\d\d_z", n) for n in names(folder))


def test_seed_all_repeats_every_generator(monkeypatch):
    monkeypatch.setenv("PYTHONHASHSEED", "0")
    draws = []
    with torch.backends.cudnn.flags(enabled=False, benchmark=True, deterministic=False):
        for _ in range(2):
            compat.seed_all(7)
            draws.append((random.random(), np.random.rand(), torch.rand(1).item()))
        cudnn = torch.backends.cudnn
        assert (cudnn.enabled, cudnn.deterministic, cudnn.benchmark) == (True, True, False)
    assert draws[0] == draws[1] and os.environ["PYTHONHASHSEED"] == "7"


def test_frozen_parameters_are_not_counted():
    model = net()
    model.bias.requires_grad_(False)
    assert compat.count_parameters(model) == 4


@pytest.mark.parametrize("make", [torch.tensor, np.array])
def test_normalizing_is_in_place_and_can_be_undone(make):
    data = make([[3.0, 10.0, 5.0]])
    assert compat.normalize_tensor(data, [1, 2], make([4.0, 8.0]), sigma=2) is data
    assert data.tolist() == [[1, 2, 5]]
    assert compat.inverse_normalize_tensor(data, [1, 2], [4, 8], 2).tolist() == [[3, 10, 5]]
    for mean, std in (([1, 2], [1, 0]), ([1] * 4, [1] * 4)):
        with pytest.raises(ValueError, match="std"):
            compat.normalize_tensor(data, mean, std)
    assert data.tolist() == [[3, 10, 5]]
    with pytest.raises(TypeError, match="floats"):
        compat.normalize_tensor(make([[1, 2]]), [1], [1])
    assert compat.inverse_normalize_tensor(data, [1, 2], [1, 0]).tolist() == [[4, 2, 5]]


@pytest.mark.parametrize("make", [torch.tensor, np.array])
@pytest.mark.parametrize("make_stats", [torch.tensor, np.array])
def test_means_and_stds_broadcast_against_each_feature(make, make_stats):
    data = make(np.arange(12.0).reshape(2, 3, 2))
    mean, std = np.array([[0.0, 2, 4], [1, 3, 5]]), np.array([[[1.0], [2]], [[3], [6]]])
    compat.normalize_tensor(data, make_stats(mean), make_stats(std))
    assert data.tolist() == [[[0, 0]] * 3, [[3, 1]] * 3]
    with pytest.raises(ValueError, match="broadcast"):
        compat.normalize_tensor(data, [1, make_stats(np.ones((2, 2, 3)))], [1, 1])
    compat.inverse_normalize_tensor(data, make_stats(mean), make_stats(std))
    assert data.flatten().tolist() == list(range(12))


@pytest.mark.parametrize(
    ("function", "plain"),
    [
        (compat.normalize_tensor, lambda x, mean, std, sigma: (x - mean) / (std / sigma)),
        (compat.inverse_normalize_tensor, lambda x, mean, std, sigma: x * (std / sigma) + mean),
    ],
)
def test_gradients_are_those_of_plain_arithmetic(function, plain):
    x, *stats = inputs = [(torch.rand(s) + 1).requires_grad_() for s in ((4, 3), (3,), (3,), ())]
    results = function(x.clone(), *stats), plain(x, *stats)
    torch.testing.assert_close(*(torch.autograd.grad(y.square().sum(), inputs) for y in results))


@needs_torch("2.3")
def test_normalizing_works_where_plain_arithmetic_does():
    def normalize(data, std):
        return compat.normalize_tensor(data.clone(), [1.0, 1.0], std)

    data, std = torch.full((3, 2), 5.0), torch.full((3, 2), 2.0)
    assert torch.vmap(normalize)(data, std).tolist() == [[2, 2]] * 3
    compiled = torch.compile(normalize, fullgraph=True, backend="eager")
    assert compiled(data, std[0]).tolist() == [[2, 2]] * 3
    mean = np.arange(3.0)[None, ::-1]
    assert compat.normalize_tensor(data, mean, [1])[:, 0].tolist() == [3, 4, 5]


def test_an_empty_name_is_the_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    compat.CheckpointManager("").save(torch.nn.Linear(1, 1), None, 0.5, step=1)
    assert (tmp_path / "ckpt_0.500000_1.pt").exists()
