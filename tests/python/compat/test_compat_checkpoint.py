"""`waypost.compat.Checkpoint`: several models in each checkpoint."""

import itertools
import math
import os
import pickle
import random
import shutil
import time
from types import SimpleNamespace

import pytest
import torch

import waypost
from support import assert_same, cli, cli_json, damage, names
from support.compat import (
    Deadly,
    Stored,
    assert_killed,
    copy_sample,
    exit_code,
    fork,
    kill_after,
    net,
    samples,
    sgd,
    truncate,
    value_of,
)
from waypost.compat import Checkpoint


def opened(folder, max_n=3, scan=True):
    checkpoint, enc = Checkpoint(folder, max_n), net()
    checkpoint.add_model("enc", enc, sgd(enc))
    checkpoint.add_model("seg_head", net())
    if scan:
        checkpoint.add_checkpoints()
    return checkpoint


def save(checkpoint, suffix, value=0.0):
    for entry in checkpoint.models.values():
        torch.nn.init.constant_(entry["model"].weight, value)
    return checkpoint.checkpoint(suffix)


def values(checkpoint):
    return [value_of(entry["model"]) for entry in checkpoint.models.values()]


def files(*suffixes):
    parts = ("model_enc", "opt_enc", "model_seg_head")
    return sorted(f"{part}_{suffix}.pth" for part in parts for suffix in suffixes)


def write_old(folder, *suffixes):
    folder.mkdir(exist_ok=True)
    for age, suffix in enumerate(suffixes):
        for name in files(suffix):
            torch.save((sgd(net()) if "opt" in name else net(age)).state_dict(), folder / name)
            os.utime(folder / name, (1e9 + age, 1e9 + age))


def test_files_are_bare_state_dicts_and_the_oldest_go(folder):
    checkpoint = opened(folder, max_n=2)
    assert [save(checkpoint, f"e00{n}Xs0.{9 - n}", n) for n in (1, 2, 3)] == [[], [], ["e001Xs0.8"]]
    assert checkpoint.checkpoints == ["e002Xs0.7", "e003Xs0.6"]
    assert (len(checkpoint), checkpoint.limit(), checkpoint.path) == (2, 2, folder)
    assert names(folder) == files("e002Xs0.7", "e003Xs0.6")
    enc = checkpoint.models["enc"]
    assert_same(torch.load(folder / "model_enc_e003Xs0.6.pth"), enc["model"].state_dict())
    assert_same(torch.load(folder / "opt_enc_e003Xs0.6.pth"), enc["opt"].state_dict())
    listing = cli_json("ls", folder)
    assert (listing["best"], listing["latest"]) == ("e002Xs0.7", "e003Xs0.6")
    assert checkpoint.load("e002Xs0.7") and values(checkpoint) == [2, 2]
    assert not checkpoint.load(None) and not checkpoint.load("e001Xs0.8")


def test_bad_names_are_assertion_errors(folder):
    checkpoint = opened(folder)
    with pytest.raises(AssertionError, match="already added"):
        checkpoint.add_model("enc", net())
    for suffix in ("a_b", "../a"):
        with pytest.raises(AssertionError, match="suffix"):
            checkpoint.checkpoint(suffix)
    assert not folder.exists()


def test_a_save_without_models_is_reported(folder, caplog):
    checkpoint = Checkpoint(folder)
    assert checkpoint.checkpoint("a") == [] and "call add_model" in caplog.text
    checkpoint.add_model("enc", net())
    assert checkpoint.checkpoint("a") == [] and checkpoint.load("a")


def test_a_missing_checkpoint_is_reported_each_time(folder, caplog):
    checkpoint = opened(folder)
    save(checkpoint, "a")
    (folder / "model_seg_head_a.pth").unlink()
    assert not checkpoint.load(None) and not caplog.messages
    assert not (checkpoint.load("a") or checkpoint.load("a") or checkpoint.find("a")[0])
    assert len(caplog.messages) == 3 and len(set(caplog.messages)) == 1
    assert "lacks 'model_seg_head_a.pth'" in caplog.text and str(folder) in caplog.text


