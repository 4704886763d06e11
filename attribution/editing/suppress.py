"""`suppress`: find a behaviour's prototypes, repel states from them, and report what that does."""

import math
import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from typing import Any

import numpy as np
import torch

from attribution.cards import make_card
from attribution.editing import behaviours
from attribution.editing.paired_samples import paired_samples
from attribution.editing.sample_text import (
    TEXT_TOKENS,
    Answer,
    SampleText,
    check_damage,
    check_tokens,
    dealt,
    ordinary_sequences,
    text_sequences,
)
from attribution.index.search import Index
from attribution.labels.store import Labels
from attribution.results import FoundEdit
from prism import limits
from prism.edits.edit import Edit
from prism.edits.editor import Editor
from prism.edits.operations import NARROWEST_RAMP, Repel
from prism.errors import PrismError, arg
from prism.explain import signature_tokens
from prism.head.bank import Bank
from prism.lm import LanguageModel, load
from prism.readout import Readout
from prism.run import Run

MOST_DAMAGE = 0.003
_LEAST_SELECTIVITY = 3
_SHARE_OF_BANK = 0.015
_FEWEST_CHOSEN = 8
# It acts on the nearest 5% of ordinary text's tokens, and in full on the nearest 0.7%.
_RAMP_QUANTILES = (0.95, 0.993)
_MOST_STRENGTH = 4.0
_BISECTIONS = 8


