"""Frozen weights: flags that a loop changes, and what `Trainable` leaves out."""

from collections import OrderedDict

import pytest
import torch
from torch import nn

from support import assert_same
from support.resuming import resumed, saved
from waypost import Run, Trainable


def make_model(seed=0):
    torch.manual_seed(seed)
    layers = {"base": nn.Linear(100, 100), "middle": nn.Linear(100, 2), "head": nn.Linear(2, 2)}
    model = nn.Sequential(OrderedDict(layers)).requires_grad_(False)
    model.head.requires_grad_(True)
    return model


def trainable_layers(model):
    return [name for name, layer in model.named_children() if layer.weight.requires_grad]


def save_after(folder, tracked, change):
    with Run(folder) as run:
        run.track(model=tracked)
        run.resume()
        change()
        return run.save(run.step + 1).wait()


def swap_flags(model):
    model.middle.requires_grad_(True)
    model.head.requires_grad_(False)


@pytest.mark.parametrize("wrap", [lambda model: model, Trainable], ids=["whole", "trainable"])
def test_flags_that_the_loop_changed_outlive_several_restarts(folder, wrap):
    model = make_model()
    save_after(folder, wrap(model), lambda: swap_flags(model))
    for _ in range(2):
        save_after(folder, wrap(model := make_model()), lambda: None)
        assert trainable_layers(model) == ["middle"]


def test_flags_that_a_script_sets_are_not_overridden(folder):
    model = make_model()
    save_after(folder, model, lambda: swap_flags(model))
    swap_flags(rebuilt := make_model())
    resumed(folder, {"model": rebuilt})
    assert trainable_layers(rebuilt) == ["middle"]

    other = make_model()
    other.base.requires_grad_(True)
    with pytest.warns(UserWarning, match="requires_grad of 'middle.weight'.*for 'base.weight'"):
        resumed(folder, {"model": other})
    assert trainable_layers(other) == ["base", "head"]


def test_a_restart_may_choose_other_flags_if_the_loop_changed_none(folder):
    saved(folder, model=make_model())
    resumed(folder, {"model": (model := make_model().requires_grad_(True))})
    assert trainable_layers(model) == ["base", "middle", "head"]


def test_init_and_skip_leave_flags_alone(folder, tmp_path):
    model = make_model()
    checkpoint = save_after(folder, model, lambda: swap_flags(model))
    resumed(tmp_path / "new", {"model": (model := make_model())}, init=checkpoint.path)
    assert trainable_layers(model) == ["head"]
    resumed(folder, {"model": model}, skip=["model.head"])
    assert trainable_layers(model) == ["middle", "head"]


MOVES = {
    "in place": lambda weight: weight.mul_(0.9),
    "through data": lambda weight: weight.data.mul_(0.9),
    "rebound": lambda weight: setattr(weight, "data", weight.data * 0.9),
    "one number": lambda weight: weight[1, 1].add_(1),
}


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_a_frozen_weight_that_moves_is_saved_from_then_on(folder, move, device):
    old = make_model().to(device)
    save_after(folder, Trainable(old), lambda: move(old.base.weight))
    for _ in range(2):
        checkpoint = save_after(folder, Trainable(new := make_model().to(device)), lambda: None)
        assert list(checkpoint.load()["model"]) == ["base.weight", "head.weight", "head.bias"]
        assert_same(new.state_dict(), old.state_dict())


HARMLESS = {
    "rewritten": lambda model: model.load_state_dict(make_model().state_dict()),
    "converted": lambda model: model.base.double(),
    "rearranged": lambda model: setattr(
        model.base.weight, "data", model.base.weight.t().contiguous().t()
    ),
}


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_a_base_that_keeps_its_values_stays_out(folder, change):
    for _ in range(2):
        model = make_model()
        checkpoint = save_after(folder, Trainable(model), lambda model=model: change(model))
        assert list(checkpoint.load()["model"]) == ["head.weight", "head.bias"]


def test_frozen_weights_from_init_are_not_lost_at_the_next_start(folder, path):
    torch.save(make_model(seed=1).state_dict(), path)
    for step in (1, 2):
        with Run(folder) as run:
            run.track(model=Trainable(model := make_model()))
            run.resume(init=path)
            run.save(step)
        assert_same(model.state_dict(), torch.load(path))


def test_another_base_is_reported_with_a_remedy_that_works(folder, device):
    saved(folder, model=Trainable(make_model().to(device)))
    resumed(folder, {"model": Trainable(model := make_model())})
    model.base.weight[1, 1] += 1
    with pytest.warns(UserWarning, match=r"frozen 'base.weight' is.*skip=\['model.base'\]"):
        resumed(folder, {"model": Trainable(model)})
    resumed(folder, {"model": Trainable(model)}, skip=["model.base"])
