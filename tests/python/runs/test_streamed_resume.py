"""A resume that has no room for a copy of the state reads the file into the live objects."""

import copy
import zipfile

import numpy as np
import pytest
import torch
from torch import nn

import waypost
from support import assert_same, damage, rezip, run_python, steps
from waypost._codec import decode


class Buffer:
    def __init__(self):
        self.rows, self.count = np.random.rand(50, 4), 0

    def state_dict(self):
        return {"rows": self.rows, "count": self.count}

    def load_state_dict(self, state):
        self.rows[:], self.count = state["rows"], state["count"]


class ClearedBuffer(Buffer):
    """It derives a value from its rows, which it first clears."""

    def load_state_dict(self, state):
        self.rows[:] = 0
        super().load_state_dict(state)
        self.total = self.rows.sum()


def make_objects():
    model = nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 1)
    )
    model.to(memory_format=torch.channels_last)[3].weight = model[2].weight
    return {
        "model": model,
        "optimizer": torch.optim.Adam(model.parameters(), lr=torch.tensor(0.1)),
        "buffer": Buffer(),
        "array": np.asfortranarray(np.random.rand(3, 5)),
        "tensors": {"sum": torch.rand(3), "inner": {"gaps": torch.rand(4, 4)[:, ::2]}},
        "items": [torch.rand(2)],
    }


def train(objects):
    objects["model"](torch.randn(2, 3, 5, 5)).square().mean().backward()
    objects["optimizer"].step()
    objects["optimizer"].zero_grad()
    objects["optimizer"].param_groups[0]["lr"] *= 0.5
    objects["buffer"].rows += 1
    objects["array"] += 1
    objects["tensors"]["sum"] += 1


def state_of(objects):
    return copy.deepcopy(
        {
            name: getattr(each, "state_dict", lambda each=each: each)()
            for name, each in objects.items()
        }
    )


@pytest.fixture
def run(folder):
    with waypost.Run(folder, max_staging_bytes=100) as opened:
        yield opened


@pytest.fixture
def objects(run):
    """They are one step past the run's checkpoint, which is of step 1."""
    made = make_objects()
    run.track(made)
    train(made)
    run.save(1)
    train(made)
    return made


@pytest.mark.parametrize("has_trained", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"skip": ["model.0.weight", "optimizer.state.1.exp_avg", "tensors.sum", "buffer.rows"]},
        {"skip": ["model.3"]},
        {"only": ["model.1", "array"]},
    ],
)
def test_it_gives_what_an_ordinary_resume_does(run, objects, tmp_path, options, has_trained):
    results = []
    for limit in (None, 0):
        torch.manual_seed(5), np.random.seed(5)
        fresh = make_objects()
        if has_trained:
            train(fresh)
        with waypost.Run(tmp_path / str(limit), max_staging_bytes=limit) as other:
            other.track(fresh)
            other.resume(run.checkpoints[0], **options)
        results.append(state_of(fresh))
    assert_same(*results)


@pytest.mark.parametrize("limit", [None, 0])
def test_rates_and_moments_keep_their_memory(run, objects, tmp_path, limit):
    objects["optimizer"].param_groups[0]["lr"].fill_(0.1)

    def tensors():
        optimizer = objects["optimizer"]
        moments = [each for state in optimizer.state.values() for each in state.values()]
        return [optimizer.param_groups[0]["lr"], *moments]

    before = tensors()
    with waypost.Run(tmp_path / "other", max_staging_bytes=limit) as other:
        other.track(objects)
        saved = other.resume(run.checkpoints[0]).load()["optimizer"]
    assert list(map(id, tensors())) == list(map(id, before))
    assert_same(objects["optimizer"].state_dict(), saved)


@pytest.mark.parametrize("kind", ["bare", "deflated", "safetensors"])
def test_starting_weights_are_streamed_too(run, tmp_path, monkeypatch, kind):
    source, model = nn.Linear(300, 300), nn.Linear(300, 300)
    path = tmp_path / ("weights.safetensors" if kind == "safetensors" else "weights.pt")
    waypost.save(source.state_dict(), path)
    if kind == "deflated":
        torch.save({"state_dict": source.state_dict()}, tmp_path / "stored.pt")
        rezip(tmp_path / "stored.pt", path, compression=zipfile.ZIP_DEFLATED)
    read_into, filled = decode.uploads.read_into, []
    monkeypatch.setattr(
        decode.uploads,
        "read_into",
        lambda *args: (filled.extend(args[0].values()), read_into(*args)),
    )
    run.track(model=model)
    run.resume(init=path)
    assert_same(model.state_dict(), source.state_dict())
    assert {each.data_ptr() for each in filled} == {each.data_ptr() for each in model.parameters()}


class Appending(list):
    def state_dict(self):
        return {"items": [7]}

    def load_state_dict(self, state):
        self.extend(state["items"])


def test_loading_code_that_clears_its_arrays_gets_separate_ones(run):
    run.track(buffer=(buffer := ClearedBuffer()), other=(other := Appending()))
    expected = buffer.rows.copy()
    run.save(1)
    buffer.rows += 1
    run.resume()
    assert_same(buffer.rows, expected)
    assert buffer.total == expected.sum() and other == [7]


def test_an_array_that_other_code_holds_too_is_not_overwritten(run):
    class Best(Buffer):
        def load_state_dict(self, state):
            self.rows = state["rows"]

    run.track(best=(best := Best()))
    expected = best.rows.copy()
    run.save(1)
    best.rows = (history := [np.ones_like(expected)])[0]
    run.resume()
    assert_same((best.rows, history), (expected, [np.ones_like(expected)]))


