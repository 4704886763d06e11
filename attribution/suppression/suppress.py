"""`suppress`: find the edit that removes a behaviour within a limit on its damage.

1. `behaviours.py` turns the user's description into passages that show the behaviour.
2. `candidates.py` fits edits that tell those from some ordinary text and some nearest records.
3. `judge.py` measures an edit on the model itself, with text that had no part in the fit.
4. `find_edit` chooses by those measures, and `report.py` has what it returns.
"""

import math
import os
import time
from collections.abc import Iterable
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from attribution.index.search import Index
from attribution.labels.store import Labels
from attribution.results import Attribution, FoundEdit
from attribution.sample_text import (
    TEXT_TOKENS,
    Passage,
    SampleText,
    check_settings,
    documents_of,
    fit_and_check,
    given_passages,
    ordinary_passages,
    spread,
)
from attribution.suppression import behaviours
from attribution.suppression.behaviours import Attributed, Behaviour, Place, listed
from attribution.suppression.candidates import (
    Candidate,
    Contrast,
    Predictions,
    Series,
    bisect,
    cheapest,
    over_used,
    words_of,
)
from attribution.suppression.judge import Judge, Sampler
from attribution.suppression.report import Cost, Report, Samples, answer_under, cards, draw
from prism import limits
from prism.data.fields import Conditions
from prism.edits.edit import Edit
from prism.edits.operations import Repel, Withhold
from prism.errors import JobFailed, PrismError, arg
from prism.inference.lm import LanguageModel, load
from prism.run import Run
from prism.storage.files import check_new
from prism.terminal import log, progress

MOST_DAMAGE = 0.003
SAMPLES = 32
# With no goal, more than this is not worth any damage.
_ALL = 0.99
# Samples stray from the text that was fitted. While they still say it, the gate is opened wider, by
# these log-odds.
_MARGINS = (0, 0.5, 1.5, 3, 6, 12)
_SHARES_SHOWN = (0.5, 0.8, 0.9, 0.99)


class OverLimit(JobFailed):
    """No edit does what was asked within the limit on damage. The message says what it costs."""


@dataclass(frozen=True)
class Goal:
    """How much must go, within what damage, and measured how: as `suppress` takes it."""

    remove: float | None = None
    most_damage: float = MOST_DAMAGE
    strength: float | None = None
    top: int | None = None
    strike: tuple[int, ...] = ()
    samples: int = SAMPLES
    text_tokens: int = TEXT_TOKENS
    seed: int = 0

    def __post_init__(self) -> None:
        check_settings(self.text_tokens, self.most_damage)
        if self.top is not None:
            limits.check_count("top", self.top, limits.RESULTS)
        if self.samples:
            limits.check_count("samples", self.samples, limits.SAMPLES)
        if self.remove is not None and not 0 < self.remove < 1:
            raise PrismError(
                f"{arg('remove')} is {self.remove:g}. Give a share between 0 and 1, such as 0.9."
            )
        if self.strength is not None and not 0 <= self.strength <= 10_000:
            raise PrismError(f"{arg('strength')} is {self.strength}. Give 0 or more, such as 1.5.")
        if self.strength is not None and self.remove is not None:
            raise PrismError(f"give {arg('remove')} or {arg('strength')}, not both.")
        if not 0 <= self.seed < 2**63:
            raise PrismError(f"{arg('seed')} is {self.seed}. Give a number from 0 to 2^63 - 1.")


