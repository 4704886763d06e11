import sys
from pathlib import Path

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Edits, Questions, ReadingQuestions, Run, Search, Whole


def audit(
    run: Run,
    /,
    *,
    questions: Questions = Questions(),
    controls: str | None = None,
    by: str = "document",
    top: Whole = 20,
    out: Path | None = None,
    edits: Edits | None = None,
    search: Search = Search(),
    reading: ReadingQuestions = ReadingQuestions(),
) -> Report:
    """Trace many completions from a file, and total them by document or by any field.

    Args:
        controls: a file of ordinary questions (default: held-out text)
        by: passage, document, origin, subfolder, folder, file or a field
        top: how many totals, and results for each question
        out: a new .jsonl or .csv for each question's result
        edits: apply this edit; may be repeated
    """
    from attribution import Attributor
    from prism_scripts.views.sources import audit_view
    from training import read_questions

    asked = questions.read(**reading.options())
    ordinary = read_questions(controls, **reading.options()) if controls else None
    attributor = Attributor.open(run).with_edits(*edits or ())
    result = attributor.audit(
        asked, controls=ordinary, out=out, chat=questions.chat, by=by, top=top, **search.settings()
    )
    return Report(result.to_dict(), audit_view(result.to_dict()))


if __name__ == "__main__":
    sys.exit(run_command(audit))
