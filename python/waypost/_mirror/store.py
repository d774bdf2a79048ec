"""The file system that a URL names, and the connection to it."""

import functools
import inspect
import re
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

import fsspec
from fsspec.implementations.local import LocalFileSystem

from waypost import _core
from waypost._arguments import PathLike, to_path
from waypost._errors import UsageError
from waypost._mirror.calls import Caller, Progress, start, with_retries
from waypost._urls import Url, is_url, query_in

_T = TypeVar("_T")
S3, AZURE, GOOGLE = {"s3", "s3a"}, {"abfs", "abfss", "az"}, {"gs", "gcs"}
OBJECT_STORES = S3 | AZURE | GOOGLE | {"oss"}
_CACHES = {"blockcache", "cached", "filecache", "simplecache"}
# Characters for private use stand in for "?" and "#" while fsspec parses a URL.
_HIDE, _SHOW = str.maketrans("?#", "\U0010fffc\U0010fffd"), {0x10FFFC: "?", 0x10FFFD: "#"}


def to_url(mirror: PathLike) -> Url:
    return Url(mirror if is_url(mirror) else to_path(mirror, "mirror").absolute())


def _wraps_another(protocol: str) -> bool:
    try:
        kind = fsspec.get_filesystem_class(protocol)
    except ValueError:
        return False
    return any(
        {"fo", "target_protocol"} & inspect.signature(base.__init__).parameters.keys()
        for base in kind.__mro__
    )


def links_in(url: str) -> list[str]:
    """Splits a chain, such as "zip://a.pt::s3://bucket/b.zip". Any other "::" is part of a name."""
    first, found, rest = url.partition("::")
    if found and (re.match(r"[\w+.-]+://", rest) or _wraps_another(first.partition("://")[0])):
        return [first, *links_in(rest)]
    return [url]


class Store:
    """Connects at its first use. A key is a path below the URL, and "" is the URL itself."""

    def __init__(self, url: Url, *, folder: bool) -> None:
        self.url = url
        self.call = Caller(url)
        self._is_folder = folder
        *wrappers, last = links_in(url.whole)
        protocol, _, rest = last.partition("://")
        protocol = protocol if rest else "file"
        user = rest.partition("/")[0]
        if (folder and query_in(url.whole)) or (
            protocol in OBJECT_STORES and (":" in user or ("@" in user and protocol not in AZURE))
        ):
            # They would be sent as part of a name.
            raise UsageError(
                f"the URL {url!r} takes no credentials or query; give them in the environment, "
                "or in fsspec's configuration"
            )
        if folder and _CACHES.intersection(wrappers):
            raise UsageError(f"the URL {url!r} names a cache, which would go stale; leave it out")
        if wrappers and "::" in last:
            raise UsageError(
                f"fsspec would split the name at the end of the chained URL {url!r} at its '::'; "
                "give that place's own URL, without the chain"
            )
        try:
            self._kind = fsspec.get_filesystem_class(protocol)  # Or names what to install.
        except ValueError:
            raise UsageError(f"fsspec does not know the protocol of {url!r}") from None
        self.is_chain = bool(wrappers)
        self.protocol = "chain" if wrappers else protocol
        self.is_disk = not wrappers and issubclass(self._kind, LocalFileSystem)
        # In these, a file appears only when it is complete, and a rename would be a copy.
        self.holds_objects = protocol in OBJECT_STORES or protocol == "hf"
        self.can_rename = True  # Until the file system has refused to.

    def _connect(self) -> tuple[Any, str]:
        whole, kind = self.url.whole, self._kind
        # fsspec would hand out a blocking client again even if its one connection is dead.
        options = {} if kind.async_impl else {"skip_instance_cache": True}
        if self.is_chain:
            fs, root = fsspec.url_to_fs(whole, **options)
            return fs, root.rstrip("/")
        # This is `url_to_fs`, without its cutting a name short at "::", "?" or "#".
        literal = whole if query_in(whole) else whole.translate(_HIDE)
        # In the URL of one file, "#" may choose a version.
        named = kind._get_kwargs_from_urls(literal if self._is_folder else whole)
        for field in () if query_in(whole) else ("url_query", "url_fragment"):
            named.pop(field, None)
        root = kind._strip_protocol(literal).translate(_SHOW)
        if self.protocol == "memory":  # It leaves the slash off a name that has "::" in it.
            root = "/" + root.lstrip("/")
        return fsspec.filesystem(self.protocol, **named, **options), root.rstrip("/")

    @functools.cached_property
    def _place(self) -> tuple[Any, str]:
        return self.call.blocking("connect", lambda _: self._connect())

    def disconnect(self) -> None:
        self.__dict__.pop("_place", None)

    @property
    def fs(self) -> Any:
        return self._place[0]

    def path(self, key: str) -> str:
        return f"{self._place[1]}/{key}" if key else self._place[1]

    def once(self, what: str, method: str, key: str, *args: Any, **options: Any) -> Any:
        """Makes one attempt at a method of the file system."""
        fs, path = self.fs, self.path(key)

        def begin(_: Progress) -> "Future[Any]":
            return start(fs, method, path, *args, **options)

        return self.call.once(what, begin)

    def info(self, what: str, key: str) -> dict[str, Any]:
        """Makes one attempt to ask the store itself, and not fsspec's cache or a mount's."""
        self.fs.invalidate_cache()
        if self.is_disk:
            path = self.path(key)
            self.call.blocking(what, lambda _: _core.revalidate(path))
        info: dict[str, Any] = self.once(what, "info", key)
        return info

    def retry(self, attempt: Callable[[], _T], arrived: Callable[[], Any] = int) -> _T:
        """Is `with_retries`, with a new connection for a blocking client after each failure."""

        def reconnecting() -> _T:
            try:
                return attempt()
            except OSError as error:
                if not (self._kind.async_impl or isinstance(error, FileNotFoundError)):
                    self.disconnect()
                raise

        return with_retries(reconnecting, arrived)
