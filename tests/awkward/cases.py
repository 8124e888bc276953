"""Small models that are valid but awkward to quantize or fuse.

Each case names the commands that apply and whether they should succeed or refuse. `columns` gives
spans of an output's last axis to score apart; `fused` lists operators that a fusion leaves none of.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import onnx
from onnx.helper import make_function, make_node
from onnx.numpy_helper import from_array

from tests.nets import Array, Net, Rng, normal, uniform

CALIBRATE, EMBEDDING, FUSE = "calibrate", "quant-embedding", "fuse"

Build = Callable[[Net], None]


@dataclass(frozen=True)
class Case:
    """One model's builder and what a correct tool does with the model."""

    build: Build
    commands: tuple[str, ...]
    expect: Literal["ok", "refuse"]
    extras: dict[str, Any] = field(default_factory=dict)


CASES: dict[str, Case] = {}


def case(
    *commands: str, expect: Literal["ok", "refuse"] = "ok", **extras: Any
) -> Callable[[Build], Build]:
    """Register a builder in CASES under its function name."""

    def register(build: Build) -> Build:
        CASES[build.__name__] = Case(build, commands, expect, extras)
        return build

    return register


# How the file is put together


@case(CALIBRATE)
def shared_weight_and_bias(net: Net) -> None:
    """Two Convs share weight and bias, inputs 50x apart; each needs its bias scale."""
    weight, bias = net.const(net.kernel(4, 8)), net.random(8)
    for name, scale in [("quiet", 1.0), ("loud", 50.0)]:
        x = net.input(name, ["batch", 4, 8, 8], normal(scale))
        net.output(net.conv(net.op("Relu", net.op("Conv", x, weight, bias)), 8, 4))


@case(CALIBRATE, FUSE, fused=["BatchNormalization", "MatMul"])
def constant_node_weights(net: Net) -> None:
    """All weights sit in Constant nodes; they are quantized and fused all the same."""
    net.constant_nodes = True
    y = net.op("Relu", net.norm(net.conv(net.image(), 4, 4), 4))
    net.output(net.dense(net.op("Flatten", y), 256, 10))


@case(CALIBRATE)
def weights_listed_as_inputs(net: Net) -> None:
    """Every initializer is also a graph input; the result still needs only x."""
    net.output(net.conv(net.op("Relu", net.conv(net.image(), 4, 8)), 8, 4))
    net.list_weights_as_inputs()


@case(CALIBRATE, FUSE, fused=["BatchNormalization"])
def unnamed_nodes(net: Net) -> None:
    """No node has a name; nodes are told apart by something else."""
    y = net.image()
    for _ in range(2):
        y = net.op("Relu", net.norm(net.conv(y, 4, 4), 4))
    net.output(net.conv(y, 4, 4))
    for node in net.graph.node:
        node.ClearField("name")


@case(CALIBRATE)
def clashing_names(net: Net) -> None:
    """Tensors are already called x_scale, w_quantized and so on; new names differ."""
    y = net.op("Conv", net.image(), net.const(net.kernel(4, 4), "w"), pads=[1] * 4)
    y = net.op("Mul", y, net.const(3.0, "x_scale"), out="x_quantized")
    y = net.op("Add", y, net.const(0.5, "x_zero_point"), out="w_scale")
    net.output(net.op("Conv", y, net.const(net.kernel(4, 4), "w_quantized")))


@case(CALIBRATE, FUSE, fused=["BatchNormalization"])
def opset9_upsample(net: Net) -> None:
    """Opset 9 with Upsample and attribute Clip; a newer opset means converting both."""
    net.versions(opset=9, ir=4)
    y = net.op("Clip", net.norm(net.conv(net.image(), 4, 8), 8), min=0.0, max=6.0)
    y = net.op("Upsample", y, net.const([1.0, 1.0, 2.0, 2.0]), mode="nearest")
    net.output(net.conv(y, 8, 4))


@case(CALIBRATE)
def opset11_softmax(net: Net) -> None:
    """Opset 11 Softmax spans all trailing axes; that survives a move to opset 13."""
    net.versions(opset=11, ir=6)
    y = net.conv(net.op("Relu", net.conv(net.image(), 4, 8)), 8, 4)
    net.output(net.op("Softmax", y, axis=2))


@case(CALIBRATE)
def float16_model(net: Net) -> None:
    """Everything is float16 at opset 17; the result loads and keeps float16 I/O."""
    net.dtype = np.float16
    net.output(net.conv(net.op("Relu", net.conv(net.image(), 4, 8)), 8, 4))


