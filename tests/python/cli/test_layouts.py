"""`waypost ls` and `waypost verify` on folders that other programs wrote."""

import json
import math
import os
import shutil

import numpy as np
import pytest
import torch

from support import SAMPLES, cli, cli_json, damage

RUNS = sorted(path.parent for path in SAMPLES.glob("runs/*/expected.json"))
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason=f"no sample runs in {SAMPLES}"))
LOSSES = [0.9, 0.123456, 0.5, 0.7]


def contents(folder):
    return {
        path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes())
        for path in [folder, *folder.rglob("*")]
    }


def rows(listing, field):
    return {row["name"]: row[field] for row in listing["checkpoints"]}


def scores(listing):
    return {name: found.get(listing["metric"]) for name, found in rows(listing, "metrics").items()}


def verified(folder, status=0):
    files = cli_json("verify", folder, status=status)["files"]
    return sorted((os.path.relpath(file["path"], folder), file["ok"]) for file in files)


def write(folder, name, **entries):
    (folder / name).parent.mkdir(parents=True, exist_ok=True)
    torch.save({"weight": torch.ones(3), **entries}, folder / name)
    return folder / name


@pytest.mark.parametrize("sample", RUNS or [ABSENT], ids=lambda path: path and path.name)
def test_sample_folders_are_read_and_left_alone(sample, folder):
    expected = json.loads((sample / "expected.json").read_text())
    shutil.copytree(sample / "run", folder)
    folder.chmod(0o755)
    for link, target in expected["symlinks"].items():
        (folder / link).symlink_to(target)
    before = contents(folder)
    torn = expected.get("incomplete", [])
    status = 1 if torn else 0

    listing = cli_json("ls", folder, status=status)
    if expected["convention"] == "qucumber" and expected["best"]:
        assert listing["best"] is None
        listing = cli_json("ls", folder, "--metric", "KL", "--mode", expected["mode"])
    assert listing["layout"] == expected["convention"]
    for field in ("best", "latest", "mode"):
        assert listing[field] == expected[field], field
    sound = [row for row in listing["checkpoints"] if row["status"] == "ok"]
    assert [row["name"] for row in sound] == [want["id"] for want in expected["checkpoints"]]
    for row, want in zip(sound, expected["checkpoints"], strict=True):
        assert (row["step"], sorted(row["files"])) == (want["step"], sorted(want["files"]))
        assert row["metrics"].get(listing["metric"]) == pytest.approx(want["score"])
        assert want.get("metrics", {}).items() <= row["metrics"].items()
    damaged = [row for row in listing["checkpoints"] if row["status"] == "damaged"]
    assert [row["name"] for row in damaged] == torn
    others = listing["other_files"] + [name for row in damaged for name in row["files"]]
    assert sorted(others) == sorted(expected["other_files"])

    assert expected["latest"] in cli("ls", folder, status=status).stdout
    cli("verify", folder, status=status)
    assert contents(folder) == before


def fit_lightning(root, **options):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(2, 1)

        def training_step(self, batch):
            return self.layer(batch).sum()

        def validation_step(self, batch):
            self.log(options["monitor"], LOSSES[self.current_epoch])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    callback = lightning.pytorch.callbacks.ModelCheckpoint(**options)
    loader = torch.utils.data.DataLoader(torch.ones(4, 2), batch_size=2)
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=len(LOSSES),
        callbacks=[callback],
        logger=lightning.pytorch.loggers.CSVLogger(root),
        num_sanity_val_steps=0,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Model(), loader, loader)
    return (root / "lightning_logs" / "version_0").rename(root / "moved")


def test_lightning_scores_come_from_the_callback_state(tmp_path):
    version = fit_lightning(tmp_path, monitor="val_loss", save_top_k=2, save_last=True)
    folder = version / "checkpoints"
    listing = cli_json("ls", folder)
    best, second = "epoch=1-step=4.ckpt", "epoch=2-step=6.ckpt"
    assert (listing["layout"], listing["mode"]) == ("lightning", "min")
    assert (listing["best"], listing["latest"]) == (best, "last.ckpt")
    # Whether "last.ckpt" is written after an epoch that misses the top k depends on the version.
    last = torch.load(folder / "last.ckpt")["global_step"]
    assert rows(listing, "step") == {best: 4, second: 6, "last.ckpt": last}
    assert scores(listing) == pytest.approx(
        {best: 0.123456, second: 0.5, "last.ckpt": 0.5 if last == 6 else None}
    )

    assert cli_json("ls", version)["best"] == f"checkpoints/{best}"
    assert [ok for _, ok in verified(version)] == [True] * 3
    os.truncate(folder / best, 500)
    assert cli_json("ls", folder, status=1)["best"] == second
    assert (f"checkpoints/{best}", False) in verified(version, status=1)


