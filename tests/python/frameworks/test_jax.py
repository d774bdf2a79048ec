"""JAX, Flax and optax state comes back as it was. `test_jax_jobs.py` has several devices."""

import argparse
import functools
import re
import tracemalloc

import numpy as np
import pytest
import torch

import waypost
from support import cli
from waypost import MismatchError, Ref, Run, UsageError

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
flax = pytest.importorskip("flax")

import jax.numpy as jnp  # noqa: E402
from flax import nnx  # noqa: E402
from flax.training.train_state import TrainState  # noqa: E402

from support.jax_trees import assert_same_tree  # noqa: E402
from waypost._jax.placing import with_weak_type  # noqa: E402

donating = jax.jit(lambda tree: jax.tree.map(lambda x: x + 1, tree), donate_argnums=0)


def save(folder, **objects):
    with Run(folder) as run:
        run.track(objects)
        return run.save(1).wait()


def resume(folder, options=None, **objects):
    with Run(folder) as run:
        run.track(objects)
        run.resume(**(options or {}))


def resumed(folder, template, **options):
    resume(folder, options, ref=(ref := Ref(template)))
    return ref.value


OPTIMIZERS = {
    "chain": optax.chain(optax.clip_by_global_norm(1), optax.adamw(0.1, mu_dtype="bfloat16")),
    "masked": optax.masked(optax.adam(0.1), flax.core.freeze({"layer": {"w": True, "b": False}})),
    "injected": optax.MultiSteps(optax.inject_hyperparams(optax.sgd)(0.1, momentum=0.9), 2),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_train_state_goes_on_exactly_without_being_compiled_again(folder, name):
    def start():
        params = flax.core.freeze({"layer": {"w": jnp.ones((2, 3)), "b": jnp.zeros(3)}})
        return TrainState.create(apply_fn=apply, params=params, tx=OPTIMIZERS[name])

    def apply(params):
        return jnp.sin(params["layer"]["w"] + params["layer"]["b"]).sum()

    @jax.jit
    def step(state):
        traces.append(None)
        return state.apply_gradients(grads=jax.grad(state.apply_fn)(state.params))

    traces = []
    with Run(folder) as run:
        run.track(ref=(ref := Ref(start())))
        ref.value = step(step(step(ref.value)))
        checkpoint = run.save(3).wait()
    count = len(traces)
    for template in (start(), jax.eval_shape(start)):
        for state in resumed(folder, template), checkpoint.load(like={"ref": template})["ref"]:
            assert_same_tree(state, ref.value)
            assert not any(leaf.committed for leaf in jax.tree.leaves(state))
            assert_same_tree(step(state), step(ref.value))
    assert len(traces) == count
    assert torch.load(checkpoint.path)["ref"]["params"]["layer"]["w"].shape == (2, 3)


@functools.cache
def unusual_leaves():
    names = "bool bfloat16 float8_e4m3fn float8_e3m4 float4_e2m1fn int4 uint4 uint32 complex64"
    leaves = {name: jnp.asarray(np.arange(-3, 3).astype(jnp.dtype(name))) for name in names.split()}
    leaves |= {name: jax.random.key(3, impl=name) for name in ("threefry2x32", "rbg", "unsafe_rbg")}
    return leaves | {
        "keys": jax.random.split(jax.random.key(1), (2, 3)),
        "legacy key": jax.random.PRNGKey(2),
        "weak": jnp.asarray(0.1),
        "weak rows": jnp.full(3, 2),
        "empty": jnp.zeros((0, 2)),
    }


@pytest.mark.parametrize("template", ["abstract", "none", "dict", "empty dict"])
def test_every_kind_of_leaf_keeps_its_type(folder, template):
    leaves = unusual_leaves()
    if "dict" in template:
        checkpoint = save(folder, ref=dict(leaves))
        restored = dict.fromkeys(leaves, jnp.zeros(1)) if template == "dict" else {}
        resume(folder, ref=restored)
    else:
        checkpoint = save(folder, ref=Ref(leaves))
        restored = resumed(
            folder, jax.eval_shape(lambda: leaves) if template == "abstract" else None
        )
    assert_same_tree(restored, leaves)
    assert torch.load(checkpoint.path)["ref"]["rbg"]["data"].shape == (4,)


def test_keys_and_narrow_dtypes_load_from_a_plain_file(path):
    leaves = unusual_leaves()
    waypost.save(leaves, path)
    assert_same_tree(waypost.load(path, like=leaves), leaves)
    assert_same_tree(waypost.load(path, mmap=True)["rbg"], leaves["rbg"])
    assert waypost.load(path)["int4"].tolist() == leaves["int4"].tolist()
    assert torch.load(path).keys() == leaves.keys()


@pytest.mark.filterwarnings("ignore:.*loading refuses")
def test_keys_and_narrow_dtypes_inside_an_object_stay_jax_arrays(path):
    leaves = {name: unusual_leaves()[name] for name in ("rbg", "int4")}
    waypost.save(argparse.Namespace(**leaves), path)
    for load in (waypost.load, torch.load):
        assert_same_tree(vars(load(path, weights_only=False)), leaves)


def test_a_key_of_another_implementation_is_a_mismatch(folder):
    save(folder, ref=Ref({"key": jax.random.key(0, impl="rbg")}))
    with pytest.raises(MismatchError, match="'ref.key'.*key<rbg>.*key<urbg>"):
        resumed(folder, {"key": jax.random.key(0, impl="unsafe_rbg")})


def test_the_primitive_that_makes_a_weak_type_still_does():
    weak = with_weak_type(jnp.arange(3, dtype="float32"))
    assert weak.weak_type and weak.tolist() == [0, 1, 2] and not weak.committed


def test_64_bits_are_never_cut_silently(folder):
    with jax.enable_x64():
        value = {"x": jnp.asarray([1 + 1e-12], "float64")}
        save(folder, ref=Ref(value))
        assert_same_tree(resumed(folder, {"x": jnp.zeros(1)}), value)
    for tracked in Ref(None), Ref({"x": jax.ShapeDtypeStruct((1,), "float64")}), {}:
        with pytest.raises(MismatchError, match="jax_enable_x64"):
            resume(folder, ref=tracked)


class Average:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_a_jax_array_comes_back_as_one_from_any_tracked_object(folder):
    ones, device = jnp.ones(2), jax.devices()[0]
    pinned = jax.device_put(jnp.zeros(2), device)
    things = {"deep": [(ones, np.ones(2))], "was numpy": ones, "record": argparse.Namespace(w=ones)}
    save(folder, things=things, items=[ones], average=Average(ones))
    things = {"was numpy": np.zeros(2, "float32"), "record": argparse.Namespace(w=pinned)}
    resume(folder, things=things, items=(items := []), average=(average := Average(pinned)))
    restored = things["deep"], things["was numpy"], things["record"].w, items, average.value
    assert_same_tree(restored, ([(ones, np.ones(2))], ones, ones, [ones], ones))
    assert things["record"].w.committed and average.value.committed and not items[0].committed


class Model(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=rngs), nnx.BatchNorm(2, rngs=rngs)])
        self.tied = self.layers[0]
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.tied(self.dropout(self.layers[1](self.layers[0](x))))


