"""The advice on files that Waypost cannot read, write or average works when it is followed once."""

import importlib.util
import io
import json
import os
import pickle
import re
import shlex
import shutil
import subprocess
import tarfile
import zipfile

import numpy as np
import pyarrow
import pytest
import scipy.io
import torch
from pyarrow import feather, parquet
from torch.distributed import checkpoint as dcp

import waypost
from support import assert_same, damage, python_command, run_python, steps
from support.advice import error_of, paste
from waypost import DamagedError, MismatchError

STATE = {"w": torch.arange(3.0)}
VALUES = STATE["w"].tolist()
TABLE = pyarrow.table({"w": VALUES})


def problem_of(path):
    return error_of((DamagedError, IsADirectoryError), "it with|unpack it", waypost.load, path)


def reader_in(message):
    module, _, name = re.search(r"read it with ([\w.]+\w)", message)[1].rpartition(".")
    return getattr(importlib.import_module(module), name)


def write_package(path):
    with torch.package.PackageExporter(path) as exporter:
        exporter.save_pickle("state", "w.pkl", VALUES)


def write_program(path):
    model = torch.nn.Module()
    model.forward = lambda x: x + 1
    torch.export.save(torch.export.export(model, (torch.ones(3),)), path)


# Each has a function that writes a file, and one that takes VALUES out of what the reader returns.
OTHERS = {
    "parquet": (lambda path: parquet.write_table(TABLE, path), lambda got: got["w"].to_pylist()),
    "feather": (lambda path: feather.write_feather(TABLE, path), lambda got: got["w"].to_pylist()),
    "mat": (lambda path: scipy.io.savemat(path, {"w": VALUES}), lambda got: got["w"][0].tolist()),
    "pt": (write_package, lambda got: got.load_pickle("state", "w.pkl")),
    "pt2": (write_program, lambda got: got.module()(STATE["w"] - 1).tolist()),
}


@pytest.mark.parametrize("extension", OTHERS)
def test_the_reader_that_is_named_gives_the_values(tmp_path, extension):
    write, values_in = OTHERS[extension]
    write(path := str(tmp_path / f"file.{extension}"))
    assert values_in(reader_in(problem_of(path))(path)) == VALUES


def test_orbax_reads_its_folders_with_the_calls_that_are_shown(tmp_path, monkeypatch):
    if not importlib.util.find_spec("orbax"):
        pytest.skip("needs orbax-checkpoint")
    code = """
        import sys, numpy, orbax.checkpoint, waypost
        folder_of_steps, step, alone = f"{sys.argv[1]}/steps", 1, f"{sys.argv[1]}/alone"
        state = {"w": numpy.arange(3.0)}
        with orbax.checkpoint.StandardCheckpointer() as writer:
            writer.save(alone, state)
        with orbax.checkpoint.CheckpointManager(folder_of_steps) as manager:
            manager.save(step, args=orbax.checkpoint.args.StandardSave(state))
        for path, rest in ((alone, "(alone)"), (f"{folder_of_steps}/1", "")):
            call = waypost.verify(path).problems[0].partition("read it with ")[2]
            assert eval(call + rest)["w"].tolist() == [0, 1, 2]
    """
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    run_python(code, tmp_path)


@pytest.mark.parametrize("packer", ["lz4", "zstd"])
def test_a_packed_checkpoint_loads_after_the_command_that_is_shown(path, tmp_path, packer):
    if not shutil.which(packer):
        pytest.skip(f"needs {packer}")
    torch.save(STATE, whole := tmp_path / "whole")
    path.write_bytes(subprocess.check_output([packer, "-c", whole]))
    command = re.search("unpack it with '(.*?)'", problem_of(path))[1]
    paste(f"{command} {shlex.quote(str(path))} > {shlex.quote(str(tmp_path / 'unpacked'))}")
    assert_same(waypost.load(tmp_path / "unpacked"), STATE)


@pytest.mark.parametrize(("kind", "command"), [("tar", "tar xf"), ("zip", "unzip")])
def test_an_archived_checkpoint_loads_once_it_is_unpacked(path, tmp_path, kind, command):
    if not shutil.which(command.split()[0]):
        pytest.skip(f"needs {command}")
    torch.save(STATE, inner := tmp_path / "model.pt")
    with tarfile.open(path, "w") if kind == "tar" else zipfile.ZipFile(path, "w") as archive:
        (archive.add if kind == "tar" else archive.write)(inner, inner.name)
    inner.unlink()
    assert re.search("a tar archive; unpack it|open it with unzip", problem_of(path))
    subprocess.run([*command.split(), path], cwd=tmp_path, check=True, capture_output=True)
    assert_same(waypost.load(inner), STATE)


