import collections
import dataclasses
import errno
import gc
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch

import waypost
from support import assert_same, python_command, run_python, start_python
from waypost import SharedStore


@dataclasses.dataclass
class Game:
    moves: list
    board: np.ndarray


@pytest.fixture
def store():
    with SharedStore() as opened:
        yield opened


def folder_of(name):
    return Path(f"/dev/shm/waypost-{os.geteuid()}-{name}")


def network(width=64):
    return torch.nn.Sequential(torch.nn.Linear(32, width), torch.nn.BatchNorm1d(width))


VALUES = [
    *(None, True, -(2**63), 2**80, float("nan"), "héllo", b"\0" * 10_000, (1, [2.5, {3}])),
    collections.deque([1], maxlen=3),
    torch.arange(6).reshape(2, 3).T,
    torch.ones(0),
    torch.ones(5000, dtype=torch.bfloat16),
    np.arange(3000.0),
    np.array(["a", "bc"]),
    network().state_dict(),
]


@pytest.mark.parametrize("value", VALUES, ids=lambda value: type(value).__name__)
def test_a_value_comes_back_the_same_by_every_way(store, value):
    store["key"] = value
    store.append("key", value, t=1)
    other = pickle.loads(pickle.dumps(store))

    for found in (other["key"], other.get("key"), other.view("key"), other.state_dict()["key"]):
        assert_same(found, value)
    assert_same(other.get_many(["absent", "key"]), {"key": value})
    assert_same(other.series("key"), [(1, value)])


def test_any_class_and_cycle_that_pickles_is_stored_without_a_warning(store):
    game = Game([], np.eye(3))
    game.moves.append(game)
    store["game"] = game

    found = store["game"]
    assert found.moves[0] is found
    assert_same(found.board, game.board)


def test_it_behaves_as_a_dict_does(store):
    store.update({"b": 1, "a": None})
    del store["b"]

    assert list(store) == store.keys() == ["a"]
    assert "a" in store and "b" not in store
    assert store.get("b", 5) == 5 and store.get("a", 5) is None
    for call in (store.__getitem__, store.__delitem__, store.view):
        with pytest.raises(KeyError, match="b"):
            call("b")


def test_values_are_copied_in_and_out_and_views_are_private(store):
    weights = torch.zeros(10_000)
    store["w"] = weights
    view = store.view("w")
    for each in (weights, store["w"], store.view("w")):
        each += 1
    assert not store["w"].any()

    for version in range(1, 6):
        store["w"] = weights + version
    store.close()
    assert not view.any()


def test_counters_and_series_take_framework_numbers(store):
    assert store.increment("games") == 1
    assert store.increment("games", np.int64(4)) == 5
    assert store.increment("games", torch.tensor(0.5)) == 5.5
    store.append("reward", np.float32(0.5), t=torch.tensor(3))

    assert store.series("reward") == [(3, 0.5)]
    assert store.series("absent") == []
    assert (store.keys(), store.series_keys()) == (["games"], ["reward"])


def test_pull_copies_each_version_into_each_model_once(store):
    trained, first, second = network(), network(), network()
    assert not store.pull("weights", into=first)
    for _ in range(2):
        trained(torch.randn(4, 32))
        store["weights"] = trained.state_dict()
        for model in (first, torch.nn.DataParallel(second)):
            assert store.pull("weights", into=model)
            assert not store.pull("weights", into=model)
        assert_same(first.state_dict(), trained.state_dict())
        assert_same(second.state_dict(), trained.state_dict())


def test_autograd_notices_a_pull_and_other_layouts_get_the_values(store):
    trained = torch.nn.Conv2d(2, 2, 2)
    store["weights"] = trained.state_dict()
    model = torch.nn.Conv2d(2, 2, 2)
    loss = model(torch.ones(1, 2, 2, 2, requires_grad=True)).sum()
    store.pull("weights", into=model)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()

    for options in ({"memory_format": torch.channels_last}, {"dtype": torch.float64}):
        other = torch.nn.Conv2d(2, 2, 2).to(**options)
        store.pull("weights", into=other)
        assert torch.equal(other.weight.float(), trained.weight)