def test_lightning_names_with_a_slash_and_a_linked_last(tmp_path):
    options = {"filename": "{epoch}-{val/acc:.1f}", "save_top_k": -1, "save_last": "link"}
    listing = cli_json("ls", fit_lightning(tmp_path, monitor="val/acc", mode="max", **options))
    assert list(scores(listing).values()) == pytest.approx(LOSSES)
    assert listing["best"] == "checkpoints/epoch=0-val/acc=0.9.ckpt"
    assert listing["latest"] == "checkpoints/epoch=3-val/acc=0.7.ckpt"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=8, n_positions=4, n_embd=4, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    data = [{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}] * 4
    errors = iter(LOSSES)
    output = tmp_path_factory.mktemp("trainer")
    arguments = transformers.TrainingArguments(
        output,
        max_steps=8,
        logging_steps=1,
        eval_strategy="steps",
        eval_steps=2,
        save_steps=2,
        save_total_limit=3,
        metric_for_best_model="error",
        greater_is_better=False,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    transformers.Trainer(
        model,
        arguments,
        train_dataset=data,
        eval_dataset=data,
        compute_metrics=lambda _: {"error": next(errors), "broken": math.nan},
    ).train()
    return output, model


@pytest.fixture
def trainer_folder(trained, folder):
    """A copy, in which the stored path of the best is stale."""
    return shutil.copytree(trained[0], folder)


def test_trainer_folder_gives_best_scores_and_history(trainer_folder):
    listing = cli_json("ls", trainer_folder)
    assert (listing["layout"], listing["metric"]) == ("huggingface", "eval_error")
    assert (listing["best"], listing["latest"]) == ("checkpoint-4", "checkpoint-8")
    assert scores(listing) == {"checkpoint-4": 0.123456, "checkpoint-6": 0.5, "checkpoint-8": 0.7}
    assert rows(listing, "metrics")["checkpoint-8"]["eval_broken"] == "nan"
    assert "checkpoint-8/model.safetensors" in rows(listing, "files")["checkpoint-8"]
    assert [entry["step"] for entry in listing["history"]] == list(range(1, 9))
    assert "█▁▄▆" in cli("ls", trainer_folder).stdout


@pytest.mark.parametrize("name", ["trainer_state.json", "model.safetensors"])
@pytest.mark.parametrize("spoil", [os.remove, lambda path: os.truncate(path, 100)])
def test_torn_trainer_checkpoints_are_neither_best_nor_latest(trainer_folder, name, spoil):
    for step in (4, 8):
        spoil(trainer_folder / f"checkpoint-{step}" / name)
    listing = cli_json("ls", trainer_folder, status=1)
    assert list(rows(listing, "status").values()) == ["damaged", "ok", "damaged"]
    assert (listing["best"], listing["latest"]) == ("checkpoint-6", "checkpoint-6")
    faults = [path[:12] for path, ok in verified(trainer_folder, status=1) if not ok]
    assert faults == ["checkpoint-4", "checkpoint-8"]


def test_shards_are_checked_once_through_their_index(trained, trainer_folder):
    newest = trainer_folder / "checkpoint-8"
    (newest / "model.safetensors").unlink()
    trained[1].save_pretrained(newest, max_shard_size=400)
    shards = sorted(newest.glob("model-*.safetensors"))
    assert len(shards) > 1
    for folder in (newest, trainer_folder):
        found = [path for path, _ in verified(folder)]
        assert sum(path.endswith("index.json") for path in found) == 1
        assert not any("-of-" in path for path in found)
    shards[0].unlink()
    problem = rows(cli_json("ls", trainer_folder, status=1), "problem")["checkpoint-8"]
    assert shards[0].name in problem


def test_long_trainer_logs_are_not_all_needed(folder):
    log = [{"step": step, "loss": step / 2, "note": "NaN" * 200_000} for step in range(1, 11)]
    for step in range(1, 11):
        write(folder, f"checkpoint-{step}/pytorch_model.bin")
        state = json.dumps({"global_step": step, "log_history": log}, indent=2) + "\n"
        (folder / f"checkpoint-{step}/trainer_state.json").write_text(state)
    os.truncate(folder / "checkpoint-2/trainer_state.json", 1000)
    listing = cli_json("ls", folder, status=1)
    assert rows(listing, "metrics")["checkpoint-1"] == {"loss": 0.5}
    assert rows(listing, "status")["checkpoint-2"] == "damaged" and listing["best"] is None


def test_plain_folder_says_where_its_steps_come_from(folder):
    for step in (9, 10, 100):
        write(folder, f"step-{step:08d}.pt", epoch=0, loss=np.float32(1 / step))
    os.truncate(folder / "step-00000100.pt", 200)
    listing = cli_json("ls", folder, status=1)
    assert (listing["layout"], listing["best"]) == ("plain", None)
    assert list(rows(listing, "step").values()) == [9, 10, 100]
    assert listing["latest"] == "step-00000010.pt"
    assert listing["notes"] == ["steps are taken from the file names"]
    ranked = cli_json("ls", folder, "--metric", "loss", "--mode", "max", status=1)
    assert ranked["best"] == "step-00000009.pt"
    assert "--mode" in cli("ls", folder, "--metric", "loss", status=2).stderr


def test_what_cannot_be_told_is_marked(folder):
    write(folder, "resnet18.pth")
    write(folder, "loss_0.25.pth")
    listing = cli_json("ls", folder)
    assert (listing["best"], listing["latest"]) == (None, None)
    assert list(rows(listing, "step").values()) == [None, None]
    assert "best ?; latest ?" in cli("ls", folder).stdout


def test_links_are_not_checkpoints_but_can_name_the_best(folder):
    for epoch in (1, 2):
        write(folder, f"model_epoch_{epoch}.pth")
    (folder / "best.pth").symlink_to(folder / "model_epoch_1.pth")
    (folder / "gone.pth").symlink_to("nowhere")
    listing = cli_json("ls", folder)
    assert rows(listing, "step") == {"model_epoch_1.pth": 1, "model_epoch_2.pth": 2}
    assert listing["best"] == "model_epoch_1.pth" and "gone.pth" in str(listing["notes"])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_only_score_tensors_are_read(folder, dtype):
    damage(write(folder, "1.pt", loss=torch.tensor([7, -0.375], dtype=dtype)[1]))
    assert rows(cli_json("ls", folder), "metrics") == {"1.pt": {"loss": -0.375}}
    assert verified(folder, status=1) == [("1.pt", False)]


def test_one_stray_name_does_not_decide_the_layout(folder):
    for name in ("ckpt_0.5_1.pt", "a_2.pt", "a_3.pt"):
        write(folder, name)
    listing = cli_json("ls", folder)
    assert (listing["layout"], len(listing["checkpoints"])) == ("plain", 3)


def test_a_group_that_lacks_a_member_is_damaged(folder):
    for name in ("model_a_e1Xs0.5.pth", "opt_a_e1Xs0.5.pth", "model_a_e2Xs0.9.pth"):
        write(folder, name)
    listing = cli_json("ls", folder, status=1)
    assert (listing["best"], listing["latest"]) == ("e1Xs0.5", "e1Xs0.5")
    assert "opt_a_e2Xs0.9.pth" in rows(listing, "problem")["e2Xs0.9"]
    assert ("e2Xs0.9", False) in verified(folder, status=1)


def test_the_best_score_so_far_is_not_a_later_file_s_own(folder):
    for step in (1, 2):
        write(folder, f"{step}.ckpt", steps=step, best_ckpt_score=3.0, best_ckpt_iteration=1)
    listing = cli_json("ls", folder)
    assert scores(listing) == {"1.ckpt": 3.0, "2.ckpt": None}
    assert (listing["best"], listing["mode"]) == ("1.ckpt", None)


def test_foreign_text_cannot_reach_the_terminal(folder):
    write(folder, "\x1b[2Jbest.pt", **{"\x1b[2Jloss": 1.0})
    for output in (cli("ls", folder).stdout, cli("ls", folder, "--json").stdout):
        assert "\x1b" not in output and "[2Jloss" in output and "[2Jbest" in output
