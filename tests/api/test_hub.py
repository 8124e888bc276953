"""`hf://`, with a folder standing in for the Hub."""

import shutil
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import onnx
import pytest

import quantcli
from quantcli.model.layout import chosen_graphs
from quantcli.system.errors import ModelError, QuantcliError
from tests.peers import small_classifier

NAME = "hf://owner/name"


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    hub, cache, names = tmp_path / "hub", tmp_path / "cache", []
    (hub / "onnx").mkdir(parents=True)
    model = onnx.load(small_classifier().save(tmp_path))
    onnx.save(model, hub / "onnx/model.onnx", save_as_external_data=True, location="weights.bin")
    for name in ("onnx/model_q4.onnx", "onnx/model_q4.onnx_data", "model.safetensors", "README.md"):
        (hub / name).write_text("not needed")
    (hub / "config.json").write_text('{"auto_map": {"AutoModel": "own.Model"}}')
    (hub / "own.py").write_text("from .more import x")
    (hub / "more.py").write_text("x = 1")

    def model_info(repository, revision):
        if repository != "owner/name":
            error = OSError("no route to the Hub\nand more")
            error.response = SimpleNamespace(status_code=404) if "typo" in repository else None
            raise error
        files = (x.relative_to(hub).as_posix() for x in hub.rglob("*.*"))
        return SimpleNamespace(siblings=[SimpleNamespace(rfilename=name) for name in files])

    def download(repository, name, revision):
        names.append(name)
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(hub / name, cache / name)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    return names


def test_only_the_needed_files_are_fetched_and_the_report_keeps_the_name(fetched, tmp_path):
    report = quantcli.calibrate(Path(NAME), "calib", "out", effort="fast").report
    needed = ["config.json", "more.py", "onnx/model.onnx", "onnx/weights.bin", "own.py"]
    assert report.passed and sorted(fetched) == needed and Path("out/more.py").exists()
    assert report.reference.path == f"{NAME}/onnx/model.onnx"
    assert str(tmp_path) not in report.model_dump_json()


@pytest.mark.parametrize(
    ("name", "error", "message"),
    [
        ("owner/name", ModelError, f"write {NAME}"),
        ("hf://name", ModelError, "names no model"),
        ("hf://owner/typo", ModelError, "status 404"),
        ("hf://owner/far", QuantcliError, "no route to the Hub. Check the network"),
    ],
)
def test_a_model_that_cannot_be_fetched_gets_its_reason(fetched, name, error, message):
    with pytest.raises(error, match=message):
        quantcli.fuse(name, "o.onnx")
    assert not fetched


@pytest.mark.parametrize(
    ("names", "taken"),
    [
        ("onnx/model onnx/model_q4f16 onnx/model_O3 onnx/model_quint8_avx2", "onnx/model"),
        ("voice voice.int8", "voice"),
        ("model_fp16", "model_fp16"),
        ("model model_large", None),
        ("model_fp16 model_q4", None),
        ("model onnx/model_q4", None),
    ],
)
def test_the_plain_graph_is_taken_only_among_its_own_variants(names, taken):
    files = [Path(f"{name}.onnx") for name in names.split()]
    if taken:
        assert list(chosen_graphs("folder", files, (), False).values()) == [Path(f"{taken}.onnx")]
    else:
        with pytest.raises(ModelError, match="--graph"):
            chosen_graphs("folder", files, (), False)