@nnx.jit
def nnx_step(model, optimizer, rngs):
    x = jax.random.normal(rngs.data(), (4, 2))
    optimizer.update(model, nnx.grad(lambda model: (model(x) ** 2).sum())(model))


def nnx_objects(seed):
    model = Model(seed)
    return model, nnx.Optimizer(model, OPTIMIZERS["chain"], wrt=nnx.Param), nnx.Rngs(data=seed)


@pytest.mark.parametrize("wrap", [lambda x: x, Ref, list, lambda x: [*map(nnx.state, x)]])
def test_nnx_objects_are_restored_in_place(folder, wrap):
    trained, fresh = nnx_objects(0), nnx_objects(1)
    nnx_step(*trained)
    save(folder, all=wrap(trained))
    resume(folder, all=wrap(fresh))
    assert fresh[0].tied is fresh[0].layers[0]
    nnx_step(*trained), nnx_step(*fresh)
    assert_same_tree(nnx.state(fresh), nnx.state(trained))


def test_nnx_templates_of_a_load_or_of_a_copy_are_left_alone(folder):
    model, best, fresh = Model(0), Model(1), Model(2)
    checkpoint = save(folder, best=Ref(best), state=Ref(nnx.state(best)), model=model)
    for template in (fresh, nnx.eval_shape(lambda: Model(2))):
        loaded = checkpoint.load(like={"model": template})["model"]
        assert_same_tree(nnx.state(loaded), nnx.state(model))
        assert loaded.tied is loaded.layers[0]
    assert_same_tree(nnx.state(fresh), nnx.state(Model(2)))
    resume(folder, best=(copy := Ref(fresh)), state=(state := Ref(nnx.state(fresh))), model=fresh)
    expected = nnx.state(best), nnx.state(best), nnx.state(model)
    assert_same_tree((nnx.state(copy.value), state.value, nnx.state(fresh)), expected)


