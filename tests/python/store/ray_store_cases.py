"""The cases of test_ray_store.py, which runs them where Ray can reach only loopback."""

import collections
import contextlib
import fcntl
import fractions
import os
import pickle
import random
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import ray
from ray.cluster_utils import Cluster

import waypost
from support.advice import error_of
from support.faults import in_child
from support.manual import blocks
from waypost.ray import SharedStore
from waypost.ray._messages import Ticket

MB = 1 << 20


class Worker:
    """Runs lambdas on a handle of its own, and an array to pull into."""

    def join(self, store, size=0):
        self.store, self.mine = store, {"w": np.zeros(size, np.uint8)}
        return os.getpid()

    def run(self, work):
        return work(self.store, self.mine)


def start_worker(node, **options):
    # A class that no worker can import goes by value.
    members = {"join": Worker.join, "run": Worker.run}
    kind = ray.remote(type("Worker", (), members))
    return kind.options(num_cpus=0, resources={node: 0.01}, **options).remote()


@pytest.fixture(scope="module")
def cluster():
    assert [name for _, name in socket.if_nameindex() if is_up(name)] == ["lo"]
    ray.cloudpickle.register_pickle_by_value(__import__(__name__))
    small = {"num_cpus": 0, "object_store_memory": 200 * MB, "include_log_monitor": False}
    cluster = Cluster()
    notice_deaths_soon = {"health_check_period_ms": 500, "health_check_failure_threshold": 2}
    cluster.add_node(
        include_dashboard=False, no_monitor=True, _system_config=notice_deaths_soon, **small
    )
    ray.init(address=cluster.address)
    cluster.named = {
        name: cluster.add_node(wait=False, resources={name: 1}, **small) for name in "ab"
    }
    cluster.wait_for_nodes()
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def is_up(interface):
    with socket.socket() as probe:
        get_flags = 0x8913
        return fcntl.ioctl(probe, get_flags, interface.encode().ljust(40, b"\0"))[16] & 1


@pytest.fixture(scope="module")
def workers(cluster):
    return [start_worker(node) for node in "aabb"]


@pytest.fixture(scope="module")
def lasting(cluster):
    with SharedStore("lasting") as store:
        yield store
    eventually(lambda: not folders(store))


@pytest.fixture
def store(lasting):
    lasting.load_state_dict({})
    return lasting


def on(workers, work):
    return ray.get([each.run.remote(work) for each in workers])


def join(workers, store, size=0):
    return ray.get([each.join.remote(store, size) for each in workers])


def folders(store):
    actor_id = store._core._link.place.split("-")[1]
    return list(Path("/dev/shm").glob(f"waypost-*-ray-{actor_id}-*"))


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def actor_pid(store):
    return ray.get(store._core._link.actor().__ray_call__.remote(lambda _: os.getpid()))


def weights(fill, size=MB):
    return {"w": np.full(size, fill, np.uint8)}


def plain(value):
    if isinstance(value, dict):
        return [(key, plain(each)) for key, each in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(each) for each in value]
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    return type(value), value


def outcome(store, call, args, options):
    try:
        return plain(getattr(store, call)(*args, **options))
    except Exception as error:
        return type(error)


def test_random_calls_give_what_the_local_store_gives(lasting):
    """It comes first, since only an unused store has the same versions."""
    pick = random.Random(0).choice
    keys = ["a", "b", "c", "é"] * 4 + ["__series__", 7, None]
    values = [None, True, 3, 2**63 - 1, 2**70, 0.5, "text", b"bytes", np.float32(2), [1, (2,)]]
    values += [fractions.Fraction(1, 3), np.arange(6).reshape(2, 3).T, weights(1), bytes(MB)]
    values += [threading.Lock()]
    states = [{}, [], {"__series__": 1}, {"a": weights(2), "__series__": {"b": [(1, "x")]}}]
    with SharedStore.open(lasting.name) as remote, waypost.SharedStore() as local:
        for _ in range(60):
            key, value = pick(keys), pick(values)
            for call, args, options in [
                pick([("__setitem__", (key, value), {}), ("__delitem__", (key,), {})]),
                ("update", ({pick(keys): pick(values), pick(keys): value},), {}),
                ("increment", (pick(keys), pick([1, 0.5, 2**64, "x"])), {}),
                ("append", (pick(keys), value), {"t": pick([1, 2.5, 2**70, "x"])}),
                (pick(["__getitem__", "get", "view", "__contains__", "series"]), (key,), {}),
                ("version", (key,), {}),
                ("wait", (key, pick([-1, 0, 10**6]), 0), {}),
                ("get_many", ([key, pick(keys)],), {}),
                pick([(name, (), {}) for name in ("keys", "series_keys", "state_dict")]),
                pick([("load_state_dict", (pick(states),), {})] + [("keys", (), {})] * 4),
            ]:
                expected = outcome(local, call, args, options)
                assert outcome(remote, call, args, options) == expected, (call, args, options)
        assert remote.state_dict()._metadata == local.state_dict()._metadata


