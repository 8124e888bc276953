"""The sequence convolution against its formula, on the grid of Paddle's own test."""

from pathlib import Path

import numpy as np
import pytest

from quantcli.config.fusion import Fusion
from quantcli.fusion.driver import fuse
from quantcli.fusion.prepare import prepare
from quantcli.runtime.session import load
from tests.fusion.patterns import image_columns, sequence_convolution
from tests.nets import Array, Net, assert_same, op_types, run, uniform

SAMPLES = Path(__file__).parents[2] / "sample_models"


def formula(x: Array, weight: Array, bias: Array, length: int, start: int) -> Array:
    """y[t] = relu(b + sum over j of x[t + start + j] @ F[j]), with zeros outside the sequence."""
    _, steps, width = x.shape
    y = np.zeros((*x.shape[:2], len(bias))) + bias
    for j in range(length):
        inside = [t for t in range(steps) if 0 <= t + start + j < steps]
        y[:, inside] += x[:, [t + start + j for t in inside]] @ weight[j * width :][:width]
    return np.maximum(y, 0)


@pytest.mark.parametrize("from_image", [False, True])
@pytest.mark.parametrize("start", [-4, -1, 0, 1, 2, 3])
@pytest.mark.parametrize("length", [1, 2, 3, 4])
def test_paddle_grid(length: int, start: int, from_image: bool) -> None:
    net = Net()
    net.sizes["batch"] = [1, 2, 3, 4]
    weight = net.rng.normal(0, (768 * length) ** -0.5, (768 * length, 16)).astype(np.float32)
    bias = net.rng.normal(0, 0.3, 16).astype(np.float32)
    x = net.input("x", ["batch", 128, 6, 120] if from_image else ["batch", 120, 768], uniform(0, 1))
    x = image_columns(net, x, 128, 6, form=0) if from_image else x
    net.output(sequence_convolution(net, x, weight, bias, length, start))
    model, _ = fuse(prepare(net.ir()), Fusion())
    ends = ["Conv", "Relu", "Squeeze"] if from_image else ["Transpose", "Conv", "Relu"]
    assert op_types(model) == [*ends, "Transpose"]

    batches = net.batches(4)
    for batch, *results in zip(
        batches, run(model, batches), run(model, batches, True), strict=True
    ):
        steps = batch["x"].reshape(-1, 768, 120).transpose(0, 2, 1) if from_image else batch["x"]
        want = formula(steps.astype(np.float64), weight, bias, length, start)
        for result in results:
            np.testing.assert_allclose(*result.values(), want, 1e-5, 1e-5)


def test_the_sample_model_becomes_two_convolutions() -> None:
    path = SAMPLES / "seqconv" / "model.onnx"
    model, _ = fuse(prepare(load(path).model), Fusion())
    assert op_types(model)[:5] == ["Conv", "Relu", "Squeeze", "Conv", "Relu"]
    assert [node.name for node in model.graph][:2] == ["/first/filter/MatMul", "/first/Relu"]
    assert_same(path, model, [{"image": np.load(SAMPLES / "lenet" / "calib.npz")["image"][:16]}])
