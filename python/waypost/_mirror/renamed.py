"""Version 0.1 cut a mirror's name short at "::". This tells of a run that it left there."""

import re

from waypost import _core
from waypost._errors import Error
from waypost._mirror.reading import FreshView
from waypost._mirror.store import links_in
from waypost._urls import Url

# In a password or an IPv6 address, "::" is no part of a name, and cutting there names another host.
_IN_ADDRESS = re.compile(r"\w+://(?:[^/]*::[^/]*@|(?:[^/]*@)?\[[^/]*::)")


def warn_of_run_under_old_name(url: Url) -> None:
    """Call it if the mirror is empty. That run may be another's, so it is never resumed unasked."""
    start, found, _ = url.whole.partition("::")
    if not found or len(links_in(url.whole)) > 1 or _IN_ADDRESS.match(url.whole):
        return
    old = Url(start)
    try:
        latest = FreshView(old).latest()
    except (OSError, Error):
        return
    if latest is not None:
        _core.queue_warning(
            f"the mirror {url!r} is empty, but {old!r} holds a run up to step {latest.step}. "
            "Waypost 0.1 cut a mirror's name short at '::', and so stored this one there. If that "
            f"run is this job's, go on from it with mirror={old!r}, in an empty folder"
        )
