import pytest

from prism.console.flags import Parser
from prism.errors import arguments_spelled


@pytest.fixture
def as_flags():
    """Messages name arguments as they do on the command line."""
    with arguments_spelled(Parser("prepare", None).spell):
        yield
