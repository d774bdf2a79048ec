"""waypost.transformers.attach under the real Trainer."""

import errno
import fcntl
import functools
import importlib
import json
import os
import runpy
import shutil
import signal
import struct
import sys
import time
from pathlib import Path

import pytest
import torch

import waypost
from support import ROOT, assert_same, cli, cli_json, flip, names
from support.faults import Ext4Image, in_child
from support.hugging_face import (
    RANKED,
    GPT2LMHeadModel,
    On,
    SealCheckpoints,
    Trainer,
    TrainerCallback,
    die,
    die_in_the_optimizers_file,
    gpt2,
    killed,
    latest,
    make,
    needs_stop_saves,
    on_two_ranks,
    preempt,
    rows,
)
from support.manual import blocks
from waypost.transformers import _internals, _readers, attach

pytestmark = pytest.mark.usefixtures("one_thread")


def attached(folder, *callbacks, wait=None, **options):
    return attach(make(folder, *callbacks, seal=False, **options), wait=wait)


def train(folder, *callbacks, resume=True, **options):
    trainer = attached(folder, *callbacks, **options)
    trainer.train(resume_from_checkpoint=resume)
    return trainer


def stock(folder, *callbacks, resume=None, **options):
    trainer = make(folder, *callbacks, seal=False, **options)
    with _internals.loadable_rng_state():
        trainer.train(resume_from_checkpoint=resume)
    return trainer


def steps(folder):
    """Passes over the hidden folder that is there during training."""
    return sorted(int(each.name.rpartition("-")[2]) for each in folder.glob("checkpoint-*"))


def waits(trainer):
    return _readers.may_be_used_at_once(trainer, [])


def contents(output_dir):
    """Every file of every checkpoint, as the usual libraries read it."""
    from safetensors.torch import load_file

    def read(file):
        if file.suffix == ".safetensors":
            return dict(sorted(load_file(file).items()))
        if file.name == "training_args.bin":
            return torch.load(file, weights_only=False).save_total_limit
        if file.suffix in (".pt", ".pth", ".bin"):
            return torch.load(file, weights_only=file.name == "optimizer.pt")
        lines = file.read_text().replace(str(output_dir), "").splitlines()
        return [each for each in lines if "runtime" not in each and "second" not in each]

    files = [each for each in sorted(output_dir.glob("checkpoint-*/**/[!.]*")) if each.is_file()]
    return {str(each.relative_to(output_dir)): read(each) for each in files}


def is_ours(file):
    """Whether Waypost wrote the file, and so checksummed it on the way."""
    return b"waypost" in Path(file).read_bytes()


def lora():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=2, lora_dropout=0.1, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"
    )
    return peft.get_peft_model(gpt2(), config)


def wide():
    return gpt2(width=32)


def sharded():
    model = gpt2()
    model.save_pretrained = functools.partial(model.save_pretrained, max_shard_size=1500)
    return model


class Bare(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Embedding(16, 16)

    def forward(self, input_ids, labels):
        logits = torch.nn.functional.dropout(self.table(input_ids), 0.1, self.training)
        return {"loss": torch.nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())}


@pytest.mark.parametrize("wait", [None, True])
@pytest.mark.parametrize(
    "options",
    [
        {"max_steps": 4},
        {"save_total_limit": 2, "save_strategy": "epoch"},
        {"save_total_limit": 2, **RANKED},
        {"save_total_limit": 3, **RANKED, "model": sharded},
        {"save_total_limit": 2, **RANKED, "model": lora},
        {"save_total_limit": 2, **RANKED, "load_best_model_at_end": False, "eval_steps": 3},
        {"max_steps": 2, "model": Bare},
        {"max_steps": 2, "save_only_model": True},
    ],
    ids=["all", "epochs", "best", "shards", "lora", "between", "bare", "weights"],
)
def test_the_folders_are_those_of_the_stock_trainer(tmp_path, options, wait):
    ours = train(tmp_path / "ours", wait=wait, **options)
    theirs = stock(tmp_path / "stock", **options)
    assert_same(contents(tmp_path / "ours"), contents(tmp_path / "stock"))
    assert_same(ours.model.state_dict(), theirs.model.state_dict())
    assert ours.args.save_total_limit == options.get("save_total_limit")
    assert sorted(os.listdir(tmp_path / "ours")) == [".waypost", *names(tmp_path / "stock")]
    large = [*tmp_path.glob("ours/*/*.safetensors"), *tmp_path.glob("ours/*/optimizer.pt")]
    assert large and all(map(is_ours, large))
    cli("verify", tmp_path / "ours")