@case(CALIBRATE)
def if_branches(net: Net) -> None:
    """If branches read an outer activation and an outer weight; both stay visible."""
    net.sizes["batch"] = [64]
    weight = net.random(16, 16, scale=0.25)
    x = net.input("x", ["batch", 16])
    hidden = net.op("MatMul", x, weight)
    with net.subgraph() as first:
        net.output(net.op("MatMul", hidden, weight))
    with net.subgraph() as second:
        net.output(net.dense(hidden, 16, 16))
    y = net.op("If", net.switch("reuse"), then_branch=first, else_branch=second)
    net.output(net.dense(net.op("Add", y, net.op("Relu", hidden)), 16, 8))


@case(CALIBRATE)
def local_function(net: Net) -> None:
    """Both Convs hide in a model-local function; they are found and quantized."""
    body = [make_node("Conv", ["x", "w"], ["c"]), make_node("Relu", ["c"], ["y"])]
    imports = list(net.model.opset_import)
    function = make_function("blocks", "Block", ["x", "w"], ["y"], body, imports)
    net.model.functions.append(function)
    net.model.opset_import.add(domain="blocks", version=1)
    y = net.op("Block", net.image(), net.const(net.kernel(4, 8)), domain="blocks")
    net.output(net.op("Block", y, net.const(net.kernel(8, 4)), domain="blocks"))


@case(CALIBRATE, EMBEDDING, FUSE, fused=["MatMul"])
def external_data_and_metadata(net: Net) -> None:
    """Weights are in a side file; the result loads elsewhere and keeps its metadata."""
    net.external_data = True
    net.model.doc_string, net.model.model_version = "Tags short texts.", 7
    net.model.metadata_props.add(key="labels", value='["café", "thé"]')
    rows = net.op("Gather", net.random(200, 32), net.tokens(200))
    net.output(net.dense(net.op("ReduceMean", rows, axes=[1], keepdims=0), 32, 8))


@case(CALIBRATE, expect="refuse")
def already_quantized(net: Net) -> None:
    """The model is in QDQ form already; say so instead of quantizing it again."""
    grid = net.const(0.03), net.const(np.uint8(128))
    x = net.op("DequantizeLinear", net.op("QuantizeLinear", net.image(), *grid), *grid)
    codes = net.const(net.rng.integers(-63, 64, (8, 4, 3, 3), dtype=np.int8))
    weight = net.op("DequantizeLinear", codes, net.const(0.004), net.const(np.int8(0)))
    y = net.op("QuantizeLinear", net.op("Conv", x, weight), *grid)
    net.output(net.op("DequantizeLinear", y, *grid))


# Values that strain int8


@case(CALIBRATE)
def tiny_weights_large_bias(net: Net) -> None:
    """Near-zero filters carry a large bias; the int32 bias must not overflow."""
    kernel, bias = net.kernel(4, 8), np.zeros(8)
    kernel[:3] *= 1e-9
    bias[:3] = 3.0, 2.0, 4.0
    y = net.op("Conv", net.image(), net.const(kernel), net.const(bias))
    net.output(net.conv(net.op("Relu", y), 8, 4))


@case(CALIBRATE)
def all_zero_channels(net: Net) -> None:
    """Pruned filters and a dead branch are all zero; no zero scale, no lost bias."""
    x, kernel = net.image(), net.kernel(4, 8)
    kernel[::2] = 0.0
    bias = net.const(np.full(8, 0.4))
    live = net.op("Conv", x, net.const(kernel), bias, pads=[1] * 4)
    dead = net.op("Conv", x, net.const(np.zeros((8, 4, 1, 1))))
    y = net.op("Add", live, net.conv(net.op("Relu", dead), 8, 8))
    net.output(net.conv(y, 8, 4))


@case(CALIBRATE)
def saturating_products(net: Net) -> None:
    """Bright pixels meet large same-sign weights; AVX2's 16-bit sums must not clip."""
    x = net.input("x", ["batch", 4, 8, 8], uniform(0.6, 1.0))
    blur = net.const(net.rng.uniform(0.9, 1.0, (8, 4, 3, 3)) / 36)
    mix = net.const(net.rng.uniform(0.9, 1.0, (4, 8, 1, 1)) / 8)
    net.output(net.op("Conv", net.op("Conv", x, blur), mix))


