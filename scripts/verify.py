import sys

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Run


def verify(run: Run, /) -> Report:
    """Read every file of a run, a corpus or a model. Name each damaged one, and its remedy."""
    import attribution
    from prism_scripts.views.runs import verification_view

    result = attribution.verify(run)
    return Report(result, verification_view(result), status=0 if result["passed"] else 1)


if __name__ == "__main__":
    sys.exit(run_command(verify))
