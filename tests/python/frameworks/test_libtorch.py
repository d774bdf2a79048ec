"""LibTorch programs, built against the installed package, share checkpoints with Python."""

import re
import shutil
import subprocess
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam, AdamW

import waypost
from support import ROOT, assert_same
from support.manual import blocks, shell

pytestmark = [
    pytest.mark.timeout(900),  # The first test compiles.
    pytest.mark.skipif(
        not torch.compiled_with_cxx11_abi(), reason="this torch lacks the C++11 ABI"
    ),
]

PROBE_TARGET = """
add_executable(probe probe.cpp)
target_link_libraries(probe PRIVATE waypost::waypost libtorch)
"""
OPTIONS = {
    SGD: {"lr": 0.02, "momentum": 0.8, "weight_decay": 0.01, "nesterov": True},
    Adam: {"lr": 0.02, "betas": (0.8, 0.9), "weight_decay": 0.01, "amsgrad": True},
    AdamW: {"lr": 0.02, "eps": 1e-6, "weight_decay": 0.1},
}
every_optimizer = pytest.mark.parametrize("kind", OPTIONS)


def call(*command, status=0):
    done = subprocess.run([*map(str, command)], capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The folder of the example and the probe. LibTorch's headers are slow, so there are two."""
    outside = tmp_path_factory.mktemp("libtorch")
    source = outside / "examples" / "libtorch"
    call("cmake", "--install", ROOT / "build" / "release", "--prefix", outside / "installed")
    (outside / "installed").rename(outside / ".local")
    shutil.copytree(ROOT / "examples" / "libtorch", source)
    shutil.copy(ROOT / "tests" / "libtorch" / "probe.cpp", source)
    shutil.copy(ROOT / "tests" / "released" / "0.2" / "libtorch_api.hpp", source)
    (source / "manual.inc").write_text("".join(b.code for b in blocks("docs/libtorch.md", "cpp")))
    with open(source / "CMakeLists.txt", "a") as file:
        file.write(PROBE_TARGET)
    for block in blocks("docs/libtorch.md", "sh"):
        shell(block.code, outside, CMAKE_GENERATOR="Ninja", CXXFLAGS="-O0")
    return outside / "build" / "example"


class Trainer:
    def state(self):
        return {name: each.state_dict() for name, each in self.learners().items()}

    def learners(self):
        return {"model": self.model, "optimizer": self.optimizer}

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.loss().backward()
            self.optimizer.step()
        return self

    def save(self, folder, step):
        with waypost.Run(folder) as run:
            run.track(self.learners(), batches=self.batches)
            run.save(step)
        return self

    def resume(self, folder, step):
        with waypost.Run(folder) as run:
            run.track(self.learners(), batches=self.batches)
            assert run.resume(skip=["rng"]).step == step
        return self


class ExampleTrainer(Trainer):
    """The twin of examples/libtorch/train.cpp."""

    def __init__(self, kind, seed=0):
        torch.manual_seed(seed)
        self.model = nn.Sequential(
            OrderedDict(
                hidden=nn.Linear(4, 32, bias=False),
                norm=nn.BatchNorm1d(32),
                tanh=nn.Tanh(),
                head=nn.Linear(32, 1),
            )
        )
        self.optimizer = kind(self.model.named_parameters(), **OPTIONS[kind])
        self.batches = torch.Generator().manual_seed(seed)

    def loss(self):
        inputs = torch.randn(64, 4, generator=self.batches)
        return nn.functional.mse_loss(self.model(inputs), inputs.sin().sum(1, keepdim=True))


class ProbeTrainer(Trainer):
    """The twin of the probe's objects. The parameter `second` never gets any state."""

    def __init__(self, kind, groups=(["first", "second"], ["inner.bias"]), width=3, **options):
        self.model = model = nn.Module()
        model.first = nn.Parameter(torch.randn(2, width))
        model.second = nn.Parameter(torch.randn(2, 3))
        model.register_buffer("count", torch.tensor(7))
        model.inner = nn.Module()
        model.inner.bias = nn.Parameter(torch.randn(3))
        model.inner.tied = model.first
        groups = [{"params": [(n, model.get_parameter(n)) for n in names]} for names in groups]
        groups[-1]["lr"] = 0.5
        self.optimizer = kind(groups, **{**OPTIONS.get(kind, {}), **options})
        self.batches = torch.Generator().manual_seed(5)

    def loss(self):
        scale = torch.rand((), generator=self.batches)
        return scale * (self.model.first.square().sum() + self.model.inner.bias.square().sum())


def assert_equal_state(actual, expected, tolerance=0.0):
    """LibTorch has doubles where Python may have integers, so options are compared by value."""
    close = {"rtol": tolerance, "atol": tolerance}
    assert list(actual["model"]) == list(expected["model"])
    torch.testing.assert_close(actual["model"], expected["model"], **close)
    ours, theirs = actual["optimizer"], expected["optimizer"]
    torch.testing.assert_close(ours["state"], theirs["state"], **close)
    assert ours["param_groups"] == theirs["param_groups"]


def latest(folder):
    return torch.load(folder / "latest.pt")


@every_optimizer
def test_training_passes_from_python_to_cpp_and_back(programs, folder, kind):
    ExampleTrainer(kind).train(10).save(folder, 10)
    assert "Resumed from step 10" in call(programs / "train", folder, 20, kind.__name__.lower())

    back = ExampleTrainer(kind, seed=1).resume(folder, 20)
    assert_equal_state(back.state(), latest(folder))
    assert_equal_state(back.train(10).state(), ExampleTrainer(kind).train(30).state(), 1e-4)


@every_optimizer
def test_python_goes_on_with_a_run_that_cpp_began(programs, folder, tmp_path, kind):
    call(programs / "train", folder, 10, kind.__name__.lower())
    shutil.copytree(folder, tmp_path / "copy", symlinks=True)
    call(programs / "train", tmp_path / "copy", 20, kind.__name__.lower())

    ours = ExampleTrainer(kind).resume(folder, 10).train(10).state()
    theirs = ExampleTrainer(kind).resume(tmp_path / "copy", 20).state()
    assert_equal_state(ours, theirs, 1e-4)


@every_optimizer
@pytest.mark.parametrize("steps", [0, 3])
@pytest.mark.filterwarnings("ignore:the scheduler of 'optimizer' is not tracked")
def test_each_crossing_is_exact(programs, folder, kind, steps):
    trainer = ProbeTrainer(kind)
    torch.optim.lr_scheduler.StepLR(trainer.optimizer, 10)  # Adds a key to each group.
    trainer.train(steps).save(folder, steps)
    call(programs / "probe", "resume", folder, kind.__name__)

    saved = latest(folder)
    assert saved["step"] == steps + 1
    assert_equal_state(saved, trainer.state())
    assert list(saved["optimizer"]["state"]) == ([0, 2] if steps else [])
    assert saved["model"]["first"].data_ptr() == saved["model"]["inner.tied"].data_ptr()
    back = ProbeTrainer(kind).resume(folder, steps + 1)
    assert_equal_state(back.train(2).state(), trainer.train(2).state())


def test_the_optimizer_layout_of_older_torch_is_read(programs, folder):
    trainer = ProbeTrainer(Adam).train(3)
    older = trainer.optimizer.state_dict()
    older["state"] = {at: {**state, "step": 3} for at, state in older["state"].items()}
    for group in older["param_groups"]:
        del group["maximize"], group["decoupled_weight_decay"], group["param_names"]
    with waypost.Run(folder) as run:
        run.track(model=trainer.model, batches=trainer.batches)
        run.save(3, state={"optimizer": older})

    call(programs / "probe", "resume", folder, "Adam")
    assert_equal_state(latest(folder), trainer.state())


@pytest.mark.parametrize(
    ("ours", "kind", "changes", "message"),
    [
        ("SGD", SGD, {"width": 4}, "'model': 'first' has shape [2, 4] in the file and [2, 3] here"),
        ("SGD", SGD, {"maximize": True}, "'optimizer': group 0: it has maximize=True"),
        ("Adam", Adam, {"maximize": True}, "maximize=True"),
        ("SGD", Adam, {}, "another optimizer than SGD"),
        ("Adam", torch.optim.RAdam, {}, "another optimizer than Adam"),
        ("Adam", AdamW, {}, "it was AdamW and is now Adam."),
        ("AdamW", Adam, {}, "it was Adam and is now AdamW."),
        ("SGD", SGD, {"groups": [["first"]]}, "groups is 1 in the file and 2 here"),
        ("SGD", SGD, {"groups": [["first"], ["second"]]}, "parameters is 1 in the file and 2"),
        (
            "SGD",
            SGD,
            {"groups": [["second", "first"], ["inner.bias"]]},
            "parameter 0 was 'second' and is now 'first'",
        ),
    ],
)
def test_a_mismatch_is_named_and_changes_nothing(programs, folder, ours, kind, changes, message):
    ProbeTrainer(kind, **changes).train(1).save(folder, 1)
    output = call(programs / "probe", "resume", folder, ours, status=1)
    assert output.startswith("MismatchError: cannot restore") and message in output

    after = latest(folder)
    assert all((tensor == 1).all() for tensor in after["model"].values())
    assert after["optimizer"]["state"] == {}


def test_optimizer_state_of_another_shape_is_refused(programs, folder):
    trainer = ProbeTrainer(Adam).train(1)
    trainer.optimizer.state[trainer.model.inner.bias]["exp_avg"] = torch.zeros(1)
    trainer.save(folder, 1)
    output = call(programs / "probe", "resume", folder, "Adam", status=1)
    assert "group 1: parameter 0: 'exp_avg' has shape [1] in the file and [3] here" in output


def test_the_state_of_another_generator_is_refused(programs, folder):
    trainer = ProbeTrainer(SGD)
    trainer.batches = torch.zeros(16, dtype=torch.uint8)
    trainer.save(folder, 1)
    output = call(programs / "probe", "resume", folder, "SGD", status=1)
    assert "'batches': the file holds no state of a cpu generator" in output


def test_another_optimizer_cannot_be_tracked(programs, folder):
    output = call(programs / "probe", "resume", folder, "RMSprop", status=1)
    assert output.startswith("UsageError: 'optimizer' is not an SGD, Adam or AdamW")


@pytest.mark.parametrize("prefix", ["", "module._orig_mod."])
def test_a_module_loads_what_torch_saved(programs, path, prefix):
    state = ProbeTrainer(SGD).model.state_dict()
    torch.save({prefix + key: value for key, value in state.items()}, path)
    call(programs / "probe", "load", path, path, "strict")
    assert_same(torch.load(path), state)


def test_names_may_differ_only_when_that_is_asked_for(programs, path):
    torch.save({"second": torch.zeros(2, 3).half(), "extra\x1b": torch.zeros(1)}, path)
    output = call(programs / "probe", "load", path, path, "strict", status=1)
    assert "the file lacks 'first', 'count'" in output and "the model lacks 'extra?'" in output

    assert "'second' changed dtype" in call(programs / "probe", "load", path, path, "lenient")
    assert_same(torch.load(path)["second"], torch.zeros(2, 3))
    assert_same(torch.load(path)["first"], torch.ones(2, 3))

    torch.save({"extra": torch.zeros(1)}, path)
    assert "lacks 'extra'" in call(programs / "probe", "load", path, path, "lenient", status=1)


def test_tensors_pass_both_ways_without_a_copy(programs, path):
    grid, waves = torch.arange(24.0).reshape(4, 6), torch.randn(5, dtype=torch.complex64)
    dtypes = [torch.bool, torch.int8, torch.uint16, torch.int64, torch.half, torch.bfloat16]
    tensors = [grid.to(dtype) for dtype in (*dtypes, torch.double, torch.float8_e4m3fn)]
    tensors += [grid.T, grid[1:, ::2], grid[0].expand(3, 6), grid[2, 2], grid[:0]]
    tensors += [waves.conj(), waves.clone().conj().imag]
    torch.save(tensors, path)
    call(programs / "probe", "tensors", path, path)

    for tensor, (view, clone, shared) in zip(tensors, torch.load(path), strict=True):
        assert_same(view, tensor)
        assert_same(clone, tensor)
        assert shared or tensor.numel() == 0


def test_a_tensor_without_values_is_refused(programs, path):
    torch.save([torch.empty(3, device="meta")], path)
    assert "MismatchError" in call(programs / "probe", "tensors", path, path, status=1)


@pytest.mark.filterwarnings("ignore:.*(quantize|TypedStorage)")
def test_a_quantized_tensor_passes_once_it_is_saved_in_another_dtype(programs, path):
    torch.save([quantized := torch.quantize_per_tensor(torch.ones(3), 0.5, 0, torch.qint8)], path)
    assert "save it in another dtype" in call(programs / "probe", "tensors", path, path, status=1)
    torch.save([quantized.dequantize()], path)
    call(programs / "probe", "tensors", path, path)
    assert_same(torch.load(path)[0][0], torch.ones(3))


def test_values_that_cpp_refuses_are_saved_as_advised(programs, path):
    advice = 2 * ["initialize it first"] + [r"to_dense\(\)", r"dequantize\(\)", "another dtype"]
    advice += ["initialize it before saving it", r"call clone\(\) first", "store it as Bytes"]
    assert re.search(".*\n.*".join(advice), call(programs / "probe", "mend-values", path))
    eye = torch.eye(2)
    assert_same(waypost.load(path), [eye, eye, eye, eye, eye.byte(), torch.zeros(2), 2.0, b"\xff"])


def test_optimizers_that_cpp_refuses_are_tracked_as_advised(programs, folder):
    output = call(programs / "probe", "mend-optimizers", folder)
    assert "with a module that holds them all, or with none" in output
    assert "give Run::track your own callbacks" in output
    saved = latest(folder)
    assert (saved["step"], saved["other"]) == (2, 0.25)
    assert saved["with_all"]["param_groups"][0]["param_names"] == ["first", "second"]
    assert saved["with_none"]["param_groups"][0]["params"] == [0, 1]


@pytest.mark.parametrize(
    ("changes", "advice", "skipped"),
    [
        ({"width": 4}, "name it and its optimizer in `skip`", ["model", "optimizer"]),
        ({"maximize": True}, "name it in `skip`", ["optimizer"]),
    ],
)
def test_the_rest_resumes_with_the_skip_that_is_advised(
    programs, folder, tmp_path, changes, advice, skipped
):
    trainer = ProbeTrainer(SGD, **changes).train(1).save(folder, 1)
    shutil.copytree(folder, tmp_path / "copy", symlinks=True)  # The probe saves after a refusal.
    assert advice in call(programs / "probe", "resume", tmp_path / "copy", "SGD", status=1)
    call(programs / "probe", "resume", folder, "SGD", *skipped)
    assert_same(latest(folder)["batches"], trainer.batches.get_state())


def test_an_optimizer_that_is_built_as_it_was_saved_resumes(programs, folder, tmp_path):
    trainer = ProbeTrainer(AdamW).train(1).save(folder, 1).save(tmp_path / "copy", 1)
    output = call(programs / "probe", "resume", tmp_path / "copy", "Adam", status=1)
    call(programs / "probe", "resume", folder, re.search(r"was (\w+).*Build it as", output)[1])
    assert_equal_state(latest(folder), trainer.state())


def test_a_maximizing_optimizer_crosses_once_its_loss_is_negated(programs, folder, tmp_path):
    torch.manual_seed(0)
    unbroken = ProbeTrainer(SGD, maximize=True).train(3)
    torch.manual_seed(0)
    trainer = ProbeTrainer(SGD, maximize=True).train(1).save(tmp_path / "first", 1)
    output = call(programs / "probe", "resume", tmp_path / "first", "SGD", status=1)
    assert "negate the loss, and save it again with maximize=False" in output

    for group in trainer.optimizer.param_groups:
        group["maximize"] = False
    trainer.save(folder, 1)
    call(programs / "probe", "resume", folder, "SGD")
    back = ProbeTrainer(SGD).resume(folder, 2)
    back.loss = lambda: -ProbeTrainer.loss(back)
    torch.testing.assert_close(back.train(2).state()["model"], unbroken.state()["model"])


def test_the_manual_runs(programs, tmp_path):
    assert waypost.open(programs.parents[1] / "runs" / "curve").latest.step == 1000
    trainer = ProbeTrainer(SGD).train(1).save(tmp_path / "runs" / "demo", 7)
    weights = ProbeTrainer(SGD).model.state_dict()
    torch.save(weights, tmp_path / "weights.pt")
    shell(f"{programs}/probe manual", tmp_path)
    saved = latest(tmp_path / "runs" / "demo")
    assert saved["step"] == 8
    assert_equal_state(saved, {**trainer.state(), "model": weights})
