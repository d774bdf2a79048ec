"""Opening a file runs none of its code, unless the caller asks for that."""

import ast
import fractions
import functools
import ipaddress
import os
import pickle
import re
import zipfile

import ml_dtypes
import numpy as np
import pytest
import torch

import waypost


class Config:
    class Nested:
        pass

    def __init__(self, **fields):
        vars(self).update(fields)


class Recipe:
    def __init__(self, *parts):
        self.parts = parts

    def __reduce__(self):
        return self.parts


class Table(dict):
    pass


def write_pickle(path, data):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", data)
        archive.writestr("archive/version", "3\n")


def test_a_file_cannot_call_a_function(path, tmp_path):
    torch.save({"a": [Recipe(os.mkdir, (str(tmp_path / "made"),))]}, path)
    with pytest.raises(waypost.UnsafeError, match=r"'posix.mkdir' at key 'a.0'.*allow="):
        waypost.load(path)
    assert waypost.load(path, unknown="opaque")["a"][0].type == "posix.mkdir"
    assert waypost.verify(path).ok
    assert not (tmp_path / "made").exists()
    waypost.load(path, weights_only=False)
    assert (tmp_path / "made").is_dir()


RECONSTRUCT = np.zeros(1).__reduce__()[0]
FALSE_DTYPE = Recipe(np.dtype, ("O8", False, True), (3, "|", None, None, None, -1, -1, 0))
MISUSES = {
    "huge bytearray": Recipe(bytearray, (2**40,)),
    "huge set": Recipe(set, (range(2**40),)),
    "array over bytes": Recipe(np.ndarray, ((1,), "O", b"12345678")),
    "bytes as pointers": Recipe(
        RECONSTRUCT, (np.ndarray, (0,), b"b"), (1, (1,), FALSE_DTYPE, False, b"12345678")
    ),
    "too few objects": Recipe(
        RECONSTRUCT, (np.ndarray, (0,), b"b"), (1, (9,), np.dtype("O"), False, [])
    ),
    "attribute of a safe class": Recipe(getattr, (torch.Tensor, "__init__")),
    "forwarded call": Recipe(
        torch._tensor._rebuild_from_type_v2, (bytearray, torch.Tensor, (2**40,), {})
    ),
    "state setter": Recipe(set, ([],), "state", None, None, print),
}


@pytest.mark.parametrize("recipe", MISUSES.values(), ids=MISUSES)
def test_safe_names_cannot_be_misused(path, recipe):
    write_pickle(path, pickle.dumps(recipe, 4))
    with pytest.raises(waypost.UnsafeError):
        waypost.load(path)


def test_every_dtype_of_torch_may_be_a_value(path):
    dtypes = [each for each in vars(torch).values() if isinstance(each, torch.dtype)]
    torch.save(dtypes, path)
    assert waypost.load(path) == dtypes


def test_allowing_a_class_builds_it(path):
    torch.save({"config": Config(rate=torch.ones(1), inner=Config.Nested())}, path)
    by_name = [f"{__name__}.Config", f"{__name__}.Config.Nested"]
    for allow in ([Config, Config.Nested], by_name):
        assert type(waypost.load(path, allow=allow)["config"].inner) is Config.Nested
    if torch.__version__ >= "2.5":
        with torch.serialization.safe_globals([Config, Config.Nested]):
            assert waypost.load(path)["config"].rate.item() == 1
    with pytest.raises(waypost.UnsafeError, match="Config.Nested' at key 'config.inner'"):
        waypost.load(path, allow=[Config])


def test_an_unwanted_key_may_hold_anything(path):
    torch.save({"model": torch.ones(1), "config": Config()}, path)
    assert list(waypost.load(path, keys=["model"])) == ["model"]


