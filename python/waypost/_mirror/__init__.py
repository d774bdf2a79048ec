"""Runs and files behind URLs. Imported only when one is used, since it needs fsspec.

Python moves the bytes. What is sound, newest, wanted or to be retired is decided by the core.
"""

from importlib.util import find_spec

if find_spec("fsspec") is None:
    raise ImportError("URLs and mirrors need fsspec: pip install 'waypost[mirror]'")

from waypost._mirror.mover import Mover
from waypost._mirror.reading import FreshView, download
from waypost._mirror.uploader import Mirror

__all__ = ["FreshView", "Mirror", "Mover", "download"]
