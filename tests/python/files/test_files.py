"""`save`, `save_async` and `load`, against real torch in both directions."""

import argparse
import collections
import datetime
import io
import os
import pathlib
import subprocess
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import waypost
from support import assert_same, rezip, run_python

DTYPES = sorted(
    {each for each in vars(torch).values() if isinstance(each, torch.dtype)}
    - {getattr(torch, f"{u}int{bits}", None) for u in ("", "u") for bits in range(1, 8)}
    - {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4},
    key=str,
)
LOADERS = {
    "waypost": waypost.load,
    "waypost-mmap": lambda path: waypost.load(path, mmap=True),
    "torch": torch.load,
    "torch-mmap": lambda path: torch.load(str(path), mmap=True),
}
each_loader = pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)


def random_tensor(dtype, shape):
    count = int(np.prod(shape)) * dtype.itemsize
    data = torch.randint(0, 2 if dtype == torch.bool else 256, (count + 16,), dtype=torch.uint8)
    return data[:count].view(dtype).view(shape)


def shares_memory(a, b):
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()


@each_loader
@pytest.mark.filterwarnings("ignore:.*support is experimental")
def test_every_dtype_round_trips(path, load):
    if load in (LOADERS["torch"], LOADERS["torch-mmap"]) and torch.__version__ < "2.2":
        pytest.skip("this torch can neither save nor load some of its own dtypes")
    state = {str(dtype): random_tensor(dtype, (3, 4)) for dtype in DTYPES}
    waypost.save(state, path)
    loaded = load(path)
    for name, tensor in state.items():
        assert (loaded[name].dtype, loaded[name].shape) == (tensor.dtype, tensor.shape)
        assert torch.equal(loaded[name].view(torch.uint8), tensor.view(torch.uint8))


@each_loader
def test_views_keep_their_values(path, load):
    base = torch.randn(6, 8)
    state = {
        "transposed": base.t(),
        "column": torch.randn(50, 50)[:, 3],
        "strided": torch.randn(9, 9, 9)[1::2, ::3, 2:],
        "expanded": torch.randn(3).expand(4, 3),
        "scalar": torch.tensor(1.5),
        "empty": base[6:],
        "channels_last": torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "conjugate": torch.randn(3, dtype=torch.complex64).conj(),
        "negative": torch.randn(3, dtype=torch.complex64).conj().imag,
        "other_dtype": base.view(torch.int32),
        "parameter": torch.nn.Parameter(torch.randn(2)),
        "learned": torch.randn(2, requires_grad=True),
    }
    waypost.save(state, path)
    loaded = load(path)
    assert_same(loaded, state)
    assert loaded["channels_last"].stride() == state["channels_last"].stride()


@each_loader
def test_tied_and_overlapping_tensors_are_stored_once_and_stay_tied(path, load):
    weight = torch.randn(1000, 100)
    waypost.save({"a": weight, "b": weight.detach(), "t": weight.t(), "rows": weight[5:9]}, path)
    assert path.stat().st_size < weight.nbytes + 4096
    loaded = load(path)
    assert all(shares_memory(loaded["a"], loaded[name]) for name in ("b", "t", "rows"))
    assert torch.equal(loaded["rows"], weight[5:9])


def test_a_small_view_of_a_large_storage_costs_the_views_size(path):
    large = torch.randn(1000, 10_000)
    views = {"slice": large[7, :10], "column": large[:, 5], "same_column": large[:, 5]}
    waypost.save(views, path)
    assert path.stat().st_size < 8192
    loaded = torch.load(path)
    assert_same(loaded, views)
    assert shares_memory(loaded["column"], loaded["same_column"])


@each_loader
def test_a_state_dict_keeps_its_metadata(path, load):
    state = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).state_dict()
    waypost.save(state, path)
    assert_same(load(path), state)
    assert load(path)._metadata == state._metadata


@each_loader
def test_plain_values_pass_the_restricted_loader(path, load):
    state = {
        "ints": [0, 255, 256, 65536, -1, 2**31, -(2**63), 2**63, 2**200, -(2**200)],
        "floats": (0.1, -0.0, float("inf"), float("nan")),
        "text": ["", "naïve 雪 \U0001f600 \0 \udc80"],
        "bytes": [b"", bytes(range(256)), bytearray(b"abc")],
        (1, "key"): {1: None, "1": True, 2.5: False},
        "others": [{1, 2}, 1 + 2j, torch.Size([2]), torch.float16, torch.device("cuda:1")],
        "counter": collections.Counter("aab"),
        "long": list(range(2500)),
    }
    waypost.save(state, path)
    assert_same(load(path), state)


