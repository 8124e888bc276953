"""Dividing the data of `calibrate`: to fit on, to steer choices by, and to report drift on."""

from collections.abc import Sequence
from dataclasses import dataclass

from quantcli.api.job import Job
from quantcli.core.samples import Batch
from quantcli.data.open import DataSource, notes_of, open_data
from quantcli.data.split import count_samples, split
from quantcli.drift.record import Origin
from quantcli.graph.session import input_specs

_STEERING_SHARE, _MOST_STEERING_SAMPLES = 1 / 8, 64


@dataclass(frozen=True)
class Samples:
    """The three sets are disjoint, unless `origin` is "calibration"."""

    fitting: Sequence[Batch] = ()
    steering: Sequence[Batch] = ()
    evaluation: Sequence[Batch] = ()
    origin: Origin = "generated"
    notes: tuple[str, ...] = ()


def open_samples(job: Job, data: DataSource | None, eval_data: DataSource | None) -> Samples:
    """Open and divide the data. `max_samples` caps `data` alone."""
    config, specs = job.config, input_specs(job.source.model)
    evaluation: Sequence[Batch] = ()
    origin: Origin = "generated"
    if eval_data is not None:
        evaluation, origin = open_data(eval_data, specs, config.data, seed=config.seed), "eval_data"
    if data is None:
        return Samples(evaluation=evaluation, origin=origin)
    fitting = open_data(data, specs, config.data, max_samples=config.max_samples, seed=config.seed)
    notes = notes_of(fitting)
    if eval_data is None:
        fitting, evaluation = split(fitting, config.holdout, config.seed)
        origin = "held_out" if evaluation else "calibration"
    steering: Sequence[Batch] = ()
    if config.effort == "balanced":
        share = min(_STEERING_SHARE, _MOST_STEERING_SAMPLES / count_samples(fitting))
        fitting, steering = split(fitting, share, config.seed)
    return Samples(fitting, steering, evaluation or fitting, origin, notes)
