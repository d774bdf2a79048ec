"""`overlap=True`: the file is the state at the call, or the save fails by name.

With the `held` fixture no thread starts on a copy, so it is made at the last moment, by whoever
waits for it. That is the worst timing, and always the same.
"""

import copy
import gc
import pickle
import sys
import threading
import time
import weakref

import pytest
import torch
from torch import nn
from torch.optim.optimizer import _global_optimizer_pre_hooks

import waypost
from support import assert_same, names, needs_torch, run_python, steps
from support.devices import start_lazy_backend
from waypost._runs import overlap

WIDTH = 160  # A square matrix of this width is large enough to be copied late.


@pytest.fixture
def held(monkeypatch):
    monkeypatch.setattr(overlap._Copy, "start", lambda copy: None)


@pytest.fixture
def run(folder):
    with waypost.Run(folder, overlap=True) as opened:
        yield opened


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH)
    )


def backward(model):
    model(torch.randn(8, WIDTH)).square().mean().backward()


def train(model, *optimizers):
    backward(model)
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()


def start_training(run, make_optimizer=torch.optim.Adam):
    model = make_model()
    optimizer = make_optimizer(model.parameters())
    run.track(model=model, optimizer=optimizer)
    train(model, optimizer)
    return model, optimizer


def state_of(**objects):
    return copy.deepcopy({name: each.state_dict() for name, each in objects.items()})


def assert_holds(pending, expected):
    saved = torch.load(pending.wait(60).path)
    assert_same({name: saved[name] for name in expected}, expected)


NEEDS_FUSED = needs_torch("2.4")  # On the CPU.
OPTIMIZERS = {
    "plain": lambda parameters: torch.optim.Adam(parameters, foreach=False),
    "foreach": lambda parameters: torch.optim.AdamW(parameters, amsgrad=True, foreach=True),
    "fused": lambda parameters: torch.optim.Adam(parameters, fused=True),
    "fused SGD": lambda parameters: torch.optim.SGD(parameters, 0.1, momentum=0.9, fused=True),
}


@pytest.mark.parametrize("timing", ["held", "free"])
@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=[NEEDS_FUSED] * ("fused" in kind)) for kind in OPTIMIZERS]
)
def test_each_file_is_the_state_at_its_call_with_batch_norm(request, run, kind, timing):
    if timing == "held":
        request.getfixturevalue("held")
    model, optimizer = start_training(run, OPTIMIZERS[kind])
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    run.track(scheduler=scheduler)
    saves = []
    for step in range(1, 4):
        assert run.due(step, last=True)
        saves.append((run.save(step), state_of(model=model, optimizer=optimizer)))
        backward(model)
        assert timing == "free" or not saves[-1][0].done()
        optimizer.step()
        scheduler.step()
    for pending, expected in saves:
        assert_holds(pending, expected)


def test_two_optimizers_are_waited_for_even_if_one_is_untracked(run, held):
    model = make_model()
    first, second = torch.optim.Adam(model[0].parameters()), torch.optim.Adam(model[3].parameters())
    untracked = torch.optim.SGD(model.parameters(), 0.1)
    run.track(model=model, both={"first": first, "second": second})
    for step, order in enumerate([(first, second), (second, first), (untracked, first)]):
        expected = {**state_of(model=model), "both": state_of(first=first, second=second)}
        pending = run.save(step)
        train(model, *order)
        assert_holds(pending, expected)


def test_gradients_may_accumulate_during_the_copy(run, held):
    model, optimizer = start_training(run)
    expected, pending = state_of(model=model, optimizer=optimizer), run.save(1)
    for _ in range(3):
        backward(model)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    assert not pending.done()
    optimizer.step()
    assert_holds(pending, expected)


