"""Inner values that say more about a model's answers than its outputs do.

The logits before a last Sigmoid show an error on every sample, where the scores of a rare event are
nearly all 0. And where a rounded value decides an output's size, as a voice's durations do, one
step up or down shifts the whole output. So a candidate is given the original's rounded value, which
keeps the two outputs aligned, and its own value is judged apart.
"""

import re
from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from quantcli.graph import edit
from quantcli.graph.edit import attribute, is_op

# This starts the name of each input and output that is added.
MARK = "quantcli: "
LOGITS, UNROUNDED, ROUNDED = "logits of ", "size-deciding value ", "rounded value "
GIVEN, PINS = f"{MARK}given ", f"{MARK}takes the given values"

_AFTER_SIGMOID = (
    *("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Cast"),
    *("QuantizeLinear", "DequantizeLinear"),
)
# For each operator, the inputs whose values decide the size of its output.
_SIZE_INPUTS = {
    **dict.fromkeys(("Expand", "Reshape", "Tile", "Pad", "Split", "SplitToSequence"), (1,)),
    **{"Range": (0, 1, 2), "ConstantOfShape": (0,), "Slice": (1, 2), "Resize": (2, 3)},
    **{"OneHot": (1,), "TopK": (1,), "Loop": (0,)},
}
_LAYERS = re.compile("Conv|MatMul|Gemm|LSTM|GRU|RNN|Attention|Einsum")
_COMPARING = ("Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Equal")
# After these, the two models' values may differ in number or order, and cannot be exchanged.
_PICKING = ("TopK", "NonZero", "NonMaxSuppression", "Compress", "Unique", "ArgMax", "ArgMin")


def exposed(model: ir.Model) -> ir.Model:
    """`model` with its inner values as further outputs, or itself if it has none."""
    if not (_logits(model) or _size_deciding(model)):
        return model
    model = model.clone()
    editor, roundings = edit.Editor(model), _size_deciding(model)
    for name, value in _logits(model).items():
        _add_output(editor, value, f"{LOGITS}{name}")
    if roundings:
        model.ir_version = max(model.ir_version, 4)  # from which inputs have defaults
        pins = _add_input(editor, PINS, ir.DataType.BOOL)
        for number, node in enumerate(roundings, 1):
            _pin(editor, node, pins, f"{number} of {len(roundings)}")
    return model


def _logits(model: ir.Model) -> dict[str, ir.Value]:
    found = {}
    for output in model.graph.outputs:
        node = output.producer()
        while node is not None and is_op(node, *_AFTER_SIGMOID):
            node = _first_input(node).producer()
        if node is not None and is_op(node, "Sigmoid"):
            found[output.name or ""] = _first_input(node)
    return found


def _size_deciding(model: ir.Model) -> list[ir.Node]:
    """The first roundings on the way from the layers to some size."""
    deciding, found = _behind_sizes(model), []
    # What follows from the layers: numbers, comparisons of those, and what either picks.
    learned, flags, picked = set[ir.Value](), set[ir.Value](), set[ir.Value]()
    for node in model.graph:
        given, is_layer = set(_inputs(node)), _LAYERS.search(node.op_type)
        if is_op(node, "ScatterND", "ScatterElements") and node.inputs[0] not in picked:
            # What was picked is put back in its place.
            learned.update(node.outputs if given & (learned | picked) else ())
        elif given & picked or (is_op(node, *_PICKING) and given & (learned | flags)):
            picked.update(node.outputs)
        elif is_op(node, "Shape", "Size"):
            continue
        elif is_op(node, *_COMPARING) or (given & flags and not (given & learned or is_layer)):
            flags.update(node.outputs if given & (learned | flags) else ())
        elif node in deciding and given & learned and _rounds(node):
            found.append(node)
        elif given & learned or is_layer:
            learned.update(node.outputs)
    return found


def _behind_sizes(model: ir.Model) -> set[ir.Node]:
    """The nodes whose values reach some size, with no layer on the way."""
    pending = [
        edit.operand(node, index)
        for node in model.graph.all_nodes()
        for index in _SIZE_INPUTS.get(node.op_type, ())
    ]
    found: set[ir.Node] = set()
    while pending:
        node = value.producer() if (value := pending.pop()) is not None else None
        if node is None or node in found or is_op(node, "Shape", "Size"):
            continue
        if not _LAYERS.search(node.op_type):
            found.add(node)
            pending += node.inputs[:1] if is_op(node, "Gather") else _inputs(node)
    return found


def _rounds(node: ir.Node) -> bool:
    if is_op(node, "Cast"):
        return attribute(node, "to") in (ir.DataType.INT32, ir.DataType.INT64)
    return is_op(node, "Ceil", "Floor", "Round")


def _inputs(node: ir.Node) -> Iterator[ir.Value]:
    """With what its subgraphs read."""
    inner = (each for graph in edit.subgraphs(node) for each in graph.all_nodes())
    return (value for each in (node, *inner) for value in each.inputs if value is not None)


def _first_input(node: ir.Node) -> ir.Value:
    assert node.inputs[0] is not None
    return node.inputs[0]


def _pin(editor: edit.Editor, node: ir.Node, pins: ir.Value, number: str) -> None:
    own = node.outputs[0]
    dtype = own.dtype or _first_input(node).dtype or ir.DataType.FLOAT
    dtype = ir.DataType(attribute(node, "to", dtype))
    given = _add_input(editor, f"{GIVEN}{ROUNDED}{number}", ir.DataType.FLOAT)
    cast = editor.node("Cast", [given], "given", to=int(dtype))
    choice = editor.node("Where", [pins, cast.outputs[0], None], "pinned")
    node.append([cast, choice])
    editor.take_over(own, choice.outputs[0])
    choice.replace_input_with(2, own)
    _add_output(editor, _first_input(node), f"{UNROUNDED}{number}")
    _add_output(editor, own, f"{ROUNDED}{number}")


def _add_input(editor: edit.Editor, name: str, dtype: ir.DataType) -> ir.Value:
    """It has any shape, and is 0 unless it is fed."""
    value = editor.constant(np.zeros((), dtype.numpy()), name)
    value.shape = None
    editor.model.graph.inputs.append(value)
    return value


def _add_output(editor: edit.Editor, value: ir.Value, name: str) -> None:
    node = editor.node("Cast", [value], f"{MARK}{name}", to=int(ir.DataType.FLOAT))
    node.outputs[0].type = ir.TensorType(ir.DataType.FLOAT)
    editor.model.graph.append(node)
    editor.model.graph.outputs.append(node.outputs[0])