def loopback_bytes():
    return int(re.search(r"lo: *(\d+)", Path("/proc/net/dev").read_text())[1])


def file_under(array):
    address = array.__array_interface__["data"][0]
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(each, 16) for each in line.split()[0].split("-"))
        if start <= address < end:
            return line.split()[5]
    return None


def test_a_large_value_crosses_once_per_node_and_is_shared_there(store, workers):
    size = 24 * MB
    join(workers, store, size)
    before = loopback_bytes()
    store["weights"] = weights(7, size)
    assert on(workers, lambda store, mine: store.pull("weights", mine)) == [True] * 4
    assert on(workers, lambda store, mine: store.pull("weights", mine)) == [False] * 4
    assert on(workers, lambda store, mine: set(np.unique(mine["w"][::99]))) == [{7}] * 4
    files = on(workers, lambda store, mine: file_under(store.view("weights")["w"]))
    crossings = (loopback_bytes() - before) / size
    print(f"crossings: {crossings:.2f}")
    assert 2 <= crossings < 2.5
    assert files[0] == files[1] != files[2] == files[3]
    assert all(file.startswith("/dev/shm/waypost-") for file in files)


def test_a_view_never_changes_and_memory_stays_bounded(store):
    store["weights"] = weights(1, 8 * MB)
    held, scribbled = store.view("weights"), store.view("weights")
    scribbled["w"][:] = 9
    assert (store["weights"]["w"] == 1).all()
    for fill in range(2, 40):  # More than Ray's object store holds.
        store["weights"] = weights(fill, 8 * MB)
        assert store.view("weights")["w"][-1] == fill
    assert (held["w"] == 1).all() and (scribbled["w"] == 9).all()
    here = next(each for each in folders(store) if each.name.endswith(store._core._link.place))
    assert sum(file.stat().st_size for file in here.iterdir()) < 6 * 8 * MB
    spilled = Path(os.environ["RAY_TMPDIR"]).glob("**/ray_spilled_objects*/*")
    assert not list(spilled)


def test_a_model_is_pulled_and_a_run_checkpoints_the_store(store, tmp_path):
    import torch

    source, target = torch.nn.Linear(300, 300), torch.nn.Linear(300, 300)
    store.update({"model": source.state_dict(), "games": 5})
    store.append("reward", 0.5, t=1)
    with pytest.raises(waypost.MismatchError):
        store.pull("model", into=torch.nn.Linear(3, 3))
    with waypost.Run(tmp_path) as run:
        run.track(store=store)
        run.save(1).wait()
        store.update({"model": target.state_dict(), "games": 6})
        before = store.version("model")
        assert run.resume()
    assert store.version("model") > before
    assert store.pull("model", into=target) and torch.equal(target.weight, source.weight)
    assert (store["games"], store.series("reward")) == (5, [(1, 0.5)])


def test_increments_from_all_nodes_count_once_each(store, workers):
    join(workers, store)
    sums = on(workers, lambda store, _: [store.increment("games") for _ in range(50)])
    assert sorted(each for part in sums for each in part) == list(range(1, 201))


def test_a_write_that_arrives_twice_or_late_is_not_applied_again(store):
    link = store._core._link

    def deliver(serial):
        arguments = link._life, "increment", ("games", 1), Ticket("caller", serial)
        return link.actor().write.remote(*arguments)

    assert [reply.result for reply in ray.get([deliver(2), deliver(2)])] == [1, 1]
    assert ray.get(deliver(3)).result == 2
    assert isinstance(ray.get(deliver(2)).error, TimeoutError)
    assert store["games"] == 2


def test_wait_sleeps_in_one_call_until_another_node_writes(store, workers, monkeypatch):
    join(workers, store)
    calls, link = collections.Counter(), store._core._link
    call = link.call
    monkeypatch.setattr(link, "call", lambda *a, **k: calls.update(a[:1]) or call(*a, **k))
    workers[0].run.remote(lambda store, _: (time.sleep(0.5), store.increment("go")))
    assert store.wait("go", 0) == store.version("go") > 0
    assert calls["wait"] == 1


def test_a_stopped_actor_hangs_nobody(store):
    pid = actor_pid(store)
    with SharedStore.open(store.name, timeout=2) as hasty:
        hasty["games"] = 0
        copy = pickle.loads(pickle.dumps(hasty))
        os.kill(pid, signal.SIGSTOP)
        try:
            with ThreadPoolExecutor() as pool:
                read, write = pool.submit(copy.get, "games"), pool.submit(hasty.increment, "games")
            assert isinstance(read.exception(), TimeoutError)
            assert "may or may not take effect" in str(write.exception())
        finally:
            os.kill(pid, signal.SIGCONT)
    eventually(lambda: store["games"] == 1)


