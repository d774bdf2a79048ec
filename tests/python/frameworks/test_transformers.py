"""SealCheckpoints and latest_checkpoint under the real Trainer."""

import errno
import shutil
import signal
import time
from pathlib import Path

import pytest

import waypost
from support import assert_same, cli, cli_json, damage, flip
from support.faults import RENAMES, Ext4Image, in_child, refuse
from support.hugging_face import (
    RANKED,
    GPT2LMHeadModel,
    On,
    die,
    die_in_the_optimizers_file,
    killed,
    latest,
    latest_checkpoint,
    loadable_rng_state,
    make,
    needs_stop_saves,
    on_two_ranks,
    preempt,
    rows,
    steps,
    train,
)

pytestmark = pytest.mark.usefixtures("one_thread")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"save_total_limit": 1},
        {"save_total_limit": 2, "save_strategy": "epoch"},
        {"save_total_limit": 2, **RANKED},
        {"save_total_limit": 3, **RANKED},
        {"save_total_limit": 4, **RANKED},
        {"save_total_limit": 2, **RANKED, "greater_is_better": True},
        {"save_total_limit": 2, **RANKED, "load_best_model_at_end": False, "eval_steps": 3},
    ],
)
def test_it_keeps_what_the_trainer_alone_would_keep(tmp_path, options):
    ours = train(tmp_path / "ours", **options)
    stock = train(tmp_path / "stock", seal=False, **options)
    assert steps(tmp_path / "ours") == steps(tmp_path / "stock")
    assert_same(ours.model.state_dict(), stock.model.state_dict())
    assert ours.args.save_total_limit == options.get("save_total_limit")
    assert latest(tmp_path / "ours") == 10


def test_the_command_line_lists_checks_and_prunes_them(folder):
    train(folder, save_total_limit=1, **RANKED)
    listing = cli_json("ls", folder)
    assert (listing["best"], listing["latest"]) == ("checkpoint-4", "checkpoint-10")
    assert [row["metrics"]["eval_score"] for row in listing["checkpoints"]] == [1.0, 2.0]
    cli("prune", folder)
    assert steps(folder) == [4, 10]
    cli("verify", folder)
    GPT2LMHeadModel.from_pretrained(folder / "checkpoint-4")
    weights = folder / "checkpoint-4" / "model.safetensors"
    flip(weights, weights.stat().st_size - 1)
    for checked in (folder, folder / "checkpoint-4"):
        assert "model.safetensors" in cli("verify", checked, status=1).stdout


@pytest.mark.parametrize(
    ("event", "action", "by"),
    [
        ("on_step_end", die_in_the_optimizers_file, signal.SIGXFSZ),
        ("on_save", die, signal.SIGKILL),
    ],
    ids=["while writing", "before the seal"],
)
def test_a_trainer_killed_in_mid_save_resumes_exactly(folder, whole, event, action, by):
    killed(lambda: train(folder, On(event, 6, action), save_total_limit=1), by)
    assert (folder / "checkpoint-6" / "model.safetensors").exists()
    assert rows(folder, status=1) == {4: "ok", 6: "damaged"}
    for checked in (folder, folder / "checkpoint-6"):
        assert "checkpoint-6" in cli("verify", checked, status=1).stdout
    with pytest.warns(UserWarning, match="passing over:\n  checkpoint-6"):
        checkpoint = latest_checkpoint(folder)
    assert Path(checkpoint).name == "checkpoint-4"
    resumed = train(folder, resume=checkpoint, save_total_limit=1)
    assert_same(resumed.model.state_dict(), whole)
    assert rows(folder) == {10: "ok"}


def test_a_kill_in_the_first_save_starts_over_with_a_warning(folder):
    assert latest_checkpoint(folder) is None
    killed(lambda: train(folder, On("on_save", 2, die)))
    with pytest.warns(UserWarning, match="starting from the beginning"):
        assert latest_checkpoint(folder) is None


def test_a_power_cut_keeps_the_last_sealed_save(tmp_path):
    disk = Ext4Image(tmp_path)
    folder = disk.root / "run"
    try:
        cut = On("on_save", 6, lambda: (disk.cut_power(), die()))
        killed(lambda: train(folder, cut, save_total_limit=1))
        disk.reboot()
        shutil.rmtree(folder / "checkpoint-6", ignore_errors=True)
        assert latest(folder) == 4
    finally:
        disk.remove()


def test_nothing_is_rotated_when_the_seal_fails(folder):
    def job():
        fail = On("on_save", 6, lambda: refuse(RENAMES, errno.EIO))
        with pytest.raises(OSError, match="Input/output"):
            train(folder, fail, save_total_limit=1)

    in_child(job)
    assert steps(folder) == [4, 6]


