"""What each release stored must open for ever, and a later format must be left alone."""

import argparse
import json
import os
import random
import runpy
import shutil
import zipfile
import zlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import waypost
from support import ROOT, assert_same, cli, cli_json, names, steps
from support.ranks import on_ranks
from waypost import Best, Every, Last, compat

RELEASE = ROOT / "tests" / "released" / "0.1"
made = SimpleNamespace(**runpy.run_path(str(RELEASE / "make.py")))
RULES = [Last(1), Best(1, "loss", "min"), Every(100)]


@pytest.fixture
def files(tmp_path):
    """A copy with no links and no empty folders, in which all files are equally old."""
    copy = shutil.copytree(RELEASE / "files", tmp_path / "files", copy_function=shutil.copyfile)
    for path in copy.rglob("*"):
        os.utime(path, (1e9, 1e9))
    return copy


def assert_trained(objects, step):
    expected = made.trained(step)
    assert_same(objects["model"].state_dict(), expected["model"].state_dict())
    assert_same(*(each["optimizer"].state_dict()["state"] for each in (objects, expected)))


def assert_seeded(number):
    def draws():
        return random.random(), np.random.rand(), torch.rand(1).item()

    found = draws()
    made.seed(number)
    assert found == draws()


def weights(step):
    return made.trained(step)["model"].state_dict()


def test_every_checkpoint_verifies(files):
    folders = [each.parent for each in files.rglob(".waypost")]
    loose = [files / "values.pt", files / "tensors.safetensors", files / "compat/model.checkpoint"]
    found = cli_json("verify", *folders, *loose)["files"]
    assert len(folders) == 8 and len(found) == 17
    assert all(each["ok"] and each["checksummed"] for each in found)


@pytest.mark.parametrize("mmap", [False, True])
def test_single_files_open_whole(files, mmap):
    values = waypost.load(files / "values.pt", mmap=mmap)
    assert_same(values, made.values())
    assert values["tied"] is values["twin"]
    assert values["view"].data_ptr() == values["tied"].data_ptr()
    tensors = waypost.load(files / "tensors.safetensors", mmap=mmap)
    assert_same(dict(sorted(tensors.items())), dict(sorted(made.tensors().items())))
    assert tensors["tied"].data_ptr() == tensors["twin"].data_ptr()


def resume_and_save(run):
    objects, own = made.trained(0), np.random.PCG64()
    with run, waypost.SharedStore() as store:
        run.track(objects, store=store, own=own)
        assert run.resume().load(keys=["epoch"]) == {"epoch": 50}
        assert_seeded(5)
        assert_trained(objects, 5)
        assert own.state == np.random.PCG64(5).state
        assert_same(store["weights"], weights(5))
        assert store["games"] == 5 and store.version("games") >= 5
        assert store.series("reward") == [(step, -loss) for step, loss in made.LOSSES.items()]
        run.save(6, {"loss": 0.5})
        run.save(7, {"loss": 9.0})


@pytest.mark.parametrize("linked", [False, True])
def test_a_run_keeps_its_past_and_goes_on(files, linked):
    folder = files / "run"
    if linked:
        (folder / "best.pt").symlink_to("step-00000002.pt")
        (folder / "latest.pt").symlink_to("step-00000005.pt")
    view = waypost.open(folder)
    assert [(each.step, each.pinned) for each in view.checkpoints] == [
        (1, False), (2, False), (5, True),
    ]  # fmt: skip
    assert {each.step: each.metrics["loss"] for each in view.history} == made.LOSSES
    assert (view.best.step, view.best.metrics) == (2, {"loss": 1.0, "bleu": 0.25})
    assert_same(view.best.load()["model"], weights(2))
    assert cli_json("ls", folder)["rules"] == ["Last(1)", "Best(1, loss, min)", "Every(100)"]

    resume_and_save(waypost.Run(folder, keep=RULES))
    assert steps(view) == [1, 5, 6, 7] and len(view.history) == 7
    assert os.readlink(folder / "best.pt") == "step-00000006.pt"


