"""What every kind of tracked object has in common.

A path is a dotted name such as "model.head". To capture is to take an object's state for a save.
Notes are facts beside the state, by path, against which a resume checks the live objects. A resume
first has each object prepare its changes, which alters nothing; `applying.py` then makes them.
"""

import abc
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NoReturn, TypeAlias

from waypost._errors import MismatchError
from waypost._tracking.selection import Selection
from waypost._trees import KeyPath, dotted

Undo: TypeAlias = Callable[[], object]


def is_a(obj: object, module: str, name: str) -> bool:
    """`isinstance` that imports nothing."""
    return isinstance(obj, getattr(sys.modules.get(module), name, ()))


def is_tensor(obj: object) -> bool:
    # Spelled out, since a resume asks this of every value.
    return isinstance(obj, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_module(obj: object) -> bool:
    return is_a(obj, "torch.nn", "Module")


def is_optimizer(obj: object) -> bool:
    return is_a(obj, "torch.optim", "Optimizer")


def is_scheduler(obj: object) -> bool:
    """Other libraries' schedulers share no base class with torch's, and so go by their names."""
    names = [kind.__name__ for kind in type(obj).__mro__]
    is_named = any("Scheduler" in name or name == "ReduceLROnPlateau" for name in names)
    return is_named and is_stateful(type(obj)) and not is_optimizer(obj) and not is_module(obj)


def is_omegaconf(obj: object) -> bool:
    return is_a(obj, "omegaconf", "Container")


def is_zero(obj: object) -> bool:
    return is_a(obj, "torch.distributed.optim", "ZeroRedundancyOptimizer")


def is_loader(obj: object) -> bool:
    return is_a(obj, "torch.utils.data", "DataLoader")


def is_stateful(obj: object) -> bool:
    return callable(getattr(obj, "state_dict", None)) and callable(
        getattr(obj, "load_state_dict", None)
    )


def mismatch(file: str, path: str, problem: str) -> MismatchError:
    return MismatchError(f"cannot restore {path!r} from {file}: {problem}. Nothing was changed")


@dataclass(frozen=True)
class Refusal:
    """Why an object cannot be restored, and which arguments of `resume` get past that."""

    path: str
    problem: str
    # In this text, "{skip}" stands for the `skip=` that leaves out `to_skip`, and "{lenient}" for
    # `strict=False`. Either may have to skip more; see `advice.py`.
    remedy: str
    to_skip: list[str]

    def advice(self, selection: Selection, skips: list[str], lenient_skips: list[str]) -> str:
        also = f", {selection.skip_argument(lenient_skips)}" if lenient_skips else ""
        return self.remedy.format(
            skip=selection.skip_argument(skips), lenient=f"strict=False{also}"
        )


@dataclass
class Change:
    """One checked step of a resume."""

    path: str
    apply: Callable[[], object]
    # `back_up` runs just before `apply`. It is None for a change that cannot fail: those come last,
    # and so are never undone.
    back_up: Callable[[], Undo] | None
    hard_to_undo: bool = False  # Such a change follows the others that can fail.


@dataclass
class Capturing:
    """What one save gathers beside the state."""

    parameter_names: Callable[[], Mapping[int, str]]
    notes: dict[str, Any] = field(default_factory=dict)
    trained: list[str] = field(default_factory=list)  # The paths of trainable parameters.
    # The paths of dicts of which each rank has other items. It is None unless all ranks save.
    scattered: list[str] | None = None
    tracked_ids: Callable[[], Collection[int]] = set  # Those of all the tracked objects.
    first_marks: Mapping[str, Mapping[str, object]] = field(default_factory=dict)  # By path.
    # Why a resume from this save would not be exact, by path and topic. A run issues each once.
    warnings: dict[tuple[str, str], str] = field(default_factory=dict)
    # The ids of the optimizers whose gradients this save holds, or has warned of already.
    gradients_seen_to: set[int] = field(default_factory=set)

    def warn(self, path: str, topic: str, message: str) -> None:
        self.warnings[path, topic] = message


@dataclass
class Restoring:
    """What one resume needs, and the changes that it has planned."""

    file: str
    selection: Selection = field(default_factory=lambda: Selection(None, []))
    strict: bool = True
    parameter_names: Callable[[], Mapping[int, str]] = dict
    notes: Mapping[str, Any] = field(default_factory=dict)
    origins: Mapping[int, str] = field(default_factory=dict)
    # If the state is from no file, this names its source, as in "the store". Messages then suggest
    # no option of `resume`, and an array that does not fit is refused instead of replaced.
    source: str = ""
    weights_only: bool = False  # The file gives a new run its starting weights, and no progress.
    confirm: Callable[[], object] | None = None  # It raises if another rank cannot go on.
    refusal: Refusal | None = None  # What stopped the resume, if anything did.
    is_rehearsal: bool = False  # The plan is only made to see whether it passes.
    changes: list[Change] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    restored: list["Tracked"] = field(default_factory=list)
    overwritten: dict[int, int] = field(default_factory=dict)  # A live value's id to the saved id.
    tracked_ids: Callable[[], Collection[int]] = set  # Those of all the tracked objects.
    stepped_ids: Callable[[], Collection[int]] = set  # Those of their optimizers' parameters.
    parameters_by_name: Callable[[], Mapping[str, Any]] = dict
    superseded: set[str] = field(default_factory=set)  # This rank has other values at these paths.
    filled_memory: Callable[[], Collection[object]] = set  # As in `Inventory`.

    def add(self, tracked: "Tracked", saved: Any) -> None:
        self.plan(tracked, saved)
        self.restored.append(tracked)

    def plan(self, tracked: "Tracked", saved: Any) -> None:
        """Earlier releases saved a wrapper as the object itself, and that is how it is restored."""
        wrapper, tracked_ids = tracked.wrapper, self.tracked_ids
        saved_class = self.notes.get(tracked.path, {}).get("class")
        if wrapper is None or saved_class != type(wrapper.obj).__name__:
            tracked.prepare(saved, self)
            return
        self.tracked_ids = lambda: {*tracked_ids()} - {id(tracked.obj)}
        try:
            wrapper.prepare(saved, self)
        finally:
            self.tracked_ids = tracked_ids

    def plan_assignment(
        self, path: str, assign: Callable[[Any], object], value: Any, read: Callable[[], Any]
    ) -> None:
        """Plans `assign(value)`. To undo that, `assign` gets what `read` returned just before."""
        self.changes.append(Change(path, partial(assign, value), lambda: partial(assign, read())))

    def refuse(self, path: str, problem: str, option: str = "") -> NoReturn:
        """`option` says which argument of `resume` gets past the problem."""
        self.refusal = self.refusal or Refusal(path, problem, "", [path])
        if self.source:
            raise mismatch(self.file, path, problem.replace("the file", self.source))
        raise mismatch(self.file, path, f"{problem}; {option}" if option else problem)

    def refuse_with_remedy(
        self, path: str, problem: str, remedy: str, to_skip: list[str] | None = None
    ) -> NoReturn:
        """The arguments are those of `Refusal`. By default the whole object is to be skipped."""
        self.refusal = refusal = Refusal(path, problem, remedy, to_skip or [path])
        self.refuse(path, problem, refusal.advice(self.selection, refusal.to_skip, []))

    def advised_skips(self) -> list[str]:
        return self.refusal.to_skip if self.refusal else []

    def refuse_or_warn(self, path: str, problem: str, to_skip: list[str] | None = None) -> None:
        if self.strict:
            remedy = "to go on regardless, pass {skip}, or pass {lenient}"
            self.refuse_with_remedy(path, problem, remedy, to_skip)
        self.warnings.append(f"the resume of {path!r} is not exact: {problem}")

    def expect_mapping(self, path: str, saved: Any) -> Mapping[Any, Any]:
        if not isinstance(saved, Mapping):
            self.refuse(path, f"the file holds a {type(saved).__name__} there, and not a dict")
        return saved


class Tracked(abc.ABC):
    """An object, under the dotted path by which the file knows it."""

    def __init__(self, path: str, obj: Any) -> None:
        self.path = path
        self.obj = obj
        self.wrapper: Tracked | None = None  # What Accelerate has put around the object.
        self.level = 0  # How deep it lies in a tracked container.
        self.first_paths: set[str] | None = None  # The paths at which `track` found objects.
        # These two are for objects that hold optimizers or schedulers; see `inner.py`.
        self.owner_ids: tuple[int, ...] = ()
        self.track_other: Callable[[str, Any], Any] = lambda path, obj: None

    def track_inner(self, keys: KeyPath, obj: Any) -> "Tracked":
        inner: Tracked = self.track_other(dotted((self.path, *keys)), obj)
        inner.owner_ids = (*self.owner_ids, id(self.obj))
        return inner

    def nest_in(self, parent: "Tracked") -> None:
        self.level, self.first_paths = parent.level + 1, parent.first_paths

    @abc.abstractmethod
    def capture(self, capturing: Capturing) -> Any:
        """Returns the object's state, which may share memory with the object."""

    @abc.abstractmethod
    def prepare(self, saved: Any, restoring: Restoring) -> None:
        """Checks `saved` and adds to `restoring.changes`. Changes nothing."""

    def prepares_alone(self) -> bool:
        """Whether `prepare` is sure to make no call that other ranks must make too."""
        return False

    def fillable_arrays(self, restoring: Restoring) -> Mapping[str, Any]:
        """The tensors and arrays, by path, that a streamed resume may read the file into."""
        return {}

    def devices_of_new_state(self) -> Mapping[str, Any]:
        """The paths of dicts that loading will create, if their tensors belong on a device."""
        return {}

    def children(self) -> list["Tracked"]:
        return []

    def loader(self) -> Any:
        """The `DataLoader` whose position the object holds, or None."""
        return None

    def start_watching(self) -> None:
        """Notes what the object is like when it is tracked, so that a save can tell changes."""
        return

    def warn_if_inexact(self) -> None:
        """Warns of what is plain already when the object is tracked."""
        return

    def size_bytes(self) -> int:
        """Estimates the size of the state, without side effects."""
        return 0
