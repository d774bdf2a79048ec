"""What `gpu.py` measures: a transformer of GPT-2 small's size with Adam, on one device."""

import functools
import importlib.util
import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import waypost
from harness import Row, faster, medians, ms, read_file, remove, timed, within
from peers import Wait, dcp_stager, start_dcp_staging, torch_save_quickly
from workload import flatten, unflatten_into

_TRAINING_S = 3  # Long enough for the copy and the writing of a save to end in.


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, words: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(words, width), nn.Embedding(1024, width)
        blocks = (
            nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True) for _ in range(layers)
        )
        self.blocks = nn.Sequential(*blocks)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        hidden = self.words(tokens) + self.positions.weight[: tokens.shape[1]]
        loss: torch.Tensor = self.blocks(hidden).square().mean()
        return loss


class Bench:
    def __init__(self, folder: Path, rounds: int, is_simulated: bool) -> None:
        self._folder, self._rounds, self._is_real = folder, rounds, not is_simulated
        self._device = torch.device("sim" if is_simulated else "cuda", 0)
        self._steps, self._target = itertools.count(1), folder / "peer"
        self._model, self._optimizer = self._build()
        self._tokens = torch.randint(100, (8, 512) if self._is_real else (1, 4)).to(self._device)
        self._train(2)
        self.size_bytes = sum(each.nbytes for each in flatten(self._state()).values())

    def _build(self) -> tuple[nn.Module, torch.optim.Optimizer]:
        with self._device:
            model = Transformer(768, 12, 50257) if self._is_real else Transformer(64, 1, 300)
        return model, torch.optim.Adam(model.parameters(), lr=1e-5, fused=self._is_real)

    def _state(self) -> dict[str, Any]:
        return {"model": self._model.state_dict(), "optimizer": self._optimizer.state_dict()}

    def _train(self, count: int, before_first_step: Wait = lambda: None) -> None:
        for number in range(count):
            self._model(self._tokens).backward()
            if number == 0:
                before_first_step()
            self._optimizer.step()
            self._optimizer.zero_grad()

    def _timed(self, work: Callable[[], object]) -> float:
        """Until the training stream has done all that the work gave it."""
        stream = getattr(torch, self._device.type).current_stream(self._device)
        stream.synchronize()
        return timed(lambda: (work(), stream.synchronize()))

    def _medians(self, peers: dict[str, Callable[[], float]]) -> dict[str, float]:
        return medians(peers, self._rounds, claim_bytes=1 << 20)

    def _open(self, name: str, overlap: bool) -> waypost.Run:
        run = waypost.Run(self._folder / name, keep=[waypost.Last(1)], overlap=overlap)
        run.track(model=self._model, optimizer=self._optimizer)
        return run

    def _saving(self, run: waypost.Run) -> Callable[[], tuple[Wait, Wait]]:
        return lambda: (lambda: None, run.save(next(self._steps)).wait)

    def _dcp(self, background: bool) -> Callable[[], tuple[Wait, Wait]]:
        stager = dcp_stager(background, on_gpu=self._is_real)

        def start() -> tuple[Wait, Wait]:
            state = self._state()
            if not self._is_real:  # A stager cannot copy from the simulated device.
                state = {key: each.cpu() for key, each in flatten(state).items()}
            return start_dcp_staging(state, self._target, stager)

        return start

    def _peer(self, start: Callable[[], tuple[Wait, Wait]], steps: int) -> Callable[[], float]:
        """`start` returns what waits for the copy, and what waits for the writing."""

        def measure() -> float:
            waits: list[Wait] = []

            def save_and_train() -> None:
                waits.extend(start())
                self._train(steps, waits[0])

            seconds = self._timed(save_and_train)
            waits[1]()
            remove(self._target)
            return seconds

        return measure

    def stall(self) -> list[Row]:
        source = torch.empty(self.size_bytes, dtype=torch.uint8, device=self._device)
        pinned = torch.empty(self.size_bytes, dtype=torch.uint8, pin_memory=self._is_real)
        with self._open("stall", overlap=False) as run:
            times = self._medians(
                {
                    "run.save": self._peer(self._saving(run), 0),
                    "bare": lambda: self._timed(lambda: pinned.copy_(source, non_blocking=True)),
                    "DCP": self._peer(self._dcp(background=False), 0),
                }
            )
        measure, ours = "`run.save` blocks", times["run.save"]
        return [
            within(measure, ours, "a bare pinned transfer", times["bare"], 1.1),
            faster(measure, ours, "DCP with a kept stager", times["DCP"], None),
        ]

    def cost(self) -> list[Row]:
        step_s = self._timed(lambda: self._train(3)) / 3
        count = math.ceil(_TRAINING_S / step_s) if self._is_real else 1

        def with_torch(save: Callable[[Any, Path], None]) -> tuple[Wait, Wait]:
            save(self._state(), self._target)
            return lambda: None, lambda: None

        quickly = functools.partial(torch_save_quickly, on_gpu=self._is_real)
        with self._open("blocking", False) as blocking, self._open("overlap", True) as overlapping:
            starts: dict[str, Callable[[], tuple[Wait, Wait]]] = {
                "no save": lambda: (lambda: None, lambda: None),
                "no save again": lambda: (lambda: None, lambda: None),
                "overlap": self._saving(overlapping),
                "blocking": self._saving(blocking),
                "DCP with a kept stager": self._dcp(background=False),
                "DCP with a kept stager in the background": self._dcp(background=True),
                "`torch.save`": lambda: with_torch(torch.save),
                "`torch.save`, pinned and with no checksums": functools.partial(
                    with_torch, quickly
                ),
            }
            times = self._medians({name: self._peer(each, count) for name, each in starts.items()})
        # A loss below the floor cannot be told from noise, and counts as the floor.
        floor_s = max(abs(times["no save"] - times["no save again"]), times["no save"] / 1000)
        lost = {name: max(seconds - times["no save"], floor_s) for name, seconds in times.items()}
        best_dcp = min((name for name in lost if name.startswith("DCP")), key=lost.__getitem__)
        measure = "Training time lost with `overlap=True`"
        return [
            faster(measure, lost["overlap"], best_dcp, lost[best_dcp], 1),
            *(
                faster(measure, lost["overlap"], name, lost[name], 100)
                for name in lost
                if name.startswith("`torch.save`")
            ),
            Row("Training time lost without it", ms(lost["blocking"])),
        ]

    def resume(self) -> list[Row]:
        with self._open("resume", overlap=False) as run:
            ours = run.save(1, wait=True).wait().path
        torch.save(self._state(), theirs := self._folder / "torch.pt")
        # Neither peer can make a storage on the simulated device.
        device = str(self._device) if self._is_real else "cpu"

        def with_waypost(model: nn.Module, optimizer: torch.optim.Optimizer) -> None:
            with waypost.Run(ours.parent) as run:
                run.track(model=model, optimizer=optimizer)
                run.resume()

        def with_torch(model: nn.Module, optimizer: torch.optim.Optimizer, **options: Any) -> None:
            state = torch.load(theirs, **options)
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])

        loads: dict[str, tuple[Path, Callable[..., None]]] = {
            "run.resume": (ours, with_waypost),
            "`torch.load`": (theirs, functools.partial(with_torch, map_location=device)),
            "`torch.load`, mapped": (
                theirs,
                functools.partial(with_torch, map_location="cpu", mmap=True),
            ),
        }
        if importlib.util.find_spec("safetensors") is not None:
            from safetensors.torch import load_file

            waypost.save(flatten(self._state()), flat := self._folder / "flat.safetensors")
            loads["safetensors"] = (
                flat,
                lambda *into: unflatten_into(load_file(flat, device), *into),
            )

        def peer(path: Path, load: Callable[..., None]) -> float:
            objects = self._build()
            read_file(path)
            return self._timed(lambda: load(*objects))

        times = self._medians({name: functools.partial(peer, *one) for name, one in loads.items()})
        seconds = times.pop("run.resume")
        rows = [faster("Checked resume, warm cache", seconds, *each, 1) for each in times.items()]
        return rows + [Row("safetensors", "not installed")] * ("safetensors" not in times)