def test_a_mirror_resumes_on_an_empty_machine_and_goes_on(files, folder):
    pytest.importorskip("fsspec")
    url = (files / "mirror").as_uri()
    assert [each.step for each in waypost.open(url).history] == list(made.LOSSES)
    resume_and_save(waypost.Run(folder, keep=[Last(1)], mirror=url))
    assert names(files / "mirror") == ["step-00000005.pt", "step-00000007.pt"]


def test_a_distributed_run_resumes_on_its_two_ranks_and_goes_on(files):
    distributed = pytest.importorskip("waypost.distributed", exc_type=ImportError)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import DTensor, Shard

    whole = torch.arange(8.0).reshape(4, 2)

    def job(rank):
        mesh = init_device_mesh("cpu", (2,))
        objects, own = made.trained(0), {"rank": None}
        shards = {"rows": DTensor.from_local(torch.zeros(2, 2), mesh, [Shard(0)])}
        with distributed.Run(files / "distributed") as run:
            run.track(objects, shards=shards)
            run.track_local(own=own)
            assert run.resume().metrics == {"loss": 1.0}
            assert_seeded(rank)
            assert_trained(objects, 2)
            assert_same(shards["rows"].to_local(), whole.chunk(2)[rank])
            run.save(3)
        return own["rank"]

    assert on_ranks(2, job) == [0, 1]
    view = waypost.open(files / "distributed")
    assert steps(view) == [2, 3]
    assert_same(view.checkpoints[0].load()["shards"]["rows"], whole)


