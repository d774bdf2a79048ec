"""Tests and measures Waypost on a GPU, and prints a table to paste.

It needs torch and an installed Waypost, and no network. safetensors is measured if it is there.
"""

import argparse
import importlib
import os
import sys
import tempfile
import time
import traceback
import unittest
from pathlib import Path

import torch

from harness import Row

TESTS = Path(__file__).parents[1] / "tests" / "devices"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path(), help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--simulated", action="store_true", help="use the simulated device, with a tiny model"
    )
    args = parser.parse_args()
    if args.rounds < 1:
        parser.error("it takes at least one round")
    if not args.simulated and not torch.cuda.is_available():
        parser.error("torch finds no GPU here; to try the script without one, pass --simulated")

    started_s = time.monotonic()
    sys.path.insert(0, str(TESTS))
    if args.simulated:
        importlib.import_module("simulated_device").install()
    tests = unittest.TextTestRunner().run(unittest.defaultTestLoader.discover(str(TESTS)))

    import gpu_measures
    import report

    args.folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        bench = gpu_measures.Bench(Path(folder), args.rounds, args.simulated)
        rows, is_complete = [], True
        for section in (bench.stall, bench.cost, bench.resume):
            try:
                rows += section()
            except Exception as error:  # Time on a GPU is scarce, so the other sections still run.
                traceback.print_exc()
                rows.append(Row(section.__name__, f"failed with {type(error).__name__}"))
                is_complete = False

    name = "The simulated device, whose times mean nothing"
    name = name if args.simulated else torch.cuda.get_device_name()
    failed, skipped = len(tests.failures) + len(tests.errors), len(tests.skipped)
    print(
        f"\n{name}; {len(os.sched_getaffinity(0))} CPUs, torch {torch.__version__}. "
        f"{bench.size_bytes / 1e9:.2f} GB of state, medians of {args.rounds}.\n"
        f"Of {tests.testsRun} tests, {failed} failed and {skipped} were skipped. "
        f"All this took {time.monotonic() - started_s:.0f} s.\n\n{report.table(rows)}"
    )
    sys.exit(not (tests.wasSuccessful() and is_complete))


if __name__ == "__main__":
    main()
