"""The `fusion` section."""

from typing import Annotated, Literal

from pydantic import Field

from quantcli.config.base import Section

RuleName = Literal[
    "constant_folding",
    "identity",
    "dropout",
    "casts",
    "transposes",
    "reshapes",
    "shape_arithmetic",
    "common_subexpressions",
    "repeated_heads",
    "loop_constants",
    "hard_swish",
    "hard_sigmoid",
    "gelu",
    "prelu",
    "layer_norm",
    "rms_norm",
    "sequence_conv",
    "im2sequence_conv",
    "batch_norm",
    "matmul_add",
    "affine_after",
    "affine_before",
    "affine_chain",
    "clip_chain",
    "pad_conv",
    "fused_conv",
    "fused_gemm",
    "attention",
]


class Fusion(Section):
    """Which rewrites are tried."""

    rules: tuple[RuleName, ...] | None = None
    """Only these rules. By default, all that produce standard operators."""
    disable: tuple[RuleName, ...] = ()
    """Rules to switch off."""
    max_opset: Annotated[int, Field(ge=7)] | None = None
    """Decline the rules that would raise the opset above this."""
    runtime_operators: bool = False
    """Also fuse into onnxruntime's own operators, which no other runtime loads (`fuse` only)."""