@NEEDS_FUSED
@pytest.mark.parametrize("kind", ["foreach", "fused"])
def test_a_step_skipped_by_grad_scaler_holds_up_no_save(run, kind):
    model, optimizer = start_training(run, OPTIMIZERS[kind])
    scaler = torch.amp.GradScaler("cpu")
    run.track(scaler=scaler)
    for step, factor in enumerate([float("inf"), 1.0, float("inf")]):
        expected = state_of(model=model, optimizer=optimizer, scaler=scaler)
        pending = run.save(step)
        optimizer.zero_grad()
        scaler.scale(model(torch.randn(8, WIDTH)).mean() * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        assert torch.equal(model[0].weight, expected["model"]["0.weight"]) == (factor != 1.0)
        assert_holds(pending, expected)


@pytest.mark.parametrize("kind", [nn.Embedding, nn.EmbeddingBag])
def test_max_norm_embeddings_are_copied_at_once(run, held, kind):
    model = nn.Sequential(kind(1000, WIDTH, max_norm=1.0), nn.Linear(WIDTH, WIDTH))
    optimizer = torch.optim.Adam(model.parameters())
    run.track(model=model, optimizer=optimizer)
    expected, pending = state_of(model=model), run.save(1)
    model(torch.tensor([[3, 500]])).sum().backward()
    assert not torch.equal(model[0].weight, expected["model"]["0.weight"])
    optimizer.step()
    assert_holds(pending, expected)


def test_a_loop_that_calls_due_learns_what_else_the_forward_pass_changes(run, held):
    model = nn.Embedding(1000, WIDTH)
    optimizer = torch.optim.Adam(model.parameters())
    run.track(model=model, optimizer=optimizer)
    for step in range(1, 5):
        nn.functional.embedding(torch.tensor([step]), model.weight, max_norm=1.0).sum().backward()
        optimizer.step()
        if run.due(step, last=step == 3):
            expected, pending = state_of(model=model, optimizer=optimizer), run.save(step)
    assert_holds(pending, expected)


BREACHES = {
    "one element": lambda tensor: tensor.detach()[7, 9].add_(1),
    "through data": lambda tensor: tensor.data.mul_(0.5),
    "through numpy": lambda tensor: tensor.detach().numpy().fill(3),
    "moved": lambda tensor: tensor.share_memory_(),
}


@pytest.mark.parametrize("key", ["model.3.weight", "optimizer.state.0.exp_avg"])
@pytest.mark.parametrize("breach", BREACHES)
def test_a_breach_fails_that_save_by_name_and_no_other(run, folder, held, capfd, breach, key):
    model, optimizer = start_training(run)
    tensor = model[3].weight if "model" in key else optimizer.state[model[0].weight]["exp_avg"]
    run.save(1)
    run.save(2)
    BREACHES[breach](tensor)
    train(model, optimizer)
    with pytest.raises(ValueError, match=f"step 2 was not saved: '{key}' changed"):
        run.wait()
    assert key in capfd.readouterr().err
    assert names(folder) == ["latest.pt", "step-00000001.pt"]

    expected, pending = state_of(model=model, optimizer=optimizer), run.save(3)
    tensor.data.add_(1)  # It is copied at once from now on.
    run.wait()
    assert_holds(pending, expected)


@NEEDS_FUSED
def test_a_fused_step_that_evades_the_hook_is_caught(run, held):
    model, optimizer = start_training(run, OPTIMIZERS["fused"])
    run.save(1)
    backward(model)
    torch.optim.Adam.step.__wrapped__(optimizer)
    with pytest.raises(ValueError, match="'model.0.weight'"):
        run.wait()
    assert steps(run) == []


def track_huge(run):
    """So large that freeing it unmaps it."""
    model = nn.Linear(3000, 3000, bias=False)
    run.track(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    return model


def test_a_storage_freed_during_the_copy_is_an_error_and_no_crash(run, held):
    model = track_huge(run)
    run.save(1)
    model.weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="'model.weight' changed"):
        run.wait()


@needs_torch("2.2")  # Before that, a storage cannot be watched by a weak reference.
def test_replaced_tensors_live_until_they_are_copied_and_no_longer(run, held):
    model = track_huge(run)
    expected, pending = state_of(model=model), run.save(1)
    storage = weakref.ref(model.weight.untyped_storage())
    model.half()
    gc.collect()
    assert storage() is not None
    run.wait()
    assert storage() is None
    assert_holds(pending, expected)


@pytest.mark.parametrize("call", ["save", "wait", "resume", "close", "another run's resume"])
def test_the_runs_own_calls_need_no_step_to_end_the_copy(run, tmp_path, held, call):
    model, optimizer = start_training(run)
    first = run.save(1, wait=True).wait()
    train(model, optimizer)
    expected, pending = state_of(model=model, optimizer=optimizer), run.save(2)
    with waypost.Run(tmp_path / "other") as other:
        other.track(model=model, optimizer=optimizer)
        calls = {"save": lambda: run.save(3), "wait": run.wait, "close": run.close}
        calls.get(call, lambda: (run if call == "resume" else other).resume(first))()
        assert_holds(pending, expected)


def test_a_step_waits_for_a_copy_that_a_thread_has_begun(run, monkeypatch):
    begun, make = threading.Event(), waypost._core.LateCopy.run
    hurried = threading.Event()

    def stalled(native):
        begun.set()
        assert hurried.wait(60)
        time.sleep(0.05)  # A step that did not wait would be over by now.
        make(native)

    monkeypatch.setattr(waypost._core.LateCopy, "run", stalled)
    monkeypatch.setattr(waypost._core.LateCopy, "hurry", lambda native: hurried.set())
    model, optimizer = start_training(run)
    expected, pending = state_of(model=model, optimizer=optimizer), run.save(1)
    assert begun.wait(60)
    train(model, optimizer)
    assert_holds(pending, expected)


def test_a_signal_handler_may_wait_at_any_line_of_a_save(run):
    model, optimizer = start_training(run)

    def handler(frame, event, argument):
        if frame.f_code.co_filename == overlap.__file__:
            run.wait(10)
            return handler
        return None

    expected, before = state_of(model=model, optimizer=optimizer), sys.gettrace()
    sys.settrace(handler)
    try:
        pending = run.save(1)
    finally:
        sys.settrace(before)
    assert pending.done()
    assert_holds(pending, expected)


def test_a_save_made_in_inference_mode_is_watched_like_any_other(run, held):
    model, optimizer = start_training(run)
    with torch.inference_mode():
        expected, pending = state_of(model=model, optimizer=optimizer), run.save(1)
        run.save(2)
        model[0].weight[7, 9] += 1
    with pytest.raises(ValueError, match="step 2 was not saved: 'model.0.weight' changed"):
        run.wait()
    assert_holds(pending, expected)


class Hookless(torch.optim.Optimizer):
    """Like the wrappers that skip `Optimizer.__init__`."""

    def __init__(self, parameters):
        self.param_groups, self.state = [{"params": list(parameters)}], {}

    def state_dict(self):
        return {}

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= parameter.grad


def test_an_optimizer_that_runs_no_hooks_is_copied_at_once(run, held):
    model = make_model()
    optimizer = Hookless(model.parameters())
    run.track(model=model, optimizer=optimizer)
    expected, pending = state_of(model=model), run.save(1)
    backward(model)
    optimizer.step()
    assert_holds(pending, expected)


def test_tied_strided_and_sparse_tensors_are_saved_as_ever(run, held):
    model = nn.ModuleDict(
        {
            "conv": nn.Conv2d(64, 64, 3).to(memory_format=torch.channels_last),
            "words": nn.Embedding(200, WIDTH, sparse=True),
            "head": nn.Linear(WIDTH, WIDTH),
            "tail": nn.Linear(WIDTH, WIDTH),
            "gaps": nn.ParameterList([torch.randn(WIDTH, 2 * WIDTH)[:, ::2]]),
        }
    )
    model["tail"].weight = model["head"].weight
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
    run.track(model=model, optimizer=optimizer)
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    model["words"].weight.grad = model["words"].weight.grad.to_sparse()
    optimizer.step()
    expected, pending = state_of(model=model), run.save(1)
    optimizer.step()
    assert_holds(pending, expected)
    saved = pending.wait().load()["model"]
    assert saved["head.weight"].data_ptr() == saved["tail.weight"].data_ptr()


def test_tensors_on_a_device_without_streams_are_copied_at_once(run, held):
    start_lazy_backend()
    model = nn.ModuleList([nn.Linear(WIDTH, WIDTH).to("lazy"), nn.Linear(WIDTH, WIDTH)])
    run.track(model=model, optimizer=torch.optim.SGD(model.parameters(), 0.1))
    expected = {key: tensor.cpu().clone() for key, tensor in model.state_dict().items()}
    pending = run.save(1)
    model[0].weight.detach().add_(1)
    run.wait()
    assert_same(dict(pending.wait().load(map_location="cpu")["model"]), expected)


@pytest.mark.parametrize("compiled_first", [False, True])
def test_a_compiled_step_waits_too(run, held, compiled_first):
    model, optimizer = start_training(run, lambda parameters: torch.optim.SGD(parameters, 0.1))
    compiled = torch.compile(optimizer.step, backend="eager")
    if compiled_first:  # Before there is a hook.
        torch.compiler.reset()
        backward(model)
        compiled()
    for step in (1, 2):
        expected, pending = state_of(model=model), run.save(step)
        backward(model)
        compiled()
        assert_holds(pending, expected)


def test_an_optimizer_whose_hooks_were_taken_off_is_copied_at_once(run, held):
    class Stripped(torch.optim.SGD):
        def step(self):
            for parameter in self.param_groups[0]["params"]:
                parameter.data.add_(1)

        step.hooked = True  # As torch.compile leaves every optimizer in torch 2.1 and 2.2.

    model, optimizer = start_training(run, lambda parameters: Stripped(parameters, 0.1))
    expected, pending = state_of(model=model), run.save(1)
    optimizer.step()
    assert_holds(pending, expected)


def test_the_hook_goes_with_the_last_run_and_is_in_no_copy_of_the_optimizer(run, tmp_path, held):
    model, optimizer = start_training(run)
    with waypost.Run(tmp_path / "other", overlap=True) as other:
        other.track(model=model, optimizer=optimizer)
        other.save(1)
        run.due(1)
    expected, pending = state_of(model=model), run.save(1)
    pickle.dumps(optimizer)
    train(model, optimizer)
    assert_holds(pending, expected)
    run.close()
    with pytest.raises(ValueError, match="closed"):
        run.due(2)
    assert not _global_optimizer_pre_hooks and not optimizer._optimizer_step_pre_hooks


def test_a_fork_or_an_exit_in_the_middle_of_a_copy_loses_nothing(folder):
    code = """
        import atexit, os, sys, threading, torch, waypost

        torch.set_num_threads(1)  # OpenMP hangs in a child once the parent has used its threads.
        make, go = waypost._core.LateCopy.run, threading.Event()
        waypost._core.LateCopy.run = lambda native: (go.wait(), make(native))
        weight = torch.nn.Parameter(torch.ones(100_000))
        weight.grad = torch.ones(100_000)
        optimizer = torch.optim.SGD([weight], 1.0)
        run = waypost.Run(sys.argv[1], overlap=True)
        run.track(weight=weight, optimizer=optimizer)
        run.save(1)
        if os.fork() == 0:
            optimizer.step()
            run.close()
            os._exit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        atexit.register(run.save, 2)
        threading.Thread(target=lambda: (threading.main_thread().join(), go.set())).start()
    """
    run_python(code, folder)
    saved = waypost.open(folder).checkpoints
    assert [(each.step, each.load()["weight"].unique().tolist()) for each in saved] == [
        (1, [1.0]),
        (2, [1.0]),
    ]