@case(CALIBRATE)
def lowest_float_mask(net: Net) -> None:
    """Padding adds -3.4e38 to attention scores; the masked scores stay in float."""

    def padding(rng: Rng, shape: tuple[int, ...]) -> Array:
        return np.arange(shape[-1]) < rng.integers(4, 13, (shape[0], 1))

    x = net.input("x", ["batch", 12, 16])
    keep = net.input("attention_mask", ["batch", 12], padding, "i8")
    keep = net.op("Cast", keep, to=onnx.TensorProto.FLOAT)
    drop = net.op("Sub", net.const(1.0), net.op("Unsqueeze", keep, net.const([1])))
    mask = net.op("Mul", drop, net.const(np.finfo(np.float32).min))
    net.output(net.attend(x, 16, lambda scores: net.op("Add", scores, mask)))


@case(CALIBRATE)
def minus_infinity_mask(net: Net) -> None:
    """A causal Where fills scores with -inf; no scale is taken from an infinity."""
    x = net.input("x", ["batch", 12, 16])
    seen, hidden = net.const(np.tri(12, dtype=bool)), net.const(-np.inf)
    net.output(net.attend(x, 16, lambda scores: net.op("Where", seen, scores, hidden)))


@case(CALIBRATE, columns={"detections": [[0, 4], [4, 10]]})
def boxes_and_scores(net: Net) -> None:
    """Pixel boxes (columns 0-3) join 0..1 scores (4-9); each part keeps 20 dB."""
    y = net.op("Relu", net.dense(net.input("x", ["batch", 20, 16]), 16, 32))
    boxes = net.op("Mul", net.op("Sigmoid", net.dense(y, 32, 4)), net.const(640.0))
    scores = net.op("Sigmoid", net.dense(y, 32, 6))
    net.output(net.op("Concat", boxes, scores, axis=2, out="detections"))


# Calibration data


@case(CALIBRATE)
def varying_shapes(net: Net) -> None:
    """Batch, height and width change per sample; int64 shape sums are left alone."""
    net.sizes.update(batch=[4, 1, 3], height=[8, 12, 5, 16], width=[9, 6, 14])
    y = net.conv(net.input("x", ["batch", 4, "height", "width"]), 4, 8)
    lead = net.op("Gather", net.op("Shape", y), net.const([0]))
    y = net.op("Reshape", y, net.op("Concat", lead, net.const([8, -1]), axis=0))
    net.output(net.dense(net.op("Transpose", y, perm=[0, 2, 1]), 8, 6))


@case(CALIBRATE)
def fixed_batch_of_three(net: Net) -> None:
    """A batch of 3 is baked into a Reshape; batches are fed as they come."""
    y = net.op("Relu", net.conv(net.input("x", [3, 4, 8, 8]), 4, 4))
    net.output(net.dense(net.op("Reshape", y, net.const([3, 256])), 256, 10))


@case(CALIBRATE)
def empty_cache(net: Net) -> None:
    """The key cache has length 0 in some batches; empty tensors add no range."""
    net.sizes["past"] = [0, 3, 0, 7]
    x, past = net.input("x", ["batch", 1, 16]), net.input("past", ["batch", "past", 16])
    keys = net.op("Concat", past, net.project(x, 16, 16), axis=1)
    net.output(net.dense(keys, 16, 8), keys)


@case(CALIBRATE, expect="refuse")
def nan_in_calibration(net: Net) -> None:
    """Calibration batch 003 holds NaN; name the file and input, write no model."""
    net.output(net.dense(net.input("x", ["batch", 16]), 16, 8))
    clean = net.feeds["x"]
    holes = np.where(np.eye(8, 16), np.nan, 0).astype(np.float32)
    net.feeds["x"] = lambda index: clean(index) + holes if index == 3 else clean(index)


# Operators with unusual layouts


@case(CALIBRATE, FUSE, fused=["BatchNormalization"])
def gemm_alpha_beta(net: Net) -> None:
    """Gemms use transB, alpha, beta and a [1, N] bias; all of them are honoured."""
    x, weight = net.input("x", ["batch", 16]), net.random(16, 16, scale=0.1)
    y = net.op("Gemm", x, weight, net.random(16), transB=1, alpha=2.5, beta=0.5)
    y = net.op("Relu", net.norm(y, 16))
    net.output(net.op("Gemm", y, net.random(16, 10, scale=0.25), net.random(1, 10)))


