"""A tiny GPT-2 learns to count, with sealed checkpoints. Kill it at any time, and run it again."""

import argparse

import torch
from transformers import AutoModelForCausalLM, GPT2Config, Trainer, TrainingArguments

from waypost.transformers import SealCheckpoints, latest_checkpoint

TOKENS = 32


def train(folder: str, steps: int) -> None:
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=TOKENS, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    counts = [torch.arange(first, first + 8) % TOKENS for first in range(TOKENS)]
    rows = [{"input_ids": count, "labels": count} for count in counts]
    args = TrainingArguments(
        folder,
        max_steps=steps,
        learning_rate=0.01,
        eval_strategy="steps",
        eval_steps=10,
        save_steps=10,
        save_total_limit=2,
        load_best_model_at_end=True,
        report_to="none",
    )
    trainer = Trainer(
        AutoModelForCausalLM.from_config(config),  # type: ignore[no-untyped-call]
        args,
        train_dataset=rows[:24],
        eval_dataset=rows[24:],
        callbacks=[SealCheckpoints()],
    )
    checkpoint = latest_checkpoint(folder)
    print(f"Resuming from {checkpoint}." if checkpoint else "Starting a new run.")
    trainer.train(resume_from_checkpoint=checkpoint)
    print(f"The best is {trainer.state.best_model_checkpoint}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--steps", type=int, default=100)
    options = parser.parse_args()
    train(options.folder, options.steps)
