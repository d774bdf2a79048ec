"""waypost.lightning under the real Trainer."""

import copy
import errno
import functools
import os
import pickle
import resource
import runpy
import shutil
import signal
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import waypost
from support import ROOT, assert_same, cli, cli_json, damage, names, run_python
from support.faults import child, in_child

L = pytest.importorskip("lightning")
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint  # noqa: E402
from lightning.pytorch.loggers import CSVLogger  # noqa: E402
from lightning.pytorch.strategies import ModelParallelStrategy, SingleDeviceStrategy  # noqa: E402
from lightning.pytorch.strategies.launchers import multiprocessing as launcher  # noqa: E402

from waypost.lightning import CheckpointIO, latest_checkpoint  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning.*")

LOSSES = [5.0, 3.0, 4.0, 1.0, 6.0, 2.0]
SLOW = 4 << 20  # Floats enough that a save is still under way when Lightning goes on.


class Model(L.LightningModule):
    def __init__(self, ballast=1):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(0)
        self.layer = nn.Linear(4, 1)
        self.register_buffer("ballast", torch.ones(ballast))

    def training_step(self, batch):
        self.log("score", LOSSES[self.current_epoch], on_step=False, on_epoch=True, batch_size=1)
        return (self.layer(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.1)


class Custom:
    pass


def data():
    return DataLoader(torch.arange(16.0).reshape(4, 4) / 16, batch_size=2)


def fit(*callbacks, model=None, resume=None, io=CheckpointIO, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    trainer = L.Trainer(
        callbacks=list(callbacks),
        plugins=[io()] if io else [],
        **{"accelerator": "cpu", "max_epochs": len(LOSSES), **quiet, **options},
    )
    trainer.fit(model or Model(), data(), ckpt_path=resume)
    return trainer


def top(folder, k=2, **options):
    return ModelCheckpoint(folder, monitor="score", save_top_k=k, **options)


def step_of(path):
    return waypost.load(path, keys=["global_step"])["global_step"]


def at_start_of(epoch, action):
    def hook(trainer, module):
        if trainer.current_epoch == epoch:
            action(trainer)

    return LambdaCallback(on_train_epoch_start=hook)


def die(trainer):
    os.kill(os.getpid(), signal.SIGKILL)


def killed(function):
    with child(function) as process:
        process.join(120)
        assert process.exitcode == -signal.SIGKILL


@pytest.mark.parametrize(
    "savers",
    [
        lambda folder: [top(folder, save_last=True)],
        lambda folder: [top(folder, save_last="link")],
        lambda folder: [top(folder, 1, filename="best", enable_version_counter=False)],
        # In these, a name is free or not by whether the save before has reached the disk.
        lambda folder: [top(folder, 3, filename="same")],
        lambda folder: [top(folder, save_last=True), ModelCheckpoint(folder, save_last=True)],
    ],
    ids=["top-k", "link", "overwrite", "one name", "two callbacks"],
)
def test_the_files_are_those_that_lightning_alone_would_keep(tmp_path, savers):
    ours, stock = tmp_path / "ours", tmp_path / "stock"
    fit(*savers(ours), model=Model(SLOW))
    fit(*savers(stock), io=None)
    assert sorted(os.listdir(ours)) == names(stock)
    for name in names(stock):
        mine, theirs = torch.load(ours / name), torch.load(stock / name)
        assert (ours / name).is_symlink() == (stock / name).is_symlink()
        assert_same(mine["state_dict"]["layer.weight"], theirs["state_dict"]["layer.weight"])
        assert_same(mine["optimizer_states"], theirs["optimizer_states"])


def test_the_best_opens_in_load_from_checkpoint_and_the_command_line(folder):
    saver = top(folder, save_last=True)
    trainer = fit(saver, model=Model(3))
    assert Model.load_from_checkpoint(saver.best_model_path).hparams.ballast == 3
    last = Model.load_from_checkpoint(folder / "last.ckpt")
    assert_same(last.state_dict(), trainer.model.state_dict())
    listing = cli_json("ls", folder)
    assert (listing["layout"], listing["best"]) == ("lightning", "epoch=3-step=8.ckpt")
    cli("verify", folder)
    assert pickle.loads(pickle.dumps(saver)).best_k_models == copy.deepcopy(saver).best_k_models


@pytest.mark.parametrize("save_last", [True, "link"])
def test_a_killed_fit_resumes_to_the_same_weights(tmp_path, folder, save_last):
    def saver():
        return ModelCheckpoint(folder, save_last=save_last)

    def job():
        sync = at_start_of(3, lambda trainer: trainer.strategy.checkpoint_io.teardown())
        fit(saver(), sync, at_start_of(4, die), model=Model(SLOW))

    killed(job)
    assert step_of(folder / "last.ckpt") in (6, 8)
    cli("verify", folder)
    resumed = fit(saver(), model=Model(SLOW), resume="last")
    whole = fit(ModelCheckpoint(tmp_path / "whole"))
    assert Path(resumed.ckpt_path).name == "last.ckpt"
    assert_same(resumed.model.layer.state_dict(), whole.model.layer.state_dict())
    assert not [name for name in names(folder) if name.startswith(".")]


def test_a_kill_in_mid_save_leaves_the_checkpoint_that_was_to_be_removed(folder):
    def cut_off_the_next_save(trainer):
        trainer.strategy.checkpoint_io.teardown()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (SLOW, SLOW))
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)

    def job():
        cut = at_start_of(2, cut_off_the_next_save)
        fit(ModelCheckpoint(folder), cut, model=Model(SLOW), io=lambda: CheckpointIO(wait=True))

    with child(job) as process:
        process.join(120)
        assert process.exitcode == -signal.SIGXFSZ
    assert [name for name in names(folder) if name[0] != "."] == ["epoch=1-step=4.ckpt"]
    cli("verify", folder)


