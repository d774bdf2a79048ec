"""The plug-in under each of Lightning's two names, with and without the other installed."""

import importlib.util
import signal

import pytest

import waypost
from support import assert_same, damage, run_python

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["lightning", "pytorch_lightning"])),
    reason="needs lightning and pytorch_lightning",
)

JOB = """
    import importlib, os, signal, sys, warnings
    folder, package, fabric_package, absent, task = sys.argv[1:]
    sys.modules.update(dict.fromkeys(absent.split()))  # Importing these now fails.

    import torch, waypost, waypost.lightning  # Before the trainer's package, as it may be.
    from waypost.lightning import CheckpointIO, latest_checkpoint
    pl = importlib.import_module(package)

    in_background = []
    def save_async(checkpoint, path):
        in_background.append(checkpoint["global_step"])
        waypost.save_async(checkpoint, path)
    waypost.lightning.save_async = save_async

    class Model(pl.LightningModule):
        def __init__(self, fatal_epoch=None):
            super().__init__()
            torch.manual_seed(0)
            self.layer, self.fatal_epoch = torch.nn.Linear(2, 1), fatal_epoch

        def on_train_epoch_start(self):
            if self.current_epoch == self.fatal_epoch:
                self.trainer.strategy.checkpoint_io.teardown()
                os.kill(os.getpid(), signal.SIGKILL)

        def training_step(self, batch):
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.1)

    def fit(name, model):
        saver = pl.callbacks.ModelCheckpoint(f"{folder}/{name}", save_last=True)
        trainer = pl.Trainer(accelerator="cpu", max_epochs=4, logger=False, callbacks=[saver],
                             plugins=[CheckpointIO()], enable_progress_bar=False)
        data = torch.utils.data.DataLoader(torch.arange(8.0).reshape(4, 2), batch_size=2)
        trainer.fit(model, data, ckpt_path=latest_checkpoint(saver.dirpath))
        trainer.save_checkpoint(f"{folder}/{name}.ckpt")

    if task == "die":
        fit("whole", Model())
        fit("broken", Model(fatal_epoch=2))
    fit("broken", Model())
    Fabric = importlib.import_module(fabric_package).Fabric
    fabric = Fabric(accelerator="cpu", plugins=[CheckpointIO()])
    fabric.save(f"{folder}/fabric.ckpt", {"global_step": 1})
    assert fabric.load(f"{folder}/fabric.ckpt") == {"global_step": 1}
    assert in_background == [6, 6, 8, 8], f"ModelCheckpoint was not recognized: {in_background}"
"""


@pytest.mark.parametrize(
    "packages",
    [
        ("lightning.pytorch", "lightning.fabric", "pytorch_lightning lightning_fabric"),
        ("pytorch_lightning", "lightning_fabric", "lightning"),
        ("pytorch_lightning", "lightning_fabric", ""),
    ],
    ids=["lightning alone", "pytorch_lightning alone", "pytorch_lightning beside lightning"],
)
def test_a_killed_job_with_a_damaged_last_file_ends_as_an_unbroken_one(tmp_path, packages):
    run_python(JOB, tmp_path, *packages, "die", status=-signal.SIGKILL)
    damage(tmp_path / "broken/last.ckpt")
    assert "passing over:\n  last.ckpt" in run_python(JOB, tmp_path, *packages, "resume").stderr
    keys = ["state_dict", "optimizer_states", "global_step"]
    whole = waypost.load(tmp_path / "whole.ckpt", keys=keys)
    assert_same(waypost.load(tmp_path / "broken.ckpt", keys=keys), whole)
