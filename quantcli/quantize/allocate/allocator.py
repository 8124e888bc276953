"""The allocator: it gives each region a scheme, so that the whole model keeps to a budget.

    regions.py     what changes scheme together
    options.py     the schemes that a region could have, with their size and time
    harm.py        what each rounding does to the answers
    knapsack.py    the cheapest assignment that should hold
    search.py      trials of that, until the budget does hold or cannot

It starts from the config's own schemes, so a model that needs no change pays for no search.
"""

import time
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from quantcli.evaluate.job import Job
from quantcli.evaluate.record import Measurements
from quantcli.evaluate.tasks.task import Task
from quantcli.model.layout import WHOLE
from quantcli.numerics.arithmetic import sqnr_db
from quantcli.numerics.arrays import Array
from quantcli.quantize.allocate import budget as budgets
from quantcli.quantize.allocate.allocation import Allocation
from quantcli.quantize.allocate.budget import Budget
from quantcli.quantize.allocate.estimates import Estimates
from quantcli.quantize.allocate.harm import Harms, Rounding, rounding_behind
from quantcli.quantize.allocate.knapsack import Knapsack
from quantcli.quantize.allocate.options import Cost, cost_of, other_schemes
from quantcli.quantize.allocate.regions import Assignment, Link, Region, assigned, regions_and_links
from quantcli.quantize.allocate.search import Search, Trial, try_out
from quantcli.quantize.allocate.trials import Trials
from quantcli.quantize.part import Part
from quantcli.quantize.record import RankRecord, TuneRecord
from quantcli.quantize.samples import Samples
from quantcli.quantize.validation import Score, Validation
from quantcli.system.errors import DataError
from quantcli.system.progress import step
from quantcli.targets.scheme import FLOAT_COST, Scheme

# Of the bytes that a target saves on each block's scale, this share is spent on wider layers. So a
# file with mixed widths ends a little smaller than one with plain 4 bits and float32 scales.
_SPENT_OF_SCALES = 0.85
# Harms may always be measured for this long, in the target's units. It is a second or two, and
# gives small models steadier choices than half a pass would; `make bench` shows both.
_LEAST_WORK = 1e11
# The nodes of a bias that a later method adds.
_BIAS_BYTES = 400
# A rounding whose harm the samples do not show still counts for this share of the average.
_LEAST_HARM = 1e-4


class _Outcome(NamedTuple):
    allocation: Allocation
    trial: Trial
    # If the trial fails, the gates that are to blame.
    conflict: tuple[str, ...]


