"""How the ranks agree, in rounds, through the process group's store:

1. Each rank does its work, and posts the result or the failure as its question.
2. Rank 0 gathers the questions, decides, and posts an answer for each rank.
3. Each rank returns its answer, or all raise the same failure.

Unlike a collective, this can tell which rank is missing, leaves the group usable after a timeout,
and is the same for every backend. The messages are pickles, as in torch's own object collectives.
"""

import contextlib
import os
import pickle
import signal
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch.distributed as dist

from waypost._errors import DamagedError, Error, UsageError, own_kind, some, warn
from waypost.distributed._board import StoreBoard

_GRACE_S = 2.0  # A message that is already on its way gets this long.
_OWN_ERRORS = [each for each in Error.__subclasses__() if each.__module__ == Error.__module__]
_PORTABLE = (Error, *_OWN_ERRORS, TimeoutError, TypeError, ValueError)


@dataclass(frozen=True)
class _Failure:
    error: Exception
    rank: int | None = None  # The rank that failed, or None if the failure concerns them all.
    is_final: bool = False  # The ranks are no longer in step.


def _portable(error: Exception, prefix: str = "") -> Exception:
    """A copy of the error that any rank can unpickle."""
    if isinstance(error, OSError) and error.errno is not None:
        prefix = "" if "rank " in str(error.strerror) else prefix
        return OSError(error.errno, f"{prefix}{error.strerror}", error.filename)
    if own_kind(error) in _PORTABLE:
        return own_kind(error)(f"{prefix}{error}")
    return Error(f"{prefix}{error!r}")


def _poll(ready: Callable[[], bool], timeout_s: float) -> bool:
    """Polls, since the store's own wait would block Ctrl-C and the store's other users."""
    start_s = time.monotonic()
    while not ready():
        waited_s = time.monotonic() - start_s
        if waited_s >= timeout_s:
            return False
        time.sleep(min(max(waited_s / 20, 0.0001), 0.05))
    return True