@pytest.mark.filterwarnings("ignore:.*loading refuses")
def test_opaque_objects_show_their_parts_and_save_as_they_were(path):
    config = Config(weight=torch.ones(2), table=Table(a=1), kind=Config.Nested)
    config.me = config
    torch.save(config, path)
    opaque = waypost.load(path, unknown="opaque")
    assert (opaque.type, opaque.args) == (f"{__name__}.Config", ())
    assert opaque.state["me"] is opaque and opaque.state["table"].items == {"a": 1}
    assert "Config" in repr(opaque)

    waypost.save(opaque, path)
    rebuilt = torch.load(path, weights_only=False)
    assert type(rebuilt) is Config and rebuilt.me is rebuilt and rebuilt.kind is Config.Nested
    assert type(rebuilt.table) is Table and rebuilt.table == {"a": 1}


class SavedOnlyHere:
    pass


def test_saving_an_unsafe_class_works_and_warns_once(path):
    with pytest.warns(UserWarning, match="'extra.0' holds .*SavedOnlyHere") as caught:
        for _ in range(2):
            waypost.save({"extra": [SavedOnlyHere()]}, path)
    assert [warning.filename for warning in caught] == [__file__]
    assert type(waypost.load(path, allow=[SavedOnlyHere])["extra"][0]) is SavedOnlyHere


def advised_options(message):
    """The keywords that a message says to pass."""
    call = re.search(r"pass (allow=\[.*?\]|weights_only=False)", str(message))[1]
    (keyword,) = ast.parse(f"f({call})", mode="eval").body.keywords
    return {keyword.arg: ast.literal_eval(keyword.value)}


NEEDS_SEVERAL = {
    "two classes": lambda: [fractions.Fraction(1, 3), ipaddress.ip_address(1)],
    "a config": lambda: pytest.importorskip("omegaconf").OmegaConf.create({"a": {"b": [1]}}),
    "a model": lambda: torch.nn.TransformerEncoderLayer(2, 1, 2),
    "an array subclass": lambda: np.ma.masked_array(np.zeros(2).view(np.recarray)),
    "another library's dtype": lambda: np.dtype(ml_dtypes.bfloat16),
    "a generator": lambda: np.random.default_rng(0),
    "a bound method": lambda: Config().__eq__,
    "a nested class": lambda: Config.Nested(),
    "a computed function": lambda: Recipe(functools.partial(int, base=2), ("10",)),
}


@pytest.mark.parametrize("name", NEEDS_SEVERAL)
def test_the_advice_of_a_refusal_works_the_first_time(path, name):
    torch.save([Config(), NEEDS_SEVERAL[name]()], path)
    with pytest.raises(waypost.UnsafeError) as refusal:
        waypost.load(path, allow=[Config])
    loaded = waypost.load(path, **advised_options(refusal.value))
    assert list(map(type, loaded)) == list(map(type, torch.load(path, weights_only=False)))
    assert waypost.load(path, unknown="opaque")[0].type == f"{__name__}.Config"


class SavedFirst:
    pass


class SavedLater:
    pass


def test_the_warning_of_a_save_names_the_classes_of_earlier_warnings_too(path):
    with pytest.warns(UserWarning, match="SavedFirst"):
        waypost.save(SavedFirst(), path)
    with pytest.warns(UserWarning, match="SavedLater") as caught:
        waypost.save([SavedFirst(), SavedLater()], path)
    assert type(waypost.load(path, **advised_options(caught[0].message))[0]) is SavedFirst


@pytest.mark.skipif(not hasattr(torch.jit, "load"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("options", [{}, {"weights_only": False}])
def test_the_advice_for_torchscript_works(path, options):
    model = torch.nn.Linear(2, 2)
    torch.jit.trace(model, torch.ones(2)).save(path)
    with pytest.raises(waypost.UnsafeError, match="unknown='opaque'.*torch.jit.load") as refusal:
        waypost.load(path, **options)
    assert "allow=" not in str(refusal.value)
    assert torch.equal(torch.jit.load(path).weight, model.weight)
    assert torch.equal(
        waypost.load(path, unknown="opaque", **options).state["weight"], model.weight
    )


def test_the_advice_for_a_class_that_is_not_installed_works(path):
    write_pickle(path, b"\x80\x02cnot_installed\nThing\n)\x81.")
    with pytest.raises(ImportError, match="unknown='opaque' in place of allowing it"):
        waypost.load(path, allow=["not_installed.Thing"])
    assert waypost.load(path, unknown="opaque").type == "not_installed.Thing"
