"""Dividing the data of `calibrate`: to fit on, to check choices on, and to report drift on."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from quantcli.config.schema import Config
from quantcli.data.batches import Batches
from quantcli.data.likeness import Sketches
from quantcli.data.open import DataSource, open_for
from quantcli.data.split import split, without_copies
from quantcli.evaluate.gates import limits_drift
from quantcli.evaluate.job import Job
from quantcli.evaluate.trust import FEWEST_SAMPLES, weak_data
from quantcli.model.driver import Sessions
from quantcli.model.model import Model
from quantcli.model.runner import Runner
from quantcli.runtime.states import recurrent_inputs
from quantcli.system.errors import DataError
from quantcli.system.progress import step, track

_NONE = Batches(origin="generated")
_VALIDATION_SHARE, _MOST_VALIDATION_SAMPLES = 1 / 8, 64
# A tuned model clears its drift gates narrowly, so more samples have to judge it.
_TUNED_HOLDOUT = 1 / 4
# So many independent samples judge a model, where they are at most a third of the data.
_HELD_OUT = (2 * FEWEST_SAMPLES, FEWEST_SAMPLES)
# Batches and clips cannot be cut, so the share is raised by steps until it takes enough.
_PERCENT_STEP, _MOST_PERCENT = 3, 70
# Real sets repeat a few samples, as sentences do in pairs of sentences.
_SEEN_SHARE = 0.1
_FEW_BATCHES = 8


@dataclass(frozen=True)
class Samples:
    """The three sets are disjoint, unless the origin of `evaluation` is "calibration"."""

    fitting: Batches = _NONE
    validation: Batches = _NONE
    evaluation: Batches = _NONE
    notes: tuple[str, ...] = ()
    # The share that gave this split, where the config left it open and its default was not enough.
    raised_holdout: float | None = None
    # All of the data is one short sample, or copies of it.
    is_single: bool = False

    @property
    def of_data(self) -> Batches:
        """All that came from `data`."""
        held_out = self.evaluation if self.evaluation.origin == "held_out" else _NONE
        return self.fitting + self.validation + held_out

    @property
    def steering(self) -> Batches:
        """With too few to set any aside, a check on some fitted samples still catches real harm."""
        return self.validation or self.fitting[:_FEW_BATCHES]

    def by_graph(self, job: Job) -> dict[str, "Samples"]:
        """What each graph is fed for the samples to fit on and to check choices on."""

        @cache
        def load() -> Sessions:
            with step("Loading the original"):
                return Runner.load(job.model, job.runtime).sessions

        def fed(batches: Batches) -> Mapping[str, Batches]:
            if not batches:
                return dict.fromkeys(job.model.graphs, _NONE)
            return job.model.driver.fed(load, batches)

        fitting, validation = fed(self.fitting), fed(self.validation)
        return {
            part: Samples(fitting[part], validation[part], is_single=self.is_single)
            for part in job.model.graphs
        }

    def noted_in(self, job: Job) -> Job:
        """The job with the holdout that was taken, so that its tuned config splits the same way."""
        if self.raised_holdout is None:
            return job
        return replace(job, config=job.config.model_copy(update={"holdout": self.raised_holdout}))


def open_samples(
    model: Model, config: Config, data: DataSource | None, eval_data: DataSource | None
) -> Samples:
    """Open and divide the data, without its copies. `max_samples` caps `data` alone."""
    source, inputs = model.entry, model.driver.sample_inputs
    evaluation, states = _NONE, recurrent_inputs(source.model)
    if eval_data is not None:
        uncapped = config.model_copy(update={"max_samples": None})
        evaluation = replace(open_for(source, eval_data, uncapped, inputs), origin="eval_data")
    if data is None:
        return Samples(evaluation=evaluation)
    given = open_for(source, data, config, inputs)
    sketches = Sketches(track(given, "Reading the data"), states, given.clips)
    if sketches.blank == len(sketches):
        raise DataError(
            "Every sample of --data is blank: all its values are equal. Check the files and their "
            "preprocessing, and give real inputs."
        )
    notes = [*given.notes, *weak_data(sketches, "--data")]
    fitting, validation, holdout = without_copies(given, sketches), _NONE, config.holdout
    if eval_data is None:
        if "holdout" not in config.model_fields_set:
            holdout = _holdout(fitting, sketches, config, states)
        fitting, evaluation = _set_aside(fitting, holdout, config.seed)
        evaluation = replace(evaluation, origin="held_out")
    else:
        notes += _seen(Sketches(track(evaluation, "Reading the evaluation data")), sketches)
    if config.effort == "balanced" and (config.bits.weights != "float" or config.overrides):
        share = min(_VALIDATION_SHARE, _MOST_VALIDATION_SAMPLES / fitting.samples)
        fitting, validation = _set_aside(fitting, share, config.seed)
    return Samples(
        fitting,
        validation,
        evaluation or replace(fitting, origin="calibration"),
        tuple(notes),
        raised_holdout=None if holdout == config.holdout else holdout,
        is_single=sketches.is_single(),
    )


def _holdout(batches: Batches, sketches: Sketches, config: Config, states: Sequence[str]) -> float:
    """The usual share, or the least larger one that holds out enough to judge a model on.

    The task decides later whether a long sample counts for several, so both counts must suffice.
    """
    tunes = config.tune.enabled and limits_drift(config.gates)
    usual = _TUNED_HOLDOUT if tunes else config.holdout
    totals = {by_length: sketches.independent(by_length) for by_length in (False, True)}
    needed = {
        by_length: next((count for count in _HELD_OUT if 3 * count <= total), 0)
        for by_length, total in totals.items()
    }
    if not any(needed.values()):
        return usual
    least = math.ceil(100 * max(usual, *(needed[key] / totals[key] for key in totals)))
    larger = [percent / 100 for percent in range(least, _MOST_PERCENT, _PERCENT_STEP)]
    for share in (usual, *larger):
        _, taken = split(batches, share, config.seed)
        held = Sketches(taken, states, taken.clips)
        if taken and all(held.independent(key) >= count for key, count in needed.items()):
            return share
    return larger[0]


def _set_aside(batches: Batches, share: float, seed: int) -> tuple[Batches, Batches]:
    """A split, unless it would leave a single short sample to fit on."""
    rest, taken = split(batches, share, seed)
    if rest.samples == 1 and Sketches(rest).is_single():
        return batches, _NONE
    return rest, taken


def _seen(evaluation: Sketches, calibration: Sketches) -> Iterator[str]:
    if (share := evaluation.seen_in(calibration)) >= _SEEN_SHARE:
        yield (
            f"Calibration saw {share:.0%} of --eval-data too, so the drift looks better than it "
            "will be. Give other samples, or leave --eval-data out."
        )