@pytest.mark.parametrize("model", [gpt2, sharded, lora])
def test_stock_code_loads_and_resumes_them(tmp_path, model):
    whole = stock(tmp_path / "whole", model=model, save_strategy="no").model.state_dict()
    crash = On("on_step_end", 7, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "run", crash, model=model)
    if model is not lora:
        GPT2LMHeadModel.from_pretrained(tmp_path / "run" / "checkpoint-6")
    assert_same(stock(tmp_path / "run", model=model, resume=True).model.state_dict(), whole)


def test_training_goes_on_while_a_save_is_unfinished(folder, whole):
    """The save of step 4 cannot retire that of step 2 while the metadata lock is taken."""
    seen, locks = [], []

    def take_lock():
        trainer.waypost_hooks._saves.finish()
        locks.append(open(folder / ".waypost" / "locks", "r+"))  # noqa: SIM115
        fcntl.fcntl(locks[0], fcntl.F_OFD_SETLKW, struct.pack("hhqqq", fcntl.F_WRLCK, 0, 1, 1, 0))

    def look():
        seen.append(2 in steps(folder))
        locks[0].close()

    events = On("on_step_end", 4, take_lock), On("on_step_end", 5, look)
    trainer = attached(folder, *events, save_total_limit=1)
    trainer.train()
    assert_same(trainer.model.state_dict(), whole)
    assert (seen, steps(folder)) == ([True], [10])


@pytest.mark.parametrize("wait", [None, True])
def test_a_kill_in_mid_save_leaves_no_torn_folder_and_resumes_exactly(tmp_path, folder, wait):
    options = {"model": wide, "save_total_limit": 1}
    if wait:
        cut = On("on_step_end", 6, cut_off_the_optimizers_file)
        killed(lambda: train(folder, cut, wait=True, **options), signal.SIGXFSZ)
        assert steps(folder) == [4] and list(folder.glob(".saving*/*/*/.optimizer.pt*"))
    else:  # The save of step 6 has just returned.
        killed(lambda: train(folder, On("on_step_begin", 6, die), **options))
    assert set(rows(folder).values()) == {"ok"} and latest(folder) >= 4
    whole = stock(tmp_path / "whole", save_strategy="no", **options).model.state_dict()
    assert_same(train(folder, **options).model.state_dict(), whole)
    assert sorted(os.listdir(folder)) == [".waypost", "checkpoint-10"]


def cut_off_the_optimizers_file():
    """With the wide model, every other file is smaller."""
    die_in_the_optimizers_file(limit_bytes=90_000)


def await_step(folder, step):
    """Waits until that is the only checkpoint."""
    while steps(folder) != [step]:
        time.sleep(0.01)


def test_a_power_cut_keeps_the_last_published_save(tmp_path, whole):
    disk = Ext4Image(tmp_path)
    folder = disk.root / "run"
    try:
        cut = On("on_step_end", 7, lambda: (await_step(folder, 6), disk.cut_power(), die()))
        killed(lambda: train(folder, cut, save_total_limit=1))
        disk.reboot()
        assert latest(folder) == 6
        assert_same(train(folder, save_total_limit=1).model.state_dict(), whole)
    finally:
        disk.remove()


@pytest.mark.parametrize("failing_step", [6, 10])
def test_a_failed_background_save_ends_training_and_retires_nothing(folder, failing_step):
    def fill_the_disk():
        await_step(folder, failing_step - 2)
        cut_off_the_optimizers_file()
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)

    def job():
        with pytest.raises(OSError, match=f"step {failing_step} was not saved") as caught:
            fail = On("on_step_end", failing_step, fill_the_disk)
            train(folder, fail, model=wide, save_total_limit=1)
        assert caught.value.errno == errno.EFBIG

    in_child(job)
    assert sorted(os.listdir(folder)) == [".waypost", f"checkpoint-{failing_step - 2}"]


