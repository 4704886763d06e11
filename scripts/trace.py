import sys
from functools import reduce
from operator import add

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Edits, ReadingTasks, Run, Whole


def trace(
    run: Run,
    /,
    *,
    edits: Edits | None = None,
    task: str | None = None,
    item: Whole | None = None,
    template: str | None = None,
    top: Whole = 5,
    text_tokens: Whole = 12_000,
    reading: ReadingTasks = ReadingTasks(),
) -> Report:
    """Trace an edit to text: the prototypes that it moves, or those behind one item's answer.

    Args:
        edits: the edit to trace
        task: a multiple-choice file
        item: the item in it, counted from 1
        template: the prompt (default: the one that it was fitted with)
        top: how many prototypes
        text_tokens: of ordinary text, to measure on
    """
    from attribution import trace_edit
    from prism import PrismError
    from prism.edits.edit import as_edits
    from prism_scripts.views.edits import trace_view
    from training import read_task

    if not edits:
        raise PrismError("give the edit to trace, with --edit. See: prism trace --help")
    result = trace_edit(
        run,
        reduce(add, as_edits(edits)),
        task=read_task(task, **reading.options()) if task else None,
        item=item,
        template=template,
        top=top,
        text_tokens=text_tokens,
    )
    return Report(result, trace_view(result))


if __name__ == "__main__":
    sys.exit(run_command(trace))
