"""Reading scales and zero points from any tool's model, in QDQ or QLinear form."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.evaluate.inspection.record import Granularity, QuantizerRecord
from quantcli.graph.edit import attribute, is_op, operand
from quantcli.graph.layers import Layer, kernel_of
from quantcli.numerics.arithmetic import IntType, QParams, sqnr_db
from quantcli.numerics.arrays import Array

_QUANTIZING = ("QuantizeLinear", "DynamicQuantizeLinear")
_SCALE_FOLLOWS = ("QLinearConv", "QLinearConvTranspose", "QLinearMatMul", "QGemm")
# The inputs that hold the weight's scale and zero point, where they do not follow it.
_WEIGHT_PARAMETERS = {
    "MatMulInteger": (None, 3),
    "ConvInteger": (None, 3),
    "MatMulIntegerToFloat": (3, 5),
    "DynamicQuantizeMatMul": (2, 3),
    "DynamicQuantizeLSTM": (8, 9),
    "QAttention": (4, 7),
    "MatMulNBits": (2, None),
}
_SAMPLED_WEIGHTS = 1 << 22


@dataclass(frozen=True)
class StoredQuantizer:
    """`tensor` is the float value where the graph has one, and otherwise the codes."""

    tensor: ir.Value
    scale: ir.Value | None
    zero_point: ir.Value | None
    dtype: str | None
    blocked: bool = False
    dynamic: bool = False
    axis: int | None = None

    def record(self) -> QuantizerRecord:
        scale, zero = _stored(self.scale), _stored(self.zero_point)
        if zero is None and scale is not None and self.zero_point is None and not self.blocked:
            zero = np.zeros(1)
        sizes = [array.size for array in (scale, zero) if array is not None]
        each: Granularity = "channel" if max(sizes, default=1) > 1 else "tensor"
        return QuantizerRecord(
            tensor=self.tensor.name or "",
            dtype=self.dtype,
            granularity="dynamic" if self.dynamic else "block" if self.blocked else each,
            scale_min=None if scale is None else float(scale.min()),
            scale_max=None if scale is None else float(scale.max()),
            zero_point_min=None if zero is None else int(zero.min()),
            zero_point_max=None if zero is None else int(zero.max()),
        )

    def qparams(self) -> QParams | None:
        """The one grid of a float32 tensor that is statically quantized to integers."""
        found = self.record()
        sign, _, bits = (self.dtype or "").partition("int")
        scale = found.scale_min or 0
        if found.granularity != "tensor" or scale <= 0 or not bits:
            return None
        return QParams(scale, found.zero_point_min or 0, IntType(int(bits), not sign))

    def rounding_sqnr_db(self) -> float | None:
        """For stored codes: their power over that of uniform rounding error, step^2 / 12."""
        tensor, scale = self.tensor.const_value, _stored(self.scale)
        if tensor is None or scale is None or self.blocked or not tensor.dtype.is_integer():
            return None
        codes, zero = tensor.numpy(), _stored(self.zero_point)
        axis = 0 if scale.size == 1 else self.axis
        if axis is None or not -codes.ndim <= axis < codes.ndim or not codes.size:
            return None
        rows = np.moveaxis(codes, axis, 0).reshape(codes.shape[axis], -1)
        if scale.size not in (1, len(rows)) or (
            zero is not None and zero.size not in (1, len(rows))
        ):
            return None
        rows = rows[:, : max(1, _SAMPLED_WEIGHTS // len(rows))].astype(np.float32)
        power = np.square(rows - (0 if zero is None else zero.reshape(-1, 1))).mean(1)
        steps = np.square(scale.ravel()) * (power > 0)
        return sqnr_db(float(np.sum(power * steps)), float(np.sum(steps)) / 12)


def _stored(value: ir.Value | None) -> Array | None:
    tensor = None if value is None else value.const_value
    if tensor is None or not tensor.size:
        return None
    array = tensor.numpy().astype(np.float64)
    return array if np.isfinite(array).all() else None


def dtype_name(dtype: ir.DataType | None) -> str | None:
    """numpy's name, such as `float32` or `int4`."""
    if dtype is None or dtype == ir.DataType.UNDEFINED:
        return None
    return "string" if dtype == ir.DataType.STRING else str(dtype.numpy().name)