def test_resuming_passes_over_damage_and_replaces_that_folder(folder, whole):
    with pytest.raises(ZeroDivisionError):
        train(folder, On("on_step_end", 7, lambda: 1 / 0))
    weights = folder / "checkpoint-6" / "model.safetensors"
    flip(weights, weights.stat().st_size - 1)
    (folder / "checkpoint-6" / "notes.txt").write_text("mine")
    with pytest.warns(UserWarning, match="passing over:\n  checkpoint-6"):
        assert_same(train(folder).model.state_dict(), whole)
    assert rows(folder) == dict.fromkeys([2, 4, 6, 8, 10], "ok")
    assert (folder / "checkpoint-6" / "notes.txt").read_text() == "mine"
    cli("verify", folder)


def test_a_damaged_checkpoint_that_is_named_is_resumed_with_a_warning(folder):
    train(folder, max_steps=2)
    weights = folder / "checkpoint-2" / "model.safetensors"
    flip(weights, weights.stat().st_size - 4)
    with pytest.raises(waypost.DamagedError, match="pass its path"):
        train(folder, max_steps=4)
    with pytest.warns(UserWarning, match="checkpoint-2', which is damaged"):
        train(folder, max_steps=4, resume=str(weights.parent))
    assert latest(folder) == 4


def test_a_damaged_best_is_not_loaded_silently(folder):
    def change():
        weights = folder / "checkpoint-4" / "model.safetensors"
        flip(weights, weights.stat().st_size - 4)

    with pytest.raises(waypost.DamagedError, match="checkpoint-4.*model.safetensors"):
        train(folder, On("on_step_end", 7, change), max_steps=7, **RANKED)


def test_a_callback_finds_the_checkpoint_and_may_change_it(folder):
    class Reader(TrainerCallback):
        def on_save(self, args, state, control, **_):
            checkpoint = folder / f"checkpoint-{state.global_step}"
            GPT2LMHeadModel.from_pretrained(checkpoint)
            (checkpoint / "optimizer.pt").unlink()
            (checkpoint / "extra.txt").write_text("added")

    trainer = attached(folder, max_steps=4, save_total_limit=1)
    trainer.add_callback(Reader())
    trainer.train()
    assert rows(folder) == {4: "ok"}
    flip(folder / "checkpoint-4" / "extra.txt", 0)
    assert "extra.txt" in cli("verify", folder, status=1).stdout


def test_the_end_of_training_finds_the_last_checkpoint(folder):
    seen = []
    train(folder, On("on_train_end", 4, lambda: seen.append(steps(folder))), max_steps=4)
    assert seen == [[2, 4]]


def test_a_push_to_the_hub_gets_the_published_folder(folder):
    pushed = []
    trainer = attached(folder, max_steps=4, wait=False)
    trainer.args.push_to_hub = True  # Set late, since the constructor would create a repository.
    trainer._push_from_checkpoint = lambda path: pushed.append((path, bool(waypost.verify(path))))
    trainer.push_in_progress = None
    trainer.train()
    assert pushed == [(str(folder / f"checkpoint-{step}"), True) for step in (2, 4)]


class WritesFirst(Trainer):
    def _save_checkpoint(self, model, *args, **kwargs):
        checkpoint = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        checkpoint.mkdir(exist_ok=True)
        (checkpoint / "extra.txt").write_text("first")
        super()._save_checkpoint(model, *args, **kwargs)


class ReadsAfterwards(Trainer):
    def _save_checkpoint(self, model, *args, **kwargs):
        super()._save_checkpoint(model, *args, **kwargs)
        checkpoint = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        shutil.copy(checkpoint / "model.safetensors", checkpoint / "copy.safetensors")


