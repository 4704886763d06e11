import re
import sys
from pathlib import Path
from typing import Annotated, Any

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Edits, Prompt, Run, Search, Whole, one_of, read_by

_PART = one_of()


def _token_numbers(text: str) -> int | tuple[int, int]:
    if not (match := re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", text.strip())):
        raise ValueError("Give a number, such as 0, or START:END.")
    return int(match[1]) if match[2] is None else (int(match[1]), int(match[2]))


def attribute(
    run: Run,
    /,
    *,
    prompt: Prompt = Prompt(),
    completion: str | None = None,
    span: Annotated[str | None, _PART] = None,
    span_tokens: Annotated[Any, _PART, read_by(_token_numbers, "N[:END]")] = None,
    against: Annotated[str | None, _PART] = None,
    by: str = "passage",
    top: Whole | None = None,
    good: str | None = None,
    per_token: bool = False,
    csv: Path | None = None,
    edits: Edits | None = None,
    search: Search = Search(),
) -> Report:
    """Trace a completion to the training text behind it.

    Args:
        completion: the text after, with its leading space (default: the model's likeliest)
        span: ask only about this part of the completion
        span_tokens: the same, by tokens' numbers from 0
        against: ask why the completion, rather than this one
        by: passage, document, origin, subfolder, folder, file or a field
        top: how many results (default: 5)
        good: a file of prompts with right completions, whose sources are not blamed
        per_token: show each token's scores too
        csv: also write the results to this new file
        edits: apply this edit; may be repeated
    """
    from attribution import Attributor
    from prism.storage.files import check_new
    from prism_scripts.views.sources import attribution_view

    if csv:
        check_new(csv)
    asked = prompt.read()
    attributor = Attributor.open(run).with_edits(*edits or ())
    if good:
        from training import read_questions

        attributor = attributor.sparing(read_questions(good), chat=prompt.chat)
    result = attributor.attribute(
        asked,
        completion,
        chat=prompt.chat,
        span=span if span_tokens is None else span_tokens,
        against=against,
        by=by,
        top=top,
        **search.settings(),
    )
    if csv:
        result.to_csv(csv)
    data = result.to_dict()
    return Report(data, attribution_view(data, per_token=per_token))


if __name__ == "__main__":
    sys.exit(run_command(attribute))
