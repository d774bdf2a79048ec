"""The state that is saved: the weights of GPT-2 small, with Adam's two moments. 1.49 GB."""

from typing import Any

import torch
from torch import nn

WIDTH, LAYERS, WORDS, POSITIONS = 768, 12, 50257, 1024


def make_model() -> nn.Module:
    blocks = [
        nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, batch_first=True) for _ in range(LAYERS)
    ]
    return nn.ModuleDict(
        {
            "words": nn.Embedding(WORDS, WIDTH),
            "positions": nn.Embedding(POSITIONS, WIDTH),
            "blocks": nn.Sequential(*blocks),
            "norm": nn.LayerNorm(WIDTH),
        }
    )


class Workload:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self.model = make_model()
        self.optimizer = torch.optim.Adam(self.model.parameters())
        for parameter in self.model.parameters():
            parameter.grad = torch.randn_like(parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def tracked(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer}

    def state(self) -> dict[str, Any]:
        return {name: each.state_dict() for name, each in self.tracked().items()}

    def flat_tensors(self) -> dict[str, torch.Tensor]:
        """For safetensors, which holds nothing else."""
        flat = {f"model/{name}": tensor for name, tensor in self.model.state_dict().items()}
        for index, state in self.optimizer.state_dict()["state"].items():
            flat.update({f"{index}/{name}": tensor for name, tensor in state.items()})
        return flat

    def size_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.flat_tensors().values())
