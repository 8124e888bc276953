"""The aim: what `calibrate` searches for, where the config leaves the schemes open.

It is the fastest model that has an accuracy well above the floor, is no slower than float, and has
8-bit weights wherever they will do. The steps come in the order of their price in run time:

    fastest      integer kernels only where they buy time, which needs no harms
    polished     a few small layers made more exact, for next to no time
    corrected    only for a model under the aim: all harms, and as much time and room as it takes
"""

from collections.abc import Callable
from dataclasses import replace

from quantcli.config.gates import Gates
from quantcli.evaluate.floor import ALONE_DB, POOR_DB
from quantcli.evaluate.record import Measurements
from quantcli.evaluate.tasks.task import Task
from quantcli.quantize.allocate.allocation import Allocation
from quantcli.quantize.allocate.budget import Budget, is_narrower, names_width
from quantcli.quantize.allocate.options import settings_of
from quantcli.quantize.allocate.problem import Problem
from quantcli.quantize.allocate.regions import Assignment, Region
from quantcli.quantize.allocate.search import Trial, try_out
from quantcli.quantize.record import AimRecord
from quantcli.targets.scheme import FLOAT_BITS, W8_AT_LOAD, Scheme

# The aim is a tenth of the noise that the floor allows. This constant and the next ones trade time
# and size for accuracy; `make bench` shows all three.
_ABOVE_FLOOR_DB = 10.0
# Integer kernels have to save this share of a model's time, which is about the estimate's error.
_LEAST_SAVING = 0.15
# For the aim the file may grow by the first share, and to at most the second share of the original.
# It grows further only to get over the floor.
_SPARE_SIZE, _MOST_SIZE = 0.15, 1 / 3
# A correction asks for so much more than is missing, since harms are measured on few samples.
_OVERSHOOT_DB, _MOST_CORRECTIONS = 1.5, 3
# A correction that neither reaches the aim nor gains this much is not worth its time and room.
_LEAST_GAIN_DB = 0.5
# A model that is this good is not polished, and so pays for no measuring of harms.
_GOOD_DB = 30.0
# In polishing, each 1% of time or size has to remove 1% of the harm, and time may grow by 3%.
_HARM_PRICE, _SPARE_TIME = 1.0, 0.03
# A small layer has under this share of the average weights. A higher share takes in a transformer's
# layers, whose harms are slow to measure and too even to gain from.
_SMALL = 0.2


def aim_db(task: Task) -> float:
    """On the scale of the task's loss. Without a task, nothing says which errors are harmless."""
    return (POOR_DB if task.outputs else ALONE_DB) + _ABOVE_FLOOR_DB


def fastest(problem: Problem) -> Allocation:
    if not problem.target.is_timed:
        return problem.unchanged

    def allows(region: Region, scheme: Scheme) -> bool:
        is_as_wide = scheme.weight_bits == region.scheme.weight_bits
        return is_as_wide and not region.table and _may_have(problem, region, scheme)

    start, gates = _within_gates(problem, problem.unchanged)
    budget = Budget(gates, allows, prefers_float=True)
    allocation, trial, _ = problem.solve(budget, start)
    floats = _in_float(problem)
    if problem.time_of(trial.assignment) > (1 - _LEAST_SAVING) * problem.time_of(floats):
        in_float = try_out(problem.trials, floats, budget)
        if not in_float.failed:
            return problem.allocation(floats, budget)
    return problem.unchanged if trial.failed else allocation


def polished(problem: Problem, given: Allocation) -> Allocation:
    """Stems and depthwise layers often do most of the harm, and take little of the time."""
    if not problem.target.is_timed or problem.score(given.assignment).db >= _GOOD_DB:
        return given
    layers = [region for region in problem.regions if region.layers]
    average = sum(region.layer_weights for region in layers) / len(layers)
    stems = {region.part: region for region in reversed(layers)}.values()

    def allows(region: Region, scheme: Scheme) -> bool:
        if (
            region.table
            or scheme.activation_bits is not None
            or not _may_have(problem, region, scheme)
        ):
            return False
        layer = region.layers[0].layer
        is_stem = region in stems and layer.window is not None
        return layer.is_depthwise or is_stem or region.layer_weights < _SMALL * average

    start, gates = _within_gates(problem, given)
    budget = Budget(
        gates,
        allows,
        harm_price=_HARM_PRICE,
        spare_time=_SPARE_TIME,
        passes=0.5,
        keeps_changes=True,
        is_partial=True,
    )
    allocation, trial, _ = problem.solve(budget, start, given)
    return (
        given
        if trial.failed or problem.is_worse(trial.assignment, given.assignment)
        else allocation
    )


