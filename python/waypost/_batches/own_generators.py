"""Random generators that a dataset, a transform or a `collate_fn` keeps for itself.

Albumentations and Hugging Face's collators have such generators. Each is known by its path of
attributes, which is the same in every process, and gets its seed for a batch from that path.
"""

import collections
import contextlib
import functools
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

from waypost._batches.seeding import (
    as_generator,
    get_states,
    global_generators,
    preserved,
    seed_all,
    set_states,
)
from waypost._trees import SCALARS

_T = TypeVar("_T")
_MOST_ITEMS = 64  # A longer container holds data, and no transforms.
_MOST_OBJECTS = 4000


def _parts(obj: Any) -> Mapping[Any, Any]:
    """What the object holds, by name. A live table is returned as it is."""
    if isinstance(obj, list | tuple | dict):
        if len(obj) > _MOST_ITEMS:
            return {}
        return obj if isinstance(obj, dict) else dict(enumerate(obj))
    if isinstance(obj, functools.partial):
        return {"func": obj.func, "args": obj.args, "keywords": obj.keywords}
    if isinstance(obj, types.MethodType):
        return {"self": obj.__self__}
    if isinstance(obj, types.FunctionType):
        return _named_by(obj)
    is_instance = not isinstance(obj, type | types.ModuleType) and type(obj).__dictoffset__
    return vars(obj) if is_instance else {}


def _named_by(function: types.FunctionType) -> dict[str, Any]:
    """The globals and the enclosed variables that a function uses."""
    code, known = function.__code__, function.__globals__
    names = [*code.co_names]
    for each in code.co_consts:  # A comprehension has code of its own.
        names += each.co_names if isinstance(each, types.CodeType) else ()
    found = {name: known[name] for name in names if name in known}
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The variable has no value yet.
            found[name] = cell.cell_contents
    return found


def _search(roots: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[Any, Any], Any]]:
    """Yields each generator's path, with the table that holds it and its name there."""
    queue = collections.deque([("", roots)])
    seen: dict[int, Any] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        path, table = queue.popleft()
        for name, value in list(table.items()):
            if type(value) in SCALARS or type(name) not in (str, int):
                continue
            if as_generator(value) is not None:
                if str(getattr(value, "device", "cpu")) == "cpu":  # A forked worker has no GPU.
                    yield f"{path}.{name}", table, name
            elif id(value) not in seen:
                seen[id(value)] = value  # This keeps the id from being used again.
                queue.append((f"{path}.{name}", _parts(value)))


class OwnGenerators:
    """It looks for them at its first batch, so a worker finds those of its own copies."""

    def __init__(self, **roots: Any) -> None:
        self._roots = roots
        self._places: list[tuple[str, Mapping[Any, Any], Any]] | None = None

    def load(self, make_batch: Callable[[], _T], *key: int | str) -> _T:
        """Makes a batch with the generators seeded from the key. They get their states back."""
        if self._places is not None:
            return self._seeded(make_batch, key) if self._places else make_batch()
        self._places = list(_search(self._roots))
        before, states = self._current(), get_states(global_generators())
        batch = self._seeded(make_batch, key)
        self._places = list(_search(self._roots))
        # A generator may be made at the first call, and then that call went without our seed.
        if all(before.get(path) is each for path, each in self._current().items()):
            return batch
        set_states(global_generators(), states)
        return self._seeded(make_batch, key)

    def _current(self) -> dict[str, Any]:
        """Each generator once, under its first path."""
        first: dict[int, tuple[str, Any]] = {}
        for path, table, name in self._places or ():
            first.setdefault(id(value := table.get(name)), (path, value))
        return dict(first.values())

    def _seeded(self, make_batch: Callable[[], _T], key: tuple[int | str, ...]) -> _T:
        current = {path: as_generator(each) for path, each in self._current().items()}
        generators = {path: each for path, each in current.items() if each is not None}
        with preserved(list(generators.values())):
            for path, generator in generators.items():
                seed_all([generator], *key, path)
            return make_batch()
