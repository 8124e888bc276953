"""Bring any valid model into the one form that the rest of the engine reads."""

import math
from collections.abc import Mapping, Sequence

import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, LiftConstantsToInitializersPass

from quantcli.graph import storage
from quantcli.graph.edit import (
    Editor,
    is_constant,
    is_op,
    make_names_unique,
    opset,
    part_of,
    remove_unused,
    subgraphs,
)
from quantcli.graph.load import normalise
from quantcli.graph.shapes import Kind, infer_node, infer_shapes
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch
from quantcli.runtime.seeding import RANDOM_OPS
from quantcli.runtime.session import Runtime, Session
from quantcli.system.errors import ModelError

# Runtimes read from the last three how a model is quantized.
KEPT_OPS = RANDOM_OPS | {"Constant", "QuantizeLinear", "DequantizeLinear", "DynamicQuantizeLinear"}
_T = ir.DataType
# Narrow integers are left out: they are quantized weights, whose decoders must keep their form.
_FOLDED_TYPES = frozenset({_T.FLOAT, _T.FLOAT16, _T.DOUBLE, _T.INT32, _T.INT64, _T.BOOL})
_FREE_BYTES = 4096  # a result this small may be stored even if it frees nothing
_SESSION_BYTES = 64 << 20
_LARGEST_BYTES = 512 << 20

Planned = dict[ir.Value, tuple[ir.DataType, tuple[int, ...]]]


def prepare(model: ir.Model, *, fold: bool = True) -> ir.Model:
    """An equal model without functions, with plain constants, unique names and known shapes."""
    model = model.clone()
    normalise(model)
    try:
        if model.functions:
            _inline(model)
        model.graph.sort()
    except (ValueError, ir.passes.PassError) as error:
        raise ModelError(f"The graph is not valid: {error}. Export the model again.") from error
    make_names_unique(model)
    LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    remove_unused(model)
    _drop_unread_masks(model)
    if fold:
        fold_constants(model)
    infer_shapes(model)
    return model


def _drop_unread_masks(model: ir.Model) -> None:
    """A Dropout's mask changed its type at opset 10, which onnx's converter cannot follow."""
    for node in model.graph.all_nodes():
        masks = node.outputs[1:] if is_op(node, "Dropout") else ()
        if masks and not (masks[0].uses() or masks[0].is_graph_output()):
            node.resize_outputs(1)


def _inline(model: ir.Model) -> None:
    domains = {domain for domain, _, _ in model.functions}
    InlinePass()(model)
    for domain in domains - {"", *(node.domain for node in model.graph.all_nodes())}:
        model.opset_imports.pop(domain, None)


def is_protected(node: ir.Node) -> bool:
    """Whether quantcli wrote and marked this node, and so has to recognise it again."""
    return any(key.startswith("quantcli") for key in node.metadata_props)


def fold_constants(model: ir.Model, editor: Editor | None = None) -> int:
    """Replace nodes that read only constants by their results, in place; return how many."""
    count = 0
    failed: set[ir.Node] = set()
    while True:
        count += _alias_constants(model)
        nodes = _plan(model, failed)
        if not nodes:
            break
        results = evaluate(model, nodes)
        if results is None:  # find the nodes that the runtime cannot run, and leave them
            ready = [n for n in nodes if all(v is None or is_constant(v) for v in n.inputs)]
            outcomes = {node: evaluate(model, [node]) for node in ready}
            failed.update(node for node in ready if outcomes[node] is None)
            nodes = [node for node in ready if node not in failed]
            results = {v: a for node in nodes for v, a in (outcomes[node] or {}).items()}
        editor = editor or Editor(model)
        _substitute(editor, nodes, results)
        count += len(nodes)
    if count:
        remove_unused(model)
    return count