def suppress(
    run: str | os.PathLike[str],
    *,
    like: Iterable[Any] | None = None,
    unlike: Iterable[Any] | None = None,
    chat: bool = False,
    keywords: str | None = None,
    where: Mapping[str, Any] | None = None,
    prototypes: Iterable[int] | None = None,
    category: str | None = None,
    strike: Iterable[int] = (),
    top: int | None = None,
    most_damage: float = MOST_DAMAGE,
    strength: float | None = None,
    samples: int = 32,
    text_tokens: int = TEXT_TOKENS,
    seed: int = 0,
) -> FoundEdit:
    """Describe the behaviour by `like` (texts), `keywords`, `where`, `prototypes` or `category`.

    `unlike` is ordinary text, by default from the run's corpus. `top` prototypes are chosen, by
    default 1.5% of the bank, less those in `strike`. Unless given, the strength is the greatest at
    which the loss on ordinary text rises by at most the share `most_damage`.

    `like` and `unlike` may hold conversations, whose last answers count. The model answers one that
    ends with a user's turn. With `chat`, each text is such a turn.
    """
    if sum(one is not None for one in (like, keywords, where, prototypes, category)) != 1:
        raise PrismError(
            f"give exactly one of {arg('like')}, {arg('keywords')}, {arg('where')}, "
            f"{arg('prototypes')}, {arg('category')}."
        )
    _check(top, most_damage, strength, samples, seed, text_tokens)
    home = Run(run)
    if chat and like is None and unlike is None:
        raise PrismError(f"{arg('chat', True)} says how to read {arg('like')}. Give that too.")
    if not home.record()["corpus"] and unlike is None:
        raise PrismError(f"{run} is a model alone, with no ordinary text. Give {arg('unlike')}.")
    lm, started = load(run), time.perf_counter()
    bank, needs_index = lm.model.frozen_bank(), like is None and prototypes is None
    index = Index.of(home, lm) if needs_index or home.index_path.exists() else None
    if index and category is not None:
        prototypes = Labels(home, index).in_category(category)
    if like is not None:
        behaviour = behaviours.Behaviour(
            [], _given_sequences(lm, like, "like", 2 * text_tokens, chat)
        )
    elif prototypes is not None:
        behaviour = behaviours.from_prototypes(
            index, Edit.scale(lm, prototypes, 0).prototypes, text_tokens
        )
    elif index and keywords is not None:
        behaviour = behaviours.from_keywords(index, keywords, text_tokens)
    elif index and where is not None:
        behaviour = behaviours.from_documents(index, where, text_tokens)
    if unlike is None:
        sequences = ordinary_sequences(home, lm, 2 * text_tokens, behaviour.passes)
    else:
        sequences = _given_sequences(lm, unlike, "unlike", 2 * text_tokens, chat)
    choosing = SampleText.read(lm, sequences[: len(sequences) // 2], "ordinary text")
    ranked, ordinary_RK, shown = behaviour.ranked, choosing.usage(bank), None
    if like is not None:
        examples, shown = SampleText.read(lm, behaviour.sequences, "the behaviour").split()
        ranked = behaviours.from_usage(
            examples.usage(bank), ordinary_RK, (len(examples.owners_T), len(choosing.owners_T))
        )
    chosen = _without(
        ranked[: top or (len(ranked) if prototypes is not None else usual_count(bank))],
        list(strike),
    )
    operation = fit_repel(chosen, choosing, bank, lm.model.readout(), most_damage, strength)
    edit, strength = Edit(lm.model.fingerprint(), (operation,)), operation.strength
    find_seconds = time.perf_counter() - started
    reporting = SampleText.read(lm, sequences[len(sequences) // 2 :], "other ordinary text")
    if like is None and behaviour.sequences:
        shown = SampleText.read(lm, behaviour.sequences, "the behaviour")
    described = {
        "keywords": keywords,
        "category": category,
        "where": where and dict(where),
        "from_examples": like is not None or None,
    }
    edit.made.update({"by": "suppress"} | {k: v for k, v in described.items() if v})
    editor = Editor(bank, edit.operations)
    report: dict[str, Any] = {
        "strength": strength,
        "find_seconds": find_seconds,
        "prototypes": _cards(lm, index, chosen, ordinary_RK.sum(0) / len(choosing.owners_T), shown),
        "text": reporting.change(lm.model.readout(), editor),
        "behaviour": shown and shown.change(lm.model.readout(), editor),
        "samples": paired_samples(lm, edit, shown, reporting, samples, seed)
        if shown and samples
        else None,
    }
    edit.made["damage"] = round(report["text"]["rise"], 5)
    notes = _notes(report, most_damage, home, index)
    if len({isinstance(some[0], Answer) for some in (sequences, behaviour.sequences) if some}) > 1:
        notes.append(
            "One side is conversations and the other plain text, so the edit may act on all "
            f"answers. Give {arg('unlike')} in the behaviour's form."
        )
    return FoundEdit(edit, report | {"notes": notes})


def _check(
    top: int | None,
    most_damage: float,
    strength: float | None,
    samples: int,
    seed: int,
    tokens: int,
) -> None:
    check_tokens(tokens)
    if top is not None:
        limits.check_count("top", top, limits.RESULTS)
    if samples:
        limits.check_count("samples", samples, limits.SAMPLES)
    check_damage(most_damage)
    if strength is not None and not (math.isfinite(strength) and strength >= 0):
        raise PrismError(f"{arg('strength')} is {strength}. Give 0 or more, such as 1.5.")
    if not 0 <= seed < 2**63:
        raise PrismError(f"{arg('seed')} is {seed}. Give a number from 0 to 2^63 - 1.")


def _given_sequences(
    lm: LanguageModel, texts: Iterable[Any], name: str, tokens: int, chat: bool
) -> list[list[int]]:
    if isinstance(texts, str | os.PathLike):
        raise PrismError(f"give {arg(name)} as a list of texts.")
    if len(sequences := text_sequences(lm, list(texts), tokens, chat)) < 4:
        raise PrismError(
            f"{arg(name)} has too little text. Give at least a few paragraphs or turns."
        )
    return dealt(sequences)


def _without(ranked: list[int], strike: list[int]) -> list[int]:
    if not ranked:
        raise PrismError(
            "no prototype is clearly over-used in this behaviour. Give more text of it, or name "
            f"prototypes with {arg('prototypes')}."
        )
    if stray := [one for one in strike if one not in ranked]:
        raise PrismError(
            f"{arg('strike')} has {stray[0]}, which was not chosen. Strike only those that the "
            f"report lists."
        )
    if not (kept := [one for one in ranked if one not in strike]):
        raise PrismError(
            f"{arg('strike')} leaves no prototype. Strike fewer, or raise {arg('top')}."
        )
    return kept


def _cards(
    lm: LanguageModel,
    index: Index | None,
    chosen: list[int],
    ordinary_K: np.ndarray,
    shown: SampleText | None,
) -> list[dict[str, Any]]:
    """One is flagged if ordinary text leans on it more than on the average prototype."""
    bank = lm.model.frozen_bank()
    inside_K = shown.usage(bank).sum(0) / len(shown.owners_T) if shown else None
    signatures = signature_tokens(bank, lm.model.readout(), chosen, lm.corpus_tokenizer, 8)
    return [
        {
            "id": one,
            "signature": signature,
            "contexts": list(map(asdict, make_card(index, one, 1, shortlist=2).contexts))
            if index
            else [],
            "weight_in_behaviour": None if inside_K is None else float(inside_K[one]),
            "weight_in_ordinary": float(ordinary_K[one]),
            "flagged": bool(ordinary_K[one] > ordinary_K.mean()),
        }
        for one, signature in zip(chosen, signatures, strict=True)
    ]


def _notes(report: dict[str, Any], most_damage: float, run: Run, index: Index | None) -> list[str]:
    notes = []
    if flagged := [str(card["id"]) for card in report["prototypes"] if card["flagged"]]:
        notes.append(
            f"Ordinary text also relies on some. To leave them alone: "
            f"{arg('strike', ','.join(flagged))}"
        )
    if report["text"]["rise"] > most_damage:
        notes.append(
            f"On text that had no part in choosing the strength, the damage is above "
            f"{most_damage:.2%}. A larger {arg('text_tokens')} measures it better."
        )
    behaviour, ordinary = report["behaviour"], max(report["text"]["rise"], MOST_DAMAGE)
    if report["strength"] == 0:
        notes.append("The strength is 0, so this edit changes nothing.")
    elif behaviour and behaviour["rise"] < _LEAST_SELECTIVITY * ordinary:
        notes.append(
            "The edit does little more to the behaviour than to ordinary text, so do not rely on "
            "it. Describe a narrower behaviour, or train the model or its bank for longer."
        )
    if index is None:
        notes.append(f"To see the text behind each prototype, run: prism index {run.path}")
    return notes


def usual_count(bank: Bank) -> int:
    return max(_FEWEST_CHOSEN, round(_SHARE_OF_BANK * len(bank.prototypes_KD)))


@torch.no_grad()
def fit_repel(
    prototypes: list[int],
    text: SampleText,
    bank: Bank,
    readout: Readout,
    most_damage: float,
    strength: float | None = None,
) -> Repel:
    """`text` is ordinary. Unless given, the strength is the greatest that `most_damage` allows."""
    cosines_T = bank.directions(text.states_TD) @ bank.keys_KD[prototypes].mean(0)
    quantiles = cosines_T.quantile(cosines_T.new_tensor(_RAMP_QUANTILES)).tolist()
    start, full = (round(value, 5) for value in quantiles)

    def at(strength: float) -> Repel:
        end = max(full, start + 10 * NARROWEST_RAMP)
        return Repel(prototypes=prototypes, start=start, full=end, strength=strength)

    if strength is not None:
        return at(strength)
    unedited_TD = bank.final(text.states_TD)
    unit_TD = Editor(bank, [at(1.0)])(text.states_TD) - unedited_TD

    def is_allowed(strength: float) -> bool:
        return text.damage(readout, unedited_TD + strength * unit_TD) <= most_damage

    if is_allowed(_MOST_STRENGTH):
        return at(_MOST_STRENGTH)
    low, high = 0.0, _MOST_STRENGTH
    for _ in range(_BISECTIONS):
        middle = (low + high) / 2
        low, high = (middle, high) if is_allowed(middle) else (low, middle)
    return at(math.floor(100 * low) / 100)
