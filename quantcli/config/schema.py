"""The whole config."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PrivateAttr, model_validator

from quantcli.config.base import Misfit, Section
from quantcli.config.data import Data
from quantcli.config.fusion import Fusion
from quantcli.config.gates import Gates
from quantcli.config.migration import migrated
from quantcli.config.operators import BY_LOWER_CASE, OPERATORS, from_paddle, operator_name
from quantcli.config.quantization import (
    Bits,
    Codec,
    LayerSettings,
    Methods,
    Observer,
    Override,
    TargetName,
    TaskName,
    Tune,
)
from quantcli.config.yaml_file import Origin

Operator = Annotated[str, AfterValidator(operator_name)]
Shape = Annotated[
    tuple[Annotated[int, Field(ge=0, lt=1 << 31)], ...],
    BeforeValidator(lambda x: str(x).lower().split("x") if isinstance(x, str | int) else x),
]


class Config(Section):
    """Every setting of every command."""

    version: Literal[1] = 1
    graphs: tuple[str, ...] = ()
    """The files to take from a folder that holds several variants."""
    quantize_op_types: Annotated[tuple[Operator, ...], Field(min_length=1)] | None = None
    bits: Bits = Bits()
    threshold: Annotated[float, Field(gt=0)] | None = None
    observer: Observer = Observer()
    activation_dtype: Literal["uint8", "int8", "auto"] | None = None
    """By default the target's own: uint8, or int8 for `symmetric`."""
    activation_scales: Literal["static", "dynamic"] = "static"
    granularity: Literal["channel", "tensor"] = "channel"
    block_size: Literal[16, 32, 64, 128, 256] | None = None
    mixed_widths: bool = True
    """With 4-bit weights alone and data: a tied table is split, and some layers get 8 bits."""
    codec: Codec = "auto"
    decode_at_load: bool = False
    """With float activations: the runtime decodes the weights once, and computes in float."""
    mode: Literal["smart", "full"] = "smart"
    effort: Literal["fast", "balanced"] = "balanced"
    target: TargetName = "ort-cpu"
    shapes: dict[str, Shape] = Field(default_factory=dict)
    """Fixed shapes for inputs, such as 1x3x320x320."""
    float_type: Literal["float32", "float16"] = "float32"
    """The type of what is not quantized."""
    exclude: tuple[str, ...] = ()
    operators: dict[Operator, LayerSettings] = Field(default_factory=dict)
    """Sections by operator type; in a file they stand at the top level."""
    overrides: tuple[Override, ...] = ()
    methods: Methods = Methods()
    graph_methods: dict[str, Methods] = Field(default_factory=dict)
    """For a model of several graphs: changes to `methods`, by a graph's file name."""
    float_layers: bool | None = None
    """Layers may leave integer kernels, for speed or accuracy. It is on unless a scheme is set."""
    tune: Tune = Tune()
    max_samples: Annotated[int, Field(ge=1)] | None = None
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.125
    cache: Path | None = None
    task: TaskName = "auto"
    """What the model does, which decides what its agreement with the original means."""
    gates: Gates = Gates()
    show_samples: bool = False
    """Let pictures and text from the data into reports."""
    data: Data = Data()
    fusion: Fusion = Fusion()
    seed: Annotated[int, Field(ge=0)] = 0
    threads: Annotated[int, Field(ge=0, le=1024)] = 0
    provider: str = "CPUExecutionProvider"
    provider_options: dict[str, Annotated[str, BeforeValidator(str)]] = Field(default_factory=dict)
    provider_library: Path | None = None
    """The file of a plugin provider that is not installed as a Python package."""

    _origin: Origin = PrivateAttr(default=Origin())

    @model_validator(mode="before")
    @classmethod
    def _migrate(cls, given: Any) -> Any:
        return migrated(given) if isinstance(given, Mapping) else given

    @model_validator(mode="before")
    @classmethod
    def _gather_operator_sections(cls, given: Any) -> Any:
        if not isinstance(given, Mapping):
            return given
        rest = {key: value for key, value in given.items() if str(key).lower() not in BY_LOWER_CASE}
        sections: dict[str, Any] = {}
        for key in (key for key in given if key not in rest):
            name = operator_name(key)
            if name in sections:
                raise Misfit("repeated in other letter case. Keep one.", key)
            sections[name] = from_paddle(name, {} if given[key] is None else given[key])
        if sections and "operators" in rest:
            raise Misfit("put every operator's section at the top level.", "operators")
        return rest | {"operators": sections} if sections else rest

    @classmethod
    def known_keys(cls) -> list[str]:
        return [*(key for key in cls.model_fields if key != "operators"), *OPERATORS]
