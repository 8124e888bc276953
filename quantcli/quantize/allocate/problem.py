"""One model's regions, and solving for their schemes under any budget."""

import time
from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from quantcli.config.gates import Gates
from quantcli.evaluate.floor import judge_floor
from quantcli.evaluate.job import Job
from quantcli.evaluate.tasks.task import Task
from quantcli.model.layout import WHOLE
from quantcli.model.runner import Runner
from quantcli.numerics.arithmetic import sqnr_db
from quantcli.numerics.arrays import Array
from quantcli.quantize.allocate.allocation import Allocation
from quantcli.quantize.allocate.budget import Budget, is_narrower
from quantcli.quantize.allocate.estimates import Estimates
from quantcli.quantize.allocate.harm import Harms, Rounding, rounding_behind
from quantcli.quantize.allocate.knapsack import Knapsack
from quantcli.quantize.allocate.options import cost_of, other_schemes
from quantcli.quantize.allocate.regions import (
    Assignment,
    Link,
    Region,
    assigned,
    neighbours,
    regions_and_links,
)
from quantcli.quantize.allocate.search import Search, Trial
from quantcli.quantize.allocate.trials import Trials
from quantcli.quantize.part import Part
from quantcli.quantize.record import NO_FASTER
from quantcli.quantize.samples import Samples
from quantcli.quantize.validation import Score, Validation
from quantcli.system.progress import step
from quantcli.targets.scheme import FLOAT_COST, Scheme

# Harms may always be measured for this long, in the target's units. It is a second or two, and
# gives small models steadier choices than half a pass would; `make bench` shows both.
_LEAST_WORK = 1e11
# The nodes of a bias that a later method adds.
_BIAS_BYTES = 400
# A rounding whose harm the samples do not show still counts for this share of the average.
_LEAST_HARM = 1e-4


class Outcome(NamedTuple):
    allocation: Allocation
    trial: Trial
    # If the trial fails, the gates that are to blame.
    conflict: tuple[str, ...]