def test_a_new_model_at_the_address_of_an_old_one_is_pulled_into(store):
    store["weights"] = network().state_dict()
    assert all(store.pull("weights", into=network()) for _ in range(20))
    store["arrays"] = {"w": np.ones(3)}
    assert all(store.pull("arrays", into={"w": np.zeros(3)}) for _ in range(40))
    gc.collect()
    assert len(store._pulled) <= 16


def test_pull_fills_arrays_in_place(store):
    store["arrays"] = {"w": np.ones(3), "deep": {"b": np.ones(2)}}
    flat = np.zeros(5)
    assert store.pull("arrays", into={"w": flat[:3], "deep": {"b": flat[3:]}})
    assert flat.all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: network(8), r"'0.weight' has shape \(64, 32\) in the store and \(8, 32\) here, "),
        (lambda: network()[:1], "the model lacks '1.weight'"),
        (lambda: network(8).state_dict(), r"\(64, 32\) in the store"),
    ],
)
def test_a_pull_that_does_not_fit_changes_nothing(store, make, message):
    store["weights"] = network().state_dict()
    target = make()
    state = target if isinstance(target, dict) else target.state_dict()
    before = {key: value.clone() for key, value in state.items()}

    for _ in range(2):
        with pytest.raises(waypost.MismatchError, match=message):
            store.pull("weights", into=target)
    assert_same(dict(state), before)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda s: s.update({"a": 2, "f": lambda: 0}), TypeError, "cannot save 'f'"),
        (lambda s: s.update({"a": 2, 3: 4}), TypeError, "keys"),
        (lambda s: s.__setitem__(3, 4), TypeError, "keys are strings"),
        (lambda s: s.__setitem__("__series__", 4), ValueError, "reserved"),
        (lambda s: s.increment("text"), waypost.MismatchError, "cannot increment 'text'"),
        (lambda s: s.increment("a", "1"), TypeError, "delta must be a number"),
        (lambda s: s.increment("a", 2**70), ValueError, "64-bit"),
        (lambda s: s.append("a", 1, t=None), TypeError, "t must be a number"),
        (lambda s: s.load_state_dict([1]), waypost.MismatchError, "is a dict"),
        (lambda s: s.wait("a", 1, timeout=0.01), TimeoutError, "still at version 1"),
        (lambda s: s.pull("a", into=3), TypeError, "cannot be restored in place"),
        (lambda s: SharedStore(s.name), waypost.BusyError, "SharedStore.open"),
        (lambda s: SharedStore("a/b"), ValueError, "no slash"),
        (lambda s: SharedStore.open("never made"), FileNotFoundError, "no store named"),
    ],
)
def test_a_wrong_call_says_why_and_changes_nothing(store, call, error, message):
    store.update({"a": 1, "text": "x"})
    with pytest.raises(error, match=message):
        call(store)
    assert store.state_dict() == {"a": 1, "text": "x"}
    assert store.version("a") == store.version("text") == 1


def test_a_run_restores_the_store_and_versions_go_on_rising(store, folder):
    for version in range(100):
        store.update({"weights": torch.full((2000,), version), "terminate": True})
    store.append("reward", 0.5, t=1)
    with waypost.Run(folder) as run:
        run.track(store=store)
        path = run.save(1).wait().path
    assert torch.load(path)["store"]["__series__"] == {"reward": [(1, 0.5)]}

    with SharedStore() as restarted, waypost.Run(folder) as run:
        restarted.update({"terminate": False, "stray": 1})
        run.track(store=restarted)
        run.resume(skip=["store.terminate"])

        assert restarted["weights"][0] == 99 and restarted["terminate"] is False
        assert restarted.series("reward") == [(1, 0.5)] and "stray" not in restarted
        assert restarted.version("weights") == 100
        run.resume()
        assert restarted.version("weights") == 101


def test_a_restarted_publisher_does_not_take_versions_back(store):
    code = (
        "import sys, waypost\nfor n in range(100): waypost.SharedStore.open(sys.argv[1])['w'] = n"
    )
    run_python(code, store.name)
    run_python(code.replace("100", "1"), store.name)
    assert (store["w"], store.version("w")) == (0, 101)


