"""Takes a resume through the steps that `reading.py` lists, and remembers one that broke off.

Objects are mixed if a streamed resume has written to them and then failed.
"""

import contextlib
import gc
from collections.abc import Callable, Iterator

from waypost._errors import Error, MismatchError, UsageError, some, warn
from waypost._tracking.reading import Reading

_MIXED = "the tracked objects are now mixed, partly restored and partly not"


class MixedObjects:
    def __init__(self) -> None:
        self._names: set[str] = set()

    def require_none(self) -> None:
        if self._names:
            raise UsageError(
                f"a resume failed half-way, so {some(sorted(self._names))} is partly restored and "
                "partly not. Call resume() again, or start the job again"
            )

    def resume(self, attempt: Callable[[Reading], list[str]], reading: Reading) -> list[str]:
        """`attempt` plans and applies the resume, and returns its warnings."""
        with contextlib.closing(reading):
            warnings = attempt(reading)
            while reading.is_streamed:
                gc.collect()  # A plan refers to itself, and holds what was read for it.
                with self._mixing(reading.names):
                    warnings = attempt(reading)
                    if not reading.must_repeat():
                        break
        self._names -= reading.names
        return warnings

    @contextlib.contextmanager
    def _mixing(self, names: set[str]) -> Iterator[None]:
        self._names |= names
        remedy = "Nothing can be saved until resume() has succeeded"
        try:
            yield
        except Exception as error:
            if _MIXED in str(error):  # Another rank has failed, and has said so.
                raise
            cause = str(error).removesuffix(". Nothing was changed")
            # It is never a DamagedError, at which a resume would go on to an older checkpoint.
            kind = MismatchError if isinstance(error, MismatchError) else Error
            raise kind(f"{cause}. The resume was streamed, so {_MIXED}. {remedy}") from error
        except BaseException:
            warn(f"a streamed resume was interrupted, so {_MIXED}. {remedy}")
            raise
