"""What is in another program's format is named, and is never called damaged."""

import bz2
import gzip
import io
import json
import lzma
import os
import pickle
import re
import shutil
import struct
import subprocess
import tarfile
import zipfile

import joblib
import numpy as np
import pyarrow
import pytest
import scipy.io
import torch
from pyarrow import feather, parquet

import waypost
from support import cli, cli_json, flip, rezip

STATE = {"w": np.arange(6.0), "step": 3}
TABLE = pyarrow.table({"w": STATE["w"]})


def written_by(write):
    file = io.BytesIO()
    write(file)
    return file.getvalue()


def zip_of(*names, method=zipfile.ZIP_STORED):
    def write(file):
        with zipfile.ZipFile(file, "w", method) as archive:
            for name in names:
                archive.writestr(name, TORCH if name.endswith(".pth") else b"{}")

    return written_by(write)


def tar(file):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a"))


def flax(size=70_000):
    """The layout of `flax.serialization.to_bytes({"params": {"w": array}, "step": 300})`."""
    array = b"\x93\x91\xce" + struct.pack(">I", size) + b"\xa5uint8"
    array += b"\xc6" + struct.pack(">I", size) + bytes(size)
    extension = b"\xc9" + struct.pack(">I", len(array)) + b"\x01" + array
    return b"\x82\xa6params\x81\xa1w" + extension + b"\xa4step\xcd\x01\x2c"


def orbax(folder, item=""):
    """The layout of a checkpoint or, given an item, of a CheckpointManager's step."""
    (folder / item / "d").mkdir(parents=True)
    (folder / "_CHECKPOINT_METADATA").write_text("{}")
    (folder / item / "_METADATA").write_text('{"tree_metadata": {}}')
    (folder / item / "manifest.ocdbt").write_bytes(b"\x0c\xdb\x3a\x2a")
    (folder / item / "d" / "0").write_bytes(b"\x28\xb5\x2f\xfd")
    return folder


def dumped(compress):
    return written_by(lambda file: joblib.dump(STATE, file, compress))


TORCH = written_by(lambda file: torch.save({"w": torch.ones(3)}, file))
LEGACY = written_by(
    lambda file: torch.save({"step": 1}, file, _use_new_zipfile_serialization=False)
)
NPZ = written_by(lambda file: np.savez(file, **STATE))
# What the onnx package writes for a graph of one Relu.
ONNX = (
    b'\x08\x0e\x12\x01p:3\n\x0c\n\x01x\x12\x01y"\x04Relu\x12\x01g'
    b"Z\x0f\n\x01x\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01"
    b"b\x0f\n\x01y\x12\n\n\x08\x08\x01\x12\x04\n\x02\x08\x01B\x02\x10\x1d"
)
SB3 = ("data", "pytorch_variables.pth", "policy.pth", "_stable_baselines3_version")

# Each has its bytes, and what the message says.
FOREIGN = {
    "npz": (NPZ, "NumPy .npz.*numpy.load"),
    "deflated npz": (written_by(lambda f: np.savez_compressed(f, **STATE)), "npz.*numpy.load"),
    "npy": (written_by(lambda file: np.save(file, STATE["w"])), "NumPy.*numpy.load"),
    "keras": (zip_of("metadata.json", "config.json", "model.weights.h5"), "Keras.*load_model"),
    "h5": (b"\x89HDF\r\n\x1a\n" + bytes(99), "HDF5.*h5py.*Keras"),
    "sb3": (zip_of(*SB3), "Stable-Baselines3.*PPO.load"),
    "zipped torch file": (zip_of("model.pth"), "zip file, but no checkpoint.*unzip"),
    "zip with a model.json": (zip_of("web/model.json"), "zip file"),
    "zip with a data.pkl": (zip_of("data.pkl"), "zip file"),
    "zip of a folder with a data.pkl": (zip_of("a/data.pkl", "a/notes.txt"), "zip file"),
    "bzip2 zip": (zip_of("notes.txt", method=zipfile.ZIP_BZIP2), "zip file"),
    "empty zip": (zip_of(), "empty zip"),
    "flax": (flax(), "msgpack.*Flax.*msgpack_restore"),
    "joblib": (dumped(0), "a joblib file.*joblib.load"),
    **{
        f"joblib {method}": (dumped(method), "joblib file.*joblib.load")
        for method in ("zlib", "gzip", "bz2", "xz", "lzma")
    },
    **{f"pickle {n}": (pickle.dumps(STATE, n), "plain pickle.*pickle.load") for n in (0, 1, 2, 5)},
    "gzip": (gzip.compress(LEGACY), "gzip data.*gunzip"),
    "tar": (written_by(tar), "tar archive"),
    "json": (b'{"hidden_size": 8}\n', "JSON file.*json.load"),
    "parquet": (written_by(lambda f: parquet.write_table(TABLE, f)), "Parquet.*read_table"),
    "feather": (written_by(lambda f: feather.write_feather(TABLE, f)), "Feather.*read_table"),
    "matlab": (written_by(lambda file: scipy.io.savemat(file, STATE)), "MATLAB.*loadmat"),
    "onnx": (ONNX, "ONNX.*onnx.load"),
    "gguf": (b"GGUF\3\0\0\0" + bytes(16), "GGUF"),
}