def test_a_file_of_torch_0_1_loads_once_it_is_saved_again_as_shown(path):
    members = {"storages": [0, []], "tensors": [0], "pickle": [{"step": 1}]}
    with tarfile.open(path, "w") as archive:
        for name, values in members.items():
            data = b"".join(pickle.dumps(each, 2) for each in values)
            (member := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(member, io.BytesIO(data))
    torch.save(eval(re.search(r"torch\.load\(.*?\)", problem_of(path))[0]), path)
    assert waypost.load(path) == {"step": 1}


@pytest.mark.parametrize("reply", ["<!DOCTYPE html><p>Busy", '{"error": "Busy"}'])
def test_a_failed_download_is_fetched_again(path, reply):
    path.write_text(reply)
    error_of(DamagedError, "fetch it again", waypost.load, path)
    torch.save(STATE, path)
    assert_same(waypost.load(path), STATE)


def test_another_copy_or_an_older_checkpoint_of_a_damaged_one_loads(run, path):
    older, newer = (run.save(step, state=STATE).wait().path for step in (1, 2))
    shutil.copy(newer, path)
    damage(newer)
    error_of(DamagedError, "Use another copy, or an older checkpoint", waypost.load, newer)
    assert [waypost.load(each)["step"] for each in (path, older)] == [2, 1]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_folder_that_an_extension_wrote_loads_once_it_is_saved_without(tmp_path):
    extension = pytest.importorskip("torch.distributed.checkpoint._extension")

    class Plain(extension.StreamTransformExtension):
        """Changes no byte. torch's own extension needs a library for zstd."""

        registry_name = staticmethod(lambda: "stream.plain")
        from_descriptor = staticmethod(lambda version: Plain())

        def get_descriptor(self):
            return "stream.plain/1"

        def transform_to(self, stream):
            return stream

        transform_from = transform_to

    (registry := extension.ExtensionRegistry()).register(Plain)
    old, new, state = tmp_path / "old", tmp_path / "new", {"w": torch.zeros(3)}
    dcp.save(STATE, storage_writer=dcp.FileSystemWriter(old, _extensions=[Plain()]))
    error_of(waypost.Error, "load it with torch and save it without", waypost.load, old)
    dcp.load(state, storage_reader=dcp.FileSystemReader(old, _extension_registry=registry))
    dcp.save(state, checkpoint_id=new)
    assert_same(waypost.load(new), STATE)


def test_an_index_of_shards_loads_by_its_path(tmp_path):
    waypost.save(STATE, tmp_path / "shard.safetensors")
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"w": "shard.safetensors"}}))
    error_of(waypost.Error, "only its path", waypost.load, io.BytesIO(index.read_bytes()))
    assert_same(waypost.load(index), STATE)


def test_a_key_that_a_load_offers_is_taken(path):
    waypost.save(STATE, path)
    message = error_of(MismatchError, "it has", waypost.load, path, keys=["model"])
    assert_same(waypost.load(path, keys=re.findall("'(.*?)'", message)[-1:]), STATE)


def test_a_state_dict_goes_where_its_module_could_not(tmp_path):
    model, path = torch.nn.Linear(1, 1), tmp_path / "model.safetensors"
    error_of(ValueError, "save a state dict", waypost.save, {"model": model.state_dict()}, path)
    waypost.save(model.state_dict(), path)
    assert waypost.load(path).keys() == model.state_dict().keys()


def test_what_overfills_a_safetensors_header_is_saved_under_the_advised_name(path, tmp_path):
    state = {"w" * 100_000_000: torch.ones(1)}  # One long name stands for a million short ones.
    error_of(waypost.Error, "use a '.pt' name", waypost.save, state, tmp_path / "a.safetensors")
    waypost.save(state, path)
    assert len(waypost.load(path)) == 1


@pytest.mark.slow
def test_bulk_data_is_saved_once_it_is_in_an_array(path):
    state = {"data": bytes(4 << 30)}
    error_of(waypost.Error, "keep bulk data in tensors or arrays", waypost.save, state, path)
    waypost.save({"data": np.frombuffer(state["data"], np.uint8)}, path)
    assert waypost.load(path, mmap=True)["data"].nbytes == 4 << 30
    path.unlink()


