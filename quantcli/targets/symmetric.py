"""int8 with zero points of 0, for onnxruntime and for runtimes that know no other scheme.

It must be right in onnxruntime on any processor, so it borrows the pair bound, and the barriers
around layers that are excluded or have 4-bit inputs.
"""

from quantcli.targets import onnxruntime
from quantcli.targets.scheme import (
    FLOAT,
    FLOAT_COST,
    INTEGER_COST,
    W8_AT_LOAD,
    W8A8,
    W8A8_DYNAMIC,
    W16_AT_LOAD,
    Kernel,
)
from quantcli.targets.target import Target

_SCHEMES = onnxruntime.ANY_WIDTHS | {
    W8A8: Kernel("integer", INTEGER_COST),
    W8A8_DYNAMIC: Kernel("integer", INTEGER_COST),
    W8_AT_LOAD: Kernel("at load", FLOAT_COST),
    W16_AT_LOAD: Kernel("at load"),
    FLOAT: Kernel("float", FLOAT_COST),
}

SYMMETRIC = Target(
    schemes=_SCHEMES,
    layers={**onnxruntime.ANY_CPU.layers, "ConvTranspose": "never"},
    operators=onnxruntime.OPERATORS,
    activation_dtypes=("int8", "auto"),
    symmetric=True,
    pair_bound=onnxruntime.ANY_CPU.pair_bound,
    unsuited_methods=("pointwise",),
    final_passes=(onnxruntime.add_barriers,),
)
