"""Holds the package to its layers. Imports inside functions and for type checking count too."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

import waypost

PACKAGE = Path(waypost.__file__).parent
# Lowest first. A module or subpackage may import its own files, and those of earlier layers.
LAYERS = [
    {"_core", "_public", "_trees", "_urls"},
    {"_errors", "_opaque"},
    {"_arguments", "_slots", "_devices", "_jax", "_streams"},
    {"_batches", "_codec", "_mirror", "_pending"},
    {"_templates"},
    {"_files", "_tracking"},
    {"_checkpoint", "_stores"},
    {"_average", "_runs"},
    {"__init__", "compat", "distributed", "lightning", "ray", "transformers"},
    {"accelerate"},
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}


def module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


MODULES = {module_name(path): path for path in [*PACKAGE.rglob("*.py"), PACKAGE / "_core.pyi"]}


def part_of(module):
    return [*module.split("."), "__init__"][1]


def imports(source):
    found = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            found.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "write the import with its full name"
            names = [f"{node.module}.{alias.name}" for alias in node.names]
            found.update(name if name in MODULES else node.module for name in names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            # The registry of tracked kinds imports a class that is named as "module:Class".
            found.update(re.findall(r"^(waypost[\w.]+):\w+$", node.value))
    return {name for name in found if name.partition(".")[0] == "waypost"}


GRAPH = {module: imports(path.read_text()) for module, path in MODULES.items()}


def test_every_form_of_import_is_seen():
    source = "def late():\n import waypost.ray, os\n from waypost import _core, Run\n"
    source += "kind = 'waypost._files:Report'"
    assert imports(source) == {"waypost", "waypost.ray", "waypost._core", "waypost._files"}


def test_every_part_of_the_package_has_a_layer():
    assert set(map(part_of, MODULES)) == LEVELS.keys()


def test_a_module_imports_only_its_own_part_and_lower_layers():
    upward = [
        (module, imported)
        for module, all_imported in GRAPH.items()
        for imported in all_imported
        if part_of(imported) != part_of(module)
        and LEVELS[part_of(imported)] >= LEVELS[part_of(module)]
    ]
    assert not upward


def test_no_modules_import_each_other():
    assert set().union(*GRAPH.values()) <= MODULES.keys()
    try:
        graphlib.TopologicalSorter(GRAPH).prepare()
    except graphlib.CycleError as error:
        pytest.fail(" <- ".join(error.args[1]))
