"""What each runtime asks of a quantized model."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    """A target is data: nothing else in the engine asks which one is in use."""

    activation_dtype: str = "uint8"
    # Every zero point is 0.
    symmetric: bool = False
    # The limit on |w[2i] + w[2i + 1]|. Without VNNI, x86 kernels add adjacent uint8 x int8
    # products in int16, which holds 255 x 128 and no more.
    pair_bound: int | None = None
    integer_bias: bool = True
    # Quantizing the input of any other layer would add error and gain nothing.
    integer_layers: frozenset[str] = frozenset({"Conv", "Gemm", "MatMul"})
    # It can read 16-bit weights.
    wide_weights: bool = True
    # Float layers among integer ones cost it little.
    mixes_float: bool = True
    # Several nodes can read one int8 activation, and still run on integers.
    shares_signed_codes: bool = False


TARGETS = {
    "ort-cpu": Target(pair_bound=128),
    "ort-vnni": Target(),
    "symmetric": Target(
        activation_dtype="int8",
        symmetric=True,
        pair_bound=128,  # so that onnxruntime can check the result on any processor
        integer_bias=False,
        integer_layers=frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"}),
        wide_weights=False,
        mixes_float=False,
        shares_signed_codes=True,
    ),
}
