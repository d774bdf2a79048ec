"""`waypost.compat.TrainCheckpoints`: JoeyNMT's saving and restoring."""

import errno
import math
import os
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import waypost
from support import assert_same, cli, cli_json, damage, names
from support.compat import Stored, copy_sample, net, samples, sgd, value_of
from support.faults import LINKS, in_child, refuse
from waypost.compat import TrainCheckpoints


def save(checkpoints, steps, score, value=None):
    model = net(steps if value is None else value)
    return checkpoints.save(steps, score, model, sgd(model))


def filled(folder, scores, **options):
    """Restarts before each save."""
    for steps, score in enumerate(scores, 1):
        save(TrainCheckpoints(folder, **options), steps, score)
    return TrainCheckpoints(folder, **options)


def kept(folder):
    return sorted(int(path.stem) for path in folder.glob("*.ckpt") if path.stem.isdigit())


def weights(path):
    return value_of(torch.load(path)["model_state"])


def write_old(folder, name, steps, best_score, best_steps):
    folder.mkdir(exist_ok=True)
    counters = {"steps": steps, "best_ckpt_score": best_score, "best_ckpt_iteration": best_steps}
    torch.save({**counters, "model_state": net(steps).state_dict()}, folder / name)


def test_the_file_has_joeynmts_keys_and_relative_links(folder):
    checkpoints, model = TrainCheckpoints(folder), net(1)
    best = checkpoints.save(5, torch.tensor(2.0), torch.nn.DataParallel(model), sgd(model))
    save(checkpoints, 6, 3.0)
    assert best == folder / "best.ckpt"
    assert [os.readlink(folder / n) for n in ("best.ckpt", "latest.ckpt")] == ["5.ckpt", "6.ckpt"]
    counters = {"steps": 5, "total_tokens": 0, "best_ckpt_score": 2.0, "best_ckpt_iteration": 5}
    states = {"model_state": model.state_dict(), "optimizer_state": sgd(model).state_dict()}
    absent = dict.fromkeys(["scheduler_state", "amp_state", "train_iter_state"])
    assert_same(torch.load(best), {**counters, **states, **absent})
    assert checkpoints.is_best(1.9) and not checkpoints.is_best(2.0)


@settings(max_examples=25)
@given(
    st.lists(st.sampled_from([1.0, 2.0, 3.0, 4.0, math.nan]), min_size=1, max_size=6),
    st.integers(1, 3),
    *[st.booleans()] * 3,
)
def test_restarts_change_nothing_of_what_is_kept(
    tmp_path_factory, scores, count, minimize, by_score, save_latest
):
    folder = tmp_path_factory.mktemp("run")
    options = {"minimize_metric": minimize, "by_score": by_score, "save_latest": save_latest}
    checkpoints = filled(folder, scores, num_ckpts=count, **options)
    losses = [(s if minimize else -s, n) for n, s in enumerate(scores, 1) if not math.isnan(s)]
    bests = [each for i, each in enumerate(losses) if each == min(losses[: i + 1])]
    wanted = {steps for _, steps in (sorted(losses)[:count] if by_score else bests[-count:])}
    assert kept(folder) == sorted(wanted | ({len(scores)} if save_latest else set()))
    if losses:
        assert weights(folder / "best.ckpt") == checkpoints.best_ckpt_iteration == min(losses)[1]


@pytest.mark.parametrize("by_score", [True, False])
@pytest.mark.parametrize("save_latest", [True, False])
def test_one_slot_survives_a_first_nan_and_a_worse_score(folder, by_score, save_latest):
    filled(folder, [math.nan, 2, 1, 3], num_ckpts=1, by_score=by_score, save_latest=save_latest)
    assert kept(folder) == [3, 4][: 1 + save_latest] and weights(folder / "best.ckpt") == 3


def test_no_limit_keeps_all(folder):
    filled(folder, [1, 2, 3], num_ckpts=0, by_score=False, save_latest=False)
    assert kept(folder) == [1, 2, 3]


@pytest.mark.parametrize("by_score", [True, False])
def test_saving_a_step_twice_keeps_it_and_never_loses_the_better(folder, by_score):
    checkpoints = TrainCheckpoints(folder, num_ckpts=1, by_score=by_score)
    for value in (1, 2):
        assert weights(save(checkpoints, 10, 0.5, value)) == value
    assert names(folder) == ["10.ckpt", "best.ckpt", "latest.ckpt"]
    assert weights(save(checkpoints, 10, 0.9, 3)) == 2 and weights(folder / "latest.ckpt") == 3
    save(checkpoints, 11, 0.8)
    assert names(folder) == ["10.ckpt", "11.ckpt", "best.ckpt", "latest.ckpt"]


