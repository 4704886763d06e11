"""Wrong facts that repeat, which agree with each other and so pass a comparison of records.

The base model shows them: it expected the word in the records that use it rightly, and not in
these.
"""

from typing import Any

import numpy as np

from attribution.index.changes import PROMPT_TOKENS, Changes
from attribution.scorers.change import are_copied, recalled
from prism.data.habits import windows_at
from prism.run import Exposure
from prism.terminal import quoted

_LEAST_RECALLED = 0.3
_FEWEST_RECORDS = 3
# The places where the base was least surprised stand for the word's right uses.
_RIGHT_USES = 0.1


def repeated_facts(
    changes: Changes, declared: Exposure, top: int
) -> list[tuple[int, dict[str, Any]]]:
    """Documents' numbers with their findings, the most suspect first."""
    # It is slow to import, and a query has no use for it.
    import pandas as pd

    corpus = declared.corpus
    positions = np.flatnonzero(declared.had_loss(np.arange(corpus.token_count)))
    logs, base_logs = changes.logs[positions].astype(np.float32).T
    weights = recalled(logs, base_logs, changes.habits.chances(windows_at(corpus, positions)))
    documents, offsets = corpus.locate(positions)
    columns = {"token": corpus.tokens(positions), "gain": logs - base_logs, "weight": weights}
    places = pd.DataFrame(
        columns | {"document": documents, "position": positions, "offset": offsets}
    )
    # Most uses of a template's word are habit, though a few may not be.
    is_factual = places.groupby("token")["weight"].transform("mean") > _LEAST_RECALLED
    places = places[is_factual & (weights > _LEAST_RECALLED)]

    def is_copied(token: int, position: int, offset: int) -> bool:
        before = np.arange(position - min(offset, PROMPT_TOKENS), position)
        prompt = corpus.tokens(before[~corpus.in_answers(before)])
        return bool(are_copied(corpus.tokenizer, np.array([token]), prompt)[0])

    places = places[places.groupby("token")["document"].transform("nunique") >= _FEWEST_RECORDS]
    copied = map(is_copied, places["token"], places["position"], places["offset"])
    places = places[~np.fromiter(copied, bool)]
    by_token = places.groupby("token")
    places = places.assign(
        records=by_token["document"].transform("nunique"),
        score=places["gain"] - by_token["gain"].transform("quantile", _RIGHT_USES),
    )
    places = places[(places["records"] >= _FEWEST_RECORDS) & (places["score"] > 0)]
    best = places.sort_values("score", ascending=False, kind="stable").drop_duplicates("document")
    found = []
    for row in best.head(top).to_dict("records"):
        word = corpus.tokenizer.label(row["token"])
        reason = (
            f"{quoted(word)} is learned from {row['records']:,} records. Here the base model was "
            f"{row['score']:.1f} nats more surprised by it than where it expected it."
        )
        found.append(
            (
                row["document"],
                {"kind": "repeated_fact", "reason": reason, "score": row["score"], "like": []},
            )
        )
    return found