def test_a_load_takes_any_suffix_that_names_the_files(folder):
    write_old(folder, "x", "7", "best_val", "0.5")
    checkpoint = opened(folder, max_n=9, scan=False)
    for value, suffix in enumerate([7, "best_val", 0.5], 1):
        assert checkpoint.load(suffix) and values(checkpoint) == [value] * 2
    assert not checkpoint.load("") and not checkpoint.find("../x")[0]
    assert sorted(checkpoint.checkpoints) == ["0.5", "7"]


def test_an_empty_or_dotted_suffix_rotates_like_any_other(folder):
    write_old(folder, ".1")
    assert [save(opened(folder, 2), each, 1) for each in ("", ".5", "")] == [[], [".1"], []]
    checkpoint = opened(folder, 2)
    assert checkpoint.checkpoints == [".5", ""] and checkpoint.load("")
    assert checkpoint.clean(n_remove=1) == [".5"] and checkpoint.clean(n=1) == [""]
    assert names(folder) == []


@pytest.mark.parametrize(("max_n", "kept"), [(math.inf, "abc"), (2.0, "bc"), (True, "c")])
def test_the_limit_may_be_any_number_and_the_path_empty(tmp_path, monkeypatch, max_n, kept):
    monkeypatch.chdir(tmp_path)
    checkpoint = opened("", max_n)
    for suffix in "abc":
        save(checkpoint, suffix)
    assert checkpoint.limit() == max_n and checkpoint.clean(math.inf) == list(kept)


def test_an_object_that_cannot_load_can_still_be_saved(folder):
    checkpoint = Checkpoint(folder)
    checkpoint.add_model(1, SimpleNamespace(state_dict=lambda: {"a": 1}))
    checkpoint.checkpoint("a")
    assert torch.load(folder / "model_1_a.pth") == {"a": 1}
    with pytest.raises(TypeError, match="load_state_dict"):
        checkpoint.load("a")


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize("start", ["", "./", "{}/"])
def test_links_give_a_checkpoint_a_second_suffix(folder, old, start):
    write_old(folder, "z", "a") if old else save(opened(folder), "a", 1)
    for link, target in zip(files("best"), files("a"), strict=True):
        (folder / link).symlink_to(start.format(folder) + target)
    checkpoint = opened(folder)
    assert checkpoint.find("best")[0] and checkpoint.load("best") and values(checkpoint) == [1, 1]
    save(checkpoint, "best", 2)
    assert checkpoint.load("a") and values(checkpoint) == [1, 1]
    assert checkpoint.load("best") and values(checkpoint) == [2, 2]


def test_links_to_two_saves_or_to_nothing_do_not_load(folder):
    checkpoint = opened(folder)
    save(checkpoint, "a"), save(checkpoint, "b")
    for link, target in zip(files("best"), [*files("a")[:1], *files("b")[1:]], strict=True):
        (folder / link).symlink_to(target)
    with pytest.raises(waypost.DamagedError, match="different saves"):
        checkpoint.load("best")
    checkpoint.clean(1)
    assert not checkpoint.load("best")


def rewrite(path, value, **options):
    state = torch.load(path)
    state["weight"].fill_(value)
    torch.save(state, path, **options)


def lone(folder, max_n=3):
    checkpoint = Checkpoint(folder, max_n)
    checkpoint.add_model("enc", net())
    checkpoint.add_checkpoints()
    return checkpoint


@pytest.mark.parametrize("old", [False, True])
def test_a_rewritten_checkpoint_loads_keeps_its_age_and_rotates(folder, old):
    folder.mkdir()
    torch.save(net().state_dict(), folder / "model_enc_a.pth")
    for suffix in "b" if old else "ab":
        save(lone(folder), suffix)
    time.sleep(0.02)  # Times of files are coarse.
    rewrite(folder / "model_enc_a.pth", 5)
    cli("verify", folder, status=1)
    checkpoint = lone(folder)
    assert checkpoint.checkpoints == ["a", "b"]
    assert checkpoint.load("a") and values(checkpoint) == [5]
    assert save(checkpoint, "c") == []
    cli("verify", folder)
    assert save(checkpoint, "d") == ["a"] and len(names(folder)) == 3


