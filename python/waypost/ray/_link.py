"""A handle's connection to the actor: finding it, deadlines, and what Ray's failures mean."""

import errno
import itertools
import math
import os
import threading
import uuid
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from waypost._errors import BusyError, UsageError
from waypost.ray._actor import StoreActor
from waypost.ray._messages import Reply, Ticket

_NAMESPACE = "waypost"
# Each sleeping `wait` takes a place, and Ray's 1,000 would let them shut out the writers.
_MOST_CALLS_AT_ONCE = 1_000_000


class _Caller(threading.local):
    def __init__(self) -> None:
        self._name = uuid.uuid4().hex
        self._serials = itertools.count(1)

    def ticket(self) -> Ticket:
        return Ticket(self._name, next(self._serials))


_caller = _Caller()


def _check_start(name: str, timeout_s: object) -> None:
    if isinstance(timeout_s, bool) or not isinstance(timeout_s, int | float):
        raise TypeError(f"timeout must be a number of seconds, not {timeout_s!r}")
    if not 0 < timeout_s < math.inf:
        raise UsageError(f"timeout must be above 0 and finite, not {timeout_s}")
    if not name:
        raise UsageError("'' cannot name a store; pass None to get a unique name")
    # Ray would otherwise start a cluster of its own.
    if not ray.is_initialized():
        raise UsageError("a waypost.ray.SharedStore needs a Ray cluster; call ray.init first")


class Link:
    def __init__(self, name: str, actor: Any, timeout_s: float, *, creator: bool) -> None:
        self.name = name
        self.timeout_s = timeout_s
        context = ray.get_runtime_context()
        # Nodes may share a /dev/shm, and a name may serve another store later.
        self.place = f"ray-{actor._actor_id.hex()}-{context.get_node_id()}"
        self._actor = actor
        self._creator = creator
        self._life: int | None = None
        self._process = os.getpid()
        self._job = context.get_job_id()

    @classmethod
    def create(cls, name: str | None, timeout_s: float) -> "Link":
        name = uuid.uuid4().hex[:16] if name is None else name
        _check_start(name, timeout_s)
        here = ray.get_runtime_context().get_node_id()
        actors: Any = ray.remote(StoreActor)
        try:
            actor = actors.options(
                name=name,
                namespace=_NAMESPACE,
                num_cpus=0,
                # The actor dies with its creator anyway, so no other node's death should end it.
                scheduling_strategy=NodeAffinitySchedulingStrategy(here, soft=False),
                max_restarts=-1,
                max_task_retries=-1,
                max_concurrency=_MOST_CALLS_AT_ONCE,
                enable_task_events=False,
            ).remote(name)
        except ValueError as error:
            if "already" not in str(error):
                raise
            raise BusyError(
                f"a store named {name!r} is in use; join it with SharedStore.open, "
                "or pick another name"
            ) from None
        link = cls(name, actor, timeout_s, creator=True)
        try:
            # Starting a process can take longer than the caller allows for an answer.
            link.call("greet", extra_s=60)
        except BaseException:
            link.close()
            raise
        return link

    @classmethod
    def join(cls, name: str, timeout_s: float) -> "Link":
        _check_start(name, timeout_s)
        try:
            actor = ray.get_actor(name, namespace=_NAMESPACE)
        except ValueError:
            raise FileNotFoundError(
                errno.ENOENT,
                f"there is no store named {name!r} in this Ray cluster. A store lives as long as "
                "the handle that created it, so keep that one open",
            ) from None
        return cls(name, actor, timeout_s, creator=False)

    def call(self, verb: str, *args: Any, extra_s: float = 0) -> Any:
        """Makes a call that Ray may repeat without harm."""
        sent = self.actor().call.remote(self._life, verb, args)
        return self._result(sent, self.timeout_s + extra_s, "")

    def write(self, verb: str, *args: Any) -> Any:
        if self._life is None:
            self.call("greet")  # With the life known, a restarted actor refuses a repeated write.
        sent = self.actor().write.remote(self._life, verb, args, _caller.ticket())
        return self._result(sent, self.timeout_s, ", and the write may or may not take effect")

    def _result(self, sent: Any, timeout_s: float, doubt: str) -> Any:
        try:
            reply: Reply = ray.get(sent, timeout=timeout_s)
        except ray.exceptions.GetTimeoutError:
            raise TimeoutError(
                f"the store {self.name!r} gave no answer in {timeout_s:g} s{doubt}; "
                "check its node, or open it with a longer timeout"
            ) from None
        except ray.exceptions.RayActorError as error:
            self.actor()
            raise ConnectionError(
                f"the store {self.name!r} has ended: the handle that created it was closed, its "
                "process or node died, or its actor was killed for good. Create a new store, "
                "and fill it from a checkpoint"
            ) from error
        self._life = max(self._life or 0, reply.life)
        if reply.error is not None:
            raise reply.error
        return reply.result

    def actor(self) -> Any:
        """Raises `UsageError` unless this handle can be used."""
        actor = self._actor
        if actor is None or not self._is_connected():
            raise UsageError(f"this handle to the store {self.name!r} {self._why_unusable()}")
        return actor

    def _why_unusable(self) -> str:
        if os.getpid() != self._process:  # Opening another would hang inside Ray.
            return "is in a forked child, where Ray does not work; pass it to a Ray task or actor"
        why = "is closed" if self._actor is None else "is from before ray.shutdown"
        when = "" if ray.is_initialized() else "call ray.init, and "
        if self._creator:
            return f"{why}, and the store has ended with it; {when}create a new one"
        return f"{why}; {when}open another"

    def _is_connected(self) -> bool:
        return (
            os.getpid() == self._process
            and ray.is_initialized()
            and ray.get_runtime_context().get_job_id() == self._job
        )

    def close(self) -> None:
        actor, self._actor = self._actor, None
        if actor is not None and self._creator and self._is_connected():
            ray.kill(actor, no_restart=True)
