"""Carries out what the core decides for a mirror. For one thread at a time."""

import contextlib
import errno
import functools
import shutil
from collections.abc import Iterator
from pathlib import Path

from waypost import _core
from waypost._errors import Error, UsageError
from waypost._mirror.bucket import Bucket, Listing
from waypost._mirror.dispatcher import Dispatcher
from waypost._mirror.reading import read_folder
from waypost._mirror.uploads import INCOMING

_PROBE = ".waypost/mirror"


class Transfers:
    def __init__(self, folder: Path, bucket: Bucket, dispatcher: Dispatcher) -> None:
        self._folder = folder
        self._bucket = bucket
        self._dispatcher = dispatcher
        self._plan = _core.Mirror(folder, str(bucket.url))
        self._listing: Listing = {}
        self._has_sent = False
        self.names: list[str] = []  # Taken in the mirror, when it was last seen.

    def serve(self, engine: _core.Engine) -> None:
        """Nothing is moved once the path leads to another folder than the one `engine` opened."""
        self._plan.serve(engine)

    def _look(self) -> None:
        try:
            self._listing = read_folder(self._bucket, self._plan.files(), self._plan.scan)
        except FileNotFoundError:
            self._listing = {}
        if not self._listing:
            # A wrong bucket looks the same as an empty mirror, until something is written to it.
            self._bucket.write(_PROBE, b"")
            self._listing = read_folder(self._bucket, self._plan.files(), self._plan.scan)
        self.names = self._plan.names()

    @functools.cached_property
    def _view(self) -> _core.View:
        """One view serves all uploads, since a new one would read the whole journal."""
        return _core.View.open(self._folder)

    def _has_checkpoints(self) -> bool:
        return self._view.latest() is not None

    def missing(self) -> list[str]:
        """What the rules keep, and the mirror lacked when it was last seen.

        Without a pin or a late metric, the next machine would retire what it protects.
        """
        if transfers := self._plan.missing():
            return [transfer.name for transfer in transfers]
        pins = [key for key, _ in self._plan.chores()[0] if key.endswith(".pinned")]
        return pins + [f"the late metrics of step {step}" for step in self._plan.unreported()]

    def send(self) -> None:
        """Brings the mirror up to date with the folder, newest first."""
        if not self._has_checkpoints():
            return
        try:
            self._send()
        except OSError:
            self._bucket.disconnect()
            raise

    def _send(self) -> None:
        self._look()
        if not self._plan.reconcile(resuming=False):
            return
        self._do_chores()
        blocked = []
        transfers = self._plan.missing()
        self._dispatcher.clear_up_parts({key for transfer in transfers for key in transfer.keys})
        for transfer in transfers:
            if transfer.blocked:
                blocked.append(transfer.name)
            elif self._upload(transfer):
                self._has_sent = True
                self._retire()
        self._dispatcher.clear_up_parts()
        if self._has_sent:  # Opening a run deletes nothing, here as in the folder.
            self._retire()
        if blocked:
            reason = f"something else is named {blocked[0]!r} there, and is never overwritten"
            raise OSError(errno.EEXIST, reason, str(self._bucket.url))

    def _do_chores(self) -> None:
        writes, removals = self._plan.chores()
        unfinished = [key for key in self._listing if key.startswith(INCOMING)]
        for key in unfinished:  # First, since they may have left no room for the writes.
            self._bucket.remove(key)
        for key, data in writes:
            self._bucket.write(key, data)
        for key in removals:
            self._bucket.remove(key)
        if writes or removals or unfinished:
            self._look()
        if any(key.endswith((".pinned", ".unpinned")) for key, _ in writes):
            self._plan.reconcile(resuming=False)  # Notes which unpins the mirror now has.

    def _upload(self, transfer: _core.Transfer) -> bool:
        try:
            hold = self._view.hold(self._folder / transfer.name)
        except UsageError:
            return False  # Retired meanwhile.
        try:
            if hold.checkpoint().commit != transfer.commit or not self._plan.is_fit_to_send(
                transfer
            ):
                return False
            with self._marked(transfer):
                self._dispatcher.upload(transfer, self._listing)
        finally:
            hold.release()
        self._look()
        if not self._plan.confirm(transfer):
            reason = f"{transfer.name!r} was uploaded, but does not read back"
            raise OSError(errno.EIO, reason, str(self._bucket.url))
        return True

    @contextlib.contextmanager
    def _marked(self, transfer: _core.Transfer) -> Iterator[None]:
        """After a failure the marker stays, so that members without a record can be cleared up."""
        if transfer.marker_key:
            self._bucket.write(transfer.marker_key, transfer.marker)
        yield
        if transfer.marker_key:
            self._bucket.remove(transfer.marker_key)

    def _retire(self) -> None:
        if not self._plan.reconcile(resuming=False):
            return
        self._do_chores()  # Pins and late metrics may have come during the upload.
        unwanted, unverified = self._plan.retirement()
        while unverified is not None:
            with self._downloaded(unverified) as download:
                if problem := self._plan.check(unverified, download):
                    _core.queue_warning(
                        f"{unverified.name!r} in the mirror {self._bucket.url!r} is damaged: "
                        f"{problem}. It no longer counts"
                    )
            unwanted, unverified = self._plan.retirement()
        for transfer in unwanted:
            with self._marked(transfer):
                for key in reversed(transfer.keys):
                    self._bucket.remove(key)
        if unwanted:
            self._look()
        for transfer in self._plan.to_replace_by_slim():
            if self._upload(transfer):
                self._do_chores()  # A folder's old members are now leftovers.

    @contextlib.contextmanager
    def _downloaded(self, transfer: _core.Transfer) -> Iterator[Path]:
        download = self._plan.new_download_folder()
        try:
            # A member that is gone is damage, for `check` to name.
            self._dispatcher.download(transfer, self._listing, download)
            yield download
        finally:
            shutil.rmtree(download, ignore_errors=True)

    def fetch(self, source: "_core.Which | int | Path") -> None:
        """Sees to it that the folder has the first sound checkpoint that `source` means."""
        try:
            self._look()
        except OSError as error:
            if not self._has_checkpoints():
                reason = (
                    "cannot tell whether the mirror holds a run to resume, so none is started: "
                    f"{error.strerror}. Check the URL, the credentials and the network"
                )
                raise OSError(error.errno, reason, error.filename) from None
            _core.queue_warning(f"resuming without the mirror, which may be ahead: {error}")
            return
        self._plan.reconcile(resuming=True)
        if self._fetch(source) and self._plan.has_best():
            try:
                self._fetch(_core.Which.BEST)  # For `best` and `is_best` to go on as they would.
            except (OSError, Error) as error:
                _core.queue_warning(f"the best checkpoint is only in the mirror: {error}")

    def _fetch(self, source: "_core.Which | int | Path") -> bool:
        fetched = False
        while (transfer := self._plan.to_fetch(source)) is not None:
            with self._downloaded(transfer) as download:
                if self._plan.check(transfer, download) is None:
                    self._plan.adopt(transfer, download)
                    fetched = True
        return fetched
