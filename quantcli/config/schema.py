"""The whole config."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from quantcli.config.base import Section
from quantcli.config.calibration import Bits, LayerSettings, Methods, Observer, Override, Tune
from quantcli.config.data import Data
from quantcli.config.fusion import Fusion
from quantcli.config.gates import Gates


class Config(Section):
    """Every setting of every command."""

    version: Literal[1] = 1
    quantize_op_types: tuple[str, ...] | None = None
    bits: Bits = Bits()
    threshold: Annotated[float, Field(gt=0)] | None = None
    observer: Observer = Observer()
    activation_dtype: Literal["uint8", "int8", "auto"] | None = None
    """By default the target's own: uint8, or int8 for `symmetric`."""
    activation_scales: Literal["static", "dynamic"] = "static"
    granularity: Literal["channel", "tensor"] = "channel"
    block_size: Literal[16, 32, 64, 128, 256] | None = None
    codec: Literal["auto", "abs_max", "log", "row", "block", "codebook"] = "auto"
    mode: Literal["smart", "full"] = "smart"
    effort: Literal["fast", "balanced"] = "balanced"
    target: Literal["ort-cpu", "ort-vnni", "symmetric"] = "ort-cpu"
    exclude: tuple[str, ...] = ()
    operators: dict[str, LayerSettings] = Field(default_factory=dict)
    """Sections by operator type; in a file they stand at the top level."""
    overrides: tuple[Override, ...] = ()
    methods: Methods = Methods()
    tune: Tune = Tune()
    max_samples: Annotated[int, Field(ge=1)] | None = None
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.125
    cache: Path | None = None
    gates: Gates = Gates()
    data: Data = Data()
    fusion: Fusion = Fusion()
    seed: Annotated[int, Field(ge=0)] = 0
    threads: Annotated[int, Field(ge=0, le=1024)] = 0
    provider: str = "CPUExecutionProvider"
