"""transformers.js and onnxruntime-web.

WebAssembly has the CPU's optimizer and its integer kernels. WebGPU has no integer product, does not
fuse a DequantizeLinear into MatMulNBits, and would run each of the CPU's barriers on the CPU. So
the widths decide the device, and each device is a target of its own.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantcli.graph import edit, storage
from quantcli.numerics.arrays import Array
from quantcli.numerics.blocks import packed_nibbles
from quantcli.targets.onnxruntime import ANY_CPU, as_float16_scales
from quantcli.targets.scheme import FLOAT, W4, W8, W8_AT_LOAD, W16_AT_LOAD, Variant
from quantcli.targets.target import Client, Target

_UNTIMED = "this CPU's time says little about a browser's"
_ON_CPU = ANY_CPU.schemes
# Published models have blocks of 32, so those are the best tried.
_FOUR_BITS = replace(ANY_CPU.dense_schemes[W4], block_sizes=(32, 16, 64, 128, 256))
_EIGHT_BITS = replace(ANY_CPU.dense_schemes[W8], block_sizes=_FOUR_BITS.block_sizes, scale_bytes=2)


def _pack_products(editor: edit.Editor, _: Mapping[str, bool | None]) -> None:
    """Write each product with a weight in blocks as a MatMulNBits."""
    stored: dict[bytes, ir.Value] = {}

    def constant(content: Array, stem: str) -> ir.Value:
        """Equal ones, as in the two branches of a merged decoder, are stored once."""
        key = hashlib.sha256(content.tobytes()).digest() + repr(content.shape).encode()
        if key not in stored:
            stored[key] = editor.constant(content, stem)
        return stored[key]

    for node in list(editor.model.graph.all_nodes()):
        weight = edit.operand(node, 1) if edit.is_op(node, "MatMul", "Gemm") else None
        dequantizer = weight.producer() if weight else None
        if dequantizer is None or not edit.is_op(dequantizer, "DequantizeLinear"):
            continue
        if not (block := edit.attribute(dequantizer, "block_size")):
            continue
        codes, scales, zero_points = (np.asarray(edit.constant(x)).T for x in dequantizer.inputs)
        given = dequantizer.inputs[0]
        assert given is not None and given.dtype is not None
        (outputs, depth), bits, stem = codes.shape, given.dtype.bitwidth, given.name or ""
        if bits == 4:
            rows, zeros = (
                packed_nibbles(codes),
                constant(packed_nibbles(zero_points), f"{stem}_zero"),
            )
        else:  # without zero points, the middle code stands for 0
            rows, zeros = np.ascontiguousarray(codes).view(np.uint8) ^ 128, None

        halves = as_float16_scales(scales.T)
        steps = constant(
            np.ascontiguousarray(scales if halves is None else halves.T), f"{stem}_scale"
        )
        if halves is not None:
            steps = editor.before(node, "Cast", [steps], f"{stem}_steps", to=ir.DataType.FLOAT)
        inputs = [node.inputs[0], constant(rows.reshape(outputs, depth // block, -1), stem), steps]
        _multiply_packed(editor, node, [*inputs, zeros] if zeros else inputs)
        sizes = {"K": depth, "N": outputs, "bits": bits, "block_size": block}
        node.attributes.update({name: ir.AttrInt64(name, size) for name, size in sizes.items()})
    edit.remove_unused(editor.model)
    storage.spill(editor.model)


def _widen_stored_halves(editor: edit.Editor, _: Mapping[str, bool | None]) -> None:
    """Not every GPU has float16, so a table's decoder looks its scales up after the cast."""
    for node in list(editor.model.graph.all_nodes()):
        stored = node.inputs[0] if edit.is_op(node, "Gather", "GatherElements") else None
        if stored and edit.is_decoder(node) and stored.dtype == ir.DataType.FLOAT16:
            wide = editor.before(node, "Cast", [stored], f"{stored.name}_32", to=ir.DataType.FLOAT)
            node.replace_input_with(0, wide)


def _multiply_packed(editor: edit.Editor, node: ir.Node, inputs: list[ir.Value | None]) -> None:
    """The node keeps its name. A Gemm has no attributes by now, but it may have a bias."""
    if (bias := edit.operand(node, 2)) is not None:
        add = editor.node("Add", [None, bias], f"{node.name}_Add")
        node.append(add)
        editor.take_over(node.outputs[0], add.outputs[0])
        add.replace_input_with(0, node.outputs[0])
    node.domain, node.op_type = edit.RUNTIME_DOMAIN, "MatMulNBits"
    node.resize_inputs(len(inputs))
    for index, value in enumerate(inputs):
        node.replace_input_with(index, value)
    editor.model.opset_imports.setdefault(edit.RUNTIME_DOMAIN, 1)


# It keeps the pair bound, since under Node the same file runs on onnxruntime's own x86 kernels.
# Without Gelu it ends at opset 18, the last that transformers.js 2 can load.
_WASM = replace(
    ANY_CPU,
    schemes={scheme: kernel for scheme, kernel in _ON_CPU.items() if kernel.kind != "simulated"},
    dense_schemes={},
    max_opset=20,
    untimed=_UNTIMED,
)
_WEBGPU = Target(
    schemes={
        W4: _FOUR_BITS,
        W8: _ON_CPU[W8],
        W8_AT_LOAD: _ON_CPU[W8_AT_LOAD],
        W16_AT_LOAD: _ON_CPU[W16_AT_LOAD],
        FLOAT: _ON_CPU[FLOAT],
    },
    dense_schemes={W8: _EIGHT_BITS},
    layers=ANY_CPU.layers,
    operators={},
    tables="packed",
    max_opset=21,
    untimed=_UNTIMED,
    final_passes=(_pack_products, _widen_stored_halves),
)

_IN_WASM = "In WebAssembly, 4 bits take about twice the time of float."
WEB = replace(
    _WASM,
    variants={
        Variant(8, 8): replace(_WASM, client=Client("q8", "wasm", "_quantized")),
        Variant(4): replace(_WEBGPU, client=Client("q4", "webgpu", "_q4", _IN_WASM)),
        Variant(4, is_float16=True): replace(_WEBGPU, client=Client("q4f16", "webgpu", "_q4f16")),
        Variant(8): replace(_WEBGPU, client=Client("int8", "webgpu", "_int8")),
        Variant(8, is_float16=True): replace(_WEBGPU, client=Client("uint8", "webgpu", "_uint8")),
        Variant(is_float16=True): replace(_WEBGPU, client=Client("fp16", "webgpu", "_fp16")),
    },
)
