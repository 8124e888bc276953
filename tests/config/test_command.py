import json
import re
import subprocess
import sys

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

from quantcli.cli.main import main
from tests.config.test_loader import CONTRACT, PADDLE


def quantcli(*arguments):
    return CliRunner().invoke(main, ["config", *map(str, arguments)])


def test_the_starter_suits_every_command_and_is_never_overwritten(tmp_path):
    path = tmp_path / "c.yaml"
    assert quantcli("init", "-o", path).exit_code == 0
    assert path.read_text() == quantcli("init").stdout
    assert "calibrate, quant-embedding, fuse, compare" in quantcli("check", path).stdout
    path.write_text("seed: 1")
    assert quantcli("init", "-o", path).exit_code == 2
    assert path.read_text() == "seed: 1"


def test_the_starter_is_valid_with_every_line_uncommented(tmp_path):
    settings = quantcli("init").stdout.partition("version: 1")[2]
    (tmp_path / "c.yaml").write_text(re.sub(r"(?m)^# ", "", settings))
    assert quantcli("check", tmp_path / "c.yaml").stdout.endswith("valid for calibrate.\n")


def test_check_refuses_a_file_for_the_wrong_command(tmp_path):
    (tmp_path / "c.yaml").write_text(PADDLE)
    result = quantcli("check", tmp_path / "c.yaml", "--command", "fuse")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "c.yaml:1: quantize_op_types: has no effect in fuse" in result.stderr


def test_check_allows_a_time_limit_that_waits_for_the_flag(tmp_path):
    (tmp_path / "c.yaml").write_text("tune: {time_limit: 60}")
    assert quantcli("check", tmp_path / "c.yaml").exit_code == 0


def test_check_imports_neither_onnx_nor_its_runtime(tmp_path):
    (tmp_path / "c.yaml").write_text(CONTRACT)
    code = (
        "import sys; from quantcli.cli.main import main\n"
        "main(['config', 'check', sys.argv[1]], standalone_mode=False)\n"
        "print([name for name in sys.modules if name.startswith('onnx')])"
    )
    output = subprocess.check_output([sys.executable, "-c", code, tmp_path / "c.yaml"], text=True)
    assert output.endswith("valid for calibrate.\n[]\n")


@pytest.fixture(scope="module")
def validator():
    return jsonschema.Draft202012Validator(json.loads(quantcli("schema").stdout))


@pytest.mark.parametrize(
    ("text", "valid"),
    [
        (CONTRACT, True),
        (PADDLE, True),
        ("{quantize_op_types: Conv, exclude: a, gates: , data: {image: imagenet}}", True),
        ("{bits: {activations: float}, data: {image: {resize: 256, mean: [1, 2, 3]}}}", True),
        ("Conv: {observer: {name: pact, steps: 3}}", True),
        ("bitz: 8", False),
        ("bits: 7", False),
        ("quantize_op_types: [Convolution]", False),
        ("Conv: {quantize_type: log}", False),
        ("overrides: [{bits: 4}]", False),
    ],
    ids=range(10),
)
def test_the_schema_describes_files_as_they_are_written(validator, text, valid):
    assert validator.is_valid(yaml.safe_load(text)) == valid
