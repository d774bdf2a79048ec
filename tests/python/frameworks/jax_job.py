"""The processes of `test_jax_jobs.py`. The first argument names one. None can import torch."""

import sys
from pathlib import Path

sys.modules["torch"] = None
sys.path.append(str(Path(__file__).parents[1] / "support"))

import jax  # noqa: E402
import numpy as np  # noqa: E402
import pytest  # noqa: E402
from jax.experimental import multihost_utils  # noqa: E402
from jax.sharding import Mesh, NamedSharding, PartitionSpec  # noqa: E402
from jax_trees import assert_same_tree  # noqa: E402

import waypost  # noqa: E402


def sharded(count, seed):
    """A tree on the first `count` devices."""
    devices = np.array(jax.devices()[:count])
    mesh = Mesh(devices.reshape(-1, min(count, 2))[::-1], ("x", "y"))

    def put(array, *axes):
        return jax.device_put(array, NamedSharding(mesh, PartitionSpec(*axes)))

    random = np.random.default_rng(seed)
    small = random.random((8, 4, 6), "float32")
    large = random.integers(1 << 30, size=(2048, 3000), dtype="int32")
    return {
        "rows": put(large, ("x", "y")),
        "columns": put(large, None, ("x", "y")),
        "blocks": put(small.astype(jax.numpy.bfloat16), "x", None, "y"),
        "partly replicated": put(small, "y"),
        "one row": put(small[:1], None, "x"),
        "replicated": put(small),
        "weak": put(seed + 0.5),
        "narrow": put((small * 7).astype(jax.numpy.int4), "x"),
        "keys": put(jax.random.split(jax.random.key(seed), 4), "x"),
        "last device": jax.device_put(small, devices[-1]),
        "free": jax.device_put(small),
    }


def assert_placed(actual, expected):
    assert_same_tree(actual, expected)
    for name, leaf in actual.items():
        assert (leaf.sharding, leaf.committed) == (
            expected[name].sharding,
            expected[name].committed,
        )


def move_between_meshes(folder):
    ref, things = waypost.Ref(sharded(4, 1)), sharded(4, 1)
    for step, count in enumerate((2, 1, 4)):
        with waypost.Run(folder, max_staging_bytes=0 if step else None) as run:
            run.track(ref=ref, things=things)
            checkpoint = run.save(step).wait()
            ref.value, expected = sharded(count, 0), sharded(count, 1)
            things.update(ref.value)
            run.resume()
        assert_placed(ref.value, expected)
        assert_placed(things, expected)
        assert_placed(checkpoint.load(like={"ref": sharded(count, 0)})["ref"], expected)

    abstract = {
        name: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=leaf.sharding)
        for name, leaf in expected.items()
    }
    loaded = checkpoint.load(like={"ref": abstract})["ref"]
    assert_same_tree(loaded, expected)
    assert all(leaf.sharding == expected[name].sharding for name, leaf in loaded.items())

    step = jax.jit(lambda x: x + 1, donate_argnums=0)
    for wait in (False, True):
        with waypost.Run(f"{folder}-{wait}") as run:
            run.track(ref=(ref := waypost.Ref([step(loaded["rows"]), step(loaded["columns"])])))
            before = [np.array(each + 0) for each in ref.value]
            saving = run.save(1, wait=wait)
            # JAX keeps the host copy that NumPy has asked it for, which would double the memory.
            assert all(each._npy_value is None for each in ref.value)
            loaded["rows"], loaded["columns"] = map(step, ref.value)
            assert all(each.is_deleted() for each in ref.value)
            assert_same_tree(saving.wait().load()["ref"], before)

    with jax.set_mesh(jax.make_mesh((4,), ("x",))):

        def make():
            return jax.numpy.zeros((2048, 3000), "int32", out_sharding=PartitionSpec("x"))

        loaded = saving.wait().load(like={"ref": [jax.eval_shape(make), None]})
        assert loaded["ref"][0].sharding == make().sharding


def span_two_hosts(folder, address, rank):
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    mesh = Mesh(jax.devices(), ("x",))

    def spread(values, *axes):
        sharding = NamedSharding(mesh, PartitionSpec(*axes))
        return jax.make_array_from_callback((4,), sharding, values.__getitem__)

    values = np.arange(4, dtype="float32")
    tree, replicated = {"w": spread(values, "x")}, {"w": spread(values)}
    with waypost.Run(f"{folder}/{rank}") as run:
        for refused in (
            lambda: run.track(tree=waypost.Ref(tree)),
            lambda: run.track(tree=waypost.Ref(replicated)),
            lambda: run.track(tree=tree),
            lambda: run.save(1, state={"tree": tree}),
        ):
            with pytest.raises(waypost.UsageError, match=r"'tree\.w'.*spans several hosts"):
                refused()
        run.track(replicated=replicated)
        run.save(1, state={"tree": multihost_utils.process_allgather(tree, tiled=True)})
        replicated["w"] = spread(values * 0)
        checkpoint = run.resume()
    assert checkpoint.load()["tree"]["w"].tolist() == replicated["w"].tolist() == [0, 1, 2, 3]
    assert replicated["w"].sharding.num_devices == 2
    with pytest.raises(waypost.UsageError, match="spans several hosts"):
        checkpoint.load(like={"tree": tree})


def count_to_three(folder):
    """A job for the drill."""
    state = waypost.Ref({"key": jax.random.key(0), "total": 0})
    with waypost.Run(folder) as run:
        run.track(state=state)
        run.resume()
        for step in range(run.step + 1, 4):
            key = jax.random.fold_in(state.value["key"], step)
            state.value = {"key": key, "total": state.value["total"] + jax.random.key_data(key)}
            if run.due(step):
                run.save(step)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
