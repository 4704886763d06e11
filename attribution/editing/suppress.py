"""`suppress`: find the edit that removes a behaviour at the least damage, and report on it."""

import math
import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from attribution.cards import make_card
from attribution.editing import behaviours
from attribution.editing.dials import Fitting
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
from attribution.editing.trade_off import Outlook, Setting, best_setting, curve, draw, words_of
from attribution.index.search import Index
from attribution.labels.store import Labels
from attribution.results import Attribution, FoundEdit
from prism import limits
from prism.edits.edit import Edit
from prism.edits.editor import Editor
from prism.edits.operations import Repel, Withhold
from prism.errors import PrismError, arg
from prism.explain import signature_tokens
from prism.head.bank import Bank
from prism.lm import LanguageModel, load
from prism.run import Run
from prism.storage import check_new
from prism.terminal import log, progress

MOST_DAMAGE = limits.SUPPRESSION_DAMAGE
# With no goal, more than this is not worth any damage.
ALL = 0.99
_NEXT_TO_NOTHING = 0.2
# A share of the loss, and nats a token. On text that a model recites, any harm is a large share.
_HEAVY_DAMAGE, _RUINOUS_NATS = 0.03, 0.3
_LEAST_SELECTIVITY = 3
_SHARE_OF_BANK = 0.015
_FEWEST_CHOSEN = 8
_FEWEST_TO_HOLD_OUT = 4
_WORDS_SHOWN = 20


def suppress(
    run: str | os.PathLike[str],
    *,
    like: Iterable[Any] | None = None,
    unlike: Iterable[Any] | None = None,
    chat: bool = False,
    keywords: str | None = None,
    where: Mapping[str, Any] | None = None,
    sources: Attribution | str | os.PathLike[str] | None = None,
    prototypes: Iterable[int] | None = None,
    category: str | None = None,
    strike: Iterable[int] = (),
    top: int | None = None,
    remove: float | None = None,
    most_damage: float = MOST_DAMAGE,
    strength: float | None = None,
    samples: int = 32,
    text_tokens: int = TEXT_TOKENS,
    seed: int = 0,
    picture: str | os.PathLike[str] | None = None,
) -> FoundEdit:
    """Describe the behaviour by `like` (texts), `keywords`, `where`, `prototypes`, `category`, or
    `sources`: an attribution, or a file that holds its JSON.

    `remove` is the share of it that should go, at the least damage. With no such goal, as much goes
    as `most_damage` allows: the share by which the loss on ordinary text may rise. With a goal,
    that limit holds only if you give it. `strength` makes a plain repel, with no search.
    `picture` is a new .png file for the trade-off.

    `unlike` is ordinary text, by default from the run's corpus. `top` prototypes are chosen, by
    default 1.5% of the bank, less those in `strike`.

    `like` and `unlike` may hold conversations, whose last answers count. The model answers one that
    ends with a user's turn. With `chat`, each text is such a turn.
    """
    ways = {"like": like, "keywords": keywords, "where": where, "sources": sources}
    ways |= {"prototypes": prototypes, "category": category}
    if sum(one is not None for one in ways.values()) != 1:
        raise PrismError(f"give exactly one of {', '.join(map(arg, ways))}.")
    listed = None if sources is None else behaviours.listed_sources(sources)
    where = listed.condition() if listed else where
    wish = Wish(remove, most_damage, strength, top, tuple(strike), samples, text_tokens, seed)
    if picture is not None:
        if not str(picture).endswith(".png"):
            raise PrismError(f"{arg('picture')} is {picture}. Give a name that ends in .png.")
        check_new(picture)
    home = Run(run)
    if chat and like is None and unlike is None:
        raise PrismError(f"{arg('chat', True)} says how to read {arg('like')}. Give that too.")
    if not home.record()["corpus"] and unlike is None:
        raise PrismError(f"{run} is a model alone, with no ordinary text. Give {arg('unlike')}.")
    lm, needs_index = load(run), like is None and prototypes is None
    index = Index.of(home, lm) if needs_index or home.index_path.exists() else None
    if like is not None:
        behaviour = behaviours.Behaviour(
            None, _given_sequences(lm, like, "like", text_tokens, chat), {"from_examples": True}
        )
    elif prototypes is not None:
        behaviour = behaviours.from_prototypes(lm, index, prototypes, text_tokens)
    elif index and category is not None:
        behaviour = behaviours.from_category(Labels(home, index), index, category, text_tokens)
    elif index and keywords is not None:
        behaviour = behaviours.from_keywords(index, keywords, text_tokens)
    elif index and where is not None:
        behaviour = behaviours.from_documents(index, where, text_tokens)
    if unlike is not None:
        unlike = _given_sequences(lm, unlike, "unlike", 2 * text_tokens, chat)
    found = find_suppression(home, lm, index, behaviour, wish, unlike)
    if listed:
        found.report["notes"][:0] = listed.notes()
    if picture is not None:
        draw(found.report["trade_off"], picture)
    return found


