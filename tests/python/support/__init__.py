"""What several test files need."""

import ctypes
import json
import os
import subprocess
import sys
import textwrap
import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pytest
import torch

ROOT = Path(__file__).parents[3]
# Files that other programs wrote, which are not part of this repository.
SAMPLES = Path(os.environ.get("WAYPOST_SAMPLES", ROOT.parent / "shared"))
CLI = Path(sys.executable).with_name("waypost")


def needs_torch(version):
    """For a test that uses what older versions of torch itself lack."""
    return pytest.mark.skipif(torch.__version__ < version, reason=f"needs torch {version}")


def raw_bytes(tensor):
    plain = tensor.detach().cpu().resolve_conj().resolve_neg()
    dense = plain.clone(memory_format=torch.contiguous_format)
    return ctypes.string_at(dense.data_ptr(), dense.nbytes)


def assert_same(actual, expected, where="value"):
    """Equal in type, structure, order and bits."""
    assert type(actual) is type(expected), where
    if isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        assert actual.requires_grad == expected.requires_grad, where
        same = raw_bytes(actual) == raw_bytes(expected)
        assert same, where
    elif isinstance(expected, np.ndarray):
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), where
        same = actual.tobytes() == expected.tobytes() or actual.tolist() == expected.tolist()
        assert same, where
    elif isinstance(expected, Mapping):
        assert list(actual) == list(expected), where
        for key in expected:
            assert_same(actual[key], expected[key], f"{where}.{key}")
    elif isinstance(expected, list | tuple):
        assert len(actual) == len(expected), where
        for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            assert_same(ours, theirs, f"{where}.{index}")
    else:
        assert actual == expected or repr(actual) == repr(expected), where


def python_command(code, *args):
    return [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]


def run_python(code, *args, status=0):
    done = subprocess.run(python_command(code, *args), capture_output=True, text=True, timeout=180)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def start_python(code, *args, **options):
    return subprocess.Popen(
        python_command(code, *args), stdout=subprocess.PIPE, text=True, **options
    )


def cli(*args, status=0):
    done = subprocess.run([CLI, *map(str, args)], capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stdout + done.stderr
    return done


def cli_json(*args, status=0):
    return json.loads(cli(*args, "--json", status=status).stdout)


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x10]))


def data_offset(path, record):
    with zipfile.ZipFile(path) as archive:
        header = next(e.header_offset for e in archive.infolist() if e.filename.endswith(record))
    with open(path, "rb") as file:
        file.seek(header + 26)
        lengths = file.read(4)
    return (
        header + 30 + int.from_bytes(lengths[:2], "little") + int.from_bytes(lengths[2:], "little")
    )


def damage(path):
    """Changes one byte of the first tensor."""
    flip(path, data_offset(path, "data/0"))


def rezip(source, target, change=lambda name, data: data, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", compression) as new:
        for name in reversed(old.namelist()):
            if (data := change(name, old.read(name))) is not None:
                new.writestr(name, data)


def steps(run):
    return [checkpoint.step for checkpoint in run.checkpoints]


def names(folder):
    return sorted(path.name for path in folder.iterdir() if path.name != ".waypost")


def save_losses(run, losses, first=1):
    for step, loss in enumerate(losses, first):
        run.save(step, {"loss": loss}).wait()