def test_a_damaged_rewrite_is_neither_loaded_nor_taken_for_sound(folder):
    save(lone(folder), "a")
    rewrite(folder / "model_enc_a.pth", 5)
    damage(folder / "model_enc_a.pth")
    checkpoint = lone(folder)
    with pytest.raises(waypost.DamagedError, match="model_enc_a"):
        checkpoint.load("a")
    save(checkpoint, "b")
    assert checkpoint.checkpoints == ["b"]
    cli("verify", folder, status=1)


def test_a_rewrite_without_checksums_loads_with_a_warning(folder):
    save(checkpoint := lone(folder), "a")
    rewrite(folder / "model_enc_a.pth", 5, _use_new_zipfile_serialization=False)
    with pytest.warns(UserWarning, match="no checksums"):
        assert checkpoint.load("a") and values(checkpoint) == [5]


@pytest.mark.parametrize("old", [False, True])
def test_one_rewritten_file_of_several_loads_alone_or_as_advised(folder, old, caplog):
    write_old(folder, "a") if old else save(opened(folder), "a")
    save(opened(folder), "b")
    rewrite(folder / "model_enc_a.pth", 5)
    with pytest.raises(waypost.DamagedError, match="a new suffix"):
        opened(folder).load("a")
    assert old or "'a' in" in caplog.text
    checkpoint = lone(folder)
    assert checkpoint.load("a") and values(checkpoint) == [5]
    for source, target in zip(files("a"), files("edited"), strict=True):
        torch.save(torch.load(folder / source), folder / target)
    checkpoint = opened(folder)
    assert checkpoint.load("edited") and values(checkpoint) == [5, 0]


def test_without_its_optimizer_file_a_model_loads_as_advised(folder):
    save(lone(folder), "a", 1)
    checkpoint = Checkpoint(folder)
    checkpoint.add_model("enc", model := net(), sgd(model))
    with pytest.raises(FileNotFoundError, match="with no opt"):
        checkpoint.load("a")
    checkpoint = lone(folder)
    assert checkpoint.load("a") and values(checkpoint) == [1]


def test_an_old_checkpoint_stays_whole_after_some_of_its_models_have_gone_on(folder):
    write_old(folder, "z", "a")
    save(lone(folder), "b")
    checkpoint = opened(folder)
    assert checkpoint.load("a") and values(checkpoint) == [1, 1]


@pytest.mark.parametrize("old", [False, True])
def test_a_restart_finds_every_suffix_and_retires_the_oldest(folder, old):
    if old:
        write_old(folder, "step", "epoch", "best")
    for suffix in () if old else ("step", "epoch", "best"):
        save(opened(folder), suffix)
    checkpoint = opened(folder)
    assert checkpoint.checkpoints == ["step", "epoch", "best"]
    assert save(checkpoint, "a") == ["step"]
    assert save(opened(folder), "b") == ["epoch"]
    assert names(folder) == files("best", "a", "b")


@pytest.mark.parametrize("max_n", [1, 3])
def test_saving_a_suffix_again_replaces_it(folder, max_n):
    write_old(folder, "best")
    checkpoint = opened(folder, max_n)
    for value in range(1, 6):
        assert save(checkpoint, "best", value) == []
        assert value_of(torch.load(folder / "model_enc_best.pth")) == value
    assert checkpoint.checkpoints == ["best"] and names(folder) == files("best")


def test_loading_does_not_make_a_checkpoint_the_next_to_go(folder):
    write_old(folder, "a", "b", "c")
    checkpoint = opened(folder, scan=False)
    assert checkpoint.load("a") and checkpoint.load("b") and checkpoint.load("c")
    assert not (folder / ".waypost").exists()
    assert save(checkpoint, "d") == ["a"]


