"""The form in which a store's values travel between machines, without a cluster."""

import pytest
import torch

from support import assert_same
from waypost import _core
from waypost._codec.decode import Decoding, decode
from waypost._codec.encode import encoded


@pytest.mark.parametrize("value", [{"w": torch.arange(6.0).reshape(2, 3)}, ["no", "tensor"]])
def test_a_packed_value_comes_back_as_it_was(value):
    with encoded({"key": value}) as snapshot:
        rows = _core.pack_values(snapshot)
    assert_same(decode(_core.unpack_values(rows, "test"), Decoding()), {"key": value})
    store = _core.Store.create(None)
    try:
        store.set_packed("key", rows[0][1][0])
        assert_same(decode(store.view("key", None), Decoding()), value)
    finally:
        store.close()
