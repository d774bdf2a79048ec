"""A torch module as a tracked object: its state dict, and notes of what that leaves out."""

import functools
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from waypost._tracking.arrays import can_fill
from waypost._tracking.base import Capturing, Change, Restoring, Tracked, is_optimizer
from waypost._tracking.modules.freezing import flags_of, note_flags, plan_flags
from waypost._tracking.modules.frozen import Base, check_base
from waypost._tracking.modules.held_generators import find_holders, note_generators, plan_generators
from waypost._tracking.modules.loading import Load, has_rules_of_its_own
from waypost._tracking.modules.names import TORCHS_OWN, Names, all_modules, unwrapped
from waypost._tracking.modules.numbers import Numbers, plan_numbers
from waypost._tracking.modules.undoing import has_shape, is_view_of
from waypost._tracking.modules.unlisted import Unlisted
from waypost._trees import SCALARS

_LAZY = (torch.nn.UninitializedParameter, torch.nn.UninitializedBuffer)
_LARGE_ITEMS = 1 << 16


class _AsTracked:
    """What a model was like when it was first tracked, to tell what training has changed."""

    def __init__(self, names: Names) -> None:
        self.flags = flags_of(names.parameters())
        self.unlisted = Unlisted(names)
        self.numbers = Numbers(names)
        self.generator_holders = find_holders(names)


# A container makes a new `Tracked` for its model at each save, so these are kept by the model's id.
_as_tracked: dict[int, _AsTracked] = {}


