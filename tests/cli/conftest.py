import shutil

import pytest

from tests.peers import small_classifier


@pytest.fixture(scope="session")
def classifier(tmp_path_factory):
    folder = tmp_path_factory.mktemp("classifier")
    small_classifier().save(folder)
    return folder


@pytest.fixture
def here(classifier, tmp_path, monkeypatch):
    """The current folder, which has model.onnx, calib/ and eval/ of its own."""
    folder = shutil.copytree(classifier, tmp_path / "dépôt 1")
    monkeypatch.chdir(folder)
    return folder
