import sys
from pathlib import Path
from typing import Annotated

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Data, Edits, Number, Parameter, Reading, Run, Several, given


def evaluate(
    run: Run,
    other: Path | None = None,
    /,
    *,
    data: Data | None = None,
    tasks: Annotated[Several | None, Parameter(name="--task")] = None,
    tokens: Number | None = None,
    context: Number | None = None,
    template: str | None = None,
    labels: str | None = None,
    edits: Edits | None = None,
    reading: Reading = Reading(),
) -> Report:
    r"""Measure a run's loss, faithfulness and task accuracy, or compare two runs.

    Args:
        other: a second run to compare it with
        tasks: multiple-choice files
        tokens: the most tokens of text to read (default: 100k, or 10k with only tasks)
        context: the tokens in a sequence (default: as the run was trained)
        template: a task's prompt (default: "Question: {context}\nAnswer:")
        labels: a task's labels: index, from-1, letter or text (default: detected)
        edits: apply this edit; may be repeated
    """
    import training
    from prism_scripts.views.runs import evaluation_view
    from training.data.readers.origins import named_paths

    result = training.evaluate(
        run,
        data=named_paths(data) if data else None,
        tasks=tasks or [],
        against=other,
        edits=edits or [],
        all_ranks=True,
        **given(tokens=tokens, context=context, template=template, labels=labels),
        **reading.options(),
    )
    return Report(result, evaluation_view(result))


if __name__ == "__main__":
    sys.exit(run_command(evaluate))
