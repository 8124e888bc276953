"""A builder of small models and their input batches.

net = Net("example")
net.output(net.norm(net.conv(net.image(), 4, 8), 8))
assert_same(net.proto(), rewritten, net.batches())
"""

import json
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
from numpy.typing import ArrayLike, DTypeLike, NDArray
from onnx.helper import (
    make_graph,
    make_model,
    make_node,
    make_tensor_type_proto,
    make_tensor_value_info,
    np_dtype_to_tensor_dtype,
)
from onnx.numpy_helper import from_array

from quantcli.graph import storage

Array = NDArray[Any]
Rng = np.random.Generator
Dims = Sequence[int | str]
Fill = Callable[[Rng, tuple[int, ...]], Array]
Model = onnx.ModelProto | ir.Model | Path
Feeds = Mapping[str, Array]

CALIB_BATCHES, EVAL_BATCHES = 8, 4


def normal(scale: float = 1.0) -> Fill:
    """Draw zero-mean Gaussian values."""
    return lambda rng, shape: scale * rng.standard_normal(shape)


def uniform(low: float, high: float) -> Fill:
    """Draw values evenly from [low, high); integer inputs are rounded down."""
    return lambda rng, shape: rng.uniform(low, high, shape)


def describe(name: str, dims: Dims, dtype: DTypeLike = "f4") -> onnx.ValueInfoProto:
    """Declare a tensor's name, shape and element type."""
    return make_tensor_value_info(name, np_dtype_to_tensor_dtype(np.dtype(dtype)), dims)


