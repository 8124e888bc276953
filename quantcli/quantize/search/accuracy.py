"""Raising the precision of as few layers and tables as possible, until the drift gates hold."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from quantcli.data.split import split
from quantcli.evaluate.job import Job
from quantcli.evaluate.record import Verdict
from quantcli.quantize.samples import Samples
from quantcli.quantize.search.levels import ACTIVATIONS, FLOAT, WIDE, Levels
from quantcli.quantize.search.trials import Trials
from quantcli.quantize.search.validation import Validation
from quantcli.system.errors import DataError

_MOST_SAMPLES = 192
# Each step of giving back takes this many trials at most, so the search grows with the model's
# size and not with its square.
_MOST_RETURNS = 8
# The share of the weights in 16 bits beyond which size counts for more than speed.
_MUCH_ROOM = 0.25


def slack(verdicts: Sequence[Verdict], doubts: float) -> float:
    """The least relative margin of any gate; negative where one fails, or could on new data.

    A doubt is a measure's distance to the bad end of its 95% interval.
    """
    return min(_slack(verdict, doubts) for verdict in verdicts)


def _slack(verdict: Verdict, doubts: float) -> float:
    if verdict.margin is None or verdict.value is None or verdict.limit is None:
        return -math.inf
    doubt = 0.0
    if verdict.interval is not None:
        low, high = verdict.interval
        is_low_bad = verdict.gate.startswith("min") == (doubts > 0)
        doubt = verdict.value - low if is_low_bad else high - verdict.value
    return (verdict.margin - doubts * max(doubt, 0)) / (abs(verdict.limit) or 1)


class AccuracySearch:
    """Find how many of the worst layers have to be raised, then give back what can be.

    The validation set is too small to judge a gate on, so the fitted samples serve as well. Those
    flatter a model, so the answer is confirmed on the validation set alone.
    """

    def __init__(self, job: Job, samples: Samples, validation: Validation, trials: Trials) -> None:
        self._trials, self._unseen = trials, validation if samples.validation else None
        fitted = samples.fitting
        if fitted.samples > _MOST_SAMPLES:
            fitted = split(fitted, _MOST_SAMPLES / fitted.samples, job.config.seed)[1] or fitted
        searched = samples.validation + fitted
        self._searched = Validation(job, validation.task, searched)
        # One doubt is for these samples. The gates are judged on others, which vary more the
        # fewer they are.
        self._doubts = 1 + max(1, math.sqrt(searched.samples / samples.evaluation.samples))
        layers = trials.plan.layers
        self._sizes = {
            x.layer.name: x.layer.weights
            for x in layers
            if (x.input or x.dynamic) and not trials.plan.target.all_integer
        }
        self._tried: list[tuple[float, Levels]] = []

    def is_met(self, levels: Levels) -> bool:
        """Whether the model passes with every method, as a run without `--tune` makes it."""
        return self._holds(levels, thorough=True) and self._is_confirmed(levels, 0, thorough=True)

    def gains_by_refitting(self, levels: Levels) -> bool:
        """Refitting flatters the fitted samples most, so the others have to prefer it too."""
        if self._unseen:
            quick, thorough = (
                slack(self._unseen.verdicts(self._trials.build(levels, x)), 0)
                for x in (False, True)
            )
            if thorough < quick:
                return False
        return self.is_met(levels)

    def run(self, ranked: list[str]) -> tuple[Levels, bool]:
        """The levels, and whether they meet the gates. If not, they came closest."""
        if found := self._fewest(ranked):
            self._spread(self._narrowed(self._pruned(found)), ranked)
        held = [levels for margin, levels in reversed(self._tried[1:]) if margin >= 0]
        # One odd sample among so few may fail every trial, so it is enough if it could be chance.
        for doubts in (0, -1):
            for levels in held:
                if self._is_confirmed(levels, doubts):
                    return levels, True
        return max(self._tried, key=lambda trial: (trial[0], -len(trial[1])))[1], False

    def _holds(self, levels: Levels, thorough: bool = False) -> bool:
        verdicts = self._searched.verdicts(self._trials.build(levels, thorough))
        unknown = next((verdict for verdict in verdicts if verdict.value is None), None)
        if unknown and len(self._tried) == 1:  # even with every layer raised
            raise DataError(
                f"--tune judges its trials on --data, where {unknown.title} {unknown.note}. "
                "Give data that suits the gate, or remove it."
            )
        self._trials.count += 1
        self._tried.append((slack(verdicts, self._doubts), levels))
        return self._tried[-1][0] >= 0

    def _is_confirmed(self, levels: Levels, doubts: float, thorough: bool = False) -> bool:
        if self._unseen is None:
            return True
        return slack(self._unseen.verdicts(self._trials.build(levels, thorough)), doubts) >= 0

    def _fewest(self, ranked: list[str]) -> Levels | None:
        """The shortest head of the ranking that is enough, by bisection."""
        plan = self._trials.plan
        wide = {x.layer.name for x in plan.layers if plan.target.raises_to_wide}
        levels = [(name, WIDE if name in wide else self._trials.top) for name in ranked]
        if not wide and self._trials.top == FLOAT:
            levels.pop()  # the float model is no answer
        if not self._holds(dict(levels)):
            return None
        return dict(levels[: self._least(len(levels), lambda n: dict(levels[:n]), 0)])

    def _pruned(self, levels: Levels) -> Levels:
        """Without the layers that are not needed."""
        for names in _in_parts(list(levels)[::-1]):
            without = {name: level for name, level in levels.items() if name not in names}
            if without and self._trials.has_time() and self._holds(without):
                levels = without
        return levels

    def _narrowed(self, levels: Levels) -> Levels:
        """Without the wider weights, the largest first."""
        sizes = self._sizes
        for names in _in_parts(sorted(sizes.keys() & levels.keys(), key=lambda x: (-sizes[x], x))):
            narrower = {**levels, **dict.fromkeys(names, ACTIVATIONS)}
            if self._trials.has_time() and self._holds(narrower):
                levels = narrower
        return levels

    def _spread(self, levels: Levels, ranked: list[str]) -> None:
        """Where wide weights have cost much room, try float activations in more layers instead."""
        sizes = self._sizes
        wide = sorted((x for x in sizes if levels.get(x) == WIDE), key=lambda x: (sizes[x], x))
        if sum(map(sizes.__getitem__, wide)) <= _MUCH_ROOM * sum(sizes.values()):
            return
        others = [name for name in ranked if name in sizes and name not in levels]

        def mix(widened: int, floated: int) -> Levels:
            return {**levels, **dict.fromkeys([*wide[widened:], *others[:floated]], ACTIVATIONS)}

        if (widened := self._least(len(wide), lambda n: mix(n, len(others)))) < len(wide):
            self._least(len(others), lambda n: mix(widened, n))

    def _least(self, enough: int, trial: Callable[[int], Levels], failing: int = -1) -> int:
        """The least count whose trial holds, by bisection."""
        while enough - failing > 1 and self._trials.has_time():
            middle = (failing + enough) // 2
            failing, enough = (failing, middle) if self._holds(trial(middle)) else (middle, enough)
        return enough


def _in_parts(names: list[str]) -> list[list[str]]:
    parts = np.array_split(np.arange(len(names)), _MOST_RETURNS)
    return [[names[index] for index in part] for part in parts if len(part)]
