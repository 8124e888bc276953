"""Dividing the data of `calibrate`: to fit on, to check choices on, and to report drift on."""

from dataclasses import dataclass

from quantcli.data.batches import Batches, split
from quantcli.data.open import DataSource, open_data, open_for
from quantcli.evaluate.job import Job
from quantcli.evaluate.record import Origin
from quantcli.runtime.session import input_specs

_NONE = Batches()
_VALIDATION_SHARE, _MOST_VALIDATION_SAMPLES = 1 / 8, 64


@dataclass(frozen=True)
class Samples:
    """The three sets are disjoint, unless `origin` is "calibration"."""

    fitting: Batches = _NONE
    validation: Batches = _NONE
    evaluation: Batches = _NONE
    origin: Origin = "generated"
    notes: tuple[str, ...] = ()


def open_samples(job: Job, data: DataSource | None, eval_data: DataSource | None) -> Samples:
    """Open and divide the data. `max_samples` caps `data` alone."""
    config, specs = job.config, input_specs(job.source.model)
    evaluation = _NONE
    origin: Origin = "generated"
    if eval_data is not None:
        evaluation, origin = open_data(eval_data, specs, config.data, seed=config.seed), "eval_data"
    if data is None:
        return Samples(evaluation=evaluation, origin=origin)
    fitting = open_for(job.source.model, data, config)
    notes = fitting.notes
    if eval_data is None:
        fitting, evaluation = split(fitting, config.holdout, config.seed)
        origin = "held_out" if evaluation else "calibration"
    validation = _NONE
    if config.effort == "balanced":
        share = min(_VALIDATION_SHARE, _MOST_VALIDATION_SAMPLES / fitting.samples)
        fitting, validation = split(fitting, share, config.seed)
    return Samples(fitting, validation, evaluation or fitting, origin, notes)
