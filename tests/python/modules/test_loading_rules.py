"""A module's own loading rules come first, and a failure still changes nothing."""

import copy
import itertools
from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parameter import is_lazy

import waypost
from support import assert_same
from support.resuming import resumed, saved
from waypost import MismatchError, Run, Trainable


class Table(nn.Module):
    """Each subclass loads a table of any size, in a way of its own."""

    def __init__(self, rows):
        super().__init__()
        self.scale = nn.Parameter(torch.randn(2))
        self.register_buffer("table", torch.randn(rows, 2))


class Replacing(Table):
    def _load_from_state_dict(self, state, prefix, *rest):
        self.table = torch.empty_like(state[prefix + "table"])
        super()._load_from_state_dict(state, prefix, *rest)


class Hooked(Table):
    def __init__(self, rows):
        super().__init__(rows)
        self._register_load_state_dict_pre_hook(self.resize)

    def resize(self, state, prefix, *_):
        self.table.resize_(state[prefix + "table"].shape)


class Creating(Replacing):
    def __init__(self, rows):
        super().__init__(rows)
        self.table = self.table if rows > 1 else None

    def _load_from_state_dict(self, state, prefix, *rest):
        load = Replacing if prefix + "table" in state else Table
        load._load_from_state_dict(self, state, prefix, *rest)


class Growing(Table):
    def __init__(self, rows):
        super().__init__(1)
        self.layers = nn.ModuleList(nn.Linear(2, 2) for _ in range(rows))

    def get_extra_state(self):
        return {"layers": len(self.layers)}

    def set_extra_state(self, state):
        self.layers.extend(nn.Linear(2, 2) for _ in range(len(self.layers), state["layers"]))


class Packing(Table):
    """Its state dict holds a list under another name."""

    def __init__(self, rows):
        super().__init__(rows)
        self._register_state_dict_hook(Packing.pack)
        self._register_load_state_dict_pre_hook(self.unpack)

    def pack(self, state, prefix, _):
        state[prefix + "packed"] = state.pop(prefix + "table").tolist()

    def unpack(self, state, prefix, *_):
        state[prefix + "table"] = torch.tensor(state.pop(prefix + "packed"))
        self.table = torch.empty_like(state[prefix + "table"])


class Lazy(nn.Sequential):
    def __init__(self, rows):
        super().__init__(nn.LazyLinear(2), nn.LazyBatchNorm1d())
        if rows > 1:
            self(torch.randn(4, rows))


class Vocabulary(nn.Module):
    def __init__(self, rows):
        super().__init__()
        self.words = nn.Parameter(torch.randn(rows, 2))

    def _load_from_state_dict(self, state, prefix, *rest):
        self.words = nn.Parameter(torch.empty_like(state[prefix + "words"]))
        super()._load_from_state_dict(state, prefix, *rest)


class Overriding(nn.Module):
    """Only the root's override counts, and this one takes no `strict`."""

    def __init__(self, rows):
        super().__init__()
        self.body, self.head = Table(rows), nn.Linear(2, 2)

    def load_state_dict(self, state):
        self.body.table = torch.empty_like(state["body.table"])
        super().load_state_dict(state)


KINDS = [Replacing, Hooked, Creating, Growing, Packing, Lazy, Vocabulary]


def nested(body, outputs=2):
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(2, outputs)))


def make(kind, rows):
    return kind(rows) if kind is Overriding else nested(kind(rows))


def picture(model, identify=id):
    """The identity, class and values of each tensor, and the layers."""
    tensors = [*model.named_parameters(), *model.named_buffers()]
    return [name for name, _ in model.named_modules()], [
        (name, identify(each), type(each), None if is_lazy(each) else each.detach().clone())
        for name, each in tensors
    ]


class Failing:
    def state_dict(self):
        return {"is_saved": not hasattr(self, "is_new")}

    def load_state_dict(self, state):
        if state["is_saved"]:
            raise RuntimeError("refused")


def failing():
    obj = Failing()
    obj.is_new = True
    return obj


PLACES = {
    "root": lambda module: module,
    "deep": lambda module: nested(nested(module)),
    "compiled": lambda module: nested(torch.compile(nested(module))),
    "checkpointed": lambda module: nested(nn.DataParallel(checkpoint_wrapper(nested(module)))),
}


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("kind", KINDS)
def test_rules_may_create_rename_and_resize_keys_at_any_depth(folder, kind, place):
    old, new = kind(3), kind(1)
    saved(folder, model=PLACES["root" if place == "root" else "deep"](old))
    resumed(folder, {"model": PLACES[place](new)})
    assert_same(new.state_dict(), old.state_dict())


@pytest.mark.parametrize("kind", [*KINDS, Overriding])
def test_a_later_objects_failure_takes_back_all_that_the_rules_did(folder, kind):
    saved(folder, model=make(kind, 3), last=Failing())
    model = make(kind, 1)
    before = picture(model)
    with pytest.raises(RuntimeError, match="refused"):
        resumed(folder, {"model": model, "last": failing()})
    assert_same(picture(model), before)
    resumed(folder, {"model": model}, only=["model"])  # The rules still work.


