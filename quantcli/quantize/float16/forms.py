"""Which of a node's floats can be float16, by the schemas of ONNX and of onnxruntime."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import onnx
import onnx_ir as ir
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from quantcli.graph import edit

_FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True)
class _Port:
    """Ports with one `variable` have one type."""

    variable: str
    types: frozenset[str]


@cache
def _runtime_schemas() -> dict[tuple[str, str], Any]:
    return {(x.domain, x.name): x for x in get_all_operator_schema()}


@cache
def _ports(domain: str, op_type: str, version: int) -> tuple[list[_Port], list[_Port]] | None:
    """The inputs and the outputs. None for an operator that neither library knows."""
    if domain == "" and onnx.defs.has(op_type, version):
        schema, field = onnx.defs.get_schema(op_type, version), "type_str"
    elif (domain, op_type) in _runtime_schemas():
        schema, field = _runtime_schemas()[domain, op_type], "typeStr"
    else:
        return None
    inputs = [_Port(getattr(x, field), frozenset(x.types)) for x in schema.inputs]
    return inputs, [_Port(getattr(x, field), frozenset(x.types)) for x in schema.outputs]


def _paired(
    values: Sequence[ir.Value | None], ports: Sequence[_Port]
) -> list[tuple[int, ir.Value, _Port]]:
    """The last port takes any further values."""
    present = ((index, x) for index, x in enumerate(values) if x is not None and x.name and ports)
    return [(index, x, ports[min(index, len(ports) - 1)]) for index, x in present]


def type_outputs(node: ir.Node, version: int) -> None:
    """Give types to the outputs of one of onnxruntime's operators, which ONNX cannot infer."""
    if (ports := _ports(node.domain, node.op_type, version)) is None:
        return
    bound = {port.variable: x.type for _, x, port in _paired(node.inputs, ports[0]) if x.type}
    for _, value, port in _paired(node.outputs, ports[1]):
        if value.type is None and port.variable in bound:
            value.type = bound[port.variable]
        elif value.type is None and port.types == {"tensor(int32)"}:  # the length of a mask
            value.type = ir.TensorType(ir.DataType.INT32)


def halved_ports(node: ir.Node, version: int) -> tuple[list[int], list[int]] | None:
    """The inputs and outputs that become float16 with the node. None if it has no such form."""
    ports = _ports(node.domain, node.op_type, version)
    given = [x for x in (*node.inputs, *node.outputs) if x is not None and x.name]
    if ports is None or not all(isinstance(x.type, ir.TensorType) for x in given):
        return None
    inputs, outputs = (
        {
            index: port.variable
            for index, value, port in _paired(values, own)
            if value.dtype == _FLOAT and "tensor(float16)" in port.types
        }
        for values, own in zip((node.inputs, node.outputs), ports, strict=True)
    )
    # An output that an attribute gives its type would stay float32, unless that is Cast's.
    follows = bool(inputs) and set(outputs.values()) <= set(inputs.values())
    return (list(inputs), list(outputs)) if follows or edit.is_op(node, "Cast") else None
