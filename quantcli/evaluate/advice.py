"""What a user must be told about a result, whether or not a gate asked."""

from collections.abc import Iterator, Sequence

from quantcli.config.schema import Config
from quantcli.evaluate.gates import outputs_for
from quantcli.evaluate.latency import is_slower
from quantcli.evaluate.record import (
    GenerationRecord,
    LatencyRecord,
    Measurements,
    OutputDrift,
    TaskRecord,
    Verdict,
)
from quantcli.evaluate.trust import doubts
from quantcli.registry import TASKS, load

DAMAGED_BELOW_DB = 10.0
_CLASSES_DAMAGED_BELOW = 0.8
_LISTED = 3
# How far under a task's limit the whole interval lies for a model that is ruined.
_RUINED = 0.15
# Without a task to go by, an SQNR under this is worth a word.
FAIR_FROM_DB = 20.0
# The limits for a caution, and for a ruined model.
_COSINE, _KL = (0.95, 0.8), (0.15, 0.5)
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


def damage(measured: Measurements, command: str, config: Config) -> list[str]:
    """A warning for a result that is too far gone to use."""
    outputs = measured.drift.outputs if measured.drift else ()
    found = [f"{o.name}: {o.problem}" for o in outputs if o.broken]
    found += _lost(measured.task, surely=True)
    found = found or _lost_in_cache(measured.generation)
    for output in outputs_for("sqnr_db", outputs):
        worst = output.worst_sqnr_db
        if worst is not None and worst < DAMAGED_BELOW_DB and not _are_ids(output):
            where = next((part.where for part in output.parts if part.sqnr_db == worst), "")
            found.append(
                f"{output.name}{where} is at {worst:.1f} dB, under {DAMAGED_BELOW_DB:g} dB"
            )
    if not found:
        return []
    return [f"The model is probably unusable: {_listed(found)}. {_remedy(command, config)}"]


def _lost_in_cache(record: GenerationRecord | None) -> list[str]:
    if record is None or not record.cached_tokens:
        return []
    if record.kl_cached is None:
        return ["through its own cache, it gives NaN or infinity"]
    ruined = record.kl_cached > _KL[True]
    return [f"through its own cache, its KL divergence is {record.kl_cached:.3g}"] * ruined


def _are_ids(output: OutputDrift) -> bool:
    return output.kind == "integer" and output.cosine == output.top1_agreement


def _lost(task: TaskRecord | None, surely: bool) -> list[str]:
    """What the task has lost: `surely` more than it can bear, or else probably too much."""
    if task is None or task.agreement is None or task.interval is None:
        return []
    doubtful = load(TASKS[task.name]).doubtful_below
    # Where boxes only get lost, the F1 falls half as fast as they do.
    agreement = min(
        task.agreement, task.kept / (task.kept + task.lost or 1) if task.kept and task.lost else 1
    )
    at_best = agreement + task.interval[1] - task.agreement
    probably = agreement < doubtful and at_best < (1 + doubtful) / 2  # and not just bad luck
    if at_best < doubtful - _RUINED if surely else probably:
        if task.kept is not None and task.lost:
            return [
                f"it loses {task.lost} of {task.kept + task.lost} boxes, and {task.new} are new"
            ]
        return [f"its agreement with the original is {task.agreement:.1%} ({task.measure})"]
    if task.worst_cosine is not None and task.worst_cosine < _COSINE[surely]:
        return [f"a vector has a cosine of only {task.worst_cosine:.3f} to its original"]
    if task.kl is not None and task.kl > _KL[surely]:
        return [f"its KL divergence from the original is {task.kl:.3g}"]
    return []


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
    drift, task = measured.drift, measured.task
    assert drift is not None
    if task and task.kl is not None and config.bits.activations == 4 and command == "calibrate":
        yield (
            "--bits 4 quantizes the activations too, which few language models survive. "
            "For 4-bit weights alone, add --weight-only."
        )
    if not _lost(task, surely=True) and config.gates.min_agreement is None:
        for loss in _lost(task, surely=False):
            yield f"The model has changed noticeably: {loss}. {_remedy(command, config)}"
    low = [
        f"{o.name} is at {o.worst_sqnr_db:.1f} dB"
        for o in outputs_for("sqnr_db", drift.outputs)
        if DAMAGED_BELOW_DB <= (o.worst_sqnr_db or 0) < FAIR_FROM_DB and o.kind == "float"
    ]
    if low and task and not task.outputs and not any(x.output for x in verdicts):
        yield f"The model has changed noticeably: {_listed(low)}. Set --min-sqnr to accept that."
    yield from doubts(drift, task, verdicts)
    unmeasured = [
        f"{o.name}: {o.problem}" for o in drift.outputs if o.problem and not (o.broken or o.state)
    ]
    if unmeasured:
        yield f"Drift could not be measured on {_listed(unmeasured)}."
    changed = [
        f"{output.name} ({1 - output.top1_agreement:.0%})"
        for output in drift.outputs
        if output.classifier
        and output.name not in (task.outputs if task else ())
        and not output.unordered
        and output.top1_agreement is not None
        and output.top1_agreement < _CLASSES_DAMAGED_BELOW
    ]
    if changed:
        yield f"Many predictions changed in {_listed(changed)}."
    if undecided := [found.title for found in verdicts if found.undecided]:
        yield (
            f"Too few samples ({drift.independent}) to decide {_listed(undecided)}: other samples "
            "could give the other verdict. Measure on more data."
        )


def _listed(items: Sequence[str]) -> str:
    more = f"; and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return "; ".join(items[:_LISTED]) + more
