"""Code that was written for `torch.save` and `torch.load` works after a change of name."""

import datetime
import enum
import errno
import gzip
import inspect
import io
import os
import pickle
import struct
import sys
import types
import zipfile
import zoneinfo

import pytest
import torch

import waypost
from support import assert_same, needs_torch

pytestmark = pytest.mark.filterwarnings("ignore:.*loading refuses", "ignore:TypedStorage is")


def saved(value, save=torch.save, **options):
    file = io.BytesIO()
    save(value, file, **options)
    file.seek(0)
    return file


def rezipped(file, change):
    """`change(name, data)` gives a record's new bytes, or None to drop it."""
    result = io.BytesIO()
    with zipfile.ZipFile(file) as old, zipfile.ZipFile(result, "w") as new:
        for name in old.namelist():
            if (data := change(name, old.read(name))) is not None:
                new.writestr(name, data)
    result.seek(0)
    return result


@pytest.mark.parametrize("name", ["save", "load"])
def test_each_argument_of_torch_has_its_name_and_place(name):
    theirs, ours = (inspect.signature(getattr(each, name)).parameters for each in (torch, waypost))
    for place, each in enumerate(theirs.values()):
        assert ours[each.name].kind == each.kind
        assert each.kind != each.POSITIONAL_OR_KEYWORD or list(ours)[place] == each.name


def test_arguments_that_pick_an_encoding_change_no_value(path):
    waypost.save(torch.ones(2), path, pickle, 5, False, True)
    options = {"weights_only": None, "mmap": None, "encoding": "latin1", "errors": "ignore"}
    assert_same(waypost.load(path, "cpu", pickle, fix_imports=True, **options), torch.ones(2))
    with pytest.raises(TypeError, match="unexpected keyword argument 'weight_only'"):
        waypost.load(path, weight_only=True)


class Renamed:
    pass


@pytest.mark.parametrize("base", [pickle.Unpickler, pickle._Unpickler])
def test_an_unpickler_of_the_callers_finds_the_classes(base):
    class Unpickler(base):
        def find_class(self, module, name):
            return Renamed if name == "ReLU" else super().find_class(module, name)

    module = types.SimpleNamespace(Unpickler=Unpickler)
    file = saved([torch.nn.ReLU(), torch.ones(2)])
    with pytest.raises(waypost.UnsafeError):
        waypost.load(file, pickle_module=module)
    file.seek(0)
    found = waypost.load(file, pickle_module=module, weights_only=False)
    assert type(found[0]) is Renamed and found[1].tolist() == [1, 1]


@pytest.mark.parametrize("load", [torch.load, waypost.load])
@pytest.mark.parametrize("save", [torch.save, waypost.save])
@pytest.mark.parametrize("name", ["dill", "cloudpickle"])
def test_functions_and_classes_go_through_another_pickler(name, save, load):
    module, scale = pytest.importorskip(name), torch.tensor(2.0)

    class Local:
        def twice(self, x):
            return scale * x if x else self.twice(1) + Local.offset

        offset = 5

    def count(n):
        return count(n - 1) + 1 if n else len(os.sep)

    file = saved([Local(), count], save, pickle_module=module)
    local, function = load(file, weights_only=False)
    assert (local.twice(0), function(3)) == (7, 4)


def test_a_module_that_is_no_pickler_is_refused(path):
    with pytest.raises(waypost.UsageError, match="no Pickler.*leave the argument out"):
        waypost.save(1, path, struct)
    waypost.save(1, path)
    with pytest.raises(waypost.UsageError, match="no Unpickler"):
        waypost.load(path, pickle_module=struct)


class Refusing:
    def __getstate__(self):
        return "state"

    def __setstate__(self, state):
        raise KeyError(state)


def renaming(old, new):
    return lambda: rezipped(saved(Renamed()), lambda _, data: data.replace(old, new))


FAILURES = {
    "empty": (lambda: io.BytesIO(), {}),
    "cut short": (lambda: io.BytesIO(saved(torch.ones(100)).read(300)), {}),
    "no checkpoint": (lambda: io.BytesIO(b"\xff" * 100), {}),
    "unsafe": (lambda: saved(Renamed()), {"weights_only": True}),
    "class is gone": (renaming(b"Renamed", b"Removed"), {}),
    "module is gone": (renaming(b"torch_habits", b"other_habits"), {}),
    "object refuses": (lambda: saved(Refusing()), {}),
    "no such device": (lambda: saved(torch.ones(1)), {"map_location": "nowhere"}),
}


