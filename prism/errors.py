"""The errors that are reported as one message, without a traceback."""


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
