"""The advice of a shared store works when it is followed once."""

import os
import uuid
from pathlib import Path

import pytest

from support.advice import error_of
from waypost import DamagedError, Error, SharedStore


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


def test_another_name_or_key_is_taken_after_one_was_refused(name):
    with SharedStore(name) as first:
        error_of(Error, "or pick another name", SharedStore, name)
        first.append("loss", 1, t=0)
        (reserved,) = first.state_dict()
        with SharedStore(name + "2") as second:
            error_of(Error, "reserved.*choose another", second.update, {reserved: 1})
            second["another"] = 1
            assert (first.keys(), second.keys()) == ([], ["another"])


@pytest.mark.parametrize("lost", ["block", "log"])
def test_a_store_that_has_lost_files_is_created_anew(name, lost):
    def read():
        with SharedStore.open(name) as joined:
            return joined["weights"]

    home = Path(f"/dev/shm/waypost-{os.geteuid()}-{name}")
    with SharedStore(name) as first:
        first["weights"] = bytes(1 << 20)
        (file,) = home.glob(f"{lost}*")
        file.unlink()
        advice = "close all its handles, and create it anew"
        error_of(DamagedError, advice, read)
    with SharedStore(name) as new:
        new["weights"] = bytes(1 << 20)
        assert len(read()) == 1 << 20
