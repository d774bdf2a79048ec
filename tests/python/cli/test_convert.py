"""`waypost convert`, and what it shares with the other commands that stream."""

import contextlib
import math
import os
import subprocess
import zipfile

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import waypost
from support import CLI, SAMPLES, assert_same, cli, cli_json, damage, names, rezip, run_python

NARROW = ["float16", "bfloat16", *(name for name in dir(torch) if name.startswith("float8_"))]


@pytest.fixture
def convert(path, tmp_path):
    def through(state, *options, to="out.pt"):
        torch.save(state, path)
        cli("convert", path, tmp_path / to, "--force", *options)
        assert waypost.verify(tmp_path / to).ok
        load = torch.load if to.endswith(".pt") else safetensors.torch.load_file
        return load(tmp_path / to)

    return through


def every_value(dtype):
    bits = torch.int16 if dtype.itemsize == 2 else torch.int8
    return torch.arange(256**dtype.itemsize).to(bits).view(dtype)


def assert_same_numbers(actual, expected):
    assert actual.dtype == expected.dtype
    actual, expected = actual.double(), expected.double()
    assert torch.equal(actual.isnan(), expected.isnan())
    known = ~expected.isnan()
    assert torch.equal(actual[known].view(torch.int64), expected[known].view(torch.int64))


@pytest.mark.parametrize("name", NARROW)
def test_dtypes_convert_as_in_torch(convert, name):
    dtype = getattr(torch, name)
    codes = every_value(dtype)
    assert_same_numbers(convert(codes, "--dtype", "float64"), codes.double())

    exact = codes.double()[codes.double().isfinite()].unique()
    ties = ((exact[1:] + exact[:-1]) / 2).float()
    near = [ties.nextafter(torch.tensor(end)) for end in (-math.inf, math.inf)]
    noise = torch.randint(-(2**31), 2**31, (100_000,)).int().view(torch.float32)
    ends = torch.tensor([math.inf, -math.inf, math.nan, 0.0, -0.0])
    values = torch.cat([exact.float(), ties, *near, noise, ends])
    # This dtype has no infinity. Where torch now saturates, older versions give NaN.
    saturated = values.clamp(-448, 448) if name == "float8_e4m3fn" else values
    assert_same_numbers(convert(values, "--dtype", name), saturated.to(dtype))


def test_dtype_changes_floating_tensors_only_and_keeps_views(convert):
    base = torch.randn(4, 6)
    others = {"count": torch.arange(3), "complex": torch.randn(2, dtype=torch.cfloat), "lr": 0.1}
    state = {"w": base, "t": base.t(), "huge": base[0, :1].expand(10**15), **others}
    result = convert(state, "--dtype", "bf16")
    assert_same(result["t"], base.t().bfloat16())
    assert result["t"].data_ptr() == result["w"].data_ptr()
    assert result["huge"].stride() == (0,)
    assert_same({key: result[key] for key in others}, others)


@pytest.mark.parametrize("to", ["out.pt", "out.safetensors"])
def test_views_keep_their_values(convert, to):
    base = torch.randn(130, 150, 170)
    waves = torch.randn(5, 3, dtype=torch.cfloat)
    state = {
        "conjugate": waves.conj().t(),
        "empty": base[:0],
        "expanded": base[0, :, :1].expand(150, 7),
        "negative": waves.clone().conj().imag,
        "permuted": base.permute(2, 0, 1),
        "scalar": base[3, 4, 5],
        "sparse": torch.randn(3000, 3000)[5::7, ::1100],
    }
    assert_same(dict(sorted(convert(state, to=to).items())), state)


def test_big_endian_and_deflated_files_convert(path, tmp_path):
    state = {"w": torch.randn(40, 30).t()}
    torch.save(state, path)

    def swap(name, data):
        if name.endswith("data/0"):
            return np.frombuffer(data, np.float32).byteswap().tobytes()
        return b"big" if name.endswith("byteorder") else data

    rezip(path, tmp_path / "big.pt", swap, zipfile.ZIP_DEFLATED)
    cli("convert", tmp_path / "big.pt", tmp_path / "out.safetensors")
    assert_same(waypost.load(tmp_path / "out.safetensors"), state)


def test_safetensors_gets_dotted_names_and_says_what_is_left_out(path, tmp_path):
    w, out = torch.randn(2), tmp_path / "out.safetensors"
    torch.save({"model": {"w": w, "head": w, "list": [np.ones(2)]}, "step": 3}, path)
    assert cli_json("convert", path, out, "--dtype", "float16")["left_out"] == ["step"]
    result = waypost.load(out)
    assert list(result) == ["model.w", "model.head", "model.list.0"]
    assert result["model.w"].data_ptr() == result["model.head"].data_ptr()
    assert_same(result["model.list.0"], np.ones(2, np.float16))
    cli("convert", out, path, "--key", "model", "--force")
    assert list(torch.load(path)) == ["w", "head", "list.0"]


