"""What the processes of one training say to each other."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from transformers import TrainingArguments

_T = TypeVar("_T")


def wait_for_all_ranks(args: TrainingArguments) -> None:
    if args.world_size > 1:
        ranks: Any = args.distributed_state
        ranks.wait_for_everyone()


def on_any_rank(args: TrainingArguments, is_true: bool) -> bool:
    if args.world_size == 1:
        return is_true
    count = torch.tensor(int(is_true), device=args.device)
    torch.distributed.all_reduce(count)
    return bool(count)


def from_first_rank(args: TrainingArguments, function: Callable[[], _T]) -> _T:
    """Calls `function` on rank 0. Every rank returns its result, or raises its error."""
    if args.world_size == 1:
        return function()
    outcome: list[Any] = [None, None]
    if args.process_index == 0:
        try:
            outcome[0] = function()
        except Exception as error:
            outcome[1] = error
    torch.distributed.broadcast_object_list(outcome)
    result: _T = outcome[0]
    if outcome[1] is not None:
        raise outcome[1]
    return result
