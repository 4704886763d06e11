from functools import partial

import pytest

from prism.errors import arguments_spelled
from prism_scripts.command import parser, spelled
from prism_scripts.prepare import prepare


@pytest.fixture
def as_flags():
    """Messages name arguments as they do on the command line."""
    with arguments_spelled(partial(spelled, parser(prepare).assemble_argument_collection())):
        yield