def test_key_and_prefix_give_a_state_dict_that_loads(convert):
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    state = {"a.b": [{"net": nn.ModuleDict({"module": model}).state_dict()}]}
    result = convert(state, "--key", "a.b.0.net", "--strip-prefix", "module.")
    assert_same(result, model.state_dict())
    assert result._metadata == model.state_dict()._metadata


@pytest.mark.parametrize(
    ("state", "options", "message"),
    [
        ({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}, [], "both be named 'a.b'"),
        ({"m.a": torch.ones(1), "a": torch.ones(1)}, ["--strip-prefix", "m."], "named 'a'"),
        ({"a": torch.ones(1)}, ["--strip-prefix", "m."], "no key starts with 'm.'"),
        ({"a": {"b": 1}}, ["--key", "a.c"], "no entry 'a.c'; 'a' has 'b'"),
        ({"a": torch.ones(1)}, ["--dtype", "int8"], "no floating dtype"),
        ({"a": torch.ones(1).expand(10**12)}, [], "'a', views expand"),
        ({"a": torch.eye(2).to_sparse()}, [], "sparse tensor"),
    ],
)
def test_what_cannot_be_done_is_refused(path, tmp_path, state, options, message):
    torch.save(state, path)
    assert message in cli("convert", path, tmp_path / "o.safetensors", *options, status=2).stderr
    assert names(tmp_path) == [path.name]


def test_only_force_overwrites(path):
    torch.save(torch.ones(2), path)
    before = path.read_bytes()
    assert "--force" in cli("convert", path, path, status=2).stderr
    assert "--force" in cli("average", path, "-o", path, status=2).stderr
    assert path.read_bytes() == before
    cli("convert", path, path, "--dtype", "float64", "--force")
    assert_same(torch.load(path), torch.ones(2).double())


@pytest.mark.parametrize("view", [lambda w: w, torch.t, lambda w: w[1:]])
def test_damage_is_never_copied(path, tmp_path, view):
    torch.save({"w": view(torch.randn(50, 50))}, path)
    damage(path)
    out = tmp_path / "out.safetensors"
    for command in (["convert", path, out], ["average", path, "-o", out], ["diff", path, path]):
        assert "tensor 'w' does not match" in cli(*command, status=1).stderr
    assert names(tmp_path) == [path.name]


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("large") / "large.pt"
    torch.save({"w": torch.ones(9000, 8000).t()}, path)
    yield path
    path.unlink()


def on_a_terminal(*args):
    """What the command writes to standard error, if that is a terminal."""
    screen, terminal = os.openpty()
    options = {"stdout": subprocess.DEVNULL, "env": {**os.environ, "TERM": "xterm"}}
    with subprocess.Popen([CLI, *args], stderr=terminal, **options) as process:
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):  # A closed terminal reads as EIO.
            while piece := os.read(screen, 4096):
                shown += piece
    os.close(screen)
    assert process.returncode == 0
    return shown


def test_long_work_has_a_progress_bar_only_on_a_terminal(large, path):
    for command in (["verify", large], ["diff", large, large], ["convert", large, path, "-f"]):
        shown = on_a_terminal(*command)
        assert b"% [" in shown and shown.endswith(b"\r\x1b[K"), command
    assert cli("verify", large).stderr == ""


def test_memory_is_bounded_whatever_the_size_of_a_tensor(large, tmp_path):
    path, out = large, tmp_path / "out.safetensors"
    # A small parent, because a child's peak starts from its parent's.
    measure = """
        import resource, subprocess, sys
        subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
    """
    for command in (
        ["convert", path, out],
        ["diff", path, out],
        ["show", path, "--stats"],
        ["average", path, out, "-o", out, "--force"],
    ):
        assert int(run_python(measure, CLI, *command).stdout) < 256e6, command


@pytest.mark.skipif(not (SAMPLES / "corpus").is_dir(), reason="needs the sample files")
def test_every_sample_shows_converts_and_averages(tmp_path):
    out = tmp_path / "out.pt"
    samples = sorted((SAMPLES / "corpus").rglob("*.expected.json"))
    assert samples
    for expected in samples:
        sample = expected.with_name(expected.name.removesuffix(".expected.json"))
        cli("show", sample, "--stats")
        commands = [["convert", sample, out], ["average", sample, sample, sample, "-o", out]]
        keys = [tensor["key"] for tensor in cli_json("show", sample)["tensors"]]
        if len(set(keys)) < len(keys):  # A pickled optimizer, whose state is keyed by tensors.
            assert "several tensors" in cli(*commands.pop(), "--force", status=2).stderr
        for command in commands:
            cli(*command, "--force")
            cli("diff", sample, out)
