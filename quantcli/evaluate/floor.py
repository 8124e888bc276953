"""The floor: the least quality that any command lets pass, with no gate set.

What could not be checked is under it too. A gate of the user's replaces it for the outputs that the
gate judges.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

import onnx_ir as ir

from quantcli.evaluate.gates import judges_task, outputs_judged, verdict
from quantcli.evaluate.record import (
    FLOOR,
    DriftRecord,
    GenerationRecord,
    Measurements,
    OutputDrift,
    TaskRecord,
    Verdict,
)
from quantcli.graph.edit import is_op
from quantcli.graph.storage import initializers
from quantcli.registry import task_named

# The pooled SQNR of an output that is not the task's; and one that is poor even for a task's own.
ALONE_DB, POOR_DB = 20.0, 10.0
# Against what varies from sample to sample, which is less than all the signal: the typical sample,
# and a bad one, which fails only if it is about all noise. docs/benchmarks.md has the figures.
TYPICAL_DB, BAD_DB = 15.0, 1.0
# Made-up inputs are unlike real ones, so they can show only ruin. docs/benchmarks.md has the
# figures of sound and of ruined models that this lies between.
_RUIN_DB = 5.0
# A sound decoder's last caches are noisy, so a state fails only if it is about all noise.
_STATE_DB = 1.0
# The share of ids that stay the same; and of those that are picked from near ties or made up.
_IDS, _UNSTEADY_IDS = 0.8, 0.5
_WORST_COSINE, _KL = 0.95, 0.15
# Through its own cache, a decoder's KL may be this large, or so many times that of a single run.
_CACHED_KL, _CACHED_FACTOR = 0.5, 3.0
# What the nodes and names of a few quantizers take. Only a toy's weights save less than this.
_OVERHEAD_BYTES = 2048

_UNRUN = "the two models could not be run on made-up inputs"


def floor_verdict(
    measure: str, limit: float, value: float | None, output: str | None = None, note: str = ""
) -> Verdict:
    """Without a `value`, the `note` says why there is none."""
    at_least = measure not in ("kl", "kl_cached", "size_ratio")
    return verdict(FLOOR, limit, value, at_least, note, output=output, measure=measure, note=note)


def unchecked(why: str, output: str | None = None) -> Verdict:
    return Verdict(gate=FLOOR, passed=False, output=output, note=f"cannot be evaluated: {why}")


def judge_floor(measured: Measurements, gates: Sequence[Verdict], is_exact: bool) -> list[Verdict]:
    """`gates` are the user's verdicts on drift, which replace it for what they judge.

    A result that `is_exact` has been checked for equal outputs, also where drift has no measure.
    """
    drift = measured.drift
    if drift is None:
        return [] if is_exact else [unchecked(_UNRUN)]
    task = None if drift.is_made_up else measured.task
    found = [
        Verdict(gate="finite_outputs", passed=False, output=output.name, note=output.problem or "")
        for output in drift.outputs
        if output.broken
    ]
    results = [x for x in drift.outputs if not x.state]
    if not is_exact and (why := _shows_nothing(drift, results)):
        return [*found, unchecked(why)]
    gated = outputs_judged(gates, measured)
    if task and not judges_task(gates, measured):
        found += _on_task(task)
    found += _through_cache(measured.generation, task)
    for output in results:
        if output.name in gated or output.broken or output.kind == "empty":
            continue
        own: list[Verdict] = []
        if not output.problem:
            own += _on_output(output, task, drift.is_made_up)
        elif not (is_exact or _is_measured(output, task)):
            own.append(unchecked(output.problem, output.name))
        for each in _on_samples(output):
            if all(earlier.passed for earlier in own):  # one reason to fail is enough
                own.append(each)
        found += own
    if not (measured.generation and measured.generation.cached_tokens):
        found += _on_states(drift, gated)
    return found


def _shows_nothing(drift: DriftRecord, results: Sequence[OutputDrift]) -> str | None:
    if drift.is_made_up:
        constant = all(output.constant for output in results)
        return "the original gives the same for all made-up inputs" if constant else None
    if drift.blank_samples == drift.samples:
        return "every sample is blank"
    if all(output.kind == "empty" for output in results):
        return "the original's outputs are empty for every sample"
    return None


def _is_measured(output: OutputDrift, task: TaskRecord | None) -> bool:
    """In spite of its problem. A sample whose size has changed counts as one of all noise."""
    if task is not None and task.agreement is not None and output.name in task.outputs:
        return True
    return output.resized and bool(output.by_sample)


def _on_output(output: OutputDrift, task: TaskRecord | None, is_made_up: bool) -> Iterator[Verdict]:
    if output.holds_ids and output.top1_agreement is None and _is_measured(output, task):
        return
    if output.holds_ids:
        limit = _UNSTEADY_IDS if is_made_up or output.unordered else _IDS
        yield floor_verdict("top1_agreement", limit, output.top1_agreement, output.name)
    elif output.logit_sqnr_db is not None:
        yield floor_verdict("logit_sqnr_db", _RUIN_DB, output.logit_sqnr_db, output.name)
    elif is_made_up:
        yield floor_verdict("sqnr_db", _RUIN_DB, output.sqnr_db, output.name)
    elif (least := _least_sqnr_db(output, task)) is not None:
        worst = output.worst_sqnr_db
        notes = (f"its worst part, {x.where.strip()}" for x in output.parts if x.sqnr_db == worst)
        yield floor_verdict("sqnr_db", least, worst, output.name, next(notes, ""))


def _least_sqnr_db(output: OutputDrift, task: TaskRecord | None) -> float | None:
    """Pooled, which shows the ruin of a few loud samples."""
    if task is None or not task.outputs:
        return ALONE_DB
    own: float | None = task_named(task.name).least_sqnr_db
    return own if output.name in task.outputs else TYPICAL_DB


def _on_samples(output: OutputDrift) -> Iterator[Verdict]:
    for measure, limit in (("typical_db", TYPICAL_DB), ("bad_db", BAD_DB)):
        if figures := [(getattr(part, measure), part.where.strip()) for part in output.by_sample]:
            value, where = min(figures)
            yield floor_verdict(measure, limit, value, output.name, where)


def _on_task(task: TaskRecord) -> Iterator[Verdict]:
    # The top of the interval, so that bad luck among few samples fails no sound model.
    if (at_best := task.agreement_at_best) is not None:
        yield floor_verdict("agreement_at_best", task_named(task.name).least_agreement, at_best)
    if task.worst_cosine is not None:
        yield floor_verdict("worst_cosine", _WORST_COSINE, task.worst_cosine)
    if task.kl is not None:
        yield floor_verdict("kl", _KL, task.kl)


def _through_cache(record: GenerationRecord | None, task: TaskRecord | None) -> Iterator[Verdict]:
    """No gate judges a decoder's own cache, so none replaces this."""
    if record is None or not record.cached_tokens:
        return
    limit = max(_CACHED_KL, _CACHED_FACTOR * (task.kl if task and task.kl else 0))
    why = "through its own cache, it gives NaN or infinity" if record.kl_cached is None else ""
    yield floor_verdict("kl_cached", limit, record.kl_cached, note=why)


def _on_states(drift: DriftRecord, gated: Collection[str]) -> Iterator[Verdict]:
    """The worst of the states that were not fed back, whose ruin the results would not show."""
    judged = [
        floor_verdict("sqnr_db", _STATE_DB, x.sqnr_db, x.name)
        for x in drift.outputs
        if x.state and not x.fed_back and x.name not in gated and x.sqnr_db is not None
    ]
    if judged:
        yield min(judged, key=lambda each: each.margin or 0)


def size_verdict(
    before: int, after: int, originals: Iterable[ir.Model], results: Iterable[ir.Model]
) -> Verdict:
    """A quantized model must not be larger than its original, in bytes."""
    allowed = before
    if after > before and _weight_bytes(results) < _weight_bytes(originals):
        allowed += _OVERHEAD_BYTES
    return floor_verdict("size_ratio", allowed / before, after / before)


def _weight_bytes(models: Iterable[ir.Model]) -> int:
    total = 0
    for model in models:
        total += sum(tensor.nbytes for _, tensor in initializers(model))
        for node in model.graph.all_nodes():
            if is_op(node, "Constant") and "value" in node.attributes:
                total += node.attributes["value"].as_tensor().nbytes
    return total