def assert_not_blamed(text, tmp_path):
    assert not re.search("damage|another copy", text.replace(str(tmp_path), ""), re.IGNORECASE)


@pytest.mark.parametrize("kind", FOREIGN)
def test_a_foreign_file_is_named_and_not_blamed(path, tmp_path, kind):
    data, named = FOREIGN[kind]
    path.write_bytes(data)
    with pytest.raises(waypost.DamagedError) as refusal:
        waypost.load(path)
    report = waypost.verify(path)
    assert report.foreign and not report.ok and not report.checksummed
    for text in (
        str(refusal.value),
        *report.problems,
        cli("verify", path, status=2).stdout,
        cli("show", path, status=2).stderr,
        cli("ls", tmp_path).stdout,
    ):
        assert re.search(named, text)
        assert_not_blamed(text, tmp_path)


READERS = {
    "numpy.load": np.load,
    "joblib.load": joblib.load,
    "pickle.load": pickle.load,
    "json.load": json.load,
    "zipfile.ZipFile": zipfile.ZipFile,
}


@pytest.mark.parametrize("kind", [k for k in FOREIGN if re.match("(defl|np|job|pic|js|.*zip )", k)])
def test_the_call_that_is_named_reads_the_file(path, kind):
    path.write_bytes(FOREIGN[kind][0])
    calls = re.findall("|".join(READERS), waypost.verify(path).problems[0])
    with path.open("rb") as file:
        assert READERS[calls[0]](file) is not None


@pytest.mark.parametrize(
    "compress",
    [gzip.compress, bz2.compress, lzma.compress, lambda x: lzma.compress(x, lzma.FORMAT_ALONE)],
)
def test_the_command_that_is_named_unpacks_a_checkpoint(path, compress):
    path.write_bytes(compress(LEGACY))
    command = re.search("unpack it with '(.*?)'", waypost.verify(path).problems[0])[1].split()
    if not shutil.which(command[0]):
        pytest.skip(f"needs {command[0]}")
    unpacked = subprocess.run([*command, path], capture_output=True, check=True).stdout
    assert waypost.load(io.BytesIO(unpacked)) == {"step": 1}


@pytest.mark.parametrize(
    "data", [TORCH, LEGACY, NPZ, ONNX, flax(9), pickle.dumps({"a": 1})], ids=lambda data: len(data)
)
def test_no_file_that_is_cut_off_passes_for_foreign(path, data):
    path.write_bytes(data)
    for size in reversed(range(len(data))):
        os.truncate(path, size)
        report = waypost.verify(path)
        assert not report.ok and not report.foreign, size


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ('{"error":"Invalid username or password."}', "server's reply"),
        ('{\n "metadata": {\n  "total_size": 1\n }', "index of shards that lacks"),
        ('{"metadata": {"total_size": 1}, "weight_mbp": {"w": "a"}}', "index of shards that lacks"),
    ],
)
def test_a_failed_download_or_a_broken_index_is_no_foreign_json(path, text, named):
    path.write_text(text)
    report = waypost.verify(path)
    assert not report.foreign and named in report.problems[0]


@pytest.mark.parametrize("data", [TORCH, LEGACY], ids=["zip", "legacy"])
def test_no_flipped_byte_makes_a_torch_file_foreign(path, data):
    path.write_bytes(data)
    for at in range(len(data)):
        flip(path, at)
        assert not waypost.verify(path).foreign, at
        flip(path, at)


@pytest.mark.parametrize("save", [torch.save, waypost.save])
def test_a_torch_file_that_lost_its_pickle_is_damaged(path, tmp_path, save):
    save({"w": torch.ones(3)}, tmp_path / "whole")
    rezip(tmp_path / "whole", path, lambda name, data: None if "data.pkl" in name else data)
    assert "DAMAGED" in cli("verify", path, status=1).stdout


