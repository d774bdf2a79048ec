"""Learns noughts and crosses by self-play. Kill it at any time, and run it again.

Actors pull the newest weights from a shared store, play, and put their games back. The trainer
learns from those games, and checkpoints the store with its own state.
"""

import argparse
import contextlib
import multiprocessing
import statistics
from typing import Any

import torch
from torch import Tensor, nn

import waypost

ROWS = [[0, 1, 2], [3, 4, 5], [6, 7, 8]]
LINES = torch.tensor([*ROWS, *zip(*ROWS, strict=True), [0, 4, 8], [2, 4, 6]])
GAMES_PER_BATCH = 128


def make_policy() -> nn.Module:
    """Takes boards with the mover's marks as 1 and the opponent's as -1, and scores the cells."""
    return nn.Sequential(
        nn.Linear(9, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 9)
    )


def choices(policy: nn.Module | None, boards: Tensor) -> Any:
    """A distribution over the free cells. Without a policy, all are equally likely."""
    scores = torch.zeros_like(boards) if policy is None else policy(boards)
    return torch.distributions.Categorical(logits=scores.masked_fill(boards != 0, -1e9))


@torch.no_grad()
def play(first: nn.Module, second: nn.Module | None) -> tuple[dict[str, Tensor], Tensor]:
    """Returns each move with its result for the mover, and each game's for the first player."""
    boards, outcomes = torch.zeros(GAMES_PER_BATCH, 9), torch.zeros(GAMES_PER_BATCH)
    turns = []
    for turn in range(9):
        side, going = (1, -1)[turn % 2], (outcomes == 0).nonzero().flatten()
        if len(going) == 0:
            break
        seen = boards[going] * side
        cells = choices(first if side == 1 else second, seen).sample()
        boards[going, cells] = side
        outcomes[(boards[:, LINES].sum(2) == 3 * side).any(1)] = side
        turns.append((seen, cells, going, side))
    moves = {
        "boards": torch.cat([seen for seen, *_ in turns]),
        "cells": torch.cat([cells for _, cells, *_ in turns]),
        "results": torch.cat([outcomes[going] * side for *_, going, side in turns]),
    }
    return moves, outcomes


def act(store: waypost.SharedStore, number: int) -> None:
    torch.set_num_threads(1)
    torch.seed()
    policy, trainer = make_policy(), multiprocessing.parent_process()
    while trainer is not None and trainer.is_alive():
        version = store.version("weights")
        store.pull("weights", into=policy)
        store[f"moves_{number}"] = play(policy, policy)[0]
        games = store.increment("games", GAMES_PER_BATCH)
        if games % (10 * GAMES_PER_BATCH) == 0:
            store.append("reward", play(policy, None)[1].mean().item(), t=games)
        with contextlib.suppress(TimeoutError):  # Then look whether the trainer still lives.
            store.wait("weights", newer_than=version, timeout=1)


def train(folder: str, steps: int, actors: int) -> None:
    torch.set_num_threads(1)
    policy = make_policy()
    optimizer = torch.optim.Adam(policy.parameters(), lr=4e-3)
    with (
        waypost.SharedStore() as store,
        waypost.Run(folder, keep=[waypost.Last(2)], every=20) as run,
    ):
        run.track(policy=policy, optimizer=optimizer, store=store)
        if run.resume():
            print(f"Resumed at step {run.step}, after {store['games']} games.", flush=True)
        store["weights"] = policy.state_dict()
        workers = [
            multiprocessing.Process(target=act, args=(store, number), daemon=True)
            for number in range(actors)
        ]
        for worker in workers:
            worker.start()

        used = {f"moves_{number}": 0 for number in range(actors)}
        for step in range(run.step + 1, steps + 1):
            used = {key: store.wait(key, version, timeout=60) for key, version in used.items()}
            batches = list(store.get_many(used).values())
            moves = {name: torch.cat([each[name] for each in batches]) for name in batches[0]}
            chosen = choices(policy, moves["boards"])
            # The first player wins most games, whatever the moves, so that lead is taken off.
            sides = 1 + 2 * moves["boards"].sum(1)
            advantage = moves["results"] - sides * (sides * moves["results"]).mean()
            gain = chosen.log_prob(moves["cells"]) * advantage + 0.25 * chosen.entropy()
            optimizer.zero_grad()
            (-gain.mean()).backward()
            optimizer.step()
            store["weights"] = policy.state_dict()
            if run.due(step, last=step == steps):
                run.save(step)
                print(f"Step {step}: {store['games']} games played.", flush=True)

        for worker in workers:
            worker.terminate()
        if rewards := [reward for _, reward in store.series("reward")]:
            late = statistics.mean(rewards[-10:])
            print(f"Reward against a random player: {rewards[0]:.2f}, then {late:.2f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=160)
    parser.add_argument("--actors", type=int, default=3)
    args = parser.parse_args()
    train(args.folder, args.steps, args.actors)
