"""Holding a result to an earlier report."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError

from quantcli.config.gates import Gates
from quantcli.evaluate.gates import outputs_for, verdict
from quantcli.evaluate.metric import metric_name
from quantcli.evaluate.record import (
    SCHEMA_VERSION,
    Change,
    DriftRecord,
    Measurements,
    ModelFile,
    OutputDrift,
    Verdict,
)
from quantcli.system.errors import ConfigError

# Above this, float rounding decides the figure, and it varies from one CPU to the next.
_AS_GOOD_AS_EXACT_DB = 80.0
_OTHER = {"model size": "another model", "model hash": "another model", "data hash": "other data"}
_GONE = "it is in the baseline, but was not measured now"


class _Table(BaseModel, from_attributes=True):
    name: str
    sqnr_db: float | None


class _Tables(BaseModel, from_attributes=True):
    tables: tuple[_Table, ...]


class Baseline(Measurements):
    """The part of a JSON report that a later run is compared with."""

    schema_version: int
    command: str
    passed: bool = False
    alerts: tuple[str, ...] = ()
    config: dict[str, Any]
    versions: dict[str, str]
    reference: ModelFile | None = None
    embedding: _Tables | None = None

    @property
    def was_accepted(self) -> bool:
        return self.passed and not self.alerts

    def of_model(self, name: str) -> "Baseline | None":
        """The drift of one model of a recording, if it was quantized then."""
        own = next((model for model in self.models if model.name == name and model.drift), None)
        if own is None:
            return None
        of_all = dict.fromkeys(("size_ratio", "kernels", "reference", "embedding"))
        return self.model_copy(update=of_all | {"task": own.task, "drift": own.drift, "models": ()})


def baseline_of(gates: Gates) -> Baseline | None:
    if gates.baseline is None and "tolerance" in gates.model_fields_set:
        raise ConfigError("gates.tolerance has no effect without a baseline. Add --baseline.")
    return _read(gates.baseline) if gates.baseline else None


def _read(path: Path) -> Baseline:
    remedy = "Make one with `--report FILE.json`."
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot read the baseline {path}: {error.strerror}. {remedy}") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"The baseline {path} is not JSON. {remedy}") from error
    version = content.get("schema_version") if isinstance(content, dict) else None
    if isinstance(version, int) and version > SCHEMA_VERSION:
        raise ConfigError(f"The baseline {path} is from a newer quantcli. Upgrade this one.")
    try:
        baseline = Baseline.model_validate(content)
    except ValidationError as error:
        raise ConfigError(f"The baseline {path} is not a quantcli report. {remedy}") from error
    if baseline.size_ratio is None:
        raise ConfigError(f"The baseline {path} holds no result to compare with. {remedy}")
    return baseline


def drift_regressions(baseline: Baseline, now: Baseline, gates: Gates) -> list[Verdict]:
    """The verdicts on what was measured on samples."""
    if baseline.real_drift is None:
        return []
    allowed = gates.tolerance
    found = list(_drift_verdicts(baseline.real_drift, now.real_drift, gates))
    if baseline.task and baseline.task.agreement is not None:
        agreement = now.task.agreement if now.task and now.task.name == baseline.task.name else None
        own = "agreement" in allowed.model_fields_set
        slack = allowed.agreement if own else max(allowed.agreement, allowed.top1_agreement)
        found.append(_held("agreement", baseline.task.agreement, agreement, slack))
    return found


def model_regressions(baseline: Baseline, now: Baseline, gates: Gates) -> list[Verdict]:
    """The verdicts on tables, size and kernels, which need no samples."""
    allowed, found = gates.tolerance, list[Verdict]()
    if baseline.embedding and not baseline.real_drift:  # then the tables' error is all there is
        tables = {t.name: t.sqnr_db for t in now.embedding.tables} if now.embedding else {}
        found += [
            _held("sqnr_db", table.sqnr_db, tables.get(table.name), allowed.sqnr_db, table.name)
            for table in baseline.embedding.tables
            if table.sqnr_db is not None
        ]
    if baseline.size_ratio is not None:
        found.append(_held("size_ratio", baseline.size_ratio, now.size_ratio, allowed.size_ratio))
    if baseline.kernels and baseline.kernels.integer_share:
        share = now.kernels.integer_share if now.kernels else None
        before = baseline.kernels.integer_share
        found.append(_held("integer_share", before, share, allowed.integer_share))
    return found


def _held(
    measure: str,
    before: float,
    after: float | None,
    tolerance: float,
    output: str | None = None,
    why: str = _GONE,
    higher_is_better: bool | None = None,
) -> Verdict:
    at_least = measure != "size_ratio" if higher_is_better is None else higher_is_better
    limit = before - tolerance if at_least else before + tolerance
    if measure == "sqnr_db":
        limit = min(limit, _AS_GOOD_AS_EXACT_DB)
    gate = f"baseline {measure}"
    return verdict(gate, limit, after, at_least, why, output=output, baseline=before)


def _drift_verdicts(old: DriftRecord, new: DriftRecord | None, gates: Gates) -> Iterator[Verdict]:
    current = {output.name: output for output in new.outputs} if new else {}
    numeric = outputs_for("sqnr_db", old.outputs)
    for before in (x for x in old.outputs if not current.get(x.name, x).state):
        after = current.get(before.name, OutputDrift(name=before.name))
        pairs = {}
        if before in numeric:
            pairs["sqnr_db"] = before.worst_sqnr_db, after.worst_sqnr_db
        if before.classifier:
            pairs["top1_agreement"] = before.top1_agreement, after.top1_agreement
            pairs["accuracy"] = before.accuracy_after, after.accuracy_after
        for measure, (was, now) in pairs.items():
            if was is not None:
                tolerance = getattr(gates.tolerance, measure)
                yield _held(measure, was, now, tolerance, before.name, after.problem or _GONE)
    earlier = {(metric.name, metric.output): metric.value for metric in old.metrics}
    for gate, metric in zip(gates.metrics, new.metrics if new else (), strict=False):
        if (was := earlier.pop((metric_name(gate), gate.output), None)) is not None:
            slack = gates.tolerance.metric * abs(was)
            why = "the metric gave NaN or infinity"
            yield _held(
                metric.name, was, metric.value, slack, gate.output, why, gate.min is not None
            )
    for (name, output), was in earlier.items():
        if was is not None:
            yield _held(name, was, None, 0, output)


def mismatches(before: Baseline, after: Baseline) -> Iterator[str]:
    """A baseline of another model, or on other data, says little about this run."""
    others = [_OTHER[x.what] for x in changes(before, after) if x.what in _OTHER]
    if others:
        yield (
            f"The baseline is from {' and '.join(dict.fromkeys(others))}, so its figures may not "
            "be comparable. If that is intended, replace it with this run's report."
        )


def changes(before: Baseline, after: Baseline) -> tuple[Change, ...]:
    """What could explain a difference: settings, versions, data and each layer's kernel."""
    old, new = _described(before), _described(after)
    if bool(before.kernels) != bool(after.kernels):
        old, new = ({k: v for k, v in side.items() if k[:6] != "layer "} for side in (old, new))
    for key in _OTHER.keys() - (old.keys() & new.keys()):  # an older report has no hashes
        old.pop(key, None), new.pop(key, None)
    return tuple(
        Change(what=key, before=old.get(key, "-"), after=new.get(key, "-"))
        for key in old | new
        if old.get(key) != new.get(key)
    )


def _described(report: Baseline) -> dict[str, str]:
    facts = {"command": report.command}
    if original := report.reference:
        facts["model size"] = f"{original.bytes:,} bytes"
        facts |= {"model hash": original.digest} if original.digest else {}
    if report.real_drift and report.real_drift.digest:
        facts["data hash"] = report.real_drift.digest
    facts |= _flattened({key: value for key, value in report.config.items() if key != "gates"})
    if drift := report.real_drift:
        facts["drift data"] = f"{drift.samples} samples, {drift.data}"
    facts |= {f"{name} version": version for name, version in report.versions.items()}
    layers = report.kernels.layers if report.kernels else ()
    return facts | {f"layer {layer.name}": layer.kernel for layer in layers}


def _flattened(section: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    flat: dict[str, str] = {}
    for key, value in section.items():
        if isinstance(value, dict):
            flat |= _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value if isinstance(value, str) else json.dumps(value)
    return flat
