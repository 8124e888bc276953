"""What a user must be told about a result, whether or not a gate asked."""

from collections.abc import Iterator, Sequence

from quantcli.config.schema import Config
from quantcli.evaluate.classes import SCORE_NAMES
from quantcli.evaluate.floor import POOR_DB
from quantcli.evaluate.gates import outputs_for
from quantcli.evaluate.latency import is_slower
from quantcli.evaluate.record import FLOOR, LatencyRecord, Measurements, TaskRecord, Verdict
from quantcli.evaluate.trust import FEWEST_SAMPLES, doubts
from quantcli.registry import task_named

_CLASSES_DAMAGED_BELOW = 0.8
_LISTED = 3
# How each of the floor's measures of drift is told.
_SHORTFALLS = {
    "sqnr_db": "{output} is at {value:.1f} dB, under {limit:g} dB",
    "typical_db": "a typical sample of {output} is at {value:.1f} dB, under {limit:g} dB",
    "bad_db": "a tenth of the samples of {output} are at {value:.1f} dB or less",
    "logit_sqnr_db": "the logits of {output} are at {value:.1f} dB, under {limit:g} dB",
    "table_sqnr_db": "the table {output!r} keeps only {value:.1f} dB",
    "top1_agreement": "{output} keeps only {value:.0%} of its values",
    "agreement_at_best": "its agreement with the original is {value:.1%} at best",
    "worst_cosine": "a vector has a cosine of only {value:.3f} to its original",
    "kl": "its KL divergence from the original is {value:.3g}",
    "kl_cached": "through its own cache, its KL divergence is {value:.3g}",
}
_TO_ACCEPT = "If this loss is acceptable, say so with a gate such as --min-sqnr."
_WITH_DATA = "That is on made-up inputs. Give --data, to fit and judge the model on real ones."
_TO_MEASURE = (
    "Give data on which the original has finite, varied outputs. If an output's size changed, "
    "`exclude` the layers that decide it, or judge it with a metric of your own."
)
_WHEN_LARGER = (
    "The result is larger than the original, since its scales and extra nodes take more room than "
    "its weights save. Keep the original, or try `granularity: tensor`."
)
_WHAT_TO_TRY = {
    "quant-embedding": "Try --bits 8, `codec: auto`, no threshold, or `exclude` for that table.",
    "fuse": "Run again with fewer rules to find the one at fault.",
    "compare": "Check that both models take the same preprocessing, or quantize again with "
    "`quantcli calibrate`.",
}
_WHEN_HALVED = "A CPU widens float16 as it runs, so time it on the device that it is meant for."
_WHEN_SLOWER = {
    "calibrate": "If speed matters, add --tune --max-latency 1, or run `fuse` alone.",
    "quant-embedding": "If speed matters more than size, `exclude` a tied table, or use 8 bits.",
    "fuse": "Find the rule at fault with --disable.",
    "compare": "If speed matters, quantize with `quantcli calibrate --tune --max-latency 1`.",
}


def alerts(
    verdicts: Sequence[Verdict], is_made_up: bool, command: str, config: Config
) -> Iterator[str]:
    """Why the result is under the floor, and what to try."""
    failed = [each for each in verdicts if not each.passed]
    floor = [each for each in failed if each.gate == FLOOR]
    lost = [f"{each.output}: {each.note}" for each in failed if each.gate == "finite_outputs"]
    lost += [
        _SHORTFALLS[each.measure].format(**dict(each)) + (f" ({each.note})" if each.note else "")
        for each in floor
        if each.measure in _SHORTFALLS and each.value is not None
    ]
    if lost:
        remedy = f"{_remedy(command, config)} {_TO_ACCEPT}"
        if is_made_up and command == "calibrate":
            remedy = _WITH_DATA
        elif is_made_up:
            remedy = f"{_WHAT_TO_TRY[command]} Give --data to judge it on real inputs."
        yield f"The model is probably unusable: {_listed(lost)}. {remedy}"
    unchecked = [
        f"{each.output or 'it'} {each.note}"
        for each in floor
        if each.value is None and each.measure != "same_outputs"
    ]
    if unchecked:
        remedy = "Give --data." if is_made_up else _TO_MEASURE
        yield f"The result is NOT CHECKED: {_listed(unchecked)}. {remedy}"
    if any(each.measure == "size_ratio" for each in floor):
        yield _WHEN_LARGER


