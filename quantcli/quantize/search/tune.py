"""`--tune`: accuracy first, then speed. A layer that moves to a float kernel loses no accuracy."""

from collections.abc import Collection

from quantcli.evaluate.gates import limits_drift
from quantcli.evaluate.job import Job
from quantcli.quantize.engine import Engine
from quantcli.quantize.record import RankRecord, TuneRecord
from quantcli.quantize.samples import Samples
from quantcli.quantize.search.accuracy import AccuracySearch
from quantcli.quantize.search.levels import AT_LOAD, Levels
from quantcli.quantize.search.ranking import effects
from quantcli.quantize.search.size import SizeSearch, size_to_fill
from quantcli.quantize.search.speed import SpeedSearch
from quantcli.quantize.search.trials import Trials
from quantcli.quantize.search.validation import Validation
from quantcli.quantize.search.widths import mixes_widths
from quantcli.system.progress import step


def tune(
    job: Job, samples: Samples, validation: Validation, engine: Engine, methods: Collection[str]
) -> tuple[Levels, frozenset[str], TuneRecord]:
    """The levels, and the methods that they were confirmed with."""
    gates, trials = job.config.gates, Trials(engine, methods, job.config.tune.time_limit)
    accuracy = AccuracySearch(job, samples, validation, trials) if limits_drift(gates) else None
    ranking: dict[str, float] = {}
    levels: Levels = {}
    met, ratio = True, None
    if (room := size_to_fill(job)) is not None:
        size = SizeSearch(job, trials, room)
        # While any layer has 4 bits, the choice of widths has used the room better.
        narrow = any(x.weights.type.bits == 4 for x in trials.plan.layers if x.weights.block_size)
        if (met := size.fits(levels)) and not (narrow and mixes_widths(job.config)):
            ranking = effects(trials, validation)
            with step("Filling the size that is allowed"):
                levels = size.run(_by_worth(ranking, job, trials), validation)
    if accuracy and not accuracy.is_met(levels):
        ranking = effects(trials, validation)
        with step("Searching for the fewest layers to raise"):
            levels, met = accuracy.run(_by_worth(ranking, job, trials))
    if (limit := gates.max_latency_ratio) is not None:
        with step("Timing regions on float kernels"):
            levels, ratio = SpeedSearch(job, samples.fitting[0], trials).run(levels, limit)
    chosen = trials.methods
    if accuracy and met and ranking and chosen != trials.quick:
        refit = trials.has_time() and accuracy.gains_by_refitting(levels)
        chosen = chosen if refit else trials.quick
    record = TuneRecord(
        met=met and (ratio or 0) <= (limit or 0),
        timed_out=trials.timed_out,
        trials=trials.count,
        ranking=tuple(
            RankRecord(name=n, sqnr_db=x, raised_to=levels.get(n)) for n, x in ranking.items()
        ),
        float_kernels=tuple(name for name, level in levels.items() if level == AT_LOAD),
        latency_ratio=ratio,
        config_file=None,
    )
    return trials.spread(levels), chosen, record


def _by_worth(ranking: dict[str, float], job: Job, trials: Trials) -> list[str]:
    """Most noise first; under a gate on time or on size, most noise for that price."""
    gates, plan, costs = job.config.gates, trials.plan, trials.engine.costs
    prices: dict[str, float] = {}
    if gates.max_latency_ratio is not None:
        least = costs.average_layer / 10
        prices = dict.fromkeys(ranking, least)
        prices |= {x.layer.name: max(costs.of_float(x), least) for x in plan.layers}
    elif gates.max_size_ratio is not None:
        prices = {x.table.name: 3 * x.table.size for x in plan.tables}
        prices |= {x.layer.name: x.layer.weights for x in plan.layers}
    return sorted(ranking, key=lambda name: 10 ** (ranking[name] / 10) * prices.get(name, 1))
