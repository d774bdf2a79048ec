"""A JAX train state beside Orbax: how long a save blocks, and how long a restore takes."""

import functools
import itertools
import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import waypost
from harness import (
    Row,
    Setting,
    claim_memory,
    faster,
    medians,
    read_file,
    remove,
    settle,
    timed,
)

_WIDTH, _LAYERS, _TOKENS, _POSITIONS = 768, 12, 50257, 1024
# Compressing random weights would cost Orbax time, and save little. Each row takes the faster one.
_ORBAX: dict[str, dict[str, bool]] = {
    "Orbax with OCDBT": {"use_compression": False, "use_ocdbt": True},
    "Orbax without OCDBT": {"use_compression": False, "use_ocdbt": False},
}
_PEERS = ("Waypost", *_ORBAX)


def _make_state() -> Any:
    """The parameters of GPT-2 small, and Adam's state for them."""
    import jax
    import optax

    keys = (jax.random.key(seed, impl="rbg") for seed in itertools.count())

    def draw(*shape: int) -> Any:
        return jax.random.uniform(next(keys), shape)

    def dense(inputs: int, outputs: int) -> Any:
        return {"kernel": draw(inputs * _WIDTH, outputs * _WIDTH), "bias": draw(outputs * _WIDTH)}

    def norm() -> Any:
        return {"scale": draw(_WIDTH), "bias": draw(_WIDTH)}

    def make_params() -> Any:
        sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        blocks = [
            {name: dense(*size) for name, size in sizes.items()} | {"ln1": norm(), "ln2": norm()}
            for _ in range(_LAYERS)
        ]
        embeddings = {"tokens": draw(_TOKENS, _WIDTH), "positions": draw(_POSITIONS, _WIDTH)}
        return embeddings | {"blocks": blocks, "ln": norm()}

    params = make_params()
    moments, rest = optax.adam(1e-3).init(params)
    return {"params": params, "opt": (moments._replace(mu=make_params(), nu=make_params()), rest)}


@functools.cache
def _donating_step() -> Any:
    """It reads and writes every array, as an optimizer's step does."""
    import jax

    step = jax.jit(lambda state: jax.tree.map(lambda leaf: leaf + 1, state), donate_argnums=0)
    wait: Any = jax.block_until_ready
    return lambda state: wait(step(state))


def _checkpointer(name: str) -> Any:
    import orbax.checkpoint as ocp

    return ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(**_ORBAX[name]))


def _stalls(setting: Setting) -> list[Row]:
    """Leaves each peer's last checkpoint in a folder of its name."""
    state, steps = waypost.Ref(_make_state()), itertools.count(1)
    run = waypost.Run(setting.folder / "Waypost", keep=waypost.Last(1))
    run.track(state=state)
    checkpointers = {name: _checkpointer(name) for name in _ORBAX}

    def step() -> None:
        state.value = _donating_step()(state.value)

    def start(name: str) -> Callable[[], object]:
        if name not in _ORBAX:
            return run.save(next(steps)).wait
        checkpointers[name].save((setting.folder / name).absolute(), state.value)
        wait: Callable[[], object] = checkpointers[name].wait_until_finished
        return wait

    def measure(name: str, then_step: bool) -> float:
        if name in _ORBAX:
            remove(setting.folder / name)
        step()  # Nothing that JAX or a peer has cached of the last save is left.
        alone_s, waits = timed(step), []
        seconds = timed(lambda: waits.append(start(name)))
        seconds += timed(step) - alone_s if then_step else 0
        waits[0]()
        return seconds

    rows = []
    with run:
        for title, then_step in (
            ("Stall of a save and the next donating step", True),
            ("The `save` call alone", False),
        ):
            print(f" {title}")
            peers = {name: functools.partial(measure, name, then_step) for name in _PEERS}
            rows.append(_row(title, medians(peers, setting.rounds), 5))
    return rows


def _restore(folder: Path) -> float:
    """Both peers get a template of shapes alone, and give arrays on the device."""
    import jax
    import orbax.checkpoint as ocp

    place = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    state = waypost.Ref(
        jax.tree.map(
            lambda leaf: leaf.update(sharding=place),
            jax.eval_shape(_make_state),
        )
    )

    def ours() -> None:
        with waypost.Run(folder) as run:
            run.track(state=state)
            run.resume()

    def theirs() -> None:
        arguments = ocp.checkpoint_utils.construct_restore_args(state.value)
        request = ocp.args.PyTreeRestore(state.value, restore_args=arguments)
        state.value = _checkpointer(folder.name).restore(folder.absolute(), request)

    settle()
    for path in filter(Path.is_file, folder.rglob("*")):
        read_file(path)
    claim_memory()
    seconds = timed(theirs if folder.name in _ORBAX else ours)
    wait: Any = jax.block_until_ready
    seconds += timed(lambda: wait(state.value))
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(state.value))
    return seconds


def _in_new_process(work: Callable[..., Any], *args: Any) -> Any:
    """As after a restart. It also keeps JAX's threads out of the sections that fork."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *args).result()


def _row(measure: str, times: dict[str, float], target: float) -> Row:
    peer = min(_ORBAX, key=times.__getitem__)
    return faster(measure, times["Waypost"], peer, times[peer], target)


def beside_orbax(setting: Setting) -> list[Row]:
    os.environ["JAX_PLATFORMS"] = "cpu"
    rows: list[Row] = _in_new_process(_stalls, setting)
    peers = {
        name: functools.partial(_in_new_process, _restore, setting.folder / name) for name in _PEERS
    }
    return [*rows, _row("Restore, warm cache", medians(peers, setting.rounds), 1)]
