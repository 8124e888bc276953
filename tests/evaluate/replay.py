"""Drift between two lists of outputs, with no model behind them."""

from quantcli.config.schema import Config
from quantcli.evaluate import advice, gates
from quantcli.evaluate.compare import tally
from quantcli.evaluate.floor import judge_floor
from quantcli.evaluate.record import Measurements
from quantcli.model.outputs import Results
from quantcli.runtime.samples import Batch


def measured(wanted, actual, labels=None, size=None, task_of=lambda *_: None, **options):
    """Each side is a list with an array, or a mapping of arrays, for each batch."""
    wanted, actual = ([x if isinstance(x, dict) else {"y": x} for x in s] for s in (wanted, actual))
    batches = [
        Batch({}, size or len(next(iter(want.values()))), f"batch {i}", labels and labels[i])
        for i, want in enumerate(wanted)
    ]
    return tally(zip(wanted, map(Results, actual), batches, strict=True), task_of, **options)


def drift_of(wanted, actual, labels=None, **options):
    return measured(wanted, actual, labels, **options).drift


def output_of(wanted, actual, **options):
    return drift_of(wanted, actual, **options).outputs[0]


def judge_drift(limits, drift):
    return gates.judge_drift(limits, Measurements(drift=drift))


def damage(drift, command, config):
    verdicts = judge_floor(Measurements(drift=drift), (), is_exact=False)
    return list(advice.alerts(verdicts, False, command, config))


def cautions(drift, verdicts):
    return advice.cautions(Measurements(drift=drift), verdicts, "calibrate", Config())