def test_names_and_arguments_are_checked(store):
    with pytest.raises(waypost.BusyError, match="'lasting' is in use"):
        SharedStore("lasting")
    with pytest.raises(FileNotFoundError, match="no store named 'absent'"):
        SharedStore.open("absent")
    for name, timeout, error in [(1, 1, TypeError), ("", 1, ValueError), ("x", 0, ValueError)]:
        with pytest.raises(error):
            SharedStore(name, timeout=timeout)
    SharedStore.open("lasting").close()
    assert store.keys() == []


def test_a_slow_store_answers_once_it_is_opened_with_a_longer_timeout(store, workers):
    """The actor stops before a call, and then before another node fetches a value from it."""
    pid, name = actor_pid(store), store.name
    store["weights"] = weights(1)

    def read(timeout_s, stopped_s, stops_in_fetch):
        waking = threading.Timer(stopped_s, os.kill, (pid, signal.SIGCONT))

        def stop():
            os.kill(pid, signal.SIGSTOP)
            waking.start()

        with SharedStore.open(name, timeout=timeout_s) as opened:
            copies = opened._core._copies
            if stops_in_fetch:
                copies._fetch = lambda *args, fetch=copies._fetch: stop() or fetch(*args)
            else:
                stop()
            try:
                return opened["weights"]["w"][0]
            except TimeoutError as error:
                return str(error)
            finally:
                waking.cancel()
                os.kill(pid, signal.SIGCONT)

    def read_twice(short_s, in_fetch):
        return read(short_s, 60, in_fetch), read(60, short_s + 0.1, in_fetch)

    join(workers[:1], store)
    for problem, case in {"did not reach this node": (2, True), "no answer": (0.2, False)}.items():
        ((message, value),) = on(workers[:1], lambda *_, case=case: read_twice(*case))
        assert re.search(f"{problem}.*open (it|the store) with a longer timeout", message)
        assert value == 1


def test_the_manual_runs(cluster, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"__name__": "__main__"}
    for block in blocks("docs/ray.md", "python"):
        block.execute(given)
    assert waypost.open("runs/play").latest.step == 1


def test_a_killed_actor_is_reported_to_every_handle_and_repeats_no_version(store, workers, run):
    told, absent = workers[0], workers[2]
    join([told, absent], store, MB)
    store.update({"weights": weights(1), "stop": True})
    run.track(store=store)
    run.save(1)
    run.save(2).wait()
    unaware = SharedStore.open(store.name)
    unaware.keys()
    for _ in range(5):
        store["weights"] = weights(2)
    newest = store.version("weights")
    assert on([told, absent], lambda store, mine: store.pull("weights", mine)) == [True, True]
    waiting = told.run.remote(lambda store, _: store.wait("weights", newest))
    os.kill(actor_pid(store), signal.SIGKILL)
    with pytest.raises(waypost.DamagedError, match="lost its contents"):
        ray.get(waiting)
    for call in (store.keys, store.state_dict, lambda: store.increment("games")):
        with pytest.raises(waypost.DamagedError, match="load_state_dict"):
            call()
    assert run.resume(skip=["store.stop"]).step == 2
    assert store.version("weights") > newest and store.keys() == ["weights"]
    assert store["weights"]["w"][0] == 1
    # A handle that has yet to hear of the loss resumes too.
    with unaware, waypost.Run(run.path) as again:
        again.track(store=unaware)
        assert again.resume().step == 2
    with pytest.raises(waypost.DamagedError, match="perhaps with older values"):
        on([absent], lambda store, mine: store.pull("weights", mine))
    assert on([told, absent], lambda _, mine: mine["w"][0]) == [2, 2]
    store["weights"] = weights(3)
    pulled = on([told, absent], lambda store, mine: store.pull("weights", mine) and mine["w"][0])
    assert pulled == [3, 3]