class Ranks:
    def __init__(self, group: Any, timeout_s: float) -> None:
        self.rank, self.size, self.timeout_s = 0, 1, timeout_s
        self.agreed_error: Exception | None = None  # Every rank has raised this one.
        self.end_reason: str | None = None
        self._round = 0
        if not (dist.is_available() and dist.is_initialized()):
            if group is not None or int(os.environ.get("WORLD_SIZE", "1")) > 1:
                raise UsageError("call torch.distributed.init_process_group before opening the run")
            return
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise UsageError(f"group must be a process group that has this rank, not {group!r}")
        self.rank, self.size = dist.get_rank(group), dist.get_world_size(group)
        if self.size > 1 and "mpi" in (dist.get_backend(), dist.get_backend(group)):
            raise UsageError(
                "the ranks talk through the process group's store, and the MPI backend has none. "
                "Use 'nccl' or 'gloo' in init_process_group; under mpirun, give it the rank and "
                "the world size, and set MASTER_ADDR and MASTER_PORT"
            )
        self._store: Any = dist.distributed_c10d._get_process_group_store(group)
        # torchrun's store outlives a restart, with what the earlier ranks left in it, and its
        # machines count restarts differently. So rank 0 hands out a fresh prefix for the keys.
        self._name = os.urandom(8).hex().encode()
        self._prefix = self._name.decode() if self.rank == 0 else None

    def warn_of_fatal_signals(self, stop_on: Iterable[int]) -> None:
        """A signal that kills torchrun takes the store away before the last save."""
        if self.rank > 0 or self.size == 1 or not dist.is_torchelastic_launched():
            return
        handled = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "SIGTERM,SIGINT,SIGHUP,SIGQUIT")
        names = [each.name for each in signal.Signals if each in stop_on]
        if fatal := [name for name in names if name not in map(str.strip, handled.split(","))]:
            warn(
                f"stop_on has {some(fatal, str)}, but torchrun dies if it gets that too, and then "
                f"nothing can be saved. Start it with --signals-to-handle={handled},"
                f"{','.join(fatal)}, or use SIGTERM if your torchrun lacks that option"
            )

    def board(self) -> StoreBoard:
        """For the background threads. Call it after the first `agree`."""
        return StoreBoard(self._store, f"waypost/{self._prefix}/board/", self.timeout_s)

    def _greet(self) -> bool:
        """Asks rank 0 for the prefix. False if the time ran out."""
        welcome = f"waypost/welcome/{self.rank}"
        self._store.set(f"waypost/hello/{self.rank}", self._name)

        def is_welcomed() -> bool:
            reply = self._store.get(welcome) if self._store.check([welcome]) else b""
            if reply.startswith(self._name):
                self._prefix = reply.removeprefix(self._name).decode()
            return self._prefix is not None

        return _poll(is_welcomed, self.timeout_s)

    def _welcome(self, greeted: dict[int, bytes]) -> None:
        """Sends the prefix to each rank that has yet to ask, since a greeting may be stale."""
        for rank in self._absent():
            hello = f"waypost/hello/{rank}"
            if self._store.check([hello]) and (name := self._store.get(hello)) != greeted.get(rank):
                greeted[rank] = name
                self._store.set(f"waypost/welcome/{rank}", name + self._name)

    def _key(self, kind: str, rank: int) -> str:
        return f"waypost/{self._prefix}/{self._round}/{kind}/{rank}"

    def _absent(self) -> list[int]:
        return [
            rank for rank in range(self.size) if not self._store.check([self._key("ask", rank)])
        ]

    def agree(
        self,
        call: str,
        work: Callable[[], Any] = lambda: None,
        decide: Callable[[list[Any]], Sequence[Any]] = lambda values: [values[0]] * len(values),
        *,
        is_last: bool = False,
    ) -> Any:
        """Runs `work` on each rank and `decide` on rank 0, and returns this rank's answer.

        If either fails anywhere, every rank raises. `call` is as in "save(200)".
        """
        if self.end_reason is not None:
            raise UsageError(f"cannot go on with {call}: {self.end_reason}")
        own: Exception | None = None
        try:
            posted = work()
        except Exception as error:
            own, posted = error, _Failure(_portable(error), self.rank)
        with self._in_round(call):
            if self.rank == 0:
                answer, own = self._lead(call, posted, decide, own, is_last)
            else:
                answer = self._ask(call, posted)
        if not isinstance(answer, _Failure):
            return answer
        if answer.is_final:
            self.end_reason = f"the ranks are no longer in step, as {answer.error}"
        is_alike = own is not None and type(_portable(own)) is type(answer.error)
        if own is not None and is_alike and (answer.rank is None or own_kind(own) not in _PORTABLE):
            self.agreed_error = own
            raise own
        prefix = "" if answer.rank is None else f"on rank {answer.rank}, "
        self.agreed_error = _portable(answer.error, prefix)
        raise self.agreed_error from own

    def raise_on_all(self, call: str, error: Exception) -> NoReturn:
        """Raises `error`, and has the others raise it in the `agree` that they come to next."""

        def fail() -> None:
            raise error

        if error is not self.agreed_error and self.end_reason is None:
            self.agree(call, fail)
        raise error

    @contextlib.contextmanager
    def _in_round(self, call: str) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            self.end_reason = "the process group's store cannot be reached"
            raise ConnectionError(
                f"in {call}, {self.end_reason}, so nothing more can be saved. It lives in rank 0, "
                "or in the first machine's torchrun, which dies of a signal such as SIGUSR1 unless "
                "its --signals-to-handle names it. Start the job again, with that option if need "
                f"be, and it resumes from the last save ({error})"
            ) from error
        except BaseException:
            self.leave(f"it was interrupted in {call}")
            raise
        self._round += 1

    def _timed_out(self, call: str, ranks: list[int]) -> _Failure:
        absent = some(ranks, "rank {}".format)
        problem = (
            f"{absent} did not come to {call} within {self.timeout_s:g} s. Every rank "
            "must make this call; if that one is only slow, raise timeout"
        )
        return _Failure(TimeoutError(problem), is_final=True)

    def _ask(self, call: str, posted: Any) -> Any:
        if self._prefix is None and not self._greet():
            return self._timed_out(call, [0])
        question, answer = self._key("ask", self.rank), self._key("answer", self.rank)
        self._store.set(question, pickle.dumps((call, posted)))

        def is_answered() -> bool:
            return bool(self._store.check([answer]))

        if not _poll(is_answered, self.timeout_s):
            absent = self._absent()
            if not _poll(is_answered, _GRACE_S if absent else self.timeout_s):
                failure = self._timed_out(call, absent or [0])
                self._store.set(question, pickle.dumps((call, failure)))
                return failure
        value = pickle.loads(self._store.get(answer))
        self._store.delete_key(question)
        self._store.delete_key(answer)
        return value

    def _lead(
        self,
        call: str,
        posted: Any,
        decide: Callable[[list[Any]], Sequence[Any]],
        own: Exception | None,
        is_last: bool,
    ) -> tuple[Any, Exception | None]:
        questions, absent = self._gather(call, posted)
        failure = self._timed_out(call, absent) if absent else _first_failure(questions)
        answers: Sequence[Any] = [failure] * self.size
        if failure is None:
            try:
                answers = decide([value for _, value in questions])
            except Exception as error:
                own, failure = error, _Failure(_portable(error))
                answers = [failure] * self.size
        if self.size > 1:
            self._answer(answers)
            self._store.delete_key(self._key("ask", 0))
        if is_last or failure is not None:  # The store may end with this process.
            keys = [self._key("answer", rank) for rank in range(1, self.size) if rank not in absent]
            _poll(lambda: not any(self._store.check([key]) for key in keys), _GRACE_S)
        return answers[0], own

    def _gather(self, call: str, posted: Any) -> tuple[list[tuple[str, Any]], list[int]]:
        keys = [self._key("ask", rank) for rank in range(1, self.size)]
        if not keys:
            return [(call, posted)], []
        self._store.set(self._key("ask", 0), b"here")
        greeted: dict[int, bytes] = {}

        def is_complete() -> bool:
            if self._round == 0:
                self._welcome(greeted)
            return bool(self._store.check(keys))

        if not _poll(is_complete, self.timeout_s) and (absent := self._absent()):
            return [], absent
        return [(call, posted), *map(pickle.loads, self._store.multi_get(keys))], []

    def _answer(self, answers: Sequence[Any]) -> None:
        others = range(1, self.size)
        self._store.multi_set(
            [self._key("answer", rank) for rank in others],
            [pickle.dumps(answers[rank]) for rank in others],
        )

    def leave(self, why: str) -> None:
        """Ends this rank's part without waiting, so that the others need not time out."""
        if self.end_reason is not None:
            return
        self.end_reason = why
        failure = _Failure(Error(f"rank {self.rank} has left the run: {why}"), is_final=True)
        with contextlib.suppress(RuntimeError):
            if self.rank > 0:
                self._store.set(self._key("ask", self.rank), pickle.dumps(("", failure)))
            elif self.size > 1:
                self._answer([failure] * self.size)


def _first_failure(questions: list[tuple[str, Any]]) -> _Failure | None:
    failures = [value for _, value in questions if isinstance(value, _Failure)]
    for failure in failures:
        if failure.is_final:
            return failure
    call = questions[0][0]
    for rank, (other, _) in enumerate(questions):
        if other.partition("(")[0] != call.partition("(")[0]:  # Waiting on would not help.
            problem = (
                f"rank {rank} came to {other}, and rank 0 to {call}; every rank must call both"
            )
            return _Failure(TimeoutError(problem), is_final=True)
        if other != call and not failures:
            return _Failure(UsageError(f"rank {rank} called {other}, but rank 0 called {call}"))
    if not failures:
        return None
    # Only damage leads to a fallback, so it must not hide another fault.
    first = min(failures, key=lambda failure: isinstance(failure.error, DamagedError))
    messages = {str(failure.error) for failure in failures}
    return (
        _Failure(first.error) if len(failures) == len(questions) and len(messages) == 1 else first
    )
