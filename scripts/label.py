import sys
from collections import defaultdict
from typing import Annotated, Any

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Ids, Run, each_read_by, given, prototype_ids


def _correction(text: str) -> dict[int, str]:
    ids, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f'"{text}" names no prototype. Give IDS=TEXT, such as 12,340=rivers.')
    return dict.fromkeys(prototype_ids(ids), value)


_Corrections = Annotated[list[Any], each_read_by(_correction, "IDS=TEXT")]


def label(
    run: Run,
    /,
    *,
    model: str | None = None,
    endpoint: str | None = None,
    prototypes: Ids | None = None,
    categories: str | None = None,
    set_label: _Corrections | None = None,
    set_category: _Corrections | None = None,
) -> Report:
    """Label every prototype and sort it into a category: by its words, by a model, or by hand.

    Args:
        model: an instruction model, local or at --endpoint
        endpoint: the URL of an OpenAI-compatible API; passages are sent to it
        prototypes: have the model label only these
        categories: names for the model to choose from, with commas between
        set_label: correct a label; may be repeated
        set_category: move prototypes to a category; may be repeated
    """
    import attribution
    from prism_scripts.views.sources import labels_view

    corrections: dict[int, dict[str, str]] = defaultdict(dict)
    for key, flags in (("label", set_label), ("category", set_category)):
        for correction in flags or ():
            for prototype, text in correction.items():
                corrections[prototype][key] = text
    names = [name.strip() for name in categories.split(",") if name.strip()] if categories else None
    summary = attribution.label(
        run,
        model=model,
        endpoint=endpoint,
        prototypes=prototypes,
        corrections=corrections,
        **given(categories=names),
    )
    return Report(summary, labels_view(summary))


if __name__ == "__main__":
    sys.exit(run_command(label))
