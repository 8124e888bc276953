"""Small programs, and the models that they run."""

import json
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx

from quantcli.data.recorded import recorded_batches
from quantcli.graph.load import read
from quantcli.program.manifest import RECORDING, read_manifest
from quantcli.runtime.session import input_specs
from tests.nets import Net

QUANTCLI = [sys.executable, "-m", "quantcli"]
HEAD = """
import os, signal, sys
import numpy as np
import onnxruntime as ort

def load(model):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model, options)

def row(seed):
    return np.random.default_rng(seed).standard_normal((1, 64), np.float32)
"""
# A model with no weights, then two of one name, with the program's own code between them.
PIPELINE = """
scale, front, back = map(load, ["scale.onnx", "front/model.onnx", "back/model.onnx"])
for seed in range(int(sys.argv[1]), int(sys.argv[2])):
    features = front.run(None, {"x": scale.run(None, {"x": row(seed)})[0]})[0]
    print(seed, back.run(None, {"x": np.tanh(features)})[0].argmax())
"""


def mlp(path, width=64, out="y", **saving):
    net = Net(str(path))
    x = net.op("Relu", net.dense(net.input("x", ["batch", 64]), 64, 128))
    net.output(net.op("Identity", net.dense(x, 128, width), out=out))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(net.proto(), path, **saving)


def pipeline_models():
    """In the current folder."""
    net = Net("scale")
    net.output(net.op("Mul", net.input("x", ["batch", 64]), net.const(2.0)))
    onnx.save(net.proto(), "scale.onnx")
    mlp("front/model.onnx", save_as_external_data=True, location="weights.bin")
    mlp("back/model.onnx", 4, "logits")


def app(body, name="app.py"):
    """The command for a program that starts with `HEAD`."""
    Path(name).write_text(HEAD + textwrap.dedent(body))
    return [sys.executable, name]


def record(command, *flags, output="rec", **options):
    words = [*QUANTCLI, "record", "-o", output, *map(str, flags), "--", *command]
    return subprocess.run(words, capture_output=True, text=True, **options)


def entries(folder="rec"):
    return {entry.name: entry for entry in read_manifest(Path(folder, RECORDING))}


def calls(name, folder="rec"):
    inputs = input_specs(read(Path(folder, name)).model)
    return recorded_batches(Path(folder), entries(folder)[name], inputs, None, 0)


def row(seed):
    return np.random.default_rng(seed).standard_normal((1, 64), np.float32)


def report(path="report.json"):
    return json.loads(Path(path).read_text())
