"""`plot`, and a run as a table."""

import io
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

from support import save_losses
from waypost import Best, Last, Run

KEEP = [Last(1), Best(1, "loss", "min")]


def table_rows(run):
    page = ElementTree.fromstring(run._repr_html_())
    return [["".join(cell.itertext()) for cell in row] for row in page.iter("tr")]


def test_the_plot_marks_the_kept_and_the_best(folder):
    with Run(folder, keep=KEEP) as run:
        save_losses(run, [3, 1, 2, 4])
        run.report(4, {"accuracy": 0.5})
    loss, accuracy = run.plot().axes
    assert (loss.get_ylabel(), accuracy.get_ylabel()) == ("loss", "accuracy")
    assert {line.get_label(): line.get_xydata().tolist() for line in loss.lines} == {
        "saved": [[1, 3], [2, 1], [3, 2], [4, 4]],
        "kept": [[2, 1], [4, 4]],
        "best loss: step 2": [[2, 1]],
    }


def test_a_rewind_breaks_the_line(run):
    save_losses(run, [3, 2, 1])
    run.resume(1)
    save_losses(run, [5], first=2)
    np.testing.assert_equal(run.plot("loss").axes[0].lines[0].get_xdata(), [1, 2, 3, np.nan, 2])


def test_names_are_neither_mathematics_nor_markup(tmp_path):
    name = r"<img src=x>$\nosuch{$"
    with Run(tmp_path / name, keep=[Best(1, name, "min")]) as run:
        run.save(1, {name: 1, "bell\a": float("inf")})
    image = io.BytesIO()
    run.plot().savefig(image, format="png")
    assert image.getvalue().startswith(b"\x89PNG")
    assert "<img" not in run._repr_html_()
    assert table_rows(run)[0][2:4] == [name, r"bell\x07"]


def test_plot_says_what_it_lacks(run, monkeypatch):
    with pytest.raises(ValueError, match="no metrics to plot"):
        run.plot()
    save_losses(run, [1])
    with pytest.raises(ValueError, match="no metric 'los', only 'loss'"):
        run.plot("los")
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(ImportError, match="pip install matplotlib"):
        run.plot()


def test_the_table_of_a_large_run_is_bounded_and_has_the_best(folder):
    with Run(folder, keep=[Last(100), Best(1, "loss", "min")]) as run:
        assert len(table_rows(run)) == 1
        for step in range(1, 61):
            run.save(step, {"loss": step, **{f"extra{n}": n for n in range(20)}}, pin=step == 2)
    header, best, pinned, gap, *newest = table_rows(run)
    assert header[:3] == ["checkpoint", "step", "loss"] and len(header) == 13
    assert (best[1], best[-1], pinned[-1], gap) == ("1", "best", "pinned", ["18 more"])
    assert len(newest) == 40 and newest[-1][-1] == "latest"
