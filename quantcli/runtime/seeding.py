"""Operators that draw random numbers, and making them draw the same ones in two models."""

import zlib

import onnx_ir as ir

from quantcli.graph.edit import attribute, constant, is_op, operand

RANDOM_OPS = frozenset(
    {"Bernoulli", "Dropout", "Multinomial"}
    | {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")}
)
_EXACT_IN_FLOAT32 = 1 << 24


def is_random(model: ir.Model) -> bool:
    """Whether two runs on the same inputs may differ."""
    return bool(drawing(model))


def seeded(model: ir.Model) -> ir.Model:
    """`model`, with a seed for each random node that follows from the name of its result."""
    if not is_random(model):
        return model
    model = model.clone()
    for node in drawing(model):
        seed = zlib.crc32((node.outputs[0].name or "").encode()) % _EXACT_IN_FLOAT32
        kind = ir.AttrInt64 if node.op_type == "Dropout" else ir.AttrFloat32
        node.attributes["seed"] = kind("seed", seed)
    return model


def seeds(model: ir.Model) -> set[float]:
    """Those of a seeded model."""
    return {attribute(node, "seed") for node in drawing(model)}


def drawing(model: ir.Model) -> list[ir.Node]:
    """The nodes that draw random numbers."""
    graphs = (model.graph, *(function.graph for function in model.functions.values()))
    return [node for graph in graphs for node in graph.all_nodes() if _draws(node)]


def _draws(node: ir.Node) -> bool:
    if not is_op(node, "Dropout"):
        return is_op(node, *RANDOM_OPS)
    if (switch := operand(node, 2)) is None:
        return False
    training = constant(switch)
    return training is None or bool(training.any())