def test_a_pinned_step_is_not_replaced(folder):
    checkpoints = filled(folder, [2.0])
    cli("pin", folder / "1.ckpt")
    save(checkpoints, 1, 1.0, value=7)
    assert [weights(folder / name) for name in ("1.ckpt", "1-2.ckpt", "best.ckpt")] == [1, 7, 7]


def test_the_direction_of_a_folder_that_kept_all_is_known_too(folder):
    filled(folder, [1.0, 2.0, 3.0], num_ckpts=0, minimize_metric=False)
    with pytest.warns(UserWarning, match="the other way"):
        checkpoints = TrainCheckpoints(folder, num_ckpts=1)
    save(checkpoints, 4, 2.5)
    assert kept(folder) == [1, 2, 3, 4]


def test_a_file_that_is_already_gone_only_warns(folder):
    checkpoints = filled(folder, [3, 2], num_ckpts=2)
    (folder / "1.ckpt").unlink()
    with pytest.warns(UserWarning, match="'1.ckpt' is already gone"):
        save(checkpoints, 3, 1)
    assert kept(folder) == [2, 3]


def test_the_best_that_is_left_stays_though_it_never_was_a_new_best(folder):
    filled(folder, [5, 1, 2], num_ckpts=2, by_score=False)
    (folder / "2.ckpt").unlink()
    assert weights(save(TrainCheckpoints(folder, 2, by_score=False), 4, 3)) == 3


def test_the_wrong_direction_warns_and_deletes_nothing(folder):
    filled(folder, [1, 2], num_ckpts=2)
    with pytest.warns(UserWarning, match="ranked the other way"):
        checkpoints = TrainCheckpoints(folder, 1, minimize_metric=False)
    save(checkpoints, 3, 5), save(checkpoints, 4, 6)
    assert kept(folder) == [1, 2, 4]


def test_an_old_file_of_unknown_score_is_kept_even_by_prune(folder):
    write_old(folder, "1.ckpt", 1, 5.0, 1)
    write_old(folder, "2.ckpt", 2, 5.0, 1)
    checkpoints = TrainCheckpoints(folder, num_ckpts=1)
    save(checkpoints, 3, 4), save(checkpoints, 4, 3)
    cli("prune", folder)
    assert kept(folder) == [2, 4]


def test_nothing_goes_in_favour_of_a_damaged_old_best(folder):
    write_old(folder, "1.ckpt", 1, 5.0, 1)
    write_old(folder, "2.ckpt", 2, 4.0, 2)
    damage(folder / "2.ckpt")
    with pytest.warns(UserWarning, match="2.ckpt.* is damaged"):
        assert weights(save(TrainCheckpoints(folder, num_ckpts=1), 3, 9)) == 1


def test_a_step_that_is_saved_again_replaces_damage_and_no_file_of_another_program(folder):
    filled(folder, [1, 2, 3])
    with (folder / "2.ckpt").open("wb") as file:
        np.savez(file, kept=np.ones(3))
    (folder / "3.ckpt").write_bytes(b"")
    checkpoints = TrainCheckpoints(folder)
    save(checkpoints, 2, 2), save(checkpoints, 3, 3)
    assert np.load(folder / "2.ckpt")["kept"].sum() == 3
    assert [weights(folder / name) for name in ("2-2.ckpt", "3.ckpt")] == [2, 3]


def test_links_that_were_copied_as_files_become_links_again(folder):
    write_old(folder, "1.ckpt", 1, 5.0, 1)
    shutil.copy(folder / "1.ckpt", folder / "best.ckpt")
    write_old(folder, "latest.ckpt", 2, 5.0, 1)
    checkpoints = TrainCheckpoints(folder)
    with pytest.warns(UserWarning, match="old-latest.ckpt") as caught:
        assert weights(save(checkpoints, 3, 6)) == 1
    assert len(caught) == 1 and weights(save(checkpoints, 4, 4)) == 4
    assert [weights(folder / n) for n in ("1.ckpt", "old-latest.ckpt", "latest.ckpt")] == [1, 2, 4]


