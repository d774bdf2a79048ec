"""The advice on what to track, and on `Batches`, works when it is followed once."""

import itertools
import random
import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, WeightedRandomSampler
from torch.utils.data.datapipes.iter import IterableWrapper

from support import assert_same
from support.advice import arguments_in, error_of, warning_of
from support.resuming import resumed, saved
from waypost import Batches, MismatchError, Run, UsageError
from waypost._runs import overlap


def call_in(message):
    return re.search(r"as in (track\(.*\))", message)[1]


def step(optimizer):
    sum(each.sum() for each in optimizer.param_groups[0]["params"]).backward()
    optimizer.step()
    optimizer.zero_grad()


def test_an_object_without_a_name_is_tracked_as_shown(run):
    model = nn.Linear(1, 1)
    eval("run." + call_in(error_of(TypeError, "needs a name", run.track, model)))
    assert "model" in run.save(1).wait().load()


def test_a_number_is_saved_and_read_back_as_shown(run):
    message = error_of(TypeError, "cannot track", run.track, epoch=3)
    save, read = re.search(r"pass it as (.*) and read it back with (.*)", message).groups()
    eval(f"run.{save.replace('...', '3')}", {"run": run, "step": 1})
    assert eval(f"run.{read}")["epoch"] == 3


def test_a_scheduler_is_added_as_shown(folder):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    message = warning_of("scheduler", saved, folder, model=model, optimizer=optimizer)
    with Run(folder) as run:
        run.track(model=model, optimizer=optimizer)
        eval("run." + call_in(message), {"run": run, "scheduler": scheduler})
        assert "scheduler" in run.save(2).wait().load()


@pytest.mark.parametrize("in_a_list", [False, True])
def test_an_optimizer_inside_a_module_is_added_as_shown(folder, in_a_list):
    model = nn.Sequential(nn.Linear(1, 1), nn.Sequential(nn.Linear(1, 1)))
    optimizer, inner = (torch.optim.Adam(each.parameters()) for each in model)
    model[1][0].inner = [inner] if in_a_list else inner
    step(inner)
    message = warning_of("not in its module's", saved, folder, model=model, optimizer=optimizer)
    with Run(folder) as run:
        run.track(model=model, optimizer=optimizer)
        eval("run." + call_in(message))
        *_, added = (v for k, v in run.save(2).wait().load().items() if k.startswith("model_"))
    assert_same(added, inner.state_dict())


def test_tensors_that_only_an_optimizer_holds_are_added_as_shown(folder):
    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.Adam([weight])
    message = warning_of("nothing tracked holds", saved, folder, optimizer=optimizer)
    with Run(folder) as run:
        run.track(optimizer=optimizer)
        eval("run." + call_in(message).replace("...", "weight"))
        run.save(2).wait()
        step(optimizer)
        run.resume()
    assert weight.tolist() == [1, 1]


def test_saves_right_after_the_step_get_no_warning_of_gradients(tmp_path):
    def train(name, saves_between):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        with Run(tmp_path / name, every=1) as run:
            run.track(model=model, optimizer=optimizer)
            for part in range(1, 9):
                model(torch.ones(1)).backward()
                if part % 2 == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                if (saves_between or part % 2 == 0) and run.due(part):
                    run.save(part)
        return len(run.checkpoints)

    warning_of(r"only right after optimizer.step\(\)", train, "first", True)
    assert train("second", False) == 4


def test_a_state_dict_that_returns_the_attribute_ends_the_warning(tmp_path):
    class Counter:
        def __init__(self, *saved_names):
            self.rate, self.calls = 0.5, 0
            self.state_dict = lambda: {name: getattr(self, name) for name in saved_names}
            self.load_state_dict = vars(self).update

    def count(name, counter):
        with Run(tmp_path / name) as run:
            run.track(counter=counter)
            counter.calls += 3
            run.save(1)

    warning_of("changed its 'calls'.*state_dict return it", count, "first", Counter("rate"))
    count("second", Counter("rate", "calls"))
    resumed(tmp_path / "second", {"counter": (new := Counter("rate", "calls"))})
    assert new.calls == 3


def test_a_rebound_jax_state_is_passed_as_shown(run):
    numpy = pytest.importorskip("jax.numpy")
    run.track(params={"w": numpy.zeros(2)})
    run.save(1)
    message = warning_of("very same JAX arrays", run.save, 2)
    save = re.search(r"pass it as (.*) instead", message)[1].replace("...", "params")
    with Run(run.path) as again:
        names = {"run": again, "step": 3, "params": {"w": numpy.ones(2)}}
        assert eval(f"run.{save}", names).wait().load()["params"]["w"].tolist() == [1, 1]


