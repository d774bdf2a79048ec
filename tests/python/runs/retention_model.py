"""A plain model of what the documentation says a run keeps, whatever its checkpoints' shape.

Saves form a tree, in which a rewind starts a branch. A *place* is a run's folder or its mirror. The
*line* of a place is its sound checkpoints on the way to its newest, and is what the rules judge.
"""

import enum
import math
from dataclasses import dataclass, field

from waypost import Best, Last


@dataclass(eq=False)
class Save:
    number: int
    name: str
    step: int
    own_metrics: dict = field(repr=False)
    rules: frozenset = field(repr=False)
    parent: "Save | None" = field(repr=False)
    pinned: bool = False
    diverged: bool = False
    slim: bool = False
    imported: bool = field(default=False, repr=False)
    late_metrics: dict = field(default_factory=dict, repr=False)  # As far as the journal has them.
    files: dict = field(default_factory=dict, repr=False)  # The bytes that were saved, by key.

    @property
    def metrics(self):
        return self.own_metrics | self.late_metrics


class Harm(enum.Enum):
    HIDDEN = "Only reading every byte shows it."
    FOUND = "It was hidden, and the journal now tells of it."
    EVIDENT = "A listing shows it."
    NO_RECORD = "Only the journal can say which save it was."
    DISOWNED = "Nothing says that it is the run's."


def ancestry(save):
    line = []
    while save is not None:
        line.append(save)
        save = save.parent
    return line[::-1]


def ranking(saves, best):
    sign = 1 if best.mode == "min" else -1
    scored = [each for each in saves if not math.isnan(each.metrics.get(best.metric, math.nan))]
    return sorted(scored, key=lambda each: (sign * each.metrics[best.metric], each.number))


def wanted_by(keep, saves):
    if isinstance(keep, Last):
        return saves[-keep.n :]
    if isinstance(keep, Best):
        return ranking(saves, keep)[: keep.n]
    return {each.step // keep.interval: each for each in reversed(saves)}.values()


def best_rules(rules):
    return [each for each in rules if isinstance(each, Best)]


def lacks_a_metric(rules, line):
    named = {each.metric for each in best_rules(rules)}
    return bool(named - {name for each in line for name in each.metrics})


def wanted(rules, line, in_doubt):
    """What the rules keep, whether or not those in doubt and the diverged count. The newest stays,
    and so does the newest that can be resumed from."""
    trusted = [each for each in line if each not in in_doubt]
    lines = [line, trusted, *([x for x in saves if not x.diverged] for saves in (line, trusted))]
    resumable = [each for each in line if not (each.diverged or each.slim)]
    kept = {x for keep in rules for saves in lines for x in wanted_by(keep, saves)}
    return {*kept, *line[-1:], *resumable[-1:]}


def unwanted(rules, line, in_doubt):
    if not rules or lacks_a_metric(rules, line):
        return []
    kept = wanted(rules, line, in_doubt)
    return [each for each in line if not (each in kept or each in in_doubt or each.pinned)]


def needless_in_whole(rules, line):
    """What no rule that needs all of it keeps, or could once a metric is reported."""
    if not rules or lacks_a_metric(rules, line):
        return []
    whole = [each for each in rules if each.only is None]
    in_part = wanted(rules, line, []) - wanted(whole, line, [])
    return [each for each in in_part if not (each.pinned or lacks_a_metric(whole, [each]))]


def trainer_rules(limit, ranked_by, best_name, line):
    """The rules that keep what the Trainer would. Its limit counts its best checkpoint too."""
    if limit is None:
        return []
    best = next((each for each in line if each.name == best_name), None)
    is_older = best is not None and best not in line[-limit:]
    is_ranked = best is not None and ranked_by is not None and ranked_by.metric in best.metrics
    return [Last(max(1, limit - is_older))] + [ranked_by] * is_ranked


class Place:
    """The checkpoints in one place, and what has happened to each."""

    def __init__(self, history):
        self.history = history  # Every save of the run, oldest first.
        self.harms = {}  # For each save that is here, its Harm or None.
        self.held = []
        self.unjournaled = set()  # The saves about which the journal has no sound line.

    def present(self):
        return sorted(self.harms, key=lambda each: each.number)

    def having(self, *harms):
        return [each for each in self.present() if self.harms[each] in harms]

    def sound(self):
        return self.having(None)

    def known_as(self, save):
        """The save that a checkpoint can be told to be, if any."""
        if self.harms[save] is Harm.NO_RECORD:
            namesakes = [each for each in self.history if each.name == save.name]
            namesakes = [each for each in namesakes if each not in self.unjournaled]
            return namesakes[-1] if namesakes else None
        return None if self.harms[save] is Harm.DISOWNED else save

    def head(self):
        """The newest, sound or not."""
        known = filter(None, map(self.known_as, self.harms))
        return max(known, key=lambda each: each.number, default=None)

    def line(self):
        ancestors = set(ancestry(self.head()))
        return [each for each in self.sound() if each in ancestors]

    def latest(self):
        return (self.line() or self.sound() or [None])[-1]

    def best(self, rules):
        ranked = ranking(self.line(), best_rules(rules)[0])
        return min(ranked, key=lambda each: each.diverged, default=None)

    def with_copies_from(self, other):
        """The place that would hold the better copy of each checkpoint of the two."""
        both, order = Place(self.history), [None, *Harm]
        for save, harm in [*self.harms.items(), *other.harms.items()]:
            both.harms[save] = min(harm, both.harms.get(save, harm), key=order.index)
        both.unjournaled = self.unjournaled & other.unjournaled
        return both

    def to_retire(self, rules, in_doubt=(), among=None):
        """What goes after a save. By default the rules judge the line, and retire their own."""
        line = [each for each in self.line() if among is None or each in among]
        going = unwanted(rules, line, in_doubt)
        if rules and line and line[-1].diverged and not lacks_a_metric(rules, line):
            earlier = [x for x in self.sound() if x not in line and x.number < line[-1].number]
            going += [each for each in earlier if each.diverged and not each.pinned]
        return [
            each
            for each in going
            if each not in self.held and (among is not None or each.rules == frozenset(rules))
        ]

    def to_prune(self, rules, in_doubt=()):
        line = self.line()
        if not line or lacks_a_metric(rules, line):
            return []
        older = [each for each in self.sound() if each.number < line[-1].number]
        if all(each.diverged or each.slim for each in line):
            older = []
        abandoned = [each for each in older if each not in line and not each.pinned]
        free = [each for each in abandoned if each not in self.held and each not in in_doubt]
        return {*self.to_retire(rules, in_doubt, among=line), *free}

    def remove(self, saves):
        for save in saves:
            del self.harms[save]