def suppress(
    run: str | os.PathLike[str],
    *,
    like: Iterable[Any] | None = None,
    unlike: Iterable[Any] | None = None,
    chat: bool = False,
    keywords: str | None = None,
    where: Conditions = None,
    documents: Iterable[Place] | None = None,
    sources: Attribution | str | os.PathLike[str] | None = None,
    prototypes: Iterable[int] | None = None,
    category: str | None = None,
    strike: Iterable[int] = (),
    top: int | None = None,
    remove: float | None = None,
    most_damage: float = MOST_DAMAGE,
    strength: float | None = None,
    samples: int = SAMPLES,
    text_tokens: int = TEXT_TOKENS,
    seed: int = 0,
    picture: str | os.PathLike[str] | None = None,
) -> FoundEdit:
    """Find an edit that removes a behaviour, within a limit on its damage.

    Describe the behaviour by `like` (texts), `keywords`, `where`, `prototypes`, `category`,
    `documents` (each a source's `place`), or `sources`: an attribution, or a file of its JSON.

    `most_damage` is the share by which the loss may rise on ordinary text, and on the nearest
    records that were not named. As much is removed as that allows, or else the share `remove`.
    `strength` makes a plain repel, with no search. If either would pass the limit, a `PrismError`
    says what it would cost. `picture` is a new .png file for the trade-off.

    `unlike` is ordinary text, by default from the run's corpus. `top` prototypes are chosen, by
    default 1.5% of the bank, less those in `strike`.

    `like` and `unlike` may hold conversations, whose last answers count. The model answers one that
    ends with a user's turn. With `chat`, each text is such a turn.
    """
    _check_one_of(
        like=like,
        keywords=keywords,
        where=where,
        documents=documents,
        sources=sources,
        prototypes=prototypes,
        category=category,
    )
    goal = Goal(remove, most_damage, strength, top, tuple(strike), samples, text_tokens, seed)
    attributed = None if sources is None else Attributed.read(sources)
    if picture is not None:
        if not str(picture).endswith(".png"):
            raise PrismError(f"{arg('picture')} is {picture}. Give a name that ends in .png.")
        check_new(picture)
    if chat and like is None and unlike is None:
        raise PrismError(f"{arg('chat', True)} says how to read {arg('like')}. Give that too.")
    home = Run(run)
    if not home.record()["corpus"] and unlike is None:
        raise PrismError(f"{run} is a model alone, with no ordinary text. Give {arg('unlike')}.")

    lm = load(run)
    needs_index = like is None and prototypes is None
    index = Index.of(home, lm) if needs_index or home.index_path.exists() else None
    if like is not None:
        behaviour = Behaviour(_given(lm, like, "like", text_tokens, chat), {"from_examples": True})
    elif prototypes is not None:
        behaviour = behaviours.from_prototypes(lm, index, prototypes, text_tokens)
    elif index and category is not None:
        behaviour = behaviours.from_category(Labels(home, index), index, category, text_tokens)
    elif index and keywords is not None:
        behaviour = behaviours.from_keywords(index, keywords, text_tokens)
    elif index and where is not None:
        behaviour = behaviours.from_conditions(index, where, text_tokens)
    elif index and documents is not None:
        behaviour = behaviours.from_documents(index, documents, text_tokens)
    elif index and attributed is not None:
        behaviour = behaviours.from_sources(index, attributed, text_tokens)
    ordinary = None if unlike is None else _given(lm, unlike, "unlike", 3 * text_tokens, chat)

    found = find_edit(home, lm, index, behaviour, goal, ordinary)
    if picture is not None:
        draw(found.report["trade_off"], most_damage, picture)
    return found


def suppress_indexed(
    run: Run,
    index: Index,
    *,
    documents: Iterable[Place] | None = None,
    where: Conditions = None,
    prototypes: Iterable[int] | None = None,
    remove: float | None = None,
    most_damage: float | None = None,
) -> FoundEdit:
    """`suppress`, for a run that is open already."""
    _check_one_of(documents=documents, where=where, prototypes=prototypes)
    goal = Goal(remove, MOST_DAMAGE if most_damage is None else most_damage)
    if documents is not None:
        behaviour = behaviours.from_documents(index, documents, TEXT_TOKENS)
    elif where is not None:
        behaviour = behaviours.from_conditions(index, where, TEXT_TOKENS)
    elif prototypes is not None:
        behaviour = behaviours.from_prototypes(index.lm, index, prototypes, TEXT_TOKENS)
    return find_edit(run, index.lm, index, behaviour, goal)