class Allocator:
    def __init__(self, job: Job, samples: Samples, parts: Mapping[str, Part]) -> None:
        self._job, self._samples, self._parts = job, samples, parts
        self._regions, self._links = list[Region](), list[Link]()
        self._plans = {}
        for name, part in parts.items():
            engine = part.engine
            self._plans[name] = plan = engine.plan(engine.settings, part.methods.quick)
            regions, links = regions_and_links(name, plan, engine.settings)
            self._regions += regions
            self._links += links
        self._target = engine.settings.target

    @property
    def task(self) -> Task | None:
        """That of a model of one graph. Another's is recognised when it is run."""
        return self._parts[WHOLE].task if WHOLE in self._parts else None

    def begin(self) -> Allocation:
        """What a run without `--tune` gives. A size that is to be filled is filled here too."""
        config, plain = self._job.config, Allocation(self._parts, self._regions)
        if not self._samples.fitting:
            return plain
        if budgets.fills_size(config):
            return self._meet_gates(plain)
        if budgets.mixes_widths(config):
            budget = budgets.for_widths(self._size_for_widths())
        elif budgets.has_float_layers(config) and self._links and self._target.float_share:
            average = sum(region.layer_weights for region in self._regions) / len(self._regions)
            share = self._target.float_share
            budget = budgets.for_float_layers(config, share, self._score.db, average)
        else:
            return plain
        start = Trial({}, Measurements(), None, ())
        if budget.gates.max_size_ratio is not None or budget.gates.min_integer_share is not None:
            start = try_out(self._trials, {}, budget)
        if start.failed and not budgets.mixes_widths(config):  # which is for --tune to mend
            unheld = dict.fromkeys(start.failed)
            budget = replace(budget, gates=budget.gates.model_copy(update=unheld))
            start = replace(start, failed=())
        allocation, trial, _ = self._allocate(budget, start, self._harms(budget))
        if set(trial.failed) - set(start.failed) or self._is_worse(trial.assignment):
            return plain
        return allocation

    def tune(self, allocation: Allocation) -> Allocation:
        """`allocation` has the slow methods by now. It stands if the gates hold with it."""
        return allocation if allocation.tune else self._meet_gates(allocation)

    def _meet_gates(self, given: Allocation) -> Allocation:
        config, trials = self._job.config, self._trials
        trials.count, trials.deadline = 0, time.monotonic() + config.tune.time_limit
        budget = budgets.for_gates(config)
        fills = budget.seeks_accuracy  # and the slow methods are yet to be chosen
        start = try_out(trials, given.assignment, budget, refits=not fills)
        # Ranges that saw next to none of the rare events may clip them, and no trial can tell.
        is_wary = bool(self._links and start.drift and trials.rests_on_rare_events(start.drift))
        outcome = _Outcome(given, start, ())
        if start.failed or fills or is_wary:
            harms = self._harms(budget)
            if is_wary:
                outcome = self._allocate(replace(budget, trusts_ranges=False), start, harms)
            if not is_wary or outcome.conflict:
                outcome = self._allocate(budget, start, harms)
            # Fewer bits than the config's are a last resort, and only where it names none.
            if "max_size_ratio" in outcome.conflict and not budgets.names_width(config):
                outcome = self._allocate(budgets.for_gates(config, narrows=True), start, harms)
            _check_judged(outcome.trial)
            if fills and not start.failed and self._is_worse(outcome.trial.assignment):
                outcome = _Outcome(given, start, ())
        refits = fills or outcome.trial is start or self._can_refit(outcome.trial, budget)
        return replace(outcome.allocation, refits=refits, tune=self._record(outcome))

    def _allocate(self, budget: Budget, start: Trial, harms: Harms) -> _Outcome:
        options = {region: self._options(region, budget, start) for region in self._regions}
        if all(len(costs) == 1 for costs in options.values()):
            return _Outcome(Allocation(self._parts, self._regions), start, start.failed)
        conversions = {
            x: self._parts[x.part].engine.costs.of_conversion(x.quantizer) for x in self._links
        }
        knapsack = Knapsack(options, conversions)
        probed = {region for region, costs in options.items() if len(costs) > 1}
        harm = self._harm_row(knapsack, probed if budget.passes else (), harms)
        start_harm = float(harm @ knapsack.vector(start.assignment))
        if budget.spare_integers is not None:  # where most roundings are not measured
            start_harm = max(start_harm, 10 ** (-self._score.pooled / 10))
        estimates = Estimates(knapsack, budget.gates, self._job.model.stored_bytes, self._reserve())
        search = Search(knapsack, estimates, harm, start_harm, budget, self._trials, start)
        with step("Choosing each layer's scheme"):
            trial = search.run()
        assignment = trial.assignment
        reasons = {x: _reason(x, assignment, budget, knapsack, estimates.time) for x in assignment}
        allocation = Allocation(
            self._parts, self._regions, assignment, reasons, self._alone_db(harms)
        )
        return _Outcome(allocation, trial, search.conflict(trial) if trial.failed else ())

    def _options(self, region: Region, budget: Budget, start: Trial) -> dict[Scheme, Cost]:
        part = self._parts[region.part]
        others = [x for x in other_schemes(region, part) if budget.allows(region, x)]
        schemes = region.scheme, start.assignment.get(region, region.scheme), *others
        return {scheme: cost_of(region, scheme, part) for scheme in dict.fromkeys(schemes)}

    def _harm_row(self, knapsack: Knapsack, probed: Collection[Region], harms: Harms) -> Array:
        """The roundings that depend on other regions than the `probed` ones count as nothing."""

        def is_probed(subject: Region | Link) -> bool:
            regions = subject.regions if isinstance(subject, Link) else [subject]
            return all(region in probed for region in regions)

        behind = [rounding_behind(column) for column in knapsack.columns]
        behind = [x if x and is_probed(x[0].subject) else None for x in behind]
        harms.measure(rounding for rounding, _ in filter(None, behind))
        least = _LEAST_HARM * float(np.mean([*harms.known.values(), 0.0])) or 1e-12
        return np.array([(harms.known[x[0]] + least) * x[1] if x else 0.0 for x in behind])

    def _harms(self, budget: Budget) -> Harms:
        """Also counts the values that each layer is fed, which every estimate of time needs."""
        work = 1.0
        for name, plan in self._plans.items():
            costs = self._parts[name].engine.costs
            costs.count_inputs(plan)
            work += sum(costs.of_layer(planned, FLOAT_COST) for planned in plan.layers)
        samples = self._samples.fitting.samples * max(budget.passes, _LEAST_WORK / work)
        halfway = (time.monotonic() + self._trials.deadline) / 2
        return Harms(self._job, self._parts, self._validation, samples, halfway)

    def _alone_db(self, harms: Harms) -> dict[Region, float]:
        """A region bears its weights' harm, and an equal share of that of its activations."""
        totals = {x: harms.known.get(Rounding(x, x.scheme)) for x in self._regions}
        known = {region: harm for region, harm in totals.items() if harm is not None}
        for link in self._links:
            for region in filter(known.__contains__, link.regions):
                known[region] += harms.known.get(Rounding(link), 0) / len(link.regions)
        return {region: sqnr_db(1.0, harm) for region, harm in known.items()}

    def _size_for_widths(self) -> float:
        """The size with 4 bits throughout, and most of what the target saves on their scales."""
        saved = 0.0
        for region in self._regions:
            for planned in {x.layer.weight: x for x in region.layers}.values():
                if block := planned.weights.block_size:
                    kernel = self._target.kernel(planned.layer, planned.scheme)
                    saved += planned.layer.weights // block * (4 - kernel.scale_bytes)
        size = self._trials.stored_bytes(self._trials.build({})) + _SPENT_OF_SCALES * saved
        ratio = size / self._job.model.stored_bytes
        return min(ratio, self._job.config.gates.max_size_ratio or ratio)

    def _reserve(self) -> int:
        """The room for the biases that refitting may add to a trial."""
        total = 0
        for name, part in self._parts.items():
            if part.methods.may_refit:
                solved = part.engine.solve(self._plans[name], part.methods.quick).layers
                for planned in self._plans[name].layers:
                    if planned.takes_bias and solved[planned.layer.label].bias is None:
                        total += 4 * planned.layer.weights // planned.layer.depth + _BIAS_BYTES
        return total

    def _is_worse(self, assignment: Assignment) -> bool:
        """Whether it does worse than the config's schemes, by more than chance."""
        return bool(assignment) and self._score_of(assignment).is_below(self._score)

    def _score_of(self, assignment: Assignment) -> Score:
        """With the quick methods. For one graph, the choice of methods needs the same scores."""
        if part := self._parts.get(WHOLE):
            return part.methods.score(assigned(part.engine.settings, WHOLE, assignment))
        return self._validation.score(self._trials.build(assignment))

    def _can_refit(self, trial: Trial, budget: Budget) -> bool:
        """Refitting flatters the fitted samples most, so the others have to prefer it too."""
        if all(part.methods.chosen == part.methods.quick for part in self._parts.values()):
            return True
        if not self._trials.has_time():
            return False
        untimed = replace(budget, gates=budget.gates.model_copy(update={"max_latency_ratio": None}))
        refitted = try_out(self._trials, trial.assignment, untimed, refits=True)
        if (
            trial.drift
            and refitted.drift
            and refitted.drift.unseen_margin < trial.drift.unseen_margin
        ):
            return False
        return set(refitted.failed) <= set(trial.failed)

    def _record(self, outcome: _Outcome) -> TuneRecord:
        allocation, trial, conflict = outcome

        def name(region: Region) -> str:
            return self._job.model.prefix(region.part) + region.names[0]

        changed = allocation.assignment
        ranking = (
            RankRecord(
                name=name(x), sqnr_db=db, raised_to=changed[x].name if x in changed else None
            )
            for x, db in sorted(allocation.alone_db.items(), key=lambda item: item[1])
        )
        return TuneRecord(
            met=not trial.failed,
            conflict=() if self._trials.timed_out else conflict,
            timed_out=self._trials.timed_out,
            trials=self._trials.count,
            ranking=tuple(ranking),
            float_kernels=tuple(name(region) for region, x in changed.items() if x.at_load),
            latency_ratio=trial.costs.latency.ratio if trial.costs.latency else None,
            config_file=None,
        )

    @cached_property
    def _validation(self) -> Validation:
        own = self._parts[WHOLE].validation if WHOLE in self._parts else None
        return own or Validation(self._job, self._samples.steering)

    @cached_property
    def _trials(self) -> Trials:
        return Trials(self._job, self._samples, self._parts, self._validation)

    @cached_property
    def _score(self) -> Score:
        return self._score_of({})


def _reason(
    region: Region, assignment: Assignment, budget: Budget, knapsack: Knapsack, time_row: Array
) -> str:
    scheme = assignment[region]
    if budgets.is_narrower(region, scheme):
        return "it saves room at the least harm"
    if scheme.weight_bits > region.scheme.weight_bits:
        return f"its weights do too much harm in {region.scheme.weight_bits} bits"
    without = {other: x for other, x in assignment.items() if other is not region}
    if time_row @ (knapsack.vector(assignment) - knapsack.vector(without)) < 0:
        return "it is faster, with the conversions around it"
    if region.scheme.activation_bits is None:
        return "it takes less room"
    if not budget.trusts_ranges:
        return "fixed ranges could clip the rare events"
    return f"its activations do too much harm in {region.scheme.activation_bits} bits"


def _check_judged(trial: Trial) -> None:
    """The search ends on its most exact trial, so a gate without a value there never has one."""
    for verdict in trial.drift.verdicts if trial.drift else ():
        if verdict.value is None:
            raise DataError(
                f"--tune judges its trials on --data, where {verdict.title} {verdict.note}. "
                "Give data that suits the gate, or remove it."
            )