@pytest.mark.parametrize("epoch", [2, 5], ids=["by the next save", "by the end of fit"])
def test_a_failed_save_is_raised_and_cancels_the_removal(folder, epoch):
    def fill_the_disk(trainer):
        trainer.strategy.checkpoint_io.teardown()
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    def job():
        with pytest.warns(UserWarning, match="is kept"), pytest.raises(OSError) as caught:
            fit(ModelCheckpoint(folder), at_start_of(epoch, fill_the_disk), model=Model(SLOW))
        assert caught.value.errno == errno.EFBIG

    in_child(job)
    assert names(folder) == [f"epoch={epoch - 1}-step={2 * epoch}.ckpt"]


@pytest.fixture
def background_saves(monkeypatch):
    paths = []

    def spy(checkpoint, path):
        paths.append(path)
        return waypost.save_async(checkpoint, path)

    monkeypatch.setattr("waypost.lightning.save_async", spy)
    return paths


def test_model_checkpoint_saves_in_the_background_and_other_callers_wait(
    tmp_path, folder, background_saves
):
    trainer = fit(ModelCheckpoint(folder), model=Model(SLOW), logger=CSVLogger(tmp_path))
    assert len(background_saves) == len(LOSSES)
    trainer.save_checkpoint(tmp_path / "by-hand.ckpt")
    assert Model.load_from_checkpoint(tmp_path / "by-hand.ckpt").hparams.ballast == SLOW
    trainer.strategy.remove_checkpoint(tmp_path / "by-hand.ckpt")
    assert not (tmp_path / "by-hand.ckpt").exists()


def test_a_logger_or_subclass_that_uploads_finds_the_file(tmp_path, background_saves):
    steps = []

    class Uploader(CSVLogger):
        def after_save_checkpoint(self, callback):
            steps.append(torch.load(callback.best_model_path)["global_step"])

    class Subclass(ModelCheckpoint):
        def _save_checkpoint(self, trainer, filepath):
            super()._save_checkpoint(trainer, filepath)
            steps.append(torch.load(filepath)["global_step"])

    fit(ModelCheckpoint(tmp_path / "a"), logger=Uploader(tmp_path), max_epochs=2)
    fit(Subclass(tmp_path / "b"), max_epochs=2)
    assert (steps, background_saves) == ([2, 4, 2, 4], [])


