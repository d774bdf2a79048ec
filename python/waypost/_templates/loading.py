"""A load with `like=`."""

import dataclasses
import json
from typing import Any

from waypost import _core
from waypost._codec.decode import Decoding, decode
from waypost._codec.homes import Form, Homes
from waypost._codec.leaf_types import with_leaf_types
from waypost._errors import MismatchError, some
from waypost._templates.fitting import Fitting, Place
from waypost._templates.nodes import array_kind, open_node
from waypost._templates.ref import Ref
from waypost._templates.storing import Notes, arrays_in, take_apart
from waypost._trees import is_built_in, replaced, walk


def _notes_of_refs(by_path: dict[str, Any]) -> Notes:
    notes = Notes()
    for each in by_path.values():
        if isinstance(each, dict) and "template" in each:
            notes.changed |= each["template"]["changed"]
            notes.classes |= each["template"]["classes"]
    return notes


def _unwrapped(like: Any) -> Any:
    """A `Ref` stands for its value, so that what was given to `track` can be the template."""
    nodes = walk(like, enter=is_built_in)
    return replaced(like, {path: each.value for path, each, _ in nodes if type(each) is Ref})


def load_like(loader: _core.Loader, how: Decoding, like: Any, has_keys: bool) -> Any:
    """Reads the top-level entries that the template names, unless the caller has chosen some."""
    like = _unwrapped(like)
    take_apart(like, "like", is_template=True)
    present, node = loader.keys(), open_node(like)
    names = [str(key) for key in node.items] if node and present else []
    if absent := [name for name in names if name not in present]:
        raise MismatchError(
            f"cannot load {loader.name} like the template: the file lacks {some(absent)}, and has "
            f"{some(present)}. The template is for the whole file; for one entry, pass "
            "like={name: template}"
        )
    if names and not has_keys:
        loader.select(names)
    if not how.mmap and loader.reads_parts:
        arrays = arrays_in(like, "")
        for_jax = {path[1:] for path, each in arrays if array_kind(each) == "jax"}

        def find(path: str, form: Form) -> Any:
            return form.allocate_for_jax() if path in for_jax else None

        how = dataclasses.replace(how, homes=Homes(find)) if for_jax else how
    saved, notes = decode(loader, how), json.loads(loader.notes or "{}")
    for name, pattern in notes.get("scalars", {}).items():
        if name in saved:
            saved[name] = with_leaf_types(saved[name], pattern, how.origins)
    if has_keys and type(like) is dict and isinstance(saved, dict):
        like = dict.fromkeys(saved) | like
    fitting = Fitting(_notes_of_refs(notes.get("paths", {})), how.origins)
    build = fitting.fit(like, saved, Place("", ()))
    if fitting.problems:
        (path, text, _), *others = fitting.problems
        more = f" (and {some(each.path for each in others)} differ too)" if others else ""
        raise MismatchError(
            f"cannot load {path or 'the value'!r} from {loader.name}: {text}{more}. Give the "
            "template the file's form; None in it takes a part as it is stored"
        )
    return build()