def goes_on_exactly(folder, make_loader):
    """Whether a job that is resumed after two batches gets the rest of the unbroken job's."""

    def start(seed):
        torch.manual_seed(seed), random.seed(seed)
        return Batches(make_loader(), 1)

    rest = iter(old := start(0))
    list(itertools.islice(rest, 2))
    saved(folder, batches=old)
    expected = [each.tolist() for each in rest]
    resumed(folder, {"batches": (new := start(1))})
    return bool(expected) and [each.tolist() for each in new] == expected


def test_a_plain_loader_resumes_inside_batches(run, tmp_path):
    def make():
        return DataLoader(range(8), 2, shuffle=True)

    error_of(TypeError, r"Track waypost.Batches\(loader\)", run.track, loader=make())
    assert goes_on_exactly(tmp_path / "other", make)


def test_a_loader_whose_sampler_forgets_its_order_resumes_inside_batches(run, tmp_path):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def make():
        return kind(range(8), 2, sampler=WeightedRandomSampler([1] * 8, 8))

    warning_of(r"Track waypost.Batches\(loader\) in its place", run.track, loader=make())
    assert goes_on_exactly(tmp_path / "other", make)


def test_the_loader_inside_a_wrapper_or_a_plain_one_is_taken(folder):
    class Prefetching(DataLoader):
        def __iter__(self):
            return iter(list(super().__iter__()))

    error_of(TypeError, "pass the inner loader", Batches, enumerate(DataLoader(range(8), 2)))
    error_of(TypeError, "Pass a plain DataLoader", Batches, Prefetching(range(8), 2))
    assert goes_on_exactly(folder, lambda: DataLoader(range(8), 2))


class Shuffled(IterableDataset):
    def __init__(self, seed):
        self.seed = seed

    def __iter__(self):
        return iter(random.Random(self.seed).sample(range(1000), 8))


def test_a_stream_resumes_once_its_shuffle_has_a_seed(tmp_path):
    def follow(name, seed):
        return goes_on_exactly(tmp_path / name, lambda: DataLoader(Shuffled(seed), 2))

    warning_of("Give each shuffle in it a seed", follow, "first", None)
    assert follow("second", 0)


def test_a_sampler_resumes_once_it_is_built_as_before(tmp_path):
    def follow(name, *seeds):
        samplers = iter([list(Shuffled(each)) for each in seeds])
        return goes_on_exactly(
            tmp_path / name, lambda: DataLoader(range(1000), 2, sampler=next(samplers))
        )

    warning_of("Build the sampler as before", follow, "first", 0, 1)
    assert follow("second", 0, 0)


def test_a_data_pipe_gives_way_to_an_iterable_dataset(folder):
    error_of(TypeError, "Use an IterableDataset", Batches, DataLoader(IterableWrapper(range(8))))
    assert goes_on_exactly(folder, lambda: DataLoader(Shuffled(0), 2))


def test_a_dataset_with_state_resumes_without_workers(run, tmp_path):
    class Counting(list):
        calls = 0

        def __getitem__(self, index):
            self.calls += 1
            return self.calls

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    def make(num_workers):
        return DataLoader(Counting(range(8)), 2, num_workers=num_workers)

    arguments = arguments_in(warning_of("map-style", run.track, batches=Batches(make(1))))
    assert goes_on_exactly(tmp_path / "other", lambda: make(**arguments))


def test_batches_load_their_state_into_a_loader_that_is_built_as_before():
    next(iter(old := Batches(DataLoader(range(4), 2), 1)))
    other, new = (Batches(DataLoader(range(4), size), 1) for size in (1, 2))
    error_of(MismatchError, "Build the loader as before", other.load_state_dict, old.state_dict())
    new.load_state_dict(old.state_dict())
    assert (len(list(other)), [each.tolist() for each in new]) == (4, [[2, 3]])


def test_batches_without_a_count_of_epochs_go_on():
    error_of(ValueError, "pass None", Batches, DataLoader(range(2)), -1)
    assert len(list(itertools.islice(Batches(DataLoader(range(2)), None), 9))) == 9


class Remembering:
    """A sampler whose state is the rest of its epoch. torchdata leaves the position to it."""

    def __init__(self, indices):
        self.rest = random.sample(indices, len(indices))

    def __iter__(self):
        while self.rest:
            yield self.rest.pop()

    def state_dict(self):
        return {"rest": self.rest[:]}

    def load_state_dict(self, state):
        self.rest = state["rest"]


@pytest.mark.parametrize("advice", ["use shuffle=True", "a sampler whose state_dict"])
@pytest.mark.filterwarnings("ignore:'set_vital'")
def test_a_stateful_loader_resumes_in_mid_epoch_as_advised(run, tmp_path, advice):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def start(seed):
        torch.manual_seed(seed), random.seed(seed)
        order = (
            arguments_in(message) if "shuffle" in advice else {"sampler": Remembering(range(20))}
        )
        return kind(range(20), 2, **order)

    error_of(TypeError, "or use torchdata's StatefulDataLoader", run.track, a=DataLoader(range(8)))
    forgetful = kind(range(8), 2, sampler=WeightedRandomSampler([1] * 8, 8))
    message = warning_of(advice, run.track, loader=forgetful)
    next(rest := iter(old := start(0)))
    saved(tmp_path / "other", loader=old)
    resumed(tmp_path / "other", {"loader": (new := start(1))})
    expected = list(rest)
    assert len(expected) == 9
    assert_same(list(new), expected)


