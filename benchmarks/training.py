"""The training time that a save costs in all. Training keeps every core busy, so work in the
background takes time from it too."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import torch

import waypost
from harness import Row, Setting, faster, medians, ms, then_remove, timed
from peers import Wait, dcp_stager, start_dcp, torch_save_and_sync


def cost(setting: Setting) -> list[Row]:
    import transformers

    model: Any = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5, fused=True)
    tokens = torch.randint(model.config.vocab_size, (2, 64))
    steps, target = itertools.count(1), setting.folder / "peer"
    runs = {
        overlap: waypost.Run(setting.folder / str(overlap), keep=[waypost.Last(1)], overlap=overlap)
        for overlap in (False, True)
    }
    for run in runs.values():
        run.track(model=model, optimizer=optimizer)

    stager = dcp_stager(background=False)

    def state() -> dict[str, Any]:
        return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}

    def train(count: int) -> None:
        for _ in range(count):
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)

    train(2)
    count = math.ceil(4 / timed(lambda: train(1)))  # Four seconds, in which any save can finish.

    def loop(start: Callable[[], Wait | None]) -> Callable[[], float]:
        def save_and_train() -> None:
            wait = start()
            train(count)
            if wait is not None:
                wait()

        return then_remove(target, save_and_train)

    times = medians(
        {
            "no save": loop(lambda: None),
            "run.save": loop(lambda: runs[False].save(next(steps)).wait),
            "overlap": loop(lambda: runs[True].save(next(steps)).wait),
            "torch": loop(lambda: torch_save_and_sync(state(), target)),
            "DCP, defaults": loop(lambda: start_dcp(state(), target)),
            "DCP, kept stager": loop(lambda: start_dcp(state(), target, stager)),
        },
        setting.rounds,
    )
    for run in runs.values():
        run.close()
    lost = {name: seconds - times["no save"] for name, seconds in times.items()}

    def compare(measure: str, ours: float, peer: str, theirs: float, target: float) -> Row:
        # A difference this small is noise, and may be negative, so a ratio would mean nothing.
        if min(ours, theirs) < times["no save"] / 20:
            return Row(measure, f"{ms(ours)} against {ms(theirs)} for {peer}: within the noise")
        return faster(measure, ours, peer, theirs, target)

    return [
        compare(f"Training time lost to {ours}", lost[name], peer, lost[theirs], target)
        for name, ours in (("run.save", "`run.save`"), ("overlap", "it with `overlap=True`"))
        for theirs, peer, target in (
            ("DCP, kept stager", "DCP with a kept stager", 1),
            ("DCP, defaults", "DCP with its defaults", 1),
            ("torch", "`torch.save` + fsync", 4),
        )
    ]