def find_edit(
    run: Run,
    lm: LanguageModel,
    index: Index | None,
    behaviour: Behaviour,
    goal: Goal,
    ordinary: list[Passage] | None = None,
) -> FoundEdit:
    started = time.perf_counter()
    if goal.remove and not behaviour.passages:
        raise PrismError(
            f"{arg('remove')} needs text that shows the behaviour. Run prism index {run.path}, or "
            f"use {arg('like')}."
        )
    ordinary = ordinary or ordinary_passages(run, lm, 3 * goal.text_tokens, behaviour.is_in)
    texts = OrdinaryText.read(lm, ordinary, goal.text_tokens)
    contrast, judge = contrasted(lm, index, behaviour, texts)
    chosen = choose_prototypes(behaviour, contrast, goal)
    if goal.remove and not contrast.words:
        raise OverLimit("no word tells this behaviour from ordinary text. Describe a narrower one.")

    with progress("Searching for the edit", None):
        if behaviour.is_plain or goal.strength is not None or not contrast.words:
            series = [contrast.repels(chosen)]
        else:
            series = contrast.withholds(chosen, list(goal.strike))
        sampler = None
        if contrast.words:
            sampler = Sampler(lm, contrast, max(goal.samples, SAMPLES), goal.seed)
        candidate, samples = choose_edit(series, judge, sampler, goal)
        operation = candidate.operation
        damage = judge.damage(operation)
        trade_off = _trade_off(series, judge, candidate, damage) if contrast.words else []

    editor = judge.editor(operation)
    shown = contrast.inside.text if behaviour.passages else None
    report = Report(
        goal=goal.remove,
        removed=candidate.removed if contrast.words else None,
        removed_held_out=candidate.held_out,
        most_damage=goal.most_damage,
        damage=damage,
        strength=operation.penalty if isinstance(operation, Withhold) else operation.strength,
        words=list(map(lm.corpus_tokenizer.label, contrast.words[:20])),
        trade_off=trade_off,
        prototypes=cards(lm, index, chosen, contrast.outside.text, shown),
        text=judge.ordinary.change(editor),
        nearest=judge.nearest.change(editor) if judge.nearest else None,
        nearest_documents=documents_of(judge.nearest.passages) if judge.nearest else [],
        behaviour=shown.change(editor) if shown else None,
        answer=answer_under(lm, behaviour.answer, editor) if behaviour.answer else None,
        samples=samples if goal.samples else None,
        find_seconds=time.perf_counter() - started,
    )
    warnings = _warnings(report)
    for warning in warnings:
        log.warning(warning)
    notes = behaviour.notes + _notes(report, run, index, behaviour.passages, ordinary)
    made = {"by": "suppress"} | behaviour.described | {"damage": round(damage, 5)}
    if report.removed is not None:
        made["removed"] = round(report.removed, 3)
    edit = Edit(lm.model.fingerprint(), (operation,), made)
    return FoundEdit(edit, asdict(replace(report, notes=notes + warnings, warnings=warnings)))


@dataclass(frozen=True)
class OrdinaryText:
    """A part to fit an edit on, and another to check it on."""

    fit: Predictions
    check: SampleText

    @classmethod
    def read(cls, lm: LanguageModel, passages: list[Passage], tokens: int) -> "OrdinaryText":
        fit, check = fit_and_check(passages, tokens)
        return cls(
            Predictions.of(SampleText.read(lm, fit, "ordinary text")),
            SampleText.read(lm, check, "other ordinary text"),
        )


