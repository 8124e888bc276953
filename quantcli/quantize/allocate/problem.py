"""One model's regions, and solving for their schemes under any budget."""

import time
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from quantcli.evaluate.job import Job
from quantcli.model.layout import WHOLE
from quantcli.numerics.arithmetic import sqnr_db
from quantcli.numerics.arrays import Array
from quantcli.quantize.allocate.allocation import Allocation
from quantcli.quantize.allocate.budget import Budget, is_narrower
from quantcli.quantize.allocate.estimates import Estimates
from quantcli.quantize.allocate.harm import Harms, Rounding, rounding_behind
from quantcli.quantize.allocate.knapsack import Knapsack
from quantcli.quantize.allocate.options import cost_of, other_schemes
from quantcli.quantize.allocate.regions import Assignment, Link, Region, assigned, regions_and_links
from quantcli.quantize.allocate.search import Search, Trial
from quantcli.quantize.allocate.trials import Trials
from quantcli.quantize.part import Part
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

    @property
    def unchanged(self) -> Allocation:
        return Allocation(self.parts, self.regions)

    @cached_property
    def trials(self) -> Trials:
        return Trials(self.job, self.samples, self.parts, self._validation)

    @cached_property
    def score(self) -> Score:
        """With the config's schemes."""
        return self._score_of({})

    def is_worse(self, assignment: Assignment) -> bool:
        """Whether it does worse than the config's schemes, by more than chance."""
        return bool(assignment) and self._score_of(assignment).is_below(self.score)

    def solve(self, budget: Budget, start: Trial) -> Outcome:
        schemes = {region: self._schemes(region, budget, start) for region in self.regions}
        open_regions = {region for region, own in schemes.items() if len(own) > 1}
        if not open_regions:
            return Outcome(self.unchanged, start, start.failed)

        knapsack, harms = self._knapsack(schemes), self._harms_for(budget)
        harm = _harm_row(knapsack, open_regions if budget.passes else (), harms)
        start_harm = float(harm @ knapsack.vector(start.assignment))
        if budget.spare_integers is not None:  # where most roundings are not measured
            start_harm = max(start_harm, 10 ** (-self.score.pooled / 10))
        estimates = Estimates(knapsack, budget.gates, self.job.model.stored_bytes, self._reserve())
        search = Search(knapsack, estimates, harm, start_harm, budget, self.trials, start)
        with step("Choosing each layer's scheme"):
            trial = search.run()

        chosen, vector = trial.assignment, knapsack.vector(trial.assignment)
        reasons = {}
        for region, scheme in chosen.items():
            saved = estimates.time @ (knapsack.without_change(vector, region) - vector)
            reasons[region] = _reason(region, scheme, budget, is_faster=saved > 0)
        allocation = Allocation(self.parts, self.regions, chosen, reasons, self._alone_db(harms))
        return Outcome(allocation, trial, search.conflict(trial) if trial.failed else ())

    def _schemes(self, region: Region, budget: Budget, start: Trial) -> list[Scheme]:
        others = other_schemes(region, self.parts[region.part])
        allowed = (scheme for scheme in others if budget.allows(region, scheme))
        at_start = start.assignment.get(region, region.scheme)
        return list(dict.fromkeys([region.scheme, at_start, *allowed]))

    def _knapsack(self, schemes: Mapping[Region, Sequence[Scheme]]) -> Knapsack:
        costs = {name: part.engine.costs for name, part in self.parts.items()}
        for name, plan in self._plans.items():
            costs[name].count_inputs(plan)
        options = {
            region: {scheme: cost_of(region, scheme, self.parts[region.part]) for scheme in own}
            for region, own in schemes.items()
        }
        return Knapsack(options, {x: costs[x.part].of_conversion(x.quantizer) for x in self.links})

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

    def _reserve(self) -> int:
        """The room for the biases that refitting may add to a trial."""
        total = 0
        for name, part in self.parts.items():
            if part.methods.may_refit:
                solved = part.engine.solve(self._plans[name], part.methods.quick).layers
                for planned in self._plans[name].layers:
                    if planned.takes_bias and solved[planned.layer.label].bias is None:
                        total += 4 * planned.layer.weights // planned.layer.depth + _BIAS_BYTES
        return total

    def _score_of(self, assignment: Assignment) -> Score:
        """With the quick methods. For one graph, the choice of methods needs the same scores."""
        if part := self.parts.get(WHOLE):
            return part.methods.score(assigned(part.engine.settings, WHOLE, assignment))
        return self._validation.score(self.trials.build(assignment))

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
    if is_faster:
        return "it is faster, with the conversions around it"
    if region.scheme.activation_bits is None:
        return "it takes less room"
    if not budget.trusts_ranges:
        return "fixed ranges could clip the rare events"
    return f"its activations do too much harm in {region.scheme.activation_bits} bits"
