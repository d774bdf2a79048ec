"""Objects that hold NumPy or JAX values come back as they were, under either loader."""

import argparse
import ast
import collections
import re
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch

import waypost
from support import assert_same, cli, needs_torch

pytestmark = pytest.mark.filterwarnings("ignore:.*loading refuses")


def load_as_advised(path):
    try:
        return waypost.load(path)
    except waypost.UnsafeError as error:
        return waypost.load(path, allow=ast.literal_eval(re.search(r"=(\[.*?\])", str(error))[1]))


@pytest.fixture(params=["torch", "waypost"])
def round_trip(request, path):
    def through_a_file(value):
        waypost.save(value, path)
        if request.param == "torch":
            return torch.load(path, weights_only=False)
        return load_as_advised(path)

    return through_a_file


def stored_arrays(path):
    return [name for name in zipfile.ZipFile(path).namelist() if name.endswith(".numpy")]


@pytest.mark.parametrize("rows", [3, 5000])
def test_tables_matrices_and_estimators_work_after_loading(round_trip, rows):
    pandas, sparse = pytest.importorskip("pandas"), pytest.importorskip("scipy.sparse")
    from sklearn.linear_model import LinearRegression
    from sklearn.tree import DecisionTreeClassifier

    x, y = np.random.default_rng(0).random((rows, 2)), np.arange(rows) % 2
    times = pandas.date_range("2030-01-01", periods=rows)
    frame = pandas.DataFrame({"x": x[:, 0], "y": y, "kind": pandas.Categorical(y)}, times)
    tree, line = DecisionTreeClassifier().fit(x, y), LinearRegression().fit(x, y)
    loaded = round_trip([frame, sparse.csr_matrix(x), tree, line])
    pandas.testing.assert_frame_equal(loaded[0], frame)
    assert_same(loaded[1].toarray(), x)
    assert_same(loaded[2].predict(x), tree.predict(x))
    assert_same(vars(loaded[3]), vars(line))


VALUES = {
    "float32": np.float32(0.1),
    "float16": np.float16(0.1),
    "uint64": np.uint64(2**63),
    "bool": np.bool_(True),
    "text": np.str_("a"),
    "no dimensions": np.array(1.5),
    "empty": np.zeros((0, 3)),
    "reversed": np.arange(5000.0)[::-1],
    "column-major": np.asfortranarray(np.arange(6000.0).reshape(2, -1)),
    "uint16": np.arange(5000, dtype=np.uint16),
    "bfloat16": np.arange(6).astype(ml_dtypes.bfloat16).reshape(2, 3).T,
    "float8": np.array(2, ml_dtypes.float8_e4m3fn),
    "bfloat16 scalar": ml_dtypes.bfloat16(1.5),
    "subclass": np.arange(2).view(np.recarray),
}


@needs_torch("2.3")
@pytest.mark.parametrize("value", VALUES.values(), ids=VALUES)
def test_each_kind_of_value_keeps_its_type_inside_an_object(round_trip, value):
    tensor = torch.ones(1)
    tensor.note = value
    loaded = round_trip([argparse.Namespace(a={"b": [value]}), collections.deque([value]), tensor])
    for found in (loaded[0].a["b"][0], loaded[1][0], loaded[2].note):
        assert_same(found, value)


@pytest.mark.parametrize("rows", [3, 5000])
def test_arrays_inside_objects_load_with_memory_of_their_own(round_trip, rows):
    full = pytest.importorskip("pandas").DataFrame(np.ones((rows, 2)))
    repeated = argparse.Namespace(zeros=np.broadcast_to(np.zeros(3), (rows, 3)))
    full, part, renamed, repeated = round_trip(
        [full, full.iloc[:-1], full.add_prefix("x"), repeated]
    )
    part.iloc[0, 0] = renamed.iloc[1, 0] = repeated.zeros[0, 0] = -1
    assert full.to_numpy().min() == 1 and part.iloc[1, 0] == 1 and repeated.zeros.sum() == -1


def test_what_an_object_shares_with_a_plain_container_keeps_its_type(round_trip):
    score, weights = np.float32(1), np.ones(3)
    loaded = round_trip([score, weights, argparse.Namespace(score=score, weights=weights)])
    assert_same(vars(loaded[2]), {"score": score, "weights": weights})
    assert loaded[1] is loaded[2].weights


@needs_torch("2.6")
def test_plain_containers_still_open_with_the_defaults_of_torch(path):
    key = np.int64(3)
    state = [torch.Size([1]), np.ones(2), {key: np.float32(2)}, {key}, collections.Counter([key])]
    waypost.save(state, path)
    assert_same(torch.load(path)[1:], [torch.ones(2).double(), {3: 2.0}, {3}, state[4]])


def test_large_or_many_arrays_stay_out_of_the_pickle(path):
    waypost.save(argparse.Namespace(small=np.ones(3), large=np.ones(5000)), path)
    assert len(stored_arrays(path)) == 1
    assert not waypost.load(path, mmap=True).large.flags.owndata
    waypost.save(argparse.Namespace(frames=[np.ones(500) for _ in range(1000)]), path)
    assert zipfile.ZipFile(path).getinfo("archive/data.pkl").file_size < 2e6


def test_a_small_array_in_an_object_suits_the_meta_device(path):
    waypost.save({"args": argparse.Namespace(mean=np.ones(3)), "w": torch.ones(2)}, path)
    assert_same(torch.load(path, "meta", weights_only=False)["args"].mean, np.ones(3))


def test_converting_a_file_leaves_the_arrays_of_its_objects(path, tmp_path):
    torch.save({"args": argparse.Namespace(mean=np.ones(3)), "w": torch.ones(2)}, path)
    cli("convert", path, tmp_path / "out.pt")
    assert_same(torch.load(tmp_path / "out.pt", weights_only=False)["args"].mean, np.ones(3))


def test_a_store_keeps_the_types_inside_objects():
    value = argparse.Namespace(a=np.float32(1), b=np.ones(2), c=np.ones(5000))
    with waypost.SharedStore() as store:
        store.update({"all": value, "one": argparse.Namespace(a=value.a)})
        assert_same(vars(store["all"]), vars(value))
        assert_same(store["one"].a, value.a)


def test_jax_keys_and_arrays_inside_objects_come_back_as_they_were(round_trip):
    jax = pytest.importorskip("jax")
    key, weights = jax.random.key(7), jax.numpy.arange(5000, dtype="bfloat16")
    loaded = round_trip({"key": key, "state": argparse.Namespace(weights=weights)})
    assert jax.random.uniform(loaded["key"]) == jax.random.uniform(key)
    assert type(loaded["state"].weights) is type(weights)
    assert_same(np.asarray(loaded["state"].weights), np.asarray(weights))
