"""Every awkward model through every command that applies, judged with onnxruntime alone."""

import math
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

from quantcli.cli.main import main
from tests.awkward.cases import CASES, FUSE
from tests.nets import Net, assert_same, graphs, op_types, paired_outputs, sqnr_db

RUNS = [(name, command) for name, case in CASES.items() for command in case.commands]
TYPES = onnx.TensorProto


def largest_constant(model: onnx.ModelProto, *types: int) -> int:
    every = list(graphs(model.graph))
    tensors = [tensor for graph in every for tensor in graph.initializer]
    tensors += [a.t for graph in every for node in graph.node for a in node.attribute]
    return max((math.prod(t.dims) for t in tensors if t.data_type in types), default=0)


@pytest.mark.parametrize(("name", "command"), RUNS)
def test_awkward_model(name: str, command: str, tmp_path: Path) -> None:
    case, net, folder, result = CASES[name], Net(name), tmp_path / "in", tmp_path / "out.onnx"
    case.build(net)
    source = net.save(folder)
    arguments = [command, str(source), "--data", str(folder / "calib"), "-o", str(result)]
    done = CliRunner().invoke(main, arguments)
    assert "Traceback" not in done.output
    if case.expect == "refuse":
        assert (done.exit_code, result.exists()) == (2, False)
        assert done.stderr.strip()
        return
    assert done.exit_code == 0, done.output

    before, after = onnx.load(source), onnx.load(result)
    onnx.checker.check_model(result, full_check=True)
    assert all(entry in after.metadata_props for entry in before.metadata_props)
    batches = [dict(np.load(path)) for path in sorted((folder / "eval").glob("*.npz"))]
    if command == FUSE:
        assert not set(case.extras.get("fused", ())) & set(op_types(after))
        assert_same(source, result, batches)
        return
    largest_float = largest_constant(before, TYPES.FLOAT, TYPES.FLOAT16)
    assert largest_constant(after, TYPES.INT8, TYPES.UINT8) >= largest_float / 4
    for output, want, got in paired_outputs(source, result, batches):
        for start, stop in case.extras.get("columns", {}).get(output, [(None, None)]):
            spans = ([x[..., start:stop] for x in side] for side in (want, got))
            assert sqnr_db(*spans) >= 20, output
