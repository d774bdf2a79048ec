"""`waypost.open` on the folders of other programs."""

import json
import shutil

import pytest
import torch

import waypost
from support import ROOT, SAMPLES, cli_json, save_losses, steps
from support.sweeps import plain_files, ranked, snapshot
from waypost import Run, UsageError

SAMPLE_RUNS = sorted(path.parent for path in SAMPLES.glob("runs/*/expected.json"))
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason=f"no sample runs in {SAMPLES}"))


def assert_opens_as_listed(folder, status=0):
    before = snapshot(folder)
    listing, view = cli_json("ls", folder, status=status), waypost.open(folder)
    sound = [row for row in listing["checkpoints"] if row["status"] == "ok"]
    assert sound
    assert [(each.path, each.step, each.size) for each in view.checkpoints] == [
        (folder / row["name"], -1 if row["step"] is None else row["step"], row["size"])
        for row in sound
    ]
    for role in ("best", "latest"):
        chosen = getattr(view, role)
        assert (chosen and chosen.path) == (listing[role] and folder / listing[role])
    assert {each["step"] for each in listing["history"]} <= {each.step for each in view.history}
    assert f"{len(sound)} kept of" in view._repr_html_()
    assert listing["runs"] == [] and [run.path for run in waypost.runs(folder)] in ([folder], [])
    assert snapshot(folder) == before
    return view


@pytest.mark.parametrize("sample", SAMPLE_RUNS or [ABSENT], ids=lambda path: path and path.name)
def test_sample_folders_open_as_they_are_listed(sample):
    is_torn = bool(json.loads((sample / "expected.json").read_text()).get("incomplete"))
    for checkpoint in assert_opens_as_listed(sample / "run", int(is_torn)).checkpoints:
        assert waypost.verify(checkpoint).ok


@pytest.mark.filterwarnings("ignore")
def test_lightnings_folders_are_opened_and_ranked_with_their_hyperparameters(tmp_path):
    lightning = pytest.importorskip("lightning")
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.demos.boring_classes import BoringModel
    from lightning.pytorch.loggers import CSVLogger

    class Model(BoringModel):
        def __init__(self, floor):
            super().__init__()
            self.save_hyperparameters()

        def on_train_epoch_end(self):
            self.log("score", self.hparams.floor + [2.0, 1.0, 3.0][self.current_epoch])

    for floor in (5, 0):
        lightning.Trainer(
            max_epochs=3,
            limit_train_batches=1,
            limit_val_batches=0,
            logger=CSVLogger(tmp_path),
            callbacks=ModelCheckpoint(monitor="score", save_top_k=-1),
            enable_progress_bar=False,
            enable_model_summary=False,
            accelerator="cpu",
        ).fit(Model(floor))
    view = assert_opens_as_listed(tmp_path / "lightning_logs" / "version_1")
    assert (view.best.step, view.worst.step, view.best.metrics["score"]) == (2, 3, 1)
    assert view.best.load()["global_step"] == 2
    assert view.plot("score").axes[0].lines[0].get_ydata().tolist() == [2, 1, 3]
    listing = cli_json("ls", tmp_path)
    assert ranked(listing) == ["lightning_logs/version_1", "lightning_logs/version_0"]
    assert ranked(listing, "config") == [{"floor": 0}, {"floor": 5}]


@pytest.mark.parametrize("has_seal", [False, True])
def test_a_trainers_checkpoints_open_with_or_without_their_seals(folder, has_seal):
    released = ROOT / "tests/released/0.1/files/trainer"
    if has_seal:
        shutil.copytree(released, folder)
    unsealed = shutil.copytree(released / "checkpoint-3", folder / "checkpoint-5")
    (unsealed / ".waypost-record").unlink()
    log = [{"step": step, "loss": 1 / step} for step in (4, 5)]
    (unsealed / "trainer_state.json").write_text(json.dumps({"global_step": 5, "log_history": log}))
    view = assert_opens_as_listed(folder)
    assert steps(view) == [3] * has_seal + [5] and view.latest.commit == 0
    assert [each.step for each in view.history] == ([1, 2, 3, 5] if has_seal else [4, 5])
    assert view.latest.load()["trainer_state"]["global_step"] == 5 and view.plot("loss")


def test_what_needs_bookkeeping_is_refused_and_creates_nothing(folder):
    view = assert_opens_as_listed(plain_files(folder, [2, 1]))
    before = snapshot(folder)
    for call in (
        lambda: view.pin("latest"),
        lambda: view.unpin(view.latest),
        lambda: view.hold(1).__enter__(),
        lambda: view.report(1, {"loss": 0}),
        view.follow,
    ):
        with pytest.raises(UsageError, match=r"another program saved .* \(plain layout\)"):
            call()
    assert snapshot(folder) == before


def test_a_run_does_not_list_the_files_that_were_there_before_it(folder):
    view = waypost.open(plain_files(folder, [2, 1]))
    with Run(folder) as run:
        assert run.checkpoints == view.checkpoints == [] and run.latest is None
        save_losses(run, [1], first=7)
        assert steps(run) == steps(view) == [7]


@pytest.mark.parametrize("has_weights", [False, True])
def test_an_evaluator_that_starts_first_follows_the_run(folder, has_weights, recwarn):
    folder.mkdir()
    if has_weights:
        torch.save({"w": torch.ones(1)}, folder / "init.pt")
    view = waypost.open(folder)
    assert steps(view) == [-1] * has_weights
    follower = view.follow(timeout=0)
    assert len(recwarn) == has_weights and not (folder / ".waypost").exists()
    with Run(folder) as run:
        save_losses(run, [2, 1])
    assert [each.step for each in follower] == [1, 2]
