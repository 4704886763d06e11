"""What the bound on a query's work loses, against reading everything."""

from collections import Counter

import numpy as np
import torch

from attribution.index.geometry import floored_errors
from attribution.index.profiles import PASSAGE_TOKENS
from attribution.index.search import Index
from attribution.scorers import Scorer
from attribution.scorers.influence import WINDOW, NgramOverlap, kernel, probes_of
from attribution.scorers.scores import Scope, Scores
from prism.query import Query
from prism.runtime import Runtime
from prism.states import states_at

_TOP = 10
_RESCORED_PASSAGES = 40
_VERBATIM_TOKENS = 24


def _best_passages(scores: Scores, top: int) -> list[int]:
    """By their first positions."""
    totals = np.bincount(scores.positions - scores.offsets % PASSAGE_TOKENS, scores.values, top + 1)
    best = np.argpartition(-totals, top)[:top]
    return best[np.argsort(-totals[best])].tolist()


@torch.no_grad()
def _rescored(index: Index, query: Query, passages: list[int]) -> list[int]:
    """The best of these passages by the formula itself, on states computed anew in fp32."""
    [segment], model, weights = index.segments, index.lm.model, index.weights
    corpus, (probes, probe_errors) = segment.corpus, probes_of(index, query, Scope())
    positions = np.unique(np.add.outer(passages, np.arange(PASSAGE_TOKENS)))
    positions = positions[positions < corpus.token_count]
    offsets, tokens = corpus.locate(positions)[1], corpus.tokens(positions)
    states_ND = states_at(model.states, segment.part.sequences, positions, Runtime(model.device))
    logs_N = index.readout.log_probabilities(states_ND, torch.from_numpy(tokens))
    entry, probe = np.nonzero(tokens[:, None] == probes.tokens)
    columns, errors = probes.rows[probe], probe_errors[probe]
    overlap = NgramOverlap(query, weights.rarity_V, index.tokenizer.separator)
    windows = corpus.tokens_before(positions, offsets, WINDOW)[entry]
    directions_NE, directions_TE = (
        index.whitening.directions(states).numpy() for states in (states_ND, query.states_TD)
    )
    bracket = kernel(
        weights.output_V[tokens[entry]],
        errors,
        weights.reach_V[tokens[entry]],
        (directions_NE[entry] * directions_TE[columns]).sum(1),
        overlap.overlaps(columns, windows),
        weights.input_V[windows[:, -1]] * (windows[:, -1] == overlap.windows_TW[columns, -1]),
    )
    scores = errors * floored_errors(logs_N.exp()).numpy()[entry] * bracket
    totals: Counter[int] = Counter()
    starts = (positions - offsets % PASSAGE_TOKENS)[entry].tolist()
    for start, score in zip(starts, scores, strict=True):
        totals[start] += score
    return sorted(passages, key=lambda start: -totals[start])[:_TOP]


def best_passages(index: Index, queries: list[Query], scope: Scope) -> list[dict[str, list[int]]]:
    """For each query, the best ten by each method. `profile` is `influence` and a bonus.

    Exact scoring reads every entry, then rescores the best forty with states computed anew.
    """
    scorer, found = Scorer("profile", index), []
    for asked in queries:
        [(query, scores)] = scorer([asked], scope)
        rough = _best_passages(scores.take(~scores.is_whole), _RESCORED_PASSAGES)
        exact = _rescored(index, query, rough) if scope.is_exhaustive else rough[:_TOP]
        best = _best_passages(scores, _TOP)
        found.append({"profile": best, "influence": rough[:_TOP], "influence_of_exact": exact})
    return found


def recall(
    index: Index, queries: list[Query], truth: list[dict[str, list[int]]] | None = None
) -> dict[str, float]:
    """By default, the `truth` is from reading all of this index."""
    truth = truth or best_passages(index, queries, Scope(np.inf))
    pairs = list(zip(best_passages(index, queries, Scope()), truth, strict=True))
    return {
        name: float(np.mean([np.isin(best[name], ours[name]) for ours, best in pairs]))
        for name in truth[0]
    }


def verbatim_recall(index: Index, count: int) -> float:
    """How often a span of the indexed text is flagged at its own place."""
    corpus, separator, found = index.segments[0].corpus, index.tokenizer.separator, []
    scorer = Scorer("profile", index)
    for start in (
        np.linspace(0, index.segments[0].part.positions.size - 99, count).astype(int).tolist()
    ):
        span = corpus.tokens(start + np.arange(_VERBATIM_TOKENS)).tolist()
        if separator not in span:
            query = Query.of_tokens(index.readout, [separator, span[0]], span[1:])
            [(_, scores)] = scorer([query], Scope())
            found.append(any(match.position == start for match in scores.matches))
    return float(np.mean(found))