def contrasted(
    lm: LanguageModel, index: Index | None, behaviour: Behaviour, ordinary: OrdinaryText
) -> tuple[Contrast, Judge]:
    """The texts to fit an edit on, and other texts to judge it by."""
    inside = outside = ordinary.fit
    if behaviour.passages:
        inside = Predictions.of(SampleText.read(lm, behaviour.passages, "the behaviour"))
    answer = behaviour.answer.tokens if behaviour.answer else ()
    words_V = words_of(inside, outside, lm.corpus_tokenizer, answer)

    # The corpus's text near a subject is that subject too. Near records may be right answers.
    is_subject = not behaviour.names_records and not inside.is_recited
    is_subject &= not any(one.is_answer for one in behaviour.passages)
    near = []
    if index and behaviour.passages and not is_subject:
        near = behaviours.nearest_unnamed(index, behaviour, inside.text, words_V)
    # The gate learns most from near records, so it gets every other one.
    taken = {*ordinary.fit.text.passages, *ordinary.check.passages}
    if more := [one for one in near if one not in taken][::2]:
        outside = outside.joined(Predictions.of(SampleText.read(lm, more, "near records")))
    typical = spread(behaviour.passages, 8) if is_subject else []
    judge = Judge(
        lm,
        ordinary.check,
        nearest=SampleText.read(lm, near, "the nearest records") if near else None,
        is_fitted_N=np.array([one in outside.text.passages for one in near], bool),
        typical=SampleText.read(lm, typical, "the behaviour") if typical else None,
    )
    return Contrast(inside, outside, words_V, lm.model.frozen_bank(), bool(answer)), judge


def choose_prototypes(behaviour: Behaviour, contrast: Contrast, goal: Goal) -> list[int]:
    if behaviour.prototypes:
        ranked = behaviour.prototypes[: goal.top]
    else:
        usual = max(8, round(0.015 * len(contrast.bank.prototypes_KD)))
        ranked = over_used(contrast.inside.text, contrast.outside.text, contrast.bank)
        ranked = ranked[: goal.top or usual]
    if not ranked:
        raise PrismError(
            "no prototype is clearly over-used in this behaviour. Give more text of it, or name "
            f"prototypes with {arg('prototypes')}."
        )
    if stray := [one for one in goal.strike if one not in ranked]:
        raise PrismError(
            f"{arg('strike')} has {stray[0]}, which was not chosen. Strike only those that the "
            "report lists."
        )
    if not (kept := [one for one in ranked if one not in goal.strike]):
        raise PrismError(
            f"{arg('strike')} leaves no prototype. Strike fewer, or raise {arg('top')}."
        )
    return kept


def choose_edit(
    series: list[Series], judge: Judge, sampler: Sampler | None, goal: Goal
) -> tuple[Candidate, Samples | None]:
    """The edit that the goal asks for, and its samples. Nothing past the limit gets by here."""
    if goal.strength is not None:
        asked = f"a strength of {goal.strength:g}"
        candidate, samples = _sampled(series[0].at(goal.strength), sampler)
    elif goal.remove is None:
        asked = "the mildest edit"
        candidate, samples = _sampled(_strongest(series, _ALL, judge, goal.most_damage), sampler)
        for margin in _MARGINS[1:]:
            wider = cheapest(series, _ALL, margin)
            if candidate.removed >= _ALL or judge.damage(wider.operation) > goal.most_damage:
                break
            candidate, samples = _sampled(wider, sampler)
    else:
        asked = f"removing {100 * goal.remove:g}%"
        for margin in _MARGINS:
            candidate, samples = _sampled(cheapest(series, goal.remove, margin), sampler)
            if candidate.removed >= goal.remove:
                break

    damage = judge.damage(candidate.operation)
    is_missed = goal.remove is not None and candidate.removed < goal.remove
    if damage <= goal.most_damage and not is_missed:
        return candidate, samples

    if is_missed:
        asked += f" is out of reach. Removing {_rounded_down(candidate.removed)}"
    message = f"{asked} would do {_rounded_up(damage)} of damage."
    message += f" The limit is {100 * goal.most_damage:g}%"
    if goal.remove is not None:
        allowed, _ = _sampled(_strongest(series, goal.remove, judge, goal.most_damage), sampler)
        message += f", within which {_rounded_down(allowed.removed)} can go"
    if hurt := judge.most_hurt(candidate.operation):
        message += f". It would hurt {listed(hurt, 5)}: if those are bad too, name them as well"
    remedies = []
    if goal.remove is not None or goal.strength is not None:
        remedies.append(f"lower {arg('remove' if goal.remove else 'strength')} or leave it out")
    if goal.most_damage < damage < 1:
        remedies.append(f"raise {arg('most_damage')}")
    remedy = ", or ".join(remedies) or "describe a narrower behaviour"
    raise OverLimit(f"{message}. {remedy.capitalize()}.")