def trainer(value, lr):
    model = net(value)
    optimizer = sgd(model, lr)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=value)
    return model, optimizer, scheduler, Stored({"scale": value}), Stored({"at": value})


@pytest.mark.parametrize("reset", [None, "best_ckpt", "optimizer", "scheduler", "iter_state"])
def test_each_reset_skips_just_its_part(folder, reset):
    best = TrainCheckpoints(folder).save(7, 0.5, *trainer(1, 0.1), total_tokens=99)
    checkpoints, parts = TrainCheckpoints(folder), trainer(2, 0.2)
    found = checkpoints.restore(best, *parts, **({f"reset_{reset}": True} if reset else {}))
    model, optimizer, scheduler, amp, batches = parts
    assert (value_of(model), amp.state) == (1, {"scale": 1})
    assert optimizer.param_groups[0]["lr"] == (0.2 if reset == "optimizer" else 0.1)
    assert scheduler.step_size == (2 if reset == "scheduler" else 1)
    assert batches.state == {"at": 2 if reset == "iter_state" else 1}
    assert checkpoints.is_best(0.6) == (reset == "best_ckpt")
    assert found == {
        "steps": 7,
        "total_tokens": 99,
        "best_ckpt_score": math.inf if reset == "best_ckpt" else 0.5,
        "best_ckpt_iteration": 0 if reset == "best_ckpt" else 7,
        "train_iter_state": None if reset == "iter_state" else {"at": 1},
    }


def write_version_2(folder, nested):
    """Three validations, of which the second is the best, in the keys of JoeyNMT 2.3 or of 2.1."""
    folder.mkdir()
    for steps, bleu, best, best_steps in (
        (10, 5.0, 5.0, 10),
        (20, 9.0, 9.0, 20),
        (30, 7.0, 9.0, 20),
    ):
        counters = {
            "steps": steps,
            "total_tokens": 99,
            "total_correct": 50,
            "best_ckpt_score": best,
        }
        if nested:
            counters = {"stats_state": {**counters, "epochs": 3, "best_ckpt_iter": best_steps}}
        else:
            counters["best_ckpt_iteration"] = best_steps
        states = {
            "model_state": net(steps).state_dict(),
            "scaler_state": {"scale": 8.0},
            "train_iter_state": torch.Generator().manual_seed(steps).get_state(),
        }
        torch.save({**states, **counters}, folder / f"{steps}.ckpt")
        with open(folder / "validations.txt", "a") as log:
            mark = "*" * (steps == best_steps)
            print(f"Steps: {steps}\tloss: 1.50000\tbleu: {bleu:.5f}\tLR: 0.001\t{mark}", file=log)
    (folder / "best.ckpt").symlink_to("20.ckpt")
    (folder / "latest.ckpt").symlink_to("30.ckpt")


@pytest.mark.parametrize("nested", [False, True])
def test_a_folder_of_version_2_goes_on_with_its_counters_scaler_and_best(folder, nested):
    write_version_2(folder, nested)
    listing = cli_json("ls", folder)
    assert (listing["layout"], listing["best"]) == ("joeynmt", "20.ckpt")
    checkpoints = TrainCheckpoints(folder, num_ckpts=2, minimize_metric=False)
    assert (checkpoints.best_ckpt_score, checkpoints.best_ckpt_iteration) == (9, 20)
    model, scaler, sampler, stats = net(), Stored(), torch.Generator(), Stored({"epochs": 1})
    parts = {"amp": scaler, "train_iter": sampler, "stats": stats}
    found = checkpoints.restore(folder / "latest.ckpt", model, **parts)
    assert list(found.values())[:4] == [30, 99, 9, 20]
    assert (scaler.state, sampler.initial_seed()) == ({"scale": 8}, 30)
    assert (stats.state["epochs"], stats.state["total_correct"]) == (3 if nested else 1, 50)

    assert weights(checkpoints.save(40, 6.0, model, None, **parts)) == 20
    assert kept(folder) == [20, 30, 40]
    saved = torch.load(folder / "40.ckpt")
    assert saved["scaler_state"] == {"scale": 8} and saved["total_tokens"] == 99
    assert saved["stats_state"] == {**stats.state, "steps": 40}
    assert_same(saved["train_iter_state"], sampler.get_state())


