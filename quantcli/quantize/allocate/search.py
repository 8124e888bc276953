"""One search for an assignment that keeps to a budget: solve, build, measure, and correct."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import combinations

import numpy as np

from quantcli.config.gates import Gates
from quantcli.evaluate.gates import limits_drift
from quantcli.evaluate.record import Measurements
from quantcli.numerics.arrays import Array
from quantcli.quantize.allocate.budget import MOST_EXACT, Budget
from quantcli.quantize.allocate.estimates import Estimates
from quantcli.quantize.allocate.knapsack import Column, Knapsack, Limit
from quantcli.quantize.allocate.regions import Assignment, Region
from quantcli.quantize.allocate.trials import Drift, Trials, failed_costs
from quantcli.targets.scheme import FLOAT, Scheme

# A region changes only if that saves this share of the time or the size, since a smaller gain is
# within the error of the estimates. At most a tenth is asked of all regions together.
_CHANGE_PRICE, _ALL_CHANGES_PRICE = 0.002, 0.1
# So many trials may correct the estimates for one limit on harm.
_MOST_CORRECTIONS = 4
_MOST_REWEIGHINGS = 4
# The limit on harm falls by these dB until the gates on drift hold. Bisection then narrows it to
# `_CLOSE_DB`. Finer steps give leaner models, for one more trial each time that they are halved.
_STEPS_DB, _CLOSE_DB = (6, 12, 24, 48), 0.8
# A gate is part of a conflict if, without it, the harm could fall to this share.
_BINDING = 0.8


@dataclass(frozen=True)
class Trial:
    assignment: Assignment
    costs: Measurements
    drift: Drift | None
    # The gates that it does not clear by their safety margins.
    failed: tuple[str, ...]


def try_out(trials: Trials, assignment: Assignment, budget: Budget, refits: bool = False) -> Trial:
    if budget.gates == Gates():
        return Trial(assignment, Measurements(), None, ())
    graphs = trials.build(assignment, refits)
    costs = trials.costs(graphs, budget.gates)
    drift = trials.drift(graphs, budget.gates) if limits_drift(budget.gates) else None
    failed = (*(drift.failed if drift else ()), *failed_costs(budget.gates, costs))
    return Trial(assignment, costs, drift, failed)


class Search:
    """`harm` has that of each column, and `start_harm` is the whole model's in the `start`."""

    def __init__(
        self,
        knapsack: Knapsack,
        estimates: Estimates,
        harm: Array,
        start_harm: float,
        budget: Budget,
        trials: Trials,
        start: Trial,
    ) -> None:
        self._knapsack, self._estimates, self._harm = knapsack, estimates, harm
        self._start_harm, self._budget, self._trials, self._start = (
            start_harm,
            budget,
            trials,
            start,
        )
        self._vector = knapsack.vector(start.assignment)
        self._unmeasured_harm = start_harm - float(harm @ self._vector)
        self._costs: dict[frozenset[tuple[Region, Scheme]], Measurements] = {}
        self._drifts: dict[frozenset[tuple[Region, Scheme]], Drift] = {}
        estimates.correct(self._vector, start.costs)

    def run(self) -> Trial:
        """The cheapest trial that holds, or else the most exact one that fits the other gates."""
        if "max_latency_ratio" in self._start.failed:
            self._time_each_kind()
        if self._start.drift is None:
            share = self._budget.harm_share
            return self._trial(None if share is None else share * self._start_harm)

        # Lower the limit on harm until the gates on drift hold.
        failing = self._start_harm if self._start.drift.failed else None
        for decibels in (*([] if failing else [0]), *_STEPS_DB, math.inf):
            passing = self._start_harm * 10 ** (-decibels / 10) if self._trials.has_time() else 0
            best = self._trial(passing)
            if not best.failed:
                break
            if self._harm_of(best.assignment) > passing or not passing:  # nothing is more exact
                return best
            failing = self._harm_of(best.assignment)

        # Raise it again as far as they allow.
        passing = max(passing, self._harm_of(best.assignment))
        while failing and passing and self._trials.has_time():
            if 10 * math.log10(failing / passing) <= _CLOSE_DB:
                break
            middle = math.sqrt(passing * failing)
            if (trial := self._trial(middle)).failed:
                failing = min(middle, self._harm_of(trial.assignment))
            else:
                best, passing = trial, middle
        return best

    def conflict(self, trial: Trial) -> tuple[str, ...]:
        """The gates that `trial` fails, and those that kept it from doing better."""
        limits = self._estimates.limits
        if unmet := self._unmeetable():
            return unmet
        if not (trial.drift and trial.drift.failed):
            return trial.failed
        harm, binding = self._harm_of(trial.assignment), []
        for gate in limits:
            freer = self._most_exact(limit for name, limit in limits.items() if name != gate)
            if freer is not None and self._harm_of(freer) < _BINDING * harm:
                binding.append(gate)
        return tuple(dict.fromkeys([*trial.failed, *binding]))

    def _trial(self, most_harm: float | None) -> Trial:
        """Solve and measure, until the gates on costs hold and any room that they leave is used."""
        gates, tried = self._budget.gates, list[Trial]()
        for _ in range(_MOST_CORRECTIONS):
            assignment = self._solve(most_harm)
            if any(assignment == trial.assignment for trial in tried):
                break
            costs = self._measure(assignment)
            tried.append(Trial(assignment, costs, None, failed_costs(gates, costs)))
            could_fill = self._budget.seeks_accuracy and bool(self._estimates.limits)
            if not (tried[-1].failed or could_fill) or not self._trials.has_time():
                break
        fitting = [trial for trial in tried if not trial.failed]
        best = min(fitting, key=lambda x: self._harm_of(x.assignment), default=tried[-1])
        if not limits_drift(gates):
            return best
        if (key := frozenset(best.assignment.items())) not in self._drifts:
            self._drifts[key] = self._trials.drift(self._trials.build(best.assignment), gates)
        drift = self._drifts[key]
        return replace(best, drift=drift, failed=(*drift.failed, *best.failed))

    def _measure(self, assignment: Assignment) -> Measurements:
        if not self._estimates.limits:
            return Measurements()
        vector, gates = self._knapsack.vector(assignment), self._budget.gates
        if (key := frozenset(assignment.items())) not in self._costs:
            timed = self._estimates.timing_like(vector)
            self._costs[key] = self._trials.costs(self._trials.build(assignment), gates, timed)
        self._estimates.correct(vector, self._costs[key])
        return self._costs[key]

    def _time_each_kind(self) -> None:
        """Time all layers on float kernels, and if that is not enough, each kind of layer.

        A single layer changes the time by less than a clock can show.
        """
        moved: dict[str, dict[Region, Scheme]] = {}
        for column in self._knapsack.columns:
            region, scheme = column.subject, column.scheme
            if isinstance(region, Region) and scheme and scheme.at_load and scheme != region.scheme:
                moved.setdefault(column.cost.work, {})[region] = scheme
        everything = {region: x for kind in moved.values() for region, x in kind.items()}
        if "max_latency_ratio" not in failed_costs(self._budget.gates, self._measure(everything)):
            return
        for assignment in moved.values():
            if self._trials.has_time():
                self._measure(assignment)

    def _solve(self, most_harm: float | None) -> Assignment:
        limits = dict(self._estimates.limits)
        if unmet := self._unmeetable():  # so come as close to those as the others allow
            given_up = [gate for gate in unmet if gate in self._start.failed] or unmet
            rows = [limits.pop(gate).row for gate in given_up]
            nearness = sum(row / (abs(row @ self._vector) or 1) for row in rows)
            found = self._cheapest(nearness + self._prices() / 100, limits.values())
        elif most_harm is None and self._budget.seeks_accuracy:
            found = self._weighed(self._budget.harm_price, limits.values())
        elif most_harm is None:
            found = self._cheapest(self._prices(), limits.values())
        else:
            # A column that is over the limit by itself is out, however far over it is.
            harm_limit = Limit(np.minimum(self._harm, 2 * most_harm), most_harm)
            found = None
            if most_harm:
                found = self._cheapest(self._prices(), [*limits.values(), harm_limit])
            if found is None:
                found = self._most_exact(limits.values())
        return self._start.assignment if found is None else found

    def _most_exact(self, limits: Iterable[Limit]) -> Assignment | None:
        return self._weighed(MOST_EXACT, limits)

    def _weighed(self, harm_price: float, limits: Iterable[Limit]) -> Assignment | None:
        """The price is that of a share of the harm that is left, so it rises as harm is removed."""
        limits, found, left = list(limits), None, self._start_harm
        for _ in range(_MOST_REWEIGHINGS):
            # Harms span more digits than the solver has.
            harm = np.minimum(self._harm / (left or 1), 1e3)
            if (found := self._cheapest(harm_price * harm + self._prices(), limits)) is None:
                return None
            before, left = left, self._unmeasured_harm + self._harm_of(found)
            if not 0 < left < before / 1.5:
                break
        return found

    def _unmeetable(self) -> tuple[str, ...]:
        """The fewest gates on costs that no assignment is expected to meet together."""
        limits = self._estimates.limits
        if not limits or self._is_possible(limits):
            return ()
        subsets = (x for count in range(len(limits)) for x in combinations(limits, count + 1))
        return next(x for x in subsets if not self._is_possible({gate: limits[gate] for gate in x}))

    def _is_possible(self, limits: Mapping[str, Limit]) -> bool:
        return self._cheapest(np.zeros_like(self._harm), limits.values()) is not None

    def _cheapest(self, prices: Array, limits: Iterable[Limit]) -> Assignment | None:
        knapsack, budget, start = self._knapsack, self._budget, self._vector
        # The float model is no answer.
        own = [Limit(-knapsack.row(lambda x: x.scheme not in (None, FLOAT)), -1)]
        if not budget.trusts_ranges:
            own.append(Limit(knapsack.avoidable(lambda scheme: scheme.is_static), 0))
        if budget.keeps_changes:
            own.append(Limit(knapsack.row(self._is_undone), 0))
        if budget.spare_time is not None:
            time = self._estimates.time
            own.append(Limit(time, (1 + budget.spare_time) * float(time @ start)))
        return knapsack.cheapest(prices, [*own, *limits])

    def _is_undone(self, column: Column) -> bool:
        region = column.subject
        if not isinstance(region, Region):
            return False
        return region in self._start.assignment and column.scheme == region.scheme

    def _prices(self) -> Array:
        """Time and size as shares of the start's. Getting smaller than that earns nothing."""
        knapsack, start = self._knapsack, self._vector
        size = knapsack.row(lambda column: column.cost.bytes)
        at_start = {
            x.subject: x.cost.bytes for x, on in zip(knapsack.columns, start, strict=True) if on
        }
        growth = knapsack.row(
            lambda x: max(x.cost.bytes - at_start.get(x.subject, x.cost.bytes), 0)
        )
        is_choice = knapsack.row(lambda column: column.scheme is not None)
        change_price = min(_CHANGE_PRICE, _ALL_CHANGES_PRICE / (is_choice @ start))
        is_change = is_choice * (1 - start)
        if self._budget.prefers_float:
            is_change = knapsack.row(lambda x: x.scheme is not None and not x.scheme.at_load)
            is_change *= self._shares_of_graphs()
        time = self._estimates.time
        return np.asarray(
            time / (time @ start or 1) + growth / (size @ start) + change_price * is_change
        )

    def _shares_of_graphs(self) -> Array:
        """For each column, its graph's share of the time.

        A decoder's speed counts by itself, though its encoder may take most of the time.
        """
        parts = [x.subject.part if x.subject else None for x in self._knapsack.columns]
        spent = Counter[str | None]()
        for part, time in zip(parts, self._estimates.time * self._vector, strict=True):
            spent[part] += time if part is not None else 0
        total = spent.total() or 1
        return np.array([spent[part] / total for part in parts])

    def _harm_of(self, assignment: Assignment) -> float:
        return float(self._harm @ self._knapsack.vector(assignment))
