"""The allocator: it gives each region a scheme, so that the whole model keeps to a budget.

This file says which budget applies when. The others do the rest:

    aim.py         the budgets of a run that leaves the schemes open
    regions.py     what changes scheme together
    options.py     the schemes that a region could have, with their size and time
    harm.py        what each rounding does to the answers
    knapsack.py    the cheapest assignment that should hold
    search.py      trials of that, until the budget does hold or cannot
    problem.py     all of these in turn, for one budget

It starts from the fastest schemes, so a model that passes at once pays for no measuring of harms.
"""

import time
from dataclasses import replace

from quantcli.evaluate.gates import limits_drift
from quantcli.quantize.allocate import aim
from quantcli.quantize.allocate import budget as budgets
from quantcli.quantize.allocate.allocation import Allocation
from quantcli.quantize.allocate.budget import Budget
from quantcli.quantize.allocate.problem import Outcome, Problem
from quantcli.quantize.allocate.regions import Region
from quantcli.quantize.allocate.search import Trial, try_out
from quantcli.quantize.allocate.trials import failed_costs
from quantcli.quantize.record import RankRecord, TuneRecord
from quantcli.system.errors import DataError

# Of the bytes that a target saves on each block's scale, this share is spent on wider layers. So a
# file with mixed widths ends a little smaller than one with plain 4 bits and float32 scales.
_SPENT_OF_SCALES = 0.85
# Splitting a tied table frees about this much of each of its weights, to pay for wider layers. A
# table that must stay packed cannot be split, so there the file grows by as much instead.
_BYTES_FREED_BY_SPLIT = 0.25


def first_guess(problem: Problem) -> Allocation:
    """The schemes that the quick methods are chosen on."""
    return aim.fastest(problem) if _has_aim(problem) else problem.unchanged


def allocate(problem: Problem) -> Allocation:
    """The schemes of a model whose parts have their quick methods. They get the slow ones here."""
    config, allocation = problem.job.config, problem.unchanged
    if problem.samples.fitting and budgets.fills_size(config):
        allocation = _meet_gates(problem, allocation)
    elif problem.samples.fitting and budgets.mixes_widths(config):
        allocation = _mix_widths(problem)
    elif _has_aim(problem):
        allocation = aim.polished(problem, aim.fastest(problem))
    _fit(allocation)

    # Gates on drift that `--tune` is to meet take the place of the aim's accuracy.
    if _has_aim(problem) and not (config.tune.enabled and limits_drift(config.gates)):
        allocation = aim.corrected(problem, allocation, _fit)
    if config.tune.enabled and not allocation.tune:
        allocation = _meet_gates(problem, allocation)
    return allocation


def _has_aim(problem: Problem) -> bool:
    config = problem.job.config
    is_open = budgets.has_aim(config) and not budgets.fills_size(config)
    return is_open and bool(problem.samples.fitting and problem.links)


def _fit(allocation: Allocation) -> None:
    for name, part in allocation.parts.items():
        part.methods.finish(allocation.settings(name))


def _mix_widths(problem: Problem) -> Allocation:
    """Within the size at 4 bits throughout, and most of what the target saves on their scales."""
    layers = {x.layer.weight: x for region in problem.regions for x in region.layers}
    saved = 0
    for planned in layers.values():
        if block := planned.weights.block_size:
            kernel = problem.target.kernel(planned.layer, planned.scheme)
            saved += planned.layer.weights // block * (4 - kernel.scale_bytes)
    tables = [region.table.table for region in problem.regions if region.table]
    unsplit = sum(table.size for table in tables if table.tied and table.packed_block)
    room = _SPENT_OF_SCALES * saved + _BYTES_FREED_BY_SPLIT * unsplit
    start = try_out(problem.trials, {}, budgets.for_widths(1))
    assert start.costs.size_ratio is not None
    ratio = start.costs.size_ratio + room / problem.job.model.stored_bytes
    budget = budgets.for_widths(min(ratio, problem.job.config.gates.max_size_ratio or ratio))
    start = replace(start, failed=failed_costs(budget.gates, start.costs))
    allocation, trial, _ = problem.solve(budget, start)
    if set(trial.failed) - set(start.failed) or problem.is_worse(trial.assignment, {}):
        return problem.unchanged
    return allocation


def _meet_gates(problem: Problem, given: Allocation) -> Allocation:
    config, trials = problem.job.config, problem.trials
    trials.count, trials.deadline = 0, time.monotonic() + config.tune.time_limit
    budget = budgets.for_gates(config)
    fills = budget.seeks_accuracy  # and the slow methods are yet to be chosen
    start = try_out(trials, given.assignment, budget, refits=not fills)
    # Ranges that saw next to none of the rare events may clip them, and no trial can tell.
    is_wary = bool(problem.links and start.drift and trials.rests_on_rare_events(start.drift))

    outcome = Outcome(given, start, ())
    if is_wary:
        outcome = problem.solve(replace(budget, trusts_ranges=False), start, given)
    if outcome.conflict or (not is_wary and (start.failed or fills)):
        outcome = problem.solve(budget, start, given)
    # Fewer bits than the config's are a last resort, and only where it names none.
    if "max_size_ratio" in outcome.conflict and not budgets.names_width(config):
        outcome = problem.solve(budgets.for_gates(config, narrows=True), start, given)
    _check_judged(outcome.trial)
    if fills and not start.failed and problem.is_worse(outcome.trial.assignment, {}):
        outcome = Outcome(given, start, ())

    refits = fills or outcome.trial is start or _can_refit(problem, outcome.trial, budget)
    return replace(outcome.allocation, refits=refits, tune=_record(problem, outcome))


def _check_judged(trial: Trial) -> None:
    """The search ends on its most exact trial, so a gate without a value there never has one."""
    for verdict in trial.drift.verdicts if trial.drift else ():
        if verdict.value is None:
            raise DataError(
                f"--tune judges its trials on --data, where {verdict.title} {verdict.note}. "
                "Give data that suits the gate, or remove it."
            )


def _can_refit(problem: Problem, trial: Trial, budget: Budget) -> bool:
    """Refitting flatters the fitted samples most, so the others have to prefer it too."""
    if all(part.methods.chosen == part.methods.quick for part in problem.parts.values()):
        return True
    if not problem.trials.has_time():
        return False
    untimed = replace(budget, gates=budget.gates.model_copy(update={"max_latency_ratio": None}))
    refitted = try_out(problem.trials, trial.assignment, untimed, refits=True)
    before, after = trial.drift, refitted.drift
    if before and after and after.unseen_margin < before.unseen_margin:
        return False
    return set(refitted.failed) <= set(trial.failed)


def _record(problem: Problem, outcome: Outcome) -> TuneRecord:
    (allocation, trial, conflict), trials = outcome, problem.trials

    def name(region: Region) -> str:
        return problem.job.model.prefix(region.part) + region.names[0]

    changed = {region: scheme.name for region, scheme in allocation.assignment.items()}
    worst_first = sorted(allocation.alone_db.items(), key=lambda item: item[1])
    ranking = (
        RankRecord(name=name(x), sqnr_db=db, raised_to=changed.get(x)) for x, db in worst_first
    )
    return TuneRecord(
        met=not trial.failed,
        conflict=() if trials.timed_out else conflict,
        timed_out=trials.timed_out,
        trials=trials.count,
        ranking=tuple(ranking),
        float_kernels=tuple(
            name(x) for x, scheme in allocation.assignment.items() if scheme.at_load
        ),
        latency_ratio=trial.costs.latency.ratio if trial.costs.latency else None,
        config_file=None,
    )
