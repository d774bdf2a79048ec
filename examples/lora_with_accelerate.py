"""Fine-tunes a language model with LoRA, and leaves an adapter that PEFT's from_pretrained loads.

    python examples/lora_with_accelerate.py runs/lora
    accelerate launch --num_processes 2 examples/lora_with_accelerate.py runs/lora

Kill it at any time, and run it again: it ends with the same adapter. By default the base is a tiny
GPT-2 with random weights, so nothing is downloaded. The task is to count.
"""

import argparse
import signal
from pathlib import Path
from typing import Any

import torch
from accelerate import Accelerator  # type: ignore[import-untyped, unused-ignore]
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, GPT2Config

from waypost import Last, Trainable
from waypost.accelerate import Run

TOKENS = 32


def base_model(name: str | None) -> Any:
    """Checkpoints leave the base out, so it must be the same at every start."""
    torch.manual_seed(0)
    if name is not None:
        return AutoModelForCausalLM.from_pretrained(name)
    config = GPT2Config(
        vocab_size=TOKENS, n_embd=32, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
    )
    config.initializer_range = 0.3  # A frozen head needs weights large enough to tell tokens apart.
    return AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]


def train(folder: Path, base: str | None, epochs: int, precision: str) -> None:
    accelerator = Accelerator(gradient_accumulation_steps=2, mixed_precision=precision)
    lora = LoraConfig(r=8, lora_alpha=16, lora_dropout=0.1, target_modules="all-linear")
    model: Any = get_peft_model(base_model(base), lora)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, start_factor=0.1, total_iters=4)
    counts: Any = [torch.arange(first, first + 8) % TOKENS for first in range(TOKENS)]
    loader = DataLoader[torch.Tensor](counts, batch_size=4, shuffle=True)
    model, optimizer, scheduler, loader = accelerator.prepare(model, optimizer, scheduler, loader)

    with Run(accelerator, folder, keep=Last(2), every=10, stop_on=signal.SIGTERM) as run:
        run.track(model=Trainable(model))  # Only the LoRA weights are saved.
        if run.resume():
            accelerator.print(f"Resuming after step {run.step}, in epoch {run.epoch}.")
        step = run.step
        model.train()
        for epoch in range(run.epoch, epochs):
            for batch in loader:
                with accelerator.accumulate(model):
                    loss = model(input_ids=batch, labels=batch).loss
                    accelerator.backward(loss)
                    optimizer.step()
                    scheduler.step()
                    optimizer.zero_grad()
                step += 1
                if run.due(step, last=step == epochs * len(loader)):
                    run.save(step, {"loss": loss})
                    accelerator.print(f"Epoch {epoch}, step {step}: loss {loss.item():.3f}")
                if run.stopping:
                    return

    if accelerator.is_main_process:
        accelerator.unwrap_model(model).save_pretrained(folder / "adapter")
        print(f"The adapter is in {folder / 'adapter'}.")
    accelerator.end_training()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--base", help="the name or folder of a causal language model")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--precision", choices=["no", "bf16", "fp16"], default="bf16")
    options = parser.parse_args()
    train(options.folder, options.base, options.epochs, options.precision)
