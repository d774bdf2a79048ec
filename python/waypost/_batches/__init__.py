"""The batches of all epochs of a `DataLoader`, from any position on.

The user's loader is never iterated. It only says what to load and how, and a private loader does
the work, with every random draw seeded from the position. Importing this package needs no torch.
"""

from waypost._batches.batches import Batches

__all__ = ["Batches"]
