"""Judging measurements against the gates. What cannot be evaluated never passes."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from quantcli.config.gates import Gates, OutputGates
from quantcli.evaluate.metric import metric_name
from quantcli.evaluate.record import (
    DriftRecord,
    Interval,
    Measurements,
    OutputDrift,
    TaskRecord,
    Verdict,
)
from quantcli.evaluate.trust import FEWEST_SAMPLES

_MEASURE_OF = {
    "min_sqnr_db": "sqnr_db",
    "min_cosine": "cosine",
    "max_abs_error": "max_abs_error",
    "min_top1_agreement": "top1_agreement",
    "max_accuracy_drop": "accuracy_drop",
}
_ON_TASK = ("min_agreement", "max_kl", "max_perplexity_ratio", "baseline agreement")
_ON_CLASSES = ("top1_agreement", "accuracy_drop")
_WHY_MISSING = {
    "top1_agreement": "the output has no axis of classes",
    "accuracy_drop": "the data has no labels that fit the output",
}
_NO_DATA = "drift was not measured"


def judge_costs(gates: Gates, measured: Measurements) -> tuple[Verdict, ...]:
    """The verdicts on size, kernels and time."""
    share = measured.kernels.integer_share if measured.kernels else None
    latency = measured.latency.ratio if measured.latency else None
    whole = {
        "max_size_ratio": (measured.size_ratio, "no model was written"),
        "min_integer_share": (share, "no weighted layer's kernel is known"),
        "max_latency_ratio": (latency, "the models were not timed"),
    }
    verdicts = []
    for gate, (value, why) in whole.items():
        if (limit := getattr(gates, gate)) is not None:
            verdicts.append(verdict(gate, limit, value, gate.startswith("min"), why))
    return tuple(verdicts)


def judge_drift(gates: Gates, measured: Measurements | None) -> tuple[Verdict, ...]:
    """The verdicts that depend on the outputs alone, which higher precision can mend."""
    drift = measured.drift if measured else None
    on_task = _task_verdicts(gates, measured or Measurements())
    return (*on_task, *_output_verdicts(gates, drift), *_metric_verdicts(gates, drift))


def limits_drift(gates: Gates) -> bool:
    """Whether any gate is on how far the outputs may change."""
    return bool(judge_drift(gates, None))


def needs_data(gates: Gates) -> list[str]:
    """The gates that cannot be judged without running both models."""
    names = [found.gate for found in judge_drift(gates, None)]
    if gates.max_latency_ratio is not None:
        names.append("max_latency_ratio")
    return list(dict.fromkeys(names))


def outputs_judged(verdicts: Iterable[Verdict], measured: Measurements) -> set[str]:
    """The outputs that these verdicts on drift are about.

    A metric that is given all of a model's outputs may look at any one, so it counts for none.
    """
    outputs = measured.drift.outputs if measured.drift else ()
    results = [output.name for output in outputs if not (output.state or output.decides_size)]
    task, found = measured.task, set[str]()
    for each in verdicts:
        if each.output is not None:
            found.add(each.output)
        elif each.gate in _ON_TASK:
            found.update(set(task.outputs) - set(task.partly_read) if task else ())
        elif len(results) == 1:
            found.update(results)
    if found.issuperset(results):  # and so is what decides their sizes
        found.update(output.name for output in outputs if output.decides_size)
    return found


def judges_task(verdicts: Sequence[Verdict], measured: Measurements) -> bool:
    """Whether these verdicts on drift are about the task, or about all of its outputs."""
    own = set(measured.task.outputs if measured.task else ())
    return any(x.gate in _ON_TASK for x in verdicts) or own <= outputs_judged(verdicts, measured)


def verdict(
    gate: str,
    limit: float,
    value: float | None,
    at_least: bool,
    why_missing: str,
    interval: Interval | None = None,
    undecided: bool = False,
    **details: Any,
) -> Verdict:
    if value is None or not math.isfinite(value):
        details["note"] = f"cannot be evaluated: {why_missing}"
        return Verdict(gate=gate, passed=False, limit=limit, **details)
    margin = value - limit if at_least else limit - value
    # 0.93 - 0.92 must not exceed 0.01.
    margin = 0.0 if math.isclose(value, limit, rel_tol=1e-12) else margin
    return Verdict(
        gate=gate,
        passed=margin >= 0,
        limit=limit,
        value=value,
        margin=margin,
        interval=interval,
        undecided=undecided or (interval is not None and interval[0] < limit < interval[1]),
        **details,
    )


def outputs_for(measure: str, outputs: Sequence[OutputDrift]) -> Sequence[OutputDrift]:
    """The outputs that a general gate concerns: those of its kind, else all of them."""
    outputs = [output for output in outputs if not output.state]
    outputs = [output for output in outputs if output.kind != "empty"] or outputs
    if measure not in _ON_CLASSES:
        return [output for output in outputs if output.kind == "float"] or outputs
    classifiers = [output for output in outputs if output.classifier] or outputs
    if measure == "top1_agreement":
        return classifiers
    labelled = [o for o in classifiers if o.accuracy_drop is not None or o.problem]
    return labelled or classifiers


def _task_verdicts(gates: Gates, measured: Measurements) -> Iterator[Verdict]:
    task = measured.task or TaskRecord(name="", reason="")
    few = measured.drift is not None and measured.drift.independent < FEWEST_SAMPLES
    why = task.problem or (f"it is for language models, not {task.name}" if task.name else _NO_DATA)
    if gates.min_agreement is not None:
        unknown = "the model's task is not known; name it with --task"
        yield verdict(
            "min_agreement",
            gates.min_agreement,
            task.agreement,
            True,
            unknown if task.name == "none" else why,
            task.interval,
            few,
        )
    if gates.max_kl is not None:
        yield verdict("max_kl", gates.max_kl, task.kl, False, why, task.kl_interval, few)
    if gates.max_perplexity_ratio is not None:
        before, after = task.perplexity_before, task.perplexity_after
        ratio, why = (
            after / before if before and after else None,
            why if task.kl is None else "the model predicts no next token",
        )
        yield verdict(
            "max_perplexity_ratio", gates.max_perplexity_ratio, ratio, False, why, None, few
        )


def _output_verdicts(gates: Gates, drift: DriftRecord | None) -> Iterator[Verdict]:
    outputs = {output.name: output for output in drift.outputs} if drift else {}
    for gate in OutputGates.model_fields:
        limits: dict[str | None, float] = {}
        if (general := getattr(gates, gate)) is not None:
            concerned = outputs_for(_MEASURE_OF[gate], list(outputs.values()))
            limits = {output.name: general for output in concerned} or {None: general}
        for name, own in gates.outputs.items():
            if (limit := getattr(own, gate)) is not None:
                limits[name] = limit
        for key, limit in limits.items():
            if drift and key in outputs:
                yield _on_output(gate, limit, outputs[key], drift.independent)
            else:
                why = "the model has no such output" if outputs else _NO_DATA
                yield verdict(gate, limit, None, True, why, output=key)


def _on_output(gate: str, limit: float, output: OutputDrift, samples: int) -> Verdict:
    measure = _MEASURE_OF[gate]
    value, interval, note = getattr(output, measure), output.intervals.get(measure), ""
    if measure in ("sqnr_db", "cosine") and output.parts:
        worst = min(output.parts, key=lambda part: getattr(part, measure))
        value, interval, note = getattr(worst, measure), None, f"its worst part, {worst.where}"
    few = samples < FEWEST_SAMPLES
    if measure in _ON_CLASSES and interval and interval[0] == interval[1]:
        # The rule of three: no miss in n samples shows only that the rate is under 3 / n.
        perfect = 1.0 if measure == "top1_agreement" else 0.0
        few |= value == perfect and 0 < abs(limit - perfect) < 3 / samples
    why = output.problem or _WHY_MISSING.get(measure, "the output is not numeric")
    at_least = gate.startswith("min")
    return verdict(gate, limit, value, at_least, why, interval, few, output=output.name, note=note)


def _metric_verdicts(gates: Gates, drift: DriftRecord | None) -> Iterator[Verdict]:
    for index, gate in enumerate(gates.metrics):
        found = drift.metrics[index] if drift and index < len(drift.metrics) else None
        for side, limit in (("min", gate.min), ("max", gate.max)):
            if limit is not None:
                yield verdict(
                    f"{side} {metric_name(gate)}",
                    limit,
                    found.value if found else None,
                    side == "min",
                    "the metric gave NaN or infinity" if found else _NO_DATA,
                    found.interval if found else None,
                    drift is not None and drift.independent < FEWEST_SAMPLES,
                    output=gate.output,
                )