def test_a_part_without_huge_views_is_averaged_by_its_key(tmp_path):
    paths = [tmp_path / "a.pt", tmp_path / "b.pt"]
    for path, strides in zip(paths, [(1, 0), (0, 1)], strict=True):
        views = torch.ones(100_000).as_strided((100_000, 100_000), strides)
        torch.save({"huge": views, "model": STATE}, path)
    error_of(waypost.Error, "in Python with key=", waypost.average, paths)
    assert_same(waypost.average(paths, key="model"), STATE)


def test_sparse_tensors_are_averaged_once_they_are_dense(tmp_path):
    tensors = {tmp_path / "a.pt": torch.eye(2), tmp_path / "b.pt": torch.eye(2).flip(0)}
    for path, tensor in tensors.items():
        torch.save(tensor.to_sparse(), path)
    error_of(MismatchError, "make it dense", waypost.average, list(tensors))
    for path in tensors:
        torch.save(waypost.load(path).to_dense(), path)
    assert_same(waypost.average(list(tensors)), torch.full((2, 2), 0.5))


def test_a_key_leaves_out_a_tensor_that_only_one_checkpoint_has(tmp_path):
    paths = [tmp_path / "a.pt", tmp_path / "b.pt"]
    torch.save({"model": STATE}, paths[0])
    torch.save({"model": STATE, "ema": STATE["w"] * 2}, paths[1])
    error_of(MismatchError, "but not in.*choose a key under which", waypost.average, paths)
    assert_same(waypost.average(paths, "model"), STATE)
    error_of(ValueError, "name at least one", waypost.average, [])
    assert_same(waypost.average(paths[:1], "model"), STATE)


def test_a_save_to_a_full_disk_succeeds_with_more_room_or_fewer_checkpoints(mount):
    disk, state = mount("tmpfs", "size=4m"), {"w": np.zeros(1 << 20, np.uint8)}

    def train(name, **options):
        with waypost.Run(disk / name, **options) as run:
            for step in range(run.step + 1, 6):
                run.save(step, state=state).wait()
            return steps(run)

    error_of(OSError, "Free some space, or keep fewer checkpoints", train, "all")
    error_of(OSError, "free some space", waypost.save, state, disk / "one.pt")
    shutil.rmtree(disk / "all")
    waypost.save(state, disk / "one.pt")
    assert train("fewer", keep=waypost.Last(1)) == [5]


def test_a_refused_save_succeeds_with_permission_or_in_another_folder(tmp_path):
    code = """
        import os, sys, numpy.random, waypost
        os.chdir(sys.argv[1])
        waypost.save(0, "first.pt")  # Another user may not be able to import what a save needs.
        os.chmod(".", 0o777)
        if os.getuid() == 0:
            os.chroot(".")  # The folders above are closed to other users.
            os.seteuid(65534)
        os.mkdir("closed", 0o555)
        try:
            waypost.save(1, "closed/a.pt")
        except PermissionError as error:
            print(error)
        waypost.save(1, "other/a.pt")
        os.chmod("closed", 0o755)
        waypost.save(1, "closed/a.pt")
    """
    assert "check the permissions, or choose another folder" in run_python(code, tmp_path).stdout
    assert [waypost.load(tmp_path / name / "a.pt") for name in ("closed", "other")] == [1, 1]


@pytest.mark.parametrize(
    ("advice", "remedy"),
    [("delete some keys", "del store['old']"), ("enlarge /dev/shm", "mount('remount,size=16m')")],
)
def test_a_store_takes_more_once_there_is_room_in_shared_memory(advice, remedy):
    if subprocess.run(["unshare", "--mount", "true"], capture_output=True).returncode != 0:
        pytest.skip("a mount namespace needs root")
    code = f"""
        import os, subprocess, numpy, waypost
        def mount(options):
            subprocess.run(f"mount -t tmpfs -o {{options}} test /dev/shm".split(), check=True)
        mount("size=6m")
        assert os.stat("/dev/shm").st_dev != {os.stat("/dev/shm").st_dev}, "not the test's own"
        with waypost.SharedStore() as store:
            store["old"] = numpy.ones(1 << 19)
            try:
                store["w"] = numpy.ones(1 << 19)
            except OSError as error:
                print(error)
            {remedy}
            store["w"] = numpy.ones(1 << 19)
            assert store["w"].all()
    """
    command = ["unshare", "--mount", "--propagation", "private", *python_command(code)]
    assert advice in subprocess.check_output(command, text=True)
