"""`prove`: train the run again without a result's top sources, and ask it once more."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from attribution.attributor import Attributor
from prism import limits
from prism.compute.runtime import Runtime
from prism.data.corpus import Corpus
from prism.data.sequences import PositionSet
from prism.data.tokenizer import Tokenizer
from prism.errors import PrismError, arg
from prism.inference.query import Messages, Prompt, Query, as_prompt, encode_query, without_answer
from prism.inference.reading import states_of
from prism.model.modeling import PrismForCausalLM
from prism.run import Exposure, Run
from prism.terminal import duration_text, log

Replay = Callable[[PositionSet, Runtime], PrismForCausalLM]
_MOST_DRAWS = 100
# A repeat that is further than this from the run, in nats a token, is worth a note.
_DRIFT = 0.05


def prove(
    run: str | os.PathLike[str],
    replay: Replay,
    prompt: str | Messages,
    completion: str | None = None,
    *,
    chat: bool = False,
    top: int = 5,
    draws: int = 2,
    method: str | None = None,
    seed: int = 0,
    dry_run: bool = False,
    all_ranks: bool = False,
) -> dict[str, Any]:
    """Retrain without the `top` documents behind a completion, and without as many random ones.

    `replay` comes from `training.replayer`. There are `draws` sets of random documents, and one
    retraining on everything, from which each `rise` in loss is measured. Only the text that this
    run itself trained on can be left out. `dry_run` only gives the sources and the cost.
    """
    limits.check_count("top", top, limits.RESULTS)
    limits.check_count("draws", draws, _MOST_DRAWS)
    if seed < 0:
        raise PrismError(f"{arg('seed')} is {seed}. Give 0 or more.")
    home = Run(run)
    result = home.finished_manifest()["result"]
    runtime = Runtime.start("fp32", all_ranks)
    attributor = Attributor.open(run, device=str(runtime.device))
    lm = attributor.lm
    asked = as_prompt(prompt, chat)
    query = encode_query(lm.model, lm.corpus_tokenizer, asked, completion)
    own = home.exposures()[-1]
    hashes, notes = runtime.leader(lambda: _sources(attributor, query, own, top, method))
    sets = _left_out(own, hashes, draws, seed)
    tokens = len(sets) * result["tokens"]
    if speed := result.get("tokens_per_second"):
        log.info(
            f"This takes {len(sets)} retrainings: about {duration_text(tokens / speed)} at the "
            "speed at which the run trained."
        )
    found = {
        "prompt": query.prompt,
        "completion": query.completion,
        "sources": _ids(own.corpus, sets[1]),
        "retrainings": len(sets),
        "training_tokens": tokens,
        "notes": notes,
    }
    if dry_run:
        return found

    def outcome(model: PrismForCausalLM) -> dict[str, Any]:
        return _outcome(model, lm.corpus_tokenizer, query, asked)

    def outcomes(some: Sequence[np.ndarray]) -> list[dict[str, Any]]:
        spans = (np.reshape([*map(own.corpus.document_span, one)], (-1, 2)).T for one in some)
        return [outcome(replay(PositionSet.of(*span), runtime.alone())) for span in spans]

    kinds = ["nothing", "sources", *["random"] * draws]
    as_run = outcome(lm.model)
    trials: list[dict[str, Any]] = [
        {"without": kind, "documents": _ids(own.corpus, documents)} | measured
        for kind, documents, measured in zip(kinds, sets, runtime.map(outcomes, sets), strict=True)
    ]
    again, without, *others = (trial["loss"] for trial in trials)
    if abs(again - as_run["loss"]) > _DRIFT:
        notes.append(
            "Training again on everything did not give the run's own model, as on other hardware "
            "or with dropout. A smaller change than that difference may be chance."
        )
    rises = {"rise": without - again, "random_rise": max(others) - again}
    return found | as_run | rises | {"trials": trials}


def _sources(
    attributor: Attributor, query: Query, own: Exposure, top: int, method: str | None
) -> tuple[np.ndarray, list[str]]:
    """The hashes of the best documents that the run itself trained on, and any notes."""
    aggregator = attributor.aggregator("document", top, method)
    [(_, scores)] = aggregator.scorer([query], aggregator.scope)
    totals = aggregator.totals(scores, trained=True)
    ranked = totals.keys[totals.best(1, len(totals.keys))]
    is_own = np.isin(ranked, np.concatenate(list(own.text_hashes())))
    if not is_own.any():
        raise PrismError("this completion has no source in the run's own text. Ask about another.")
    notes = []
    if earlier := np.count_nonzero(~is_own[:top]):
        notes.append(f"{earlier} of the top sources are an earlier run's, and were not left out.")
    return ranked[is_own][:top], notes


def _left_out(own: Exposure, hashes: np.ndarray, draws: int, seed: int) -> list[np.ndarray]:
    """The documents of each retraining: none, the sources with their copies, and random ones."""
    shards = list(own.corpus.hashes_and_edges())
    read = own.positions()
    theirs = np.concatenate([some for some, _ in shards])
    is_read = np.concatenate([read.touches(edges[:-1], edges[1:]) for _, edges in shards])
    is_source = np.isin(theirs, hashes)
    others = np.flatnonzero(is_read & ~is_source)
    sources = np.flatnonzero(is_source)
    sources = sources[np.argsort((theirs[sources, None] == hashes).argmax(1), kind="stable")]
    if len(others) < len(sources):
        raise PrismError("the sources are more than half of the documents. Ask for fewer.")
    draw = np.random.default_rng(seed)
    return [sources[:0], sources, *(draw.choice(others, len(sources), False) for _ in range(draws))]


def _ids(corpus: Corpus, documents: np.ndarray) -> list[str]:
    return [corpus.document(number).id for number in documents.tolist()]


@torch.no_grad()
def _outcome(
    model: PrismForCausalLM, tokenizer: Tokenizer, query: Query, prompt: Prompt
) -> dict[str, Any]:
    """The completion's loss, and the model's likeliest answer of a like length."""
    [states_TD] = states_of(model, [query])
    targets_T = torch.from_numpy(query.targets).to(states_TD.device)
    loss = -model.readout().log_probabilities(states_TD, targets_T).mean()
    count = len(targets_T) + (8 if isinstance(prompt, str) else 32)
    written = encode_query(model, tokenizer, without_answer(prompt), max_new_tokens=count)
    return {"loss": float(loss), "answer": written.completion}
