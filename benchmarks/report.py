"""The tables and the chart that the docs show."""

import re
from collections.abc import Mapping
from pathlib import Path

from harness import Row, ms

DOCS = Path(__file__).parents[1] / "docs"
CHARTED = ("stall", "durable", "resume")


def table(rows: list[Row]) -> str:
    """The table for the terminal, with the project's target for each row."""
    lines = ["| Measure | Result | Target | Met |", "| --- | --- | --- | --- |"]
    for row in rows:
        verdict = {True: "yes", False: "**no**", None: ""}[row.met]
        lines.append(f"| {row.measure} | {row.result} | {row.target} | {verdict} |")
    return "\n".join(lines)


def write_table(section: str, rows: list[Row]) -> None:
    """Replaces a section's table in the manual, which has the results and no targets."""
    lines = ["| Measure | Result |", "| --- | --- |"]
    lines += [f"| {row.measure} | {row.result} |" for row in rows]
    page = DOCS / "benchmarks.md"
    start = f"<!-- {section} -->\n"
    text, found = re.subn(
        rf"{start}\n(\|.*\n)*", lambda _: "\n".join([start, *lines, ""]), page.read_text()
    )
    if not found:
        raise SystemExit(f"{page} has no line {start.strip()}, to put the table under")
    page.write_text(text)


def write_chart(results: Mapping[str, list[Row]]) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    charts = [row.chart for name in CHARTED for row in results[name] if row.chart]
    heights = [len(chart.seconds) + 1 for chart in charts]
    figure = Figure(figsize=(7.5, 0.27 * sum(heights) + 0.4), layout="constrained")
    for axes, chart in zip(
        figure.subplots(len(charts), height_ratios=heights), charts, strict=True
    ):
        names = sorted(chart.seconds, key=chart.seconds.__getitem__, reverse=True)
        times = [chart.seconds[name] for name in names]
        colours = ["#0b6e99" if name.startswith("Waypost") else "#b5b5b5" for name in names]
        axes.bar_label(axes.barh(names, times, color=colours), map(ms, times), padding=3)
        axes.set_title(chart.title, loc="left", fontsize=11, fontweight="bold")
        axes.set(xticks=[], xlim=(0, times[0] * 1.16), frame_on=False)
        axes.tick_params(length=0)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "waypost"}):
        unsigned = dict.fromkeys(("Date", "Creator", "Format", "Type"))
        figure.savefig(DOCS / "benchmarks.svg", metadata=unsigned)
