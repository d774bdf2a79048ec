"""Q-learning. A state is a source, a position and the last word; an action is the next word."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from .task import END, ENGLISH, FRENCH, LENGTH, rewards


class QNetwork(nn.Module):
    """Gives a value to each next word, from the last one and the source around this position."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.english = nn.Embedding(len(ENGLISH), width)
        self.french = nn.Embedding(len(FRENCH), width)
        self.place = nn.Embedding(LENGTH, width)
        self.hidden = nn.Linear(5 * width, 4 * width)
        self.values = nn.Linear(4 * width, len(FRENCH))
        nn.init.zeros_(self.values.weight)  # Random values would drown the first small rewards.
        nn.init.zeros_(self.values.bias)

    def forward(self, source: Tensor, last_word: Tensor, position: Tensor) -> Tensor:
        padded = nn.functional.pad(source, (1, 1), value=END)
        window = padded.gather(1, position[:, None] + torch.arange(3))
        state = [self.english(window).flatten(1), self.french(last_word), self.place(position)]
        values: Tensor = self.values(self.hidden(torch.cat(state, 1)).relu())
        return values


@torch.no_grad()
def decode(policy: QNetwork, sources: Tensor, epsilon: float = 0.0) -> Tensor:
    """Writes the word of highest value, or a random one with the chance `epsilon`."""
    count = len(sources)
    outputs, word = torch.full_like(sources, END), torch.full((count,), END)
    for position in range(LENGTH):
        word = policy(sources, word, torch.full((count,), position)).argmax(1)
        if epsilon:  # Validation must draw nothing, or the time of a save would change the run.
            word = torch.randint_like(word, len(FRENCH)).where(torch.rand(count) < epsilon, word)
        if position:
            word[outputs[:, position - 1] == END] = END
        outputs[:, position] = word
    return outputs


class Transitions(NamedTuple):
    """One row for each word. The next state is `(source, action, position + 1)`."""

    source: Tensor
    last_word: Tensor
    position: Tensor
    action: Tensor
    reward: Tensor
    done: Tensor


def to_transitions(sources: Tensor, outputs: Tensor, references: Tensor) -> Transitions:
    last_words = nn.functional.pad(outputs[:, :-1], (1, 0), value=END)
    written = last_words != END
    written[:, 0] = True
    row, position = written.nonzero(as_tuple=True)
    action, reward = outputs[written], rewards(outputs, references)[written]
    done = (action == END) | (position == LENGTH - 1)
    return Transitions(sources[row], last_words[written], position, action, reward, done)


@torch.no_grad()
def td_targets(target: QNetwork, batch: Transitions, discount: float) -> Tensor:
    """The reward and the discounted value of the next state; at the end, the reward alone."""
    next_position = (batch.position + 1).clamp(max=LENGTH - 1)
    future = target(batch.source, batch.action, next_position).amax(1)
    return torch.where(batch.done, batch.reward, batch.reward + discount * future)


def td_loss(policy: QNetwork, target: QNetwork, batch: Transitions, discount: float) -> Tensor:
    values = policy(batch.source, batch.last_word, batch.position)
    chosen = values.gather(1, batch.action[:, None])[:, 0]
    return nn.functional.mse_loss(chosen, td_targets(target, batch, discount))


class ReplayMemory:
    """The newest transitions. `state_dict` and `load_state_dict` are all that Waypost needs."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.columns: dict[str, Tensor] = {}

    def add(self, transitions: Transitions) -> None:
        for name, new in transitions._asdict().items():
            self.columns[name] = torch.cat([self.columns.get(name, new[:0]), new])[-self.capacity :]

    def sample(self, count: int) -> Transitions:
        rows = torch.randint(len(self.columns["action"]), (count,))
        return Transitions(**{name: column[rows] for name, column in self.columns.items()})

    def state_dict(self) -> dict[str, Tensor]:
        return dict(self.columns)

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self.columns = dict(state)
