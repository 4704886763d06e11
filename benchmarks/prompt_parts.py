"""Does a prediction rest on the parts of the prompt that `explain` names? Delete them together.

The parts are chosen by deleting each alone, so deleting several at once is a test of them.
"""

import argparse
import json
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from xopen import xopen

from prism.lm import LanguageModel, load
from prism.prompt_parts import after_deleting
from prism.query import Query, encode_prompt
from prism.uncertainty import ratio_interval

_DELETED = 3
_WORDS = 24


def by_gradient(lm: LanguageModel, query: Query) -> np.ndarray:
    """The prompt's places, by gradient times input, the largest first."""
    tokens = torch.from_numpy(query.tokens[None, : query.start]).to(lm.model.device)
    inputs = lm.model.get_input_embeddings()(tokens).detach().requires_grad_()
    logits_V = lm.model(inputs_embeds=inputs).logits[0, -1]
    [gradient] = torch.autograd.grad(logits_V.log_softmax(0)[query.targets[0]], inputs)
    return 1 + (gradient * inputs)[0, 1:].sum(-1).argsort(descending=True).cpu().numpy()


def falls(lm: LanguageModel, prompt: str, draw: np.random.Generator) -> dict[str, list[float]]:
    """By each choice: in the likeliest token's log-probability, and in its prototype's weight."""
    [token] = lm.explain(prompt, max_new_tokens=1, from_prompt=True).tokens
    context, leading = encode_prompt(lm.corpus_tokenizer, prompt)[0], token.prototypes[0]
    query = Query.of_tokens(lm.model.readout(), context, [token.token_id])
    places = np.arange(1, query.start)
    orders = {
        "the token's parts": np.array([part.start for part in token.rests_on], int),
        "the prototype's parts": np.array([part.start for part in leading.rests_on], int),
        "the last": places[::-1],
        "gradient times input": by_gradient(lm, query),
        "random": draw.permutation(places),
    }
    deletions = [places[:0], *(order[:_DELETED] for order in orders.values())]
    ids_Tk = torch.tensor([[leading.id]], device=lm.model.device)
    found = after_deleting(lm.model, query, deletions, ids_Tk)
    logs_N, weights_N = found.logs_NT[:, 0], found.weights_NTk[:, 0, 0]
    return {
        name: [logs_N[0] - logs_N[row], 1 - weights_N[row] / weights_N[0]]
        for row, name in enumerate(orders, 1)
    }


def summary(values_Q: np.ndarray, ours_Q: np.ndarray) -> dict[str, Any]:
    lead = ratio_interval(ours_Q - values_Q, np.ones(len(values_Q)))
    return {"fall": float(values_Q.mean()), "our_lead_interval": lead}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run")
    parser.add_argument("--data", required=True, type=Path, help='JSON Lines, each with a "text"')
    parser.add_argument("--prompts", type=int, default=100, help="one from each document")
    arguments = parser.parse_args()
    lm, draw, rows = load(arguments.run), np.random.default_rng(0), []
    with xopen(arguments.data, encoding="utf-8") as lines:
        for line in islice(lines, arguments.prompts):
            words = json.loads(line)["text"].split()
            start = draw.integers(max(1, len(words) - _WORDS))
            rows.append(falls(lm, " ".join(words[start : start + _WORDS]), draw))
    found = {name: np.array([row[name] for row in rows], float).T for name in rows[0]}
    report = {
        measure: {name: summary(one[row], found[ours][row]) for name, one in found.items()}
        for row, (measure, ours) in enumerate(
            [("log-probability", "the token's parts"), ("share of weight", "the prototype's parts")]
        )
    }
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
