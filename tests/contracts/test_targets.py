"""What every target in the registry has to do."""

import numpy as np
import onnx
import pytest

from quantcli.graph.layers import KINDS
from quantcli.registry import TARGETS
from quantcli.targets import target_named
from tests.quantize.runs import calibrated, mixed_net

SHAPES = {"x": "16x4x8x8"}


@pytest.fixture(scope="module", params=TARGETS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def run(name, tmp_path_factory):
    return calibrated(mixed_net(), tmp_path_factory.mktemp("target"), target=name, shapes=SHAPES)


def test_its_table_names_operators_that_exist(name):
    target = target_named(name)
    assert set(target.layers) <= set(KINDS)
    assert all(map(onnx.defs.has, target.operators))


def test_its_model_is_right_as_written_and_repeatable(name, run, tmp_path):
    assert run.written_sqnr_db > 26
    assert (
        calibrated(run.source, tmp_path, target=name, shapes=SHAPES).output.read_bytes()
        == run.output.read_bytes()
    )


def test_its_model_has_the_number_formats_that_it_declares(name, run):
    target = target_named(name)
    nodes = [n for n in onnx.load(run.output).graph.node if n.op_type == "QuantizeLinear"]
    points = [run.constants[node.input[2]] for node in nodes]
    assert {point.dtype.name for point in points} == {target.activation_dtypes[0]}
    assert any(map(np.any, points)) != target.symmetric


def test_an_excluded_layer_keeps_its_weight_and_is_reported(name, run, tmp_path):
    layer = run.report.calibration.layers[1].name
    spared = calibrated(
        run.source, tmp_path, target=name, exclude=[layer], effort="fast", shapes=SHAPES
    )
    (node,) = (node for node in onnx.load(spared.output).graph.node if node.name == layer)
    assert spared.constants[node.input[1]].dtype == np.float32
    assert "excluded" in spared.reasons[layer]