def test_a_sealed_trainer_folder_resumes_and_rotates(files, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    pytest.importorskip("transformers", "5", "it cannot read the state that version 5 wrote")
    from waypost.transformers import SealCheckpoints, latest_checkpoint

    folder = files / "trainer"
    assert latest_checkpoint(folder) == str(folder / "checkpoint-3")
    assert waypost.load(folder / "checkpoint-3/model.safetensors")["weight"].tolist() == [-1.5] * 2
    trainer = made.trainer(folder, 4, SealCheckpoints())
    trainer.train(resume_from_checkpoint=latest_checkpoint(folder))
    assert trainer.model.weight.tolist() == [-2.0] * 2
    assert names(folder) == ["checkpoint-4"]
    assert [each.step for each in waypost.open(folder).history] == [1, 2, 3, 4]


def test_compat_checkpoint_remembers_the_order_of_its_saves(files):
    objects, several = made.trained(0), compat.Checkpoint(files / "compat/several", max_n=2)
    several.add_model("net", *objects.values())
    several.add_checkpoints()
    assert several.checkpoints == ["b", "a"] and several.load("a")
    assert_trained(objects, 3)
    assert several.checkpoint("d") == ["b"]


def test_compat_model_saver_goes_on(files):
    folder, model = files / "compat/saver", made.trained(4)["model"]
    saver = compat.ModelSaver(2, folder, "epoch_{}.pt")
    saver.on_train_start(model)
    saver.on_epoch_end(model, 4)
    saved = waypost.open(folder).checkpoints
    assert [(each.step, each.metrics.get("loss")) for each in saved] == [
        (0, 0.5), (2, 0.5), (4, None),
    ]  # fmt: skip
    for name, step in {"initial": 0, "2": 2, "4": 4}.items():
        assert_same(waypost.load(folder / f"epoch_{name}.pt")["weight"], weights(step)["weight"])


def test_compat_manager_keeps_its_ranking(files):
    manager = compat.CheckpointManager(files / "compat/scored", keep=1)
    expected = {"args": argparse.Namespace(rate=0.5), "state_dict": weights(2), "others": None}
    assert_same(manager.load_best(), expected)
    manager.save(made.trained(4)["model"], None, 3.0, step=4)
    assert names(files / "compat/scored") == ["ckpt_1.000000_2.pt", "ckpt_3.000000_4.pt"]


def test_compat_train_checkpoints_keeps_its_queue(files):
    folder, objects = files / "compat/queue", made.trained(0)
    queue = compat.TrainCheckpoints(folder, num_ckpts=1)
    assert (queue.best_ckpt_score, queue.best_ckpt_iteration) == (1.0, 2)
    assert queue.restore(folder / "3.ckpt", **objects)["steps"] == 3
    assert_trained(objects, 3)
    assert os.readlink(queue.save(4, 3.0, **objects)) == "2.ckpt"
    assert names(folder) == ["2.ckpt", "4.ckpt", "best.ckpt", "latest.ckpt"]


def test_compat_shared_storage_gets_its_series_back(files):
    storage = compat.SharedStorage(waypost.load(files / "compat/model.checkpoint"), None)
    assert_same(storage.get_checkpoint(), {"weights": weights(3), "training_step": 3})
    assert storage.get_timestamp_info("reward") == [(7, 1.5)]


def crc(data):
    return b"%08x" % zlib.crc32(data)


def raise_version(path):
    """Makes it version 2, with sound checksums, by docs/format.md and with none of our code."""
    data, old, new = path.read_bytes(), b'"version":1', b'"version":2'
    if path.suffix == ".safetensors":
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        own, tensors = header.pop("__metadata__"), made.tensors()
        lines = ["pt", "2", own["waypost.crc32"], own["waypost.traits"]]
        for name in sorted(header):
            dtype = str(tensors[name].dtype).removeprefix("torch.")
            lines.append(f"{name} {dtype} {','.join(map(str, header[name]['shape']))}")
        digest = crc("".join(line + "\n" for line in lines).encode())
        data = data.replace(own["waypost.digest"].encode(), digest)
        data = data.replace(b'"waypost.version":"1"', b'"waypost.version":"2"')
    elif data.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            record, directory = archive.read(archive.namelist()[0]), archive.start_dir
        if record:
            sums = (
                zlib.crc32(each).to_bytes(4, "little")
                for each in (record, record.replace(old, new))
            )
            data = data.replace(*sums).replace(record, record.replace(old, new))
        data = data[: -len(b"001 01234567")] + b"002 "
        data += crc(data[directory:])
    else:
        *earlier, last = data.splitlines(keepends=True)
        text = last[9:-1].replace(old, new)
        data = b"".join(earlier) + crc(text) + b" " + text + b"\n"
    path.write_bytes(data)


def contents(folder):
    paths = (each for each in folder.rglob("*") if each.is_file())
    return {each: each.read_bytes() for each in paths if each.name not in ("locks", "writer")}


def refusal():
    return pytest.raises(waypost.Error, match="format version 0*2; upgrade Waypost")


@pytest.mark.parametrize("name", ["values.pt", "tensors.safetensors", "run/step-00000005.pt"])
def test_a_newer_file_is_refused_and_not_called_damaged(files, name):
    raise_version(files / name)
    for use in (waypost.load, waypost.verify):
        with refusal() as caught:
            use(files / name)
        assert not isinstance(caught.value, waypost.DamagedError)
    assert "upgrade Waypost" in cli_json("verify", files / name, status=2)["files"][0]["error"]


@pytest.mark.parametrize(
    "name",
    [
        "run/step-00000001.pt",
        "run/.waypost/settings",
        "run/.waypost/journal",
        "distributed/step-00000002/.waypost-record",
        "trainer/checkpoint-3/.waypost-record",
        "compat/several/.waypost/groups/b",
    ],
)
def test_a_folder_with_anything_newer_is_refused_and_left_as_it_is(files, name):
    raise_version(files / name)
    folder = next(each for each in (files / name).parents if (each / ".waypost").is_dir())
    before = contents(folder)
    with refusal():
        waypost.Run(folder, keep=[Last(1)])
    with refusal():
        compat.TrainCheckpoints(folder, num_ckpts=1)
    for command in ("ls", "prune"):
        assert "upgrade Waypost" in cli(command, folder, status=2).stderr
    assert contents(folder) == before


@pytest.mark.parametrize("name", ["step-00000005.pt", ".waypost/settings", ".waypost/journal"])
def test_a_newer_mirror_is_refused_and_left_as_it_is(files, folder, name):
    pytest.importorskip("fsspec")
    raise_version(files / "mirror" / name)
    before = contents(files / "mirror")
    with refusal(), waypost.Run(folder, keep=[Last(1)], mirror=(files / "mirror").as_uri()) as run:
        run.resume()
    assert contents(files / "mirror") == before