@pytest.mark.parametrize("name", FAILURES)
def test_a_handler_for_the_error_of_torch_load_catches_ours(name):
    make, options = FAILURES[name]
    with pytest.raises(Exception) as theirs:
        torch.load(make(), **{"weights_only": False, **options})
    with pytest.raises(theirs.type) as ours:
        waypost.load(make(), **{"weights_only": False, **options})
    assert isinstance(ours.value, waypost.Error)
    copy = pickle.loads(pickle.dumps(ours.value))
    assert (type(copy), str(copy)) == (ours.type, str(ours.value))


@pytest.mark.parametrize("value", [renaming(b"", b""), FAILURES["empty"][0], (_ for _ in ())])
def test_a_handler_for_the_error_of_torch_save_catches_ours(value, path):
    with pytest.raises(Exception) as theirs:
        saved({"a": value})
    with pytest.raises(theirs.type, match="cannot save 'a'") as ours:
        waypost.save({"a": value}, path)
    assert isinstance(ours.value, TypeError)


def test_a_path_that_cannot_be_written_raises_the_error_of_torch_too(tmp_path):
    for save in (torch.save, waypost.save):
        with pytest.raises(RuntimeError) as caught:
            save(1, tmp_path)
    for error in (caught.value, pickle.loads(pickle.dumps(caught.value))):
        assert isinstance(error, IsADirectoryError)
        assert (error.errno, str(error.filename)) == (errno.EISDIR, str(tmp_path))


class TooOldError(Exception):
    def __init__(self, version):
        self.version = version


class Outdated:
    def __reduce__(self):
        return Outdated, (), 1

    def __setstate__(self, version):
        raise TooOldError(version)


@pytest.mark.parametrize("load", [torch.load, waypost.load])
def test_a_handler_finds_the_class_and_the_attributes_of_the_cause(load, monkeypatch):
    with pytest.raises(TooOldError) as caught:
        load(saved(Outdated(), torch.save), weights_only=False)
    assert caught.value.version == 1
    file = saved(zoneinfo.ZoneInfo, torch.save)
    monkeypatch.setitem(sys.modules, "zoneinfo", None)
    with pytest.raises(ModuleNotFoundError) as caught:
        load(file, weights_only=False)
    assert caught.value.name == "zoneinfo"


def test_tensors_can_be_pickled_where_the_functions_of_torch_are_replaced(monkeypatch):
    monkeypatch.setattr(torch, "save", waypost.save)
    monkeypatch.setattr(torch, "load", waypost.load)
    assert_same(pickle.loads(pickle.dumps(torch.arange(3.0))), torch.arange(3.0))


def test_only_an_empty_file_passes_for_the_end_of_a_stream(path):
    path.touch()
    with pytest.raises(EOFError):
        waypost.load(path)
    for size in (1, 30, 300):
        with pytest.raises(waypost.DamagedError) as error:
            waypost.load(io.BytesIO(saved(torch.ones(100)).read(size)))
        assert not isinstance(error.value, EOFError)


