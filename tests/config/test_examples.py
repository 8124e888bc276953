"""Every file in configs/ is run by the commands in its header comment."""

import re
import shlex
import shutil
from pathlib import Path

import jsonschema
import pytest
from click.testing import CliRunner

from quantcli.cli.main import main
from quantcli.config.json_schema import json_schema
from quantcli.config.schema import Config
from quantcli.config.yaml_file import read_yaml

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("path", sorted(ROOT.glob("configs/*.yaml")), ids=lambda path: path.name)
def test_an_example_runs_as_its_header_says(path, tmp_path, monkeypatch):
    commands = [
        shlex.split(line) for line in re.findall(r"(?m)^# +quantcli (.*)", path.read_text())
    ]
    assert any(f"configs/{path.name}" in command for command in commands)
    if all(command[0] != "batch" for command in commands):
        jsonschema.Draft202012Validator(json_schema()).validate(read_yaml(path).data)
    elif all(shlex.join(c) in (ROOT / "docs" / "batch.md").read_text() for c in commands):
        return  # slow, and run by the test of the docs
    for folder in ("configs", "sample_models"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    for command in commands:
        result = CliRunner().invoke(main, command)
        assert result.exit_code == 0, result.output
        assert "-o" not in command or Path(command[command.index("-o") + 1]).exists()


def test_the_docs_name_every_key():
    pages = "".join(path.read_text() for path in ROOT.glob("docs/*.md"))
    named = {
        word for code in re.findall(r"`([^`\n]+)`", pages) for word in re.findall(r"\w+", code)
    }
    schema = Config.model_json_schema()
    keys = {key for section in (schema, *schema["$defs"].values()) for key in section["properties"]}
    assert keys - named <= {"operators"}
