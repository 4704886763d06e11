import sys
from pathlib import Path
from typing import Annotated

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Pairs, Run, by_field, one_of

_RECORDS = one_of(least=1)


def forget(
    run: Run,
    /,
    *,
    where: Annotated[Pairs | None, _RECORDS] = None,
    sources: Annotated[Path | None, _RECORDS] = None,
    out: Path,
    exact: bool = False,
    parent: Path | None = None,
) -> Report:
    """Write a new run without some records, and print a receipt. RUN is not changed.

    Args:
        where: the records with this value; may be repeated
        sources: or: those blamed in a file that prism attribute --json wrote
        out: a new folder
        exact: train a memory again, in place of a short refit
        parent: for a run with no memory: its parent, if that has moved
    """
    import training
    from prism_scripts.views.runs import receipt_view

    result = training.forget(
        run, out, where=by_field(where), sources=sources, exact=exact, parent=parent
    )
    return Report(result, receipt_view(result["receipt"]))


if __name__ == "__main__":
    sys.exit(run_command(forget))
