"""The writer of a run, on every rank of a job."""

import contextlib
import dataclasses
import functools
import socket
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

from waypost import _core
from waypost._arguments import PathLike, to_list, to_metrics, to_timeout
from waypost._checkpoint import Checkpoint, Selector, from_native, to_selector
from waypost._codec.encode import encoded
from waypost._devices.staging import DeviceTensors
from waypost._errors import DamagedError, Error, UsageError, relaying, some, warn
from waypost._files import open_loader
from waypost._pending import Pending, to_pending
from waypost._runs.cost import Schedule
from waypost._runs.overlap import Overlap, finish_copies
from waypost._runs.rules import Rule
from waypost._runs.run import Run as _LocalRun
from waypost._tracking import ResumeOptions
from waypost._trees import dotted
from waypost._urls import Url
from waypost.distributed._comparing import Comparer, Summary, find_differing, needs_details
from waypost.distributed._flat import Captured
from waypost.distributed._planning import LOCAL_ADVICE, Offer, Planner, refuse_nested_shards
from waypost.distributed._ranks import Ranks
from waypost.distributed._tracker import RANKS, RankTracker

_RESUME = "resume()"


def _to_seconds(timeout: float | timedelta) -> float:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else to_timeout(timeout)
    if seconds is None or not 0 < seconds < 1e9:
        raise UsageError(f"timeout must be a positive, finite time, not {timeout!r}")
    return seconds


@dataclasses.dataclass(frozen=True)
class _Resumed:
    """What rank 0 sends the other ranks at the end of a resume."""

    checkpoint: Checkpoint | None
    position: str
    warnings: list[str]


