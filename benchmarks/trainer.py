"""How long a save holds up the Hugging Face Trainer, with and without `attach`."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import Queue
from typing import Any

import torch

from harness import Row, Setting, faster, medians, remove


class _Paused:
    """A Trainer on a thread of its own, which takes one step and saves each time it is told to."""

    def __init__(self, folder: Path, attach_options: dict[str, Any] | None) -> None:
        import transformers

        from waypost.transformers import attach

        library: Any = transformers
        self._folder = folder
        self._go: Queue[bool] = Queue()
        self._stalls: Queue[float] = Queue()
        self._ended_s: float | None = None
        torch.manual_seed(0)
        model = library.GPT2LMHeadModel(library.GPT2Config(n_layer=6))  # The shapes of distilgpt2.
        args = library.TrainingArguments(
            str(folder),
            max_steps=1000,
            save_steps=1,
            per_device_train_batch_size=1,
            logging_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        rows = [{"input_ids": row, "labels": row} for row in torch.arange(8000).reshape(1000, 8)]
        timer = library.TrainerCallback()
        timer.on_step_begin, timer.on_step_end = self._on_step_begin, self._on_step_end
        trainer = library.Trainer(model, args, train_dataset=rows, callbacks=[timer])
        trainer.remove_callback(library.PrinterCallback)
        self.train = (
            trainer if attach_options is None else attach(trainer, **attach_options)
        ).train

    def _on_step_begin(self, *_: Any, **kwargs: Any) -> None:
        self._stalls.put(0 if self._ended_s is None else time.perf_counter() - self._ended_s)

    def _on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stalls.put(state.global_step)
        if not self._go.get():
            control.should_training_stop, control.should_save = True, False
        self._ended_s = time.perf_counter()

    def await_step(self) -> float:
        """Returns the stall before the step. The save is then durable, and is removed."""
        stall_s, step = self._stalls.get(timeout=600), self._stalls.get(timeout=600)
        if step > 1:
            while not (saved := self._folder / f"checkpoint-{step - 1}").exists():
                time.sleep(0.05)
            time.sleep(0.5)
            remove(saved)
        return stall_s

    def save(self) -> float:
        self._go.put(True)
        return self.await_step()

    def stop(self) -> None:
        self._go.put(False)


def _started(pool: ThreadPoolExecutor, jobs: dict[str, _Paused]) -> Iterator[Any]:
    for job in jobs.values():
        yield pool.submit(job.train)
        job.await_step()


def trainer(setting: Setting) -> list[Row]:
    options: dict[str, Any] = {"attach": {}, "attach, waiting": {"wait": True}, "stock": None}
    jobs = {name: _Paused(setting.folder / name, each) for name, each in options.items()}
    with ThreadPoolExecutor(len(jobs)) as pool:
        try:
            trainings = list(_started(pool, jobs))
            times = medians({name: job.save for name, job in jobs.items()}, setting.rounds)
        finally:
            for job in jobs.values():
                job.stop()
    for training in trainings:
        training.result()
    peer = "the stock Trainer, which does not sync"
    return [
        faster("A save with `attach` blocks", times["attach"], peer, times["stock"], 8),
        faster("With `wait=True`", times["attach, waiting"], peer, times["stock"], None),
    ]
