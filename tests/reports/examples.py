"""Reports to render, grown from a stored one."""

from pathlib import Path

from quantcli import Report
from quantcli.evaluate.record import Change, Verdict
from quantcli.quantize.record import FloatRecord

STORED = Path(__file__).with_name("report_v1.json")


def stored() -> Report:
    return Report.model_validate_json(STORED.read_text("utf-8"))


def named(name: str, layers: int = 3, outputs: int = 1) -> Report:
    """A failed calibration in which everything that a model or a user names starts with `name`."""
    report = stored()
    first, output = report.calibration.layers[0], report.drift.outputs[0]
    tensor = first.input.model_copy(update={"name": name})
    calibration = {
        "layers": tuple(
            first.model_copy(update={"name": f"{name}{i}", "input": tensor, "sqnr_db": 7.0 * i + 5})
            for i in range(layers)
        ),
        "left_in_float": (FloatRecord(name=name, op_type="Conv", reason="excluded"),) * layers,
    }
    drift = {"outputs": (output.model_copy(update={"name": name}),) * outputs}
    failed = Verdict(gate="min_sqnr_db", output=name, passed=False, limit=40, value=39.99999)
    passed = Verdict(gate="max_size_ratio", passed=True, limit=0.5, value=0.3)
    return report.model_copy(
        update={
            "passed": False,
            "written": False,
            "reference": report.reference.model_copy(update={"path": name}),
            "calibration": report.calibration.model_copy(update=calibration),
            "drift": report.drift.model_copy(update=drift),
            "gates": (failed, passed),
            "warnings": (name,),
            "alerts": (name,),
        }
    )


def with_change(report: Report, name: str) -> Report:
    return report.model_copy(update={"changes": (Change(what=name, before=name, after=name),)})
