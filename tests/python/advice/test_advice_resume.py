"""The advice of a resume that is refused, or is not exact, works when it is followed once."""

import contextlib
import dataclasses
import types

import pytest
import torch
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils.data import DataLoader

import waypost
from support import assert_same
from support.advice import arguments_in, choices_in, error_of, warning_of
from support.resuming import resumed, saved, state_of
from waypost import Batches, MismatchError, Run, Trainable, UsageError


def network(classes=2, depth=1, norm=False, extra=False):
    heads = [nn.Linear(3, classes) for _ in range(depth)]
    layers = {"body": nn.Linear(3, 3), "heads": nn.Sequential(*heads)}
    layers |= {"norm": nn.BatchNorm1d(3)} if norm else {}
    return nn.ModuleDict(layers | ({"extra": nn.Linear(3, 3)} if extra else {}))


def job(batch_size=2, kind=torch.optim.Adam, order=1, more=(), **shape):
    """The objects of a usual job after one step. `more` may replace some."""
    model = network(**shape)
    optimizer = kind(model.parameters(), lr=0.1)
    sum(each.sum() for each in model.parameters()).backward()
    optimizer.step()
    optimizer.zero_grad()
    batches = Batches(DataLoader(range(8), batch_size), seed=0)
    objects = {"model": model, "average": network(**shape), "optimizer": optimizer}
    return dict([*(objects | {"batches": batches} | dict(more)).items()][::order])


@dataclasses.dataclass
class Counts:
    seen: int = 0


@dataclasses.dataclass
class MoreCounts(Counts):
    lost: int = 0


class Holder:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        pass


class OtherHolder(Holder):
    pass


def tied():
    pair = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    pair[1].weight = pair[0].weight
    return pair