def test_the_limit_outlives_a_failed_training(folder):
    trainer = make(folder, crash := On("on_step_end", 5, lambda: 1 / 0), save_total_limit=2)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    trainer.remove_callback(crash)
    trainer.args.restore_callback_states_from_checkpoint = True  # Makes a new callback.
    with loadable_rng_state():
        trainer.train(resume_from_checkpoint=latest_checkpoint(folder))
    assert (steps(folder), trainer.args.save_total_limit) == ([8, 10], 2)


def test_damage_to_any_file_causes_a_fallback_and_never_a_fresh_start(folder):
    train(folder, max_steps=4)
    for file in sorted((folder / "checkpoint-4").glob("[!.]*")):
        middle = file.stat().st_size // 2
        flip(file, middle)
        with pytest.warns(UserWarning, match="checkpoint-4"):
            assert latest(folder) == 2
        flip(file, middle)
    assert latest(folder) == 4
    for step in (2, 4):
        (folder / f"checkpoint-{step}" / "optimizer.pt").unlink()
    with pytest.raises(waypost.DamagedError, match="optimizer.pt"):
        latest_checkpoint(folder)


def test_a_damaged_best_is_not_loaded_silently_when_training_ends(tmp_path):
    def train_and_change(name):
        file = tmp_path / name / "checkpoint-4" / name
        change = On("on_step_end", 5, lambda: flip(file, file.stat().st_size - 4))
        train(tmp_path / name, change, max_steps=6, **RANKED)

    with pytest.raises(waypost.DamagedError, match="checkpoint-4.*model.safetensors"):
        train_and_change("model.safetensors")
    assert latest(tmp_path / "model.safetensors") == 6
    train_and_change("optimizer.pt")  # That one is not loaded.


def test_a_damaged_seal_is_damage_to_every_tool(folder):
    train(folder, max_steps=4)
    flip(folder / "checkpoint-4" / ".waypost-record", 20)
    assert rows(folder, status=1) == {2: "ok", 4: "damaged"}
    for checked in (folder, folder / "checkpoint-4"):
        assert "record is unreadable" in cli("verify", checked, status=1).stdout
    with pytest.warns(UserWarning, match="checkpoint-4: its record is unreadable"):
        assert latest(folder) == 2
    (folder / "checkpoint-4" / ".waypost-record").unlink()
    for checked in (folder, folder / "checkpoint-4", f"{folder}/checkpoint-4/"):
        assert "seal is missing" in cli("verify", checked, status=1).stdout
    (folder / "checkpoint-4" / ".waypost-record").mkdir()
    assert rows(folder, status=1) == {2: "ok", 4: "damaged"}
    with pytest.warns(UserWarning, match="checkpoint-4: its seal is missing"):
        assert latest(folder) == 2


@pytest.mark.parametrize("jit", [False, pytest.param(True, marks=needs_stop_saves)])
def test_a_folder_that_another_program_touches_is_not_sealed_again(folder, jit):
    def touch():
        weights = folder / "checkpoint-2" / "model.safetensors"
        flip(weights, weights.stat().st_size - 1)
        (folder / "checkpoint-2" / "trainer_state.json").touch()

    options = {"enable_jit_checkpoint": True} if jit else {}
    train(folder, On("on_train_end", 6, touch), max_steps=6, **options)
    assert latest(folder) == 6
    cli("verify", folder / "checkpoint-2", status=1)


def test_a_damaged_survivor_fills_no_slot(folder):
    train(folder, max_steps=4, save_total_limit=2)
    weights = folder / "checkpoint-4" / "model.safetensors"
    flip(weights, weights.stat().st_size - 4)
    with pytest.warns(UserWarning, match="checkpoint-4' is damaged"):
        train(folder, resume=folder / "checkpoint-4", save_total_limit=2, max_steps=6)
    assert steps(folder) == [2, 4, 6]


def test_folders_from_before_are_resumed_and_never_deleted(folder, whole):
    killed(lambda: train(folder, On("on_step_end", 7, die), seal=False))
    damage(folder / "checkpoint-6" / "optimizer.pt")
    before = {path: path.read_bytes() for path in folder.glob("checkpoint-[24]/*")}
    with pytest.warns(UserWarning) as caught:
        checkpoint = latest_checkpoint(folder)
    assert "checkpoint-6" in str(caught[0].message)
    assert "checkpoint-4' has no seal" in str(caught[1].message)
    resumed = train(folder, resume=checkpoint, save_total_limit=1)
    assert_same(resumed.model.state_dict(), whole)
    assert rows(folder) == {2: "ok", 4: "ok", 10: "ok"}
    assert latest(folder) == 10
    cli("verify", folder / "checkpoint-2")
    assert before and all(path.read_bytes() == data for path, data in before.items())