def test_foreign_files_beside_checkpoints_are_named_and_passed_over(run, folder, tmp_path):
    run.save(1, state={"w": torch.ones(3)}).wait()
    for name, kind in {
        "a.npz": "npz",
        "b.npz": "npz",
        "m.keras": "keras",
        "c.json": "json",
    }.items():
        (folder / name).write_bytes(FOREIGN[kind][0])
    orbax(folder / "jax")
    named = ["a.npz", "b.npz", "jax", "m.keras"]
    assert [each["name"] for each in cli_json("ls", folder)["foreign"]] == named
    checked = cli_json("verify", folder)
    assert checked["ok"] and len(checked["files"]) == 1
    assert [each["path"] for each in checked["foreign"]] == [str(folder / name) for name in named]
    for command in ("ls", "verify"):
        text = cli(command, folder).stdout
        assert re.search("a.npz', '.*b.npz': each is a NumPy", text)
        assert_not_blamed(text, tmp_path)


def test_a_foreign_file_with_a_checkpoints_name_gets_no_all_clear_and_hides_no_damage(tmp_path):
    (tmp_path / "step-00000001.pt").write_bytes(TORCH)
    (tmp_path / "step-00000002.pt").write_bytes(flax())
    listing = cli_json("ls", tmp_path)
    assert [row["status"] for row in listing["checkpoints"]] == ["ok", "foreign"]
    assert listing["latest"] == "step-00000001.pt"
    checked = cli_json("verify", tmp_path, status=2)
    assert [(x["ok"], x["foreign"]) for x in checked["files"]] == [(True, False), (False, True)]
    assert checked["foreign"] == []
    (tmp_path / "step-00000003.pt").write_bytes(TORCH[:-9])
    cli("verify", tmp_path, status=1)


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ("checkpoint-5", "an Orbax checkpoint.*StandardCheckpointer"),
        ("steps/1", "a step of an Orbax run.*CheckpointManager"),
        ("steps", "a step of an Orbax run.*CheckpointManager"),
        (".", "an Orbax checkpoint.*StandardCheckpointer"),
    ],
)
def test_an_orbax_folder_is_named_and_not_blamed(tmp_path, given, named):
    (orbax(tmp_path / "checkpoint-5") / "config.json").write_text("{}")  # Like a Trainer's folder.
    for step in ("1", "2"):
        orbax(tmp_path / "steps" / step, "default")
    path = tmp_path / given
    with pytest.raises(IsADirectoryError) as refusal:
        waypost.load(path)
    report = waypost.verify(path)
    assert report.foreign and not report.ok
    for text in (
        str(refusal.value),
        *report.problems,
        cli("verify", path, status=2).stdout,
        cli("show", path, status=2).stderr,
        cli("ls", path).stdout,
    ):
        assert re.search(named, text) and "zstd" not in text
        assert_not_blamed(text, tmp_path)


def test_a_torch_file_inside_an_orbax_step_is_still_checked(tmp_path):
    (orbax(tmp_path / "1", "default") / "model.pt").write_bytes(TORCH[:-9])
    assert "DAMAGED" in cli("verify", tmp_path, status=1).stdout


def test_a_foreign_part_of_a_checkpoint_is_not_blamed_unless_another_is_torn(tmp_path):
    (tmp_path / "model_a_e001.pth").write_bytes(pickle.dumps(STATE))
    (tmp_path / "opt_a_e001.pth").write_bytes(TORCH)
    assert cli_json("ls", tmp_path)["checkpoints"][0]["status"] == "foreign"
    with pytest.raises(waypost.DamagedError, match="model_a_e001.*plain pickle") as refusal:
        waypost.load(tmp_path / "e001")
    assert_not_blamed(str(refusal.value), tmp_path)
    (tmp_path / "opt_a_e001.pth").write_bytes(TORCH[:-9])
    assert cli_json("ls", tmp_path, status=1)["checkpoints"][0]["status"] == "damaged"


def test_a_foreign_file_in_a_checkpoints_place_is_a_loss_and_is_never_deleted(folder):
    model = torch.nn.Linear(1, 1)
    with waypost.Run(folder) as run:
        run.track(model=model)
        first, second = (run.save(step).wait().path for step in (1, 2))
    second.write_bytes(NPZ)
    stranger = folder / "step-00000099.pt"
    stranger.write_bytes(NPZ)
    listing = cli_json("ls", folder, status=1)
    assert [row["status"] for row in listing["checkpoints"]] == ["ok", "damaged"]
    assert re.search("taken the checkpoint's place.*NumPy", listing["checkpoints"][1]["problem"])
    assert [each["name"] for each in listing["foreign"]] == [stranger.name]
    assert "taken the checkpoint's place" in cli("verify", folder, status=1).stdout

    with waypost.Run(folder, keep=waypost.Last(1)) as run:
        run.track(model=model)
        with pytest.warns(UserWarning, match="NumPy"):
            assert run.resume().step == 1
        cli("prune", folder, status=1)
        assert first.exists()
        for step in (2, 3, 99, 100):
            run.save(step).wait()
    assert second.read_bytes() == stranger.read_bytes() == NPZ
