"""The shared store, across the nodes of a Ray cluster."""

try:
    import ray as _ray  # noqa: F401
except ModuleNotFoundError as error:
    if error.name != "ray":
        raise
    raise ModuleNotFoundError(
        "waypost.ray needs Ray; install it with: pip install 'waypost[ray]'", name="ray"
    ) from error

from waypost import _public
from waypost.ray._store import SharedStore

__all__ = ["SharedStore"]

_public.publish(__name__)