def test_plain_data_beyond_torchs_set_is_safe_too(path):
    state = [
        argparse.Namespace(lr=0.1, out=pathlib.Path("a/b")),
        collections.deque([1, 2], maxlen=5),
        collections.defaultdict(list, a=[1]),
        range(1, 9, 2),
        frozenset([3]),
        datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc),
        datetime.timedelta(3),
        torch.__version__,
        np.array(["text", "array"]),
        np.array([1, "a", None], dtype=object),
        np.array([(1, [2.0, 3.0])], dtype=[("a", "i4"), ("b", "f8", 2)]),
        np.datetime64("2020-01-01"),
        np.dtype("float32"),
    ]
    for save in (waypost.save, torch.save):
        save(state, path)
        assert_same(waypost.load(path), state)
        assert_same(torch.load(path, weights_only=False), state)


def test_cycles_and_shared_references_survive(path):
    inner = []
    loop = (inner,)
    inner.append(loop)
    waypost.save({"loop": loop, "again": inner}, path)
    loaded = waypost.load(path)
    assert loaded["loop"][0][0] is loaded["loop"]
    assert loaded["again"] is loaded["loop"][0]


def test_numpy_and_jax_are_stored_as_tensors_and_come_back_as_arrays(path):
    import jax.numpy as jnp

    arrays = {
        "plain": np.arange(12.0).reshape(3, 4),
        "fortran": np.asfortranarray(np.arange(6, dtype=np.int16).reshape(2, 3)),
        "reversed": np.arange(5)[::-1],
        "big_endian": np.arange(3, dtype=">f4"),
        "scalar": np.array(True),
        "empty": np.zeros((0, 3), np.uint8),
        "jax": jnp.arange(4, dtype=jnp.bfloat16),
    }
    waypost.save({**arrays, "loss": np.float32(0.5), "count": np.int64(3)}, path)
    ours, stock = waypost.load(path), torch.load(path)
    for name, array in arrays.items():
        assert type(ours[name]) is np.ndarray and ours[name].dtype.name == array.dtype.name
        assert ours[name].tolist() == stock[name].tolist() == array.tolist()
    assert_same((stock["loss"], stock["count"]), (0.5, 3))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("save", "load"),
    [(waypost.save, torch.load), (torch.save, waypost.load), (waypost.save, waypost.load)],
)
def test_unusual_tensors_round_trip(path, save, load):
    dense = torch.randn(4, 4).relu()
    tagged = torch.ones(2)
    tagged.note = "kept"
    state = {
        "coo": dense.to_sparse(),
        "csr": dense.to_sparse_csr(),
        "meta": torch.empty(3, 2, device="meta"),
        "tagged": tagged,
        "storage": torch.arange(4, dtype=torch.uint8).untyped_storage(),
        "q8": torch.quantize_per_tensor(dense, 0.1, 2, torch.qint8),
        "q4": torch.quantize_per_tensor(dense, 0.5, 0, torch.quint4x2),
        "channels": torch.quantize_per_channel(
            dense, torch.rand(4), torch.zeros(4).long(), 0, torch.quint8
        ),
    }
    save(state, path)
    loaded = load(path)
    for name in ("coo", "csr"):
        assert loaded[name].layout == state[name].layout
        assert torch.equal(loaded[name].to_dense(), dense)
    for name in ("q8", "q4", "channels"):
        assert torch.equal(loaded[name].int_repr(), state[name].int_repr())
        assert torch.equal(loaded[name].dequantize(), state[name].dequantize())
    assert loaded["meta"].is_meta and loaded["meta"].shape == (3, 2)
    assert loaded["tagged"].note == "kept"
    assert list(loaded["storage"]) == [0, 1, 2, 3]


@st.composite
def tensors(draw):
    dtype = draw(
        st.sampled_from([torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64])
    )
    tensor = random_tensor(dtype, draw(st.lists(st.integers(0, 4), max_size=4)))
    tensor = tensor.permute(draw(st.permutations(range(tensor.dim()))))
    cuts = [slice(draw(st.integers(0, 2)), None, draw(st.integers(1, 3))) for _ in tensor.shape]
    return draw(st.sampled_from([tensor, tensor[tuple(cuts)], [tensor[tuple(cuts)], tensor]]))


scalars = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(min_size=1)
)
states = st.recursive(
    scalars | tensors(),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers(), inner)
    ),
    max_leaves=12,
)


@given(states)
def test_torch_reads_any_state_that_we_write(state):
    file = io.BytesIO()
    waypost.save(state, file)
    assert_same(torch.load(io.BytesIO(file.getvalue())), state)
    assert_same(waypost.load(io.BytesIO(file.getvalue())), state)


@given(states, st.integers(2, 5))
def test_we_read_any_state_that_torch_writes(state, protocol):
    file = io.BytesIO()
    torch.save(state, file, pickle_protocol=protocol)
    assert_same(waypost.load(io.BytesIO(file.getvalue())), state)


