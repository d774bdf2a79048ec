"""Measures Waypost beside its peers, for the tables and the chart in docs/benchmarks.md."""

import argparse
import os
import tempfile
from pathlib import Path

import safetensors
import torch

import batches
import commands
import history
import jax_state
import memory
import operations
import report
import resuming
import saving
import scaling
import store
import trainer
import training
import two_ranks
from harness import Setting

SECTIONS = {
    "stall": saving.stall,
    "durable": saving.durable,
    "cost": training.cost,
    "operations": operations.operations,
    "trainer": trainer.trainer,
    "resume": resuming.resume,
    "jax": jax_state.beside_orbax,
    "batches": batches.batches,
    "small": scaling.small,
    "growth": scaling.growth,
    "history": history.history,
    "store": store.store,
    "distributed": two_ranks.distributed,
    "memory": memory.memory,
    "commands": commands.commands,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of: {', '.join(SECTIONS)}")
    parser.add_argument("--folder", type=Path, default=Path("build"), help="on the disk to measure")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--saves", type=int, default=200, help="for the memory section")
    parser.add_argument("--write", action="store_true", help="put the results in the docs")
    args = parser.parse_args()
    if unknown := set(args.sections) - SECTIONS.keys():
        parser.error(f"no such section: {', '.join(unknown)}")
    if args.rounds < 1 or args.saves < 2:
        parser.error("it takes at least one round and two saves")

    cpus = len(os.sched_getaffinity(0))
    print(f"{cpus} CPUs, torch {torch.__version__}, safetensors {safetensors.__version__}")
    args.folder.mkdir(parents=True, exist_ok=True)
    results = {}
    for name in args.sections or SECTIONS:
        print(name, flush=True)
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            results[name] = SECTIONS[name](Setting(Path(folder), args.rounds, args.saves))
        print(f"\n{report.table(results[name])}\n", flush=True)
        if args.write:
            report.write_table(name, results[name])
    if args.write and results.keys() >= set(report.CHARTED):
        report.write_chart(results)


if __name__ == "__main__":
    main()
