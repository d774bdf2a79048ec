"""The settings, which are read from a YAML file and checked before anything is saved."""

import contextlib
import math
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

import yaml

from .task import SENTENCE_COUNT

DIRECTIONS: dict[str, Literal["min", "max"]] = {"loss": "min", "perplexity": "min", "bleu": "max"}


class ConfigError(ValueError):
    pass


@dataclass(frozen=True)
class Config:
    """config.yaml explains the fields."""

    seed: int
    steps: int
    training_sentences: int
    validation_sentences: int
    sentences_per_step: int
    epsilon_start: float
    epsilon_end: float
    epsilon_steps: int
    width: int
    memory_capacity: int
    updates_per_step: int
    batch_size: int
    discount: float
    sync_every: int
    learning_rate: float
    learning_rate_half_life: int
    validate_every: int
    rank_by: str
    keep_best: int


def _checked(name: str, kind: object, value: Any) -> Any:
    if name == "rank_by":
        valid, wanted = value in list(DIRECTIONS), f"one of {', '.join(DIRECTIONS)}"
    elif name == "seed":
        valid, wanted = type(value) is int and 0 <= value < 2**64, "a whole number below 2**64"
    elif kind is int:
        valid, wanted = type(value) is int and value >= 1, "a whole number of at least 1"
    else:
        with contextlib.suppress(ValueError):
            value = float(str(value))  # YAML takes 1e-3 for a string.
        if name == "learning_rate":
            valid, wanted = type(value) is float and 0 < value < math.inf, "a number above 0"
        else:
            valid, wanted = type(value) is float and 0 <= value <= 1, "a number from 0 to 1"
    if not valid:
        raise ConfigError(f"{name} must be {wanted}, not {value!r}")
    return value


def _parse(values: object) -> Config:
    if not isinstance(values, dict):
        raise ConfigError("it must hold lines such as 'steps: 800'")
    kinds = {field.name: field.type for field in fields(Config)}
    if unknown := [name for name in values if name not in kinds]:
        raise ConfigError(f"{unknown[0]!r} is no setting; they are {', '.join(kinds)}")
    if missing := [name for name in kinds if name not in values]:
        raise ConfigError(f"add a value for {', '.join(missing)}")
    config = Config(**{name: _checked(name, kinds[name], values[name]) for name in kinds})
    if config.training_sentences + config.validation_sentences > SENTENCE_COUNT:
        raise ConfigError(
            f"training_sentences and validation_sentences must add up to at most {SENTENCE_COUNT}"
        )
    return config


def read_config(path: Path) -> Config:
    try:
        return _parse(yaml.safe_load(path.read_bytes()))
    except (OSError, yaml.YAMLError, ConfigError) as error:
        raise ConfigError(f"cannot use {path}: {error}") from None