@pytest.mark.parametrize("save", [waypost.save, lambda *args: waypost.save_async(*args).wait()])
def test_a_file_of_many_chunks_is_a_valid_zip(path, save):
    state = [
        torch.randn(3_000_001),
        torch.randn(3000, 3000)[:, ::2],
        *torch.randn(900, 2501).unbind(),
    ]
    save(state, path)
    assert zipfile.ZipFile(path).testzip() is None
    subprocess.run(["unzip", "-tqq", path], check=True)
    assert_same(waypost.load(path), state)
    assert_same(torch.load(str(path), mmap=True), state)


def test_a_rezipped_file_loads_and_is_still_checked(path, tmp_path):
    state = {"weight": torch.arange(100_000.0)}
    waypost.save(state, path)
    rezip(path, tmp_path / "again.pt", compression=zipfile.ZIP_DEFLATED)
    assert_same(waypost.load(tmp_path / "again.pt", mmap=True), state)
    assert waypost.verify(tmp_path / "again.pt").checksummed


def test_save_async_stores_the_values_at_the_call_and_commits_in_order(path):
    tensor = torch.zeros(3_000_000)
    pending = [waypost.save_async({"x": tensor.fill_(value)}, path) for value in range(5)]
    tensor.fill_(-1)
    assert pending[-1].wait() == path
    assert all(each.done() for each in pending)
    assert torch.load(path)["x"].unique().tolist() == [4]


def test_a_blocking_save_lands_after_an_earlier_background_one(path):
    waypost.save_async(torch.zeros(5_000_000), path)
    waypost.save("second", path)
    assert waypost.load(path) == "second"


def test_keys_reads_only_those_entries(path):
    waypost.save({"model": torch.ones(2), "optimizer": torch.zeros(2), "step": 3}, path)
    assert_same(waypost.load(path, keys=["step", "model"]), {"model": torch.ones(2), "step": 3})
    with pytest.raises(waypost.MismatchError, match="no entry 'modle'.*'model'"):
        waypost.load(path, keys=["modle"])


def test_writing_to_a_mapped_tensor_leaves_the_file_alone(path):
    waypost.save(torch.ones(5000), path)
    waypost.load(path, mmap=True).zero_()
    assert waypost.load(path).sum() == 5000


def test_save_creates_folders_follows_the_umask_and_takes_any_name(tmp_path):
    target = os.fsencode(tmp_path / "new" / "雪 😀") + b"\xff.pt"
    before = os.umask(0o027)
    try:
        waypost.save(1, target)
    finally:
        os.umask(before)
    assert os.stat(target).st_mode & 0o777 == 0o640
    assert waypost.load(target) == 1
    assert len(os.listdir(tmp_path / "new")) == 1


def test_save_replaces_a_link_and_not_what_it_points_to(path, tmp_path):
    waypost.save("old", path)
    (tmp_path / "link.pt").symlink_to(path)
    waypost.save("new", tmp_path / "link.pt")
    assert waypost.load(path) == "old"


def test_a_value_that_cannot_be_pickled_is_named_and_the_old_file_stays(path):
    waypost.save("old", path)
    with pytest.raises(TypeError, match="'config.schedule.0'"):
        waypost.save({"config": {"schedule": [lambda: 0]}}, path)
    assert waypost.load(path) == "old"


def test_paths_that_are_no_files_raise_os_errors(tmp_path):
    with pytest.raises(FileNotFoundError) as error:
        waypost.load(tmp_path / "missing.pt")
    assert error.value.filename == str(tmp_path / "missing.pt")
    for call in (waypost.load, waypost.verify, lambda target: waypost.save(1, target)):
        with pytest.raises(IsADirectoryError):
            call(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="pipe or device"):
        waypost.save(1, tmp_path / "pipe")


def test_numpy_works_without_torch(path):
    waypost.save({"weight": torch.arange(6.0).view(2, 3).t(), "size": torch.Size([2])}, path)
    code = """
        import sys, waypost
        assert "torch" not in sys.modules and "numpy" not in sys.modules
        state = waypost.load(sys.argv[1], framework="numpy")
        assert state["weight"].tolist() == [[0, 3], [1, 4], [2, 5]] and state["size"] == (2,)
        waypost.save(state, sys.argv[1])
        assert "torch" not in sys.modules
    """
    run_python(code, path)
    assert torch.load(path)["weight"].shape == (3, 2)


def test_what_numpy_loads_is_saved_as_it_was_or_refused(path):
    plain = [torch.float16, torch.device("cuda:1"), torch.sparse_coo]
    torch.save({"plain": plain, "sparse": torch.eye(2).to_sparse()}, path)
    state = waypost.load(path, framework="numpy")
    assert state["plain"] == ["torch.float16", "cuda:1", "torch.sparse_coo"]
    with pytest.raises(TypeError, match="'sparse'.*without torch"):
        waypost.save(state, path)
    waypost.save(state["plain"], path)
    assert torch.load(path) == plain
