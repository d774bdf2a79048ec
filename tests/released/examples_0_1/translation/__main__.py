"""Learns to translate by Q-learning. Stop it at any time, and run it again."""

import argparse
from pathlib import Path

import torch

import waypost

from .agent import decode
from .config import ConfigError, read_config
from .task import ENGLISH, text
from .train import RESETS, train


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m examples.translation", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--config", type=Path, default=Path(__file__).with_name("config.yaml"))
    parser.add_argument(
        "--reset",
        action="append",
        choices=RESETS,
        default=[],
        help="start this part afresh when resuming; may be repeated",
    )
    args = parser.parse_args(arguments)
    try:
        trainer = train(read_config(args.config), args.folder, args.reset)
    except (ConfigError, OSError, waypost.Error) as error:
        raise SystemExit(f"error: {error}") from None
    sources = trainer.validation[0][:3]
    for source, output in zip(sources, decode(trainer.policy, sources), strict=True):
        print(f"{text(source.tolist(), ENGLISH)} -> {text(output.tolist())}")


if __name__ == "__main__":
    torch.set_num_threads(1)  # The network is too small to gain from more.
    main()
