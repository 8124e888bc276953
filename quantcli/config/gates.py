"""The `gates` section."""

from pathlib import Path
from typing import Annotated, Self

from pydantic import Field, model_validator

from quantcli.config.base import Section, UserFunction

Share = Annotated[float, Field(ge=0, le=1)]
Positive = Annotated[float, Field(gt=0)]
NotNegative = Annotated[float, Field(ge=0)]


class OutputGates(Section):
    """Limits on how far an output may drift."""

    min_sqnr_db: float | None = None
    """Signal-to-noise ratio against the original, in decibels."""
    min_cosine: Annotated[float, Field(ge=-1, le=1)] | None = None
    """Cosine similarity with the original."""
    max_abs_error: NotNegative | None = None
    """The largest difference in any one value."""
    min_top1_agreement: Share | None = None
    """The share of predictions that are the same as the original's."""
    max_accuracy_drop: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The fall in labelled accuracy; 0.01 is one point."""


class MetricGate(Section):
    """A limit on the mean of the user's own function."""

    function: UserFunction
    """`file.py:name`, called for each batch with the original's outputs and the candidate's."""
    output: str | None = None
    """Pass this one output as arrays, instead of all of them by name."""
    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _has_limit(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("a metric has no limit. Add `min` or `max`.")
        return self


class Tolerance(Section):
    """How much worse than the baseline each measure may be."""

    sqnr_db: NotNegative = 1.0
    agreement: Share = 0.02
    top1_agreement: Share = 0.01
    accuracy: Share = 0.01
    size_ratio: NotNegative = 0.01
    integer_share: Share = 0.01
    metric: NotNegative = 0.01
    """Relative to the baseline's value."""


class Gates(OutputGates):
    """Conditions that a result must meet to be written."""

    min_agreement: Share | None = None
    """The task's agreement with the original."""
    max_kl: NotNegative | None = None
    """For a language model: the mean KL divergence from the original, in nats."""
    max_perplexity_ratio: Positive | None = None
    """For a language model: perplexity after over perplexity before."""
    outputs: dict[str, OutputGates] = Field(default_factory=dict)
    """Limits for one output, by its name. They replace the general ones for it."""
    max_size_ratio: Positive | None = None
    """Bytes after over bytes before."""
    min_integer_share: Share | None = None
    """The share of weights that onnxruntime feeds to integer kernels."""
    max_latency_ratio: Positive | None = None
    """Time after over time before, on this machine."""
    metrics: tuple[MetricGate, ...] = ()
    baseline: Path | None = None
    """An earlier JSON report. Falling behind it by more than the tolerance fails."""
    tolerance: Tolerance = Tolerance()


# The keys of `Gates` that limit how far outputs may change.
DRIFT_GATES = frozenset(
    {*OutputGates.model_fields, "min_agreement", "max_kl", "max_perplexity_ratio"}
    | {"outputs", "metrics"}
)
