import pytest

from tests import memory_world


@pytest.fixture(scope="session")
def folder(shared):
    return shared("memory", memory_world.build)


@pytest.fixture(scope="session")
def run(folder):
    return folder / "run"


@pytest.fixture(scope="session")
def plain(folder):
    return memory_world.Plain(folder / "source", folder / "run")
