"""The Ray actor that orders a store's writes.

A native store applies them, so the rules are those of `waypost.SharedStore`. It holds values as
the writers packed them, and a large value as its number. A life is the time from one start of the
actor to its death. It is known by its start in microseconds.
"""

import asyncio
import contextlib
import itertools
import pickle
import time
import warnings
from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Any

import ray

from waypost._errors import DamagedError, Error
from waypost.ray._messages import Large, Reply, Row, Ticket
from waypost.ray._sweeper import create_swept_store

_MOST_CALLERS = 100_000


class StoreActor:
    """The actor has one event loop, so code that does not await is atomic."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._large: dict[str, Large] = {}
        self._waiters: dict[str, set[asyncio.Event]] = {}
        self._last_writes: OrderedDict[str, tuple[int, asyncio.Future[Any]]] = OrderedDict()
        # A write takes over a microsecond, so this exceeds every number that an earlier life gave.
        self._life = time.time_ns() // 1000
        self._numbers = itertools.count(self._life)
        context = ray.get_runtime_context()
        self._store = create_swept_store(f"ray-{context.get_actor_id()}-{self._life}")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Ray warns of its own use of a deprecated name.
            self._lost = bool(context.was_current_actor_reconstructed)
        if self._lost:
            # A new key's version starts above those of all erased keys.
            self._store.write_rows([("floor", [None], [], self._life)], False)
            self._store.erase("floor")

    async def call(self, life: int | None, verb: str, args: tuple[Any, ...]) -> Reply:
        """Answers a call that Ray may repeat without harm."""
        return await self._answer(life, verb, lambda: getattr(self, f"_{verb}")(*args))

    async def write(self, life: int, verb: str, args: tuple[Any, ...], ticket: Ticket) -> Reply:
        """Applies a write once, and gives a repeat the first one's result."""

        def once() -> Awaitable[Any]:
            last = self._last_writes.get(ticket.caller)
            if last is None or last[0] < ticket.serial:
                last = ticket.serial, asyncio.ensure_future(self._apply(ticket, verb, args))
                self._last_writes[ticket.caller] = last
                self._last_writes.move_to_end(ticket.caller)
                if len(self._last_writes) > _MOST_CALLERS:
                    self._last_writes.popitem(last=False)
            self._check_turn(ticket)
            return asyncio.shield(last[1])

        return await self._answer(life, verb, once)

    async def _answer(self, life: int | None, verb: str, work: Callable[[], Any]) -> Reply:
        try:
            if verb not in ("greet", "replace"):
                self._check_life(life)
            result = work()
            return Reply(self._life, await result if isinstance(result, Awaitable) else result)
        except (Error, OSError, TypeError, ValueError) as error:
            return Reply(self._life, error=error.with_traceback(None))

    def _check_life(self, life: int | None) -> None:
        if self._lost:
            raise DamagedError(
                f"the store {self._name!r} lost its contents when its actor died; "
                "fill it again with run.resume() or load_state_dict"
            )
        if life not in (None, self._life):
            raise DamagedError(
                f"the store {self._name!r} lost its contents when its actor died, and has been "
                "filled again, perhaps with older values; repeat this call to go on from those"
            )

    def _check_turn(self, ticket: Ticket) -> None:
        """A write that its caller gave up on must not land on top of that caller's next."""
        if self._last_writes.get(ticket.caller, (0,))[0] != ticket.serial:
            raise TimeoutError("a later write of the same caller has overtaken this one")

    async def _apply(self, ticket: Ticket, verb: str, args: tuple[Any, ...]) -> Any:
        if verb in ("put", "replace"):
            args = ([(key, await _owned(value), *rest) for key, value, *rest in args[0]],)
        self._check_turn(ticket)
        return getattr(self, f"_{verb}")(*args)

    def _put(self, rows: list[Row], clearing: bool = False) -> None:
        large = {}
        for key, value, _, _ in rows:
            if value and type(value[0]) is Large:
                large[key] = Large(value[0].ref, next(self._numbers))
                value[0] = str(large[key].number)
        self._store.write_rows(rows, clearing)
        if clearing:
            self._large.clear()
        for key, value, _, _ in rows:
            if value:
                self._large.pop(key, None)
            self._wake(key)
        self._large.update(large)

    def _replace(self, rows: list[Row]) -> None:
        self._put(rows, clearing=True)
        self._lost = False

    def _increment(self, key: str, delta: float) -> Any:
        total = self._store.increment(key, delta)
        self._wake(key)
        return total

    def _erase(self, key: str) -> bool:
        erased = self._store.erase(key)
        self._large.pop(key, None)
        return erased

    def _greet(self) -> None:
        """Does nothing. The caller wants only the life, which every reply carries."""

    def _ask(self, question: str, *args: Any) -> Any:
        return getattr(self._store, question)(*args)

    def _read(self, keys: list[str] | None, values: bool, points: bool) -> list[Row]:
        rows = self._store.read_rows(keys, values, points)
        for key, value, _, _ in rows:
            if value and type(value[0]) is str:
                value[0] = self._large[key]
        return rows

    def _numbers_in_use(self) -> tuple[set[int], int]:
        """Returns the large values' numbers, and a number below those of all later values."""
        return {each.number for each in self._large.values()}, next(self._numbers)

    def _wake(self, key: str) -> None:
        for event in self._waiters.get(key, ()):
            event.set()

    async def _wait(self, key: str, newer_than: int, timeout_s: float) -> int:
        """Returns the version, newer or not."""

        async def sleep() -> None:
            event = asyncio.Event()
            waiters = self._waiters.setdefault(key, set())
            waiters.add(event)
            try:
                while self._store.version(key) <= newer_than:
                    await event.wait()
                    event.clear()
            finally:
                waiters.discard(event)
                if not waiters:
                    del self._waiters[key]

        if self._store.version(key) <= newer_than:
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(sleep(), timeout_s)
        return self._store.version(key)


async def _owned(value: list[Any]) -> list[Any]:
    """An object dies with the process that put it, so the actor puts a large value again."""
    if not value or type(value[0]) is not Large:
        return value
    try:
        packed = await value[0].ref
        return [Large(await asyncio.to_thread(ray.put, pickle.PickleBuffer(packed)))]
    except ray.exceptions.RayError as error:
        raise OSError(
            f"the store's actor could not take over a large value, so nothing was written: {error}"
        ) from None