def test_only_what_is_tracked_is_deleted(folder):
    write_old(folder, "a", "b", "c", "d")
    checkpoint = opened(folder, max_n=2)
    found, paths = checkpoint.find("a")
    assert found and checkpoint.checkpoints == ["c", "d"]
    assert paths["enc"] == {kind: str(folder / f"{kind}_enc_a.pth") for kind in ("model", "opt")}
    assert save(checkpoint, "e") == ["c"]
    assert checkpoint.find("b", force=True)[0] and not checkpoint.find("z", force=True)[0]
    assert (checkpoint.checkpoints, checkpoint.max_n) == (["b", "d", "e"], 3)
    assert save(checkpoint, "f") == ["b"]
    assert checkpoint.clean(2) == ["d", "e"] and checkpoint.clean(0) == []
    assert checkpoint.clean(5) == ["f"] and len(checkpoint) == 0
    assert names(folder) == files("a")


@pytest.mark.parametrize("max_n", [0, -1])
def test_no_limit_keeps_all(folder, max_n):
    checkpoint = opened(folder, max_n)
    assert [save(checkpoint, suffix) for suffix in "abcd"] == [[]] * 4
    assert opened(folder, max_n).checkpoints == list("abcd")


@pytest.mark.parametrize("old", [False, True])
@pytest.mark.parametrize(
    ("file", "harm", "error"),
    [
        ("opt_enc_a.pth", os.remove, FileNotFoundError),
        ("opt_enc_a.pth", truncate, waypost.DamagedError),
        ("model_seg_head_a.pth", damage, waypost.DamagedError),
    ],
)
def test_a_load_that_fails_changes_no_model(folder, old, file, harm, error):
    write_old(folder, "z", "a") if old else save(opened(folder), "a", 1)
    harm(folder / file)
    checkpoint = opened(folder)
    with pytest.raises(error, match=file):
        checkpoint.load("a")
    assert values(checkpoint) == [0, 0]


def test_a_model_of_another_shape_changes_no_other(folder):
    save(opened(folder), "a", 1)
    checkpoint = opened(folder)
    checkpoint.models["seg_head"]["model"] = torch.nn.Linear(3, 3)
    with pytest.raises(waypost.MismatchError, match="shape"):
        checkpoint.load("a")
    assert values(checkpoint)[0] == 0


def test_wrapped_models_load_what_they_saved(folder):
    inner = net(1)
    checkpoint = Checkpoint(folder)
    checkpoint.add_model("outer", torch.nn.DataParallel(inner))
    checkpoint.add_model("nested", torch.nn.Sequential(torch.nn.DataParallel(inner)))
    checkpoint.checkpoint("a")
    torch.nn.init.zeros_(inner.weight)
    assert checkpoint.load("a") and value_of(inner) == 1


@pytest.mark.parametrize("suffix", ["a", "b"])
def test_a_failed_save_costs_nothing(folder, suffix):
    checkpoint = opened(folder, max_n=1)
    save(checkpoint, "a", 1)
    checkpoint.models["seg_head"]["opt"] = Stored({"bad": lambda: 0})
    with pytest.raises(TypeError, match="bad"):
        save(checkpoint, suffix, 2)
    assert checkpoint.checkpoints == ["a"] and names(folder) == files("a")
    checkpoint.models["seg_head"]["opt"] = Stored({"bad": Deadly()})
    assert_killed(lambda: save(checkpoint, suffix, 3))
    again = opened(folder, max_n=1)
    assert again.load("a") and values(again) == [1, 1]
    assert save(again, "c") == ["a"] and names(folder) == files("c")


