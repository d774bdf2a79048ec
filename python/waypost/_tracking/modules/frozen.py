"""Which parameters `Trainable` leaves out, and how a resume knows that they are the same.

The base is the parameters that have been frozen, and have kept their values, since the model was
tracked. One that moves, as an averaged teacher does, leaves the base and is saved from then on.
The notes hold a fingerprint of each that is left. See `fingerprints.py` for samples and totals.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from waypost._errors import some
from waypost._tracking.base import Capturing, Restoring
from waypost._tracking.modules.fingerprints import readable, samples, totals
from waypost._tracking.modules.unlisted import world_size
from waypost._tracking.selection import covering


@dataclass
class _Seen:
    form: tuple[Any, Any]  # The dtype and the shape.
    version: int  # torch's count of writes, which misses those through `.data`.
    sample: int
    total: int


def _version(parameter: Any) -> int:
    return 0 if parameter.is_inference() else int(parameter._version)


def _is_sharded(parameter: Any) -> bool:
    return hasattr(parameter, "device_mesh") or hasattr(parameter, "_fsdp_flattened")


def _readable(parameters: Mapping[str, Any]) -> dict[str, Any]:
    return {key: one for key, each in parameters.items() if (one := readable(each)) is not None}


def _look_at(parameters: Mapping[str, Any]) -> dict[str, _Seen]:
    tensors = _readable(parameters)
    sampled, summed = samples(tensors), totals(tensors)
    return {
        key: _Seen((each.dtype, each.shape), _version(parameters[key]), sampled[key], summed[key])
        for key, each in tensors.items()
    }


def _fingerprint(parameter: Any, seen: _Seen) -> list[str]:
    """How the parameter is sharded, and its values. Only like shards can be compared."""
    layout = f"{world_size()}:{[*seen.form[1]]}" if _is_sharded(parameter) else ""
    return [layout, f"{seen.sample:x}:{seen.total % 2**64:x}"]


class Base:
    """The frozen parameters of one model, by their bare names."""

    def __init__(self) -> None:
        self.saved: set[str] = set()  # These have left the base, for good.
        self._seen: dict[str, _Seen] = {}
        # These are as at `track`, which is what the next start will have when it resumes.
        self._fingerprints: dict[str, list[str]] = {}

    def among(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        self.saved.update([key for key, each in parameters.items() if each.requires_grad])
        return {key: each for key, each in parameters.items() if key not in self.saved}

    def watch(self, parameters: Mapping[str, Any]) -> None:
        """Starts to watch the frozen parameters that are new. That reads each of them once."""
        frozen = self.among(parameters)
        self._remember({key: each for key, each in frozen.items() if key not in self._seen})

    def _remember(self, frozen: Mapping[str, Any]) -> None:
        for key, seen in _look_at(frozen).items():
            self._seen[key] = seen
            self._fingerprints.setdefault(key, _fingerprint(frozen[key], seen))

    def _moved(self, frozen: Mapping[str, Any]) -> list[str]:
        tensors, seen = _readable(frozen), self._seen
        # Converting or sharding a model is part of building it, which the next start repeats.
        rebuilt = {
            key: frozen[key]
            for key, each in tensors.items()
            if key not in seen or seen[key].form != (each.dtype, each.shape)
        }
        self._remember(rebuilt)
        moved = [key for key, sample in samples(tensors).items() if sample != seen[key].sample]
        written = {
            key: each for key, each in tensors.items() if _version(frozen[key]) != seen[key].version
        }
        for key, total in totals({key: written[key] for key in written.keys() - moved}).items():
            seen[key].version = _version(frozen[key])
            if total != seen[key].total:
                moved.append(key)
        return moved

    def capture(
        self, path: str, parameters: Mapping[str, Any], capturing: Capturing
    ) -> dict[str, list[str] | None]:
        """Returns the names that this save leaves out, each with its fingerprint if it has one."""
        frozen = self.among(parameters)
        moved = self._moved(frozen)
        # All ranks must save the same shards, and each sees only whether its own has moved.
        if sharded := [key for key in moved if _is_sharded(frozen[key])]:
            capturing.warn(
                path,
                "frozen",
                f"the frozen {some(sharded)} of {path!r} changed, but Trainable leaves it out, "
                "so a resume would not be exact. Track the model itself, without Trainable",
            )
        self.saved.update(set(moved).difference(sharded))
        return {key: self._fingerprints.get(key) for key in frozen if key not in self.saved}


def check_base(
    path: str, parameters: Mapping[str, Any], loaded: Collection[str], restoring: Restoring
) -> None:
    """Warns if a parameter that the file leaves out is not as it was in the job that saved it."""
    noted = restoring.notes.get(path, {}).get("base", {})
    selection, is_divided = restoring.selection, restoring.selection.is_divided(path)
    compared = {
        key: parameters[key]
        for key, fingerprint in noted.items()
        if fingerprint and key in parameters and key not in loaded
        if not is_divided or selection.wants(f"{path}.{key}")
    }
    other = []
    for key, seen in _look_at(compared).items():
        layout, values = _fingerprint(compared[key], seen)
        if layout == noted[key][0] and values != noted[key][1]:
            other.append(key)
    if other:
        skip = selection.skip_argument(f"{path}.{each}" for each in covering(other, loaded))
        restoring.warnings.append(
            f"the resume of {path!r} is not exact: the frozen {some(other)} is not in the file, "
            "and had other values when that was saved. Load the same frozen weights before "
            f"track(), or pass {skip} if the change is meant"
        )