def _probable_loss(task: TaskRecord | None) -> str | None:
    """An agreement under the task's limit, which more samples may put under the floor."""
    if task is None or (at_best := task.agreement_at_best) is None:
        return None
    least = task_named(task.name).least_agreement
    if task.strict_agreement >= least or not least <= at_best < (1 + least) / 2:
        return None
    if task.kept is not None and task.lost:
        return f"it loses {task.lost} of {task.kept + task.lost} boxes, and {task.new} are new"
    return f"its agreement with the original is {task.agreement:.1%} ({task.measure})"


def _remedy(command: str, config: Config) -> str:
    return _calibration_remedy(config) if command == "calibrate" else _WHAT_TO_TRY[command]


def _calibration_remedy(config: Config) -> str:
    """Only what this run has not tried."""
    untried = {
        "a higher threshold or none": config.threshold is not None,
        "--bits 8": 4 in (config.bits.weights, config.bits.activations),
        "--effort balanced": config.effort == "fast",
        "--tune with a gate such as --min-agreement 0.98": not config.tune.enabled,
    }
    steps = "".join(f"{step}, " for step, applies in untried.items() if applies)
    return (
        "Check that --data is preprocessed as in production and is varied. "
        f"Then try {steps}{'or ' if steps else ''}`exclude` for the layers with most error."
    )


def slowness(latency: LatencyRecord, command: str, config: Config) -> Iterator[str]:
    if is_slower(latency) and config.gates.max_latency_ratio is None:
        remedy = _WHEN_HALVED if config.float_type == "float16" else _WHEN_SLOWER[command]
        yield f"The result takes {latency.ratio:.2f} times as long as the original here. {remedy}"


def cautions(
    measured: Measurements, verdicts: Sequence[Verdict], command: str, config: Config
) -> Iterator[str]:
    """Reasons to trust the figures less than they look, and losses that no gate has accepted."""
    drift, task = measured.real_drift, measured.task
    if drift is None:
        return
    if task and task.kl is not None and config.bits.activations == 4 and command == "calibrate":
        yield (
            "--bits 4 quantizes the activations too, which few language models survive. "
            "For 4-bit weights alone, add --weight-only."
        )
    if config.gates.min_agreement is None and (loss := _probable_loss(task)):
        yield f"The model has changed noticeably: {loss}. {_remedy(command, config)}"
    on_floor = {each.output for each in verdicts if each.gate == FLOOR}
    by_task = task.outputs if task and task_named(task.name).least_sqnr_db is None else ()
    accepted = [
        f"{output.name} is at {worst:.1f} dB"
        for output in outputs_for("sqnr_db", drift.outputs)
        if output.name not in on_floor and not output.holds_ids and output.name not in by_task
        if (worst := output.worst_sqnr_db) is not None and worst < POOR_DB
    ]
    if accepted:
        yield f"Your gates replace the floor, which the model is far under: {_listed(accepted)}."
    yield from doubts(measured)
    unmeasured = [
        f"{o.name}: {o.problem}"
        for o in drift.outputs
        if o.problem and not (o.broken or o.state or o.name in (*on_floor, *by_task))
    ]
    if unmeasured:
        yield f"Drift could not be measured on {_listed(unmeasured)}."
    changed = [
        f"{output.name} ({1 - output.top1_agreement:.0%})"
        for output in drift.outputs
        if output.classifier
        and (output.holds_ids or SCORE_NAMES.search(output.name))
        and not (output.holds_ids and output.name in on_floor)
        and output.name not in (task.outputs if task else ())
        and not output.unordered
        and output.top1_agreement is not None
        and output.top1_agreement < _CLASSES_DAMAGED_BELOW
    ]
    if changed:
        yield f"Many predictions changed in {_listed(changed)}."
    undecided = [found.title for found in verdicts if found.undecided]
    if undecided and drift.independent >= FEWEST_SAMPLES:
        yield (
            f"Too few samples ({drift.independent}) to decide {_listed(undecided)}: other samples "
            "could give the other verdict. Measure on more data."
        )


def more_evidence(reason: str, measured: Measurements) -> str:
    """The warning for data that is too thin to judge on."""
    remedy = f"Give at least {FEWEST_SAMPLES} varied samples that suit the model."
    if measured.drift and measured.drift.data in ("held_out", "calibration"):
        remedy = (
            f"Give at least {3 * FEWEST_SAMPLES} varied samples in --data, of which some are held "
            f"out, or {FEWEST_SAMPLES} in --eval-data."
        )
    return f"The evidence is too thin: {reason}. {remedy}"


def _listed(items: Sequence[str]) -> str:
    more = f"; and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return "; ".join(items[:_LISTED]) + more