def publish_for_ever(store, _):
    while True:
        store["weights"] = {"w": np.full(MB // 8, store.increment("step"))}


def follow(store, _):
    """The steps seen in the weights, until step 0 says to stop."""
    mine, seen, version = {"w": np.zeros(MB // 8, int)}, [], 0
    while True:
        version = store.wait("weights", version, 120)
        if store.pull("weights", mine):
            assert (mine["w"] == mine["w"][0]).all()
            if mine["w"][0] == 0:
                return seen
            seen.append(int(mine["w"][0]))
            store["seen"] = seen[-1]


def test_values_outlive_a_killed_worker_and_node_and_readers_never_go_back(cluster, store, workers):
    reader, bystander, first, second = workers
    pids = join(workers, store)
    on([second], lambda store, _: store.update({"from b": weights(5)}) or len(store["from b"]))
    following = reader.run.remote(follow)
    for writer, kill in [
        (first, lambda: os.kill(pids[2], signal.SIGKILL)),
        (second, lambda: cluster.remove_node(cluster.named["b"], allow_graceful=False)),
    ]:
        goal = store.get("step", 0) + 10
        writing = writer.run.remote(publish_for_ever)
        eventually(lambda goal=goal: store.get("seen", 0) >= goal)
        kill()
        # A worker may outlive its node for a moment, and then fails at Ray's object store.
        with pytest.raises((ray.exceptions.RayActorError, OSError)):
            ray.get(writing, timeout=120)
        last = on([bystander], lambda store, _: int(store["weights"]["w"][-1]))[0]
        assert store["step"] - 1 <= last <= store["step"]
    store["weights"] = {"w": np.zeros(MB // 8, int)}
    seen = ray.get(following)
    assert len(seen) >= 2 and seen == sorted(set(seen))
    assert on([bystander], lambda store, _: (store["from b"]["w"] == 5).all()) == [True]
    for worker in (reader, bystander):
        ray.kill(worker)
    eventually(lambda: len(folders(store)) <= 2)  # The actor's, and this process's.


def test_a_store_ends_with_its_creator_and_leaves_nothing(cluster):
    creator = start_worker("a")
    pid = ray.get(creator.join.remote(None))
    on([creator], lambda _, mine: mine.update(store=SharedStore("brief")))
    with SharedStore.open("brief") as store:
        store["weights"] = weights(1)
        view = store.view("weights")
        os.kill(pid, signal.SIGKILL)
        with pytest.raises(ConnectionError, match="has ended"):
            store.wait("weights", 1)
    with pytest.raises(ValueError, match="is closed"):
        store.keys()
    eventually(lambda: not folders(store))
    assert (view["w"] == 1).all()
    SharedStore("brief").close()
    with pytest.raises(FileNotFoundError):
        SharedStore.open("brief")


def test_a_store_is_created_joined_and_filled_again_as_advised(store, run):
    error_of(ValueError, "pass None to get a unique name", SharedStore, "")
    message = error_of(waypost.BusyError, "is in use", SharedStore, store.name)
    assert "join it with SharedStore.open, or pick another name" in message
    with SharedStore(None) as first:
        first["games"] = 7
        (joined := SharedStore.open(first.name)).close()
        error_of(ValueError, "is closed; open another", joined.keys)
        joined = SharedStore.open(first.name)
        run.track(store=joined)
        state = run.save(1).wait().load()["store"]
        os.kill(actor_pid(first), signal.SIGKILL)
        error_of(waypost.DamagedError, "fill it again with .* or load_state_dict", first.keys)
        first.load_state_dict(state)
        error_of(waypost.DamagedError, "repeat this call", joined.get, "games")
        assert joined.get("games") == 7
    error_of(ValueError, "has ended with it; create a new one", first.keys)

    def has_ended():
        with contextlib.suppress(ConnectionError):
            return not joined.keys()
        return True

    eventually(has_ended)
    error_of(ConnectionError, "Create a new store, and fill it from a checkpoint", joined.keys)
    error_of(FileNotFoundError, "keep that one open", SharedStore.open, first.name)
    with SharedStore(first.name) as new, waypost.Run(run.path) as again:
        again.track(store=new)
        again.resume()
        assert SharedStore.open(first.name)["games"] == 7


def test_a_handle_that_fails_in_a_fork_works_in_a_ray_actor(store):
    store["games"] = 7
    in_child(error_of, ValueError, "pass it to a Ray task or actor", store.keys)
    join([worker := start_worker("a")], store)
    assert on([worker], lambda store, _: store["games"]) == [7]


def test_handles_are_replaced_after_a_shutdown_as_advised(cluster, store):
    """This case comes last, since the shutdown ends the stores and workers of the others."""
    owner = start_worker("a", lifetime="detached")  # Its store outlives this job.
    ray.get(owner.join.remote(None))
    on([owner], lambda _, mine: mine.update(store=SharedStore("outliving")))
    (joined := SharedStore.open("outliving"))["games"] = 7
    ray.shutdown()
    error_of(ValueError, "call ray.init first", SharedStore)
    error_of(ValueError, "ray.shutdown; call ray.init, and open another", joined.keys)
    error_of(ValueError, "has ended with it; call ray.init, and create a new one", store.keys)
    ray.init(address=cluster.address)
    error_of(ValueError, "ray.shutdown; open another", joined.keys)
    assert SharedStore.open("outliving")["games"] == 7
    with SharedStore(store.name) as new:
        assert new.increment("games") == 1