@pytest.mark.parametrize("kind", KINDS)
def test_what_the_rules_do_not_cover_is_refused_in_our_words(folder, kind):
    saved(folder, model=(old := nested(kind(3), outputs=5)))
    model = nested(kind(1))
    before = picture(model)
    with pytest.raises(MismatchError, match=r"'head.weight' has shape \(5, 2\).*\(2, 2\)") as error:
        resumed(folder, {"model": model})
    assert_same(picture(model), before)
    assert "skip=['model.head.weight', 'model.head.bias']" in str(error.value)
    head = copy.deepcopy(model.head.state_dict())
    resumed(folder, {"model": model}, skip=["model.head.weight", "model.head.bias"])
    assert_same((model.body.state_dict(), model.head.state_dict()), (old.body.state_dict(), head))


@pytest.mark.parametrize("kind", [*KINDS, Overriding])
def test_rules_work_with_only_and_strict(folder, kind):
    saved(folder, model=(old := make(kind, 3)))
    model = make(kind, 1)
    identify = type if kind is Packing else id  # No key of its state dict names its table.
    before = picture(model.body, identify)
    resumed(folder, {"model": model}, only=["model.head"])
    assert_same(picture(model.body, identify), before)
    assert_same(model.head.state_dict(), old.head.state_dict())

    model.added = nn.Linear(1, 1)
    with pytest.raises(MismatchError, match="the file lacks 'added.weight', 'added.bias'; to go"):
        resumed(folder, {"model": model})
    with pytest.warns(UserWarning, match="not exact: the file lacks 'added.weight'"):
        resumed(folder, {"model": model}, strict=False)
    assert_same(model.body.state_dict(), old.body.state_dict())


def test_a_rule_that_trips_over_an_absent_key_gives_a_mismatch(folder):
    saved(folder, model=nested(nn.Identity()))
    with pytest.raises(MismatchError, match="the file lacks 'body.scale', 'body.table'"):
        resumed(folder, {"model": nested(Replacing(1))})
    with pytest.raises(MismatchError, match="refuses it with KeyError: 'body.table'"):
        resumed(folder, {"model": nested(Replacing(1))}, strict=False)


def test_keys_that_no_rule_takes_are_refused(folder):
    saved(folder, model=nested(Hooked(1)).append(nn.Linear(1, 1)))
    with pytest.raises(MismatchError, match="the model lacks '2.weight', '2.bias'"):
        resumed(folder, {"model": nested(Hooked(1))})
    with pytest.raises(MismatchError, match="no key matches"):
        resumed(folder, {"model": Lazy(1)}, strict=False)


def test_an_override_that_forgives_keys_is_followed_with_a_warning(folder):
    class Forgiving(nn.Sequential):
        def load_state_dict(self, state, strict=True):
            return super().load_state_dict(state, strict=False)

    saved(folder, model=(old := nn.Sequential(nn.Linear(1, 1))))
    model = Forgiving(nn.Linear(1, 1), nn.Linear(1, 1))
    with pytest.warns(UserWarning, match="not exact: the file lacks '1.weight'"):
        resumed(folder, {"model": model})
    assert torch.equal(model[0].weight, old[0].weight)


def test_a_model_may_leave_keys_out_of_its_own_state_dict(folder):
    class Slim(nn.Sequential):
        def state_dict(self):
            return {key: value for key, value in super().state_dict().items() if "bias" in key}

    saved(folder, model=(old := Slim(nn.Linear(2, 2))))
    resumed(folder, {"model": (new := Slim(nn.Linear(2, 2)))})
    assert torch.equal(new[0].bias, old[0].bias)


@pytest.mark.parametrize("order", [["model", "optimizer"], ["optimizer", "model"]])
@pytest.mark.parametrize("kind", [Lazy, Vocabulary])
def test_an_optimizer_follows_parameters_that_loading_shapes(folder, kind, order):
    def build(rows):
        model = kind(rows)
        objects = {"model": model, "optimizer": torch.optim.Adam(model.parameters())}
        return {name: objects[name] for name in order}

    def step(objects):
        objects["optimizer"].zero_grad()
        sum(each.sin().sum() for each in objects["model"].parameters()).backward()
        objects["optimizer"].step()
        return objects["model"].state_dict()

    step(old := build(3))
    saved(folder, **old)
    resumed(folder, new := build(1))
    assert_same(step(new), step(old))


def test_a_lazy_layer_that_has_seen_no_batch_saves_and_stays_lazy(folder):
    saved(folder, model=(old := nested(Lazy(1))))
    resumed(folder, {"model": (new := nested(Lazy(1)))})
    assert is_lazy(new.body[0].weight) and torch.equal(new.head.weight, old.head.weight)
    with pytest.raises(MismatchError, match="lacks 'body.0.weight'"):
        resumed(folder, {"model": nested(Lazy(3))})


