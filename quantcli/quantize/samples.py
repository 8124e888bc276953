"""Dividing the data of `calibrate`: to fit on, to check choices on, and to report drift on."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from quantcli.config.schema import Config
from quantcli.data.batches import Batches
from quantcli.data.likeness import Sketches
from quantcli.data.open import DataSource, open_for
from quantcli.data.split import split, without_copies
from quantcli.evaluate.gates import judge_drift
from quantcli.evaluate.trust import weak_data
from quantcli.graph.load import Source
from quantcli.runtime.samples import InputSpec
from quantcli.runtime.states import recurrent_inputs
from quantcli.system.progress import track

_NONE = Batches(origin="generated")
_VALIDATION_SHARE, _MOST_VALIDATION_SAMPLES = 1 / 8, 64
_TUNED_HOLDOUT = 1 / 4
# Real sets repeat a few samples, as sentences do in pairs of sentences.
_SEEN_SHARE = 0.1


@dataclass(frozen=True)
class Samples:
    """The three sets are disjoint, unless the origin of `evaluation` is "calibration"."""

    fitting: Batches = _NONE
    validation: Batches = _NONE
    evaluation: Batches = _NONE
    notes: tuple[str, ...] = ()


def with_holdout(config: Config, has_eval_data: bool) -> Config:
    """A tuned model clears its drift gates narrowly, so more samples have to judge it."""
    tunes = config.tune.enabled and judge_drift(config.gates, None)
    if has_eval_data or not tunes or "holdout" in config.model_fields_set:
        return config
    return config.model_copy(update={"holdout": _TUNED_HOLDOUT})


def open_samples(
    model: Source,
    config: Config,
    data: DataSource | None,
    eval_data: DataSource | None,
    inputs: Sequence[InputSpec] | None = None,
) -> Samples:
    """Open and divide the data, without its copies. `max_samples` caps `data` alone."""
    evaluation, states = _NONE, recurrent_inputs(model.model)
    if eval_data is not None:
        uncapped = config.model_copy(update={"max_samples": None})
        evaluation = replace(open_for(model, eval_data, uncapped, inputs), origin="eval_data")
    if data is None:
        return Samples(evaluation=evaluation)
    given = open_for(model, data, config, inputs)
    sketches = Sketches(track(given, "Reading the data"), states)
    notes = [*given.notes, *weak_data(sketches, "--data")]
    fitting, validation = without_copies(given, sketches), _NONE
    if eval_data is None:
        fitting, evaluation = split(fitting, config.holdout, config.seed)
        evaluation = replace(evaluation, origin="held_out")
    else:
        notes += _seen(Sketches(track(evaluation, "Reading the evaluation data")), sketches)
    if config.effort == "balanced" and (config.bits.weights != "float" or config.overrides):
        share = min(_VALIDATION_SHARE, _MOST_VALIDATION_SAMPLES / fitting.samples)
        fitting, validation = split(fitting, share, config.seed)
    evaluation = evaluation or replace(fitting, origin="calibration")
    return Samples(fitting, validation, evaluation, tuple(notes))


def _seen(evaluation: Sketches, calibration: Sketches) -> Iterator[str]:
    if (share := evaluation.seen_in(calibration)) >= _SEEN_SHARE:
        yield (
            f"Calibration saw {share:.0%} of --eval-data too, so the drift looks better than it "
            "will be. Give other samples, or leave --eval-data out."
        )
