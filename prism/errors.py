"""The errors that are reported as one message, without a traceback.

The library names an argument once, through `arg`, and each caller reads it in its own terms: as a
parameter in Python, a flag on the command line, or a field in the explorer.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

Spelling = Callable[[str, object], str]


class PrismError(Exception):
    """Bad input. The message names the place, the cause and the remedy."""

    exit_status = 2


class JobFailed(PrismError):
    """The input was fine, but the job could not go on: a full disk, a diverged loss."""

    exit_status = 1


class Interrupted(PrismError):
    """The job was asked to stop, and saved its work first."""

    exit_status = 143


def first_line(error: BaseException) -> str:
    """A library's complaint, short enough to quote inside one of our messages."""
    lines = str(error).strip().splitlines()
    return lines[0][:200].rstrip(".") if lines else type(error).__name__


def _as_parameter(name: str, value: object) -> str:
    return f"`{name}`" if value is None else f"`{name}={value!r}`"


_spelling: ContextVar[Spelling] = ContextVar("spelling", default=_as_parameter)


def arg(name: str, value: object = None) -> str:
    """A Python parameter's name, and perhaps a value for it, as the caller would write them.

    Call it where the message is made, not at import: the caller is not known before.
    """
    return _spelling.get()(name, value)


@contextmanager
def arguments_spelled(spelling: Spelling) -> Iterator[None]:
    token = _spelling.set(spelling)
    try:
        yield
    finally:
        _spelling.reset(token)