class RenamesWeights(Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        Path(output_dir, "model.safetensors").rename(Path(output_dir, "other.safetensors"))


def seq2seq(model, args, **options):
    from transformers import Seq2SeqTrainer

    args.generation_config, args.predict_with_generate = None, False
    return Seq2SeqTrainer(model, args, **options)


@pytest.mark.parametrize(
    ("kind", "must_wait"),
    [(seq2seq, False), (WritesFirst, False), (ReadsAfterwards, True), (RenamesWeights, True)],
)
def test_subclasses_get_their_usual_folders(tmp_path, kind, must_wait):
    options = {"kind": kind, "max_steps": 4, "save_total_limit": 1}
    ours, theirs = train(tmp_path / "ours", **options), stock(tmp_path / "stock", **options)
    assert_same(contents(tmp_path / "ours"), contents(tmp_path / "stock"))
    assert isinstance(ours, type(theirs)) and type(ours).__name__ == type(theirs).__name__
    assert waits(ours) == must_wait
    (row,) = cli_json("ls", tmp_path / "ours")["checkpoints"]
    assert set(contents(tmp_path / "ours")) <= set(row["files"])
    cli("verify", tmp_path / "ours")


def test_a_logger_that_uploads_no_checkpoint_holds_nothing_up(folder):
    from transformers.integrations import MLflowCallback, WandbCallback

    for kind in (MLflowCallback, WandbCallback):
        switch = _internals.UPLOAD_SWITCHES[kind.__name__]
        assert switch in kind.on_save.__code__.co_names
        trainer = attached(folder, logger := kind.__new__(kind))
        vars(logger).update({switch: False, "_auto_end_run": False})  # The last is for __del__.
        assert not waits(trainer)
        setattr(logger, switch, True)
        assert waits(trainer)


class SavesByItself(Trainer):
    def _save_checkpoint(self, *args, **kwargs):
        Trainer._save_checkpoint(self, *args, **kwargs)


@pytest.mark.parametrize(
    ("options", "versions", "cause"),
    [
        ({}, ((3, 0), (4, 0)), r"Transformers \d"),
        ({"save_on_each_node": True}, None, "save_on_each_node"),
        ({"kind": SavesByItself}, None, "a subclass"),
    ],
)
def test_what_is_unknown_is_sealed_with_a_warning(
    folder, whole, monkeypatch, options, versions, cause
):
    monkeypatch.setattr(_internals, "KNOWN_VERSIONS", versions or _internals.KNOWN_VERSIONS)
    for max_steps in (4, 6):
        with pytest.warns(UserWarning, match=f"background with {cause}"):
            trainer = train(folder, max_steps=max_steps, save_total_limit=2, **options)
    assert rows(folder) == {4: "ok", 6: "ok"} and trainer.args.save_total_limit == 2
    assert not is_ours(folder / "checkpoint-6" / "optimizer.pt")
    assert latest(folder) == 6


def test_it_takes_over_from_the_sealing_callback_and_leaves_the_trainer_as_it_was(folder, whole):
    killed(lambda: make(folder, On("on_step_end", 5, die), save_total_limit=1).train())
    trainer = attach(attached(folder, SealCheckpoints(), save_total_limit=1))
    callbacks, save = set(trainer.callback_handler.callbacks), torch.save
    trainer.train(resume_from_checkpoint=True)
    assert_same(trainer.model.state_dict(), whole)
    assert rows(folder) == {10: "ok"}
    assert (set(trainer.callback_handler.callbacks), torch.save) == (callbacks, save)
    trainer.save_model(str(folder / "final"))
    GPT2LMHeadModel.from_pretrained(folder / "final")


@needs_stop_saves
@pytest.mark.parametrize(("event", "step"), [("on_step_begin", 2), ("on_step_end", 4)])
def test_the_save_on_sigterm_comes_at_the_end_of_a_step(folder, whole, event, step):
    def job():
        stop = On(event, step, lambda: preempt(trainer))
        trainer = attached(folder, stop, enable_jit_checkpoint=True, save_total_limit=1)
        trainer.train()
        assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    in_child(job)
    assert steps(folder) in ([step + 1], [step]) and rows(folder) == {steps(folder)[0]: "ok"}
    assert_same(train(folder).model.state_dict(), whole)


@needs_stop_saves
@pytest.mark.parametrize(
    ("step", "options"),
    [
        (3, {"eval_strategy": "steps", "eval_steps": 3}),
        (3, {"eval_strategy": "epoch", "save_strategy": "epoch"}),
        (4, {"eval_strategy": "epoch", "save_strategy": "epoch"}),
        (4, {"eval_strategy": "epoch", "save_steps": 100}),
    ],
)
def test_the_save_on_sigterm_leaves_the_evaluations_as_they_would_be(tmp_path, step, options):
    def job():
        stop = On("on_step_begin", step - 1, lambda: preempt(trainer))
        trainer = attached(tmp_path / "run", stop, enable_jit_checkpoint=True, **options)
        assert trainer.train().global_step == step

    in_child(job)
    ours, theirs = train(tmp_path / "run", **options), stock(tmp_path / "stock", **options)
    assert_same(ours.model.state_dict(), theirs.model.state_dict())
    scored = [
        [line["step"] for line in each.state.log_history if "eval_score" in line]
        for each in (ours, theirs)
    ]
    assert scored[0] == scored[1]


class SavesOnEveryRank(Trainer):
    def save_model(self, output_dir=None, _internal_call=False):
        os.makedirs(output_dir, exist_ok=True)
        self.model.save_pretrained(output_dir)


def test_every_rank_may_write_the_weights(folder):
    options = {"kind": SavesOnEveryRank, "model": lora, "ddp_backend": "gloo", "max_steps": 4}
    on_two_ranks(lambda _: train(folder, **options))
    assert rows(folder) == {2: "ok", 4: "ok"}
    cli("verify", folder)


def test_a_step_that_is_saved_again_keeps_added_files_and_no_old_state(folder):
    train(folder, kind=WritesFirst, max_steps=2)
    train(folder, kind=WritesFirst, max_steps=2, resume=None, save_only_model=True, model=sharded)
    files = names(folder / "checkpoint-2")
    assert "extra.txt" in files and not {"optimizer.pt", "model.safetensors"} & {*files}
    cli("verify", folder)


def test_a_callback_that_is_added_during_training_may_change_the_files(folder):
    def edit():
        with (folder / "checkpoint-2" / "config.json").open("a") as file:
            file.write("\n")

    add = On("on_step_begin", 1, lambda: trainer.add_callback(On("on_save", 2, edit)))
    trainer = attached(folder, add, max_steps=2)
    trainer.train()
    cli("verify", folder)


def test_a_subclass_that_loads_the_best_by_itself_finds_it(folder):
    class Loads(Trainer):
        def _load_best_model(self):
            self.model = GPT2LMHeadModel.from_pretrained(self.state.best_model_checkpoint)

    assert not waits(train(folder, kind=Loads, max_steps=4, **RANKED))


def test_a_model_that_reads_its_saved_weights_finds_them(folder):
    class Checks(GPT2LMHeadModel):
        def save_pretrained(self, path, **options):
            super().save_pretrained(path, **options)
            assert Path(path, "model.safetensors").stat().st_size

    assert waits(train(folder, model=lambda: Checks(gpt2().config), max_steps=2))


@pytest.mark.parametrize("stop", ["kill", pytest.param("sigterm", marks=needs_stop_saves)])
def test_two_ranks_resume_exactly(tmp_path, stop):
    options = {"ddp_backend": "gloo", "save_total_limit": 2, **RANKED}
    folder = tmp_path / "run"

    def first(rank):
        def end():
            while 4 not in steps(folder):
                time.sleep(0.01)
            die()

        slow = On("on_step_end", 4, lambda: time.sleep(rank * 0.3))
        if stop == "kill":
            train(folder, slow, On("on_step_end", 5, end), **options)
        else:  # Only one rank is told.
            tell = On("on_step_begin", 4, lambda: rank and preempt(trainer))
            trainer = attached(folder, slow, tell, enable_jit_checkpoint=True, **options)
            assert trainer.train().global_step == 5

    def second(rank):
        # Older Trainers load the optimizer to "cpu:0", which torch does not know.
        torch.serialization.register_package(
            99, lambda _: None, lambda storage, place: storage if place == "cpu:0" else None
        )
        resumed = train(folder, **options)
        assert Path(resumed.state.best_model_checkpoint) == folder / "checkpoint-4"
        theirs = make(tmp_path / "stock", seal=False, **options)
        theirs.train()
        assert_same(resumed.model.state_dict(), theirs.model.state_dict())

    on_two_ranks(first, -signal.SIGKILL if stop == "kill" else 0)
    assert latest(folder) == (4 if stop == "kill" else 5)
    on_two_ranks(second)
    ours, theirs = contents(folder), contents(tmp_path / "stock")
    assert ours.keys() == theirs.keys()
    for name in ("model.safetensors", "optimizer.pt", "rng_state_1.pth"):
        assert_same(ours[f"checkpoint-10/{name}"], theirs[f"checkpoint-10/{name}"])
    state = json.loads((folder / "checkpoint-4" / "trainer_state.json").read_text())
    assert state["best_model_checkpoint"] == str(folder / "checkpoint-4")


def test_a_second_trainer_in_the_folder_is_refused(folder):
    def second():
        with pytest.raises(waypost.BusyError):
            train(folder)

    train(folder, On("on_step_end", 1, second), max_steps=2)
    assert rows(folder) == {2: "ok"}


def test_bad_arguments_are_refused(folder):
    with pytest.raises(TypeError, match="takes a Trainer"):
        attach(gpt2())
    with pytest.raises(TypeError, match="wait must be"):
        attached(folder, wait="yes")


def test_the_private_names_that_attach_uses_are_still_there():
    """If this fails, Transformers or PEFT has changed: mend waypost/transformers/_internals.py."""
    pytest.importorskip("peft")
    methods = {*_internals.SAVING_METHODS, "_get_output_dir", "_push_from_checkpoint"}
    methods |= {"_load_best_model", "_load_rng_state"}
    methods |= {"_load_from_checkpoint", "_issue_warnings_after_load"}
    assert methods - {"_save_scaler"} <= vars(Trainer).keys()  # Older versions save no scaler.
    for module, name in _internals.FILE_WRITERS:
        assert callable(getattr(importlib.import_module(module), name))


@pytest.mark.usefixtures("unwarned")
def test_the_example_resumes(folder, monkeypatch, capsys):
    example = str(ROOT / "examples" / "train_with_transformers.py")
    for count in (10, 30):
        monkeypatch.setattr(sys, "argv", [example, str(folder), f"--steps={count}"])
        runpy.run_path(example, run_name="__main__")
    assert capsys.readouterr().out.count("'eval_loss'") == 3  # The first ten steps ran once.
    assert steps(folder) == [20, 30]


@pytest.mark.parametrize("lora", [False, True])
def test_a_divergence_costs_no_good_checkpoint_and_is_not_resumed(folder, lora):
    def model():
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True)
        return peft.get_peft_model(gpt2(), config) if lora else gpt2()

    def spoil():
        next(x for x in trainer.model.parameters() if x.requires_grad).data.fill_(torch.nan)

    options = {"model": model, "optim": "sgd", "save_total_limit": 2}
    trainer = attached(folder, On("on_step_end", 5, spoil), **options)
    with pytest.warns(UserWarning, match="has diverged: 'model.* at step 6"):
        trainer.train()
    assert steps(folder) == [2, 4, 8, 10]
    with pytest.warns(UserWarning, match="checkpoint-10: it has diverged"):
        assert latest(folder) == 4
    waypost.open(folder).rewind(2)
    assert train(folder, max_steps=4, **options).state.global_step == latest(folder) == 4


