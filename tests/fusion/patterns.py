"""For each rule, a family of graphs that it must fuse. A pattern inherits every contract test."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from hypothesis import strategies as st
from onnx import TensorProto

from tests.nets import Net, describe

END = np.iinfo(np.int64).max


class Draw:
    """Hypothesis's choices, and the building blocks that depend on them."""

    def __init__(self, data: st.DataObject, dtype: type = np.float32) -> None:
        self.data, self.net = data, Net()
        self.net.dtype = dtype
        self.net.sizes.update(batch=[2, 1], steps=[7, 9])

    def size(self, low: int = 1, high: int = 4) -> int:
        return self.data.draw(st.integers(low, high))

    def one_of(self, *options: Any) -> Any:
        return options[self.size(0, len(options) - 1)]

    def flag(self) -> bool:
        return self.data.draw(st.booleans())

    def opset(self, *versions: int) -> int:
        self.net.versions(version := self.one_of(*versions), 8)
        return version

    def input(self, *dims: int | str) -> str:
        return self.net.input(self.net.fresh("x"), dims, dtype=self.net.dtype)

    def either_order(self, kind: str, first: str, second: str) -> str:
        return self.net.op(kind, *((second, first) if self.flag() else (first, second)))

    def times(self, x: str, factor: float) -> str:
        if self.flag():
            return self.net.op("Div", x, self.net.const(1 / factor))
        return self.either_order("Mul", x, self.net.const(self.one_of(factor, [factor])))

    def plus(self, x: str, term: float) -> str:
        return self.either_order("Add", x, self.net.const(term))

    def step(self, x: str, shape: Sequence[int], kinds: str = "Add Sub Mul Div") -> str:
        kind, shape = self.one_of(*kinds.split()), self.one_of(shape, ())
        number = self.net.const(self.net.rng.uniform(0.5, 2, shape) * self.one_of(1, -1))
        return self.net.op(kind, x, number) if kind == "Div" else self.either_order(kind, x, number)

    def layer(
        self, kinds: str = "Conv ConvTranspose Gemm", before: Callable[..., str] | None = None
    ) -> tuple[str, tuple[int, ...]]:
        """A layer's result, and the shape of a constant with one number a channel."""
        net, kind = self.net, self.one_of(*kinds.split())
        groups, axes = (self.size(1, 3), self.size(1, 3)) if "Conv" in kind else (1, 0)
        cin, cout = groups * self.size(), groups * self.size()
        x = self.input("batch", cin, *[5] * axes)
        x = before(x, (cin, *[1] * axes)) if before else x
        attributes: dict[str, Any] = {}
        if axes:
            attributes = {"group": groups, "strides": [self.size(1, 2)] * axes}
            attributes["pads"] = [self.size(0, 1)] * 2 * axes
        elif kind == "Gemm":
            attributes = {"transB": self.size(0, 1), "alpha": self.one_of(1.0, 0.7), "beta": 1.5}
        first, second = (cout, cin) if kind == "Conv" or attributes.get("transB") else (cin, cout)
        weight = net.random(first, second // groups, *[self.size(1, 3)] * axes, scale=0.3)
        bias = [net.random(cout)] if kind != "MatMul" and self.flag() else []
        return net.op(kind, x, weight, *bias, **attributes), (cout, *[1] * axes)


@dataclass(frozen=True)
class Pattern:
    """`build` returns the result; once fused, all of `gone` are gone and `made` are there."""

    build: Callable[[Draw], str]
    gone: set[str]
    made: set[str]
    # It is for speed or for a later stage, and need not leave fewer nodes.
    may_grow: bool = False


PATTERNS: dict[str, Pattern] = {}


def pattern(
    gone: str = "", made: str = "", may_grow: bool = False
) -> Callable[[Callable[[Draw], str]], None]:
    def register(build: Callable[[Draw], str]) -> None:
        PATTERNS[build.__name__] = Pattern(build, set(gone.split()), set(made.split()), may_grow)

    return register


@pattern("Transpose Sqrt Abs")
def constant_folding(d: Draw) -> str:
    rows, columns = d.size(), d.size()
    weight = d.net.op("Sqrt", d.net.op("Abs", d.net.op("Transpose", d.net.random(columns, rows))))
    return d.net.op("MatMul", d.input("batch", rows), weight)


@pattern("Identity Concat Sum")
def identity(d: Draw) -> str:
    y = d.net.op("Tanh", d.input("batch", d.size()))
    for _ in range(d.size()):
        kind = d.one_of("Identity", "Concat", "Sum")
        y = d.net.op(kind, y, **({"axis": 0} if kind == "Concat" else {}))
    return y


@pattern("PRelu", may_grow=True)
def prelu(d: Draw) -> str:
    channels = d.size(2)
    y = d.net.op("Tanh", d.input("batch", channels, 3, 3))
    shape = d.one_of((channels, 1, 1), (1, channels, 1, 1), (1,))
    return d.net.op("PRelu", y, d.net.random(*shape))


@pattern("Identity", may_grow=True)
def loop_constants(d: Draw) -> str:
    net, width = d.net, d.size(2)
    x, names = net.op("Tanh", d.input(3, width)), [net.fresh("carried") for _ in range(4)]
    with net.subgraph() as body:
        body.input.extend([describe(names[0], [], "i8"), describe(names[1], [], bool)])
        body.input.append(describe(names[2], [width, width], net.dtype))
        body.input.append(describe(names[3], [3, width], net.dtype))
        state = net.op("MatMul", names[3], names[2])
        net.output(net.op("Or", names[1], names[1]), net.op("Identity", names[2]), state)
    kept = net.op("Loop", net.const(2), net.const(True), net.random(width, width), x, body=body)
    net.graph.node[-1].output.append(last := net.fresh("last"))
    result = net.op("MatMul", last, kept) if d.flag() else last
    return net.op("Reshape", result, net.const([width, 3]))


@pattern("Dropout")
def dropout(d: Draw) -> str:
    y = d.net.op("Tanh", d.input("batch", d.size()))
    if d.opset(17, 10) == 10:
        return d.net.op("Dropout", y, ratio=0.3)
    return d.net.op(
        "Dropout", y, *[d.net.const(np.float32(0.3)), d.net.const(False)][: d.size(0, 2)]
    )


@pattern("Cast")
def casts(d: Draw) -> str:
    own = TensorProto.FLOAT if d.net.dtype == np.float32 else TensorProto.DOUBLE
    y = d.net.op("Cast", d.input("batch", d.size()), to=d.one_of(TensorProto.DOUBLE, own))
    return d.net.op("Tanh", d.net.op("Cast", y, to=own))


@pattern("Transpose")
def transposes(d: Draw) -> str:
    count = d.size(2, 4)
    y, total = d.input(*range(2, count + 2)), np.arange(count)
    for _ in range(d.size(1, 2)):
        order = d.data.draw(st.permutations(range(count)))
        y, total = d.net.op("Transpose", y, perm=order), total[order]
    return d.net.op("Tanh", d.net.op("Transpose", y, perm=np.argsort(total).tolist()))


@pattern("Reshape Flatten Unsqueeze")
def reshapes(d: Draw) -> str:
    net, rows, columns = d.net, d.size(), d.size()
    y = d.input("batch", rows, columns)
    for _ in range(d.size(1, 3)):
        kind = d.one_of("Flatten", "Unsqueeze", "Reshape")
        argument = {"Unsqueeze": [d.one_of(1, -1)], "Reshape": [0, -1]}.get(kind)
        y = net.op(kind, y, *([net.const(argument)] if argument else []))
    return net.op("Tanh", net.op("Reshape", y, net.const([d.one_of(0, -1), rows, columns])))


@pattern("Unsqueeze Expand Reshape")
def repeated_heads(d: Draw) -> str:
    net, heads, repeats, size = d.net, d.size(1, 3), d.size(2, 3), d.size(2)
    x = d.input("batch", heads, "steps", size)
    batch, steps = (net.op("Gather", net.op("Shape", x), net.const([axis])) for axis in (0, 2))
    middle = net.const([d.one_of(heads, 1), repeats])
    spread = net.op("Concat", batch, middle, steps, net.const([size]), axis=0)
    y = net.op("Expand", net.op("Unsqueeze", x, net.const([d.one_of(2, -3)])), spread)
    target = net.op("Concat", batch, net.const([heads * repeats]), steps, net.const([size]), axis=0)
    return net.op("Reshape", y, target)


@pattern("Shape Gather Concat")
def shape_arithmetic(d: Draw) -> str:
    net, heads, width = d.net, d.size(2), d.size(2)
    version, x = d.opset(17, 11, 13), d.input("batch", "steps", heads * width)
    sizes = [net.op("Gather", net.op("Shape", x), net.const(axis)) for axis in (0, d.one_of(1, -2))]
    sizes = [
        net.op("Unsqueeze", s, axes=[0]) if version < 13 else net.op("Unsqueeze", s, net.const([0]))
        for s in sizes
    ]
    target = net.op("Concat", *sizes, net.const([d.one_of(heads, -1), width]), axis=0)
    return net.op("Transpose", net.op("Reshape", net.op("Tanh", x), target))


@pattern()
def common_subexpressions(d: Draw) -> str:
    x, axis = d.input("batch", d.size(2)), d.size(0, 1)
    twins = [d.net.op("Softmax", d.net.op("Mul", x, d.net.const(2.0)), axis=axis) for _ in "ab"]
    other = d.net.op("Softmax", d.net.op("Mul", x, d.net.const(2.0)), axis=1 - axis)
    return d.net.op("Sum", *twins, other)


def _relu6(d: Draw, x: str) -> str:
    if d.net.model.opset_import[0].version < 11:
        return d.net.op("Clip", x, min=0.0, max=6.0)
    if d.flag():
        return d.net.op("Min", d.net.op("Relu", x), d.net.const(6.0))
    return d.net.op("Clip", x, d.net.const(0.0), d.net.const(6.0))


def _wide_input(d: Draw) -> str:
    x = d.input("batch", d.size(), 16)
    return d.net.op("Add", x, d.net.op("Add", x, x))


@pattern("Relu Min Max")
def clip_chain(d: Draw) -> str:
    y = d.net.op("Clip", _wide_input(d), d.net.const(d.size(-3, 0) * 1.0), d.net.const(2.5))
    for _ in range(d.size(1, 3)):
        kind, limit = d.one_of("Relu", "Min", "Max"), d.net.const(d.size(-4, 4) * 1.0)
        y = d.net.op(kind, y, *([] if kind == "Relu" else [limit]))
    return y


@pattern("Clip Mul Div HardSigmoid", "HardSwish")
def hard_swish(d: Draw) -> str:
    d.opset(12, 9, 17)
    x, form = _wide_input(d), d.size(0, 3)
    if form == 3:
        return d.either_order("Mul", x, d.net.op("HardSigmoid", x, alpha=1 / 6))
    gate = _relu6(d, d.plus(x, 3.0))
    if form == 0:
        return d.times(d.either_order("Mul", x, gate), 1 / 6)
    pair = (x, d.times(gate, 1 / 6)) if form == 1 else (d.times(x, 1 / 6), gate)
    return d.either_order("Mul", *pair)


@pattern("Clip Mul Div", "HardSigmoid")
def hard_sigmoid(d: Draw) -> str:
    x, net = _wide_input(d), d.net
    if d.flag():
        return net.op("Clip", d.plus(d.times(x, 0.2), 0.5), net.const(0.0), net.const(1.0))
    return d.times(_relu6(d, d.plus(x, 3.0)), 1 / 6)


@pattern("Erf Tanh Mul Div Pow", "Gelu")
def gelu(d: Draw) -> str:
    d.opset(17, 11, 20)
    net, x, root, form = d.net, _wide_input(d), math.sqrt(2 / math.pi), d.size(0, 2)
    if form == 0:
        curve = net.op("Erf", d.times(x, math.sqrt(0.5)))
    elif form == 1:
        cube = d.times(net.op("Pow", x, net.const(3.0)), 0.044715)
        curve = net.op("Tanh", d.times(d.either_order("Add", x, cube), root))
    else:
        bracket = d.plus(net.op("Mul", d.times(x, 0.044715), x), 1.0)
        curve = net.op("Tanh", d.either_order("Mul", d.times(x, root), bracket))
    gate, half = d.plus(curve, 1.0), d.size(0, 2)
    if half == 0:
        return d.times(d.either_order("Mul", x, gate), 0.5)
    return d.either_order(
        "Mul", *((x, d.times(gate, 0.5)) if half == 1 else (d.times(x, 0.5), gate))
    )


def _normalised(d: Draw, centred: bool) -> str:
    net, version, shape = d.net, d.opset(11, 17, 18), [d.size(3, 5) for _ in range(d.size(1, 2))]
    axes = [axis + d.one_of(0, len(shape) + 1) for axis in range(-len(shape), 0)]

    def mean(y: str) -> str:
        if version < 18:
            return net.op("ReduceMean", y, axes=axes)
        return net.op("ReduceMean", y, net.const(axes))

    x = d.input("batch", *shape)
    x = net.op("Sub", x, mean(x)) if centred else x
    square = net.op("Mul", x, x) if d.flag() else net.op("Pow", x, net.const(2.0))
    root = net.op("Sqrt", d.plus(mean(square), d.one_of(1e-5, 0.1)))
    if d.flag():
        y = net.op("Div", x, root)
    else:
        inverse = net.op("Reciprocal", root) if d.flag() else net.op("Div", net.const(1.0), root)
        y = d.either_order("Mul", x, inverse)
    y = d.step(y, shape, "Mul") if d.flag() else y
    return d.step(y, shape[-1:], "Add") if centred and d.flag() else y


@pattern("ReduceMean Sqrt Mul Add", "LayerNormalization")
def layer_norm(d: Draw) -> str:
    return _normalised(d, centred=True)


@pattern("ReduceMean Sqrt Mul Add", "RMSNormalization")
def rms_norm(d: Draw) -> str:
    return _normalised(d, centred=False)


def sequence_convolution(net: Net, x: str, weight: Any, bias: Any, length: int, start: int) -> str:
    """Pad, one Slice for each step of the context, Concat, MatMul, Add and Relu."""
    before, after = max(-start, 0), max(start + length - 1, 0)
    padded = net.op("Pad", x, net.const([0, before, 0, 0, after, 0]))
    windows = [(before + start + j, start + j - after or END) for j in range(length)]
    cuts = [net.op("Slice", padded, *(net.const([n]) for n in (*w, 1))) for w in windows]
    product = net.op("MatMul", net.op("Concat", *cuts, axis=2), net.const(weight))
    return net.op("Relu", net.op("Add", product, net.const(bias)))


def image_columns(net: Net, x: str, channels: int, height: int, form: int, width: int = 1) -> str:
    """im2sequence with a kernel as high as the image."""
    features = channels * height * width
    if form == 0:
        y = net.op("Transpose", x, perm=[0, 3, 1, 2])
    elif form == 1:
        y = net.op("Reshape", x, net.const([0, features, -1]))
        return net.op("Transpose", y, perm=[0, 2, 1])
    else:
        y = net.op("Reshape", x, net.const([0, channels, height, -1, width]))
        y = net.op("Transpose", y, perm=[0, 3, 1, 2, 4])
    return net.op("Reshape", y, net.const([0, -1, features]))


def _convolved(d: Draw, x: str, features: int) -> str:
    length, outputs, rng = d.size(), d.size(), d.net.rng
    weight, bias = rng.normal(0, 0.3, (length * features, outputs)), rng.normal(size=outputs)
    return sequence_convolution(d.net, x, weight, bias, length, d.size(-5, 3))


@pattern("Pad Slice Concat MatMul Add", "Conv Relu")
def sequence_conv(d: Draw) -> str:
    d.opset(17, 11)
    features = d.size()
    return _convolved(d, d.input("batch", d.one_of("steps", 2), features), features)


@pattern("Pad Slice Concat MatMul Add Reshape", "Conv Relu")
def im2sequence_conv(d: Draw) -> str:
    d.opset(17, 11)
    channels, height, form = d.size(2), d.size(2), d.size(0, 2)
    width = d.size(2, 3) if form == 2 else 1
    x = d.input("batch", channels, height, d.one_of(12, "steps") if width == 1 else 12)
    steps = image_columns(d.net, x, channels, height, form, width)
    return _convolved(d, steps, channels * height * width)


@pattern("BatchNormalization")
def batch_norm(d: Draw) -> str:
    y, shape = d.layer("Conv ConvTranspose Gemm MatMul")
    epsilon = d.one_of(1e-5, 0.1)
    return d.net.op("BatchNormalization", y, *d.net.statistics(shape[0]), epsilon=epsilon)


@pattern("MatMul Add", "Gemm")
def matmul_add(d: Draw) -> str:
    y, shape = d.layer("MatMul")
    return d.step(y, d.one_of(shape, (1, *shape)), "Add")


@pattern("Add Sub Mul Div")
def affine_after(d: Draw) -> str:
    y, shape = d.layer()
    for _ in range(d.size(1, 3)):
        y = d.step(y, d.one_of(shape, (1, *shape)))
    return y


@pattern("Mul Div")
def affine_before(d: Draw) -> str:
    def before(x: str, shape: Sequence[int]) -> str:
        y = d.step(x, shape, "Mul Div")
        return d.step(y, shape, "Add") if d.flag() else y

    return d.layer("Conv ConvTranspose Gemm MatMul", before)[0]


@pattern()
def affine_chain(d: Draw) -> str:
    channels = d.size()
    y = d.input("batch", channels, 3)
    y = d.net.norm(y, channels) if d.flag() else y
    for _ in range(d.size(3, 6)):
        y = d.step(y, (channels, 1))
    return y


@pattern("Pad")
def pad_conv(d: Draw) -> str:
    def before(x: str, shape: Sequence[int]) -> str:
        sides = [[0, 0] + [d.size(0, 2) for _ in shape[1:]] for _ in "ab"]
        if version < 11:
            return d.net.op("Pad", x, pads=sides[0] + sides[1])
        if version < 18:
            return d.net.op("Pad", x, d.net.const(sides[0] + sides[1]), d.net.const(0.0))
        return d.net.op("Pad", x, d.net.const([1, 2]), "", d.net.const([-1]))

    version = d.opset(17, 10, 18)
    return d.layer("Conv", before)[0]


def _activation(d: Draw, y: str, kinds: str) -> str:
    kind = d.one_of(*f"Relu Sigmoid Tanh LeakyRelu HardSigmoid {kinds}".split())
    if kind == "Clip":
        return d.net.op(kind, y, d.net.const(-0.5), *[d.net.const(0.7)][: d.size(0, 1)])
    tuned = kind in ("LeakyRelu", "HardSigmoid", "Elu", "Selu", "ThresholdedRelu") and d.flag()
    return d.net.op(kind, y, **({"alpha": 0.3} if tuned else {}))


@pattern("Conv Add Relu Clip", "FusedConv")
def fused_conv(d: Draw) -> str:
    if d.flag():
        return _activation(d, d.layer("Conv")[0], "Clip")
    channels = d.one_of(3, 16)
    x = d.input("batch", channels, "steps", 6)
    y = d.either_order("Add", d.net.conv(x, channels, channels), x)
    return _activation(d, y, "Clip") if d.flag() else y


@pattern("Gemm Relu", "FusedGemm")
def fused_gemm(d: Draw) -> str:
    return _activation(d, d.layer("Gemm")[0], "Elu Selu Softplus Softsign ThresholdedRelu")


def packed_heads(
    net: Net, x: str, heads: int, size: int, form: str, order: str = "qkv"
) -> list[str]:
    """Queries, transposed keys and values from one projection, as timm and PaddleOCR write it."""
    y = net.dense(x, heads * size, 3 * heads * size)
    y = net.op("Reshape", y, net.const([0, 0, 3, heads, size]))
    y = net.op("Transpose", y, perm=[2, 0, 3, 1, 4])
    if form == "Gather":
        thirds = [net.op(form, y, net.const(i)) for i in range(3)]
    else:
        if form == "Slice":
            thirds = [net.op(form, y, *(net.const([n]) for n in (i, i + 1, 0))) for i in range(3)]
        else:
            thirds = [net.op(form, y), net.fresh("second"), net.fresh("third")]
            net.graph.node[-1].output.extend(thirds[1:])
        thirds = [net.op("Squeeze", third, net.const([0])) for third in thirds]
    query, key, value = (thirds[order.index(role)] for role in "qkv")
    return [query, net.op("Transpose", key, perm=[0, 1, 3, 2]), value]


def weighed(net: Net, scores: str, value: str, width: int, guarded: bool = False) -> str:
    """The end of an attention, from the Softmax on."""
    weights = net.op("Softmax", scores, axis=-1)
    if guarded:
        weights = net.op("Where", net.op("IsNaN", weights), net.const(0.0), weights)
    mixed = net.op("Transpose", net.op("MatMul", weights, value), perm=[0, 2, 1, 3])
    return net.op("Reshape", mixed, net.const([0, 0, width]))


@pattern("Softmax Transpose")
def attention(d: Draw) -> str:
    net, heads, size = d.net, d.size(1, 3), d.size(2)
    width, projected = heads * size, d.one_of(net.dense, net.project, None)
    x = d.input("batch", "steps", width)
    if d.flag():
        query, key, value = packed_heads(net, x, heads, size, d.one_of("Gather", "Slice", "Split"))
    else:
        query, key, value = (
            net.op("Transpose", net.op("Reshape", y, net.const([0, 0, heads, size])), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
            for y in [projected(x, width, width) if projected else d.input("batch", "steps", width)]
        )
    if d.flag():
        scores = net.op("MatMul", d.times(query, 0.6), d.times(key, 0.6))
    else:
        scores = d.times(net.op("MatMul", query, key), size**-0.5)
    for _ in range(d.size(0, 2)):
        mask = d.one_of(["batch", 1, 1, "steps"], ["steps", "steps"], [1, heads, "steps", "steps"])
        scores = d.either_order("Add", scores, d.input(*mask))
    return weighed(net, scores, value, width, guarded=d.flag())
