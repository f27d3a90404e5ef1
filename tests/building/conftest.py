import shutil

import pytest

from .projects import BOTH, Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("built"))
    project.run(BOTH, "--development")
    return project


@pytest.fixture
def warm(project, built):
    """A project in another folder, with a copy of `built`'s cache."""
    shutil.copytree(built.cache, project.cache)
    return project
