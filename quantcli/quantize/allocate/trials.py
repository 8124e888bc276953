"""Building a trial model, and holding it to the gates."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from quantcli.config.gates import Gates
from quantcli.data.split import split
from quantcli.evaluate.gates import judge_costs, judge_drift
from quantcli.evaluate.job import Job
from quantcli.evaluate.latency import measure_latency, on_one_thread
from quantcli.evaluate.measure import open_candidate
from quantcli.evaluate.record import LatencyRecord, Measurements, Verdict
from quantcli.evaluate.staging import staged_graphs
from quantcli.model.runner import Rewritten, Runner
from quantcli.quantize.allocate.regions import Assignment, assigned
from quantcli.quantize.part import Part
from quantcli.quantize.samples import Samples
from quantcli.quantize.validation import Validation
from quantcli.system.load import Load

# The gate is judged on a timing of its own, so a trial has to be this far inside it.
LATENCY_MARGIN = 0.95
# More samples narrow the safety margin, and so give leaner models from slower trials.
_MOST_SAMPLES = 192
# The safety margin on the validation samples alone. They are few, so a wider one costs much room.
_UNSEEN_SAFETY = 0.5


@dataclass(frozen=True)
class Drift:
    """The `failed` gates are those that a model does not clear by the safety margin."""

    failed: tuple[str, ...]
    # The least relative margin of any gate, on samples that were not fitted.
    unseen_margin: float
    verdicts: tuple[Verdict, ...]


class Trials:
    """Counts the trials, and knows when the time for them is up."""

    def __init__(
        self, job: Job, samples: Samples, parts: Mapping[str, Part], validation: Validation
    ) -> None:
        self._job, self._samples, self._parts = job, samples, parts
        self._validation = validation
        self.count, self.timed_out, self.deadline = 0, False, math.inf

    def has_time(self) -> bool:
        self.timed_out = self.timed_out or time.monotonic() > self.deadline
        return not self.timed_out

    def build(self, assignment: Assignment, refits: bool = False) -> Rewritten:
        self.count += 1
        graphs = {}
        for name, part in self._parts.items():
            methods = part.methods.chosen if refits else part.methods.quick
            graphs[name] = part.engine.build(
                assigned(part.engine.settings, name, assignment), methods
            )
        return graphs

    def costs(
        self, graphs: Rewritten, gates: Gates, latency: LatencyRecord | None = None
    ) -> Measurements:
        """What the gates limit of size, kernels and time. A `latency` that is given stands."""
        size_ratio = kernels = None
        if gates.max_size_ratio is not None:
            with staged_graphs(self._job, graphs, is_trial=True) as written:
                size = sum(each.stored_bytes for each in written.values())
            size_ratio = size / self._job.model.stored_bytes
        needs_timing = gates.max_latency_ratio is not None and latency is None
        if needs_timing or gates.min_integer_share is not None:
            with open_candidate(self._job, graphs) as candidate:
                if needs_timing:
                    latency = self._latency(graphs, candidate.runner)
                kernels = candidate.finish()
        return Measurements(size_ratio=size_ratio, latency=latency, kernels=kernels)

    def _latency(self, graphs: Rewritten, candidate: Runner) -> LatencyRecord:
        batch, load = self._job.model.driver.samples(self._samples.fitting)[0], Load()
        self._original.seconds.clear()
        latency = measure_latency(self._original, candidate, batch, 0, gated=True)
        if self._job.runtime.is_cpu and load.is_busy():
            return measure_latency(*on_one_thread(self._job, graphs), batch, 0, gated=True)
        return latency

    def drift(self, graphs: Rewritten, gates: Gates) -> Drift:
        """The validation samples are too few to judge a gate on, so the fitted ones serve too.

        But those flatter a model, so it also has to pass on the validation samples alone.
        """
        runner = Runner.load(self._job.model, self._job.runtime, graphs)
        verdicts = judge_drift(gates, self._validation.measure(runner))
        unseen_margin = min(_margin(verdict, 0) for verdict in verdicts)
        failed = [x for x in verdicts if _margin(x, _UNSEEN_SAFETY) < 0 and x.value is not None]
        if not failed:
            verdicts = judge_drift(gates, self._searched.measure(runner))
            failed = [verdict for verdict in verdicts if _margin(verdict, self._safety) < 0]
        return Drift(tuple(dict.fromkeys(x.gate for x in failed)), unseen_margin, verdicts)

    def rests_on_rare_events(self, drift: Drift) -> bool:
        """Whether a gate's figure comes from a few samples, however many there are."""
        rare = self._searched.outputs_of_rare_events()
        return any(verdict.output in rare for verdict in drift.verdicts)

    @cached_property
    def _original(self) -> Runner:
        return Runner.load(self._job.model, self._job.runtime)

    @cached_property
    def _searched(self) -> Validation:
        fitted = self._samples.fitting
        if fitted.samples > _MOST_SAMPLES:
            fitted = (
                split(fitted, _MOST_SAMPLES / fitted.samples, self._job.config.seed)[1] or fitted
            )
        return Validation(self._job, self._samples.validation + fitted, self._validation.task)

    @cached_property
    def _safety(self) -> float:
        """One part is for the chance in these samples. The other is for that in the samples which
        judge the result, and grows as those get fewer."""
        searched = self._samples.validation.samples + min(
            self._samples.fitting.samples, _MOST_SAMPLES
        )
        return 1 + max(1, math.sqrt(searched / self._samples.evaluation.samples))


def failed_costs(gates: Gates, measured: Measurements) -> tuple[str, ...]:
    failed = [verdict.gate for verdict in judge_costs(gates, measured) if not verdict.passed]
    limit, latency = gates.max_latency_ratio, measured.latency
    if limit is not None and latency is not None and latency.ratio > LATENCY_MARGIN * limit:
        failed.append("max_latency_ratio")
    return tuple(dict.fromkeys(failed))


def _margin(verdict: Verdict, safety: float) -> float:
    """As a share of the limit, and less `safety` times the way to the bad end of the interval."""
    if verdict.margin is None or verdict.value is None or verdict.limit is None:
        return -math.inf
    uncertainty = 0.0
    if verdict.interval is not None:
        low, high = verdict.interval
        uncertainty = (
            verdict.value - low if verdict.gate.startswith("min") else high - verdict.value
        )
    return (verdict.margin - safety * max(uncertainty, 0)) / (abs(verdict.limit) or 1)