@pytest.mark.parametrize("model", [gpt2, sharded, lora])
def test_prune_leaves_old_checkpoints_their_weights_and_none_is_resumed(folder, model):
    train(folder, model=model, max_steps=6)
    before = contents(folder)
    keep = ("--keep", "last:3:only=model")
    listed = cli_json("prune", folder, *keep, "--dry-run")
    assert contents(folder).keys() == before.keys()
    assert cli_json("prune", folder, *keep) == listed | {"dry_run": False}
    assert [each["step"] for each in listed["slimmed"]] == [2, 4]
    gone = ("optimizer.pt", "scheduler.pt", "rng_state.pth")
    for name in (f"checkpoint-{step}/{file}" for step in (2, 4) for file in gone):
        del before[name]
    assert_same(contents(folder), before)
    assert cli_json("verify", folder)["ok"] and not cli_json("prune", folder, *keep)["slimmed"]
    assert [each.slim for each in waypost.open(folder).checkpoints] == [True, True, False]

    shutil.rmtree(folder / "checkpoint-6")
    with pytest.raises(waypost.DamagedError, match="whole checkpoints are gone"):
        train(folder, model=model)
    with pytest.warns(UserWarning, match="not exact: .*checkpoint-2' is slim"):
        train(folder, model=model, max_steps=6, resume=str(folder / "checkpoint-2"))
    assert [each.slim for each in waypost.open(folder).checkpoints] == [True, False, False]