def test_a_torn_folder_from_before_is_an_error(folder):
    train(folder, max_steps=2, seal=False)
    (folder / "checkpoint-2" / "trainer_state.json").unlink()
    with pytest.raises(waypost.DamagedError, match="trainer_state.json"):
        latest_checkpoint(folder)


def test_progress_made_without_the_callback_counts(folder):
    train(folder, max_steps=2)
    train(folder, resume=latest_checkpoint(folder), max_steps=4, seal=False)
    with pytest.warns(UserWarning, match="has no seal"):
        assert latest(folder) == 4
    assert cli_json("ls", folder)["latest"] == "checkpoint-4"


def test_a_rewind_leaves_later_steps_behind_and_deletes_none(folder):
    train(folder, save_total_limit=3)
    train(folder, resume=folder / "checkpoint-6", max_steps=7, save_total_limit=1)
    assert rows(folder) == {7: "ok", 8: "abandoned", 10: "abandoned"}
    assert latest(folder) == 7


def test_a_new_run_beside_older_folders_resumes_from_its_own(folder):
    train(folder, save_total_limit=1, seal=False)
    train(folder, max_steps=2)
    with pytest.warns(UserWarning, match="checkpoint-10: it has no seal"):
        assert latest(folder) == 2


def test_subfolders_are_sealed_and_a_copy_resumes(tmp_path, folder):
    def add_a_shard():
        (folder / "checkpoint-2" / "shards").mkdir()
        (folder / "checkpoint-2" / "shards" / ".metadata").write_text("index")

    train(folder, On("on_save", 2, add_a_shard), max_steps=2)
    copy = shutil.copytree(folder / "checkpoint-2", tmp_path / "new" / "checkpoint-2")
    assert latest(copy.parent) == 2
    flip(copy / "shards" / ".metadata", 0)
    with pytest.raises(waypost.DamagedError, match="shards/.metadata"):
        latest_checkpoint(copy.parent)


@needs_stop_saves
@pytest.mark.parametrize("save_steps", [2, 100])
def test_a_save_on_sigterm_is_sealed(folder, save_steps):
    def job():
        stop = On("on_step_end", 3, lambda: preempt(trainer))
        trainer = make(folder, stop, enable_jit_checkpoint=True, save_steps=save_steps)
        trainer.train()

    in_child(job)
    listing = cli_json("ls", folder)["checkpoints"]
    assert 3 in steps(folder) and all(row["kept_for"] != ["no seal"] for row in listing)
    assert latest(folder) == steps(folder)[-1]


@needs_stop_saves
def test_a_kill_while_a_save_on_sigterm_writes_over_the_newest_leaves_another(folder):
    def job():
        def preempt():
            (jit,) = [each for each in trainer.callback_handler.callbacks if "JIT" in str(each)]
            jit.jit_manager.is_checkpoint_requested = True
            die_in_the_optimizers_file()

        trainer = make(folder, enable_jit_checkpoint=True, save_total_limit=1)
        trainer.add_callback(On("on_save", 4, preempt))
        trainer.train()

    killed(job, signal.SIGXFSZ)
    with pytest.warns(UserWarning, match="passing over:\n  checkpoint-4"):
        assert latest(folder) == 2


def test_the_seal_waits_for_the_files_of_every_rank(folder):
    def rank(number):
        slow = On("on_step_end", 4, lambda: time.sleep(number * 0.5))
        trainer = train(folder, slow, max_steps=4, save_total_limit=1, ddp_backend="gloo")
        assert (trainer.args.world_size, latest(folder)) == (2, 4)

    on_two_ranks(rank)
    (row,) = cli_json("ls", folder)["checkpoints"]
    assert {"checkpoint-4/rng_state_0.pth", "checkpoint-4/rng_state_1.pth"} < set(row["files"])


def test_the_wrong_folder_is_refused(tmp_path, run, folder):
    run.save(1).wait()
    for use in (latest_checkpoint, train):
        with pytest.raises(ValueError, match="Waypost"):
            use(folder)
    train(tmp_path / "out", max_steps=2)
    with pytest.raises(ValueError, match="pass the output_dir"):
        latest_checkpoint(tmp_path / "out" / "checkpoint-2")
