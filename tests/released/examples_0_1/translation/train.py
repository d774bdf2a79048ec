"""The training loop, and all of the example's use of Waypost."""

import copy
import itertools
import signal
import warnings
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import torch
from torch.utils.data import TensorDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import waypost
from waypost import Best, Last

from .agent import QNetwork, ReplayMemory, decode, td_loss, to_transitions
from .config import DIRECTIONS, Config
from .task import corpus_bleu, make_pairs

warnings.filterwarnings("ignore", "'set_vital'")  # torchdata still calls this part of torch.

# What each reset switch leaves out of the resume. The learning rate lies in the optimizer's
# groups, so a new schedule needs new groups. The best score is in no tracked object.
RESETS = {
    "optimizer": ["optimizer"],
    "scheduler": ["scheduler", "optimizer.param_groups"],
    "data": ["loader"],
    "best": [],
}
TEMPERATURE = 0.02  # Turns values into probabilities, for the perplexity.


@dataclass
class Exploration:
    steps: int = 0

    def next_epsilon(self, config: Config) -> float:
        progress = min(self.steps / config.epsilon_steps, 1)
        self.steps += 1
        return config.epsilon_start + progress * (config.epsilon_end - config.epsilon_start)


class Trainer:
    def __init__(self, config: Config) -> None:
        torch.manual_seed(config.seed)
        self.config = config
        held_out = config.validation_sentences
        sources, references = make_pairs(held_out + config.training_sentences)
        self.validation = sources[:held_out], references[:held_out]
        self.loader = StatefulDataLoader(
            TensorDataset(sources[held_out:], references[held_out:]),
            config.sentences_per_step,
            shuffle=True,
            generator=torch.Generator().manual_seed(config.seed),
        )
        self.batches = (batch for _ in itertools.count() for batch in self.loader)
        self.policy = QNetwork(config.width)
        self.target = copy.deepcopy(self.policy)
        self.optimizer = torch.optim.Adam(
            self.policy.parameters(), config.learning_rate, fused=True
        )
        decay = 0.5 ** (1 / config.learning_rate_half_life)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, decay)
        self.memory = ReplayMemory(config.memory_capacity)
        self.exploration = Exploration()

    def parts(self) -> dict[str, object]:
        """All that training changes, but for the global random generators: Waypost adds those."""
        names = ("policy", "target", "optimizer", "scheduler", "memory", "exploration", "loader")
        return {name: getattr(self, name) for name in names}

    def learn(self, step: int) -> None:
        config = self.config
        sources, references = next(self.batches)
        outputs = decode(self.policy, sources, self.exploration.next_epsilon(config))
        self.memory.add(to_transitions(sources, outputs, references))
        for _ in range(config.updates_per_step):
            batch = self.memory.sample(config.batch_size)
            self.optimizer.zero_grad()
            td_loss(self.policy, self.target, batch, config.discount).backward()  # type: ignore[no-untyped-call]
            self.optimizer.step()
        self.scheduler.step()
        if step % config.sync_every == 0:
            self.target.load_state_dict(self.policy.state_dict())

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        sources, references = self.validation
        ideal = to_transitions(sources, references, references)
        logits = self.policy(ideal.source, ideal.last_word, ideal.position) / TEMPERATURE
        return {
            "loss": td_loss(self.policy, self.target, ideal, self.config.discount).item(),
            "perplexity": torch.nn.functional.cross_entropy(logits, ideal.action).exp().item(),
            "bleu": corpus_bleu(decode(self.policy, sources), references),
        }


def ranked_since(folder: Path, reset: bool) -> int:
    """The step at which the best score was last reset, or 0."""
    latest = waypost.open(folder).latest if folder.exists() else None
    if latest is None:
        return 0
    return latest.step if reset else int(latest.metrics.get("ranked_since", 0))


def train(config: Config, folder: Path, reset: Collection[str] = ()) -> Trainer:
    trainer = Trainer(config)
    # Best ranks every checkpoint that has its metric, so a reset gives the metrics new names.
    # The checkpoints from before it stay, since they were saved under other rules.
    since = ranked_since(folder, "best" in reset)
    suffix = f"_since_{since}" if since else ""
    best = Best(config.keep_best, config.rank_by + suffix, DIRECTIONS[config.rank_by])
    keep: list[Last | Best] = [Last(2), best]

    with waypost.Run(folder, keep=keep, every=config.validate_every, stop_on=signal.SIGTERM) as run:
        run.track(trainer.parts())
        if run.resume(skip=[path for switch in reset for path in RESETS[switch]]):
            print(f"Resumed from step {run.step}.", flush=True)
        for step in range(run.step + 1, config.steps + 1):
            trainer.learn(step)
            if run.due(step, last=step == config.steps):
                scores = trainer.validate()
                metrics = {name + suffix: value for name, value in scores.items()}
                if since:
                    metrics["ranked_since"] = since
                line = "  ".join(f"{name} {value:<9.4g}" for name, value in scores.items())
                print(f"step {step:<5} {line}{' best' * run.is_best(metrics)}", flush=True)
                run.save(step, metrics)
            if run.stopping:
                break
    return trainer
