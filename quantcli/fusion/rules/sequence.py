"""Sequence convolution, y[t] = relu(b + sum over j of x[t + s + j] @ F[j]), as one Conv."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.fusion import weights
from quantcli.fusion.matching import (
    followed_by,
    made_by,
    permutation,
    require_kernel,
    require_private,
)
from quantcli.fusion.rewriter import Rewriter
from quantcli.fusion.rule import Declined, Edit, Rule, Stage
from quantcli.fusion.rules.padding import zero_padding
from quantcli.fusion.steps import per_channel, read_step
from quantcli.fusion.weights import foldable
from quantcli.graph.edit import attribute, operand
from quantcli.graph.layers import Layer
from quantcli.graph.symbols import dimensions, integers, rank, same_dimensions
from quantcli.numerics.arrays import Array

_TO_THE_END = 2**31 - 1
_MOST_ZERO_TAPS = 16


@dataclass(frozen=True)
class _Context:
    """`length` shifted copies of an [N, T, D] sequence, side by side.

    The first copy starts at step `start`, and the last ends `overhang` steps past the end.
    """

    sequence: ir.Value
    length: int
    start: int
    overhang: int
    nodes: list[ir.Node]


@dataclass(frozen=True)
class _Patches:
    """Steps that are `width` whole columns of an image, ordered by channel, row and column."""

    image: ir.Value
    channels: int
    height: int
    width: int


def _sequence_conv(node: ir.Node) -> Edit | None:
    layer = foldable(node)
    context = None if layer is None else _read_context(node)
    return None if layer is None or context is None else _convolve(layer, context, None)


def _im2sequence_conv(node: ir.Node) -> Edit | None:
    layer, source = foldable(node), node.inputs[0]
    if layer is None or source is None:
        return None
    try:
        context = _read_context(node) or _Context(source, 1, 0, 0, [])
    except Declined:
        return None  # the plain rule gives the reason
    if (found := _read_patches(context.sequence)) is None:
        return None
    patches, nodes = found
    if not context.nodes and not followed_by(followed_by(node, "Add") or node, "Relu"):
        return None  # a projection of patches, which is better left a MatMul
    require_private(nodes + context.nodes, node)
    return _convolve(layer, context, patches)


def _read_context(matmul: ir.Node) -> _Context | None:
    concat = made_by(matmul.inputs[0], "Concat")
    if rank(matmul.inputs[0]) != 3 or (concat and attribute(concat, "axis") not in (2, -1)):
        return None
    slices = [made_by(v, "Slice") for v in (concat.inputs if concat else matmul.inputs[:1])]
    cuts = [cut for cut in slices if cut is not None]
    if len(cuts) != len(slices) or len({cut.inputs[0] for cut in cuts}) != 1:
        return None
    pad = made_by(cuts[0].inputs[0], "Pad")
    windows = [window for cut in cuts if (window := _window(cut)) is not None]
    sequence = (pad or cuts[0]).inputs[0]
    if len(windows) != len(cuts) or sequence is None or (pad is None and len(cuts) == 1):
        return None
    first, end = windows[0]
    if windows != [(first + j, end + j) for j in range(len(windows))]:
        raise Declined("the slices are not consecutive steps")
    before, after = zero_padding(pad, 3) if pad else ([0] * 3, [0] * 3)
    if any(before[::2] + after[::2]):
        raise Declined("the Pad adds samples or features")
    nodes = [node for node in (pad, *cuts, concat) if node is not None]
    return _Context(sequence, len(cuts), first - before[1], windows[-1][1] + after[1], nodes)


def _window(cut: ir.Node) -> tuple[int, int] | None:
    """Where a Slice along time starts, from the front, and where it ends, from the back."""
    starts, ends = integers(cut, 1, "starts"), integers(cut, 2, "ends")
    forward = operand(cut, 4) is None or integers(cut, 4, "steps") == [1]
    if not starts or not ends or integers(cut, 3, "axes") not in ([1], [-2]) or not forward:
        return None
    steps = (dimensions(cut.inputs[0]) or [None, None])[1]
    if starts[0] < 0:
        return None
    if ends[0] < 0 or ends[0] >= _TO_THE_END:
        return starts[0], min(ends[0], 0)
    return (starts[0], min(ends[0] - steps, 0)) if isinstance(steps, int) else None


def _read_patches(sequence: ir.Value) -> tuple[_Patches, list[ir.Node]] | None:
    """im2sequence with a kernel as high as the image, in the ways that exporters write it."""
    last = made_by(sequence, "Reshape", "Transpose")
    first = None if last is None else made_by(last.inputs[0], "Reshape", "Transpose")
    if last is None or first is None or first.op_type == last.op_type:
        return None
    order = permutation(first if first.op_type == "Transpose" else last)
    split = made_by(first.inputs[0], "Reshape") if order == [0, 3, 1, 2, 4] else None
    image = (split or first).inputs[0]
    dims, steps = dimensions(image) or [], dimensions(sequence) or []
    if image is None or len(dims) != 4 or len(steps) != 3:
        return None
    columns = (dimensions(first.inputs[0]) or []) if split else [*dims, 1]
    channels, height, width = dims[1], dims[2], columns[-1] if columns else None
    if not (isinstance(channels, int) and isinstance(height, int) and isinstance(width, int)):
        return None
    expected = [0, 2, 1] if last.op_type == "Transpose" else [0, 3, 1, 2, *([4] if split else [])]
    kept = same_dimensions(steps[:1], dims[:1]) or same_dimensions(steps[1:2], columns[3:4])
    if order != expected or not kept or not same_dimensions(columns[:3], dims[:3]):
        return None
    if steps[2] != channels * height * width:
        return None
    nodes = [node for node in (split, first, last) if node is not None]
    return _Patches(image, channels, height, width), nodes


def _kernel(layer: Layer, context: _Context, patches: _Patches | None) -> Array:
    """Pads cannot be negative, so a window that begins late or ends early gets zero taps."""
    outputs = weights.channels(layer, output=True)
    taps = layer.tensor.numpy().reshape(context.length, -1, outputs)
    taps = np.pad(taps, ((max(context.start, 0), max(-context.overhang, 0)), (0, 0), (0, 0)))
    if patches is None:
        return np.ascontiguousarray(taps.transpose(2, 1, 0))
    taps = taps.reshape(-1, patches.channels, patches.height, patches.width, outputs)
    return taps.transpose(4, 1, 2, 0, 3).reshape(outputs, patches.channels, patches.height, -1)


def _convolve(layer: Layer, context: _Context, patches: _Patches | None) -> Edit:
    matmul, outputs = layer.node, weights.channels(layer, output=True)
    require_private(context.nodes, matmul)
    require_kernel(matmul.outputs[0], "Conv")
    if max(context.start, -context.overhang) > _MOST_ZERO_TAPS:
        raise Declined("the window is so far from its step that the kernel would be mostly zeros")
    add = followed_by(matmul, "Add")
    step = read_step(add)
    bias = None if step is None else per_channel(step.shift, outputs, 0, 3)
    biased = add if add is not None and bias is not None else matmul
    relu = followed_by(biased, "Relu")
    left, right = max(-context.start, 0), max(context.overhang, 0)

    def apply(rewriter: Rewriter) -> None:
        last, name = relu or biased, matmul.name
        kernel = _kernel(layer, context, patches)
        inputs = [rewriter.constant(kernel, f"{name}_kernel")]
        if bias is not None:
            inputs.append(rewriter.constant(bias.astype(kernel.dtype), f"{name}_bias"))
        if patches is None:
            x = rewriter.before(last, "Transpose", [context.sequence], f"{name}_in", perm=[0, 2, 1])
            layout = {"pads": [left, right]}
        else:
            x, width = patches.image, patches.width
            layout = {"pads": [0, left * width, 0, right * width], "strides": [1, width]}
        layout["kernel_shape"] = list(kernel.shape[2:])
        conv = rewriter.node("Conv", [x, *inputs], f"{name}_conv", "", **layout)
        last.prepend(conv)
        y = conv.outputs[0]
        if relu is not None:
            y = rewriter.before(last, "Relu", [y], f"{name}_relu")
        activation = y.producer()
        if patches is not None:
            y = rewriter.along(last, "Squeeze", y, [2])
        back = rewriter.replace(last, "Transpose", [y], perm=[0, 2, 1])
        back.name, conv.name = rewriter.fresh(f"{name}_out"), name
        if relu is not None and activation is not None:
            activation.name = relu.name

    return Edit(apply)


RULES = (
    Rule(
        "im2sequence_conv",
        "Image columns as steps, then a sequence convolution, into one Conv on the image",
        Stage.RECOGNISE,
        ("MatMul",),
        _im2sequence_conv,
    ),
    Rule(
        "sequence_conv",
        "Pad, Slices, Concat, MatMul, bias and Relu into one Conv and Relu",
        Stage.RECOGNISE,
        ("MatMul",),
        _sequence_conv,
    ),
)
