"""Data that proves less than the figures suggest."""

import math
from collections.abc import Iterator, Sequence

from quantcli.data.likeness import Sketches
from quantcli.evaluate.record import Measurements, Verdict
from quantcli.runtime.samples import Batch

# An accuracy counts as chance within this share of the way from there to 100%.
NEAR_CHANCE = 0.15
_BLANK_SHARE = 0.25
# A bootstrap over fewer independent samples is too narrow to trust.
FEWEST_SAMPLES = 8
# The gates that count equal answers, which proves nothing where the original has only one.
_ON_ANSWERS = (
    *("min_agreement", "min_top1_agreement"),
    *("baseline agreement", "baseline top1_agreement"),
)


def weak_data(sketches: Sketches, flag: str) -> Iterator[str]:
    """What makes the data behind `flag` prove less than its size suggests."""
    count = len(sketches)
    if sketches.blank > _BLANK_SHARE * count:
        yield (
            f"{sketches.blank:,} of the {count:,} samples of {flag} are blank: all their values "
            "are equal. Check the files and their preprocessing."
        )
    elif (independent := sketches.independent()) < min(FEWEST_SAMPLES, 0.75 * count):
        yield (
            f"The {count:,} samples of {flag} are copies or frames of only {independent} "
            "independent ones, which prove little. Give more varied data."
        )


def unused_labels(measured: Measurements, batch: Batch) -> Iterator[str]:
    outputs = measured.drift.outputs if measured.drift else ()
    if batch.labels is not None and all(
        o.accuracy_before is None and not o.problem for o in outputs
    ):
        classes = next((f", from 0 to {o.classes - 1}" for o in outputs if o.classes), "")
        yield (
            "The data's labels fit no output, so accuracy was not measured. "
            f"Give one class number for each prediction{classes}."
        )


def thin_evidence(measured: Measurements) -> str | None:
    """Why the samples are no ground for a verdict, if they are not."""
    drift, task = measured.real_drift, measured.task
    if drift is None:
        return "there was no data"
    if (count := drift.independent) < FEWEST_SAMPLES:
        samples = "sample" if count == 1 else "samples"
        return f"it is only {count} independent {samples}, and a verdict takes {FEWEST_SAMPLES}"
    results = [output for output in drift.outputs if not output.state]
    leading = [output for output in results if task and output.name in task.outputs]
    if all(output.constant for output in leading or results):
        return "the original's output is the same for every sample"
    return None


def on_evidence(
    verdicts: Sequence[Verdict], measured: Measurements
) -> tuple[list[Verdict], str | None]:
    """The user's verdicts on drift, of which none passes on thin evidence; and why it is thin."""
    thin, problem = thin_evidence(measured), _task_problem(measured)
    held, reason = [], thin
    for each in verdicts:
        why = thin or (problem if each.gate in _ON_ANSWERS else None)
        if why and each.passed:
            reason, update = why, {"passed": False, "note": f"the evidence is too thin: {why}"}
            each = each.model_copy(update=update)
        held.append(each)
    return held, reason


def _task_problem(measured: Measurements) -> str | None:
    """What the data fails to show of the task, where the outputs themselves are in order."""
    outputs = measured.drift.outputs if measured.drift else ()
    if measured.task is None or any(x.problem and x.kind != "empty" for x in outputs):
        return None
    return measured.task.problem


def doubts(measured: Measurements) -> Iterator[str]:
    """What the measurements themselves show to be wrong with the data."""
    drift = measured.drift
    assert drift is not None
    if problem := _task_problem(measured):
        yield (
            f"The data shows little about the task: {problem}. "
            "Give --eval-data with more samples that suit the model."
        )
    for output in drift.outputs:
        chance, accuracy = 1 / (output.classes or math.inf), output.accuracy_before
        enough = drift.independent >= FEWEST_SAMPLES
        if enough and accuracy is not None and accuracy < chance + NEAR_CHANCE * (1 - chance):
            yield (
                f"The original is right on only {accuracy:.0%} of the labels, which is near "
                "chance. Check the preprocessing and the numbering of the classes."
            )
    if drift.data == "calibration":
        yield (
            "Drift was measured on the calibration data, so it looks better than it will be. "
            "Give --eval-data, or enough samples to hold some out."
        )