def test_a_later_failure_gives_an_nnx_module_its_values_back(folder):
    class Failing(Average):
        def load_state_dict(self, state):
            if state["value"]:
                raise RuntimeError("no")

    save(folder, model=Model(0), last=Failing(1))
    with pytest.raises(Exception, match="no"):
        resume(folder, model=(model := Model(1)), last=Failing(0))
    assert_same_tree(nnx.state(model), nnx.state(Model(1)))


@pytest.mark.parametrize("options", [{}, {"overlap": True}, {"max_staging_bytes": 0}])
def test_arrays_can_be_donated_straight_after_a_save_and_a_resume(folder, options):
    size = 1 << 20
    with Run(folder, **options) as run:
        run.track(ref=(ref := Ref({"w": jnp.zeros(size)})))
        for step in range(4):
            run.save(step)
            old, ref.value = ref.value, donating(ref.value)
            assert old["w"].is_deleted()
        run.wait()
        assert [set(each.load()["ref"]["w"][::999]) for each in run.checkpoints] == [
            {step} for step in range(4)
        ]
        ref.value = old  # A deleted array is template enough, but cannot be saved.
        with pytest.raises(UsageError, match="'ref.w'.*deleted.*donated.*assign"):
            run.save(4)
        run.resume()
        assert_same_tree(donating(ref.value), {"w": jnp.full(size, 4, "float32")})


def test_an_abstract_leaf_cannot_be_saved(run):
    run.track(ref=Ref({"w": jax.ShapeDtypeStruct((2,), "float32")}))
    with pytest.raises(UsageError, match="'ref.w'.*no values"):
        run.save(1)


@pytest.mark.parametrize("limit", [None, 0])
def test_a_save_copies_only_to_staging_and_a_resume_only_from_the_file(folder, limit):
    value = [jnp.ones(1 << 20), jnp.ones(1 << 21, "bfloat16")]
    with Run(folder, max_staging_bytes=limit) as run:
        run.track(ref=(ref := Ref(value)))
        tracemalloc.start()
        try:
            run.save(1).wait()
            saving = tracemalloc.get_traced_memory()[1]
            run.resume()
            held, resuming = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
    # NumPy's buffers are traced and JAX's are not, so the arrays live in what the file was read to.
    assert saving < 1 << 20 and 8 << 20 < held <= resuming < 10 << 20
    assert ref.value is not value
    assert_same_tree(ref.value, value)


def test_show_and_diff_speak_of_key_paths_that_skip_takes(folder):
    def state(seed):
        return {"key": jax.random.key(seed), "opt": optax.adam(1).init(jnp.ones(2)), "n": seed}

    one, other = (save(folder / str(seed), ref=Ref(state(seed))).path for seed in (1, 2))
    assert re.search(r"\n {6}mu +float32 \[2\]", cli("show", one).stdout)
    assert "ref.key.data" in cli("diff", one, other, status=1).stdout
    assert_same_tree(resumed(folder / "1", state(2), skip=["ref.key.data"]), state(2) | {"n": 1})


def test_a_static_field_that_the_loop_changes_is_warned_of(run):
    struct = pytest.importorskip("flax.struct")

    class State(struct.PyTreeNode):
        weights: jax.Array
        epoch: int = struct.field(pytree_node=False)

    state = waypost.Ref({"inner": State(jax.numpy.ones(2), 0)})
    run.track(state=state)
    run.save(1)
    state.value = {"inner": State(jax.numpy.ones(2), 1)}
    with pytest.warns(UserWarning, match="static field of 'state.inner'"):
        run.save(2)