class Problem:
    """The `parts` have their quick methods."""

    def __init__(self, job: Job, samples: Samples, parts: Mapping[str, Part]) -> None:
        self.job, self.samples, self.parts = job, samples, parts
        self.regions: list[Region] = []
        self.links: list[Link] = []
        self._plans = {}
        for name, part in parts.items():
            settings = part.engine.settings
            self._plans[name] = part.engine.plan(settings, part.methods.quick)
            regions, links = regions_and_links(name, self._plans[name], settings)
            self.regions += regions
            self.links += links
        self.target = settings.target
        # By the passes that they were measured in.
        self._harms: dict[float, Harms] = {}
        self._scores: dict[Hashable, Score] = {}

    @property
    def unchanged(self) -> Allocation:
        return Allocation(self.parts, self.regions)

    @cached_property
    def trials(self) -> Trials:
        return Trials(self.job, self.samples, self.parts, self._validation)

    @property
    def task(self) -> Task:
        return self._validation.task

    @cached_property
    def gates_on_costs(self) -> Gates:
        """The user's on size and integer share, with those that a baseline implies."""
        gates, baseline = self.job.config.gates, self.job.baseline
        sizes, shares = [gates.max_size_ratio], [gates.min_integer_share]
        if baseline and baseline.size_ratio is not None:
            sizes.append(baseline.size_ratio + gates.tolerance.size_ratio)
        if baseline and baseline.kernels and baseline.kernels.integer_share:
            shares.append(max(baseline.kernels.integer_share - gates.tolerance.integer_share, 0))
        return Gates(
            max_size_ratio=min(filter(None, sizes), default=None),
            min_integer_share=max(filter(None, shares), default=None),
        )

    def score(self, assignment: Assignment, refits: bool = False) -> Score:
        """For one graph it has the methods chosen so far, whose choice needed the same scores."""
        if part := self.parts.get(WHOLE):
            return part.methods.score(assigned(part.engine.settings, WHOLE, assignment))
        methods = (x.methods.chosen if refits else x.methods.quick for x in self.parts.values())
        if (key := (frozenset(assignment.items()), *methods)) not in self._scores:
            self._scores[key] = self._validation.score(self.trials.build(assignment, refits))
        return self._scores[key]

    def is_worse(self, assignment: Assignment, other: Assignment) -> bool:
        """By more than chance."""
        return assignment != other and self.score(assignment).is_below(self.score(other))

    def is_under_floor(self, assignment: Assignment) -> bool:
        graphs = self.trials.build(assignment, refits=True)
        measured = self._validation.measure(Runner.load(self.job.model, self.job.runtime, graphs))
        return not all(verdict.passed for verdict in judge_floor(measured, (), is_exact=False))

    def regions_with(self, scheme: Scheme) -> list[Region]:
        """Those that could change to it."""
        return [x for x, others in self._others.items() if scheme in others]

    def time_of(self, assignment: Assignment) -> float:
        """The estimate, in the target's units."""
        knapsack = self._knapsack_of(assignment)
        return float(knapsack.row(lambda x: x.cost.time) @ knapsack.vector(assignment)) or 1.0

    def solve(self, budget: Budget, start: Trial, given: Allocation | None = None) -> Outcome:
        """A region that keeps the scheme which it was `given` also keeps the reason."""
        schemes = {region: self._schemes(region, budget, start) for region in self.regions}
        open_regions = {x for x in self.regions if self._allowed(x, budget)}
        if not open_regions:
            return Outcome(given or self.unchanged, start, start.failed)

        knapsack, harms = self._knapsack(schemes), self._harms_for(budget)
        harm = _harm_row(knapsack, open_regions if budget.passes else (), harms)
        start_harm = float(harm @ knapsack.vector(start.assignment))
        if budget.is_partial:
            start_harm = max(start_harm, 10 ** (-self.score(start.assignment).pooled / 10))
        estimates = Estimates(
            knapsack, budget.gates, self.job.model.stored_bytes, self._reserve(budget)
        )
        search = Search(knapsack, estimates, harm, start_harm, budget, self.trials, start)
        with step("Choosing each layer's scheme"):
            trial = search.run()

        chosen, vector = trial.assignment, knapsack.vector(trial.assignment)
        reasons = {}
        for region, scheme in chosen.items():
            if given and given.assignment.get(region) == scheme:
                reasons[region] = given.reasons[region]
            else:
                saved = estimates.time @ (knapsack.without_change(vector, region) - vector)
                reasons[region] = _reason(region, scheme, budget, is_faster=saved > 0)
        allocation = Allocation(self.parts, self.regions, chosen, reasons, self._alone_db(harms))
        return Outcome(allocation, trial, search.conflict(trial) if trial.failed else ())

    def allocation(self, assignment: Assignment, budget: Budget) -> Allocation:
        """For an assignment that needed no search."""
        reasons = {x: _reason(x, scheme, budget, False) for x, scheme in assignment.items()}
        return Allocation(self.parts, self.regions, assignment, reasons)

    @cached_property
    def _others(self) -> dict[Region, list[Scheme]]:
        return {region: other_schemes(region, self.parts[region.part]) for region in self.regions}

    def _allowed(self, region: Region, budget: Budget) -> list[Scheme]:
        return [scheme for scheme in self._others[region] if budget.allows(region, scheme)]

    def _knapsack_of(self, assignment: Assignment) -> Knapsack:
        return self._knapsack({x: [x.scheme, assignment.get(x, x.scheme)] for x in self.regions})

    def _schemes(self, region: Region, budget: Budget, start: Trial) -> list[Scheme]:
        at_start = start.assignment.get(region, region.scheme)
        return list(dict.fromkeys([region.scheme, at_start, *self._allowed(region, budget)]))

    def _knapsack(self, schemes: Mapping[Region, Sequence[Scheme]]) -> Knapsack:
        costs = {name: part.engine.costs for name, part in self.parts.items()}
        for name, plan in self._plans.items():
            costs[name].count_inputs(plan)
        options = {
            region: {scheme: cost_of(region, scheme, self.parts[region.part]) for scheme in own}
            for region, own in schemes.items()
        }
        conversions = {x: costs[x.part].of_conversion(x.quantizer) for x in self.links}
        borders = defaultdict[tuple[Region, Region], float](float)
        for first, second, planned, share in neighbours(self.regions):
            borders[first, second] += share * costs[second.part].of_layout(planned)
        return Knapsack(options, conversions, borders)

    def _harms_for(self, budget: Budget) -> Harms:
        if budget.passes not in self._harms:
            one_pass = 1 + sum(
                self.parts[name].engine.costs.of_layer(planned, FLOAT_COST)
                for name, plan in self._plans.items()
                for planned in plan.layers
            )
            samples = self.samples.fitting.samples * max(budget.passes, _LEAST_WORK / one_pass)
            halfway = (time.monotonic() + self.trials.deadline) / 2
            harms = Harms(self.job, self.parts, self._validation, samples, halfway)
            self._harms[budget.passes] = harms
        return self._harms[budget.passes]

    def _alone_db(self, harms: Harms) -> dict[Region, float]:
        """A region bears its weights' harm, and an equal share of that of its activations."""
        totals = {x: harms.known.get(Rounding(x, x.scheme)) for x in self.regions}
        known = {region: harm for region, harm in totals.items() if harm is not None}
        for link in self.links:
            for region in filter(known.__contains__, link.regions):
                known[region] += harms.known.get(Rounding(link), 0) / len(link.regions)
        return {region: sqnr_db(1.0, harm) for region, harm in known.items()}

    def _reserve(self, budget: Budget) -> int:
        """The room for the biases that refitting may add to a trial."""
        if budget.gates.max_size_ratio is None:
            return 0
        total = 0
        for name, part in self.parts.items():
            if part.methods.may_refit:
                solved = part.engine.solve(self._plans[name], part.methods.quick).layers
                for planned in self._plans[name].layers:
                    if planned.takes_bias and solved[planned.layer.label].bias is None:
                        total += 4 * planned.layer.weights // planned.layer.depth + _BIAS_BYTES
        return total

    @cached_property
    def _validation(self) -> Validation:
        own = self.parts[WHOLE].validation if WHOLE in self.parts else None
        return own or Validation(self.job, self.samples.steering)