class Versioned(nn.Linear):
    """Version 1 stored the bias negated, under another name."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, metadata, *rest):
        if metadata["version"] < 2:
            state[prefix + "bias"] = -state.pop(prefix + "offset")
        super()._load_from_state_dict(state, prefix, metadata, *rest)


def write_version_1(path):
    state = nested(nn.Linear(2, 2)).state_dict()
    state["body.offset"] = state.pop("body.bias")
    torch.save(state, path)
    return state


@pytest.mark.parametrize("wrap", [lambda module: module, checkpoint_wrapper, torch.compile])
def test_old_versions_reach_the_rules_through_init(folder, path, wrap):
    state, body = write_version_1(path), Versioned(2, 2).requires_grad_(False)
    resumed(folder, {"model": Trainable(nested(wrap(body)))}, init=path)
    assert torch.equal(body.bias, -state["body.offset"])


def test_a_skipped_tensor_stays_although_a_rule_fills_it_from_an_old_name(folder, path):
    state, model = write_version_1(path), nested(Versioned(2, 2))
    bias = model.body.bias.clone()
    resumed(folder, {"model": model}, init=path, skip=["model.body.bias"])
    assert torch.equal(model.body.bias, bias)
    assert torch.equal(model.body.weight, state["body.weight"])


def test_torchs_own_allowances_for_old_files_hold(folder, path):
    state = dict(nn.BatchNorm1d(2).state_dict(), weight=torch.randn(2))
    torch.save(state | {"num_batches_tracked": torch.tensor([7])}, path)
    resumed(folder, {"model": (model := nn.BatchNorm1d(2))}, init=path)
    assert model.num_batches_tracked == 7
    del state["num_batches_tracked"]
    torch.save(state, path)
    resumed(folder, {"model": (model := nn.BatchNorm1d(2))}, init=path)
    assert torch.equal(model.weight, state["weight"])


def test_a_tensor_that_a_rule_replaces_stays_on_its_device(folder, device):
    saved(folder, model=(old := Replacing(3).to(device)))
    resumed(folder, {"model": (new := Replacing(1).to(device))})
    assert new.table.device == old.table.device and torch.equal(new.table, old.table)


def test_dtypes_and_ties_are_checked_under_rules_too(folder):
    saved(folder, model=nn.Sequential(Hooked(1), Hooked(1)))
    with pytest.warns(UserWarning, match="'0.scale'.* changed dtype"):
        resumed(folder, {"model": nn.Sequential(Hooked(1), Hooked(1)).double()})
    model = nn.Sequential(Hooked(1), Hooked(1))
    model[1].scale = model[0].scale
    before = picture(model)
    with pytest.raises(MismatchError, match="tied here"):
        resumed(folder, {"model": model})
    assert_same(picture(model), before)


def test_a_store_pulls_into_a_model_with_rules():
    old, new = make(Overriding, 3), make(Overriding, 1)
    with waypost.SharedStore() as store:
        store["policy"] = old.state_dict()
        assert store.pull("policy", new)
    assert_same(new.state_dict(), old.state_dict())


def test_a_plain_model_is_loaded_without_torchs_help(folder):
    old, new = (nested(checkpoint_wrapper(nn.BatchNorm1d(2))) for _ in range(2))
    saved(folder, model=old)
    with torch.profiler.profile() as profile:
        resumed(folder, {"model": new}, only=["model"])
    assert "aten::copy_" not in {each.name for each in profile.events()}
    assert_same(new.state_dict(), old.state_dict())


WRAPPINGS = {
    "none": lambda model: model,
    "root": checkpoint_wrapper,
    "layers": lambda model: nn.Sequential(*map(checkpoint_wrapper, model)),
    "compiled": lambda model: nn.Sequential(*(torch.compile(checkpoint_wrapper(m)) for m in model)),
}


@pytest.mark.parametrize(("before", "after"), [*itertools.pairwise([*WRAPPINGS, "none"])])
def test_wrappers_may_come_and_go_under_trainable_and_an_optimizer(folder, before, after):
    def build(wrapping):
        torch.manual_seed(0)
        plain = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.BatchNorm1d(2))
        optimizer = torch.optim.Adam(plain[1].parameters())
        return plain, {"model": Trainable(WRAPPINGS[wrapping](plain)), "optimizer": optimizer}

    old, objects = build(before)
    with Run(folder) as run:
        run.track(objects)
        old(torch.randn(4, 2)).sin().sum().backward()
        objects["optimizer"].step()
        stored = torch.load(run.save(1).wait().path)["model"]
    assert list(stored) == [key for key in old.state_dict() if key.startswith("1.")]
    assert stored._metadata == old.state_dict()._metadata
    new, again = build(after)
    resumed(folder, again)
    assert_same(new.state_dict(), old.state_dict())
    assert_same(again["optimizer"].state_dict(), objects["optimizer"].state_dict())


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("is_inside", [False, True])
def test_a_scripted_module_resumes(folder, is_inside):
    def build():
        scripted = torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
        return nn.Sequential(scripted) if is_inside else scripted

    saved(folder, model=(old := build()))
    resumed(folder, {"model": (new := build())})
    assert_same(new.state_dict(), old.state_dict())