@dataclass(frozen=True)
class Wish:
    """The settings of `suppress`, once checked."""

    remove: float | None = None
    most_damage: float = MOST_DAMAGE
    strength: float | None = None
    top: int | None = None
    strike: tuple[int, ...] = ()
    samples: int = 0
    text_tokens: int = TEXT_TOKENS
    seed: int = 0

    def __post_init__(self) -> None:
        check_tokens(self.text_tokens)
        check_damage(self.most_damage)
        if self.top is not None:
            limits.check_count("top", self.top, limits.RESULTS)
        if self.samples:
            limits.check_count("samples", self.samples, limits.SAMPLES)
        if self.remove is not None and not 0 < self.remove < 1:
            raise PrismError(
                f"{arg('remove')} is {self.remove:g}. Give a share between 0 and 1, such as 0.9."
            )
        if self.strength is not None and not (math.isfinite(self.strength) and self.strength >= 0):
            raise PrismError(f"{arg('strength')} is {self.strength}. Give 0 or more, such as 1.5.")
        if self.strength is not None and self.remove is not None:
            raise PrismError(f"give {arg('remove')} or {arg('strength')}, not both.")
        if not 0 <= self.seed < 2**63:
            raise PrismError(f"{arg('seed')} is {self.seed}. Give a number from 0 to 2^63 - 1.")

    @property
    def limit(self) -> float | None:
        """Beside a goal, the default limit does not hold. A user's own number is another object."""
        return None if self.remove and self.most_damage is MOST_DAMAGE else self.most_damage


class Search:
    """The edits that could remove what `shown` shows. With no such text, damage alone decides."""

    def __init__(
        self,
        lm: LanguageModel,
        behaviour: behaviours.Behaviour,
        shown: SampleText | None,
        ordinary: Outlook,
        wish: Wish,
    ) -> None:
        bank, readout, self._wish = lm.model.frozen_bank(), lm.model.readout(), wish
        inside = Outlook.of(shown, readout) if shown else ordinary
        ranked = behaviour.ranked
        if ranked is None:
            ranked = behaviours.from_usage(inside.text, ordinary.text, bank)
        count = wish.top or (len(ranked) if behaviour.is_named else usual_count(bank))
        self.chosen = _without(ranked[:count], wish.strike)
        words_V = words_of(inside, ordinary, lm.corpus_tokenizer)
        commonest = (words_V * inside.expected_V).argsort(descending=True)[:_WORDS_SHOWN].tolist()
        self.words = [lm.corpus_tokenizer.label(token) for token in commonest if words_V[token]]
        self.inside, self.words_V = inside, words_V
        fitting = Fitting(inside, ordinary, words_V, bank, readout)
        if self.words and wish.strength is None and "prototypes" not in behaviour.described:
            self.dials = fitting.withholding(self.chosen, list(wish.strike))
        else:
            self.dials = [fitting.repelling(self.chosen)]

    def setting(self) -> Setting:
        wish = self._wish
        if wish.strength is not None:
            return self.dials[0].at(wish.strength)
        limit = wish.limit if self.words else wish.most_damage
        return best_setting(self.dials, wish.remove or ALL, limit)