def test_files_of_two_saves_never_load_as_one(folder, tmp_path):
    checkpoint = opened(folder)
    save(checkpoint, "a", 1)
    shutil.copy(folder / "model_enc_a.pth", tmp_path)
    save(checkpoint, "a", 2)
    shutil.copy(tmp_path / "model_enc_a.pth", folder)
    with pytest.raises(waypost.DamagedError, match="not the file that was saved"):
        checkpoint.load("a")
    shutil.rmtree(folder / ".waypost")
    with pytest.raises(waypost.DamagedError, match="different saves"):
        checkpoint.load("a")

    save(checkpoint, "b")
    fewer = Checkpoint(folder)
    fewer.add_model("enc", net())
    save(fewer, "b", 3)
    assert not checkpoint.load("b")


def test_a_kill_at_any_moment_leaves_whole_checkpoints(tmp_path):
    delays = random.Random(0)
    for trial in range(12):
        folder = tmp_path / str(trial)
        write_old(folder, "a", "b")
        checkpoint, (ready, tell) = opened(folder, max_n=2), os.pipe()

        def keep_saving(checkpoint=checkpoint, tell=tell):
            os.write(tell, b"!")
            for value in itertools.count(2):
                save(checkpoint, "bcc"[value % 3], value)

        kill_after(fork(keep_saving), ready, delays.uniform(0, 0.12))
        os.close(ready), os.close(tell)
        again = opened(folder, max_n=2)
        assert len(again) == 2
        for suffix in again.checkpoints:
            assert again.load(suffix) and len(set(values(again))) == 1
        save(again, "d")
        cli("verify", folder)


def test_two_objects_share_a_folder_and_its_suffixes(folder):
    pair = [Checkpoint(folder, 1), Checkpoint(folder, 1)]
    for checkpoint, name in zip(pair, "GD", strict=True):
        checkpoint.add_model(name, net())
    for suffix in "ab":
        assert [save(each, suffix, n) for n, each in enumerate(pair)] == [
            ["a"] * (suffix > "a")
        ] * 2
    assert names(folder) == ["model_D_b.pth", "model_G_b.pth"]
    assert pair[1].load("b") and values(pair[1]) == [1]


def test_models_that_are_not_added_are_neither_retired_nor_replaced(folder):
    for suffix in ("a", "best"):
        save(opened(folder), suffix, 1)
    fewer = Checkpoint(folder, max_n=1)
    fewer.add_model("enc", net())
    assert fewer.find("a")[0]
    with pytest.warns(UserWarning, match="'a' in .* also holds models"):
        assert save(fewer, "best", 2) == []
    assert save(fewer, "best", 3) == [] and save(fewer, "c") == ["best"]
    assert names(folder) == sorted([*files("a"), "model_enc_c.pth", "model_seg_head_best.pth"])
    head = Checkpoint(folder)
    head.add_model("seg_head", net())
    assert head.load("best") and values(head) == [1]
    cli("verify", folder)


def test_prune_refuses_to_apply_one_objects_limit_to_another(folder):
    for name, max_n in (("G", 3), ("D", 1)):
        checkpoint = Checkpoint(folder, max_n)
        checkpoint.add_model(name, net())
        for suffix in "abc":
            save(checkpoint, suffix)
    before = names(folder)
    cli("prune", folder, status=2)
    assert names(folder) == before and len(before) == 4


def test_processes_that_save_at_once_take_turns(folder):
    checkpoint = opened(folder, max_n=0)
    save(checkpoint, "first")
    checkpoint = pickle.loads(pickle.dumps(checkpoint))
    children = [fork(lambda p=p: [save(checkpoint, f"{p}{n}") for n in range(4)]) for p in "xy"]
    assert [exit_code(pid) for pid in children] == [0, 0]
    assert len(opened(folder, max_n=0)) == 9


def test_a_folder_of_a_run_is_refused(run, folder):
    with pytest.raises(ValueError, match="folder of a Waypost run"):
        save(opened(folder), "a")


def test_prune_retires_the_untracked_too(folder):
    write_old(folder, "a", "b", "c")
    save(opened(folder, max_n=2), "d")
    cli("prune", folder)
    assert names(folder) == files("c", "d")