def corrected(problem: Problem, given: Allocation, fit: Callable[[Allocation], None]) -> Allocation:
    """`fit` chooses the slow methods for an allocation, as it has done for the `given` one."""
    aim = aim_db(problem.task)
    best = _towards(problem, given, aim, fit, _SPARE_SIZE)
    if problem.score(best.assignment, refits=True).db < aim and problem.is_under_floor(
        best.assignment
    ):
        best = _towards(problem, best, aim, fit, None)
    record = AimRecord(
        aim_db=aim,
        reached_db=problem.score(best.assignment, refits=True).db,
        fastest_db=None if best is given else problem.score(given.assignment, refits=True).db,
        time_ratio=problem.time_of(best.assignment) / problem.time_of(given.assignment),
    )
    return replace(best, aim=record)


def _towards(
    problem: Problem,
    given: Allocation,
    aim: float,
    fit: Callable[[Allocation], None],
    spare_size: float | None,
) -> Allocation:
    """Ask for less harm until the aim holds, or until no scheme within the limits has less."""
    best, reached = given, problem.score(given.assignment, refits=True).db
    if reached >= aim:
        return given
    start, gates = _within_gates(problem, given, spare_size)
    floats = _in_float(problem)
    spare_time = None
    if floats:
        most_time = min(problem.job.config.gates.max_latency_ratio or 1, 1) * problem.time_of(
            floats
        )
        spare_time = max(most_time / problem.time_of(given.assignment) - 1, 0) + 1e-6
    budget = Budget(
        gates,
        lambda *choice: _may_have(problem, *choice),
        spare_time=spare_time,
        keeps_changes=True,
        passes=2,
    )
    asked_db, tried = 0.0, [given.assignment]
    for _ in range(_MOST_CORRECTIONS):
        asked_db += aim - reached + _OVERSHOOT_DB
        budget = replace(budget, harm_share=10 ** (-asked_db / 10))
        allocation, trial, _ = problem.solve(budget, start, given)
        if trial.failed or trial.assignment in tried:
            break
        tried.append(trial.assignment)
        fit(allocation)
        db = problem.score(trial.assignment, refits=True).db
        if db >= min(reached + _LEAST_GAIN_DB, aim):
            best, reached = allocation, db
        if reached >= aim:
            break
    if best.assignment != tried[-1]:
        fit(best)
    return best


def _in_float(problem: Problem) -> Assignment:
    """With 8-bit weights, and the original's kernels wherever that is open."""
    regions = problem.regions_with(W8_AT_LOAD)
    return {x: W8_AT_LOAD for x in regions if _may_have(problem, x, W8_AT_LOAD)}


def _may_have(problem: Problem, region: Region, scheme: Scheme) -> bool:
    if settings_of(region, problem.parts[region.part]).is_singled_out:
        return False
    if names_width(problem.job.config):
        return scheme.weight_bits in (region.scheme.weight_bits, FLOAT_BITS) and not scheme.split
    return not is_narrower(region, scheme)


def _within_gates(
    problem: Problem, given: Allocation, spare_size: float | None = None
) -> tuple[Trial, Gates]:
    """The start of a search, and its limits on size and integer share.

    A gate that `given` fails is for `--tune` to meet. Here the model only must not get further off.
    """
    gates = problem.gates_on_costs
    if gates == Gates() and spare_size is None:
        return Trial(given.assignment, Measurements(), None, ()), gates
    size, share = gates.max_size_ratio, gates.min_integer_share
    probing = Budget(Gates(max_size_ratio=1, min_integer_share=share))
    costs = try_out(problem.trials, given.assignment, probing).costs
    assert costs.size_ratio is not None
    limits = [] if size is None else [max(size, costs.size_ratio)]
    if spare_size is not None:
        limits += [(1 + spare_size) * costs.size_ratio, max(_MOST_SIZE, costs.size_ratio)]
    if share is not None and costs.kernels:
        share = min(share, costs.kernels.integer_share or 0)
    gates = Gates(max_size_ratio=min(limits, default=None), min_integer_share=share)
    return Trial(given.assignment, costs, None, ()), gates