def _dtype(*candidates: ir.Value | None) -> str | None:
    stored = (value.const_value for value in candidates if value is not None)
    return next((dtype_name(tensor.dtype) for tensor in stored if tensor is not None), None)


def of_node(node: ir.Node) -> StoredQuantizer | None:
    """What a QuantizeLinear, DequantizeLinear or DynamicQuantizeLinear node applies."""
    tensor, scale, zero = (operand(node, index) for index in range(3))
    if tensor is None or node.op_type not in (*_QUANTIZING, "DequantizeLinear"):
        return None
    dtype = _dtype(zero)
    if node.op_type in _QUANTIZING:
        dtype = dtype or dtype_name(ir.DataType(attribute(node, "output_dtype", 0))) or "uint8"
    return StoredQuantizer(
        tensor,
        scale,
        zero,
        dtype or _dtype(tensor),
        blocked=bool(attribute(node, "block_size")),
        dynamic=scale is None or scale.producer() is not None,
        axis=attribute(node, "axis", 1),
    )


def of_input(layer: Layer) -> StoredQuantizer | None:
    """How the activation that enters `layer` is quantized, if it is."""
    node = layer.node
    index = 0 if layer.operand else 3 if node.op_type in _SCALE_FOLLOWS else 1
    value = operand(node, index)
    if value is None:
        return None
    if node.op_type.startswith("DynamicQuantize"):
        return StoredQuantizer(value, None, None, "uint8", dynamic=True)
    producer, found = value.producer(), None
    if node.op_type in _SCALE_FOLLOWS:
        scale, zero = operand(node, index + 1), operand(node, index + 2)
        found = StoredQuantizer(value, scale, zero, _dtype(zero))
    elif producer and producer.op_type == "DequantizeLinear" and (found := of_node(producer)):
        producer = found.tensor.producer()
    return of_node(producer) if producer and producer.op_type in _QUANTIZING else found


def of_weight(layer: Layer) -> StoredQuantizer | None:
    """How the weights of `layer` are quantized, if they are."""
    node, stored = layer.node, layer.origin.stored
    if kernel_of(node) != "float":
        places = _WEIGHT_PARAMETERS.get(node.op_type, (None, None))
        if node.op_type in _SCALE_FOLLOWS:
            places = layer.operand + 1, layer.operand + 2
        scale, zero = (None if place is None else operand(node, place) for place in places)
        packed = kernel_of(node) == "weight_only"
        dtype = f"int{attribute(node, 'bits', 4)}" if packed else _dtype(stored)
        axis = 0 if "Conv" in node.op_type or attribute(node, "transB") else -1
        return StoredQuantizer(stored, scale, zero, dtype, blocked=packed, axis=axis)
    value = node.inputs[layer.operand]
    while value is not None and (producer := value.producer()):
        if producer.op_type == "DequantizeLinear":
            return of_node(producer)
        if layer.origin.quantized and (scale := _factor(producer)) and scale.shape is not None:
            axis = next((i for i, size in enumerate(scale.shape) if size != 1), 0) - len(
                scale.shape
            )
            return StoredQuantizer(stored, scale, None, _dtype(stored), axis=axis)
        value = operand(producer, 0)
    return StoredQuantizer(stored, None, None, _dtype(stored)) if layer.origin.quantized else None


def _factor(node: ir.Node) -> ir.Value | None:
    """The scale of codes that are decoded by a Cast and a Mul."""
    first = node.inputs[0] if is_op(node, "Mul") else None
    return node.inputs[1] if first and is_op(first.producer(), "Cast") else None