class TrackedModule(Tracked):
    def __init__(self, path: str, obj: Any) -> None:
        super().__init__(path, unwrapped(obj))

    def _as_tracked(self, names: Names) -> _AsTracked:
        if id(self.obj) not in _as_tracked:
            _as_tracked[id(self.obj)] = _AsTracked(names)
            weakref.finalize(self.obj, _as_tracked.pop, id(self.obj), None)
        return _as_tracked[id(self.obj)]

    def _frozen_keys(self, names: Names) -> set[str]:
        """The bare names that a file need not hold."""
        return set()

    def start_watching(self) -> None:
        self._as_tracked(Names(self.obj))

    def named_parameters(self) -> Iterable[tuple[str, Any]]:
        """Those that torch lists, under the first name of each. torch's own walk is much slower."""
        firsts = {
            id(each): (key, each) for key, each in reversed(Names(self.obj).parameters().items())
        }
        return [(f"{self.path}.{key}", each) for key, each in firsts.values()]

    def held_optimizers(self) -> dict[str, Any]:
        """Those in the modules' attributes, or in a short list there, by path."""
        found: dict[str, Any] = {}
        for bare, _, module in Names(self.obj).modules:
            for name in vars(module).keys() - TORCHS_OWN:
                value, path = vars(module)[name], f"{self.path}.{bare}{name}"
                if type(value) in (list, tuple):
                    found |= {f"{path}[{at}]": each for at, each in enumerate(value[:8])}
                elif type(value) not in SCALARS:
                    found[path] = value
        return {path: each for path, each in found.items() if is_optimizer(each)}

    def renormed_weights(self) -> list[Any]:
        """The embedding weights that a forward pass changes in place, because of `max_norm`."""
        embeddings = (torch.nn.Embedding, torch.nn.EmbeddingBag)
        return [
            parameter
            for module in all_modules(self.obj)
            if isinstance(module, embeddings) and module.max_norm is not None
            for parameter in module.parameters()
        ]

    def capture(self, capturing: Capturing) -> Any:
        state = self.obj.state_dict()
        names = Names(self.obj)
        state, parameters = names.bare_state(self.path, state), names.parameters()
        as_tracked = self._as_tracked(names)
        notes = note_flags(parameters, as_tracked.flags)
        notes |= as_tracked.unlisted.capture(self.path, names, state, capturing)
        notes |= as_tracked.numbers.capture(names)
        notes |= note_generators(names, as_tracked.generator_holders)
        prefix = f"{self.path}."
        capturing.trained += [prefix + key for key, one in parameters.items() if one.requires_grad]
        notes |= self._leave_out(state, parameters, capturing)
        # A lazy tensor that has seen no batch yet has no values, and a safe load refuses its class.
        if lazy := [key for key, value in state.items() if issubclass(type(value), _LAZY)]:
            notes["lazy"] = lazy
            for key in lazy:
                del state[key]
        if notes:
            capturing.notes[self.path] = notes
        return state

    def _leave_out(
        self, state: dict[str, Any], parameters: dict[str, Any], capturing: Capturing
    ) -> dict[str, Any]:
        """Drops from the state what is not to be saved, and returns notes of it."""
        return {}

    def size_bytes(self) -> int:
        names = Names(self.obj)
        frozen = self._frozen_keys(names)
        tensors = {id(each): each for key, each in names.tensors().items() if key not in frozen}
        return sum(one.numel() * one.element_size() for one in tensors.values() if has_shape(one))

    def frozen_bytes(self) -> int:
        """The size of the frozen parameters that `Trainable` would leave out."""
        frozen = {
            id(each): each
            for each in Names(self.obj).parameters().values()
            if not each.requires_grad
        }
        return sum(one.numel() * one.element_size() for one in frozen.values() if has_shape(one))

    def tensors(self) -> list[Any]:
        return list(filter(has_shape, Names(self.obj).tensors().values()))

    def fillable_arrays(self, restoring: Restoring) -> Mapping[str, Any]:
        """Those that the state dict holds as they are. FSDP1 has only flat shards of them.

        A model's own rules may compare a saved value with the live one, or prefer the live one. So
        such a model offers only the parameters that are worth the memory.
        """
        names = Names(self.obj)
        if names.has_fsdp1:
            return {}
        tensors, state = names.tensors(), names.bare_state(self.path, self.obj.state_dict())
        if has_rules_of_its_own(self.obj, names):
            shaped = ((key, each) for key, each in names.parameters().items() if has_shape(each))
            tensors = {key: each for key, each in shaped if each.numel() >= _LARGE_ITEMS}
        return {
            f"{self.path}.{key}": tensor
            for key, tensor in tensors.items()
            if has_shape(tensor) and can_fill(tensor) and is_view_of(state.get(key), tensor)
        }

    def prepares_alone(self) -> bool:
        return not Names(self.obj).has_fsdp1

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        self._plan(saved, restoring)

    def _plan(self, saved: Any, restoring: Restoring) -> Load:
        load = Load(self.path, self.obj, saved, self._frozen_keys, restoring)
        load.plan()
        if self.path in restoring.notes:
            parameters = load.names.parameters()
            check_base(self.path, parameters, load.saved, restoring)
            if not restoring.weights_only:
                plan_flags(self.path, parameters, restoring)
                plan_numbers(self.path, load.names, restoring)
                plan_generators(self.path, load.names, restoring)
                self._as_tracked(load.names).unlisted.plan(self.path, load.names, restoring)
        return load


class TrackedTrainable(TrackedModule):
    def __init__(self, path: str, trainable: Any) -> None:
        super().__init__(path, trainable._model)
        if trainable._base is None:
            trainable._base = Base()
        self._base: Base = trainable._base

    def _frozen_keys(self, names: Names) -> set[str]:
        return set(self._base.among(names.parameters()))

    def frozen_bytes(self) -> int:
        return 0

    def start_watching(self) -> None:
        super().start_watching()
        self._base.watch(Names(self.obj).parameters())

    def _leave_out(
        self, state: dict[str, Any], parameters: dict[str, Any], capturing: Capturing
    ) -> dict[str, Any]:
        base = self._base.capture(self.path, parameters, capturing)
        for key in base:
            state.pop(key, None)
        return {"partial": True, "base": base}

    def prepare(self, saved: Any, restoring: Restoring) -> None:
        load = self._plan(saved, restoring)
        if restoring.notes.get(self.path, {}).get("partial"):
            keep_saving = functools.partial(self._base.saved.update, load.offered)
            restoring.changes.append(Change(self.path, keep_saving, None))
