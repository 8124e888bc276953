import tomllib
from pathlib import Path

import pytest

from quantcli.api import opening
from quantcli.runtime.session import Session
from quantcli.system.errors import ConfigError
from tests.quantize.runs import calibrated, mixed_net

ROOT = Path(__file__).parents[2]


def test_a_provider_that_runs_no_node_is_an_error(tmp_path, monkeypatch):
    """onnxruntime's Azure provider is always listed, and runs no operator."""
    monkeypatch.setattr(opening, "provider_named", lambda *_: "AzureExecutionProvider")
    with pytest.raises(ConfigError, match="runs none of the model's nodes"):
        calibrated(mixed_net(), tmp_path, effort="fast")
    assert not (tmp_path / "out.onnx").exists()
    placement = {"AzureExecutionProvider": 3, "CPUExecutionProvider": 1}
    monkeypatch.setattr(Session, "placement", lambda _: placement)
    assert calibrated(mixed_net(), tmp_path / "b", effort="fast").report.placement == placement


def test_a_provider_that_does_not_start_is_refused_before_the_model_is_read(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise RuntimeError("no backend path")

    monkeypatch.setattr(opening, "provider_named", lambda *_: "AzureExecutionProvider")
    monkeypatch.setattr("onnxruntime.InferenceSession", refuse)
    monkeypatch.setattr(opening, "open_model", lambda *_: pytest.fail("the model was read"))
    with pytest.raises(ConfigError, match=r"does not start: no backend path.*--provider-option"):
        calibrated(mixed_net(), tmp_path, effort="fast")


def test_a_provider_that_gives_way_to_the_cpu_is_the_same_error(tmp_path, monkeypatch):
    monkeypatch.setattr(opening, "provider_named", lambda *_: "AzureExecutionProvider")
    monkeypatch.setattr("onnxruntime.InferenceSession.get_providers", lambda _: [opening.CPU])
    with pytest.raises(ConfigError, match="does not start: it fell back to the CPU"):
        calibrated(mixed_net(), tmp_path, effort="fast")


def test_a_file_that_is_no_plugin_and_options_for_the_cpu_are_refused(tmp_path):
    source = mixed_net().save(tmp_path)
    with pytest.raises(ConfigError, match="is no provider"):
        calibrated(source, tmp_path, provider="mine", provider_library=source)
    with pytest.raises(ConfigError, match="no effect on the CPU"):
        calibrated(source, tmp_path, provider_options={"device_id": 0})


def test_the_list_for_other_builds_of_onnxruntime_is_complete():
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    listed = (ROOT / "requirements/without-onnxruntime.txt").read_text().splitlines()[1:]
    assert listed == [name for name in wanted if not name.startswith("onnxruntime")]
