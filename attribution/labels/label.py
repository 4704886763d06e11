"""`label`: make the default labels, correct some, or have a language model write them."""

import os
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from attribution.cards import typical_contexts
from attribution.index.search import Index
from attribution.labels.store import BY_USER, BY_WORDS, LONGEST_LABEL, Label, Labels, checked_text
from attribution.labels.writers import Endpoint, LocalModel, NoAnswer
from prism.errors import JobFailed, PrismError, arg
from prism.run import Run
from prism.terminal import log, progress

CATEGORIES = (
    *("grammar", "punctuation", "numbers", "names", "places", "history", "religion", "arts"),
    *("science", "nature", "technology", "society", "everyday life", "other"),
)
_EXAMPLES = 8
_SECONDS_BETWEEN_SAVES = 10
# A filter may refuse a passage now and then, which should cost only that label.
_MOST_FAILURES_IN_A_ROW = 10
_FIELD = re.compile(r"^\W*(label|category)\W*:(.*)$", re.IGNORECASE | re.MULTILINE)


def label(
    run: str | os.PathLike[str],
    *,
    model: str | None = None,
    endpoint: str | None = None,
    prototypes: Iterable[int] | None = None,
    categories: Iterable[str] = CATEGORIES,
    corrections: Mapping[int, Mapping[str, str]] | None = None,
) -> dict[str, Any]:
    """Labels come from distinctive words, unless `model` writes them.

    That is a local instruction model or, with `endpoint`, a name there; **passages of the corpus
    are then sent to it**. It takes the most used first, skips what it or a user has labelled, and
    can be limited to `prototypes`. `corrections` maps ids to a "label", a "category" or both.
    """
    if model is None and (endpoint is not None or prototypes is not None):
        raise PrismError(
            f"{arg('endpoint')} and {arg('prototypes')} need {arg('model')}, which names the "
            f"labeller."
        )
    categories = [checked_text(one, "category") for one in categories]
    home = Run(run)
    index = Index.open(home)
    labels = Labels(home, index)
    if corrections:
        if any(not texts or texts.keys() - {"label", "category"} for texts in corrections.values()):
            raise PrismError('a correction has a "label", a "category" or both, and nothing else.')
        labels.change(corrections, BY_USER)
    unusable = 0
    if model is not None:
        by = f"model: {model}"
        if left := _left_to_label(labels, index, prototypes, by):
            writer = LocalModel(model) if endpoint is None else Endpoint(endpoint, model)
            unusable = _write(labels, index, writer, left, categories, by)
    known = labels.all()
    return {
        "prototypes": len(known),
        "by": dict(Counter(one.by for one in known)),
        "categories": dict(Counter(one.category for one in known).most_common()),
        "unusable_answers": unusable,
    }


def _left_to_label(
    labels: Labels, index: Index, prototypes: Iterable[int] | None, by: str
) -> list[int]:
    if prototypes is None:
        prototypes = np.argsort(-index.sizes_K, kind="stable").tolist()
    wanted = list(dict.fromkeys(prototypes))
    labels.check_ids(wanted)
    known = labels.all()
    # Those that failed before come last, or they would fail in a row and end every later try.
    reached = max((at for at, one in enumerate(wanted) if known[one].by == by), default=0)
    wanted = wanted[reached:] + wanted[:reached]
    return [one for one in wanted if index.sizes_K[one] and known[one].by not in (by, BY_USER)]


def _write(
    labels: Labels,
    index: Index,
    writer: Callable[[str], str],
    left: list[int],
    categories: list[str],
    by: str,
) -> int:
    """Returns the number of prototypes for which it got no usable answer."""
    log.info(f"Asking for {len(left):,} labels.")
    known = labels.all()
    unsaved: dict[int, dict[str, str]] = {}
    saved_at = time.monotonic()
    unusable = failures = 0
    try:
        with progress("Labelling", len(left)) as report:
            for done, prototype in enumerate(left, 1):
                try:
                    text = writer(_prompt(index, prototype, known[prototype], categories))
                    failures = 0
                except NoAnswer as cause:
                    text = ""
                    failures += 1
                    if failures == min(_MOST_FAILURES_IN_A_ROW, len(left)):
                        raise JobFailed(
                            f"the model gave no answer to {failures} request(s) in a row. At the "
                            f"last, {cause}. Check {arg('model')}, or choose others with "
                            f"{arg('prototypes')}."
                        ) from None
                if answer := parse_answer(text, categories):
                    unsaved[prototype] = answer
                else:
                    unusable += 1
                if time.monotonic() - saved_at > _SECONDS_BETWEEN_SAVES:
                    labels.change(unsaved, by)
                    unsaved.clear()
                    saved_at = time.monotonic()
                report(done, f"{done:,} prototypes")
    finally:
        labels.change(unsaved, by)
    return unusable


def _prompt(index: Index, prototype: int, known: Label, categories: list[str]) -> str:
    lines = []
    for context in typical_contexts(index, prototype, _EXAMPLES):
        start, end = context.marks[0]
        text = context.text
        lines.append("- " + " ".join(f"{text[:start]}[[{text[start:end]}]]{text[end:]}".split()))
    words = f"Typical marked words: {known.label}\n" if known.by == BY_WORDS else ""
    return (
        "One feature of a language model is active at the [[marked]] word in each passage.\n\n"
        + "\n".join(lines)
        + f"\n\n{words}What do the marked words have in common? Answer in exactly two lines:\n"
        f"Label: two to five words\nCategory: one of {', '.join(categories)}"
    )


def parse_answer(answer: str, categories: list[str]) -> dict[str, str]:
    """A category outside the list is left out, so that a category stays a group."""
    # Some templates open the thought in the prompt, and some models never close it.
    answer = answer.rpartition("</think>")[2].partition("<think>")[0]
    fields = {name.lower(): _bare(text) for name, text in _FIELD.findall(answer)}
    text = fields.get("label") or _bare(answer.strip().partition("\n")[0])
    repeats_question = text.lower().startswith(("category", "label", "two to five", "the marked"))
    if repeats_question or not 0 < len(text) <= LONGEST_LABEL:
        return {}
    known = {category.casefold(): category for category in categories}
    category = known.get(fields.get("category", "").casefold())
    return {"label": text} | ({"category": category} if category else {})


def _bare(text: str) -> str:
    return " ".join(text.split()).strip(' *"`.')
