"""Whatever is listed, every reader takes: a Trainer's folders, and groups of files."""

import math
import os
import shutil

import pytest
import torch

import waypost
from support import assert_same, cli, cli_json, damage, flip
from support.compat import net, sgd, value_of
from waypost.compat import Checkpoint, ModelSaver

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
pytest.importorskip("transformers")
import transformers
from safetensors.torch import load_file, save_file

from waypost.transformers import SealCheckpoints

ENTRIES = ["model", "optimizer", "rng_state", "scheduler", "trainer_state"]


def gpt():
    """Its weights pass 1 MiB, above which a file is compared only as its tensors are read."""
    sizes = {"vocab_size": 20_000, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 1}
    config = transformers.GPT2Config(
        **sizes, bos_token_id=0, eos_token_id=0, tie_word_embeddings=False
    )
    return transformers.GPT2LMHeadModel(config)


def train(folder, kind):
    model = gpt()
    if kind == "adapter":
        # The one file of weights that PEFT writes.
        adapter = {"lm_head.lora_A.weight": model.lm_head.weight.data}
        model.save_pretrained = lambda to, **_: save_file(
            adapter, f"{to}/adapter_model.safetensors"
        )
    if kind == "sharded":
        whole = model.save_pretrained
        model.save_pretrained = lambda *args, **more: whole(*args, **more, max_shard_size="700KB")
    rows = [{"input_ids": row, "labels": row} for row in torch.arange(32).reshape(8, 4)]
    scores = iter([1.0, math.inf, 2.0])
    args = transformers.TrainingArguments(
        str(folder),
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        learning_rate=0.01,
        max_steps=3,
        save_steps=1,
        eval_strategy="steps",
        eval_steps=1,
        metric_for_best_model="score",
        greater_is_better=False,
    )
    transformers.Trainer(
        model,
        args,
        train_dataset=rows,
        eval_dataset=rows[:1],
        compute_metrics=lambda _: {"score": next(scores)},
        callbacks=[] if kind == "unsealed" else [SealCheckpoints()],
    ).train()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Gives a copy of the output of a Trainer, which trains once for each kind."""
    root = tmp_path_factory.mktemp("trained")

    def copy(kind, target):
        if not (root / kind).exists():
            train(root / kind, kind)
        return shutil.copytree(root / kind, target)

    return copy


def weights_in(checkpoint):
    files = sorted(checkpoint.glob("*.safetensors"))
    return {key: tensor for file in files for key, tensor in load_file(file).items()}


def take_with_every_reader(first, second, key, output):
    """Returns the mean under `key`."""
    assert waypost.verify(first).ok
    cli("verify", first)
    assert cli_json("show", first, "--stats")["tensors"]
    cli("diff", first, first)
    cli("diff", first, second, status=1)
    cli("convert", first, output, "--force")
    cli("diff", first, output)
    narrowed = ["--key", key] if key else []
    cli("average", first, second, *narrowed, "-o", output, "--force")
    mean = waypost.average([first, second], key)
    assert_same(waypost.load(output), mean)
    return mean


def refuse_with_every_reader(path, output, match):
    for read in (
        waypost.load,
        lambda p: waypost.load(p, mmap=True),
        lambda p: waypost.average([p]),
    ):
        with pytest.raises(waypost.DamagedError, match=match):
            read(path)
    assert not waypost.verify(path).ok
    cli("show", path, "--stats", status=1)
    cli("convert", path, output, status=1)
    cli("average", path, "-o", output, status=1)
    assert "error" in cli_json("diff", path, path, status=1)
    assert not output.exists()


@pytest.mark.parametrize("kind", ["sealed", "unsealed", "sharded", "adapter"])
def test_every_reader_takes_a_trainers_checkpoint(kind, trained, folder, path):
    trained(kind, folder)
    first, second, third = (folder / row["name"] for row in cli_json("ls", folder)["checkpoints"])
    assert (kind == "sharded") == (first / "model.safetensors.index.json").exists()
    state = waypost.load(second)
    assert list(state) == ENTRIES
    torch.testing.assert_close(state["model"], weights_in(second), rtol=0, atol=0)
    assert_same(state["optimizer"], torch.load(second / "optimizer.pt"))
    assert state["trainer_state"]["log_history"][-1]["eval_score"] == math.inf
    assert list(waypost.load(second, keys=["scheduler"])) == ["scheduler"]
    assert waypost.verify(first).checksummed == (kind != "unsealed")
    with pytest.raises(waypost.MismatchError, match=r"no entry 'modle'.*'optimizer'"):
        waypost.load(second, keys=["model", "modle"])

    mean = take_with_every_reader(first, second, "model", path)
    ours, theirs = weights_in(first), weights_in(second)
    torch.testing.assert_close(mean, {key: (ours[key] + theirs[key]) / 2 for key in ours})
    if kind != "adapter":
        gpt().load_state_dict(mean)
    for option, chosen in [("--last", [second, third]), ("--best", [first, third])]:
        result = cli_json("average", folder, option, 2, "-o", path, "--force")
        assert result["inputs"] == list(map(str, chosen))
    assert "--last" in cli("average", folder, "-o", path, "--force", status=2).stderr


def test_a_view_loads_and_averages_a_trainers_checkpoints(trained, folder, tmp_path):
    run = waypost.open(trained("sealed", folder))
    assert list(run.latest.load(keys=["model"])) == ["model"]
    assert waypost.average(run.checkpoints[::-1])["trainer_state"]["global_step"] == 3
    (tmp_path / "link").symlink_to(run.latest.path)
    assert list(waypost.load(tmp_path / "link")) == ENTRIES


@pytest.mark.parametrize("member", ["model.safetensors", "optimizer.pt", "trainer_state.json"])
@pytest.mark.parametrize("fault", ["flipped", "swapped", "missing"])
def test_a_sealed_checkpoint_with_a_wrong_member_is_refused(member, fault, trained, folder, path):
    checkpoint = trained("sealed", folder) / "checkpoint-2"
    if fault == "flipped":
        flip(checkpoint / member, (checkpoint / member).stat().st_size // 2)
    elif fault == "swapped":
        shutil.copy(folder / "checkpoint-1" / member, checkpoint)
    else:
        (checkpoint / member).unlink()
    refuse_with_every_reader(checkpoint, path, "checksum|" + member)
    assert waypost.load(checkpoint, keys=["scheduler"])["scheduler"]["last_epoch"] == 2


def test_a_changed_shard_is_refused_when_only_the_model_is_read(trained, folder):
    checkpoint = trained("sharded", folder) / "checkpoint-2"
    shard = max(checkpoint.glob("model-*"))
    flip(shard, shard.stat().st_size - 1)
    with pytest.raises(waypost.DamagedError, match=shard.name):
        waypost.load(checkpoint, keys=["model"])
    assert list(waypost.load(checkpoint, verify=False)) == ENTRIES


def test_a_checkpoint_that_lost_its_seal_is_refused(trained, folder, path):
    checkpoint = trained("sealed", folder) / "checkpoint-2"
    flip(checkpoint / ".waypost-record", 20)
    refuse_with_every_reader(checkpoint, path, "record is unreadable")
    (checkpoint / ".waypost-record").unlink()
    refuse_with_every_reader(checkpoint, path, "seal is missing")


def save_groups(folder, old):
    model = net()
    optimizer = sgd(model)
    helper = Checkpoint(folder)
    helper.add_model("my_net", model, optimizer)
    suffixes = ["e1Xs0.9", "e2Xs0.1", "e3Xs0.5"]
    for value, suffix in enumerate(suffixes, 1):
        torch.nn.init.constant_(model.weight, value)
        if old:
            folder.mkdir(exist_ok=True)
            torch.save(model.state_dict(), folder / f"model_my_net_{suffix}.pth")
            torch.save(optimizer.state_dict(), folder / f"opt_my_net_{suffix}.pth")
        else:
            helper.checkpoint(suffix)
    return helper, [folder / suffix for suffix in suffixes]


@pytest.mark.parametrize("kind", ["saved", "old", "imported"])
def test_every_reader_takes_a_group(kind, folder, path):
    helper, (first, second, _) = save_groups(folder, old=kind != "saved")
    if kind == "imported":
        helper.checkpoint("e4Xs0.0")
    assert cli_json("ls", folder)["checkpoints"][0]["name"] == first.name
    assert list(waypost.load(first)) == ["model_my_net", "opt_my_net"]
    assert list(waypost.load(first, keys=["opt_my_net"])) == ["opt_my_net"]
    mean = take_with_every_reader(first, second, "model_my_net", path)
    net().load_state_dict(mean)
    assert value_of(mean) == 1.5
    cli("average", folder, "--last", 3, "-o", path, "--force")
    assert value_of(waypost.load(path)["model_my_net"]) == pytest.approx(
        8 / 3 if kind == "imported" else 2
    )
    with pytest.raises(FileNotFoundError):
        waypost.load(folder / "e9Xs0.9")

    damage(folder / f"model_my_net_{first.name}.pth")
    refuse_with_every_reader(first, folder / "out.pt", "checksum")
    (folder / f"opt_my_net_{second.name}.pth").unlink()
    refuse_with_every_reader(second, folder / "out.pt", "is missing")


def test_a_group_with_another_saves_file_is_refused(folder, path):
    save_groups(folder, old=False)
    first, second, _ = waypost.open(folder).checkpoints
    assert value_of(second.load()["model_my_net"]) == 2
    shutil.copy(*(folder / f"model_my_net_{each.path.name}.pth" for each in (first, second)))
    refuse_with_every_reader(second.path, path, "model_my_net")


class SavesItself:
    def save(self, path, metadata):
        save_file({"weight": torch.full((2, 2), float(metadata["epoch"]))}, path)


def test_a_model_savers_file_is_compared_with_its_manifest(folder, path):
    saver = ModelSaver(1, folder, "{}.safetensors", False, lambda _, epoch: {"epoch": epoch})
    for epoch in (1, 2):
        saver.on_epoch_end(SavesItself(), epoch)
    first, second = (each.path for each in waypost.open(folder).checkpoints)
    assert value_of(take_with_every_reader(first, second, None, path)) == 1.5
    assert waypost.verify(first).checksummed

    shutil.copy(first, second)
    refuse_with_every_reader(second, folder / "out.pt", r"delete .*\.waypost/groups/2")
    (folder / ".waypost" / "groups" / second.name).unlink()
    assert value_of(waypost.load(second)) == 1


def test_a_file_that_only_has_a_groups_name_is_itself(folder):
    _, (first, *_) = save_groups(folder, old=False)
    torch.save({"weight": torch.ones(1)}, first)
    assert list(waypost.load(first)) == list(waypost.average([first])) == ["weight"]


@pytest.mark.parametrize("save", [waypost.save, torch.save])
def test_a_model_savers_file_that_was_rewritten_loads_with_a_warning(folder, save):
    ModelSaver(1, folder, "{}.pt").on_epoch_end(torch.nn.Linear(1, 1), 1)
    save({"note": 1}, folder / "1.pt")
    with pytest.warns(UserWarning, match="not the file that was saved"):
        assert waypost.load(folder / "1.pt") == {"note": 1}