def find_suppression(
    run: Run,
    lm: LanguageModel,
    index: Index | None,
    behaviour: behaviours.Behaviour,
    wish: Wish,
    unlike: list[list[int]] | None = None,
) -> FoundEdit:
    """Half of the ordinary text serves the search, and the damage is reported on the other."""
    if wish.remove and not behaviour.sequences:
        raise PrismError(
            f"{arg('remove')} needs text that shows the behaviour. Run prism index {run.path}, or "
            f"use {arg('like')}."
        )
    started, bank, readout = time.perf_counter(), lm.model.frozen_bank(), lm.model.readout()
    sequences = unlike or ordinary_sequences(run, lm, 2 * wish.text_tokens, behaviour.passes)
    choosing = SampleText.read(lm, sequences[: len(sequences) // 2], "ordinary text")
    shown = None
    if behaviour.sequences:
        shown = SampleText.read(lm, behaviour.sequences, "the behaviour")
    with progress("Searching for the edit", None):
        search = Search(lm, behaviour, shown, Outlook.of(choosing, readout), wish)
        setting = search.setting()
        trade_off = curve(search.dials, setting) if search.words else []
    operation, find_seconds = setting.operation, time.perf_counter() - started
    edit, editor = Edit(lm.model.fingerprint(), (operation,)), Editor(bank, [operation])
    reporting = SampleText.read(lm, sequences[len(sequences) // 2 :], "other ordinary text")
    is_fitted = isinstance(operation, Withhold)
    assert isinstance(operation, Withhold | Repel)
    report: dict[str, Any] = {
        "goal": wish.remove,
        "removed": setting.removed if search.words else None,
        "removed_held_out": setting.held_out
        if is_fitted and len(behaviour.sequences) >= _FEWEST_TO_HOLD_OUT
        else None,
        "words": search.words,
        "trade_off": trade_off,
        "strength": operation.penalty if isinstance(operation, Withhold) else operation.strength,
        "find_seconds": find_seconds,
        "prototypes": _cards(lm, index, search.chosen, choosing, shown),
        "text": reporting.change(readout, editor),
        "behaviour": shown and shown.change(readout, editor),
        "samples": paired_samples(lm, edit, shown, reporting, wish.samples, wish.seed)
        if shown and wish.samples
        else None,
    }
    described = {key: value for key, value in behaviour.described.items() if key != "prototypes"}
    edit.made.update({"by": "suppress"} | described | {"damage": round(report["text"]["rise"], 5)})
    if search.words:
        edit.made["removed"] = round(setting.removed, 3)
    warnings = _warnings(report, wish)
    for warning in warnings:
        log.warning(warning)
    notes = _notes(report, wish, run, index)
    if len({isinstance(some[0], Answer) for some in (sequences, behaviour.sequences) if some}) > 1:
        notes.append(
            "One side is conversations and the other plain text, so the edit may act on all "
            f"answers. Give {arg('unlike')} in the behaviour's form."
        )
    return FoundEdit(edit, report | {"notes": notes + warnings, "warnings": warnings})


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


def _without(ranked: list[int], strike: tuple[int, ...]) -> list[int]:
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
    ordinary: SampleText,
    shown: SampleText | None,
) -> list[dict[str, Any]]:
    """One is flagged if ordinary text leans on it more than on the average prototype."""
    bank = lm.model.frozen_bank()
    ordinary_K = ordinary.usage(bank).sum(0) / len(ordinary.owners_T)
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


def _added_nats(report: dict[str, Any]) -> float:
    return report["text"]["loss_after"] - report["text"]["loss_before"]


def _warnings(report: dict[str, Any], wish: Wish) -> list[str]:
    """That the edit is not what was asked for."""
    removed, behaviour = report["removed"], report["behaviour"]
    remedy = "Describe a narrower behaviour, or give more text of it."
    if wish.limit is not None and wish.strength is None:
        remedy = f"Raise {arg('most_damage')}, or give {arg('remove')} without it."
    if report["strength"] == 0:
        return ["The strength is 0, so this edit changes nothing."]
    if wish.remove and removed is None:
        return [
            "The goal is out of reach: no word tells this behaviour from ordinary text, so do not "
            "rely on it. Describe a narrower behaviour."
        ]
    if wish.remove and removed < wish.remove:
        return [
            f"The goal of {wish.remove:.1%} is out of reach: this edit removes "
            f"{math.floor(1000 * removed) / 1000:.1%}. {remedy}"
        ]
    if not wish.remove and removed is not None and removed < _NEXT_TO_NOTHING:
        return [
            f"This edit removes only {removed:.0%} of the behaviour, so do not rely on it. {remedy}"
        ]
    if wish.limit is None and _added_nats(report) > _RUINOUS_NATS:
        return [
            "This edit badly harms ordinary text. Read its samples before you use it or share it."
        ]
    least = _LEAST_SELECTIVITY * max(report["text"]["rise"], MOST_DAMAGE)
    if behaviour and behaviour["rise"] < least:
        return [
            "The edit does little more to the behaviour than to ordinary text, so do not rely on "
            "it. Describe a narrower behaviour, or train the model or its bank for longer."
        ]
    return []


def _notes(report: dict[str, Any], wish: Wish, run: Run, index: Index | None) -> list[str]:
    notes, rise = [], report["text"]["rise"]
    if flagged := [str(card["id"]) for card in report["prototypes"] if card["flagged"]]:
        notes.append(
            f"Ordinary text also relies on some of its prototypes. To leave them alone: "
            f"{arg('strike', ','.join(flagged))}"
        )
    if wish.limit is None and rise > _HEAVY_DAMAGE:
        nats = _added_nats(report)
        notes.append(
            f"The goal costs ordinary text {rise:.1%} more loss, or {nats:.3f} nats a token. To "
            f"spare it, lower {arg('remove')} or give {arg('most_damage')}."
        )
    elif wish.limit is not None and wish.strength is None and rise > wish.limit:
        notes.append(
            f"On text that had no part in the search, the damage is above "
            f"{wish.limit:.2%}. A larger {arg('text_tokens')} measures it better."
        )
    if index is None:
        notes.append(f"To see the text behind each prototype, run: prism index {run.path}")
    return notes


def usual_count(bank: Bank) -> int:
    return max(_FEWEST_CHOSEN, round(_SHARE_OF_BANK * len(bank.prototypes_KD)))
