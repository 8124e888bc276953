"""An output layer that multiplies by a compressed table, without a second copy in the file.

Hidden states have channels hundreds of times larger than the rest, which one 8-bit code cannot
span. So each value becomes two 7-bit codes, x = step * (coarse + fine / 126), and both go through
one MatMulInteger. Seven bits also keep two adjacent products within an int16, 2 * 127 * 128, so the
result is exact on processors without VNNI.
"""

import numpy as np
import onnx_ir as ir

from quantcli.graph.edit import attribute, is_op, operand
from quantcli.numerics.arithmetic import SMALLEST_SCALE, QParams
from quantcli.quantize.embedding.coding import Coding
from quantcli.quantize.embedding.decoder import decode_rows, narrowed, row_levels, trimmed
from quantcli.quantize.embedding.packed import packed_product
from quantcli.quantize.embedding.stored import Stored
from quantcli.quantize.embedding.table import INTEGER_HEAD_WIDTH, Reader, Table
from quantcli.quantize.embedding.writer import Writer, floats

_FLOAT, _INT32 = ir.DataType.FLOAT, ir.DataType.INT32
_TOP, _ZERO, _FINE = 63, 64, 126


def rewrite_head(
    write: Writer, stored: Stored, head: Reader, qparams: QParams | None, symmetric: bool
) -> None:
    """Make `head` read the codes. `grid` fixes its input's range; otherwise each token sets it."""
    if needs_float(stored.table, stored.coding, head):
        _float_head(write, stored, head)
        return
    x = head.node.inputs[0]
    assert x is not None
    x = write.cast(x, head.dtype, _FLOAT)
    if stored.coding.is_packed:
        y = packed_product(write, stored, x)
    else:
        y = _integer_product(write, stored, x, qparams, symmetric)
    if stored.shares is not None:
        common = write.along("ReduceSum", write.op("Mul", x, stored.centre), -1)
        y = write.op("Add", y, write.op("Mul", common, write.widened(stored.shares)))
    if (alpha := attribute(head.node, "alpha", 1.0)) != 1:
        y = write.op("Mul", y, floats(alpha))
    if (bias := operand(head.node, 2)) is not None:
        bias = write.cast(bias, head.dtype, _FLOAT)
        beta = attribute(head.node, "beta", 1.0)
        y = write.op("Add", y, bias if beta == 1 else write.op("Mul", bias, floats(beta)))
    write.replace_anchor(write.cast(y, _FLOAT, head.dtype))


def needs_float(table: Table, coding: Coding, head: Reader) -> str | None:
    """Why `head` cannot multiply by the codes."""
    node = head.node
    outputs = head.order[0 if is_op(node, "Gemm") and attribute(node, "transB", 0) else 1]
    if head.index != 1 or outputs != table.axis or attribute(node, "transA", 0):
        return "it is not an input times the table's rows"
    if coding.is_packed:
        return None
    if table.float_head and table.width >= INTEGER_HEAD_WIDTH:
        return "that is faster; `decode_at_load: false` saves the memory instead"
    if not table.integer_head:
        return f"rows of under {INTEGER_HEAD_WIDTH} values multiply faster in float"
    if not coding.suits_integer_head:
        return f"codec {coding.codec} has no integer product at these settings"
    return None


def _float_head(write: Writer, stored: Stored, head: Reader) -> None:
    weight = decode_rows(write, stored, None)
    if head.order[0] != stored.table.axis:
        weight = write.op("Transpose", weight, perm=[1, 0])
    head.node.replace_input_with(head.index, narrowed(write, stored, weight, head.dtype))
    attributes = {name: found.value for name, found in head.node.attributes.items()}
    write.replace_anchor(write.op(head.node.op_type, *head.node.inputs, **attributes))


def _integer_product(
    write: Writer, stored: Stored, x: ir.Value, qparams: QParams | None, symmetric: bool
) -> ir.Value:
    """x @ table.T, without what the rows have in common. The codes are transposed once, at load."""
    levels, dtype = row_levels(write, stored, None)
    levels = trimmed(write, stored, levels, None)
    weight = write.op("Transpose", write.cast(levels, dtype, ir.DataType.INT8), perm=[1, 0])
    scaled = x if stored.gain is None else write.op("Mul", x, stored.gain)
    codes, step = _two_codes(write, stored, write.along("Unsqueeze", scaled, -2), qparams)
    sums = _sums(write, codes, weight, symmetric)
    # [..., 1, 2] @ [..., 2, rows] weighs and adds the two terms in one pass over the output.
    steps = write.op("Mul", step, floats([[1, 1 / _FINE]]))
    y = write.op("MatMul", steps, sums)
    y = write.along("Squeeze", y, -2)
    if stored.scales is not None:
        y = write.op("Mul", y, write.widened(stored.scales))
    return y


def _two_codes(
    write: Writer, stored: Stored, x: ir.Value, qparams: QParams | None
) -> tuple[ir.Value, ir.Value]:
    """The codes [..., 2, width] of x [..., 1, width], and the coarse step."""
    if qparams is None:
        reach = write.along("ReduceMax", write.op("Abs", x), -1)
        step = write.op("Div", write.op("Max", reach, floats(SMALLEST_SCALE)), floats(_TOP))
    else:
        gain = 1.0 if stored.coding.gain is None else float(stored.coding.gain.max())
        fixed = max(-qparams.low, qparams.high, SMALLEST_SCALE) * gain / _TOP
        step = write.editor.constant(floats(fixed), f"{write.anchor.name}_step")
    units = write.op("Clip", write.op("Div", x, step), floats(-_TOP), floats(_TOP))
    coarse = write.op("Round", units)
    fine = write.op("Round", write.op("Mul", write.op("Sub", units, coarse), floats(_FINE)))
    return write.op("Concat", coarse, fine, axis=-2), step


def _sums(write: Writer, codes: ir.Value, weight: ir.Value, symmetric: bool) -> ir.Value:
    """Whole numbers in float32 times int8 weights, in float32."""
    if symmetric:  # such runtimes know integer products only as int8 QDQ
        # onnxruntime adds 128 to int8 inputs on x86, so only negative ones stay within 7 bits.
        unit, lowered = (floats(1), np.array(0, np.int8)), write.op("Sub", codes, floats(_ZERO))
        codes = write.op("DequantizeLinear", write.op("QuantizeLinear", lowered, *unit), *unit)
        sums = write.op("MatMul", codes, write.op("DequantizeLinear", weight, *unit))
        totals = write.along("ReduceSum", write.cast(weight, ir.DataType.INT8, _INT32), 0)
        return write.op(
            "Add", sums, write.op("Mul", write.cast(totals, _INT32, _FLOAT), floats(_ZERO))
        )
    unsigned = write.cast(write.op("Add", codes, floats(_ZERO)), _FLOAT, ir.DataType.UINT8)
    sums = write.op("MatMulInteger", unsigned, weight, np.array(_ZERO, np.uint8))
    return write.cast(sums, _INT32, _FLOAT)
