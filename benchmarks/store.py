"""The shared store, beside a Ray actor and a multiprocessing.Manager dict."""

import functools
import multiprocessing
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

import waypost
from harness import Row, Setting, faster, medians, timed

# By default Ray looks up addresses outside, so it gets a network with only loopback.
ISOLATED = [
    "unshare",
    "--net",
    "--map-root-user",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "-",
]
RAY_SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
TARGETS = {
    "Read a scalar": 300,
    "Increment": 300,
    "`pull` with nothing new": 300,
    "`pull` 100 MB into a model": 10,
    "Publish 100 MB": 10,
    "`view` of 100 MB": 100,
}
Timer = Callable[[], float]


class Holder:
    def __init__(self) -> None:
        self.values: dict[str, Any] = {}

    def get(self, key: str) -> Any:
        return self.values[key]

    def set(self, key: str, value: Any) -> None:
        self.values[key] = value

    def increment(self, key: str) -> int:
        self.values[key] += 1
        return int(self.values[key])


def _make_model() -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(1020, 1020) for _ in range(24)))


def _mean(call: Callable[[], object], count: int) -> float:
    def repeat() -> None:
        for _ in range(count):
            call()

    return timed(repeat) / count


def _ours(trained: torch.nn.Module, model: torch.nn.Module) -> list[Timer]:
    writer = waypost.SharedStore()
    reader = waypost.SharedStore.open(writer.name)

    def publish() -> None:
        writer["weights"] = trained.state_dict()

    def pull() -> bool:
        return reader.pull("weights", into=model)

    def pull_new() -> float:
        publish()
        return timed(pull)

    writer["games"] = 0
    pull_new()
    return [
        lambda: _mean(lambda: reader["games"], 100_000),
        lambda: _mean(lambda: reader.increment("games"), 100_000),
        lambda: _mean(pull, 100_000),
        pull_new,
        lambda: timed(publish),
        lambda: timed(lambda: reader.view("weights")),
    ]


def _through_a_server(
    get: Callable[[str], Any],
    put: Callable[[str, Any], object],
    increment: Callable[[], object],
    trained: torch.nn.Module,
    model: torch.nn.Module,
) -> list[Timer]:
    put("games", 0)
    put("weights", trained.state_dict())
    return [
        lambda: _mean(lambda: get("games"), 200),
        lambda: _mean(increment, 200),
        lambda: _mean(lambda: get("games"), 200),  # The least that asking for a version costs.
        lambda: timed(lambda: model.load_state_dict(get("weights"))),
        lambda: timed(lambda: put("weights", trained.state_dict())),
        lambda: timed(lambda: get("weights")),
    ]


def _ray(trained: torch.nn.Module, model: torch.nn.Module) -> list[Timer]:
    import ray

    ray.init(address="local", num_cpus=2, include_dashboard=False, object_store_memory=2 << 30)
    actor: Any = ray.remote(Holder).remote()
    return _through_a_server(
        lambda key: ray.get(actor.get.remote(key)),
        lambda key, value: ray.get(actor.set.remote(key, value)),
        lambda: ray.get(actor.increment.remote("games")),
        trained,
        model,
    )


def _manager(trained: torch.nn.Module, model: torch.nn.Module) -> list[Timer]:
    shared = multiprocessing.get_context("spawn").Manager().dict()

    # Pickled first, or torch would share the trainer's live tensors, and not a version of them.
    def put(key: str, value: Any) -> None:
        shared[key] = pickle.dumps(value)

    def get(key: str) -> Any:
        return pickle.loads(shared[key])

    return _through_a_server(get, put, lambda: put("games", get("games") + 1), trained, model)


def _measure(rounds: int) -> list[Row]:
    models = _make_model(), _make_model()
    peers = {"Waypost": _ours(*models), "Ray": _ray(*models), "Manager": _manager(*models)}
    rows = []
    for number, (measure, target) in enumerate(TARGETS.items()):
        print(f" {measure}")
        timers = {name: each[number] for name, each in peers.items()}
        times = medians(timers, rounds, claim_bytes=1 << 30)
        against = functools.partial(faster, measure, times["Waypost"])
        rows += [
            against("a Ray actor", times["Ray"], target),
            against("a `Manager` dict", times["Manager"], None),
        ]
    return rows


def store(setting: Setting) -> list[Row]:
    result = setting.folder / "rows"
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(
            [*ISOLATED, sys.executable, __file__, str(setting.rounds), result],
            env={**os.environ, **RAY_SETTINGS, "RAY_TMPDIR": scratch},
            check=True,
        )
    rows: list[Row] = pickle.loads(result.read_bytes())
    return rows


if __name__ == "__main__":
    Path(sys.argv[2]).write_bytes(pickle.dumps(_measure(int(sys.argv[1]))))
