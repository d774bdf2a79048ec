"""A `Ref` restores what a loop rebinds, by the template of its live value. None of it needs JAX."""

import ast
import dataclasses
import enum
import math
import re
from collections import OrderedDict, defaultdict, deque
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import pytest
import torch

import waypost
from support import assert_same, run_python
from waypost import MismatchError, Ref, Run, UsageError


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclasses.dataclass(frozen=True)
class Frozen:
    pair: Pair
    function: Any = math.sqrt


class Phase(enum.Enum):
    WARM = 1
    MAIN = 2


def save(folder, first, later):
    with Run(folder) as run:
        run.track(ref=(ref := Ref(first)))
        ref.value = later
        return run.save(1).wait()


def resume(folder, template, **options):
    with Run(folder) as run:
        run.track(ref=(ref := Ref(template)))
        run.resume(**options)
    return ref.value


def advised_skip(error):
    return ast.literal_eval(re.search(r"skip=(\[.*?\])", str(error.value))[1])


@pytest.mark.parametrize(
    ("first", "later"),
    [
        (0, 7),
        (math.inf, 0.25),
        (math.inf, np.float32(0.1)),
        (math.inf, torch.tensor(0.5)),
        (0.5, None),
        ("a", "b"),
        (None, {"w": torch.ones(2), "more": [np.arange(3), (1, 2)]}),
        (None, OrderedDict(b=torch.ones(1), a=2)),
        (torch.zeros(3), torch.arange(3.0)),
        (torch.zeros(3), np.arange(3.0)),
        (np.zeros(0), np.arange(5, dtype=np.int8)),
        ([], [0.5, 0.25]),
        ([np.zeros(1)], [np.ones(2), np.ones(3)]),
        ((1, 2), [1, 2, 3]),
        ({"a": 1, "gone": 2}, {"new": np.ones(2), "a": 3}),
        ({1}, {2, 3}),
        (deque(maxlen=2), deque([1, 2], 2)),
        (defaultdict(lambda: 0), defaultdict(None, a=1)),
        (Phase.WARM, Phase.MAIN),
        (SimpleNamespace(a=1), SimpleNamespace(a=2, b=3)),
        (Frozen(Pair(0, [None])), Frozen(Pair(1, [{"a": 2}]))),
        ({"inner": Ref(1)}, {"inner": Ref(2)}),
    ],
)
def test_the_script_that_saved_a_value_gets_it_back(folder, first, later):
    checkpoint = save(folder, first, later)
    assert_same(resume(folder, first), later)
    assert "ref" in torch.load(checkpoint.path, weights_only=True)


def test_what_the_loop_changed_survives_a_second_restart(folder):
    save(folder, np.zeros(0), np.ones(2))
    with Run(folder) as run:
        run.track(ref=Ref(np.zeros(0)))
        run.resume()
        run.save(2)
    assert resume(folder, np.zeros(0)).tolist() == [1, 1]


def test_refs_inside_a_tracked_container_stay_the_same_objects(folder):
    def make():
        return {"count": Ref(0), "deep": [Ref(Pair(np.zeros(0), None))]}

    with Run(folder) as run:
        run.track(things=(things := make()))
        things["count"].value, things["deep"][0].value = 3, Pair(np.ones(2), 5)
        run.save(1)
    things = make()
    count, deep = things["count"], things["deep"][0]
    with Run(folder) as run:
        run.track(things=things)
        run.resume()
    assert things["count"] is count and count.value == 3
    assert_same(deep.value, Pair(np.ones(2), 5))


def test_a_tensor_is_replaced_unless_an_optimizer_may_hold_it(folder):
    saved = [torch.ones(2), torch.ones(2, requires_grad=True)]
    save(folder, saved, saved)
    shared, stepped = torch.zeros(2), torch.zeros(2, requires_grad=True)
    value = resume(folder, [shared, stepped])
    assert_same(value, saved)
    assert value[1] is stepped and not shared.any()


def tree(**changes):
    return {"pair": Pair(np.zeros(2), 0), "w": torch.zeros(3), "n": 0} | changes


SAVED = {"pair": Pair(np.ones(2), 1), "w": torch.ones(3), "n": 1}


