"""A run that every rank of a torch.distributed job saves together.

Each checkpoint is a folder that stock `torch.distributed.checkpoint.load` opens.
"""

from importlib.util import find_spec

if find_spec("torch") is None:
    raise ImportError("waypost.distributed needs torch: pip install 'waypost[distributed]'")

from waypost import _public
from waypost.distributed._run import Run

__all__ = ["Run"]

_public.publish(__name__)