class Net:
    """A model under construction, together with the recipe for its input batches."""

    def __init__(self, name: str = "net") -> None:
        self.rng = np.random.default_rng(zlib.crc32(name.encode()))
        self.model = make_model(make_graph([], name, [], []), ir_version=8)
        self.model.opset_import[0].version = 17
        self.graph = self.model.graph
        self.dtype: DTypeLike = np.float32
        self.constant_nodes = False
        self.external_data = False
        self.sizes: dict[str, Sequence[int]] = {"batch": [8]}
        self.feeds: dict[str, Callable[[int], Array]] = {}
        # What `save` writes to a config.json beside the model.
        self.config: dict[str, Any] = {}
        self._count = 0

    def versions(self, opset: int, ir: int) -> None:
        """Set the default-domain opset and the IR version."""
        self.model.opset_import[0].version = opset
        self.model.ir_version = ir

    def fresh(self, stem: str) -> str:
        """Return a name that has not been used yet."""
        self._count += 1
        return f"{stem}_{self._count}"

    def input(
        self, name: str, dims: Dims, fill: Fill | None = None, dtype: DTypeLike = "f4"
    ) -> str:
        """Add an input whose named dimensions cycle through their `sizes`."""

        def draw(index: int) -> Array:
            options = [self.sizes[d] if isinstance(d, str) else [d] for d in dims]
            shape = tuple(sizes[index % len(sizes)] for sizes in options)
            values = (fill or normal())(self.rng, shape)
            whole = np.issubdtype(dtype, np.integer)
            return np.asarray(np.floor(values) if whole else values, dtype)

        self.graph.input.append(describe(name, dims, dtype))
        self.feeds[name] = draw
        return name

    def image(self, channels: int = 4, name: str = "x") -> str:
        """Add a batch of 8x8 feature maps as an input."""
        return self.input(name, ["batch", channels, 8, 8], dtype=self.dtype)

    def tokens(self, vocabulary: int, name: str = "ids") -> str:
        """Add a batch of 12 token ids as an input."""
        return self.input(name, ["batch", 12], uniform(0, vocabulary), "i8")

    def switch(self, name: str) -> str:
        """Add a boolean input that alternates from batch to batch."""
        self.graph.input.append(describe(name, [], bool))
        self.feeds[name] = lambda index: np.asarray(index % 2 == 0)
        return name

    def output(self, *names: str) -> None:
        """Mark tensors as outputs; their types are inferred on saving."""
        self.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)

    def const(self, value: ArrayLike, name: str = "") -> str:
        """Add a constant; floats take the model's float type."""
        array = np.asarray(value)
        if array.dtype == np.float64:
            array = array.astype(self.dtype)
        name = name or self.fresh("const")
        if self.constant_nodes:
            return self.op("Constant", out=name, value=from_array(array))
        self.model.graph.initializer.append(from_array(array, name))
        return name

    def random(self, *shape: int, scale: float = 1.0, name: str = "") -> str:
        """Add a Gaussian constant."""
        return self.const(scale * self.rng.standard_normal(shape), name)

    def op(self, kind: str, *inputs: str, out: str = "", **attributes: Any) -> str:
        """Add a node with one output and return that output's name."""
        out = out or self.fresh(kind.lower())
        node = make_node(kind, inputs, [out], name=f"/{out}", **attributes)
        self.graph.node.append(node)
        return out

    def kernel(self, cin: int, cout: int) -> Array:
        """Draw 3x3 Conv weights that roughly preserve variance."""
        return self.rng.normal(0.0, (9 * cin) ** -0.5, (cout, cin, 3, 3))

    def conv(self, x: str, cin: int, cout: int, pad: int = 1) -> str:
        """Add a 3x3 Conv with a bias."""
        weight, bias = self.const(self.kernel(cin, cout)), self.random(cout, scale=0.3)
        return self.op("Conv", x, weight, bias, kernel_shape=[3, 3], pads=[pad] * 4)

    def statistics(self, channels: int) -> list[str]:
        """Add BatchNormalization's scale, bias, mean and variance."""
        spans = [(0.5, 1.5), (-0.5, 0.5), (-0.5, 0.5), (0.5, 1.5)]
        return [self.const(self.rng.uniform(*span, channels)) for span in spans]

    def norm(self, x: str, channels: int) -> str:
        """Add a BatchNormalization with constant parameters."""
        return self.op("BatchNormalization", x, *self.statistics(channels))

    def project(self, x: str, cin: int, cout: int) -> str:
        """Add a MatMul with a constant weight."""
        return self.op("MatMul", x, self.random(cin, cout, scale=cin**-0.5))

    def dense(self, x: str, cin: int, cout: int) -> str:
        """Add a MatMul and the Add of its bias."""
        return self.op("Add", self.project(x, cin, cout), self.random(cout, scale=0.3))

    def attend(self, x: str, width: int, mask: Callable[[str], str]) -> str:
        """Add one self-attention head whose scores pass through `mask`."""
        query, key, value = (self.project(x, width, width) for _ in range(3))
        scores = self.op("MatMul", query, self.op("Transpose", key, perm=[0, 2, 1]))
        scores = self.op("Mul", scores, self.const(width**-0.5))
        return self.op("MatMul", self.op("Softmax", mask(scores), axis=-1), value)

    def list_weights_as_inputs(self) -> None:
        """Repeat every initializer among the graph inputs, as older exporters do."""
        for tensor in self.graph.initializer:
            info = make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            self.graph.input.append(info)

    @contextmanager
    def subgraph(self) -> Iterator[onnx.GraphProto]:
        """Send nodes to a nested graph; initializers stay in the main graph."""
        outer, self.graph = self.graph, make_graph([], self.fresh("body"), [], [])
        yield self.graph
        self.graph = outer

    def proto(self) -> onnx.ModelProto:
        """Return the checked model, with the types of its outputs filled in."""
        model = onnx.shape_inference.infer_shapes(self.model, data_prop=True)
        del model.graph.value_info[:]
        for output in model.graph.output:
            tensor = output.type.tensor_type
            if tensor.elem_type and not tensor.HasField("shape"):  # the checker wants a rank
                axes = run(model, self.batches(1))[0][output.name].ndim
                output.type.CopyFrom(make_tensor_type_proto(tensor.elem_type, [None] * axes))
        onnx.checker.check_model(model, full_check=True)
        return model

    def ir(self) -> ir.Model:
        """Return the model for editing."""
        return ir.serde.deserialize_model(self.proto())

    def batches(self, count: int = 2, first: int = 0) -> list[dict[str, Array]]:
        """Draw new ready-to-feed batches."""
        indices = range(first, first + count)
        return [{name: draw(index) for name, draw in self.feeds.items()} for index in indices]

    def save(self, folder: Path) -> Path:
        """Write model.onnx, calib/ and eval/ under `folder`, and return the model's path."""
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "weights.bin").unlink(missing_ok=True)  # onnx would append to it
        onnx.save_model(
            self.proto(),
            folder / "model.onnx",
            save_as_external_data=self.external_data,
            location="weights.bin",
            size_threshold=256,
        )
        if self.config:
            (folder / "config.json").write_text(json.dumps(self.config))
        splits = {"calib": (CALIB_BATCHES, 0), "eval": (EVAL_BATCHES, CALIB_BATCHES)}
        for split, (count, first) in splits.items():
            (folder / split).mkdir(exist_ok=True)
            for index, batch in enumerate(self.batches(count, first)):
                np.savez(folder / split / f"{index:03d}.npz", **batch)
        return folder / "model.onnx"