def test_a_models_own_rules_see_its_buffers_as_they_were(run):
    def keep_live(module, state, *_):
        state["running_mean"] = module.running_mean

    (model := nn.BatchNorm1d(1 << 16))._register_load_state_dict_pre_hook(keep_live, True)
    run.track(model=model)
    run.save(1)
    model.running_mean.fill_(5), model.bias.data.fill_(5)
    run.resume()
    assert (model.running_mean.mean(), model.bias.mean()) == (5, 0)


def test_skip_may_name_a_part_of_what_is_not_tracked(run):
    run.track(total=(total := torch.ones(100)))
    run.save(1, state={"teacher": {"head": 1}})
    total.zero_()
    run.resume(skip=["teacher.head"])
    assert total.sum() == 100


@pytest.mark.filterwarnings("ignore:some settings were built differently")
@pytest.mark.parametrize(
    ("rebound", "given"),
    [
        ("before track", "to the optimizer"),
        ("after track", "to the optimizer"),
        ("after track", "to the group"),
    ],
)
def test_a_rate_that_the_loop_rebinds_leaves_the_users_tensor_alone(folder, rebound, given):
    for is_restart in (False, True):
        base, models = torch.tensor(0.5), [nn.Linear(2, 2) for _ in range(2)]
        optimizers = [
            torch.optim.SGD(each.parameters(), base)
            if given == "to the optimizer"
            else torch.optim.SGD([{"params": each.parameters(), "lr": base}], 1.0)
            for each in models
        ]
        with waypost.Run(folder) as run:
            if is_restart or rebound == "after track":
                run.track(models=models, optimizers=optimizers)
                run.resume()
            for power, each in () if is_restart else enumerate(optimizers, 1):
                each.param_groups[0]["lr"] = base / 2**power
            run.track(models=models, optimizers=optimizers)
            run.save(1)
        assert [base, *(each.param_groups[0]["lr"] for each in optimizers)] == [0.5, 0.25, 0.125]


def test_damage_is_found_before_anything_changes(run, objects):
    expected = run.checkpoints[0].load()["model"]
    damage(run.save(2).wait().path)
    before = state_of(objects)
    with pytest.raises(waypost.DamagedError):
        run.resume(2)
    assert_same(state_of(objects), before)
    with pytest.warns(UserWarning, match="passing over damaged"):
        assert run.resume().step == 1
    assert_same(objects["model"].state_dict(), expected)


def test_a_refusal_changes_nothing(run, objects):
    objects["model"][0].bias.data = torch.zeros(7)
    before = state_of(objects)
    with pytest.raises(waypost.MismatchError, match="Nothing was changed"):
        run.resume()
    assert_same(state_of(objects), before)
    run.save(2)


@pytest.mark.parametrize("harm", ["damage", "truncation", "interruption"])
def test_a_second_read_that_fails_stops_all_saving_until_a_resume_succeeds(
    run, objects, monkeypatch, harm
):
    expected, path = state_of(objects), run.save(2).wait().path
    sound, read_into = path.read_bytes(), decode.uploads.read_into

    def harm_and_read(*args):
        if harm == "interruption":
            raise KeyboardInterrupt
        damage(path) if harm == "damage" else path.write_bytes(sound[:100])
        read_into(*args)

    train(objects)
    with monkeypatch.context() as patch:
        patch.setattr(decode.uploads, "read_into", harm_and_read)
        if harm == "interruption":
            with pytest.raises(KeyboardInterrupt), pytest.warns(UserWarning, match="now mixed"):
                run.resume()
        else:
            with pytest.raises(waypost.Error, match="now mixed.*until resume") as caught:
                run.resume()
            assert "Nothing was changed" not in str(caught.value)
    path.write_bytes(sound)
    run.resume(only=["model"])
    for call in (run.due, run.save):
        with pytest.raises(ValueError, match=r"'optimizer'.*partly restored.*Call resume\(\)"):
            call(3)
    assert run.resume().step == 2
    assert_same(state_of(objects), expected)
    run.save(3)
    assert steps(run) == [1, 2, 3]


PEAK = """
    import re, sys, numpy as np, torch, waypost

    def status_mb(field):
        return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1]) >> 10

    def peak_mb_of(work):
        open("/proc/self/clear_refs", "w").write("5")
        before = status_mb("VmRSS")
        work()
        return status_mb("VmHWM") - before
"""


@pytest.mark.parametrize(("limit", "most_mb"), [(None, 400), (1 << 20, 40)])
def test_the_peak_above_a_state_of_360_mb_is_one_copy_or_next_to_none(folder, limit, most_mb):
    code = f"""{PEAK}
    model = torch.nn.Linear(4096, 4096, bias=False)
    optimizer = torch.optim.Adam(model.parameters())
    model.weight.grad = torch.ones_like(model.weight)
    optimizer.step()
    with waypost.Run(sys.argv[1], max_staging_bytes={limit}) as run:
        replay = {{"rows": np.ones(8 << 20)}}
        run.track(model=model, optimizer=optimizer, replay=replay, total=torch.ones(26 << 20))
        run.save(1, wait=True)
        print(peak_mb_of(run.resume))
    """
    assert int(run_python(code, folder).stdout) < most_mb


def test_a_load_that_moves_its_tensors_away_holds_few_of_them_on_the_host(path):
    code = f"""{PEAK}
    waypost.save([torch.ones(10 << 20) for _ in range(8)], sys.argv[1])
    away = lambda storage, tag: torch.UntypedStorage(storage.nbytes(), device="meta")
    print(peak_mb_of(lambda: waypost.load(sys.argv[1], away)))
    """
    assert int(run_python(code, path).stdout) < 100
