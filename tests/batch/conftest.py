import pytest

from tests.batch.project import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path / "dépôt 1")