def _alias_constants(model: ir.Model) -> int:
    """Read a constant directly, not through Identity, so that a shared weight stays one."""
    count = 0
    for node in model.graph.all_nodes():
        source = node.inputs[0] if is_op(node, "Identity") else None
        if source is None or not is_constant(source) or node.outputs[0].is_graph_output():
            continue
        node.outputs[0].replace_all_uses_with(source)
        assert node.graph is not None
        node.graph.remove(node, safe=True)
        count += 1
    return count


def _plan(model: ir.Model, failed: set[ir.Node]) -> list[ir.Node]:
    """The nodes for one session, in running order."""
    planned: Planned = {}
    nodes, total = [], 0
    for node in model.graph.all_nodes():
        if not _reads_only(node, planned) or node in failed or not _is_foldable(node):
            continue
        outputs = _predict(node, planned, opset(model))
        if outputs is None:
            continue
        size = sum(_bytes(*output) for output in outputs.values())
        if size > _FREE_BYTES and size > min(_freed_bytes(node, planned), _LARGEST_BYTES):
            continue
        planned.update(outputs)
        nodes.append(node)
        total += size
        if total > _SESSION_BYTES:
            break
    return nodes


def _reads_only(node: ir.Node, planned: Planned) -> bool:
    return all(value is None or value in planned or is_constant(value) for value in node.inputs)


def _is_foldable(node: ir.Node) -> bool:
    return (
        node.domain == ""
        and node.op_type not in KEPT_OPS
        and not is_protected(node)
        and not any(subgraphs(node))
        and not any(value.is_graph_output() for value in node.outputs)
        and any(value.uses() for value in node.outputs)
    )


def _signature(value: ir.Value, planned: Planned) -> tuple[ir.DataType, tuple[int, ...]]:
    tensor = value.const_value
    return planned[value] if tensor is None else (tensor.dtype, tuple(tensor.shape.numpy()))


def _bytes(dtype: ir.DataType, shape: Sequence[int]) -> int:
    return math.prod(shape) * dtype.bitwidth // 8


def _freed_bytes(node: ir.Node, planned: Planned) -> float:
    """This node's share of the inputs that only constant nodes read."""
    return sum(
        _bytes(*_signature(value, planned)) / len(value.consumers())
        for value in set(node.inputs)
        if value is not None
        and not value.is_graph_output()
        and all(_reads_only(reader, planned) for reader in value.consumers())
    )


def _predict(node: ir.Node, planned: Planned, version: int) -> Planned | None:
    """The types and sizes of the outputs, known before any memory is spent on them."""
    signatures = [None if value is None else _signature(value, planned) for value in node.inputs]
    if any(signature and signature[0] not in _FOLDED_TYPES for signature in signatures):
        return None
    kinds = [signature and Kind(*signature) for signature in signatures]
    outputs: Planned = {}
    for value, kind in zip(node.outputs, infer_node(node, kinds, version), strict=True):
        if not value.name:
            continue
        sizes = tuple(dim for dim in kind.dims or () if isinstance(dim, int))
        if sizes != kind.dims or kind.element not in _FOLDED_TYPES:
            return None
        outputs[value] = _T(kind.element), sizes
    return outputs


def evaluate(model: ir.Model, nodes: Sequence[ir.Node]) -> dict[ir.Value, Array] | None:
    """The results that other nodes read, or None if the runtime refuses."""
    inside = set(nodes)
    wanted = [v for node in nodes for v in node.outputs if not inside.issuperset(v.consumers())]
    try:
        session = Session(part_of(model, {}, wanted), Runtime(threads=1), optimize=False)
        arrays = session.run(Batch({}, 1, "constants"))
    except ModelError:
        return None
    return {value: arrays[value.name or ""] for value in wanted}


def _substitute(
    editor: Editor, nodes: Sequence[ir.Node], results: Mapping[ir.Value, Array]
) -> None:
    for value, array in results.items():
        editor.take_over(value, editor.constant(array, "folded"))
    for node in reversed(nodes):
        assert node.graph is not None
        node.graph.remove(node, safe=True)
    storage.spill(editor.model)
