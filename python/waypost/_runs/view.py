"""Looking at a run."""

from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, cast

from waypost import _core
from waypost._arguments import PathLike, to_metrics, to_path, to_timeout
from waypost._checkpoint import Checkpoint, Selector, from_native, to_selector
from waypost._errors import UsageError, relaying
from waypost._public import refuse_construction
from waypost._runs.plot import plot_history
from waypost._runs.rules import Rule, to_rules
from waypost._runs.table import html_table
from waypost._urls import Url, is_url

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def _optional(native: _core.Checkpoint | None) -> Checkpoint | None:
    return None if native is None else from_native(native)


def _followed(follower: _core.Follower) -> Generator[Checkpoint, None, None]:
    try:
        while (native := relaying(follower.next)()) is not None:
            yield from_native(native)
    finally:
        follower.close()


class RunView:
    """A run, without the writer's lock. Each use sees the folder as it is then."""

    _view: _core.View

    def __init__(self, *_: object) -> None:
        refuse_construction(self, "call waypost.open(path)")

    @property
    def path(self) -> Path:
        """The run's folder."""
        return self._view.path()

    @property
    def checkpoints(self) -> list[Checkpoint]:
        """The committed checkpoints, oldest first, without those known to be damaged."""
        return [from_native(native) for native in self._view.checkpoints()]

    @property
    def history(self) -> list[Checkpoint]:
        """Every save that was ever committed, retired ones too, oldest first."""
        return [from_native(native) for native in self._view.history()]

    @property
    def latest(self) -> Checkpoint | None:
        """The newest by commit, not by step; None in a new run."""
        return _optional(self._view.latest())

    @property
    @relaying
    def best(self) -> Checkpoint | None:
        """The best by the first `Best` rule, passing over the diverged; None without one."""
        return _optional(self._view.best())

    @property
    @relaying
    def worst(self) -> Checkpoint | None:
        """The worst that is still kept, by the first `Best` rule; None without one."""
        return _optional(self._view.worst())

    @relaying
    def pin(self, checkpoint: Selector) -> Checkpoint:
        """Keeps a checkpoint for good. Takes what `resume` does; safe beside a live writer."""
        return from_native(self._view.pin(to_selector(checkpoint)))

    @relaying
    def unpin(self, checkpoint: Selector) -> Checkpoint:
        """Hands a checkpoint back to the keep rules, which apply at the next save or prune."""
        return from_native(self._view.unpin(to_selector(checkpoint)))

    @contextmanager
    def hold(self, checkpoint: Selector) -> Iterator[Checkpoint]:
        """Keeps a checkpoint during a `with` block, or until this process dies.

        Takes what `resume` does, and gives the `Checkpoint`.

        Raises:
            UsageError: It is already gone.
        """
        hold = relaying(self._view.hold)(to_selector(checkpoint))
        try:
            yield from_native(hold.checkpoint())
        finally:
            hold.release()

    @relaying
    def follow(self, timeout: float | None = None) -> Generator[Checkpoint, None, None]:
        """Yields each checkpoint once, in commit order, starting with those present.

        Each is held until the next is asked for. Those still to come stay too, if they lack a
        `Best` rule's metric, so an evaluator that falls behind misses none.

        Args:
            timeout: Ends after this many seconds with nothing new. None waits for ever.
        """
        return _followed(self._view.follow(to_timeout(timeout)))

    @relaying
    def report(self, step: Selector, metrics: Mapping[str, Any]) -> Checkpoint:
        """Adds or replaces metrics of a saved step, which `Best` then ranks. Durable on return.

        Takes a step, even a retired one, or anything else that `resume` does. Of several saves of
        a step, it takes one that this view holds, or else the newest.
        """
        return from_native(self._view.report(to_selector(step), to_metrics(metrics)))

    @relaying
    def rewind(self, checkpoint: Selector) -> Checkpoint:
        """Durably makes a checkpoint the one that the next `resume()` takes. Deletes nothing.

        The run's mirror is not changed. `Run.rewind` changes that too.

        Raises:
            BusyError: Another process has the run open, and its next save would undo this.
        """
        return from_native(self._view.rewind(to_selector(checkpoint)))

    @relaying
    def prune(
        self, keep: Rule | Iterable[Rule] | None = None, dry_run: bool = False
    ) -> list[Checkpoint]:
        """Applies the keep rules now, and also removes what a rewind has abandoned.

        Returns the checkpoints that it removes or makes slim, as they were before.

        Args:
            keep: Rules for this call alone, in place of the run's.
            dry_run: Makes the same checks, and changes nothing.
        """
        return [from_native(each) for each in self._view.prune(to_rules(keep), bool(dry_run))]

    def plot(self, metric: str | None = None) -> "Figure":
        """A matplotlib figure of the history, with kept, best and diverged marked.

        Args:
            metric: By default, each metric gets a panel.
        """
        ranked_by = self._view.ranking_metric()
        return plot_history(self.path, self.history, self.checkpoints, self.best, ranked_by, metric)

    def _repr_html_(self) -> str:
        ranked_by = self._view.ranking_metric()
        # Another program's history also has the steps that it only logged, which have no size.
        saves = sum(each.size > 0 for each in self._view.history())
        return html_table(self.path, self.checkpoints, saves, self.best, self.latest, ranked_by)

    def __repr__(self) -> str:
        return f"<{type(self).__module__}.{type(self).__name__} {str(self.path)!r}>"


class RemoteView(RunView):
    """A run behind a URL. It can only be read, and its paths are URLs."""

    def __init__(self, url: Url) -> None:
        from waypost._mirror import FreshView

        self._view = cast(_core.View, FreshView(url))

    def __repr__(self) -> str:
        return f"<waypost.RunView {self.path!r}>"

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise UsageError(
            f"the run {self.path!r} can only be read through its URL; pin, hold, follow, report, "
            "rewind and prune in the run's own folder"
        )

    pin = unpin = hold = follow = report = rewind = prune = _refuse


def _viewing(native: _core.View) -> RunView:
    view = RunView.__new__(RunView)
    view._view = native
    return view


def open(path: PathLike) -> RunView:
    """Opens a run for a notebook or an evaluator. Takes no writer's lock.

    A URL is read-only, and so is another program's folder, such as Lightning's or a Trainer's.
    """
    if is_url(path):
        return RemoteView(Url(path))
    return _viewing(_core.View.open(to_path(path, "the run's folder")))


@relaying
def runs(path: PathLike) -> list[RunView]:
    """The runs in and below a folder, other programs' too, in path order.

    Warns of a subfolder that cannot be read.
    """
    if is_url(path):
        raise UsageError("runs takes a folder, and no URL; call waypost.open with each run's URL")
    return [_viewing(each) for each in _core.View.runs(to_path(path, "the folder of runs"))]
