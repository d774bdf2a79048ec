"""Tracked containers that are not plain, the types in them, and an interrupted resume."""

import collections
import dataclasses
import itertools
import sys

import numpy as np
import pytest
import torch
from omegaconf import OmegaConf
from torch import nn

from waypost import MismatchError, Run, Trainable, UsageError
from waypost._tracking import apply_changes


def carry(folder, old, new, **options):
    with Run(folder) as run:
        run.track(old)
        run.save(1)
    with Run(folder) as run:
        run.track(new)
        run.resume(**options)


class Box:
    def __init__(self, state=None):
        self.state = state

    def state_dict(self):
        return {"state": self.state}

    def load_state_dict(self, state):
        self.state = state["state"]


def test_numpy_scalars_keep_their_types_and_the_file_stays_plain(folder):
    scalars = [
        np.float32(0.1),
        np.float64(0.2),
        0.3,
        np.uint8(4),
        5,
        np.bool_(1),
        np.float16("nan"),
    ]
    rows = collections.deque([(np.int64(n), np.float32(n), False) for n in range(2000)], 5000)
    old = {"values": {"all": scalars, "in": {1: (np.complex64(1j),)}}, "rows": rows}
    new = {"values": {}, "rows": collections.deque(maxlen=5000), "box": Box()}
    carry(folder, old | {"box": Box([np.int16(7)])}, new)
    assert repr(new["values"]) == repr(old["values"]) and repr(new["rows"]) == repr(rows)
    assert type(new["box"].state[0]) is np.int16
    assert type(torch.load(folder / "latest.pt")["values"]["all"][0]) is float
    assert (folder / "latest.pt").stat().st_size < 100_000


def test_a_tuple_is_filled_where_it_is(folder):
    def make(value):
        array = np.full(4, value)
        return nn.Linear(1, 1), torch.full((2,), value), (array[:2], [value]), {"n": value}, "same"

    old, new = make(1), make(2)
    carry(folder, {"parts": old}, {"parts": new})
    assert torch.equal(new[0].bias, old[0].bias) and new[1].tolist() == [1, 1]
    assert (new[2][0].tolist(), new[2][1], new[3]) == ([1, 1], [1], {"n": 1})


def test_a_tuple_in_a_dict_gets_a_successor_and_one_at_the_top_cannot(folder, tmp_path):
    Pair = collections.namedtuple("Pair", "model count")
    model, old = nn.Linear(1, 1), nn.Linear(1, 1)
    things = {"pair": Pair(model, 0)}
    carry(folder, {"things": {"pair": Pair(old, 5)}}, {"things": things})
    assert things["pair"].model is model and things["pair"].count == 5
    assert torch.equal(model.bias, old.bias)
    with pytest.raises(MismatchError, match="a tuple cannot change"):
        carry(tmp_path / "top", {"pair": (old, 5)}, {"pair": (model, 0)})


@pytest.mark.parametrize("items", [(1, "a"), (torch.ones(1), object())])
def test_a_tuple_that_cannot_be_filled_is_refused_at_once(run, items):
    with pytest.raises(TypeError, match="cannot be restored in place"):
        run.track(items=items)


@dataclasses.dataclass
class Schema:
    lr: float = 0.1
    peak: float = "${lr}"
    sizes: list[int] = dataclasses.field(default_factory=lambda: [1, 2])
    model: dict = dataclasses.field(default_factory=lambda: {"depth": 2, "name": "???"})


@pytest.mark.parametrize("flag", [None, "struct", "readonly"])
@pytest.mark.parametrize("typed", [False, True])
def test_an_omegaconf_config_keeps_its_flags_nodes_and_interpolations(folder, flag, typed):
    def make():
        return OmegaConf.structured(Schema) if typed else OmegaConf.create(vars(Schema()))

    old, new = make(), make()
    inner = new.model
    if flag:
        getattr(OmegaConf, f"set_{flag}")(new, True)
    with Run(folder) as run:
        run.track(things={"config": old})
        old.lr, old.sizes, old.model.width = 0.5, [3], {"of": "${..depth}"}
        del old.model["depth"]
        old.model.depth = 4
        run.save(1)
    with Run(folder) as run:
        run.track(things={"config": new})
        run.resume()
    assert OmegaConf.to_container(new) == OmegaConf.to_container(old)
    assert (new.peak, inner.width.of) == (0.5, 4) and new.model is inner
    assert not flag or getattr(OmegaConf, f"is_{flag}")(inner)
    assert torch.load(folder / "latest.pt")["things"]["config"]["peak"] == "${lr}"


class Locked(dict):
    def __setitem__(self, key, value):
        if key not in self:
            raise KeyError(key)
        super().__setitem__(key, value)


def test_a_failed_resume_empties_no_container(folder, tmp_path):
    locked, config = Locked(a=1, b=2), OmegaConf.structured(Schema)
    with pytest.raises(KeyError, match="c"):
        carry(folder, {"things": {"a": 5, "c": 6}}, {"things": locked})
    assert locked == {"a": 1, "b": 2}
    with pytest.raises(MismatchError, match=r"'fast'.*skip=\['things'\]"):
        carry(tmp_path / "typed", {"things": {"sizes": [7], "lr": "fast"}}, {"things": config})
    assert config == OmegaConf.structured(Schema)


def test_tracking_the_same_object_again_is_harmless(run):
    model, table = nn.Linear(1, 1), np.zeros(2)
    for _ in range(2):
        run.track(model=Trainable(model), table=table, pair=(model, table))
    with pytest.raises(UsageError, match="already that of a tracked object"):
        run.track(table=table.copy())
    assert list(run.save(1).wait().load())[:3] == ["model", "table", "pair"]


class Hooked(nn.Linear):
    def load_state_dict(self, state, strict=True):
        return super().load_state_dict(state, strict)


def test_ctrl_c_at_any_line_leaves_all_objects_restored_or_none(run, monkeypatch):
    models = [nn.Linear(1, 1), Hooked(1, 1), nn.Linear(1, 1)]
    optimizer = torch.optim.SGD(models[0].parameters(), 0.1)
    table, counts, box = np.zeros(1), {}, Box()

    def fill(value):
        for model in models:
            model.weight.data.fill_(value)
        table[0] = counts["n"] = box.state = optimizer.param_groups[0]["lr"] = value
        torch.manual_seed(value)

    def values():
        own = [table[0], counts.get("n"), box.state, optimizer.param_groups[0]["lr"]]
        return {*own, *(model.weight.item() for model in models), torch.initial_seed()}

    run.track(models=models, optimizer=optimizer, table=table, counts=counts, box=box)
    fill(1)
    run.save(1, wait=True)
    outcomes, lines_left = set(), 0

    def trace(frame, event, argument):
        nonlocal lines_left
        if event == "line" and (lines_left := lines_left - 1) == -1:
            raise KeyboardInterrupt
        return trace if "waypost/_tracking" in frame.f_code.co_filename else None

    def traced(*arguments):
        sys.settrace(trace)
        try:
            apply_changes(*arguments)
        finally:
            sys.settrace(None)

    monkeypatch.setattr("waypost._tracking.tracker.apply_changes", traced)
    for line in itertools.count():
        fill(2)
        lines_left = line
        try:
            run.resume()
            break
        except KeyboardInterrupt:
            assert len(values()) == 1, line
            outcomes |= values()
    assert outcomes == {1, 2} and line > 100
