"""What it costs to look after a run: the search for NaN, slim checkpoints, and `Overhead`."""

import functools
import itertools
import statistics
import time
from typing import Any

import torch

import commands
import waypost
from harness import Row, Setting, medians, within
from workload import Workload


def _search(setting: Setting) -> list[Row]:
    """Entries of `state=` are not searched. The objects' states go there in both runs, so that
    the same bytes are written, and one tiny tracked model switches the search on."""
    work, steps = Workload(), itertools.count(1)
    state = {f"{name}_state": each for name, each in work.state().items()}
    runs = {name: waypost.Run(setting.folder / name) for name in ("searched", "plain")}
    runs["searched"].track(model={"weight": torch.zeros(1)})
    runs["plain"].track(other={"weight": torch.zeros(1)})
    stalls: dict[str, list[float]] = {name: [] for name in runs}

    def save(name: str) -> float:
        started = time.perf_counter()
        pending = runs[name].save(next(steps), state=state)
        stalls[name].append(time.perf_counter() - started)
        path = pending.wait().path
        seconds = time.perf_counter() - started
        path.unlink()
        return seconds

    durable = medians({name: functools.partial(save, name) for name in runs}, 3 * setting.rounds)
    blocked = {name: statistics.median(times[1:]) for name, times in stalls.items()}
    for run in runs.values():
        run.close()
    peer = "no search"
    return [
        within(
            "With the search for NaN, a save blocks",
            blocked["searched"],
            peer,
            blocked["plain"],
            1.03,
        ),
        within(
            "With it, a save is durable after", durable["searched"], peer, durable["plain"], 1.03
        ),
    ]


def _slim(setting: Setting) -> list[Row]:
    folder = setting.folder / "slim"
    with waypost.Run(folder) as run:
        run.track(Workload().tracked())
        whole = run.save(1, wait=True).wait().size
        run.save(2, wait=True)
    peak = commands.peak("prune", folder, "--keep", "last:2:only=model")
    share = waypost.open(folder).checkpoints[0].size / whole
    return [
        Row("A slim checkpoint's share of the whole", f"{share:.1%}", "34%", share <= 0.34),
        peak,
    ]


def _overhead(setting: Setting, share: float, overlap: bool) -> Row:
    """A transformer of 13 million parameters trains with AdamW, and saves 150 MB each time."""
    layer = torch.nn.TransformerEncoderLayer(512, 8, batch_first=True)
    model: Any = torch.nn.TransformerEncoder(layer, 4)
    optimizer, inputs = torch.optim.AdamW(model.parameters(), fused=True), torch.randn(2, 16, 512)
    marks: list[tuple[float, float]] = []  # At the start of each save: the time, and that blocked.
    options: dict[str, Any] = {"keep": [waypost.Last(1)], "every": waypost.Overhead(share)}
    with waypost.Run(setting.folder / f"{share}-{overlap}", overlap=overlap, **options) as run:
        run.track(model=model, optimizer=optimizer)
        while len(marks) < 4 + 3 * setting.rounds:
            model(inputs).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            if run.due(run.step + 1):
                marks.append((time.perf_counter(), run.stats.blocked_s))
                run.save(run.step + 1)
    (start, before), (end, after) = marks[3], marks[-1]
    found = (after - before) / (end - start)
    measure = f"Time blocked under `Overhead({share})`" + ", with `overlap=True`" * overlap
    return Row(measure, f"{found:.2%}", "within a quarter", abs(found / share - 1) <= 0.25)


def operations(setting: Setting) -> list[Row]:
    shares = [(0.01, False), (0.02, False), (0.01, True)]
    return [*_search(setting), *_slim(setting), *(_overhead(setting, *each) for each in shares)]