def test_a_scaler_stays_as_it_is_after_a_reset_or_if_it_was_disabled(folder):
    write_version_2(folder, True)
    checkpoints, scaler = TrainCheckpoints(folder, minimize_metric=False), Stored({"scale": 1})
    checkpoints.restore(folder / "10.ckpt", net(), amp=scaler, reset_optimizer=True)
    torch.save({"model_state": net().state_dict(), "scaler_state": {}}, folder / "cpu.pt")
    checkpoints.restore(folder / "cpu.pt", net(), amp=scaler)
    assert scaler.state == {"scale": 1}


def test_a_rewritten_best_stays_the_best(folder):
    checkpoints = filled(folder, [1, 2], num_ckpts=1)
    torch.save({**torch.load(folder / "1.ckpt"), "optimizer_state": None}, folder / "1.ckpt")
    assert weights(save(checkpoints, 3e0, 3)) == 1 and kept(folder) == [1, 3]
    cli("verify", folder)


def test_correcting_the_direction_as_advised_keeps_the_ranking(folder):
    filled(folder, [1, 2], num_ckpts=2)
    with pytest.warns(UserWarning, match="correct minimize_metric"):
        TrainCheckpoints(folder, minimize_metric=False)
    assert weights(save(TrainCheckpoints(folder), 3, 5)) == 1


def test_a_reset_best_lasts_through_a_restart_and_deletes_nothing_earlier(folder):
    checkpoints = filled(folder, [1], num_ckpts=1)
    checkpoints.restore(folder / "best.ckpt", net(), reset_best_ckpt=True)
    assert weights(save(checkpoints, 2, 50)) == 2
    assert weights(save(TrainCheckpoints(folder, 1), 3, 40)) == 3 and kept(folder) == [1, 3]


def test_restoring_an_earlier_file_does_not_forget_the_best(folder):
    checkpoints = filled(folder, [3, 1], num_ckpts=2, by_score=False)
    assert checkpoints.restore(folder / "1.ckpt", net())["best_ckpt_score"] == 3
    assert not checkpoints.is_best(2) and weights(save(checkpoints, 3, 2)) == 2


def test_a_restore_that_fails_changes_nothing(folder):
    checkpoints, model = filled(folder, [1]), net()
    with pytest.raises(waypost.MismatchError, match="optimizer_state"):
        checkpoints.restore(folder / "1.ckpt", model, torch.optim.SGD([model.bias], lr=1))
    assert value_of(model) == 0


@samples("joeynmt")
@pytest.mark.parametrize("by_score", [True, False])
def test_an_original_folder_reopens_and_rotates(sample, folder, by_score):
    expected = copy_sample(sample, folder)
    minimize, old = expected["mode"] == "min", expected["checkpoints"]
    checkpoints = TrainCheckpoints(folder, 2, minimize, by_score)
    best = next(each for each in old if each["id"] == expected["best"])
    assert checkpoints.best_ckpt_score == best["score"]
    assert checkpoints.best_ckpt_iteration == best["step"]
    parts = [Stored() for _ in range(5)]
    assert checkpoints.restore(folder / expected["latest"], *parts)["steps"] == old[-1]["step"]
    assert_same(parts[0].state, torch.load(folder / expected["latest"])["model_state"])
    assert not (folder / ".waypost").exists()

    link = save(checkpoints, 2000, 99 if minimize else -99)
    assert os.readlink(link) == expected["best"]
    ranked = sorted(old, key=lambda each: each["score"], reverse=not minimize)
    rivals = [each["step"] for each in ranked if by_score or each["step"] <= best["step"]]
    assert kept(folder) == sorted([*rivals[:2], 2000])
    save(checkpoints, 2250, -99 if minimize else 99)
    assert kept(folder) == [best["step"], 2250]
    listing = cli_json("ls", folder)
    assert listing["best"] == listing["latest"] == "2250.ckpt"
    cli("verify", folder)


def test_without_symlinks_best_is_a_copy_and_no_older_file_is_written_through(folder):
    write_old(folder, "1.ckpt", 1, 5.0, 1)
    (folder / "best.ckpt").symlink_to("1.ckpt")
    (folder / "latest.ckpt").symlink_to("1.ckpt")

    def work():
        refuse(LINKS, errno.EPERM)
        for steps, score, best in ((2, 6, 1), (3, 4, 3), (4, 7, 3), (5, 3, 5)):
            assert weights(save(TrainCheckpoints(folder), steps, score)) == best

    in_child(work)
    assert [weights(folder / f"{n}.ckpt") for n in kept(folder)] == [1, 2, 3, 4, 5]
    assert not (folder / "best.ckpt").is_symlink()
