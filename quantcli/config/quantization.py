"""The settings of `calibrate` that can differ from layer to layer, and its methods."""

from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field, create_model, model_validator

from quantcli.config.base import Section
from quantcli.registry import METHODS, TARGETS, TASKS

RangeObserver = Literal["auto", "abs_max", "min_max", "avg", "percentile", "entropy", "mse"]

Codec = Literal["auto", "abs_max", "log", "row", "block", "codebook", "split"]


class Bits(Section):
    """Widths. A single number sets both."""

    weights: Literal[4, 8, 16, "float"] = 8
    """`float` quantizes nothing."""
    activations: Literal[4, 8, 16, "float"] = 8
    """`float` quantizes weights only."""

    @property
    def are_4_bit_weights(self) -> bool:
        """With float activations."""
        return self.weights == 4 and self.activations == "float"

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, given: Any) -> Any:
        return given if isinstance(given, dict | cls) else {"weights": given, "activations": given}


class Observer(Section):
    """How an activation's range is chosen. A bare name takes that observer's defaults."""

    name: RangeObserver | Literal["pact"] = "auto"
    percentile: Annotated[float, Field(gt=50, le=100)] = 99.99
    """`percentile`: the share of values, in percent, that is kept unclipped."""
    quanter: RangeObserver = "min_max"
    """`pact`: the observer that it wraps."""
    init_value: Annotated[float, Field(gt=0)] | None = None
    """`pact`: the first alpha; by default the end of the wrapped observer's range."""
    learning_rate: Annotated[float, Field(gt=0, le=1)] = 0.05
    """`pact`: the step size, relative to alpha."""
    l2: Annotated[float, Field(ge=0)] = 0.0
    """`pact`: the weight of the penalty on alpha squared."""
    steps: Annotated[int, Field(ge=1, le=100_000)] = 100
    """`pact`: the number of descent steps."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return {"name": given} if isinstance(given, str) else given


class LayerSettings(Section):
    """What an operator's section or an override changes; the rest is inherited."""

    bits: Bits | None = None
    threshold: Annotated[float, Field(gt=0)] | None = None
    observer: Observer | None = None
    activation_dtype: Literal["uint8", "int8", "auto"] | None = None
    granularity: Literal["channel", "tensor"] | None = None
    block_size: Literal[16, 32, 64, 128, 256] | None = None
    codec: Codec | None = None
    decode_at_load: bool | None = None


class Override(LayerSettings):
    """Settings for the layers whose name fits a pattern. Later overrides win."""

    match: str


if TYPE_CHECKING:
    TargetName = str
    TaskName = str

    class Methods(Section): ...
else:
    TargetName, TaskName = Literal[*TARGETS], Literal["auto", *TASKS]
    Methods = create_model(
        "Methods",
        __base__=Section,
        __module__=__name__,
        __doc__="The accuracy methods. Unless set, each is tried at `effort: balanced` only.",
        **dict.fromkeys(METHODS, (bool | None, None)),
    )


class Tune(Section):
    """The search for the cheapest schemes with which all gates hold."""

    enabled: bool = False
    time_limit: Annotated[float, Field(gt=0)] = 600.0
    """Seconds."""
