"""Trains a small Flax network on all devices. Stop it at any time, and run it again."""

import argparse
import functools
import signal
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from flax.training import train_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import waypost

FEATURES, BATCH = 16, 64


class Network(nn.Module):
    @nn.compact
    def __call__(self, inputs: jax.Array) -> jax.Array:
        hidden = nn.relu(nn.Dense(128)(inputs))
        return nn.Dense(1)(nn.Dropout(0.1, deterministic=False)(hidden))[:, 0]


class TrainState(train_state.TrainState):  # type: ignore[no-untyped-call]
    key: jax.Array


def make_state() -> Any:
    """The matrices and their moments are divided among the devices, and the rest is replicated."""
    network, key = Network(), jax.random.key(0)
    params = jax.jit(network.init)(key, jnp.zeros((1, FEATURES)))["params"]
    tx = optax.adamw(optax.exponential_decay(1e-2, 200, 0.5))
    create: Any = TrainState.create
    state = create(apply_fn=network.apply, params=params, tx=tx, key=key)
    mesh = Mesh(jax.devices(), ("rows",))

    def place(leaf: Any) -> Any:
        spec = PartitionSpec("rows") if jnp.ndim(leaf) == 2 else PartitionSpec()  # type: ignore[no-untyped-call]
        return jax.device_put(leaf, NamedSharding(mesh, spec))

    return jax.tree.map(place, state)


@functools.partial(jax.jit, donate_argnums=0)
def train_step(state: Any) -> tuple[Any, jax.Array]:
    key, data_key, dropout_key = jax.random.split(state.key, 3)
    inputs = jax.random.normal(data_key, (BATCH, FEATURES))

    def loss_of(params: Any) -> jax.Array:
        outputs = state.apply_fn({"params": params}, inputs, rngs={"dropout": dropout_key})
        return jnp.mean((outputs - jnp.sin(inputs[:, 0]) * inputs[:, 1]) ** 2)

    loss, grads = jax.value_and_grad(loss_of)(state.params)
    return state.apply_gradients(grads=grads, key=key), loss


def train(folder: str, steps: int) -> None:
    state, best = waypost.Ref(make_state()), waypost.Ref(float("inf"))
    with waypost.Run(folder, keep=waypost.Last(2), every=20, stop_on=signal.SIGTERM) as run:
        run.track(state=state, best=best)
        if run.resume():
            print(f"Resumed from step {run.step}.", flush=True)
        for step in range(run.step + 1, steps + 1):
            state.value, loss = train_step(state.value)
            best.value = min(best.value, float(loss))
            if run.due(step, last=step == steps):
                run.save(step, {"loss": float(loss)})
                print(f"Step {step}: the best loss is {best.value:.4f}.", flush=True)
            if run.stopping:
                break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    train(args.folder, args.steps)
