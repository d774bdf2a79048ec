"""A tiny GPT-2 under the real Trainer. Importing this skips a test file where that is missing."""

import os
import resource
import signal
import socket
import sys
import time

import pytest
import torch

from support import cli_json, names
from support.faults import child

os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
pytest.importorskip("transformers")
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

from waypost.transformers import SealCheckpoints, latest_checkpoint
from waypost.transformers._internals import loadable_rng_state

needs_stop_saves = pytest.mark.skipif(
    not hasattr(TrainingArguments, "enable_jit_checkpoint"),
    reason="this version of Transformers does not save on SIGTERM",
)
ROWS = [{"input_ids": row, "labels": row} for row in torch.arange(32).reshape(8, 4) % 16]
SCORES = {2: 5.0, 4: 1.0, 6: 4.0, 8: 3.0, 10: 2.0}
RANKED = {
    "eval_strategy": "steps",
    "eval_steps": 2,
    "load_best_model_at_end": True,
    "metric_for_best_model": "score",
    "greater_is_better": False,
}


class On(TrainerCallback):
    """Acts at one event of one step."""

    def __init__(self, event, step, action):
        setattr(self, event, lambda args, state, control, **_: self.act(state))
        self.step, self.action = step, action

    def act(self, state):
        if state.global_step == self.step:
            self.action()


def gpt2(width=8):
    config = GPT2Config(
        vocab_size=16,
        n_positions=4,
        n_embd=width,
        n_layer=1,
        n_head=1,
        bos_token_id=0,
        eos_token_id=0,
    )
    return GPT2LMHeadModel(config)


def make(folder, *callbacks, seal=True, kind=Trainer, model=gpt2, **options):
    torch.manual_seed(0)
    fixed = {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "learning_rate": 0.01}
    usual = {"max_steps": 10, "save_steps": 2, "per_device_train_batch_size": 2}
    trainer = kind(
        model(),
        TrainingArguments(str(folder), **{**fixed, **usual, **options}),
        train_dataset=ROWS,
        eval_dataset=ROWS[:1],
        compute_metrics=lambda _: {"score": SCORES.get(trainer.state.global_step, 9.0)},
        callbacks=[*callbacks, *([SealCheckpoints()] if seal else [])],
    )
    return trainer


def train(folder, *callbacks, resume=None, **options):
    trainer = make(folder, *callbacks, **options)
    with loadable_rng_state():
        trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def steps(folder):
    return sorted(int(name.removeprefix("checkpoint-")) for name in names(folder))


def latest(folder):
    return int(latest_checkpoint(folder).rpartition("-")[2])


def rows(folder, status=0):
    listing = cli_json("ls", folder, status=status)
    return {row["step"]: row["status"] for row in listing["checkpoints"]}


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def killed(function, by=signal.SIGKILL):
    with child(function) as process:
        process.join(120)
        assert process.exitcode == -by


def die_in_the_optimizers_file(limit_bytes=10_000):
    """The weights are written first, and are smaller."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, limit_bytes))
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115


def preempt(trainer):
    """Sends SIGTERM, and waits until the Trainer has taken note of it."""
    (jit,) = [each for each in trainer.callback_handler.callbacks if "JIT" in str(each)]
    manager = getattr(jit.jit_manager, "_manager", jit.jit_manager)
    manager.kill_wait = 0
    os.kill(os.getpid(), signal.SIGTERM)
    while not manager.is_checkpoint_requested:
        time.sleep(0.01)


def on_two_ranks(job, exitcode=0):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def rank(number):
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
        os.environ.update(RANK=str(number), LOCAL_RANK=str(number), OMP_NUM_THREADS="1")
        os.environ.update(WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
        job(number)

    with child(rank, 0) as first, child(rank, 1) as second:
        for process in (first, second):
            process.join(120)
            assert process.exitcode == exitcode
