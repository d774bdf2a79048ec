"""State that a module's `state_dict` leaves out: metrics' totals, and non-persistent buffers."""

import pytest
import torch
import torchmetrics
from torch import nn
from torchmetrics.classification import MulticlassAccuracy, MulticlassF1Score

from support import assert_same
from support.resuming import resumed, saved
from waypost import MismatchError, Run

METRICS = {
    "sums": lambda: MulticlassAccuracy(3),
    "lists": lambda: MulticlassAccuracy(3, multidim_average="samplewise"),
    "grouped": lambda: torchmetrics.MetricCollection([MulticlassAccuracy(3), MulticlassF1Score(3)]),
    "window": lambda: torchmetrics.wrappers.Running(MulticlassAccuracy(3), window=2),
    "extremes": lambda: torchmetrics.wrappers.MinMaxMetric(MulticlassAccuracy(3)),
}


def feed(metric, seed, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    guesses, labels = torch.randint(3, (2, 4, 9), generator=generator)
    metric.update(guesses.to(device), labels.to(device))
    return metric.compute()


def with_metric(metric):
    return nn.ModuleDict({"layer": nn.Linear(1, 1), "metric": metric})


@pytest.mark.parametrize("hold", [lambda metric: metric, with_metric], ids=["alone", "inside"])
@pytest.mark.parametrize("make", METRICS.values(), ids=METRICS)
def test_a_metric_goes_on_from_its_totals(folder, make, hold, device):
    old, new = make().to(device), make().to(device)
    with Run(folder) as run:
        run.track(model=hold(old))
        for seed in range(3):
            feed(old, seed, device)
        path = run.save(1).wait().path
    hold(make()).load_state_dict(torch.load(path)["model"])
    feed(new, 9, device)  # It now has a cached result.
    resumed(folder, {"model": hold(new)})
    assert_same(new.compute(), old.compute())
    assert_same(feed(new, 4, device), feed(old, 4, device))


def test_totals_stay_as_they_are_with_init_skip_or_a_failure(folder, tmp_path):
    feed(old := MulticlassAccuracy(3), 0)
    checkpoint = saved(folder, model=with_metric(old), tensor=torch.zeros(1))
    model = with_metric(MulticlassAccuracy(3))
    resumed(tmp_path / "new", {"model": model}, init=checkpoint.path)
    resumed(folder, {"model": model}, skip=["model.metric", "tensor"])
    with pytest.raises(MismatchError):
        resumed(folder, {"model": model, "tensor": torch.zeros(2)})
    assert model.metric.update_count == 0 and not model.metric.tp.any()


def test_totals_of_another_shape_are_refused(folder):
    saved(folder, model=with_metric(MulticlassAccuracy(3)))
    with pytest.raises(MismatchError, match=r"'metric.tp' has shape.*skip=\['model.metric'\]"):
        resumed(folder, {"model": with_metric(MulticlassAccuracy(4))})


def test_totals_that_have_no_metric_to_go_to_are_reported(folder):
    saved(folder, model=with_metric(torchmetrics.SumMetric()))
    with pytest.warns(UserWarning, match="has no 'model.metric.sum_value'.*skip="):
        resumed(folder, {"model": with_metric(None)})
    resumed(folder, {"model": with_metric(None)}, skip=["model.metric"])


def test_totals_that_are_too_large_are_reported_with_a_remedy_that_works(folder):
    old, new = torchmetrics.CatMetric(), torchmetrics.CatMetric()
    old.update(torch.rand(1 << 19))
    saved(folder, metric=old)
    resumed(folder, {"metric": new})
    assert_same(new.compute(), old.compute())
    old.update(torch.rand(1 << 20))
    with pytest.warns(UserWarning, match=r"'value' of 'metric'.*persistent\(True\)"):
        saved(folder, metric=old)
    for metric in (old, new):
        metric.persistent(True)
    saved(folder, metric=old)
    resumed(folder, {"metric": new})
    assert_same(new.compute(), old.compute())


class Averaging(nn.Module):
    def __init__(self, size=3, persistent=False):
        super().__init__()
        self.register_buffer("mean", torch.zeros(size), persistent=persistent)
        self.register_buffer("constant", torch.ones(size), persistent=False)
        self.start = self.hidden = torch.zeros(3)

    def forward(self):
        self.mean.data.lerp_(torch.rand_like(self.mean), 0.5)
        self.hidden = self.hidden + torch.rand(3)


def train(folder, model, steps=1):
    with Run(folder) as run:
        run.track(model=model)
        run.resume()
        for _ in range(steps):
            model()
        return run.save(run.step + 1).wait()


def test_buffers_and_attributes_that_change_outlive_several_restarts(folder):
    old = Averaging()
    assert not train(folder, old).load()["model"]
    for _ in range(2):
        mean = (new := Averaging()).mean
        train(folder, new, steps=0)
        assert_same((new.mean, new.hidden, new.start), (old.mean, old.hidden, torch.zeros(3)))
        assert new.mean is mean


def test_a_large_buffer_that_changes_is_reported_with_a_remedy_that_works(folder, tmp_path):
    with pytest.warns(UserWarning, match="^'mean' of 'model' changes.*persistent=True"):
        train(folder, Averaging(2 << 20))
    train(tmp_path / "mended", old := Averaging(2 << 20, persistent=True))
    train(tmp_path / "mended", new := Averaging(2 << 20, persistent=True), steps=0)
    assert_same(new.mean, old.mean)


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.length = 1 << 20
        self.register_buffer("table", torch.arange(self.length), persistent=False)
        self.register_buffer("mask", None, persistent=False)
        self.register_buffer("key_cache", torch.zeros(2 << 20), persistent=False)

    def forward(self):
        self.length += 1
        self.table, self.mask = torch.arange(self.length), torch.ones(2 << 20)
        self.key_cache += 1


def test_caches_are_neither_reported_nor_restored(folder):
    model = Positions()
    for _ in range(2):
        train(folder, model)
    train(folder, new := Positions(), steps=0)
    assert len(new.table) == new.length and new.mask is None and not new.key_cache.any()


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator, self.by_device = torch.Generator().manual_seed(1), {}

    def forward(self):
        late = self.by_device.setdefault(torch.device("cpu"), torch.Generator().manual_seed(2))
        return [torch.rand(2, generator=each) for each in (self.generator, late)]


def test_a_modules_own_generators_go_on_from_where_they_were(folder):
    train(folder, old := Noisy())
    train(folder, new := Noisy(), steps=0)
    assert_same(new(), old())


def test_a_tensor_whose_memory_was_freed_is_not_read(folder):
    model = Averaging()
    model.constant.untyped_storage().resize_(0)
    assert train(folder, model).step == 1
