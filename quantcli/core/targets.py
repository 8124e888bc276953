"""What each runtime asks of a quantized model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """A target is data: nothing else in the engine asks which one is in use."""

    activation_dtype: str
    # Every zero point is 0.
    symmetric: bool
    # The limit on |w[2i] + w[2i + 1]|. Without VNNI, x86 kernels add adjacent uint8 x int8
    # products in int16, which holds 255 x 128 and no more.
    pair_bound: int | None
    integer_bias: bool
    # Quantizing the input of any other layer would add error and gain nothing.
    integer_layers: frozenset[str]
    # It can read 16-bit weights.
    wide_weights: bool = True
    # Float layers among integer ones cost it little.
    mixes_float: bool = True


_ORT_LAYERS = frozenset({"Conv", "Gemm", "MatMul"})

TARGETS = {
    "ort-cpu": Target("uint8", False, 128, True, _ORT_LAYERS),
    "ort-vnni": Target("uint8", False, None, True, _ORT_LAYERS),
    "symmetric": Target(
        "int8",
        True,
        None,
        False,
        _ORT_LAYERS | {"ConvTranspose"},
        wide_weights=False,
        mixes_float=False,
    ),
}
