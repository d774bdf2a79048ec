"""Moves the files of one checkpoint, with the other ranks if there are any. See `orders`."""

import contextlib
import dataclasses
import itertools
import threading
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Set
from pathlib import Path

from waypost import _core
from waypost._errors import some
from waypost._mirror.bucket import Bucket, Listing
from waypost._mirror.fingerprints import Fingerprint
from waypost._mirror.orders import (
    BEAT_S,
    PULSE,
    Board,
    Order,
    Pulse,
    Report,
    order_for,
    pause_s,
    report_of,
)

_REST_S = 900  # A rank that failed where rank 0 did not gets no order for this long.
_GRACE_S = 4 * BEAT_S


class Dispatcher:
    """Is for one thread at a time, but for `enlist` and `dismiss`. Raises `OSError`."""

    def __init__(self, folder: Path, bucket: Bucket) -> None:
        self._folder, self._bucket = folder, bucket
        self._board: Board
        self._ranks: list[int] = []  # Those that have a mover.
        self._numbers = itertools.count(1)
        self._resting: dict[int, float] = {}  # Until when.
        self._silent: dict[int, Report] = {}  # The last report of each rank that fell silent.
        self._warned: set[int] = set()
        self._given: dict[int, set[str]] = defaultdict(set)  # Uploads that may have left parts.
        self._dismissed = threading.Event()
        self._thread: threading.Thread | None = None

    def enlist(self, board: Board, ranks: Iterable[int], is_busy: Callable[[], bool]) -> None:
        """From now on the movers of these ranks take their shares. Call `dismiss` in the end."""
        self._board = board
        self._ranks = list(ranks)

        def beat() -> None:
            with contextlib.suppress(ConnectionError):
                for count in itertools.count():
                    board.post({PULSE: Pulse(count, is_busy())})
                    if self._dismissed.wait(BEAT_S):
                        return

        thread = threading.Thread(target=beat, name="waypost pulse", daemon=True)
        with contextlib.suppress(RuntimeError):  # Some versions of Python start none at the exit.
            thread.start()
            self._thread = thread

    def dismiss(self) -> None:
        """Lets the movers go. Rank 0 then moves everything itself."""
        ranks, self._ranks = self._ranks, []
        self._dismissed.set()
        if self._thread is not None:
            self._thread.join(_GRACE_S)
        if not ranks:
            return
        with contextlib.suppress(ConnectionError):
            self._board.post({PULSE: Pulse(-1, is_busy=False, is_over=True)})
            began_s = time.monotonic()  # The board may end with this process, so let them read it.
            while self._present(ranks) and (waited_s := time.monotonic() - began_s) < _GRACE_S:
                time.sleep(pause_s(waited_s))

    def upload(self, transfer: _core.Transfer, listing: Listing) -> None:
        """The transfer's marker must be in the mirror. The key that holds the record goes last."""
        *members, anchor = transfer.keys

        def put(key: str) -> None:
            self._bucket.put(self._folder / key, key, listing.get(key))

        def order(rank: int, keys: list[str]) -> Order:
            self._given[rank].update(keys)
            landmark = (transfer.marker_key, Fingerprint.of(transfer.marker))
            return Order(landmark, uploads={key: listing.get(key) for key in keys})

        def has_arrived(rank: int, key: str) -> bool:
            return self._bucket.holds(key, Fingerprint.of(self._folder / key))

        self._share_out(members, put, order, has_arrived)
        put(anchor)

    def download(self, transfer: _core.Transfer, listing: Listing, folder: Path) -> None:
        """Fills `folder`, which must lie in the run's. A key that is not listed is left out."""
        *members, anchor = keys = transfer.keys
        for parent in {(folder / key).parent for key in keys}:
            parent.mkdir(parents=True, exist_ok=True)

        def get(key: str) -> None:
            self._bucket.get(key, folder / key)

        def draft(rank: int, key: str) -> Path:
            """A rank that has been given up may still write, so it gets a file of its own."""
            return folder / f".{rank}-{Path(key).name}"

        def order(rank: int, keys: list[str]) -> Order:
            drafts = {key: draft(rank, key).relative_to(self._folder) for key in keys}
            return Order((anchor, Fingerprint.of(folder / anchor)), downloads=drafts)

        def has_arrived(rank: int, key: str) -> bool:
            _core.revalidate(draft(rank, key))
            try:
                if draft(rank, key).stat().st_size != listing[key][0]:
                    return False
                draft(rank, key).rename(folder / key)
            except OSError:
                return False
            return True

        if anchor in listing:  # Without its record, the rest is no checkpoint.
            get(anchor)
            self._share_out([key for key in members if key in listing], get, order, has_arrived)

    def clear_up_parts(self, wanted: Set[str] = frozenset()) -> None:
        """Is `Bucket.clear_up_parts`, on every rank that has uploaded something."""
        ranks = self._present(rank for rank, keys in self._given.items() if keys - wanted)
        for rank in ranks:
            self._given[rank] &= wanted
        orders = {rank: Order(keep_parts=frozenset(self._given[rank])) for rank in ranks}
        self._run(orders, lambda: self._bucket.clear_up_parts(wanted))

    def _share_out(
        self,
        keys: list[str],
        move: Callable[[str], None],
        order: Callable[[int, list[str]], Order],
        has_arrived: Callable[[int, str], bool],
    ) -> None:
        now_s = time.monotonic()
        rested = (rank for rank in self._ranks if self._resting.get(rank, now_s) <= now_s)
        shares = _deal(keys, [0, *self._present(rested)] if keys else [0])
        own = shares.pop(0, [])

        def move_own() -> None:
            for key in own:
                move(key)

        problems = self._run({rank: order(rank, each) for rank, each in shares.items()}, move_own)
        for rank, share in shares.items():
            for key in share:
                if rank in problems or not has_arrived(rank, key):
                    move(key)
                    problems.setdefault(rank, "rank 0 does not see the file that it moved")
        # Rank 0 has succeeded, so the fault lies with these ranks and not with the mirror.
        self._blame({rank: problem for rank, problem in problems.items() if problem is not None})

    def _blame(self, problems: Mapping[int, str]) -> None:
        self._resting.update(dict.fromkeys(problems, time.monotonic() + _REST_S))
        if new := sorted(problems.keys() - self._warned):
            self._warned.update(new)
            _core.queue_warning(
                f"rank 0 moved the files of {some(new, 'rank {}'.format)} to or from the mirror "
                f"{self._bucket.url!r}, which is slower. Nothing is lost. See that each rank is "
                f"running and can reach the mirror. The cause on rank {new[0]}: {problems[new[0]]}"
            )

    def _reports(self, ranks: list[int]) -> dict[int, Report]:
        """Without the board, every mover counts as having left."""
        try:
            reports = self._board.read(list(map(report_of, ranks))) if ranks else []
        except ConnectionError:
            self._ranks = []
            return dict.fromkeys(ranks, Report(0, 0, has_left=True))
        return {rank: each or Report(-1, 0) for rank, each in zip(ranks, reports, strict=True)}

    def _present(self, ranks: Iterable[int]) -> list[int]:
        """Those that have not left, and have not been silent since they were last waited for."""
        return [
            rank
            for rank, report in self._reports(list(ranks)).items()
            if not report.has_left and report != self._silent.get(rank)
        ]

    def _post(self, orders: Mapping[int, Order]) -> int:
        number = next(self._numbers)
        notes = {
            order_for(rank): dataclasses.replace(order, number=number)
            for rank, order in orders.items()
        }
        if notes:
            with contextlib.suppress(ConnectionError):  # The next look at the reports notices.
                self._board.post(notes)
        return number

    def _run(
        self, orders: Mapping[int, Order], own_work: Callable[[], None]
    ) -> dict[int, str | None]:
        """Returns the ranks that have not done their order: why not, or None if they have left."""
        number = self._post(orders)
        waiting = set(orders)
        try:
            try:
                own_work()
            except OSError:
                self._await(number, waiting)  # The next try would clear up what they are sending.
                raise
            return self._await(number, waiting)
        finally:
            self._post(dict.fromkeys(waiting, Order()))

    def _await(self, number: int, waiting: set[int]) -> dict[int, str | None]:
        """Takes each rank out of `waiting` once it is no longer at work."""
        problems: dict[int, str | None] = {}
        heard: dict[int, tuple[Report, float]] = {}
        began_s = time.monotonic()
        while waiting:
            now_s = time.monotonic()
            for rank, report in self._reports(sorted(waiting)).items():
                if rank not in heard or heard[rank][0] != report:
                    heard[rank] = (report, now_s)
                if report.finished == number:
                    if report.problem is not None:
                        problems[rank] = report.problem
                elif report.has_left:
                    problems[rank] = None
                elif now_s - heard[rank][1] > self._board.silence_s:
                    problems[rank] = f"it gave no sign of life for {self._board.silence_s:g} s"
                    self._silent[rank] = report
                    self._post({rank: Order()})
                else:
                    continue
                waiting.remove(rank)
            if waiting:
                time.sleep(pause_s(now_s - began_s))
        return problems


def _deal(keys: list[str], ranks: list[int]) -> dict[int, list[str]]:
    """Gives each rank its own file, and shares out those of absent ranks. Rank 0 has the rest."""
    writers = {_core.dcp_member_name(rank): rank for rank in range(len(keys))}
    shares: dict[int, list[str]] = {rank: [] for rank in ranks}
    orphans: list[str] = []
    for key in keys:
        shares.get(writers.get(Path(key).name, 0), orphans).append(key)
    loads = Counter(
        {rank: sum(Path(key).name in writers for key in shares[rank]) for rank in ranks}
    )
    for key in orphans:
        rank = min(ranks, key=loads.__getitem__)
        shares[rank].append(key)
        loads[rank] += 1
    return {rank: share for rank, share in shares.items() if share}
