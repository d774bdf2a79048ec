"""The formats that other programs write, and files that are something else."""

import io
import zipfile

import numpy as np
import pytest
import torch

import waypost
from support import assert_same, cli, rezip

BASE = torch.arange(12.0).view(3, 4)
STATE = {
    "base": BASE,
    "view": BASE.t()[1:],
    "long": torch.tensor([1, 2]),
    "array": np.ones((2, 3)).T,
}


def legacy_bytes(state, protocol=2):
    file = io.BytesIO()
    torch.save(state, file, pickle_protocol=protocol, _use_new_zipfile_serialization=False)
    return file.getvalue()


@pytest.mark.parametrize("protocol", range(1, 6))
@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.parametrize("mmap", [True, False])
def test_each_protocol_in_each_container(path, protocol, zipped, mmap):
    torch.save(STATE, path, pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    loaded = waypost.load(path, mmap=mmap)
    assert_same(loaded, STATE)
    assert loaded["view"].untyped_storage().data_ptr() == loaded["base"].data_ptr()
    assert waypost.verify(path) == waypost.Report(zipped, [])


def test_a_legacy_file_with_a_long_pickle():
    state = {"text": "x" * 5_000_000, "tensor": BASE}
    assert_same(waypost.load(io.BytesIO(legacy_bytes(state))), state)


def test_every_truncation_of_a_legacy_file_is_refused():
    data = legacy_bytes(STATE)
    for size in range(len(data)):
        with pytest.raises(waypost.DamagedError):
            waypost.load(io.BytesIO(data[:size]))
    with pytest.raises(waypost.DamagedError, match="cut short.*tensor 'only'"):
        waypost.load(io.BytesIO(legacy_bytes({"only": BASE})[:-1]))


def test_big_endian_storages_are_swapped(path, tmp_path):
    def swap(name, data):
        if name.endswith("byteorder"):
            return b"big"
        return np.frombuffer(data, "<f4").byteswap().tobytes() if "/data/" in name else data

    state = [BASE, torch.tensor([1 + 2j])]
    torch.save(state, tmp_path / "little.pt")
    rezip(tmp_path / "little.pt", path, swap)
    assert_same(waypost.load(path, mmap=True), state)


def test_a_folder_zipped_again_by_a_desktop_tool(path, tmp_path):
    torch.save(STATE, tmp_path / "model.pt")
    with zipfile.ZipFile(tmp_path / "model.pt") as old, zipfile.ZipFile(path, "w", 8) as new:
        new.writestr("__MACOSX/._model", "resource fork")
        new.writestr("outer/model/", "")
        for name in old.namelist():
            new.writestr(f"outer/{name}", old.read(name))
        new.comment = b"c" * 5000
    assert_same(waypost.load(path), STATE)


@pytest.mark.parametrize("zipped", [True, False])
@pytest.mark.filterwarnings("ignore:Couldn't retrieve source")
def test_a_whole_module_is_opaque_or_allowed(path, zipped):
    module = torch.nn.Linear(2, 3)
    torch.save(module, path, _use_new_zipfile_serialization=zipped)
    opaque = waypost.load(path, unknown="opaque")
    assert_same(opaque.state["_parameters"]["weight"], module.weight)
    assert_same(waypost.load(path, allow=[torch.nn.Linear]).state_dict(), module.state_dict())


def test_the_attributes_and_constants_of_a_torchscript_archive(path):
    """Put together by hand, since torch no longer writes these. The samples hold real ones."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, value in (("data", {"bias": BASE}), ("constants", (BASE + 1,))):
            file = io.BytesIO()
            torch.save(value, file)
            part = zipfile.ZipFile(file)
            code = part.read("archive/data.pkl")
            if name == "data":
                code = b"\x80\x02c__torch__\nNet\n)\x81" + code[2:-1] + b"b."
            archive.writestr(f"net/{name}.pkl", code)
            archive.writestr(f"net/{name}/0", part.read("archive/data/0"))
    for options in ({}, {"weights_only": False}, {"allow": ["__torch__.Net"]}):
        with pytest.raises(waypost.UnsafeError, match="__torch__.Net.*opaque"):
            waypost.load(path, **options)
        state = waypost.load(path, unknown="opaque", **options).state
        assert_same(state, {"bias": BASE, "__constants__": (BASE + 1,)})


class FromDevice:
    """Pickles as an XLA tensor did."""

    def __init__(self, tensor):
        self.args = (tensor.float().numpy(), tensor.dtype, "xla:0", False)

    def __reduce__(self):
        return torch._utils._rebuild_device_tensor_from_numpy, self.args


def test_tensors_saved_from_a_tpu_load_to_the_cpu(path):
    state = [BASE, BASE.t().bfloat16()]
    torch.save([FromDevice(each) for each in state], path)
    assert_same(waypost.load(path), state)


OTHERS = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "HTML": b"\xef\xbb\xbf\n<!DOCTYPE html><html>Sign in</html>",
    "zeros": bytes(5000),
    "no known kind": b"hello",
}


@pytest.mark.parametrize("what", OTHERS)
def test_a_file_that_is_something_else_is_named(path, what):
    path.write_bytes(OTHERS[what])
    with pytest.raises(waypost.DamagedError, match=f"file.pt.*{what}"):
        waypost.load(path)
    report = waypost.verify(path)
    assert what in report.problems[0] and not report.foreign
    assert what in cli("verify", path, status=1).stdout
