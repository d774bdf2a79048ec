"""Holds this release to the public names of the earlier ones. Additions pass; nothing else does."""

import ast
import dataclasses
import importlib
import inspect
import json
import os
import pkgutil
import re
import shutil
import subprocess
import textwrap
from fractions import Fraction
from inspect import Parameter
from pathlib import Path

import pytest
import torch

import waypost
from support import CLI, ROOT

RELEASES = sorted((ROOT / "tests" / "released").glob("[0-9]*"))
PACKAGE = Path(waypost.__file__).parent


def sections(name):
    """Each release's headings, with the lines that are indented under them."""
    return [
        pytest.param(release, head, textwrap.dedent(body).splitlines(), id=f"{release.name} {head}")
        for release in RELEASES
        for head, body in re.findall(
            r"^([^#\s].*)\n((?:  .*\n)*)", (release / name).read_text(), re.MULTILINE
        )
    ]


def import_public(name):
    extras = {each: each for each in ("accelerate", "lightning", "ray", "transformers")}
    if extra := extras.get(name.rpartition(".")[2]):
        pytest.importorskip(extra)
    return importlib.import_module(name)


def exported(module, name):
    assert name in module.__all__
    found = getattr(module, name)
    return getattr(found, "__ray_actor_class__", found)


def own_classes(kind):
    return [each for each in kind.__mro__ if each.__module__.startswith("waypost")]


def attributes(kind):
    """The public ones that its instances have, as far as its source tells."""
    found = (
        {each.name for each in dataclasses.fields(kind)}
        if dataclasses.is_dataclass(kind)
        else set()
    )
    for each in own_classes(kind):
        found.update(name for name, value in vars(each).items() if value is None)
        for function in filter(inspect.isfunction, vars(each).values()):
            if function.__code__.co_filename.startswith(str(PACKAGE)):
                nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
                found.update(
                    node.attr
                    for node in nodes
                    if isinstance(node, ast.Attribute)
                    and isinstance(node.ctx, ast.Store)
                    and ast.unparse(node.value) == "self"
                )
    return {name for name in found if not name.startswith("_")}


def parameters(function):
    return [each for each in inspect.signature(function).parameters.values() if each.name != "self"]


def assert_takes(function, promised):
    """Every call that fits `promised` must bind as before. A default of `...` may be anything."""
    old, new = parameters(eval(f"lambda {promised}: None")), parameters(function)
    by_name = {each.name: each for each in new}
    for position, was in enumerate(old):
        now = by_name.pop(was.name, None)
        assert now is not None and now.kind == was.kind, (function, was)
        assert was.kind > Parameter.POSITIONAL_OR_KEYWORD or new[position] is now, (function, was)
        assert was.default in (Parameter.empty, now.default) or (
            was.default is ... and now.default is not Parameter.empty
        ), (function, was)
    for added in by_name.values():
        is_variadic = added.kind in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
        assert is_variadic or added.default is not Parameter.empty, (function, added)


@pytest.mark.parametrize(
    "now",
    [
        "a, *, c=2",
        "b, a=1, *, c=2",
        "a, b, *, c=2",
        "a, b=3, *, c=2",
        "a, *, b=1, c=2",
        "a, b=1, *, c=2, d",
    ],
)
def test_a_change_that_breaks_a_caller_is_noticed(now):
    assert_takes(lambda a, b=1, e=0, *, c=2, d=0: None, "a, b=1, *, c=2")
    with pytest.raises(AssertionError):
        assert_takes(eval(f"lambda {now}: None"), "a, b=1, *, c=2")


@pytest.mark.parametrize(("release", "name", "lines"), sections("python.txt"))
def test_python_keeps_its_names_and_signatures(release, name, lines):
    module = import_public(name)
    for line in lines:
        indent, word, promised, bases = re.fullmatch(
            r"( *)(\w+)(?:\((.*)\))?(?: is (.*))?", line
        ).groups()
        if not indent:
            found = owner = exported(module, word)
        elif word.startswith("__"):
            assert hasattr(owner, word), line
        elif promised is None:
            assert word in attributes(owner) or isinstance(getattr(owner, word), property), line
        else:
            found = getattr(owner, word)
        if promised is not None:
            assert_takes(found, promised)
        for base in bases.split(" and ") if bases else ():
            assert base in [each.__name__ for each in owner.__mro__[1:]], line


def public_modules(path=PACKAGE, name="waypost"):
    yield name
    for each in pkgutil.iter_modules([str(path)]):
        if not each.name.startswith("_"):
            yield from public_modules(path / each.name, f"{name}.{each.name}")


@pytest.mark.parametrize("name", list(public_modules()))
def test_all_that_is_public_is_documented(name):
    module = import_public(name)
    assert module.__doc__
    for word in module.__all__:
        found = exported(module, word)
        assert found.__doc__ and found.__module__ == name, word
        if not inspect.isclass(found):
            continue
        told = " ".join(each.__doc__ or "" for each in own_classes(found))
        assert attributes(found) <= set(re.findall(r"\w+", told)), word
        for member in {name for each in own_classes(found) for name in vars(each)}:
            if not member.startswith("_") and member not in attributes(found):
                assert inspect.getdoc(getattr(found, member)), f"{word}.{member}"


@pytest.mark.parametrize("kind", [waypost.Opaque, waypost.Pending, waypost.RunView])
def test_what_only_waypost_makes_says_where_to_get_one(kind):
    with pytest.raises(TypeError, match=f"{kind.__name__} has no constructor; "):
        kind("runs/demo")


def fields(value, path=""):
    """Each field as in `files[].ok boolean`. The names of metrics and settings are the user's."""
    kinds = {bool: "boolean", int: "number", float: "number", str: "string", dict: "object"}
    if isinstance(value, dict) and not path.endswith(("metrics", "config", "versions")):
        return [each for key in value for each in fields(value[key], f"{path}.{key}".lstrip("."))]
    if isinstance(value, list):
        return [f"{path} array", *(each for item in value for each in fields(item, path + "[]"))]
    return [f"{path} {kinds.get(type(value), 'null')}"]


def playground(tmp_path, release):
    """The released files, and some that give each field something to say."""
    files = shutil.copytree(release / "files", tmp_path / "files")
    torch.save({"model": {"weight": 1, "extra": Fraction(1, 3)}}, files / "odd.pt")
    (files / "cut.pt").write_bytes((RELEASES[0] / "files/values.pt").read_bytes()[:999])
    (files / "run/notes.txt").touch()
    with waypost.Run(files / "worn") as run:
        saved = [run.save(step, {"loss": 1}).wait() for step in range(4)]
    waypost.Run(files / "worn", keep=waypost.Last(1)).close()
    os.truncate(saved[0].path, 999)
    return files


@pytest.mark.parametrize(("release", "command", "lines"), sections("commands.txt"))
def test_the_command_line_keeps_its_flags_and_fields(tmp_path, release, command, lines):
    arguments = [CLI, *command.split()[1:], "--json"]
    done = subprocess.run(
        arguments, cwd=playground(tmp_path, release), capture_output=True, text=True
    )
    found = {f"exit status {done.returncode}", *fields(json.loads(done.stdout))}
    assert not set(lines) - found, done.stdout
