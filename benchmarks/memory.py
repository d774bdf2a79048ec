"""The memory that saving and resuming take beyond the state itself."""

import re
from pathlib import Path

import waypost
from harness import Row, Setting, settle
from workload import Workload


def _status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def _reset_peak() -> int:
    settle()
    Path("/proc/self/clear_refs").write_text("5")
    return _status_bytes("VmRSS")


def memory(setting: Setting) -> list[Row]:
    work = Workload()
    before = _reset_peak()
    waypost.save(work.state(), setting.folder / "blocking.pt")
    blocking = (_status_bytes("VmHWM") - before) / 1e6

    before = _reset_peak()
    peaks = []
    with waypost.Run(setting.folder / "run", keep=[waypost.Last(1)]) as run:
        run.track(work.tracked())
        for step in range(1, setting.saves + 1):
            run.save(step)
            peaks.append(_status_bytes("VmHWM") - before)
    share, growth = peaks[-1] / work.size_bytes(), (peaks[-1] - peaks[1]) / 1e6
    resuming = {}
    for limit in (None, 0):
        with waypost.Run(setting.folder / "run", max_staging_bytes=limit) as run:
            run.track(work.tracked())
            before = _reset_peak()
            run.resume()
            resuming[limit] = _status_bytes("VmHWM") - before
    copies, streaming = resuming[None] / work.size_bytes(), resuming[0] / 1e6
    return [
        Row("Extra memory, blocking `save`", f"{blocking:.0f} MB", "128 MB", blocking < 128),
        Row("Extra memory, background saves", f"{share:.3f} times the state", "1.1x", share <= 1.1),
        Row(
            f"Growth of that from save 2 to save {setting.saves}",
            f"{growth:.1f} MB",
            "flat",
            growth * 1e6 < work.size_bytes() / 100,
        ),
        Row("Extra memory, resume", f"{copies:.2f} times the state", "1x", round(copies, 2) <= 1),
        Row("Extra memory, streamed resume", f"{streaming:.0f} MB", "200 MB", streaming < 200),
    ]
