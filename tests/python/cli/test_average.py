"""`waypost.average` and `waypost average`."""

import numpy as np
import pytest
import torch

import waypost
from support import assert_same, cli, cli_json, damage, needs_torch
from waypost import Best, Last
from waypost.compat import Checkpoint


@pytest.fixture
def files(tmp_path):
    def write(*states):
        paths = [tmp_path / f"{index}.pt" for index in range(len(states))]
        for state, path in zip(states, paths, strict=True):
            torch.save(state, path)
        return paths

    return write


@pytest.fixture
def filled(folder):
    with waypost.Run(folder, keep=[Last(9), Best(1, "loss", "min")]) as run:
        for step, loss in enumerate([0.1, 0.9, 0.2, 0.8], 1):
            model = {"w": torch.full((2,), float(step)), "count": torch.tensor(step)}
            run.save(step, {"loss": loss}, state={"model": model})
    return folder


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float16,
        torch.bfloat16,
        torch.float32,
        torch.complex64,
        pytest.param(torch.float8_e5m2, marks=needs_torch("2.2")),
    ],
)
def test_the_mean_is_accumulated_wide_and_rounded_once(files, dtype):
    wide = torch.complex128 if dtype.is_complex else torch.float64
    tensors = [(torch.rand(500, dtype=wide) * 20_000 + 30_000).to(dtype) for _ in range(4)]
    expected = (sum(tensor.to(wide) for tensor in tensors) / 4).to(dtype)
    assert_same(waypost.average(files(*tensors)), expected)


@needs_torch("2.8")
def test_packed_floats_are_averaged_one_by_one(files):
    def packed(byte):
        return torch.tensor([byte], dtype=torch.uint8).view(torch.float4_e2m1fn_x2)

    # The pairs (1, -6) and (3, 4) give (2, -1).
    mean = waypost.average(files(packed(0xF2), packed(0x65)))
    assert mean.view(torch.uint8).item() == 0xA4


def test_doubles_neither_overflow_nor_drift(files):
    values = torch.tensor([1.7e308, 0.1, -0.0], dtype=torch.float64)
    assert_same(waypost.average(files(values, values, values)), values)


def test_all_else_comes_from_the_last_named(files):
    def state(n):
        return {"n": torch.tensor(n), "on": torch.tensor(n > 1), "name": f"v{n}", "lr": n / 10}

    paths = files(*({**state(n), "array": np.full(2, float(n))} for n in (3, 1)))
    assert_same(waypost.average(paths), {**state(1), "array": np.full(2, 2.0)})


def test_in_one_run_the_newest_is_told_by_its_record(filled):
    mean = waypost.average(waypost.open(filled).checkpoints[::-1], key="model")
    assert_same(mean, {"w": torch.full((2,), 2.5), "count": torch.tensor(4)})


@pytest.mark.parametrize(("option", "mean", "count"), [("--best", 2.0, 3), ("--last", 3.5, 4)])
def test_the_command_picks_from_a_run(filled, path, option, mean, count):
    report = cli_json("average", filled, option, 2, "--key", "model", "-o", path)
    assert report["newest"].endswith(f"{count}.pt") and report["averaged"] == 1
    assert_same(torch.load(path), {"w": torch.full((2,), mean), "count": torch.tensor(count)})
    assert "has 4 to choose" in cli("average", filled, option, 5, "-fo", path, status=2).stderr


@pytest.mark.parametrize("name", ["mean.pt", "mean.safetensors"])
def test_ties_stay_tied_whatever_the_layouts(files, tmp_path, name):
    a, b = torch.randn(1200, 1000), torch.randn(1000, 1200).t()
    rows = [torch.tensor([9.0, 1.0, 2.0])[1:], torch.tensor([3.0, 4.0])]
    paths = files(
        *(
            {"w": w, "head": w.detach(), "rows": row.expand(5, 2)}
            for w, row in zip((a, b), rows, strict=True)
        )
    )
    cli("average", *paths, "-o", tmp_path / name)
    for mean in (waypost.average(paths), waypost.load(tmp_path / name)):
        assert_same(mean["w"], (a + b) / 2)
        assert_same(mean["rows"], torch.tensor([2.0, 3.0]).expand(5, 2))
        assert mean["w"].data_ptr() == mean["head"].data_ptr()


def test_repeats_are_not_expanded(files):
    mean = waypost.average(files(torch.ones(1).expand(10**15), torch.zeros(1).expand(10**15)))
    assert (mean.stride(), mean[-1].item()) == ((0,), 0.5)


@pytest.mark.parametrize(
    "other", [{}, {"w": torch.ones(3)}, {"w": torch.ones(2).half()}, {"w": 1.0}], ids=str
)
def test_a_mismatch_names_the_key(files, other):
    paths = files({"net": {"w": torch.ones(2)}}, {"net": other})
    for order in (paths, paths[::-1]):
        with pytest.raises(waypost.MismatchError, match=r"'net\.w'"):
            waypost.average(order)


