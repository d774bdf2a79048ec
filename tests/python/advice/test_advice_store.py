"""The advice of a shared store works when it is followed once."""

import uuid

import pytest

from support.advice import error_of
from waypost import Error, SharedStore


@pytest.fixture
def name():
    return f"advice-{uuid.uuid4().hex}"


def test_a_store_whose_name_is_in_use_is_joined(name):
    with SharedStore(name) as first:
        first["a"] = 1
        error_of(Error, r"join it with SharedStore\.open", SharedStore, name)
        with SharedStore.open(name) as second:
            assert second["a"] == 1


def test_a_store_lives_while_its_first_handle_is_kept_open(name):
    SharedStore(name).close()
    error_of(Exception, "keep the first one open", SharedStore.open, name)
    with SharedStore(name) as first:
        (second := SharedStore.open(name)).close()
        error_of(Error, "is closed; open another", second.get, "a")
        with SharedStore.open(name) as third:
            third["a"] = 1
        assert first["a"] == 1


def test_the_longest_name_that_is_advised_is_taken(name):
    longest = int(error_of(Error, "no slash", SharedStore, "a/b").split()[-5])
    with SharedStore(name.ljust(longest, "x")) as store:
        assert len(store.name) == longest


@pytest.mark.parametrize(
    ("wrong", "advice", "right"), [("text", "set it to one", 1), (2**63 - 1, "in floats", 2.0**63)]
)
def test_a_counter_counts_once_it_holds_what_is_advised(wrong, advice, right):
    with SharedStore() as store:
        store["count"] = wrong
        error_of(Exception, advice, store.increment, "count")
        store["count"] = right
        assert store.increment("count") == right + 1