def test_the_variable_that_forces_safety_overrules_the_caller(monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_WEIGHTS_ONLY_LOAD", "True")
    with pytest.raises(waypost.UnsafeError):
        waypost.load(saved(Renamed()), weights_only=False)
    assert type(waypost.load(saved(Renamed()), weights_only=False, allow=[Renamed])) is Renamed


class Colour(enum.Enum):
    RED = 1

    def __reduce_ex__(self, protocol):
        return getattr, (Colour, self.name)


@needs_torch("2.6")
def test_safe_globals_that_suffice_for_torch_suffice_here():
    zone = zoneinfo.ZoneInfo
    value = [datetime.datetime(2030, 5, 6, tzinfo=zone("UTC")), Colour.RED]
    with torch.serialization.safe_globals(
        [getattr, datetime.datetime, zone, zone._unpickle, Colour]
    ):
        assert waypost.load(saved(value)) == torch.load(saved(value)) == value


def save_legacy(value, file):
    torch.save(value, file, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("opener", [open, gzip.open])
def test_several_objects_in_one_stream_load_in_turn(path, opener):
    # A checkpoint inside a tensor brings an end record that is not the outer file's.
    nested = torch.frombuffer(bytearray(saved(1).read()), dtype=torch.uint8)
    values = [{"n": number, "t": nested.repeat(1 + 50 * (number % 2))} for number in range(6)]
    with opener(path, "wb") as file:
        for value, save in zip(values, [waypost.save, torch.save, save_legacy] * 2, strict=True):
            pickle.dump("before", file)
            file.write(saved(value, save).read())
    with opener(path, "rb") as file:
        for value in values:
            assert pickle.load(file) == "before"
            assert_same(waypost.load(file), value)
        with pytest.raises(EOFError):
            waypost.load(file)


@pytest.mark.parametrize("mmap", [False, True])
def test_a_file_of_several_objects_loads_as_the_first_and_is_verified_whole(path, mmap):
    with path.open("wb") as file:
        for number in (1, 2, 3):
            waypost.save(torch.full((9000,), number), file)
    assert_same(waypost.load(path, mmap=mmap), torch.full((9000,), 1))
    assert waypost.verify(path).ok
    sound = path.read_bytes()
    for broken in (sound[:-1], sound + b"x", sound[:-9000] + b"x" + sound[-8999:]):
        path.write_bytes(broken)
        report = waypost.verify(path)
        assert not report.ok and not report.foreign


@pytest.mark.parametrize("save", [waypost.save, torch.save])
def test_a_cut_object_does_not_load_as_the_one_after_it(save):
    first, second = (saved(torch.full((9,), number), save).read() for number in (1, 2))
    for kept in range(10, len(first) - 22, 97):
        with pytest.raises(waypost.DamagedError):
            waypost.load(io.BytesIO(first[:kept] + second))


def test_a_stream_that_cannot_seek_is_read_to_its_end():
    reading, writing = os.pipe()
    with open(writing, "wb") as file:
        waypost.save([1], file)
    with open(reading, "rb") as file:
        assert waypost.load(file) == [1]


@pytest.mark.parametrize("load", [torch.load, waypost.load])
@pytest.mark.parametrize("save", [torch.save, waypost.save])
def test_storages_stay_tied_and_typed(save, load):
    values, raw = torch.arange(4.0), torch.arange(3, dtype=torch.uint8)
    state = [values[1:], values.storage(), raw.storage(), raw]
    view, storage, raw_storage, raw = load(saved(state, save))
    view += 10
    raw += 10
    assert (storage.tolist(), storage.dtype) == ([0, 11, 12, 13], torch.float32)
    assert (raw_storage.tolist(), raw_storage.dtype) == ([10, 11, 12], torch.uint8)


def test_an_untyped_storage_and_a_slice_of_it_come_back_as_they_were():
    whole = torch.arange(4, dtype=torch.uint8).untyped_storage()
    loaded = waypost.load(saved([whole, whole[1:3]], waypost.save))
    assert [type(each) for each in loaded] == [torch.UntypedStorage] * 2
    assert [each.tolist() for each in loaded] == [[0, 1, 2, 3], [1, 2]]


def test_a_slice_of_a_storage_from_an_old_torch_loads_as_that_slice():
    class Pickler(pickle.Pickler):
        def persistent_id(self, value):
            if isinstance(value, range):
                part = ("part", value.start, len(value)) if value.start else None
                return "storage", torch.ShortStorage, "0", "cpu", 4, part
            return None

    file = io.BytesIO()
    for header in (torch.serialization.MAGIC_NUMBER, 1001, {}):
        pickle.dump(header, file, 2)
    Pickler(file, 2).dump([range(4), range(2, 4)])
    pickle.dump(["0"], file, 2)
    whole, part = waypost.load(io.BytesIO(file.getvalue() + struct.pack("<q4h", 4, 5, 6, 7, 8)))
    whole[3] = 9
    assert part.tolist() == [7, 9]


@pytest.mark.parametrize("states_its_order", [False, True])
def test_the_default_endianness_is_for_files_that_state_none(states_its_order):
    def make():
        keeps = lambda name: states_its_order or not name.endswith("byteorder")  # noqa: E731
        value = torch.tensor([1, 2], dtype=torch.int16)
        return rezipped(saved(value), lambda name, data: data if keeps(name) else None)

    torch.serialization.set_default_load_endianness(torch.serialization.LoadEndianness.BIG)
    try:
        theirs, ours = torch.load(make()), waypost.load(make())
    finally:
        torch.serialization.set_default_load_endianness(None)
    assert ours.tolist() == theirs.tolist() == ([1, 2] if states_its_order else [256, 512])


class Wrapper(torch.Tensor):
    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, device=inner.device)

    def __init__(self, inner):
        self.inner = inner

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise NotImplementedError(function)


@pytest.mark.filterwarnings("ignore:this machine has no device")
@pytest.mark.parametrize(
    ("map_location", "device"),
    [
        (None, "cpu"),
        ("cpu", "cpu"),
        (torch.device("meta"), "meta"),
        ({"cuda:9": "meta"}, "meta"),
        (lambda storage, _: storage, "cpu"),
    ],
)
def test_map_location_moves_a_wrapper_with_what_it_wraps(map_location, device):
    file = saved(Wrapper(torch.ones(2)))
    file = rezipped(file, lambda _, data: data.replace(b"X\3\0\0\0cpu", b"X\6\0\0\0cuda:9"))
    loaded = waypost.load(file, map_location, allow=[Wrapper])
    assert (loaded.device.type, loaded.inner.device.type) == (device, device)