class Drawing(list):
    def __getitem__(self, index):
        return random.random()


@pytest.mark.parametrize("is_persistent", [False, True])
@pytest.mark.filterwarnings("ignore:'set_vital'")
def test_a_stateful_loader_whose_workers_draw_resumes_inside_batches(tmp_path, is_persistent):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader

    def make():
        options = {"persistent_workers": is_persistent, "multiprocessing_context": "fork"}
        return kind(Drawing(range(8)), 2, num_workers=1, **options)

    def save_and_resume():
        with Run(tmp_path / "first") as run:
            run.track(loader=(loader := make()))
            next(iter(loader))
            run.save(1)
        resumed(tmp_path / "first", {"loader": make()})

    advice = "loop over that, in place of the loader" if is_persistent else "use waypost.Batches"
    warning_of(advice, save_and_resume)
    assert goes_on_exactly(tmp_path / "second", make)


def test_an_object_resumes_once_it_has_the_methods_that_are_advised(folder):
    class Counter:
        __slots__ = ("calls",)

    class Mended(Counter):
        def state_dict(self):
            return {"calls": getattr(self, "calls", 0)}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    error_of(TypeError, "Give it state_dict and load_state_dict", saved, folder, counter=Counter())
    (old := Mended()).calls = 3
    saved(folder, counter=old)
    resumed(folder, {"counter": (new := Mended())})
    assert new.calls == 3


class Wrapper:
    """Its state dict is a list, which has no room for an optimizer that it leaves out."""

    def __init__(self, model, is_shown=False, is_built=True):
        self.inner = torch.optim.Adam(model.parameters()) if is_built else None
        self.is_shown = is_shown

    def state_dict(self):
        return {"inner": self.inner} if self.is_shown else [1]

    def load_state_dict(self, state):
        pass


def test_an_optimizer_that_its_wrapper_leaves_out_resumes_once_it_is_tracked_too(tmp_path):
    model = nn.Linear(1, 1)
    old, new = Wrapper(model), Wrapper(model)
    step(old.inner)
    advice = "leaves out its 'inner'. Track that too"
    warning_of(advice, saved, tmp_path / "first", model=model, wrapper=old)
    saved(tmp_path / "second", model=model, wrapper=old, inner=old.inner)
    resumed(tmp_path / "second", {"model": model, "wrapper": new, "inner": new.inner})
    assert_same(new.inner.state_dict(), old.inner.state_dict())


def test_an_inner_optimizer_is_created_before_the_resume(folder):
    model = nn.Linear(1, 1)
    step((old := Wrapper(model, is_shown=True)).inner)
    saved(folder, model=model, wrapper=old)
    objects = {"model": model, "wrapper": (new := Wrapper(model, is_shown=True, is_built=False))}
    error_of(MismatchError, "'inner' has state; create that before", resumed, folder, objects)
    new.inner = torch.optim.Adam(model.parameters())
    resumed(folder, objects)
    assert_same(new.inner.state_dict(), old.inner.state_dict())


def test_keys_that_collide_without_their_wrappers_resume_once_one_is_renamed(folder):
    def build(name):
        model = nn.Sequential(nn.DataParallel(nn.Linear(2, 2)))
        model[0].register_parameter(name, nn.Parameter(torch.rand(2)))
        return model

    error_of(UsageError, "the same name; rename one", saved, folder, model=build("weight"))
    saved(folder, model=(old := build("scale")))
    resumed(folder, {"model": (new := build("scale"))})
    assert_same(new.state_dict(), old.state_dict())


@pytest.mark.parametrize("advice", ["after run.wait()", "leave overlap off"])
def test_a_parameter_is_changed_beside_a_save_as_advised(folder, monkeypatch, advice):
    def save_and_change(overlaps, waits):
        model = nn.Linear(160, 160)  # Large enough to be copied late.
        with Run(folder, overlap=overlaps) as run:
            run.track(model=model, optimizer=(optimizer := torch.optim.Adam(model.parameters())))
            step(optimizer)
            run.save(1)
            expected, pending = model.weight.detach().clone(), run.save(2)
            if waits:
                run.wait()
            model.weight.detach().add_(1)
        assert_same(pending.wait().load()["model"]["weight"], expected)

    monkeypatch.setattr(overlap._Copy, "start", lambda copy: None)  # The change comes first.
    error_of(UsageError, re.escape(advice), save_and_change, True, False)
    save_and_change("wait" in advice, "wait" in advice)