def _harm_row(knapsack: Knapsack, measured: Collection[Region], harms: Harms) -> Array:
    """A rounding counts as nothing if it depends on another region than the `measured` ones."""
    shares: dict[int, tuple[Rounding, float]] = {}
    for index, column in enumerate(knapsack.columns):
        if behind := rounding_behind(column):
            subject = behind[0].subject
            regions = subject.regions if isinstance(subject, Link) else [subject]
            if all(region in measured for region in regions):
                shares[index] = behind
    harms.measure(rounding for rounding, _ in shares.values())
    least = _LEAST_HARM * float(np.mean([*harms.known.values(), 0.0])) or 1e-12
    row = np.zeros(len(knapsack.columns))
    for index, (rounding, share) in shares.items():
        row[index] = (harms.known[rounding] + least) * share
    return row


def _reason(region: Region, scheme: Scheme, budget: Budget, is_faster: bool) -> str:
    if is_narrower(region, scheme):
        return "it saves room at the least harm"
    if scheme.weight_bits > region.scheme.weight_bits:
        return f"its weights do too much harm in {region.scheme.weight_bits} bits"
    if is_faster and scheme.activation_bits is not None:
        return "it saves conversions to the width of its neighbours"
    if is_faster or budget.prefers_float:
        return NO_FASTER
    if region.scheme.activation_bits is None:
        return "it takes less room"
    if not budget.trusts_ranges:
        return "fixed ranges could clip the rare events"
    return f"its activations do too much harm in {region.scheme.activation_bits} bits"
