"""English to French in a tiny grammar: "the red cat sees a dog", "le chat rouge voit un chien"."""

import functools
import itertools
import random

import torch
from sacrebleu.metrics.bleu import BLEU
from torch import Tensor

ARTICLES = {"the": "le", "a": "un"}
ADJECTIVES = {"red": "rouge", "black": "noir", "calm": "calme", "shy": "timide"}
NOUNS = {"cat": "chat", "dog": "chien", "wolf": "loup", "horse": "cheval", "fox": "renard"}
VERBS = {"sees": "voit", "hears": "entend", "follows": "suit", "wakes": "réveille"}
DICTIONARY = ARTICLES | ADJECTIVES | NOUNS | VERBS

# A sentence is a row of LENGTH word numbers, filled up with END.
END, LENGTH = 0, 8
ENGLISH, FRENCH = ["", *DICTIONARY], ["", *DICTIONARY.values()]

_PHRASES = list(itertools.product(ARTICLES, ["", *ADJECTIVES], NOUNS))
SENTENCE_COUNT = len(_PHRASES) * len(VERBS) * len(_PHRASES)

_BLEU = BLEU(tokenize="none", effective_order=True)


def _row(words: list[str], vocabulary: list[str]) -> list[int]:
    numbers = [vocabulary.index(word) for word in words if word]
    return numbers + [END] * (LENGTH - len(numbers))


def make_pairs(count: int) -> tuple[Tensor, Tensor]:
    """Different English sentences and their translations, always in the same order."""
    sentences = list(itertools.product(_PHRASES, VERBS, _PHRASES))
    random.Random(0).shuffle(sentences)
    sources, references = [], []
    for subject, verb, thing in sentences[:count]:
        english = [*subject, verb, *thing]
        reordered = [english[i] for i in (0, 2, 1, 3, 4, 6, 5)]  # Adjectives follow their nouns.
        sources.append(_row(english, ENGLISH))
        references.append(_row([DICTIONARY[word] for word in reordered if word], FRENCH))
    return torch.tensor(sources), torch.tensor(references)


def text(row: list[int], vocabulary: list[str] = FRENCH) -> str:
    return " ".join(vocabulary[word] for word in row if word != END)


@functools.lru_cache(maxsize=100_000)
def _sentence_bleu(output: str, reference: str) -> float:
    return _BLEU.sentence_score(output, [reference]).score / 100


def rewards(outputs: Tensor, references: Tensor) -> Tensor:
    """What each word adds to the sentence BLEU, so that a row sums to that, from 0 to 1."""
    scores = [
        [0.0] + [_sentence_bleu(text(output[: i + 1]), reference) for i in range(LENGTH)]
        for output, reference in zip(outputs.tolist(), map(text, references.tolist()), strict=True)
    ]
    return torch.tensor(scores).diff()


def corpus_bleu(outputs: Tensor, references: Tensor) -> float:
    """From 0 to 100."""
    ours, theirs = ([text(row) for row in rows.tolist()] for rows in (outputs, references))
    return float(_BLEU.corpus_score(ours, [theirs]).score)
