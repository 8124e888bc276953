"""Data that proves less than the figures suggest."""

import math
from collections.abc import Iterator, Sequence

from quantcli.data.likeness import Sketches
from quantcli.evaluate.record import DriftRecord, Measurements, TaskRecord, Verdict
from quantcli.runtime.samples import Batch

# An accuracy counts as chance within this share of the way from there to 100%.
_NEAR_CHANCE = 0.15
_BLANK_SHARE = 0.25
# A bootstrap over fewer independent samples is too narrow to trust.
FEWEST_SAMPLES = 8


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


def doubts(
    drift: DriftRecord, task: TaskRecord | None, verdicts: Sequence[Verdict]
) -> Iterator[str]:
    """What the measurements themselves show to be wrong with the data."""
    if task and task.problem and not any(x.problem and x.kind != "empty" for x in drift.outputs):
        yield (
            f"The data shows little about the task: {task.problem}. "
            "Give --eval-data with more samples that suit the model."
        )
    for output in drift.outputs:
        chance, accuracy = 1 / (output.classes or math.inf), output.accuracy_before
        enough = drift.independent >= FEWEST_SAMPLES
        if enough and accuracy is not None and accuracy < chance + _NEAR_CHANCE * (1 - chance):
            yield (
                f"The original is right on only {accuracy:.0%} of the labels, which is near "
                "chance. Check the preprocessing and the numbering of the classes."
            )
    if drift.data == "calibration":
        yield (
            "Drift was measured on the calibration data, so it looks better than it will be. "
            "Give --eval-data, or enough samples to hold some out."
        )
    if drift.data == "generated" and any(found.output for found in verdicts):
        yield "The gates were judged on made-up inputs. Give --data to judge them on real ones."
