"""What was measured on a finished model, and the verdicts on it."""

import hashlib
from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import Field

from quantcli.runtime.samples import Origin
from quantcli.system.record import Record

SCHEMA_VERSION = 1
# The name of the gate that is always set.
FLOOR = "floor"

Kernel = Literal["integer", "weight_only", "simulated", "float"]
Interval = tuple[float, float]


class ModelFile(Record):
    """A model on disk; `bytes` includes its external data."""

    path: str
    bytes: int
    digest: str | None = None
    """For the original, a hash of its files."""
    opset: int | None = None


class PartRecord(Record):
    """Channels or members of an output on a scale of their own, or all without their offset."""

    where: str
    """The channels as an index, such as `[..., 4:84]`."""
    peak: float
    sqnr_db: float
    cosine: float


class SampleDrift(Record):
    """One part of an output, by each sample's SQNR against what varies from sample to sample."""

    where: str
    """Empty for the whole output, or for all of it that the task does not read."""
    typical_db: float
    """That of the median sample."""
    bad_db: float
    """A tenth of the samples are no better."""


class OutputDrift(Record):
    """One output. A measure is null where it does not apply, or where there is a `problem`."""

    name: str
    kind: Literal["float", "integer", "text", "empty"] = "float"
    classifier: bool = False
    """Whether the output looks like class scores or class ids."""
    state: bool = False
    """Whether it is a cache or a recurrent state, which no general gate concerns."""
    fed_back: bool = False
    """Whether the candidate ran on its own value of this state, so the results show its error."""
    constant: bool = False
    """Whether the original gives the same for every sample."""
    unordered: bool = False
    """Whether its rows were matched first, since their order may change."""
    decides_size: bool = False
    """Whether it is no output, but an inner value that is rounded to give an output's size."""
    classes: int | None = None
    """How many classes a classifier's output tells apart."""
    sqnr_db: float | None = None
    logit_sqnr_db: float | None = None
    """On made-up inputs, the SQNR of its scores as logits."""
    cosine: float | None = None
    max_abs_error: float | None = None
    top1_agreement: float | None = None
    accuracy_before: float | None = None
    accuracy_after: float | None = None
    accuracy_drop: float | None = None
    intervals: dict[str, Interval] = Field(default_factory=dict)
    """95% bootstrap intervals, by the name of the measure."""
    parts: tuple[PartRecord, ...] = ()
    """Present where the output mixes ranges."""
    by_sample: tuple[SampleDrift, ...] = ()
    """For each part that the task leaves to be judged."""
    problem: str | None = None
    """Why the output could not be measured."""
    resized: bool = False
    """Whether its only problem is that its size differs between the models for some samples."""
    broken: bool = False
    """Whether the candidate gives NaN or infinity where the reference does not."""

    @property
    def holds_ids(self) -> bool:
        """Whether its values are only equal or not, unlike the integers of sound or pixels."""
        if self.kind == "integer":
            return self.cosine == self.top1_agreement
        return self.kind == "text"

    @property
    def worst_sqnr_db(self) -> float | None:
        """The SQNR of the whole or of its worst part."""
        if self.sqnr_db is None:
            return None
        return min([self.sqnr_db, *(part.sqnr_db for part in self.parts)])


class MetricRecord(Record):
    """The mean of one of the user's metrics."""

    name: str
    output: str | None
    value: float | None
    interval: Interval | None


class DriftRecord(Record):
    """How far the candidate's outputs are from the reference's."""

    data: Origin
    """Which data this was measured on."""
    samples: int
    independent_samples: int | None = None
    """Copies of a sample count once. A long recording or document counts for several."""
    blank_samples: int = 0
    """How many have one value throughout."""
    digest: str | None = None
    """A hash of the samples."""
    outputs: tuple[OutputDrift, ...]
    metrics: tuple[MetricRecord, ...] = ()

    @property
    def independent(self) -> int:
        return self.independent_samples or self.samples

    @property
    def is_made_up(self) -> bool:
        return self.data == "generated"

    @classmethod
    def joined_fields(cls, records: Sequence[Self]) -> dict[str, Any]:
        digests = "".join(record.digest or "" for record in records)
        is_seen = any(record.data == "calibration" for record in records)
        return {
            "data": "calibration" if is_seen else records[0].data,
            "samples": sum(record.samples for record in records),
            "independent_samples": sum(record.independent for record in records),
            "blank_samples": sum(record.blank_samples for record in records),
            "digest": hashlib.sha256(digests.encode()).hexdigest()[:16],
        }


class ClassRecord(Record):
    """The boxes or pixels of one class."""

    name: str
    kept: int
    lost: int
    new: int


class Answer(Record):
    """What one model made of a sample."""

    text: str
    boxes: tuple[tuple[float, float, float, float, str], ...] = ()
    """Left, top, right and bottom as shares of the picture, and a label."""
    mask: str | None = None
    """A PNG, as a data URL."""


class ChangedSample(Record):
    """A sample on which the two models differ much."""

    source: str
    picture: str | None = None
    """A small JPEG of the input, as a data URL."""
    before: Answer
    after: Answer


