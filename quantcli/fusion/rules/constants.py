"""Work that can be done once: on constants, on shapes, and where two nodes do the same."""

from collections.abc import Hashable

import numpy as np
import onnx_ir as ir

from quantcli.fusion.prepare import KEPT_OPS, fold_constants, is_protected
from quantcli.fusion.rewriter import Rewriter
from quantcli.fusion.rule import Edit, Rule, Stage
from quantcli.graph.edit import attribute, constant, is_constant, operand, subgraphs
from quantcli.graph.symbols import SHAPE_OPS, dimensions, elements, fixed_content, reshaped

_COMPARED_BYTES = 256  # larger constants count as equal only if they are the same initializer


def _shape_arithmetic(node: ir.Node) -> Edit | None:
    result = node.outputs[0]
    if not result.is_graph_output() and (content := fixed_content(result)) is not None:
        return Edit(lambda rewriter: rewriter.fix(result, content))
    if node.op_type == "Reshape" and not is_constant(operand(node, 1)):
        return _constant_target(node)
    return None


def _constant_target(node: ir.Node) -> Edit | None:
    """Spell a computed shape with Reshape's own 0 (as in the input) and -1 (the rest)."""
    dims, given = reshaped(node), elements(node.inputs[1])
    if dims is None or given is None or 0 in dims:
        return None
    source = dimensions(node.inputs[0]) or []
    target = []
    for axis, dim in enumerate(dims):
        copied = given[axis] == 0 or (dim is not None and source[axis : axis + 1] == [dim])
        target.append(dim if isinstance(dim, int) else 0 if copied else -1)
    # A new -1 beside a copied size could not be worked out when that size is zero.
    if target.count(-1) > 1 or (-1 in target and 0 in target and given[target.index(-1)] != -1):
        return None
    if attribute(node, "allowzero", 0) and 0 in given:
        return None

    def apply(rewriter: Rewriter) -> None:
        node.attributes.pop("allowzero", None)
        rewriter.set_constant(node, 1, np.array(target, np.int64), "shape")

    return Edit(apply)


def _decided_branch(node: ir.Node) -> Edit | None:
    """An If whose condition is a constant, as shape tests become once the shape is known."""
    condition = constant(node.inputs[0])
    if condition is None or condition.size != 1:
        return None
    branch = node.attributes["then_branch" if condition.item() else "else_branch"].as_graph()

    def apply(rewriter: Rewriter) -> None:
        results, nodes = list(branch.outputs), list(branch)
        branch.outputs.clear()
        for name in list(branch.initializers):
            rewriter.model.graph.register_initializer(branch.initializers.pop(name))
        branch.remove(nodes)
        node.prepend(nodes)
        for old, new in zip(node.outputs, results, strict=True):
            rewriter.take_over(old, rewriter.before(node, "Identity", [new], f"{node.name}_taken"))
        rewriter.prune(node)
        for old in results:
            for reader in old.consumers():
                rewriter.prune(reader)

    return Edit(apply)


def _common_subexpressions(rewriter: Rewriter) -> int:
    count = 0
    for graph in list(rewriter.model.graphs()):
        seen: dict[Hashable, ir.Node] = {}
        for node in graph:
            if (
                node.domain
                or node.op_type in KEPT_OPS
                or any(subgraphs(node))
                or is_protected(node)
            ):
                continue
            first = seen.setdefault(_signature(node), node)
            if first is node or any(value.is_graph_output() for value in node.outputs):
                continue
            for old, new in zip(node.outputs, first.outputs, strict=True):
                old.replace_all_uses_with(new)
            rewriter.prune(node)
            count += 1
    return count


def _signature(node: ir.Node) -> Hashable:
    attributes = frozenset(
        (name, _content(a.value) if a.type == ir.AttributeType.TENSOR else repr(a.value))
        for name, a in node.attributes.items()
    )
    inputs = tuple(
        _content(value.const_value) if value and value.const_value and is_constant(value) else value
        for value in node.inputs
    )
    return node.op_type, attributes, inputs, tuple(bool(value.name) for value in node.outputs)


def _content(tensor: ir.TensorProtocol) -> Hashable:
    if tensor.dtype == ir.DataType.STRING or tensor.nbytes > _COMPARED_BYTES:
        return id(tensor)
    return tensor.dtype, tensor.shape.numpy(), tensor.tobytes()


RULES = (
    Rule(
        "constant_folding",
        "Nodes that read only constants, unless the file would grow; If on a constant",
        Stage.TIDY,
        ("If",),
        _decided_branch,
        sweep=lambda rewriter: fold_constants(rewriter.model, rewriter),
    ),
    Rule(
        "shape_arithmetic",
        "Sizes that are known in advance, and Reshapes to a shape taken from the input",
        Stage.TIDY,
        SHAPE_OPS,
        _shape_arithmetic,
    ),
    Rule(
        "common_subexpressions",
        "Nodes that repeat an earlier one",
        Stage.TIDY,
        sweep=_common_subexpressions,
    ),
)