def as_proto(model: Model) -> onnx.ModelProto:
    """Return any model as a protobuf that holds its own weights."""
    if isinstance(model, Path):
        return onnx.load(model)
    if isinstance(model, onnx.ModelProto):
        return model
    model = model.clone()
    for value, tensor in storage.initializers(model):
        if isinstance(tensor, ir.ExternalTensor):
            value.const_value = ir.Tensor(np.array(tensor.numpy()), tensor.dtype)
    return ir.serde.serialize_model(model)


def graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield a graph and all that are nested in it."""
    yield graph
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.type == attribute.GRAPH:
                yield from graphs(attribute.g)


def op_types(model: Model) -> list[str]:
    """List the operators of every graph, the main one first."""
    return [node.op_type for graph in graphs(as_proto(model).graph) for node in graph.node]


def run(model: Model, batches: Sequence[Feeds], optimize: bool = False) -> list[dict[str, Array]]:
    """Return each batch's outputs by name, from onnxruntime alone."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    content = model if isinstance(model, Path) else as_proto(model).SerializeToString()
    session = ort.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]
    return [dict(zip(names, session.run(None, dict(b)), strict=True)) for b in batches]


def paired_outputs(
    reference: Model, candidate: Model, batches: Sequence[Feeds]
) -> Iterator[tuple[str, list[Array], list[Array]]]:
    """Yield each output's name, wanted and actual values, with optimizations off and then on."""
    wanted = run(reference, batches)
    for optimize in (False, True):
        actual = run(candidate, batches, optimize)
        assert list(actual[0]) == list(wanted[0])
        for name in wanted[0]:
            want, got = ([batch[name] for batch in side] for side in (wanted, actual))
            assert [(a.shape, a.dtype) for a in got] == [(a.shape, a.dtype) for a in want], name
            yield name, want, got


def assert_same(
    reference: Model, candidate: Model, batches: Sequence[Feeds], tolerance: float = 1e-4
) -> None:
    """Require a valid candidate that agrees, with the runtime's optimizations off and on."""
    onnx.checker.check_model(as_proto(candidate), full_check=True)
    for name, want, got in paired_outputs(reference, candidate, batches):
        for a, b in zip(want, got, strict=True):
            np.testing.assert_allclose(b, a, tolerance, tolerance, err_msg=name)


def sqnr_db(want: Sequence[Array], got: Sequence[Array]) -> float:
    """Return the signal-to-noise ratio pooled over batches."""
    a, b = (np.concatenate([x.ravel() for x in side]).astype(np.float64) for side in (want, got))
    return float(10 * np.log10(np.sum(a**2) / (np.sum((a - b) ** 2) + 1e-30)))


def worst_sqnr_db(reference: Model, candidate: Model, batches: Sequence[Feeds]) -> float:
    """Return the lowest SQNR of any output, with the runtime's optimizations off or on."""
    pairs = paired_outputs(reference, candidate, batches)
    return float(np.min([sqnr_db(want, got) for _, want, got in pairs]))
