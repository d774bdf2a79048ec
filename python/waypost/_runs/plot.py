"""A run's history as a matplotlib figure."""

import math
from pathlib import Path
from typing import TYPE_CHECKING

from waypost._checkpoint import Checkpoint
from waypost._errors import UsageError, some, warn
from waypost._runs.table import metric_names, printable

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_MOST_PANELS = 6


def _label(text: str) -> str:
    """Matplotlib would parse what lies between dollar signs as mathematics."""
    return printable(text).replace("$", r"\$")


def _choose_metrics(path: Path, names: list[str], metric: str | None) -> list[str]:
    if not names:
        raise UsageError(
            f"the run {str(path)!r} has no metrics to plot yet; pass them to save or report"
        )
    if metric is not None:
        if metric not in names:
            raise UsageError(f"the run {str(path)!r} has no metric {metric!r}, only {some(names)}")
        return [metric]
    if len(names) > _MOST_PANELS:
        warn(f"the plot leaves out {some(names[_MOST_PANELS:])}; ask for one with plot(metric)")
    return names[:_MOST_PANELS]


def _draw(
    axes: "Axes",
    name: str,
    history: list[Checkpoint],
    kept: list[Checkpoint],
    best: Checkpoint | None,
    best_label: str,
) -> None:
    steps: list[float] = []
    values: list[float] = []
    for each in history:
        if name not in each.metrics:
            continue
        if steps and each.step <= steps[-1]:  # A rewind starts a new stretch of the line.
            steps.append(math.nan)
            values.append(math.nan)
        steps.append(each.step)
        values.append(each.metrics[name])
    axes.plot(steps, values, ".-", color="0.6", linewidth=1.2, markersize=4, label="saved")

    def mark(checkpoints: list[Checkpoint], style: str, size: int, color: str, label: str) -> None:
        points = [(each.step, each.metrics[name]) for each in checkpoints if name in each.metrics]
        if points:
            xs, ys = zip(*points, strict=True)
            axes.plot(xs, ys, style, markersize=size, color=color, label=label)

    mark(kept, "o", 6 if len(kept) < 100 else 3, "tab:blue", "kept")
    mark([best] if best else [], "*", 15, "tab:orange", best_label)
    for had_diverged, each in zip(
        [False, *(each.diverged for each in history)], history, strict=False
    ):
        if each.diverged and not had_diverged:
            axes.axvline(
                each.step, color="tab:red", linestyle="--", label=f"diverged: step {each.step}"
            )
    axes.set_ylabel(_label(name))
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def plot_history(
    path: Path,
    history: list[Checkpoint],
    kept: list[Checkpoint],
    best: Checkpoint | None,
    ranked_by: str | None,
    metric: str | None,
) -> "Figure":
    try:
        from matplotlib import pyplot
        from matplotlib.ticker import MaxNLocator
    except ImportError as error:
        raise ImportError(
            "plot needs matplotlib; install it with 'pip install matplotlib'", name="matplotlib"
        ) from error

    names = _choose_metrics(path, metric_names(history, ranked_by), metric)
    figure = pyplot.figure(figsize=(7, 1.6 + 2 * len(names)), layout="constrained")
    # Going through pyplot sets a notebook up to show figures. An open figure would show twice.
    pyplot.close(figure)
    panels = figure.subplots(len(names), sharex=True, squeeze=False)[:, 0]
    title = f"best {ranked_by}" if ranked_by else "best"
    best_label = _label(f"{title}: step {best.step}") if best else ""
    for axes, name in zip(panels, names, strict=True):
        _draw(axes, name, history, kept, best, best_label)
    panels[0].set_title(_label(path.name), loc="left")
    panels[0].legend(frameon=False)
    panels[-1].set_xlabel("step")
    panels[-1].xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    return figure