class TaskRecord(Record):
    """What the model does, and how far the candidate agrees with the original on that."""

    name: str
    reason: str
    """Why the model was taken for this."""
    sources: tuple[str, ...] = ()
    """Where settings such as its pooling came from."""
    outputs: tuple[str, ...] = ()
    partly_read: tuple[str, ...] = ()
    """Those of them that also hold values which the task does not judge."""
    measure: str | None = None
    """What `agreement` is, in words."""
    agreement: float | None = None
    interval: Interval | None = None
    problem: str | None = None
    """Why the data shows little or nothing about the task."""
    kept: int | None = None
    lost: int | None = None
    new: int | None = None
    """For detection, these three count boxes."""
    classes: tuple[ClassRecord, ...] = ()
    worst_cosine: float | None = None
    mean_cosine: float | None = None
    character_edits: float | None = None
    """For each of the original's characters."""
    kl: float | None = None
    kl_interval: Interval | None = None
    perplexity_before: float | None = None
    perplexity_after: float | None = None
    words_changed: float | None = None
    """For each word of the original's own output."""
    mel_distance_db: float | None = None
    length_change: float | None = None
    """For speech, these two are means over the sentences. The change is a share of the length."""
    changed: tuple[ChangedSample, ...] = ()

    @property
    def strict_agreement(self) -> float:
        """Where boxes only get lost, the F1 falls half as fast as the share that is kept."""
        agreement = self.agreement or 0.0
        if self.kept and self.lost:
            return min(agreement, self.kept / (self.kept + self.lost))
        return agreement

    @property
    def agreement_at_best(self) -> float | None:
        """The top of the 95% interval of `strict_agreement`."""
        if self.agreement is None or self.interval is None:
            return None
        return self.strict_agreement + self.interval[1] - self.agreement


class LayerKernel(Record):
    """How onnxruntime runs one weighted layer."""

    name: str
    op_type: str
    weights: int
    kernel: Kernel
    """`simulated` has quantized weights and computes in float."""
    at_load: bool = False
    """For such a layer, whether the runtime decodes its weights once, and so has float's speed."""


class KernelRecord(Record):
    """The weighted layers, after onnxruntime has optimized the graph."""

    integer_layers: int
    integer_share: float | None
    """Of all weights in the file that are not tables; null if there are none."""
    other_weights: int = 0
    """Those of them that belong to no known layer."""
    dynamic: bool
    """Whether any activation's scale is computed at run time."""
    layers: tuple[LayerKernel, ...]
    target: str | None = None
    """If set, kernels are those that the graph asks of this target, and none was run here."""

    @property
    def weights(self) -> int:
        return sum(layer.weights for layer in self.layers) + self.other_weights

    @classmethod
    def joined_fields(cls, records: Sequence[Self]) -> dict[str, Any]:
        weights = sum(x.weights for x in records)
        on_integers = sum((x.integer_share or 0) * x.weights for x in records)
        return {
            "integer_layers": sum(x.integer_layers for x in records),
            "integer_share": on_integers / weights if weights else None,
            "other_weights": sum(x.other_weights for x in records),
            "dynamic": any(x.dynamic for x in records),
        }


class LatencyRecord(Record):
    """Medians of paired runs."""

    before_ms: float
    after_ms: float
    ratio: float
    spread: Interval | None = None
    """The quartiles of the pairs' ratios."""
    pairs: int | None = None
    threads: int | None = None
    note: str = ""


class GenerationRecord(Record):
    """How a decoder does token by token."""

    prompt: str
    """For an encoder with a decoder, the sample's name. The texts need `show_samples`."""
    text_before: str
    text_after: str
    prefill: LatencyRecord | None = None
    """The time to the first token, which includes any encoder's."""
    decode: LatencyRecord | None = None
    """The time for each further token."""
    cached_tokens: int = 0
    """How many tokens of the texts were fed one at a time, for the following measures."""
    kl_cached: float | None = None
    agreement_cached: float | None = None
    perplexity_cached_before: float | None = None
    perplexity_cached_after: float | None = None


class Verdict(Record):
    """One gate, on one output where it concerns outputs."""

    gate: str
    passed: bool
    output: str | None = None
    measure: str | None = None
    """For the floor, what is held to the limit."""
    limit: float | None = None
    value: float | None = None
    """Null where the gate could not be evaluated, which never passes."""
    margin: float | None = None
    """How far the value is on the good side of the limit; negative where it fails."""
    interval: Interval | None = None
    undecided: bool = False
    """Whether other samples of the same number could well give the other verdict."""
    baseline: float | None = None
    """The earlier value, for a comparison with a baseline."""
    note: str = ""

    @property
    def title(self) -> str:
        name = self.gate if self.measure is None else f"{self.gate} ({self.measure})"
        return name if self.output is None else f"{name} on {self.output}"


class Change(Record):
    """A setting, version or layer that differs from the baseline's."""

    what: str
    before: str
    after: str


class ModelRecord(Record):
    """One of a program's models."""

    name: str
    bytes_before: int
    bytes_after: int | None = None
    calls: int | None = None
    recorded_calls: int | None = None
    """How often the recorded program ran it, and how many of those calls were kept."""
    unchanged: str | None = None
    """Why it is the same as the original, if it is."""
    task: TaskRecord | None = None
    drift: DriftRecord | None = None
    latency: LatencyRecord | None = None
    changed_lines: int | None = None
    """In `replay`, how many of the program's lines change if this model alone is new."""


class Measurements(Record):
    """Everything that gates are judged on."""

    size_ratio: float | None = None
    task: TaskRecord | None = None
    generation: GenerationRecord | None = None
    drift: DriftRecord | None = None
    kernels: KernelRecord | None = None
    placement: dict[str, int] | None = None
    latency: LatencyRecord | None = None
    untimed: str | None = None
    models: tuple[ModelRecord, ...] = ()

    @property
    def real_drift(self) -> DriftRecord | None:
        """The drift, unless it is on made-up inputs, which show only ruin."""
        return None if self.drift is None or self.drift.is_made_up else self.drift
