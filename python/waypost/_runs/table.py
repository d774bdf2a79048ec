"""A run as a table, for notebooks."""

import html
from collections.abc import Iterable
from pathlib import Path

from waypost._checkpoint import Checkpoint

_MOST_ROWS = 40
_MOST_METRICS = 8
_MOST_CHARACTERS = 120


def printable(text: str) -> str:
    """Escapes control characters and undecodable bytes, and cuts very long text short."""
    shown = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text[:_MOST_CHARACTERS])
    return shown + "…" * (len(text) > _MOST_CHARACTERS)


def metric_names(checkpoints: Iterable[Checkpoint], first: str | None) -> list[str]:
    names = {name for checkpoint in checkpoints for name in checkpoint.metrics}
    return sorted(names, key=lambda name: (name != first, name))


def _escaped(text: str) -> str:
    # Notebooks typeset what lies between two dollar signs, unless they are in different elements.
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def _row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{_escaped(cell)}</{tag}>" for cell in cells) + "</tr>"


def _size_text(size: int) -> str:
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if size >= scale * 0.9995:
            return f"{size / scale:.3g} {unit}"
    return f"{size} B"


def html_table(
    path: Path,
    checkpoints: list[Checkpoint],
    saves: int,
    best: Checkpoint | None,
    latest: Checkpoint | None,
    ranked_by: str | None,
) -> str:
    """For a large run, the rows are the best, the latest, and the newest pinned and others."""
    pinned = [each for each in checkpoints if each.pinned][-_MOST_ROWS // 4 :]
    shown = {best, latest, *pinned, *checkpoints[-_MOST_ROWS:]}
    names = metric_names(checkpoints, ranked_by)
    columns = names[:_MOST_METRICS]
    header = ["checkpoint", "step", *columns, "size", "saved (UTC)", ""]
    rows = []
    left_out = 0
    for each in checkpoints:
        if each not in shown:
            left_out += 1
            continue
        if left_out:
            gap = f'<td colspan="{len(header)}" style="text-align:center">{left_out:,} more</td>'
            rows.append(f"<tr>{gap}</tr>")
            left_out = 0
        marks = {"best": each == best, "latest": each == latest, "pinned": each.pinned}
        marks |= {"diverged": each.diverged, "slim": each.slim}
        cells = [
            each.path.name,
            str(each.step),
            *(f"{each.metrics[name]:.5g}" if name in each.metrics else "" for name in columns),
            _size_text(each.size),
            f"{each.time:%Y-%m-%d %H:%M:%S}",
            ", ".join(mark for mark, applies in marks.items() if applies),
        ]
        rows.append(_row("td", cells))
    total = _size_text(sum(each.size for each in checkpoints))
    summary = f"{len(checkpoints):,} kept of {saves:,} saved, {total}"
    if len(names) > len(columns):
        summary += f"; {len(columns)} of {len(names):,} metrics shown"
    return (
        f"<div><p><b>{_escaped(path.name)}</b>: {summary}</p><table>"
        f"<thead>{_row('th', header)}</thead><tbody>{''.join(rows)}</tbody></table></div>"
    )