def test_waiting_sleeps_until_another_process_writes_and_ctrl_c_ends_it(store):
    code = """
        import sys, waypost
        store = waypost.SharedStore.open(sys.argv[1])
        store["ready"] = True
        print(store.wait("go", newer_than=0), flush=True)
        store.wait("never", newer_than=0)
    """
    with start_python(code, store.name, stderr=subprocess.PIPE) as child:
        store.wait("ready", 0, timeout=60)
        store["go"] = 1
        assert child.stdout.readline() == "1\n"
        child.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in child.communicate(timeout=60)[1]


def test_a_fork_among_busy_threads_gets_a_working_handle(store):
    stop = threading.Event()

    def churn():
        while not stop.is_set():
            store["w"] = np.ones(5000)

    def child():
        store["w"] = np.ones(5000)
        store.increment("children")

    thread = threading.Thread(target=churn)
    thread.start()
    try:
        for _ in range(10):
            process = multiprocessing.get_context("fork").Process(target=child)
            process.start()
            process.join(60)
    finally:
        stop.set()
        thread.join()
    assert store["children"] == 10


@pytest.mark.parametrize("last", ["parent", "child"])
def test_the_last_process_to_end_frees_the_memory(last):
    code = """
        import multiprocessing, sys, threading, waypost
        store = waypost.SharedStore(sys.argv[1])
        threading.Thread(target=lambda kept=store: threading.Event().wait(), daemon=True).start()
        closed = multiprocessing.Event()
        child = multiprocessing.get_context("fork").Process(
            target=lambda: closed.wait() and store.increment("n"))
        child.start()
        if sys.argv[2] == "child":
            store.close()
        closed.set()
        child.join()
        sys.exit(child.exitcode)
    """
    name = uuid.uuid4().hex
    run_python(code, name, last)
    assert not folder_of(name).exists()


def test_what_a_kill_leaves_is_swept_by_the_next_store():
    code = "import sys, waypost; s = waypost.SharedStore(sys.argv[1]); print(flush=True); input()"
    name = uuid.uuid4().hex
    with start_python(code, name, stdin=subprocess.PIPE) as child:
        child.stdout.readline()
        assert folder_of(name).stat().st_mode & 0o777 == 0o700
        child.kill()
    with SharedStore():
        assert not folder_of(name).exists()


def test_full_shared_memory_is_an_error_that_changes_nothing():
    code = f"""
        import os, subprocess, numpy as np, pytest, waypost
        assert os.readlink("/proc/self/ns/mnt") != {os.readlink("/proc/self/ns/mnt")!r}
        subprocess.run("mount -t tmpfs -o size=8m waypost-test /dev/shm".split(), check=True)
        assert not os.listdir("/dev/shm")
        store = waypost.SharedStore()
        for version in (1, 2):
            store["w"] = np.full(2 << 20, version, np.uint8)
        store["fits once the spare goes"] = np.ones(4 << 20, np.uint8)
        del store["fits once the spare goes"]

        with pytest.raises(OSError, match="--shm-size") as caught:
            store.update({{"n": 1, "x": np.ones(3 << 20, np.uint8), "w": np.ones(1 << 20)}})
        assert caught.value.errno == {errno.ENOSPC}
        assert store.keys() == ["w"] and (store["w"] == 2).all()
        with pytest.raises(OSError, match="shared memory"):
            while True:
                store.append("log", b"x" * 10_000, t=0)
        del store["log"], store["w"]
        store["w"] = np.ones(5 << 20, np.uint8)

        with pytest.raises(OSError), open("/dev/shm/filler", "wb", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))
        with pytest.raises(OSError, match="shared memory"):
            waypost.SharedStore()
        store.close()
        assert os.listdir("/dev/shm") == ["filler"]
    """
    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode != 0:
        pytest.skip("a private /dev/shm needs root")
    done = subprocess.run(["unshare", "-m", *python_command(code)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_killed_and_stopped_processes_tear_lose_and_block_nothing(method):
    script = Path(__file__).with_name("store_stress.py")
    command = [sys.executable, script, method, "10000"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    report = json.loads(done.stdout)
    assert report["versions"] > 10_000 and report["kills"] > 0 and report["stops"] > 0
