"""The cell for a value that a loop rebinds."""

from typing import Generic, TypeVar, final

_T = TypeVar("_T")


@final
class Ref(Generic[_T]):
    """Lets a run track what the loop rebinds, such as a counter or a JAX tree.

    A save stores the leaves of `value` by their key paths, and pickles no class. A resume assigns
    a new `value`, for which the live one is the template of structure, types and sharding.

    Attributes:
        value: Read it after `resume`, and assign it before `save`.
    """

    # A misspelled assignment fails, so that it cannot leave a stale value to be saved.
    __slots__ = ("__weakref__", "value")

    def __init__(self, value: _T) -> None:
        self.value = value

    def __repr__(self) -> str:
        return f"Ref({self.value!r})"
