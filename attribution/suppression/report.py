"""What `suppress` reports, and the picture of its trade-off."""

import math
import os
from dataclasses import asdict, dataclass, field
from typing import Any

from attribution.cards import make_card
from attribution.index.search import Index
from attribution.sample_text import LossChange, Passage, SampleText
from prism.edits.editor import Editor
from prism.inference.explain import signature_tokens
from prism.inference.lm import LanguageModel
from prism.storage.files import creating
from prism.terminal import log


@dataclass(frozen=True)
class PrototypeCard:
    """One is `flagged` if ordinary text leans on it more than on the average prototype."""

    id: int
    signature: list[str]
    contexts: list[dict[str, Any]]
    weight_in_behaviour: float | None
    weight_in_ordinary: float
    flagged: bool


@dataclass(frozen=True)
class Samples:
    """`fall` is the share of the words' uses that went, of those beyond ordinary text's rate."""

    count: int
    words: list[str]
    words_before: int
    words_after: int
    fall: float | None
    fall_interval: list[float] | None
    pairs: list[dict[str, str]]


@dataclass(frozen=True)
class Answer:
    """The attributed answer."""

    text: str
    probability_before: float
    probability_after: float


@dataclass(frozen=True)
class Cost:
    """A row of the trade-off. `damage` is the least limit that would allow it."""

    removed: float
    damage: float
    chosen: bool


@dataclass(frozen=True, kw_only=True)
class Report:
    """`removed` is the least of the shares that were measured, and `damage` is held to the limit.

    That is the greater of the upper bound for ordinary `text` and the damage to the `nearest`.
    """

    goal: float | None
    removed: float | None
    removed_held_out: float | None
    most_damage: float
    damage: float
    strength: float
    words: list[str]
    trade_off: list[Cost]
    prototypes: list[PrototypeCard]
    text: LossChange
    nearest: LossChange | None
    nearest_documents: list[str]
    behaviour: LossChange | None
    answer: Answer | None
    samples: Samples | None
    find_seconds: float
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def cards(
    lm: LanguageModel,
    index: Index | None,
    chosen: list[int],
    ordinary: SampleText,
    shown: SampleText | None,
) -> list[PrototypeCard]:
    bank = lm.model.frozen_bank()
    ordinary_K = ordinary.usage(bank).sum(0)
    inside_K = shown.usage(bank).sum(0) if shown else None
    signatures = signature_tokens(bank, ordinary.readout, chosen, lm.corpus_tokenizer, 8)
    return [
        PrototypeCard(
            id=one,
            signature=signature,
            contexts=list(map(asdict, make_card(index, one, 1, 2).contexts)) if index else [],
            weight_in_behaviour=None if inside_K is None else float(inside_K[one]),
            weight_in_ordinary=float(ordinary_K[one]),
            flagged=bool(ordinary_K[one] > ordinary_K.mean()),
        )
        for one, signature in zip(chosen, signatures, strict=True)
    ]


def answer_under(lm: LanguageModel, answer: Passage, editor: Editor) -> Answer:
    text = SampleText.read(lm, [answer], "the answer")
    loss = float(text.losses_T.sum())
    words = lm.corpus_tokenizer.continuation(list(answer.context), list(answer.tokens))
    return Answer(words, math.exp(-loss), math.exp(-loss - text.rises(editor).sum()))


def draw(costs: list[dict[str, Any]], most_damage: float, path: str | os.PathLike[str]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    if not costs:
        log.warning(f"No words tell of this behaviour, so there is no trade-off to draw in {path}.")
        return
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Removed", ylabel="Damage", xlim=(0, 1.02))
    axes.plot([cost["removed"] for cost in costs], [cost["damage"] for cost in costs], "o-")
    [chosen] = (cost for cost in costs if cost["chosen"])
    axes.plot(chosen["removed"], chosen["damage"], "o", markersize=12, label="this edit")
    axes.axhline(most_damage, color="grey", linestyle="--", label="the limit")
    # The last percent can cost a hundred times as much as the first half.
    axes.set_yscale("symlog", linthresh=1e-4, linscale=0.3)
    axes.set_ylim(0, 2 * max(most_damage, *(cost["damage"] for cost in costs)))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    with creating(path) as partial:
        figure.savefig(partial, format="png")