@samples("multimodel")
def test_an_original_folder_reopens_and_goes_on(sample, folder):
    expected = copy_sample(sample, folder)
    ids = [each["id"] for each in expected["checkpoints"]]
    checkpoint = Checkpoint(folder, len(ids))
    checkpoint.add_model("enc", Stored(), Stored())
    checkpoint.add_model("seg_head", Stored())
    checkpoint.add_checkpoints()
    assert checkpoint.checkpoints == ids and ids[-1] == expected["latest"]
    assert not any(map(checkpoint.load, expected.get("incomplete", [])))
    assert checkpoint.load(expected["best"])
    want = torch.load(folder / f"model_enc_{expected['best']}.pth")
    assert_same(checkpoint.models["enc"]["model"].state, want)

    assert checkpoint.checkpoint("e020Xs0.950") == ids[:1]
    assert names(folder) == sorted(files(*ids[1:], "e020Xs0.950") + expected["other_files"])
    listing = cli_json("ls", folder)
    assert listing["best"] == listing["latest"] == "e020Xs0.950"
    cli("verify", folder, status=1 if expected.get("incomplete") else 0)


def test_the_remains_of_a_killed_retirement_are_no_checkpoint(folder):
    def opened(max_n):
        checkpoint = Checkpoint(folder, max_n)
        checkpoint.add_model("a", torch.nn.Linear(2, 2))
        checkpoint.add_checkpoints()
        return checkpoint

    first = opened(0)
    for suffix in ("e001", "e002", "e003"):
        first.checkpoint(suffix)
    groups = folder / ".waypost" / "groups"
    (groups / "e001").rename(groups / "..retired.00000000-1-1.waypost-txn")

    restarted = opened(2)
    assert restarted.checkpoints == ["e002", "e003"]
    assert not restarted.load("e001")
    assert restarted.checkpoint("e004") == ["e002"]
    assert names(folder) == ["model_a_e003.pth", "model_a_e004.pth"]


def test_a_group_that_lost_its_manifest_does_not_pass_for_the_newest(folder):
    checkpoint = Checkpoint(folder, 3)
    checkpoint.add_model("a", torch.nn.Linear(2, 2))
    for suffix in ("e1", "e2", "e3"):
        checkpoint.checkpoint(suffix)
    (folder / ".waypost" / "groups" / "e1").unlink()

    checkpoint.max_n = 2
    checkpoint.add_checkpoints()
    assert checkpoint.checkpoint("e4") == ["e2"]
    assert names(folder) == ["model_a_e1.pth", "model_a_e3.pth", "model_a_e4.pth"]
    assert checkpoint.load("e1") and "DAMAGED" not in cli("verify", folder).stdout


def test_a_run_resumes_from_a_group_by_its_listed_path(tmp_path, folder):
    saved, restored = torch.nn.Linear(2, 2), torch.nn.Linear(2, 2)
    checkpoint = Checkpoint(folder)
    checkpoint.add_model("a", saved)
    checkpoint.checkpoint("e7")
    with waypost.Run(tmp_path / "next") as run:
        run.track(model_a=restored)
        assert run.resume(waypost.open(folder).latest, skip=["rng"]).step == 7
    assert torch.equal(restored.weight, saved.weight)


def test_groups_that_lost_their_manifests_are_resumed_and_rotate_as_before(folder):
    checkpoint = Checkpoint(folder, 2)
    checkpoint.add_model("a", torch.nn.Linear(2, 2))
    for suffix in ("b", "a"):
        checkpoint.checkpoint(suffix)
    shutil.rmtree(folder / ".waypost" / "groups")

    restarted = Checkpoint(folder, 2)
    restarted.add_model("a", torch.nn.Linear(2, 2))
    restarted.add_checkpoints()
    assert restarted.checkpoints == ["b", "a"] and restarted.load("a")
    assert restarted.checkpoint("c") == ["b"]
