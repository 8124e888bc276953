"""Model files for the tests of loading and saving."""

from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from quantcli.runtime.samples import Batch
from quantcli.runtime.session import Runtime, Session, load

WIDTH = 96  # a square float weight of this width is large enough to be left on disk
FEEDS = {"x": np.random.default_rng(1).normal(size=(2, WIDTH)).astype("f4")}


def weight(name, seed=0, width=WIDTH):
    content = np.random.default_rng(seed).normal(size=(width, width)).astype("f4")
    return numpy_helper.from_array(content, name)


def row(name, width=WIDTH):
    return helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", width])


def model_of(nodes, initializers=(), width=WIDTH, domains=(), **extra):
    graph = helper.make_graph(nodes, "g", [row("x", width)], [row("y", width)], initializers)
    opsets = [helper.make_opsetid("", 18), *(helper.make_opsetid(name, 1) for name in domains)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10, **extra)


def dense(seed=0, width=WIDTH):
    nodes = [
        helper.make_node("MatMul", ["x", "w"], ["h"], "dense"),
        helper.make_node("Add", ["h", "b"], ["z"], "bias"),
        helper.make_node("Relu", ["z"], ["y"], "relu"),
    ]
    bias = numpy_helper.from_array(np.linspace(-1, 1, width, dtype="f4"), "b")
    return model_of(nodes, [weight("w", seed, width), bias], width)


def nested():
    """Large tensors in a Constant node, in both branches of an If and in a function."""

    def branch(name, seed):
        node = helper.make_node("MatMul", ["h", f"{name}_w"], [name])
        return helper.make_graph([node], name, [], [row(name)], [weight(f"{name}_w", seed)])

    body = [
        helper.make_node("Constant", [], ["k"], value=weight("k", 3)),
        helper.make_node("MatMul", ["a", "k"], ["b"]),
    ]
    function = helper.make_function("local", "F", ["a"], ["b"], body, [helper.make_opsetid("", 18)])
    nodes = [
        helper.make_node("Constant", [], ["w"], value=weight("w")),
        helper.make_node("MatMul", ["x", "w"], ["h"]),
        helper.make_node(
            "If", ["flag"], ["i"], then_branch=branch("yes", 1), else_branch=branch("no", 2)
        ),
        helper.make_node("F", ["i"], ["y"], domain="local"),
    ]
    flag = numpy_helper.from_array(np.array(True), "flag")
    return model_of(nodes, [flag], domains=["local"], functions=[function])


def write(model, path: Path, external=False) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    onnx.save(
        copy,
        path,
        save_as_external_data=external,
        location="weights.bin",
        size_threshold=64,
        convert_attribute=True,
    )
    return path


def output_of(model, optimize=True):
    model, path = (load(model).model, model) if isinstance(model, Path) else (model, None)
    return Session(model, Runtime(threads=1), optimize, path=path).run(Batch(FEEDS, 2, "test"))["y"]
