"""Whether a label names its prototype: given it alone, a model picks a context from among five.

The contexts are from text that the labels were not made of. One is nearest to the prototype, and
the rest to others. The judge is a sentence encoder, which weighs a context and its last word alike.
The control is a bank of states drawn at random from the indexed text, routed and labelled in the
same way. `told` is the judge's own ceiling: there, the label is the context's last word among two
others.
"""

import argparse
import json
import re
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from attribution.aggregate import excerpt
from attribution.index.build import passing_index, whole_text
from attribution.index.search import Index
from attribution.labels.words import described
from benchmarks.encoder import MINILM, encoded
from prism.data.corpus import Corpus
from prism.lm import load
from prism.run import Run
from prism.runtime import Runtime
from prism.states import States, in_order, pass_over, spread_sequences, states_at
from prism.uncertainty import wilson
from training.preparing.prepare import corpus_for_run

_CHOICES, _CHARACTERS, _HELD_OUT_TOKENS = 5, 70, 16_384


def with_random_bank(run: Run, index: Index, folder: Path, runtime: Runtime) -> Index:
    lm, part, size = load(run.path), index.basis[0].part, len(index.sizes_K)
    ranks = np.random.default_rng(0).choice(part.positions.size, size, size > part.positions.size)
    drawn_KD = states_at(lm.model.states, part.sequences, part.positions.at(ranks), runtime)
    lm.model.set_bank(replace(index.bank, prototypes_KD=drawn_KD - index.bank.centre_D))
    return passing_index(lm, part, folder, runtime, like=index)


def context_at(corpus: Corpus, position: int) -> str:
    """Up to the end of the word that came next."""
    [number], _ = corpus.locate(np.array([position]))
    shown = excerpt(corpus, int(number), np.array([position]))[1]
    text, [(start, end)] = shown["text"], shown["marks"]
    while text[end - 1 : end].isalnum() and text[end : end + 1].isalnum():
        end += 1
    return " ".join(text[max(0, start - _CHARACTERS) : end].split())


def named(
    index: Index, labels: list[str], corpus: Corpus, held: States, judge: str, count: int
) -> dict[str, Any]:
    """Over prototypes drawn evenly from those that are nearest to any of the held-out tokens."""
    draw, homes_T = np.random.default_rng(0), index.bank.nearest(held.states_TD).cpu().numpy()
    chosen = draw.permutation(np.unique(homes_T))[:count].tolist()
    places = (int(draw.choice(held.positions_T[homes_T == one])) for one in chosen)
    contexts, size = [context_at(corpus, place) for place in places], len(chosen)
    words = [(re.findall(r"\w+|\S", context) or [""])[-1] for context in contexts]
    told = [" · ".join(words[(n + shift) % size] for shift in (-1, 0, -2)) for n in range(size)]
    texts = [*contexts, *words, *(labels[one] for one in chosen), *told]
    contexts_NE, words_NE, *labelled = encoded(judge, texts).reshape(4, size, -1)
    offered_NCE = (contexts_NE + words_NE)[(np.arange(size)[:, None] + np.arange(_CHOICES)) % size]
    scores = (np.einsum("ne,nce->nc", labels_NE, offered_NCE) for labels_NE in labelled)
    right, ceiling = (int((one[:, 0] > one[:, 1:].max(1)).sum()) for one in scores)
    return {
        "picked": right / size,
        "interval": wilson(right, size),
        "told": ceiling / size,
        "cards": len(chosen),
        "empty": float((index.sizes_K == 0).mean()),
        "repeated_labels": 1 - len(set(labels)) / len(labels),
        "examples": [labels[one] for one in chosen[:20]],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("run", help="a run with an index")
    add("--data", required=True, help="text or conversations that are not in the index")
    add("--judge", default=MINILM)
    add("--cards", type=int, default=400)
    arguments = parser.parse_args()
    run, judge = Run(arguments.run), arguments.judge
    index, runtime = Index.open(run), Runtime.start(run.precision(), all_ranks=False)
    with tempfile.TemporaryDirectory() as folder:
        corpus = corpus_for_run(run, arguments.data, {}, Path(folder) / "text")
        sequences = whole_text(run, index.lm, corpus)
        numbers = spread_sequences(sequences, _HELD_OUT_TOKENS)
        held = in_order(pass_over(index.lm.model.states, sequences, numbers, runtime))
        is_word_T = (held.targets_T != index.tokenizer.separator).cpu().numpy()
        held = held.where(corpus.in_answers(held.positions_T) & is_word_T)
        banks = {"bank": index, "random_bank": with_random_bank(run, index, Path(folder), runtime)}
        results = {
            name: named(one, described(one)[0], corpus, held, judge, arguments.cards)
            for name, one in banks.items()
        }
    print(json.dumps({"chance": 1 / _CHOICES} | results, indent=1, ensure_ascii=False))


if __name__ == "__main__":
    main()
