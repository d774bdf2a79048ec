"""Reading the folders of distributed checkpoints, ours and stock DCP's, in one process."""

import os
import pickle
import shutil
import warnings
import zipfile
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import MetadataIndex
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import waypost
from support import assert_same, cli, cli_json, flip, run_python
from support.ranks import on_ranks
from waypost.distributed import Run

WHOLE = torch.arange(24.0).view(4, 6)


def stock_save(state, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, checkpoint_id=path)


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")

    def job(rank):
        columns = distribute_tensor(WHOLE, init_device_mesh("cpu", (2,)), [Shard(1)])
        with Run(folder) as run:
            run.save(1, state={"w": columns})

    on_ranks(2, job)
    return folder / "step-00000001"


@pytest.fixture
def checkpoint(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def test_any_state_comes_back_as_it_was(folder):
    tied = torch.arange(6.0)
    state = {
        "keys": {0: torch.ones(()), (1, 2): "pair", "empty": {}, "none": None},
        "types": OrderedDict(b=Counter({3: 1}), a=[torch.zeros(0, 2), [1, {"x": 2.5}]]),
        "views": {"turned": WHOLE.t(), "row": WHOLE[1], "tuple": (WHOLE, 1)},
        "tied": [tied, tied.detach()],
        "array": np.arange(5),
        "text": "\0looks like a marker",
        "large": torch.arange(5_000_001, dtype=torch.int32),
    }
    with Run(folder) as run:
        checkpoints = [run.save(1, state=state, wait=wait).wait() for wait in (False, True)]

    for each in checkpoints:
        loaded = each.load(keys=list(state))
        assert_same(loaded, state)
        assert loaded["tied"][0].data_ptr() == loaded["tied"][1].data_ptr()
        assert zipfile.ZipFile(each.path / "__0_0.distcp").testzip() is None
        assert_same(each.load(mmap=True)["large"], state["large"])
    cli("verify", folder)


def test_stock_dcp_joins_our_folder(checkpoint, tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp_to_torch_save(checkpoint, tmp_path / "joined.pt")

    assert_same(torch.load(tmp_path / "joined.pt")["w"], WHOLE)


def test_a_plain_run_resumes_from_a_folder(checkpoint, folder):
    with waypost.Run(folder) as run:
        run.track(w=(live := torch.zeros(4, 6)))
        assert run.resume(checkpoint, skip=["rng"]).step == 1
    assert_same(live, WHOLE)


def test_a_folder_loads_without_torch(checkpoint):
    code = """
        import sys
        sys.modules["torch"] = None
        import waypost
        print(waypost.load(sys.argv[1])["w"].sum())
    """
    assert run_python(code, checkpoint).stdout == "276.0\n"


@pytest.mark.parametrize("name", [".metadata", ".waypost-record", "__0_0.distcp", "__1_0.distcp"])
def test_no_changed_byte_goes_unnoticed(checkpoint, name):
    path = checkpoint / name
    size = path.stat().st_size
    edges = [*range(min(size, 150)), *range(max(size - 150, 0), size)]
    for offset in sorted({*edges, *range(0, size, 97)}):
        flip(path, offset)
        if name == ".waypost-record":  # Loading needs nothing of it.
            assert offset % 100 or "record" in cli("verify", checkpoint, status=1).stdout
        else:
            assert not waypost.verify(checkpoint).ok, offset
        flip(path, offset)
    assert waypost.verify(checkpoint).ok


def swap_members(folder):
    first, second = folder / "__0_0.distcp", folder / "__1_0.distcp"
    first.rename(folder / "aside")
    second.rename(first)
    (folder / "aside").rename(second)


def flip_a_value(folder):
    member = folder / "__1_0.distcp"
    flip(member, member.read_bytes().index(WHOLE[0, 3:].numpy().tobytes()))


def drop_checksum(folder):
    metadata = folder / ".metadata"
    os.truncate(metadata, metadata.read_bytes().rindex(b"\nwaypost"))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (swap_members, "those of rank 1"),
        (flip_a_value, "__1_0.distcp:w' does not match its checksum"),
        (drop_checksum, "has lost its checksum"),
        (
            lambda folder: (folder / "__1_0.distcp").unlink(),
            "__1_0.distcp', the whole file is miss",
        ),
        (lambda folder: (folder / ".metadata").unlink(), "'.metadata' is missing"),
        (lambda folder: os.truncate(folder / "__1_0.distcp", 900), "cut short"),
    ],
)
def test_damage_is_named_by_every_reader(checkpoint, tmp_path, harm, message):
    harm(checkpoint)

    with pytest.raises(waypost.DamagedError, match=message):
        waypost.load(checkpoint)
    assert message in cli("verify", checkpoint, status=1).stdout
    assert message in cli("convert", checkpoint, tmp_path / "joined.pt", status=1).stderr
    assert not (tmp_path / "joined.pt").exists()