@pytest.mark.parametrize(
    ("options", "only", "cause"),
    [({"save_only_model": True}, ["model"], "less than 1%"), ({}, ["model", "ema"], "choose from")],
)
def test_prune_leaves_a_checkpoint_whole_if_only_does_not_fit(folder, options, only, cause):
    train(folder, max_steps=4, **options)
    with pytest.warns(UserWarning, match=cause):
        assert not waypost.open(folder).prune([waypost.Last(2, only=only)])
    assert not any(each.slim for each in waypost.open(folder).checkpoints)


def test_prune_leaves_a_checkpoint_whole_if_it_cannot_tell_the_weights(folder):
    class HidesWeights(TrainerCallback):
        def on_save(self, args, state, control, **_):
            checkpoint = folder / f"checkpoint-{state.global_step}"
            (checkpoint / "model.safetensors").rename(checkpoint / "rank_0_states.safetensors")

    train(folder, HidesWeights(), max_steps=4)
    with pytest.warns(UserWarning, match="files that Waypost does not recognize"):
        assert not waypost.open(folder).prune([waypost.Last(2, only=["model"])])
    assert (folder / "checkpoint-2" / "optimizer.pt").exists()


def test_a_pinned_checkpoint_outlives_another_save_of_its_step(folder):
    train(folder, max_steps=4)
    pinned = waypost.open(folder).pin(4).load()
    waypost.open(folder).rewind(2)
    with pytest.warns(UserWarning, match="pinned checkpoint is now .*pinned-step-4"):
        train(folder, max_steps=6, save_total_limit=1)
    cli("prune", folder)
    assert steps(folder) == [6]
    assert_same(waypost.load(next(folder.glob("pinned-step-4.*")))["model"], pinned["model"])


