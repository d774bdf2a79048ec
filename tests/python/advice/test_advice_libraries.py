"""A file that another library or program really wrote is read in the way that its message names."""

import os
import pkgutil
import re
import shutil
import subprocess

import numpy as np
import pytest
import torch

import waypost
from support import assert_same
from support.advice import error_of, paste

VALUES = np.arange(3, dtype=np.float32)
STATE = {"w": torch.from_numpy(VALUES)}


def advice_on(path, kind):
    return error_of(waypost.DamagedError, kind, waypost.load, path).partition(kind)[2]


def readers_of(path, kind):
    """The functions that the message names in full, in its order."""
    return map(pkgutil.resolve_name, re.findall(r"\w+(?:\.\w+)+", advice_on(path, kind)))


@pytest.fixture
def git(tmp_path, monkeypatch):
    """Runs git in a folder, with nobody's settings and no remote but folders."""
    for name in [each for each in os.environ if each.startswith("GIT_")]:
        monkeypatch.delenv(name)  # In a hook they point at the project's own repository.
    (settings := tmp_path / "gitconfig").write_text("[user]\nname = Test\nemail = test@invalid\n")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(settings))
    monkeypatch.setenv("GIT_CONFIG_NOSYSTEM", "1")
    monkeypatch.setenv("GIT_ALLOW_PROTOCOL", "file")
    monkeypatch.setenv("HOME", str(tmp_path))
    return lambda folder, *words: subprocess.run(["git", "-C", folder, *words], check=True)


def clone_of_a_checkpoint(git, tmp_path, *commands):
    """The commands get the checkpoint into the index of the repository that is then cloned."""
    (origin := tmp_path / "origin").mkdir()
    waypost.save(STATE, origin / "model.pt")
    for command in ("init", *commands, "commit -m Checkpoint"):
        git(origin, *command.split())
    git(tmp_path, "clone", origin.as_uri(), "clone")
    return tmp_path / "clone"


def commands_for(path, kind):
    return re.findall("'(.*?)'", advice_on(path, kind))


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")
@pytest.mark.parametrize("is_set_up", [True, False])
def test_git_lfs_fetches_the_file_of_a_pointer(git, tmp_path, monkeypatch, is_set_up):
    if is_set_up:
        git(tmp_path, "lfs", "install", "--skip-smudge", "--skip-repo")
    commands = "lfs install --local", "lfs track *.pt", "add ."
    monkeypatch.chdir(clone_of_a_checkpoint(git, tmp_path, *commands))
    pull, install = commands_for("model.pt", "a Git LFS pointer")
    paste(pull if is_set_up else f"{install} && {pull}")
    assert_same(waypost.load("model.pt"), STATE)


@pytest.mark.skipif(not shutil.which("git-annex"), reason="needs git-annex")
def test_git_annex_fetches_the_file_of_a_pointer(git, tmp_path, monkeypatch):
    commands = "annex init", "-c annex.addunlocked=true annex add model.pt"
    monkeypatch.chdir(clone_of_a_checkpoint(git, tmp_path, *commands))
    paste(*commands_for("model.pt", "a git-annex pointer"))
    assert_same(waypost.load("model.pt"), STATE)


def test_joblib_reads_what_it_packed_with_lz4(path):
    pytest.importorskip("lz4")
    pytest.importorskip("joblib").dump({"w": VALUES}, path, compress="lz4")
    (read,) = readers_of(path, "LZ4 data")
    assert_same(read(path), {"w": VALUES})


def test_h5py_reads_its_file(path):
    with pytest.importorskip("h5py").File(path, "w") as file:
        file["w"] = VALUES
    with next(readers_of(path, "an HDF5 file"))(path) as file:
        assert_same(file["w"][:], VALUES)


@pytest.fixture
def new_keras_model(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_TORCH_DEVICE", "cpu")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))  # Its import writes a file of settings.
    keras = pytest.importorskip("keras")
    return lambda: keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])


@pytest.mark.parametrize(("name", "kind"), [("a.keras", "a Keras model"), ("a.h5", "an HDF5 file")])
def test_keras_reads_its_model(tmp_path, new_keras_model, name, kind):
    (model := new_keras_model()).save(path := tmp_path / name)
    *_, read = readers_of(path, kind)
    assert_same(read(path).get_weights(), model.get_weights())


def test_a_keras_model_reads_its_weights(tmp_path, new_keras_model):
    saved, other = new_keras_model(), new_keras_model()
    saved.save_weights(path := tmp_path / "a.weights.h5")
    getattr(other, re.search(r"the model's (\w+)", advice_on(path, "an HDF5 file"))[1])(path)
    assert_same(other.get_weights(), saved.get_weights())


def test_gguf_reads_its_model(path):
    writer = pytest.importorskip("gguf").GGUFWriter(path, "llama")
    writer.add_tensor("w", VALUES)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    (read,) = readers_of(path, "a GGUF model")
    assert read(path).tensors[0].data.tolist() == VALUES.tolist()


def test_stable_baselines3_reads_its_model(tmp_path):
    model = pytest.importorskip("stable_baselines3").PPO("MlpPolicy", "CartPole-v1", device="cpu")
    model.save(path := tmp_path / "model.zip")
    (read,) = readers_of(path, "a Stable-Baselines3 model")
    assert_same(read(path, device="cpu").policy.state_dict(), model.policy.state_dict())


def test_flax_reads_its_file(path):
    flax = pytest.importorskip("flax")
    path.write_bytes(flax.serialization.to_bytes({"w": VALUES}))
    call = advice_on(path, "a msgpack file").partition("read it with ")[2]
    assert_same(eval(call, {"flax": flax, "path": path}), {"w": VALUES})


def test_onnx_reads_its_model(tmp_path):
    onnx = pytest.importorskip("onnx")
    output = onnx.helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, VALUES.shape)
    nodes = [onnx.helper.make_node("Relu", ["w"], ["y"])]
    weights = [onnx.numpy_helper.from_array(VALUES, "w")]
    model = onnx.helper.make_model(onnx.helper.make_graph(nodes, "net", [], [output], weights))
    onnx.save(model, path := tmp_path / "model.onnx")
    (read,) = readers_of(path, "an ONNX model")
    assert read(path) == model