def test_the_command_averages_folders_named_outright(tmp_path):
    for name, shift in (("a", 0), ("b", 2)):
        stock_save({"w": WHOLE + shift}, tmp_path / name)

    cli("average", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "mean.pt")
    assert_same(waypost.load(tmp_path / "mean.pt"), {"w": WHOLE + 1})


def test_stock_folders_are_listed_and_checked(tmp_path):
    for step in (10, 20, 30):
        state = {"w": WHOLE.t() + step, "step": step, "groups": [{"lr": 0.1}, {"lr": 0.2}]}
        stock_save(state, tmp_path / f"save-{step}")
    assert_same(waypost.load(tmp_path / "save-30"), state)
    (tmp_path / "save-30/.metadata").unlink()
    member = tmp_path / "save-10/__0_0.distcp"
    flip(member, member.read_bytes().index((WHOLE + 10).numpy().tobytes()))

    listing = cli_json("ls", tmp_path, status=1)
    assert [row["status"] for row in listing["checkpoints"]] == ["ok", "ok", "damaged"]
    assert listing["latest"] == "save-20"
    lines = cli("verify", tmp_path, status=1).stdout
    assert "tensor 'w' does not match" in lines and "'.metadata' is missing" in lines


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_opening_a_stock_folder_runs_none_of_its_code(tmp_path):
    folder, trap = tmp_path / "stock", Trap(tmp_path / "ran")
    stock_save({"w": WHOLE, "bad": trap}, folder)
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    metadata.storage_meta = trap
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))

    assert_same(waypost.load(folder, keys=["w"]), {"w": WHOLE})
    with pytest.raises(waypost.UnsafeError, match="mkdir"):
        waypost.load(folder)
    assert not trap.path.exists()


def lead_outside(metadata):
    next(iter(metadata.storage_data.values())).relative_path = "../other"


def grow_tensor(metadata):
    metadata.state_dict_metadata["w"].size = torch.Size([2**30, 6])


def grow_chunk(metadata):
    grow_tensor(metadata)
    metadata.state_dict_metadata["w"].chunks[0].sizes = torch.Size([2**30, 6])


def grow_list(metadata):
    metadata.planner_data["w"] = ("w", 2**40)


def overlap_chunks(metadata):
    """Rows 0 to 3 and 3 to 6 add up to eight, and leave the last one out."""
    whole, (chunk,) = metadata.state_dict_metadata["w"], metadata.state_dict_metadata["v"].chunks
    whole.size, chunk.offsets = torch.Size([8, 6]), torch.Size([3, 0])
    whole.chunks.append(chunk)
    place = metadata.storage_data.pop(MetadataIndex("v", [0, 0]))
    metadata.storage_data[MetadataIndex("w", chunk.offsets)] = place
    del metadata.state_dict_metadata["v"]


@pytest.mark.parametrize("lie", [lead_outside, grow_tensor, grow_chunk, grow_list, overlap_chunks])
def test_metadata_that_does_not_fit_its_folder_is_refused(tmp_path, lie):
    stock_save({"w": WHOLE, "v": WHOLE + 1}, tmp_path)
    metadata = pickle.loads((tmp_path / ".metadata").read_bytes())
    lie(metadata)
    (tmp_path / ".metadata").write_bytes(pickle.dumps(metadata))

    with pytest.raises(waypost.DamagedError, match=r"'\.metadata' (is malformed|does not fit)"):
        waypost.load(tmp_path)