class Run(_LocalRun):
    """A `waypost.Run` for every rank to open, on one folder that they all see.

    Opening, `due`, `save`, `resume` and `close` are collective: every rank calls them, in the same
    order, and what fails on one is raised on all. Any rank may use the other members alone.

    `track` takes objects that are the same on every rank, or sharded as DTensors. They are stored
    once, and resume on any number of ranks. Values in which the ranks differ are stored for each.
    A loader and an FSDP1 optimizer count as local; see `track_local`.

    `save` copies this rank's share. Rank 0's `metrics`, `state` and `pin` are the ones stored;
    DTensors in `state` are stored whole. On every rank, a save is acknowledged only once all
    shares are durable.

    Args:
        group: The ranks that take part. By default all, or this process if there is no group.
        timeout: How long to wait for another rank, in seconds or as a `timedelta`. A longer wait
            raises a `TimeoutError` that names the rank.
        filename: The name of each checkpoint's folder.
        max_staging_bytes: For each rank. By default there is room for one copy of its share.
        mirror: Each rank uploads and fetches its own file, as rank 0 directs.
        config: Rank 0's is stored and compared.

    The other arguments are those of `waypost.Run`.
    """

    _tracker: RankTracker

    @relaying
    def __init__(
        self,
        path: PathLike,
        *,
        group: Any = None,
        timeout: float | timedelta = 600,
        keep: Rule | Iterable[Rule] | None = None,
        every: Schedule = None,
        filename: str = "step-{step:08d}",
        stop_on: int | Iterable[int] = (),
        overlap: bool = False,
        max_staging_bytes: int | None = None,
        mirror: PathLike | None = None,
        config: Any = None,
    ) -> None:
        ranks = self._ranks = Ranks(group, _to_seconds(timeout))
        self._is_writer = ranks.rank == 0
        self._mover = None
        mirror = None if _core.is_drilled() else mirror
        intervals, open_alone = to_list(every), super().__init__

        def open_engine() -> None:
            open_alone(
                path,
                keep=keep,
                every=intervals,
                filename=filename,
                stop_on=stop_on,
                max_staging_bytes=max_staging_bytes,
                mirror=mirror if ranks.rank == 0 else None,
                config=config,
            )
            self._rank = _core.Rank(self._engine, ranks.rank, ranks.size, ranks.timeout_s)

        def invite() -> tuple[str, bool] | None:
            if ranks.rank > 0:
                return None
            open_engine()
            return self._rank.invite(), mirror is not None

        def join() -> tuple[Any, str, bool]:
            # NFS would remember it if this rank looked before the folder is made.
            if ranks.rank > 0:
                open_engine()
            self._rank.join(invitation)
            return (intervals, self._stop_on), socket.gethostname(), mirror is not None

        def compare(joined: list[tuple[Any, str, bool]]) -> list[tuple[int, list[int]]]:
            for rank, (schedule, _, _) in enumerate(joined):
                if schedule != joined[0][0]:
                    raise UsageError(f"rank {rank} has another every= or stop_on= than rank 0")
            ranks_by_host = Counter(host for _, host, _ in joined)
            movers = [rank for rank, (_, _, is_given) in enumerate(joined) if rank and is_given]
            return [(ranks_by_host[host], movers) for _, host, _ in joined]

        try:
            invitation, self._is_mirrored = ranks.agree("Run()", invite)
            ranks_here, movers = ranks.agree("Run()", join, compare)
            if self._mirror is not None and movers:
                self._mirror.enlist(ranks.board(), movers)
            elif self._is_mirrored and mirror is not None and ranks.rank > 0:
                from waypost._mirror import Mover

                self._mover = Mover(self.path, mirror, ranks.board(), ranks.rank)
        except BaseException:
            if hasattr(self, "_tracker"):
                super().close()
            raise

        def of_all_ranks(ours: set[str]) -> set[str]:
            def unite(sets: list[set[str]]) -> list[set[str]]:
                return [set().union(*sets)] * len(sets)

            return set(ranks.agree(_RESUME, lambda: ours, unite))

        self._tracker = RankTracker(ranks.rank, ranks.size, ranks_here, of_all_ranks)
        self._overlap = Overlap(self, self._tracker, self._engine) if overlap else None
        self._planner = Planner(ranks.rank, ranks.size)
        self._comparer = Comparer()
        ranks.warn_of_fatal_signals(self._stop_on)
        # By steps alone, the ranks reach one answer without asking each other.
        self._due_differs = bool(self._stop_on) or not all(type(each) is int for each in intervals)
        self._due_was_checked = False

    def track_local(self, mapping: Mapping[str, Any] | None = None, /, **objects: Any) -> None:
        """Names objects that are this rank's own. Like the random generators, they are stored for
        each rank, and are left as they are, with a warning, if the world size has changed."""
        super().track(mapping, **objects)
        self._tracker.local.update(mapping or (), objects)

    @relaying
    def due(self, step: int, last: bool = False) -> bool:
        """Whether to save now, which is the same on every rank, and so is `stopping`.

        It is true if it is on any rank. An `Overhead` goes by the rank whose saves cost most.
        """
        if self._due_was_checked and not self._due_differs:
            return super().due(step, last)

        def combine(answers: list[tuple[bool, bool, bool]]) -> list[tuple[bool, bool]]:
            called_for, affordable, stopping = zip(*answers, strict=True)
            return [(any(called_for) or all(affordable), any(stopping))] * len(answers)

        due, is_stopping = self._ranks.agree(
            f"due({step})", lambda: (*self._reasons_to_save(step, last), self.stopping), combine
        )
        if is_stopping:
            self._rank.stop()
        self._due_was_checked = True
        return bool(due)

    def _save(
        self,
        step: int,
        metrics: Mapping[str, Any] | None,
        state: Mapping[str, Any] | None,
        pin: bool,
        wait: bool,
    ) -> Pending[Checkpoint]:
        ranks, call, devices = self._ranks, f"save({step})", DeviceTensors()
        captured: Captured
        snapshot: _core.Snapshot
        notes: str
        native: _core.PendingCheckpoint

        def capture() -> tuple[Offer | None, Summary]:
            nonlocal captured
            number, numbers = self._check_save(step, metrics, state)
            extra = {**(state or {}), "step": number, "metrics": numbers}
            captured = self._tracker.capture_share(extra)
            compared = captured.compared() if ranks.size > 1 else {}
            offer = self._planner.offer(captured)
            return offer, self._comparer.summarize(compared, captured.trained, captured.frozen)

        def plan(posted: list[tuple[Offer | None, Summary]]) -> list[tuple[Any, bool]]:
            must_compare = needs_details([summary for _, summary in posted])
            assignments = self._planner.assign([offer for offer, _ in posted])
            return [(assignment, must_compare) for assignment in assignments]

        def encode() -> bool:
            nonlocal snapshot, notes
            if unexpected and ranks.rank == 0:
                warn(
                    f"the ranks differ in {some(unexpected)}, so each rank's is saved. Any other "
                    "reader, or a resume on another number of ranks, gets rank 0's. If the ranks "
                    f"are meant to differ, {LOCAL_ADVICE}"
                )
            items = self._planner.items(captured, self._comparer.differing)
            own, notes = self._tracker.own_part(captured, self._comparer.differing)
            own_path = (RANKS, str(ranks.rank))
            items.append((dotted(own_path), own_path, own, None, None))
            # The values come first under their keys, so that a message about one can name it.
            named = {key: value for key, _, value, _, _ in items}
            outline = self._planner.outline(captured)
            snapshot = stack.enter_context(
                encoded({**named, "": (items, outline)}, devices=devices)
            )
            if ranks.rank == 0:
                refuse_nested_shards(snapshot, dotted(own_path))
            return bool(wait)

        def begin(waits: list[bool]) -> list[tuple[bytes, bool]]:
            self._avoid_mirrored_names()
            ticket = self._rank.begin(int(step), to_metrics(metrics), bool(pin))
            return [(ticket, all(waits))] * ranks.size

        def submit(ticket: bytes) -> None:
            nonlocal native
            differ = any(key not in captured.buffers for key in self._comparer.differing)
            save = functools.partial(
                self._rank.save,
                ticket,
                snapshot,
                notes,
                captured.searched,
                self._info,
                bool(wait),
                differ,
            )
            native = self._submit(save, snapshot, devices, wait)

        with self._exclusive():
            with contextlib.ExitStack() as stack:
                stack.callback(self._rank.abandon)
                try:
                    assignment, must_compare = ranks.agree(call, capture, plan)
                    self._planner.accept(assignment)
                    self._comparer.move_sample()
                    unexpected = self._compare_in_full(call, captured) if must_compare else []
                    ticket, all_wait = ranks.agree(call, encode, begin)
                    if all_wait:  # The core then reports a failure to every rank itself.
                        submit(ticket)
                    else:
                        ranks.agree(call, lambda: submit(ticket))
                except (OSError, Error) as error:
                    if ranks.end_reason is None and not isinstance(error, UsageError):
                        self._forget_failures()
                    raise
            self._update_mirror(native.done)
        return to_pending(native, from_native)

    def _compare_in_full(self, call: str, captured: Captured) -> list[str]:
        """Returns the keys in which the ranks newly differ, but for buffers, which often do."""
        compared = captured.compared()
        differing = self._ranks.agree(
            call,
            lambda: self._comparer.details(compared),
            lambda details: [find_differing(details)] * len(details),
        )
        self._comparer.accept(compared, differing)
        return [key for key in differing if key not in captured.buffers]

    def _forget_failures(self) -> None:
        """A save fails on every rank, and those that learn of it later must not raise it again."""
        with contextlib.suppress(OSError, Error):
            self._engine.wait(None)

    @relaying
    def resume(
        self,
        source: Selector = "latest",
        *,
        init: PathLike | None = None,
        only: Iterable[str] | None = None,
        skip: Iterable[str] = (),
        strict: bool = True,
        allow: Iterable[Any] = (),
    ) -> Checkpoint | None:
        """Restores every rank from the checkpoint that rank 0 chooses. See `waypost.Run.resume`.

        Damage that one rank finds moves all on to the next. `source` and `init` may also be a
        folder of stock DCP, or a single file.
        """
        ranks = self._ranks
        start: Path | Url | None
        options: ResumeOptions
        notices: list[str] = []

        def prepare() -> None:
            nonlocal start, options
            start, options = self._resume_options(init, only, skip, strict, allow)
            finish_copies()
            self._engine.drain()

        def restore(path: Path) -> None:
            try:
                loader, attempt = self._tracker.open(self.path / path)
                ranks.agree(_RESUME, lambda: attempt, _check_attempts)
                notices[:] = self._restore(loader, options)
            except Exception as error:
                ranks.raise_on_all(_RESUME, error)

        def visit(path: Path) -> str | None:
            """Ranks may see the run's folder under different paths."""
            named = Path(path.name) if path.parent == self.path else path
            try:
                restore(ranks.agree(_RESUME, lambda: named))
            except DamagedError as damage:
                return _problem_in(damage)
            return None

        def choose() -> _Resumed:
            selector = to_selector(source)
            if self._mirror is not None:
                self._mirror.fetch(selector)
            native = _core.resume_by_path(self._engine, selector, visit)
            self._update_mirror()
            checkpoint = None if native is None else from_native(native)
            if checkpoint is not None and checkpoint.path.parent == self.path:
                checkpoint = dataclasses.replace(checkpoint, path=Path(checkpoint.path.name))
            return _Resumed(checkpoint, self._rank.export_position(), _core.take_warnings())

        ranks.agree(_RESUME, prepare)
        self._due_was_checked = False
        if ranks.rank == 0:
            try:
                resumed = choose()
            except Exception as error:
                ranks.raise_on_all(_RESUME, error)
            ranks.agree(_RESUME, lambda: resumed)
        else:
            while not isinstance(resumed := ranks.agree(_RESUME), _Resumed):
                with contextlib.suppress(DamagedError):
                    restore(resumed)
            self._rank.import_position(resumed.position)
        if resumed.checkpoint is None:
            notices = self._start_afresh(start, options)
        for notice in (*resumed.warnings, *notices):
            warn(notice)
        self._tracker.raise_interruption()
        checkpoint = resumed.checkpoint
        return checkpoint and dataclasses.replace(checkpoint, path=self.path / checkpoint.path)

    def _start_afresh(self, start: Path | Url | None, options: ResumeOptions) -> list[str]:
        if start is None:
            return self._tracker.unknown_skips(options)
        try:
            if isinstance(start, Path):
                return self._tracker.initialize(self._tracker.open(start)[0], options)
            self._tracker.prepare_layouts()
            return self._tracker.initialize(open_loader(start), options)
        except Exception as error:
            self._ranks.raise_on_all(_RESUME, error)

    @relaying
    def close(self, timeout: float | None = None) -> None:
        """Waits for the saves, the other ranks and the mirror.

        After `timeout`, the run is still open. Only rank 0 raises if the mirror is behind.
        """
        with self._exclusive(to_timeout(timeout)):
            self._close_together(timeout)

    def _close_together(self, timeout: float | None) -> None:
        close_alone = self._close_alone
        if self._ranks.end_reason is not None:
            return close_alone(timeout)
        # The uploads come after the round, since they may take longer than the ranks' timeout.
        finish = self.wait if self._is_mirrored else close_alone
        is_over = True
        try:
            self._ranks.agree("close()", lambda: finish(timeout), is_last=True)
        except TimeoutError:
            is_over = timeout is None
            raise
        finally:
            if is_over:
                self._ranks.end_reason = self._ranks.end_reason or "the run is closed"
                close_alone(timeout)

    def _close_alone(self, timeout: float | None) -> None:
        timeout_s, started_s = to_timeout(timeout), time.monotonic()
        try:
            super().close(timeout)
        finally:
            if self._mover is not None:
                waited_s = time.monotonic() - started_s
                self._mover.leave(None if timeout_s is None else timeout_s - waited_s)

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:  # The others may be anywhere, so this rank does not wait for them.
            self._ranks.leave(f"it raised {error!r:.200}")
        self.close()


def _check_attempts(attempts: list[str]) -> list[None]:
    for rank, attempt in enumerate(attempts):
        if attempt != attempts[0]:
            raise UsageError(f"rank {rank} finds another checkpoint at that path than rank 0 does")
    return [None] * len(attempts)


def _problem_in(damage: DamagedError) -> str:
    """The message without the checkpoint's name and the remedy, which the core adds again."""
    rank, _, rest = str(damage).partition("cannot load ")
    return rank + rest.partition("': ")[2].partition(". Use another copy")[0] if rest else rank
