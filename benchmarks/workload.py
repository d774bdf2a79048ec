"""The state that is saved: GPT-2 small with random weights, and Adam's two moments. 1.49 GB."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn


def make_model() -> nn.Module:
    import transformers

    library: Any = transformers
    model: nn.Module = library.GPT2Model(library.GPT2Config())
    return model


def flatten(state: Mapping[str, Any]) -> dict[str, torch.Tensor]:
    """The tensors of a model's and an optimizer's state, for safetensors, which holds no more."""
    flat = {f"model/{name}": tensor for name, tensor in state["model"].items()}
    for index, moments in state["optimizer"]["state"].items():
        flat.update({f"{index}/{name}": tensor for name, tensor in moments.items()})
    return flat


def unflatten_into(
    flat: Mapping[str, torch.Tensor], model: nn.Module, optimizer: torch.optim.Optimizer
) -> None:
    states: dict[Any, dict[str, torch.Tensor]] = {}
    for key, tensor in flat.items():
        owner, name = key.split("/")
        states.setdefault(owner if owner == "model" else int(owner), {})[name] = tensor
    model.load_state_dict(states.pop("model"))
    optimizer.load_state_dict({**optimizer.state_dict(), "state": states})


class Workload:
    def __init__(self, fused: bool = False) -> None:
        torch.manual_seed(0)
        self.model = make_model()
        self.optimizer = torch.optim.Adam(self.model.parameters(), fused=fused or None)
        for parameter in self.model.parameters():
            parameter.grad = torch.randn_like(parameter)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def tracked(self) -> dict[str, Any]:
        return {"model": self.model, "optimizer": self.optimizer}

    def state(self) -> dict[str, Any]:
        return {name: each.state_dict() for name, each in self.tracked().items()}

    def flat_tensors(self) -> dict[str, torch.Tensor]:
        return flatten(self.state())

    def size_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self.flat_tensors().values())
