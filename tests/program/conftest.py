import shutil
from contextlib import chdir

import pytest

import quantcli
from tests.program.apps import PIPELINE, app, pipeline_models, record


@pytest.fixture(scope="session")
def recorded(tmp_path_factory):
    """A folder with the pipeline, its recording `rec` and the result `small`; and the report."""
    with chdir(folder := tmp_path_factory.mktemp("program")):
        pipeline_models()
        assert record([*app(PIPELINE), "0", "96"]).returncode == 0
        return folder, quantcli.calibrate("rec", None, "small").report


@pytest.fixture
def pipeline(recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(recorded[0], tmp_path / "dépôt 1"))
