"""int8 with zero points of 0, for onnxruntime and for runtimes that know no other scheme.

It must be right in onnxruntime on any processor, so it borrows the pair bound, and the barriers
around layers that are excluded or have 4-bit inputs.
"""

from quantcli.targets import onnxruntime
from quantcli.targets.target import Target

SYMMETRIC = Target(
    layers={**onnxruntime.ANY_CPU.layers, "ConvTranspose": "never"},
    operators=onnxruntime.OPERATORS,
    activation_dtypes=("int8", "auto"),
    symmetric=True,
    pair_bound=onnxruntime.ANY_CPU.pair_bound,
    raises_to_wide=False,
    mixes_float=False,
    final_passes=(onnxruntime.add_barriers,),
)
