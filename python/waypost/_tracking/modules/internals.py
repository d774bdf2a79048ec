"""The private attributes of torch's modules and state dicts that several files need."""

import operator
from typing import Any

# These are the module's own tables, without its children's. The public iterators leave out the
# entries that are None, and are too slow to call for every module at every save.
parameter_table = operator.attrgetter("_parameters")
buffer_table = operator.attrgetter("_buffers")
state_dict_hooks = operator.attrgetter("_state_dict_hooks")


def versions_of(state: object) -> Any:
    """What a state dict notes of each module's version, by the module's name, or None."""
    return getattr(state, "_metadata", None)


def set_versions(state: Any, versions: Any) -> None:
    state._metadata = versions