@pytest.mark.parametrize(
    ("template", "path"),
    [
        (tree(w=torch.zeros(4)), "ref.w"),
        (tree(w=torch.zeros(3).double()), "ref.w"),
        (tree(w={"a": 1}), "ref.w"),
        (tree(w=0), "ref.w"),
        (tree(n=np.zeros(2)), "ref.n"),
        (tree(extra=1), "ref.extra"),
        ({"pair": Pair(np.zeros(2), 0), "n": 0}, "ref.w"),
        (tree(pair=None), "ref.pair"),
        (tree(pair=Pair(np.zeros(3), 0), w=torch.zeros(1), extra=1), "ref.pair.left"),
    ],
)
def test_a_mismatch_names_its_path_changes_nothing_and_has_a_remedy(folder, template, path):
    save(folder, tree(), SAVED)
    with Run(folder) as run:
        run.track(ref=(ref := Ref(template)))
        with pytest.raises(MismatchError, match=f"cannot restore '{path}'") as error:
            run.resume()
        assert ref.value is template
        run.resume(skip=advised_skip(error))
    assert ref.value["n"] is template["n"] if path == "ref.n" else ref.value["n"] == 1


def test_only_skip_and_strict_reach_inside(folder):
    save(folder, tree(), SAVED)
    assert_same(resume(folder, tree(), only=["ref.pair.right"]), tree(pair=Pair(np.zeros(2), 1)))
    assert_same(resume(folder, tree(), skip=["ref.w"]), SAVED | {"w": torch.zeros(3)})
    with pytest.warns(UserWarning, match="ref.extra.*not exact"):
        assert_same(resume(folder, tree(extra=5), strict=False), SAVED | {"extra": 5})
    with pytest.raises(UsageError, match="matches nothing"):
        resume(folder, tree(), skip=["ref.typo"])


def test_what_no_template_could_rebuild_is_refused_before_the_crash(run):
    with pytest.raises(TypeError, match="'bad.model'.*Linear.*track it by itself"):
        run.track(bad=Ref({"model": torch.nn.Linear(1, 1)}))
    cycle = [np.zeros(1)]
    cycle.append(cycle)
    with pytest.raises(UsageError, match="holds itself"):
        run.track(bad=Ref(cycle))
    run.track(ref=(ref := Ref({"best": None})))
    ref.value = {"best": Pair(1, 2)}
    with pytest.raises(UsageError, match="'ref.best': this Pair was not there at track"):
        run.save(1)
    assert not run.checkpoints


def test_track_advises_a_ref_only_for_what_one_can_hold(run):
    with pytest.raises(TypeError, match=r"Track waypost\.Ref\(value\)"):
        run.track(count=0)
    with pytest.raises(TypeError, match="in place. Give it state_dict"):
        run.track(thing=object())


def test_a_load_takes_the_same_template(folder):
    checkpoint = save(folder, tree(), SAVED)
    template = tree()
    assert_same(checkpoint.load(like={"ref": template}), {"ref": SAVED})
    assert_same(checkpoint.load(like={"ref": Ref(template)}), {"ref": SAVED})
    assert_same(template, tree())
    assert checkpoint.load(keys=["step", "ref"], like={"ref": template})["step"] == 1
    swapped = {"pair": None, "w": np.zeros(3, np.float32), "n": 0}
    loaded = checkpoint.load(like={"ref": swapped})["ref"]
    assert_same(loaded["w"], np.ones(3, np.float32))
    assert_same(loaded["pair"], {"left": np.ones(2), "right": 1})
    with pytest.raises(MismatchError, match=r"'ref.w'.*float32 \(3,\) in the file"):
        checkpoint.load(like={"ref": tree(w=torch.zeros(1))})
    with pytest.raises(MismatchError, match="lacks 'pair'.*has .*'ref'.*like="):
        checkpoint.load(like=template)


def test_a_ref_is_stored_plainly_in_a_file_and_as_an_extra_entry(path, run):
    value, template = Pair(torch.ones(2), Pair(1, 2)), Pair(torch.zeros(2), Pair(0, 0))
    waypost.save(Ref(value), path)
    assert_same(waypost.load(path, like=template), value)
    checkpoint = run.save(1, state={"extra": Ref(value)}).wait()
    assert_same(checkpoint.load(like={"extra": template})["extra"], value)
    assert torch.load(checkpoint.path)["extra"]["right"] == {"left": 1, "right": 2}


def test_it_needs_neither_jax_nor_torch_nor_numpy(folder):
    code = """
        import collections, sys
        sys.modules.update(jax=None, torch=None, numpy=None)
        import waypost
        Pair = collections.namedtuple("Pair", "a b")
        with waypost.Run(sys.argv[1]) as run:
            run.track(ref=(ref := waypost.Ref(Pair(0, []))))
            run.resume()
            ref.value = Pair(ref.value.a + 1, [*ref.value.b, run.step])
            run.save(run.step + 1)
        print(ref)
    """
    run_python(code, folder)
    assert run_python(code, folder).stdout == "Ref(Pair(a=2, b=[0, 1]))\n"
