"""Damaged model files, through the command line."""

import onnx
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from quantcli.cli.main import main
from tests.nets import Net


@pytest.fixture(scope="module")
def intact(tmp_path_factory):
    net = Net()
    rows = net.op("Gather", net.random(256, 16), net.tokens(256))
    features = net.op("Relu", net.norm(net.conv(net.image(2), 2, 4), 4))
    net.output(net.dense(rows, 16, 4), features)
    return net.save(tmp_path_factory.mktemp("intact"))


def structure_of(content: bytes, model) -> list[int]:
    """The positions that are not inside a tensor's values."""
    weights = set()
    for tensor in model.graph.initializer:
        start = content.index(tensor.raw_data)
        weights |= set(range(start, start + len(tensor.raw_data)))
    return sorted(set(range(len(content))) - weights)


@pytest.mark.parametrize("command", ["calibrate", "quant-embedding", "fuse", "compare", "inspect"])
@settings(max_examples=30)
@given(data=st.data())
def test_damage_is_never_a_fault_of_quantcli(intact, tmp_path, command, data):
    original = intact.read_bytes()
    content = bytearray(original)
    position = data.draw(st.sampled_from(structure_of(original, onnx.load(intact))))
    content[position] = data.draw(st.integers(0, 16) | st.integers(0, 255))
    damaged, output = tmp_path / "damaged.onnx", tmp_path / "out.onnx"
    damaged.write_bytes(content)
    output.unlink(missing_ok=True)
    samples = ["--data", intact.parent / "eval"]
    arguments = {
        "calibrate": [damaged, *samples, "-o", output, "--effort", "fast"],
        "compare": [intact, damaged, *samples],
        "inspect": [damaged],
    }.get(command, [damaged, "-o", output])
    result = CliRunner().invoke(main, [command, *map(str, arguments), "-q"], catch_exceptions=False)
    assert result.exit_code in (0, 1, 2), result.stderr
    if result.exit_code == 2:
        assert result.stderr.startswith("Error: ") and not output.exists()
