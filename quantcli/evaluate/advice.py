"""What a user must be told about a result, whether or not a gate asked."""

from collections.abc import Iterator, Sequence

from quantcli.config.schema import Config
from quantcli.evaluate.gates import outputs_for
from quantcli.evaluate.record import DriftRecord, Verdict

DAMAGED_BELOW_DB = 10.0
_CLASSES_DAMAGED_BELOW = 0.8
_LISTED = 3

_WHAT_TO_TRY = {
    "quant-embedding": "Try --bits 8, `codec: auto`, no threshold, or `exclude` for that table.",
    "fuse": "Run again with fewer rules to find the one at fault.",
    "compare": "Check that both models take the same preprocessing, or quantize again with "
    "`quantcli calibrate`.",
}


def damage(drift: DriftRecord, command: str, config: Config) -> list[str]:
    """A warning for outputs that are too far gone to use."""
    found = [f"{o.name}: {o.problem}" for o in drift.outputs if o.broken]
    for output in outputs_for("sqnr_db", drift.outputs):
        worst = output.worst_sqnr_db
        if worst is not None and worst < DAMAGED_BELOW_DB:
            where = next((part.where for part in output.parts if part.sqnr_db == worst), "")
            found.append(
                f"{output.name}{where} is at {worst:.1f} dB, under {DAMAGED_BELOW_DB:g} dB"
            )
    if not found:
        return []
    remedy = _calibration_remedy(config) if command == "calibrate" else _WHAT_TO_TRY[command]
    return [f"The model is probably unusable: {_listed(found)}. {remedy}"]


def _calibration_remedy(config: Config) -> str:
    """Only what this run has not tried."""
    untried = {
        "a higher threshold or none": config.threshold is not None,
        "--bits 8": 4 in (config.bits.weights, config.bits.activations),
        "--effort balanced": config.effort == "fast",
        "--tune with --min-sqnr 20": not config.tune.enabled,
    }
    steps = "".join(f"{step}, " for step, applies in untried.items() if applies)
    return (
        "Check that --data is preprocessed as in production and is varied. "
        f"Then try {steps}{'or ' if steps else ''}`exclude` for the layers with most error."
    )


def cautions(drift: DriftRecord, verdicts: Sequence[Verdict]) -> Iterator[str]:
    """Reasons to trust the figures less than they look."""
    if drift.data == "calibration":
        yield (
            "Drift was measured on the calibration data, so it looks better than it will be. "
            "Give --eval-data, or enough samples to hold some out."
        )
    if drift.data == "generated" and any(found.output for found in verdicts):
        yield "The gates were judged on made-up inputs. Give --data to judge them on real ones."
    unmeasured = [f"{o.name}: {o.problem}" for o in drift.outputs if o.problem and not o.broken]
    if unmeasured:
        yield f"Drift could not be measured on {_listed(unmeasured)}."
    changed = [
        f"{output.name} ({1 - output.top1_agreement:.0%})"
        for output in drift.outputs
        if output.classifier
        and output.top1_agreement is not None
        and output.top1_agreement < _CLASSES_DAMAGED_BELOW
    ]
    if changed:
        yield f"Many predictions changed in {_listed(changed)}."
    if undecided := [found.title for found in verdicts if found.undecided]:
        yield (
            f"Too few samples ({drift.samples}) to decide {_listed(undecided)}: other samples "
            "could give the other verdict. Measure on more data."
        )


def _listed(items: Sequence[str]) -> str:
    more = f"; and {len(items) - _LISTED} more" if len(items) > _LISTED else ""
    return "; ".join(items[:_LISTED]) + more
