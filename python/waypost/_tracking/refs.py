"""Tracks a `Ref`, or an nnx object, by the leaves of its tree. The file holds plain containers."""

import contextlib
import weakref
from functools import partial
from typing import Any

from waypost._errors import MismatchError, some
from waypost._jax.arrays import is_abstract, is_jax_leaf
from waypost._jax.pytrees import is_nnx_object, is_nnx_variable, nnx_state, update_nnx
from waypost._templates.fitting import Build, Fitting, Place, Problem
from waypost._templates.nodes import Node, array_kind
from waypost._templates.ref import Ref
from waypost._templates.storing import (
    Notes,
    Outline,
    arrays_in,
    changed_settings,
    compare,
    take_apart,
)
from waypost._tracking.arrays import TrackedArray, is_stepped
from waypost._tracking.base import Capturing, Restoring, Tracked
from waypost._tracking.in_place import on_devices

# These are by the objects' ids, since a container makes a new `Tracked` for its items at each save.
_first_outlines: dict[int, Outline] = {}


class _Resuming(Fitting):
    """A fit that heeds `only` and `skip`, and keeps the objects that other code holds."""

    def __init__(self, owner: Tracked, notes: Notes, restoring: Restoring) -> None:
        super().__init__(notes, restoring.origins)
        self._owner, self._restoring, self._selection = owner, restoring, restoring.selection

    def wants(self, path: str) -> bool:
        return self._selection.wants(path)

    def inside(self, path: str, key: Any) -> str:
        return self._selection.inside(path, key)

    def lacks_class(self, problem: Problem) -> None:
        self.problems.append(problem)

    def adopt(self, live: Any, saved: Any, at: Place) -> Build:
        if array_kind(saved) and self._selection.skips_inside(at.path):
            return lambda: live
        merge = partial(self._selection.merge, at.path, live)
        return lambda: merge(on_devices(saved, live, self._origins))

    def fill(self, live: Any, saved: Any, at: Place) -> Build:
        if self._selection.skips_inside(at.path):  # Such as the bits of a typed key.
            return lambda: live
        if is_stepped(live, self._restoring) and self._claims(live, saved):
            TrackedArray(at.path, live).prepare(saved, self._restoring)
            return lambda: live
        return super().fill(live, saved, at)

    def assemble(self, live: Any, saved: Any, node: Node, items: dict[Any, Any], at: Place) -> Any:
        if live is not self._owner.obj:
            is_free = is_nnx_object(live) and id(live) not in self._restoring.tracked_ids()
            if not (is_free and self._claims(live, saved)):
                return node.rebuild(items)
        state = node.rebuild(items) if is_nnx_variable(live) else items
        update, read = partial(update_nnx, live), partial(nnx_state, live)
        self._restoring.plan_assignment(at.path, update, state, read)
        return live

    def _claims(self, live: Any, saved: Any) -> bool:
        """One live object in two places cannot be filled from two sets of saved arrays."""
        arrays = [each for _, each in arrays_in(saved, "")]
        mark = id(saved) if array_kind(saved) else hash(tuple(map(id, arrays)))
        return self._restoring.overwritten.setdefault(id(live), mark) == mark


class TrackedRef(Tracked):
    def _tree(self) -> Any:
        return self.obj.value if isinstance(self.obj, Ref) else self.obj

    def start_watching(self) -> None:
        outline = take_apart(self._tree(), self.path, is_template=True)[1]
        with contextlib.suppress(TypeError):  # Not every nnx variable takes a weak reference.
            weakref.finalize(self.obj, _first_outlines.pop, id(self.obj), None)
            _first_outlines[id(self.obj)] = outline

    def size_bytes(self) -> int:
        arrays = arrays_in(self._tree(), self.path)
        return sum(TrackedArray(*pair).size_bytes() for pair in arrays if not is_abstract(pair[1]))

    def jax_paths(self) -> list[str]:
        return [path for path, each in arrays_in(self._tree(), self.path) if is_jax_leaf(each)]

    def matrix_paths(self) -> list[str]:
        arrays = arrays_in(self._tree(), self.path)
        return [path for path, each in arrays if is_jax_leaf(each) and each.ndim > 1]

    def capture(self, capturing: Capturing) -> Any:
        plain, outline = take_apart(self._tree(), self.path)
        first = _first_outlines.get(id(self.obj), outline)
        notes = compare(outline, first, self.path)
        for path in changed_settings(outline, first, self.path):
            capturing.warn(
                path,
                "static",
                f"a resume would not be exact: the loop has changed a static field of {path!r}, "
                "which is not saved. Make it an ordinary field, or keep it in a Ref of its own",
            )
        if notes.changed or notes.classes:
            capturing.notes[self.path] = {"template": vars(notes)}
        return plain

    def prepares_alone(self) -> bool:
        return True

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        live = self._tree()
        take_apart(live, self.path, is_template=True)
        notes = Notes(**restoring.notes.get(self.path, {}).get("template", {}))
        fitting = _Resuming(self, notes, restoring)
        build = fitting.fit(live, saved, Place(self.path, (self.path,)))
        _report(fitting.problems, restoring)
        if restoring.is_rehearsal:
            return
        try:
            value = build()
        except (MismatchError, TypeError, ValueError) as error:
            restoring.refuse(self.path, str(error))
        if isinstance(self.obj, Ref):
            assign = partial(setattr, self.obj, "value")
            restoring.plan_assignment(self.path, assign, value, self._tree)


def _report(problems: list[Problem], restoring: Restoring) -> None:
    """The advice names them all, so that it works when followed once."""
    if of_values := [each for each in problems if not each.is_of_names]:
        to_skip = [each.path for each in (problems if restoring.strict else of_values)]
        path, text, _ = of_values[0]
        restoring.refuse_with_remedy(path, text, "to keep the live value, pass {skip}", to_skip)
    if problems:
        (path, text, _), *others = problems
        more = f"; the two also differ at {some(each.path for each in others)}" if others else ""
        restoring.refuse_or_warn(path, text + more, [each.path for each in problems])