@case(CALIBRATE, FUSE, fused=["BatchNormalization"])
def grouped_conv_transpose(net: Net) -> None:
    """A grouped ConvTranspose has 6 outputs but 3 on weight axis 1; both map right."""
    weight, bias = net.random(4, 3, 2, 2, scale=0.7), net.random(6, scale=0.3)
    y = net.op("ConvTranspose", net.image(), weight, bias, group=2, strides=[2, 2])
    net.output(net.conv(net.op("Relu", net.norm(y, 6)), 6, 4))


@case(CALIBRATE)
def stacked_matmul_weight(net: Net) -> None:
    """A MatMul weight is 3-D, one matrix per head; the result runs when optimized."""
    x = net.input("x", ["batch", 3, 5, 16])
    y = net.op("MatMul", x, net.random(3, 16, 8, scale=0.25))
    net.output(net.dense(net.op("Relu", y), 8, 4))


@case(CALIBRATE, FUSE)
def pad_with_value(net: Net) -> None:
    """Pad fills with -3 after a Relu; it is neither clipped nor folded into Conv."""
    y = net.op("Relu", net.conv(net.image(), 4, 8))
    y = net.op("Pad", y, net.const([0, 0, 1, 1, 0, 0, 1, 1]), net.const(-3.0))
    net.output(net.conv(y, 8, 4, pad=0))


@case(CALIBRATE)
def resize_with_empty_roi(net: Net) -> None:
    """Resize takes an empty roi and float scales; neither is treated as data."""
    y = net.op("Relu", net.conv(net.image(), 4, 8))
    roi = net.op("Constant", value=from_array(np.zeros(0, np.float32)))
    scales = net.op("Concat", net.const([1.0, 1.0]), net.const([2.0, 1.5]), axis=0)
    net.output(net.conv(net.op("Resize", y, roi, scales, mode="linear"), 8, 4))


@case(CALIBRATE)
def output_feeds_relu(net: Net) -> None:
    """A graph output also feeds a Relu; it keeps its name and its negative values."""
    features = net.conv(net.image(), 4, 8)
    net.output(features, net.conv(net.op("Relu", features), 8, 4))


# Fusions that must happen


@case(FUSE, fused=["BatchNormalization"])
def depthwise_conv_norm(net: Net) -> None:
    """Bias-free depthwise Conv, negative gamma, epsilon 1e-3; the fold is exact."""
    y = net.op("Conv", net.image(), net.random(8, 1, 3, 3, scale=0.02), group=4)
    variance = net.const(net.rng.uniform(1e-4, 4e-3, 8))
    parameters = net.const(np.linspace(-1, 1, 8)), net.random(8), net.const(np.zeros(8))
    net.output(net.op("BatchNormalization", y, *parameters, variance, epsilon=1e-3))


@case(FUSE, fused=["MatMul"])
def bias_first_add(net: Net) -> None:
    """The bias is Add's first operand and the sum is used twice; one Gemm remains."""
    y = net.op("Add", net.random(8), net.project(net.input("x", ["batch", 16]), 16, 8))
    net.output(y, net.op("Tanh", y))


# Fusion traps


@case(FUSE)
def trap_second_consumer(net: Net) -> None:
    """A Conv feeds both a BN and a skip Add; the skip still gets the raw values."""
    y = net.conv(net.image(), 4, 8)
    net.output(net.op("Add", net.op("Relu", net.norm(y, 8)), y))


@case(FUSE)
def trap_intermediate_is_output(net: Net) -> None:
    """The tensor between Conv and BN is a graph output; it keeps its values."""
    y = net.conv(net.image(), 4, 8)
    net.output(y, net.norm(y, 8))


@case(FUSE)
def trap_consumer_in_subgraph(net: Net) -> None:
    """Only an If branch reads the raw Conv result; it counts as a second consumer."""
    raw = net.conv(net.image(), 4, 8)
    normalized = net.norm(raw, 8)
    with net.subgraph() as first:
        net.output(net.op("Relu", raw))
    with net.subgraph() as second:
        net.output(net.op("Relu", normalized))
    net.output(net.op("If", net.switch("raw"), then_branch=first, else_branch=second))


@case(FUSE)
def trap_computed_norm_scale(net: Net) -> None:
    """BN's scale is computed from a second input; the BN stays."""
    gamma = net.op("Sigmoid", net.input("style", [8]))
    y = net.conv(net.image(), 4, 8)
    net.output(net.op("BatchNormalization", y, gamma, *net.statistics(8)[1:]))


