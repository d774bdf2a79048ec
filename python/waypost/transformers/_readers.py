"""Tells whether a save must be on disk before the Trainer goes on."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Collection
from typing import Any

from transformers import Trainer, TrainerCallback

from waypost.transformers._internals import SAVING_METHODS, UPLOAD_SWITCHES, Hooked

_STOCK_PACKAGES = ("transformers.", "peft.")


def may_be_used_at_once(trainer: Any, own_callbacks: Collection[object]) -> bool:
    """Whether a callback, a subclass or the model could open a file right after it was saved."""
    others = [each for each in trainer.callback_handler.callbacks if each not in own_callbacks]
    overrides = [
        (name, vars(owner)[name])
        for owner in (trainer, *type(trainer).__mro__)
        for name in SAVING_METHODS
        if owner not in (Hooked, Trainer) and name in vars(owner)
    ]
    overrides += [
        ("save_pretrained", vars(owner)["save_pretrained"])
        for owner in type(trainer.model).__mro__
        if "save_pretrained" in vars(owner) and not owner.__module__.startswith(_STOCK_PACKAGES)
    ]
    return any(map(_acts_on_saves, others)) or not all(
        inspect.isfunction(method) and _ends_with_super(method, name) for name, method in overrides
    )


def _acts_on_saves(callback: Any) -> bool:
    handler = getattr(callback.on_save, "__func__", None)
    if handler is TrainerCallback.on_save:
        return False
    switch = UPLOAD_SWITCHES.get(getattr(handler, "__qualname__", "").removesuffix(".on_save"))
    return switch is None or getattr(callback, switch, True) not in (False, "false")


@functools.cache
def _ends_with_super(method: Callable[..., Any], name: str) -> bool:
    """Whether an override calls `super()` once, as the last thing that it does."""
    try:
        (function,) = ast.parse(textwrap.dedent(inspect.getsource(method))).body
    except (OSError, SyntaxError, ValueError):
        return False
    if not isinstance(function, ast.FunctionDef) or function.decorator_list:
        return False
    last = ast.unparse(function.body[-1]).removeprefix("return ")
    return last.startswith(f"super().{name}(") and ast.unparse(function).count(f".{name}(") == 1
