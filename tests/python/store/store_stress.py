"""Kills and stops the readers and writers of a store. Arguments: start method, versions."""

import contextlib
import json
import multiprocessing
import os
import random
import signal
import sys
import time
from pathlib import Path

import numpy as np

import waypost

READERS, WRITERS = 8, 2
WIDTH = 16_384
VALUE_BYTES = 3 * WIDTH * 8


def weights_of(number):
    return {"a": np.full(WIDTH, number), "b": np.full(WIDTH, number)}


def check(*arrays):
    assert all((array == arrays[0].flat[0]).all() for array in arrays), "a read is torn"


def write(store, slot, counts):
    while True:
        number = store.increment("started")
        counts[slot] += 1
        store.update({"weights": weights_of(number), "echo": np.full(WIDTH, number), "n": number})
        store.append("log", number, t=slot)


def read(store, slot, counts):
    model, seen, old = weights_of(0), 0, store.view("weights")
    while True:
        version = store.wait("weights", newer_than=seen, timeout=120)
        assert store.version("weights") >= version > seen
        seen = version
        way = counts[slot] % 3
        if way == 0 and store.pull("weights", into=model):
            check(*model.values())
        elif way == 1:
            both = store.get_many(["weights", "echo", "n"])
            check(*both["weights"].values(), both["echo"], np.array(both["n"]))
        else:
            check(*old.values())
            old = store.view("weights")
        store.increment("reads")
        counts[slot] += 1
        time.sleep(0.003)  # Leaves the writers a share of a small machine.


def size_of(folder):
    total = 0
    for file in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):
            total += file.stat().st_size
    return total


def main(method, versions):
    context = multiprocessing.get_context(method)
    chance = random.Random(0)
    store = waypost.SharedStore()
    folder = Path(f"/dev/shm/waypost-{os.geteuid()}-{store.name}")
    store.update({"weights": weights_of(0), "echo": np.full(WIDTH, 0), "n": 0})
    counts = context.RawArray("q", WRITERS + READERS)  # Increments that returned.
    kills, stops, most_bytes = [0] * len(counts), 0, 0

    def start(slot):
        job = write if slot < WRITERS else read
        process = context.Process(target=job, args=(store, slot, counts), daemon=True)
        process.start()
        return process

    def advance(by):
        store.wait("weights", store.version("weights") + by, timeout=120)

    def await_work(slot):
        before, deadline = counts[slot], time.monotonic() + 120
        while counts[slot] == before:
            assert workers[slot].is_alive() and time.monotonic() < deadline, "a worker is stuck"
            time.sleep(0.002)

    workers = [start(slot) for slot in range(len(counts))]
    stalled = len(workers) - 1  # This reader is stopped throughout, with a view in hand.
    try:
        for slot in range(len(workers)):
            await_work(slot)
        os.kill(workers[stalled].pid, signal.SIGSTOP)
        last = store.version("weights") + versions
        while store.version("weights") < last or not (stops and sum(kills[:WRITERS])):
            slot = chance.choice([chance.randrange(WRITERS), chance.randrange(WRITERS, stalled)])
            await_work(slot)
            if chance.random() < 0.5:
                os.kill(workers[slot].pid, signal.SIGSTOP)
                advance(20)
                os.kill(workers[slot].pid, signal.SIGCONT)
                stops += 1
            else:
                workers[slot].kill()
                workers[slot].join()
                assert workers[slot].exitcode == -signal.SIGKILL
                kills[slot] += 1
                workers[slot] = start(slot)
            advance(chance.randrange(10))
            most_bytes = max(most_bytes, size_of(folder))
        os.kill(workers[stalled].pid, signal.SIGCONT)
        for slot in range(len(workers)):
            await_work(slot)
    finally:
        for worker in workers:
            worker.kill()
            worker.join()

    # A kill can come between an increment and its count, but never the other way round.
    for key, slots in (("started", slice(WRITERS)), ("reads", slice(WRITERS, None))):
        unsure = sum(kills[slots]) + len(kills[slots])
        assert 0 <= store[key] - sum(counts[slots]) <= unsure, key
    numbers = [number for _, number in store.series("log")]
    assert len(set(numbers)) == len(numbers) >= store["started"] - sum(kills[:WRITERS]) - WRITERS
    assert most_bytes < 10 * VALUE_BYTES + (3 << 20) + 100 * len(numbers), most_bytes
    report = {"versions": store.version("weights"), "reads": store["reads"], "stops": stops}
    store.close()
    assert not folder.exists()
    print(json.dumps({**report, "kills": sum(kills), "most_bytes": most_bytes}))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
