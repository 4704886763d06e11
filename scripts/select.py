import sys
from pathlib import Path

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Data, Method, Number, Questions, Reading, Run, Whole


def select(
    run: Run,
    /,
    *,
    questions: Questions = Questions(),
    out: Path,
    top: Number | None = None,
    good: str | None = None,
    drop: bool = False,
    method: Method | None = None,
    max_new_tokens: Whole | None = None,
    data: Data | None = None,
    reading: Reading = Reading(),
) -> Report:
    """Keep or drop the records behind some questions, and write them as they were given.

    With --data it ranks other text, to choose what to train on next.

    Args:
        top: how many records to choose, such as 50 or 5% (default: those to blame)
        good: a file of right answers, as --questions, whose sources are spared
        out: a new .jsonl file
        drop: write all but those
        method: how sources are scored (default: what suits the run)
        max_new_tokens: of a completion that is left to the model (default: 8, or 64 in a chat)
    """
    from attribution.cleaning import selection
    from prism_scripts.views.sources import selection_view
    from training import read_questions
    from training.data.preparing.prepare import flagged_corpus

    asked = questions.read()
    # Before --data is prepared, which may take long.
    selection.check_out(out)
    selection.check_top(top, good is not None, bool(data))
    with flagged_corpus(run, data, reading.options()) as corpus:
        result = selection.select(
            run,
            asked,
            out,
            data=corpus,
            top=top,
            good=read_questions(good) if good else None,
            drop=drop,
            chat=questions.chat,
            max_new_tokens=max_new_tokens,
            method=method,
        )
    return Report(result, selection_view(result))


if __name__ == "__main__":
    sys.exit(run_command(select))
