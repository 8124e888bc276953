"""The operator types that a config can name, and PaddleSlim's spelling of their sections."""

from collections.abc import Mapping
from typing import Any

from quantcli.config.base import Misfit, shown
from quantcli.system.errors import did_you_mean

WEIGHTED = ("Conv", "ConvTranspose", "Gemm", "MatMul")
STORED = ("LSTM", "GRU", "RNN", "Einsum", "Attention", "MoE")
TABLE_KINDS = ("lookup_table", "fused_embedding_seq_pool", "pyramid_hash")
TABLES = ("Gather", *TABLE_KINDS)
UNWEIGHTED = (
    *("Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "MaxPool"),
    *("Sigmoid", "LeakyRelu", "Softmax", "Relu", "Clip", "Resize"),
    *("Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze"),
)
OPERATORS = (*WEIGHTED, *STORED, *TABLES, *UNWEIGHTED)
BY_LOWER_CASE = {name.lower(): name for name in OPERATORS}

PADDLE_KEYS = ("quantize_type", "quantize_bits", "dtype")
PADDLE_DTYPES = {"int4": 4, "int8": 8, "int16": 16}


def operator_name(written: str) -> str:
    """The operator's own spelling of its name."""
    if written.lower() not in BY_LOWER_CASE:
        hint = did_you_mean(written, OPERATORS) or f" Choose from {', '.join(OPERATORS)}."
        raise ValueError(f"{shown(written)} is not an operator type that quantcli quantizes.{hint}")
    return BY_LOWER_CASE[written.lower()]


def from_paddle(operator: str, section: Any) -> Any:
    """A table's section with PaddleSlim's keys turned into `codec` and `bits`."""
    if operator not in TABLES or not isinstance(section, Mapping):
        return section
    own: dict[str, Any] = {}
    paddle: dict[str, Any] = {}
    for key, value in section.items():
        name = str(key).lower()
        if name in own or name in paddle:
            raise Misfit("repeated in other letter case. Keep one.", operator, key)
        if name not in PADDLE_KEYS and (hint := did_you_mean(name, PADDLE_KEYS)):
            raise Misfit(f"unknown key.{hint}", operator, key)
        (paddle if name in PADDLE_KEYS else own)[name] = value
    for theirs, ours in (("quantize_type", "codec"), ("quantize_bits", "bits"), ("dtype", "bits")):
        if theirs in paddle and ours in own:
            raise Misfit(f"`{ours}` sets the same thing. Keep one.", operator, theirs)
    if paddle.get("quantize_type") is not None:
        own["codec"] = paddle["quantize_type"]
    if (bits := _width(operator, paddle.get("quantize_bits"), paddle.get("dtype"))) is not None:
        own["bits"] = {"weights": bits}
    return own


def _width(operator: str, bits: Any, dtype: Any) -> Any:
    if dtype is None:
        return bits
    width = PADDLE_DTYPES.get(str(dtype).lower())
    if width is None:
        message = f"{shown(dtype)} is not one of {', '.join(PADDLE_DTYPES)}."
        raise Misfit(message, operator, "dtype")
    if bits is not None and str(bits) != str(width):
        message = f"{dtype} does not have the {shown(bits)} bits of `quantize_bits`. Change one."
        raise Misfit(message, operator, "dtype")
    return width