def test_a_nan_before_the_first_save_is_warned_of(folder):
    def spoil():
        next(trainer.model.parameters()).data.fill_(torch.nan)

    trainer = attached(folder, On("on_step_begin", 0, spoil), max_steps=4)
    with pytest.warns(UserWarning, match="NaN since the first save") as caught:
        trainer.train()
    assert sum("NaN" in str(each.message) for each in caught) == 1


def test_a_new_rate_is_warned_of_until_the_guides_callback_applies_it(folder):
    train(folder, max_steps=2)
    with pytest.warns(UserWarning, match="learning_rate is 0.001, but .* checkpoint's 0.01"):
        train(folder, max_steps=4, learning_rate=0.001)
    shutil.rmtree(folder / "checkpoint-4")
    guide = {}
    exec(blocks("docs/divergence.md", "python")[-1].code, guide)
    rates = []

    def note_rate():
        rates.append(trainer.optimizer.param_groups[0]["lr"])

    noting = [On("on_step_begin", step, note_rate) for step in range(2, 8)]
    trainer = attached(folder, guide["UseNewRate"](), *noting, max_steps=8, learning_rate=0.001)
    trainer.train(resume_from_checkpoint=True)
    assert rates == pytest.approx([0.001 * (8 - step) / 8 for step in range(2, 8)])


def test_a_schedule_that_never_has_the_plain_rate_is_not_warned_of(folder):
    for length in (2, 4):
        trainer = attached(folder, max_steps=length)
        trainer.optimizer = torch.optim.AdamW(trainer.model.parameters(), lr=0.01)
        trainer.lr_scheduler = torch.optim.lr_scheduler.OneCycleLR(trainer.optimizer, 0.01, 9)
        trainer.train(resume_from_checkpoint=True)
    assert steps(folder) == [2, 4]


@pytest.mark.parametrize(("rule", "slim"), [("last:1", False), ("last:2:only=model", True)])
def test_prune_spares_the_checkpoint_that_the_trainer_will_load_as_its_best(folder, rule, slim):
    best = Path(train(folder, **RANKED).state.best_model_checkpoint)
    assert best.name not in ("checkpoint-8", "checkpoint-10")
    assert cli_json("prune", folder, "--keep", rule)["removed"]
    assert waypost.open(folder).best.path == best and waypost.open(folder).best.slim == slim
    assert "only=model" in cli("prune", folder, "--keep", "last:2:only=optimizer", status=2).stderr


def test_a_run_that_began_without_waypost_can_diverge_at_its_next_save(folder):
    def spoil():
        next(trainer.model.parameters()).data.fill_(torch.nan)

    stock(folder, max_steps=2)
    trainer = attached(folder, On("on_step_begin", 2, spoil), max_steps=6)
    with pytest.warns(UserWarning, match="has no seal|training has diverged"):
        trainer.train(resume_from_checkpoint=True)
    with pytest.warns(UserWarning, match="has no seal|it has diverged"):
        assert latest(folder) == 2


def test_a_pin_protects_weights_under_any_name(folder):
    train(folder, kind=RenamesWeights, max_steps=2, save_only_model=True)
    waypost.open(folder).pin(2)
    with pytest.warns(UserWarning, match="pinned checkpoint is now"):
        train(
            folder,
            kind=RenamesWeights,
            max_steps=2,
            save_only_model=True,
            learning_rate=0.5,
            resume=None,
        )