def test_sparse_tensors_need_the_same_indices(files):
    eye = torch.eye(2)
    mean = waypost.average(files(eye.to_sparse(), (3 * eye).to_sparse()))
    assert_same(mean.to_dense(), 2 * eye)
    with pytest.raises(waypost.MismatchError, match="indices"):
        waypost.average(files(eye.to_sparse(), eye.flip(0).to_sparse()))


def test_damage_in_any_input_is_found(files):
    paths = files({"w": torch.ones(9)}, {"w": torch.ones(9)})
    damage(paths[0])
    with pytest.raises(waypost.DamagedError, match=r"0\.pt.*tensor 'w'"):
        waypost.average(paths)


def test_classes_need_allowing(files):
    paths = files(torch.nn.Linear(2, 2), torch.nn.Linear(2, 2))
    with pytest.raises(waypost.UnsafeError, match="Linear"):
        waypost.average(paths)
    a, b = (torch.load(path, weights_only=False).bias for path in paths)
    assert torch.equal(waypost.average(paths, allow=[torch.nn.Linear]).bias, (a + b) / 2)


def trainer_state(n):
    """Its optimizer has another shape each time, so only the model can be averaged."""
    model = {"w": torch.full((2,), float(n)), "count": torch.tensor(n)}
    return {"steps": n, "net": {"model": model}, "optimizer": {"moment": torch.rand(n)}}


def test_one_key_is_averaged_and_the_rest_is_the_newests(files, path):
    states = [trainer_state(n) for n in (1, 3)]
    paths = files(*states)
    with pytest.raises(waypost.MismatchError, match="choose a key"):
        waypost.average(paths)
    states[1]["net"]["model"]["w"].fill_(2)
    assert_same(waypost.average(paths, "net.model", keep_rest=True), states[1])
    report = cli_json("average", *paths, "--key", "net.model", "--keep-rest", "-o", path)
    assert report["averaged"] == 1
    assert_same(torch.load(path), states[1])
    assert "needs a key" in cli("average", *paths, "--keep-rest", "-fo", path, status=2).stderr


def test_the_rest_keeps_flat_keys_and_its_own_view_of_a_shared_storage(files):
    weights = [torch.full((2,), float(n)) for n in (1, 3)]
    paths = files(*({"model.w": w, "ema.w": w.detach()} for w in weights))
    mean = waypost.average(paths, "model", keep_rest=True)
    assert_same(mean, {"model.w": torch.full((2,), 2.0), "ema.w": weights[1]})


def test_the_rest_of_a_checkpoint_of_several_files_is_kept(folder, path):
    checkpoint = Checkpoint(folder)
    checkpoint.add_model("a", model := torch.nn.Linear(1, 1, bias=False))
    checkpoint.add_model("b", model)
    for value in (1, 3):
        torch.nn.init.constant_(model.weight, value)
        checkpoint.checkpoint(f"e{value}")
    cli("average", folder, "--last", 2, "--key", "model_a", "--keep-rest", "-o", path)
    assert {key: part["weight"].item() for key, part in torch.load(path).items()} == {
        "model_a": 2,
        "model_b": 3,
    }


def test_damage_in_the_rest_is_found(files, path):
    paths = files(*({"rest": torch.ones(9), "model": torch.ones(2)} for _ in range(2)))
    damage(paths[1])
    with pytest.raises(waypost.DamagedError, match="'rest'"):
        waypost.average(paths, "model", keep_rest=True)
    cli("average", *paths, "--key", "model", "--keep-rest", "-o", path, status=1)
    assert not path.exists()


def test_a_key_avoids_tensors_that_could_be_mixed_up(files):
    one, two = torch.ones(1), torch.ones(1)
    for states, advice in (
        ([{"a": one, "b": two}, {"a": one, "b": one}], "only one of them"),
        ([{"a": one, 1: two, "1": two}] * 2, "leaves them out"),
    ):
        with pytest.raises(waypost.MismatchError, match=advice):
            waypost.average(files(*states))
        assert_same(waypost.average(files(*states), "a"), one)


def test_the_advice_on_choosing_from_a_folder_works(folder, path):
    with waypost.Run(folder) as run:
        for step in (1, 2):
            run.save(step, state={"w": torch.ones(1)})
    for options, advice in (([], "--last N"), (["--best", 2], "--last"), (["--last", 3], "fewer")):
        assert advice in cli("average", folder, *options, "-o", path, status=2).stderr
    cli("average", folder, "--last", 2, "-o", path)


def test_wrong_arguments_say_so(path):
    with pytest.raises(TypeError, match="list of checkpoints"):
        waypost.average(path)
    with pytest.raises(waypost.Error, match="nothing to average"):
        waypost.average([])
