"""Says where in a save NaN means that training has diverged, and whether most of it is frozen."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from waypost._templates.nodes import is_own_template
from waypost._tracking.base import Capturing, is_tensor
from waypost._tracking.inner import stored_optimizers
from waypost._tracking.inventory import Inventory, may_hide_state

# Only a torch module says which of its tensors are parameters. Elsewhere the usual names must do.
_USUAL_NAMES = ("model", "params", "opt_state")
_LEAST_FROZEN_BYTES = 1_000_000
_LEAST_FROZEN_SHARE = 0.6


def joined(paths: Iterable[str]) -> bytes:
    """The form in which the core takes paths."""
    return "\0".join(paths).encode(errors="surrogatepass")


def _under_usual_names(name: str, state: Any) -> Iterator[str]:
    if name in _USUAL_NAMES:
        yield name
    elif isinstance(state, Mapping):
        yield from (f"{name}.{key}" for key in _USUAL_NAMES if key in state)


def trained_paths(inventory: Inventory, entries: Mapping[str, Any], capturing: Capturing) -> bytes:
    """`entries` are the tracked objects' states, and `capturing` has the modules' parameters."""
    paths = capturing.trained
    for each in inventory.everything:
        if may_hide_state(each):
            paths += [f"{path}.state" for path, _ in stored_optimizers(each.path, each.obj)]
        elif is_tensor(each.obj) and each.obj.requires_grad and each.obj.is_leaf:
            paths.append(each.path)
    with_modules = {each.path.partition(".")[0] for each in inventory.modules}
    for name in entries.keys() - with_modules:
        paths += _under_usual_names(name, entries[name])
    # A JAX job may call its weights anything. Failing a usual name, they are its matrices.
    if all(path.endswith("opt_state") for path in paths):
        for each in inventory.everything:
            if is_own_template(each.obj):
                paths += each.matrix_paths()
    return joined(paths)


def frozen_weights_hint(inventory: Inventory) -> str | None:
    frozen = {each.path: each.frozen_bytes() for each in inventory.modules}
    if sum(frozen.values()) < _LEAST_FROZEN_BYTES:
        return None
    total = sum(each.size_bytes() for each in inventory.everything)
    if sum(frozen.values()) < _LEAST_FROZEN_SHARE * total:
        return None
    return (
        f"{sum(frozen.values()) / total:.0%} of each save is frozen weights, most of them in "
        f"{max(frozen, key=frozen.__getitem__)!r}. To leave them out, track that model as "
        "waypost.Trainable(model)"
    )