@case(FUSE)
def trap_shared_weight_two_norms(net: Net) -> None:
    """Two Convs share a weight but not a BN; a fold copies the weight first."""
    weight, bias = net.const(net.kernel(4, 8)), net.random(8)
    for name in ("left", "right"):
        net.output(net.norm(net.op("Conv", net.image(name=name), weight, bias), 8))


@case(FUSE)
def trap_add_along_width(net: Net) -> None:
    """An [8] constant after an 8-channel Conv runs along width; it is not a bias."""
    net.output(net.op("Add", net.conv(net.image(), 4, 8), net.random(8)))


@case(FUSE)
def trap_overridable_initializer(net: Net) -> None:
    """One BN parameter is a default that callers override; it stays an input."""
    y, parameters = net.conv(net.image(), 4, 8), net.statistics(8)
    net.input(parameters[1], [8])
    net.output(net.op("BatchNormalization", y, *parameters))


@case(FUSE)
def trap_matmul_add_ranks(net: Net) -> None:
    """One MatMul has a 3-D input, one a 3-D addend; neither is a plain Gemm."""
    net.output(net.dense(net.input("sequence", ["batch", 5, 16]), 16, 8))
    y = net.project(net.input("x", ["batch", 16]), 16, 8)
    net.output(net.op("Add", y, net.random(1, 1, 8)))


@case(FUSE)
def trap_zero_pad_before_max_pool(net: Net) -> None:
    """Zero padding wins the max over negative values; the Pad stays."""
    y = net.op("Pad", net.conv(net.image(), 4, 8), net.const([0, 0, 1, 1, 0, 0, 1, 1]))
    net.output(net.op("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2]))


# Embedding tables


@case(EMBEDDING, CALIBRATE)
def tied_embedding(net: Net) -> None:
    """The table doubles as the LM head; both uses work and the file does not grow."""
    table = net.random(300, 32, scale=0.2)
    y = net.op("Tanh", net.project(net.op("Gather", table, net.tokens(300)), 32, 32))
    net.output(net.op("MatMul", y, net.op("Transpose", table, perm=[1, 0])))


@case(EMBEDDING)
def uneven_embedding_rows(net: Net) -> None:
    """Row sizes span 1000x and the padding row is zero; each row has its own scale."""
    table = net.rng.standard_normal((200, 32)) * np.logspace(-2, 1, 200)[:, None]
    table[0] = 0.0
    ids = net.op("Mul", net.tokens(200), net.const([1] * 10 + [0] * 2))
    rows = net.op("Gather", net.const(table), ids)
    net.output(net.op("LayerNormalization", rows, net.const(np.ones(32)), epsilon=1e-9))


@case(EMBEDDING)
def gather_on_axis_one(net: Net) -> None:
    """A square table is read by column; scales follow the gathered axis."""
    table = net.rng.standard_normal((96, 96)) * np.logspace(-2, 1, 96)
    columns = net.op("Gather", net.const(table), net.tokens(96), axis=1)
    rows = net.op("Transpose", columns, perm=[1, 2, 0])
    net.output(net.op("LpNormalization", rows, axis=-1))


@case(EMBEDDING, CALIBRATE)
def gathers_on_non_tables(net: Net) -> None:
    """Gathers also read an int64 id map and an activation; only the table changes."""
    ids = net.op("Gather", net.const(net.rng.permutation(300)), net.tokens(300))
    y = net.dense(net.op("Gather", net.random(300, 32), ids), 32, 16)
    net.output(net.op("Gather", y, net.const(0), axis=1))


@case(EMBEDDING)
def float16_table_used_twice(net: Net) -> None:
    """A float16 Constant table has two Gathers, one with negative ids; stored once."""
    net.dtype, net.constant_nodes = np.float16, True
    table = net.random(300, 32, scale=0.05)
    backwards = net.input("from_end", ["batch"], uniform(-300, 0), "i4")
    net.output(net.op("Gather", table, net.tokens(300)))
    net.output(net.op("Gather", table, backwards))


@case(EMBEDDING, expect="refuse")
def no_embedding_table(net: Net) -> None:
    """The only Gather picks from an activation; say there is no table to quantize."""
    y = net.dense(net.input("x", ["batch", 12, 16]), 16, 16)
    net.output(net.op("Gather", y, net.const([0, 11]), axis=1))
