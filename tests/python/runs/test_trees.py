"""The walk over nested state that saving and resuming share."""

import threading

import pytest

import waypost
from waypost._trees import replace, walk


def test_a_walk_pairs_values_by_key_path_and_skips_scalars():
    tree, other = {"a": [1, {2}], "b": {"c": {3}}}, {"a": (0, "live"), "b": 4}
    assert [(path, counterpart) for path, _, counterpart in walk(tree, other)] == [
        ((), other),
        (("a",), (0, "live")),
        (("b",), 4),
        (("a", 1), "live"),
        (("b", "c"), None),
    ]


def test_a_walk_enters_each_container_of_a_dense_cycle_once():
    graph = [[] for _ in range(20)]
    for node in graph:
        node.extend(graph)
    assert len(list(walk(graph))) == 1 + 20 + 20 * 20


def test_replacing_rebuilds_tuples_and_keeps_the_other_containers():
    inner = [0, (1, 2)]
    tree = {"a": inner}
    assert replace(tree, {("a", 0): "x", ("a", 1, 1): "y"}) is tree
    assert tree["a"] is inner and inner == ["x", (1, "y")]


def test_a_failed_save_names_the_first_value_at_fault_however_it_is_nested(path):
    tree = {"lock": threading.Lock()}
    for _ in range(10):
        tree = [[], tree, threading.Lock()]
    with pytest.raises(TypeError, match=r"cannot save '(1\.){10}lock'"):
        waypost.save(tree, path)