# How the job was built, and how it is built now.
CHANGES = {
    "a wider head": ({}, {"classes": 5}),
    "a wider head, tracked after its optimizer": ({}, {"classes": 5, "order": -1}),
    "more wider heads than a message lists": ({"depth": 9}, {"depth": 9, "classes": 5}),
    "a new layer": ({}, {"extra": True}),
    "a layer less": ({"extra": True}, {}),
    "a new layer beside batch norm": ({"norm": True}, {"norm": True, "extra": True}),
    "a new layer and a wider head": ({}, {"extra": True, "classes": 5}),
    "another optimizer": ({}, {"kind": torch.optim.SGD}),
    "another batch size": ({}, {"batch_size": 4}),
    "another batch size and optimizer": ({}, {"batch_size": 4, "kind": torch.optim.SGD}),
    "two new objects": ({}, {"more": {"a": [1], "b": [2]}}),
    "a new object and a wider head": ({}, {"more": {"a": [1]}, "classes": 5}),
    "a new field": ({"more": {"a": Counts()}}, {"more": {"a": MoreCounts()}}),
    "a field less": ({"more": {"a": MoreCounts()}}, {"more": {"a": Counts()}}),
    "another class": ({"more": {"a": Holder()}}, {"more": {"a": OtherHolder()}}),
    "newly tied weights": (
        {"more": {"a": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))}},
        {"more": {"a": tied()}},
    ),
    "a wider head and a longer tensor": (
        {"more": {"prior": torch.ones(2)}},
        {"more": {"prior": torch.ones(5)}, "classes": 5},
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_each_way_past_a_refusal_resumes_all_that_did_not_change(folder, change):
    before, now = CHANGES[change]
    saved(folder, **(old := job(**before)))
    for arguments in choices_in(error_of(MismatchError, "skip=", resumed, folder, job(**now))):
        warns = pytest.warns(UserWarning, match="not exact")
        with warns if "strict" in arguments else contextlib.nullcontext():
            resumed(folder, new := job(**now), **arguments)
        for name in ("model", "average"):
            assert_same(new[name].body.state_dict(), old[name].body.state_dict())
        assert "batch_size" in now or "batches" not in arguments.get("skip", ())


def test_a_model_with_loading_rules_of_its_own_is_advised_with_its_optimizer(folder):
    def build(classes):
        objects = job(classes=classes, more={"average": []})
        objects["model"].register_load_state_dict_post_hook(lambda module, keys: None)
        return objects

    saved(folder, **build(2))
    message = error_of(MismatchError, "shape", resumed, folder, build(5))
    assert resumed(folder, build(5), **arguments_in(message)).step == 1


def test_completing_the_advice_changes_no_object(folder):
    saved(folder, **job(norm=True))
    before = state_of(new := job(norm=True, extra=True, classes=5, batch_size=4))
    error_of(MismatchError, "Nothing was changed", resumed, folder, new)
    assert_same(state_of(new), before)


def test_a_metric_of_another_shape_starts_afresh_as_advised(folder):
    kind = pytest.importorskip("torchmetrics.classification").MulticlassAccuracy
    saved(folder, model=nn.ModuleDict({"metric": kind(3)}), counts=[1])
    new = {"model": nn.ModuleDict({"metric": kind(4)}), "counts": []}
    resumed(folder, new, **arguments_in(error_of(MismatchError, "afresh", resumed, folder, new)))
    assert new["counts"] == [1]


def test_the_only_object_resumes_under_the_name_that_the_file_has(folder):
    saved(folder, counts=[1])
    error_of(MismatchError, "'counts'.*track it under that name", resumed, folder, {"other": []})
    resumed(folder, {"counts": (counts := [])})
    assert counts == [1]


def test_advice_keeps_what_the_caller_skips_already(folder):
    saved(folder, **job())
    now = {"classes": 5, "batch_size": 4}
    message = error_of(MismatchError, "shape", resumed, folder, job(**now), skip=["batches"])
    assert resumed(folder, job(**now), **arguments_in(message)).step == 1


def test_starting_weights_with_another_head_load_as_advised(tmp_path, folder):
    start = saved(tmp_path / "first", **(old := job())).path
    message = error_of(MismatchError, "shape", resumed, folder, job(classes=5), init=start)
    resumed(folder, new := job(classes=5), init=start, **arguments_in(message))
    assert_same(new["average"].body.state_dict(), old["average"].body.state_dict())


def test_a_bare_state_dict_loads_as_starting_weights(folder, path):
    torch.save((old := network()).state_dict(), path)
    error_of(MismatchError, "use init=", resumed, folder, new := {"model": network()}, path)
    resumed(folder, new, init=path)
    assert_same(new["model"].state_dict(), old.state_dict())


def test_starting_weights_for_no_model_load_with_only(folder, path):
    torch.save({"table": torch.ones(2)}, path)
    objects = {"table": torch.zeros(2)}
    error_of(UsageError, "or use only=", resumed, folder, objects, init=path)
    resumed(folder, objects, init=path, only=["table"])
    assert objects["table"].tolist() == [1, 1]


@pytest.mark.parametrize("options", [None, {"only": ["model.body"]}], ids=["skip", "only"])
def test_what_is_left_out_of_the_starting_weights_comes_back_at_a_restart(folder, path, options):
    torch.save(network(classes=9).state_dict(), path)
    first, second = ({"model": network(), "counts": [start]} for start in (1, 2))
    refusal = error_of(MismatchError, "plain resume.. first", resumed, folder, first, init=path)
    options = options or arguments_in(refusal)
    for objects in (first, second):
        with Run(folder) as run:
            run.track(objects)
            if not run.resume():
                run.resume(init=path, **options)
                run.save(1)
    assert_same(second["model"].state_dict(), first["model"].state_dict())
    assert second["counts"] == [1]
    with pytest.warns(UserWarning, match="not exact.*leave out.*'model.*plain resume.. first"):
        resumed(folder, second, init=path, **options)


def test_a_renamed_object_resumes_under_the_name_that_the_file_has(folder):
    saved(folder, counts=[1], other=[2])
    objects = {"counts": [], "renamed": []}
    error_of(MismatchError, "'other'.*track it under that name", resumed, folder, objects)
    resumed(folder, {"counts": [], "other": objects["renamed"]})
    assert objects["renamed"] == [2]


def test_a_missing_group_is_added_before_the_resume(folder):
    def build(groups):
        model = network()
        parts = [{"params": each.parameters()} for each in model.values()]
        return {"model": model, "optimizer": torch.optim.SGD(parts[:groups], lr=0.1)}

    saved(folder, **build(2))
    error_of(MismatchError, "add any missing group", resumed, folder, new := build(1))
    new["optimizer"].add_param_group({"params": new["model"].heads.parameters()})
    assert resumed(folder, new).step == 1


def frozen_base(seed=0):
    torch.manual_seed(seed)
    pairs = [nn.Linear(2, 2) for _ in range(9)]
    for each in pairs:
        each.weight.requires_grad = False
    return {"model": Trainable(nn.Sequential(*pairs))}


def test_a_file_without_its_frozen_base_resumes_into_a_trainable(folder):
    saved(folder, **frozen_base())
    whole = nn.Sequential(*[nn.Linear(2, 2) for _ in range(9)])
    error_of(MismatchError, r"freeze that and track Trainable", resumed, folder, {"model": whole})
    assert resumed(folder, frozen_base()).step == 1


def scheduled(length=10):
    objects = job()
    return objects | {"scheduler": CosineAnnealingLR(objects["optimizer"], length)}


def with_totals(has_them):
    model = nn.Linear(1, 1)
    for number in range(9 * has_them):
        model.register_buffer(f"total{number}", torch.zeros(1), persistent=False)
    return {"model": model}


def saved_after_training(folder, objects):
    with Run(folder) as run:
        run.track(objects)
        for each in objects["model"].buffers() if isinstance(objects["model"], nn.Module) else ():
            each += 1
        run.save(1)


# Each has more to name than the eight that a message lists, where it can.
INEXACT = {
    "not tracked now": (lambda: job(more={f"n{each}": [] for each in range(9)}), job),
    "had other values": (frozen_base, lambda: frozen_base(seed=1)),
    "built differently": (scheduled, lambda: scheduled(20)),
    "the model has no": (lambda: with_totals(True), lambda: with_totals(False)),
}


@pytest.mark.parametrize("warning", INEXACT)
@pytest.mark.parametrize("skip", [[], ["rng"]])
def test_the_skip_that_a_warning_names_ends_it(folder, warning, skip):
    before, now = INEXACT[warning]
    saved_after_training(folder, before())
    arguments = arguments_in(warning_of(warning, resumed, folder, now(), skip=skip))
    assert set(skip) <= set(arguments["skip"])
    assert resumed(folder, now(), **arguments).step == 1


@pytest.mark.parametrize("first", ["optimizer", "scheduler"])
def test_skipping_both_starts_the_schedule_over(folder, first):
    old = scheduled()
    old["optimizer"].step()
    old["scheduler"].step()
    saved(folder, **old)
    warning_of("Skip both", resumed, folder, scheduled(), skip=[first])
    resumed(folder, new := scheduled(), skip=["optimizer", "scheduler"])
    assert new["optimizer"].param_groups[0]["lr"] == 0.1


def test_a_file_from_torch_resumes_quietly_as_advised(folder, path):
    torch.save({"counts": [1], "step": 3}, path)
    message = warning_of("random generators", resumed, folder, {"counts": []}, path)
    assert resumed(folder, {"counts": []}, path, **arguments_in(message)).step == 3


def test_the_count_of_another_programs_file_is_kept_as_advised(run, path):
    torch.save({"counts": [1], "epoch": 7}, path)
    run.track(counts=[])
    warning_of("counts by 'epoch'.*pass it to save", run.resume, path, skip=["rng"])
    run.save(waypost.load(path)["epoch"])
    assert run.resume().step == 7


@pytest.mark.parametrize(("skip", "expected"), [([], [2]), (["late"], [])])
def test_an_object_that_was_tracked_late_is_resumed_again_or_skipped(folder, skip, expected):
    saved(folder, early=[1], late=[2])
    with Run(folder) as run:
        run.track(early=[])
        warning_of("not tracked now", run.resume)
        run.track(late=(late := []))
        error_of(UsageError, r"resume\(\) again.*name it in skip=", run.save, 2)
        run.resume(skip=skip)
        assert (run.save(2).wait().step, late) == (2, expected)


def test_an_object_in_a_container_is_created_before_the_resume(folder):
    saved(folder, parts={"net": (old := network())})
    error_of(MismatchError, "create it before", resumed, folder, {"parts": {"net": None}})
    resumed(folder, {"parts": {"net": (new := network())}})
    assert_same(new.state_dict(), old.state_dict())


def test_a_list_takes_the_place_of_a_tuple_that_changed(folder):
    saved(folder, pair=(torch.ones(1), 1))
    error_of(MismatchError, "track a list", resumed, folder, {"pair": (torch.zeros(1), 0)})
    resumed(folder, {"pair": (pair := [torch.zeros(1), 0])})
    assert pair == [1, 1]


def test_a_model_that_is_built_as_before_gets_its_saved_flags(folder):
    with Run(folder) as run:
        run.track(model=(old := network()))
        old.body.requires_grad_(False)
        run.save(1)
    (other := network()).heads.requires_grad_(False)
    warning_of("build the model as before", resumed, folder, {"model": other})
    resumed(folder, {"model": (new := network())})
    assert not new.body.weight.requires_grad


def test_a_config_that_refuses_the_saved_values_is_skipped_as_advised(folder):
    omegaconf = pytest.importorskip("omegaconf")
    saved(folder, config=omegaconf.OmegaConf.create({"seen": "many"}), counts=[1])
    new = {"config": omegaconf.OmegaConf.structured(Counts), "counts": []}
    resumed(folder, new, **arguments_in(error_of(MismatchError, "skip=", resumed, folder, new)))
    assert new["counts"] == [1]


def test_a_loader_with_other_workers_starts_its_epoch_afresh_as_advised(folder):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    next(iter(old := kind(range(8), 2)))
    saved(folder, loader=old, counts=[1])
    new = {"loader": kind(range(8), 2, num_workers=1), "counts": []}
    message = error_of(MismatchError, "num_workers", resumed, folder, new)
    resumed(folder, new, **arguments_in(message))
    assert (new["counts"], len(list(new["loader"]))) == ([1], 4)


def test_a_pull_advises_no_argument_of_resume():
    with waypost.SharedStore() as store:
        store["optimizer"] = job()["optimizer"].state_dict()
        store["counts"] = {"seen": 1}
        for key, into in [
            ("optimizer", job(extra=True)["optimizer"]),
            ("counts", types.SimpleNamespace(seen=0, lost=0)),
        ]:
            message = error_of(MismatchError, "in the store|store lacks", store.pull, key, into)
            assert "=" not in message and "resume" not in message