def test_an_override_that_uploads_finds_the_file(tmp_path, background_saves):
    steps = []

    class Plugin(CheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            super().save_checkpoint(checkpoint, path)
            steps.append(torch.load(path)["global_step"])

    class Strategy(SingleDeviceStrategy):
        def save_checkpoint(self, checkpoint, filepath, storage_options=None):
            super().save_checkpoint(checkpoint, filepath)
            steps.append(torch.load(filepath)["global_step"])

    fit(ModelCheckpoint(tmp_path / "a"), io=Plugin, max_epochs=1)
    fit(ModelCheckpoint(tmp_path / "b"), strategy=Strategy(), max_epochs=1)
    assert (steps, background_saves) == ([2, 2], [])


@pytest.mark.parametrize("sharded", [False, True], ids=["one file", "sharded"])
def test_a_strategy_that_loads_by_itself_finds_the_file(
    folder, background_saves, monkeypatch, sharded
):
    """FSDP's strategy treats the plug-in as this one does, but needs a GPU."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    class Parallel(Model):
        def configure_model(self):
            pass

    def job():
        strategy = ModelParallelStrategy(1, 1, save_distributed_checkpoint=sharded)
        fit(ModelCheckpoint(folder), model=Parallel(SLOW), strategy=strategy, max_epochs=2)
        assert (names(folder), background_saves) == (["epoch=1-step=4.ckpt"], [])

    in_child(job)
    if sharded:
        with pytest.raises(waypost.UsageError, match="step=4.ckpt' is a folder"):
            latest_checkpoint(folder)
    else:
        assert latest_checkpoint(folder) == str(folder / "epoch=1-step=4.ckpt")


def test_a_signal_handler_waits_even_if_it_interrupts_model_checkpoint(folder, background_saves):
    """As SLURM's does, which then has the job killed."""
    signals = [signal.SIGUSR1]

    def interrupt(trainer, module, checkpoint):
        if signals:
            signal.signal(signals[0], lambda *_: trainer.save_checkpoint(folder / "hpc.ckpt"))
            signal.raise_signal(signals.pop())

    before = signal.getsignal(signal.SIGUSR1)
    try:
        fit(ModelCheckpoint(folder), LambdaCallback(on_save_checkpoint=interrupt), max_epochs=1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert names(folder) == ["epoch=0-step=2.ckpt", "hpc.ckpt"]
    assert background_saves == [str(folder / "epoch=0-step=2.ckpt")]


def test_a_load_waits_for_the_save(path):
    io = CheckpointIO(wait=False)
    for value in range(3):
        io.save_checkpoint({"x": torch.full((SLOW,), value)}, path)
        assert io.load_checkpoint(path)["x"][-1] == value
    io.remove_checkpoint(path)
    with pytest.raises(FileNotFoundError):
        io.load_checkpoint(path)


def test_resuming_from_a_damaged_file_is_refused(folder):
    fit(ModelCheckpoint(folder, save_last=True), max_epochs=1)
    damage(folder / "last.ckpt")
    with pytest.raises(waypost.DamagedError, match="last.ckpt"):
        fit(ModelCheckpoint(folder, save_last=True), resume="last")


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def passing_over(folder, passed):
    with pytest.warns(UserWarning, match=f"passing over:\n  {passed}"):
        return Path(latest_checkpoint(folder)).name


@pytest.mark.parametrize("io", [CheckpointIO, None], ids=["the plug-in's", "Lightning's own"])
@pytest.mark.parametrize("harm", [damage, cut_short])
def test_latest_checkpoint_falls_back_past_damage_and_changes_nothing(folder, io, harm):
    fit(ModelCheckpoint(folder, save_top_k=-1, save_last=True), io=io, max_epochs=2)
    assert latest_checkpoint(folder) == str(folder / "last.ckpt")
    harm(folder / "last.ckpt")
    assert passing_over(folder, "last.ckpt") == "epoch=1-step=4.ckpt"
    harm(folder / "epoch=1-step=4.ckpt")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert passing_over(folder, "last.ckpt.*\n  epoch=1") == "epoch=0-step=2.ckpt"
    assert {path: path.read_bytes() for path in folder.iterdir()} == before
    harm(folder / "epoch=0-step=2.ckpt")
    with pytest.raises(waypost.DamagedError, match="move them away to start over"):
        latest_checkpoint(folder)


def test_latest_checkpoint_is_none_in_a_new_run(folder):
    assert latest_checkpoint(folder) is None
    assert not folder.exists()
    (folder / "lightning_logs/version_0").mkdir(parents=True)
    (folder / "hparams.yaml").touch()
    assert latest_checkpoint(folder) is None


def test_latest_checkpoint_goes_by_step_and_not_by_name_or_time(tmp_path, folder):
    def latest_in_a_copy(name):
        copied = shutil.copytree(folder, tmp_path / name)
        os.utime(copied / "last.ckpt", (2**32, 2**32))
        return Path(latest_checkpoint(copied)).name

    fit(ModelCheckpoint(folder, save_last=True), max_epochs=1)
    fit(ModelCheckpoint(folder, filename="a"), max_epochs=2)
    assert latest_in_a_copy("one") == "a.ckpt"
    fit(ModelCheckpoint(folder, save_top_k=0, save_last=True), max_epochs=3)
    assert latest_in_a_copy("two") == "last-v1.ckpt"


def test_latest_checkpoint_names_a_link_that_leads_nowhere(folder):
    fit(ModelCheckpoint(folder, save_top_k=-1, save_last="link"), max_epochs=2)
    assert latest_checkpoint(folder) == str(folder / "epoch=1-step=4.ckpt")
    (folder / "epoch=1-step=4.ckpt").unlink()
    assert passing_over(folder, "last.ckpt: the link leads nowhere") == "epoch=0-step=2.ckpt"
    (folder / "epoch=0-step=2.ckpt").unlink()
    with pytest.raises(waypost.DamagedError, match="leads nowhere"):
        latest_checkpoint(folder)


def test_latest_checkpoint_passes_over_weights_alone(folder):
    weights = ModelCheckpoint(folder, "weights", save_weights_only=True)
    fit(ModelCheckpoint(folder, "whole", every_n_epochs=2), weights, max_epochs=2)
    assert latest_checkpoint(folder) == str(folder / "whole.ckpt")
    fit(ModelCheckpoint(folder, "later", save_weights_only=True), max_epochs=3)
    assert passing_over(folder, "later.ckpt: it holds only weights") == "whole.ckpt"
    (folder / "whole.ckpt").unlink()
    with pytest.raises(waypost.UsageError, match="can resume the run"):
        latest_checkpoint(folder)


def test_latest_checkpoint_does_not_choose_among_a_loggers_versions(folder):
    fit(logger=CSVLogger(folder), max_epochs=1)
    version = folder / "lightning_logs/version_0"
    for above in (folder, version.parent):
        with pytest.raises(waypost.UsageError, match=f"such as '{version}'"):
            latest_checkpoint(above)
    assert latest_checkpoint(version) == str(version / "checkpoints/epoch=0-step=2.ckpt")


@pytest.mark.parametrize(("filename", "extension"), [("e{epoch}/model", ".ckpt"), ("model", ".pt")])
def test_latest_checkpoint_does_not_start_over_beside_files_it_cannot_compare(
    folder, filename, extension
):
    saver = ModelCheckpoint(folder, filename, auto_insert_metric_name=False)
    saver.FILE_EXTENSION = extension
    fit(saver, max_epochs=1)
    with pytest.raises(waypost.UsageError, match=f"{saver.best_model_path}' is a checkpoint"):
        latest_checkpoint(folder)


def test_latest_checkpoint_orders_fabrics_files_only_by_a_known_step(folder):
    fabric = L.Fabric(accelerator="cpu", plugins=[CheckpointIO(wait=False)])
    fabric.save(folder / "a.ckpt", {"model": Model(SLOW)})
    assert latest_checkpoint(folder) == str(folder / "a.ckpt")
    fabric.save(folder / "b.ckpt", {"model": Model()})
    with pytest.raises(waypost.UsageError, match="no 'global_step' entry"):
        latest_checkpoint(folder)
    fabric.save(folder / "a.ckpt", {"model": Model(), "global_step": 10})
    (folder / "b.ckpt").rename(folder / "step=9.ckpt")
    assert latest_checkpoint(folder) == str(folder / "a.ckpt")


def test_it_resumes_from_lightnings_own_files(folder):
    whole = fit(ModelCheckpoint(folder / "whole"), io=None)
    fit(ModelCheckpoint(folder, save_last=True), io=None, max_epochs=2)
    resumed = fit(ModelCheckpoint(folder, save_last=True), resume=folder / "last.ckpt")
    assert_same(resumed.model.state_dict(), whole.model.state_dict())


def test_only_weights_only_false_builds_other_classes(path):
    torch.save({"custom": Custom()}, path)
    for weights_only in (None, True):
        with pytest.raises(waypost.UnsafeError, match="Custom"):
            CheckpointIO().load_checkpoint(path, weights_only=weights_only)
    assert type(CheckpointIO().load_checkpoint(path, weights_only=False)["custom"]) is Custom


def test_bad_arguments_are_named(path):
    with pytest.raises(TypeError, match="wait must be"):
        CheckpointIO(wait="no")
    with pytest.raises(TypeError, match="storage_options"):
        CheckpointIO().save_checkpoint({}, path, storage_options={})
    with pytest.raises(ValueError, match="not the URL"):
        CheckpointIO().save_checkpoint({}, "memory://last.ckpt")


class LoadsWhenFitEnds(L.Callback):
    def on_fit_end(self, trainer, module):
        best = trainer.checkpoint_callback.best_model_path
        Path(f"{best}.rank{trainer.global_rank}").write_text(str(torch.load(best)["global_step"]))


def test_every_rank_finds_the_last_save_and_the_weights_come_back(folder, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    # Lightning refuses a fork of a fork for CUDA's sake, even on a CPU.
    monkeypatch.setattr(launcher, "_check_bad_cuda_fork", lambda: None)

    def job():
        model = Model(SLOW)
        callbacks = ModelCheckpoint(folder), LoadsWhenFitEnds()
        # "ddp_spawn" has the same launcher, but pickles the plug-in and imports all again.
        io = functools.partial(pickle.loads, pickle.dumps(CheckpointIO()))
        trainer = fit(*callbacks, model=model, io=io, strategy="ddp_fork", devices=2, max_epochs=2)
        saved = torch.load(trainer.checkpoint_callback.best_model_path)
        assert_same(saved["state_dict"]["layer.weight"], model.layer.weight.detach())

    in_child(job)
    assert names(folder) == [f"epoch=1-step=2.ckpt{end}" for end in ("", ".rank0", ".rank1")]


@pytest.mark.usefixtures("unwarned")
def test_the_example_learns_and_resumes(folder, monkeypatch, capsys):
    example = str(ROOT / "examples" / "train_with_lightning.py")
    for epochs in (3, 12):
        monkeypatch.setattr(sys, "argv", [example, str(folder), f"--epochs={epochs}"])
        runpy.run_path(example, run_name="__main__")
    assert float(capsys.readouterr().out.split()[-1].rstrip(".")) < 0.1
    assert len(names(folder)) == 3  # A fresh start would have left the first two beside these.


@pytest.mark.parametrize("framework", ["lightning", "transformers"])
def test_a_missing_framework_names_the_extra(framework):
    code = """
        import importlib, sys, waypost
        assert sys.argv[1] not in sys.modules

        class Absent:
            def find_spec(self, name, *rest):
                if name in (sys.argv[1], sys.argv[1] + "_fabric"):
                    raise ModuleNotFoundError(name, name=name)

        sys.meta_path.insert(0, Absent())
        importlib.import_module("waypost." + sys.argv[1])
    """
    assert f"pip install 'waypost[{framework}]'" in run_python(code, framework, status=1).stderr