def _strongest(series: list[Series], share: float, judge: Judge, limit: float) -> Candidate:
    """As near to removing that share as the limit allows.

    The judge's text sets one number, with which damage rises, so its bound still holds.
    """
    most = cheapest(series, share)
    if judge.damage(most.operation) <= limit:
        return most
    if isinstance(most.operation, Repel):
        at, high = series[0].at, most.operation.strength
    else:
        at, high = partial(cheapest, series), min(share, most.removed)
    allowed, _ = bisect(lambda value: judge.damage(at(value).operation) <= limit, 0, high, steps=8)
    return at(allowed)


def _sampled(candidate: Candidate, sampler: Sampler | None) -> tuple[Candidate, Samples | None]:
    """It has removed no more than samples show; or, where they tell nothing, held-out text."""
    samples = sampler.under(candidate.operation) if sampler else None
    shown = candidate.held_out if samples is None or samples.fall is None else samples.fall
    if shown is not None:
        candidate = replace(candidate, removed=min(candidate.removed, shown))
    return candidate, samples


def _trade_off(series: list[Series], judge: Judge, chosen: Candidate, damage: float) -> list[Cost]:
    costs = [Cost(chosen.removed, damage, True)]
    for share in _SHARES_SHOWN:
        found = cheapest(series, share)
        if all(abs(found.removed - cost.removed) > 0.005 for cost in costs):
            costs.append(Cost(found.removed, judge.damage(found.operation), False))
    return sorted(costs, key=lambda cost: cost.removed)


def _warnings(report: Report) -> list[str]:
    """That an edit which had no goal does little."""
    if report.strength == 0:
        return ["The strength is 0, so this edit changes nothing."]
    if report.goal is None and report.removed is not None and report.removed < 0.2:
        return [
            f"This edit removes only {max(0, report.removed):.0%} of the behaviour, so do not rely "
            f"on it. Describe a narrower one, or raise {arg('most_damage')}."
        ]
    return []


def _notes(
    report: Report, run: Run, index: Index | None, shown: list[Passage], ordinary: list[Passage]
) -> list[str]:
    notes = []
    if flagged := [str(card.id) for card in report.prototypes if card.flagged]:
        notes.append(
            "Ordinary text also relies on some of its prototypes. To leave them alone: "
            f"{arg('strike', ','.join(flagged))}"
        )
    if shown and shown[0].is_answer != ordinary[0].is_answer:
        notes.append(
            "One side is conversations and the other plain text, so the edit may act on all "
            f"answers. Give {arg('unlike')} in the behaviour's form."
        )
    if index is None:
        notes.append(f"To see the text behind each prototype, run: prism index {run.path}")
    return notes


def _check_one_of(**ways: Any) -> None:
    if sum(one is not None for one in ways.values()) != 1:
        raise PrismError(f"give exactly one of {', '.join(map(arg, ways))}.")


def _given(
    lm: LanguageModel, texts: Iterable[Any], name: str, tokens: int, chat: bool
) -> list[Passage]:
    if isinstance(texts, str | os.PathLike):
        raise PrismError(f"give {arg(name)} as a list of texts.")
    if len(passages := given_passages(lm, list(texts), tokens, chat)) < 4:
        raise PrismError(
            f"{arg(name)} has too little text. Give at least a few paragraphs or turns."
        )
    return passages


def _rounded_up(share: float) -> str:
    return f"{math.ceil(10_000 * share) / 10_000:.2%}"


def _rounded_down(share: float) -> str:
    return f"{max(0, math.floor(1000 * share)) / 1000:.1%}"
