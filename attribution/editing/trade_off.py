"""How much of a behaviour an edit removes, against its damage, and the search along that curve.

A behaviour is measured by its words: the tokens that the model expects far more often in it than
in ordinary text. What is removed is the share of their probability that goes.

Shape suffixes: T tokens, V vocabulary, R the few of it that stand for each prediction.
"""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from attribution.editing.sample_text import SampleText
from prism.data.tokenizer import Tokenizer
from prism.edits.operations import Operation
from prism.errors import PrismError, arg
from prism.head.kernels import largest
from prism.readout import Readout
from prism.storage import replacing

_LIKELIEST = _DRAWN = 32
_WORD_RATIO = 3.0
# A recited fact may end in a word that other documents have too, so less over-use counts there.
# But not for the commonest tokens, which make up this share of ordinary text.
_RECITED_WORD_RATIO, _COMMON_SHARE = 1.5, 0.7
# A token that is rarer than this tells of nothing.
_RARE = 2e-6
_BISECTIONS = 12
_GOALS_SHOWN = (0.25, 0.5, 0.7, 0.8, 0.9, 0.95, 0.99)


@dataclass(frozen=True)
class Outlook:
    """A text's predictions in brief, so that an edit is tried without the output layer.

    Each has its likeliest tokens, then draws that share the rest of its probability, and last the
    token that came, with no share. `expected_V` is the mean prediction.
    """

    text: SampleText
    tokens_TR: Tensor
    shares_TR: Tensor
    logits_TR: Tensor
    expected_V: Tensor
    cap: float | None

    @classmethod
    @torch.no_grad()
    def of(cls, text: SampleText, readout: Readout) -> "Outlook":
        draw, found = torch.Generator().manual_seed(0), []
        expected_V = text.states_TD.new_zeros(len(readout))
        for part, logits_TV in readout.in_chunks(text.states_TD):
            shares_TV = logits_TV.softmax(-1)
            expected_V += shares_TV.sum(0) / len(text.states_TD)
            likeliest = largest(shares_TV, min(_LIKELIEST, len(readout) - 1))
            own = shares_TV.gather(1, likeliest)
            sums_TV = shares_TV.scatter_(1, likeliest, 0).cumsum_(1)
            rest = sums_TV[:, -1:] / _DRAWN
            spaced = torch.arange(_DRAWN) + torch.rand(len(own), 1, generator=draw)
            drawn = torch.searchsorted(sums_TV, spaced.to(rest) * rest).clamp(max=len(readout) - 1)
            tokens = torch.cat([likeliest, drawn, text.targets_T[part, None]], 1)
            shares = torch.cat([own, rest.expand(-1, _DRAWN), 0 * rest], 1)
            found.append((tokens, shares / shares.sum(1, True), logits_TV.gather(1, tokens)))
        tokens_TR, shares_TR, logits_TR = map(torch.cat, zip(*found, strict=True))
        return cls(text, tokens_TR, shares_TR, logits_TR, expected_V, readout.cap)

    @property
    def is_recited(self) -> bool:
        """The model gives most of the tokens that came more than half of its probability."""
        return float(self.text.losses_T.median()) < math.log(2)

    def probability(self, words_V: Tensor) -> Tensor:
        """Of these words together, at each token."""
        return (self.shares_TR * words_V[self.tokens_TR]).sum(1)


def words_of(inside: Outlook, outside: Outlook, tokenizer: Tokenizer) -> Tensor:
    """1 for each of the behaviour's words. Marks and ends of turns stay: other text needs them."""
    ratios_V = torch.full_like(inside.expected_V, _WORD_RATIO)
    if inside.is_recited:
        shares_V, tokens_V = outside.expected_V.sort(descending=True)
        ratios_V[tokens_V[shares_V.cumsum(0) > _COMMON_SHARE]] = _RECITED_WORD_RATIO
    is_over_V = inside.expected_V + _RARE > ratios_V * (outside.expected_V + _RARE)
    words_V = torch.zeros_like(inside.expected_V)
    words_V[
        [
            token
            for token in is_over_V[: tokenizer.size].nonzero()[:, 0].tolist()
            if token not in tokenizer.controls
            and any(map(_is_of_a_word, tokenizer.decode([token])))
        ]
    ] = 1
    return words_V


def _is_of_a_word(character: str) -> bool:
    """Part of a character's bytes counts too."""
    return character.isalnum() or character == "\N{REPLACEMENT CHARACTER}"


class Response:
    """Of one text, to logits that fall by `pushes_V` before any cap and `penalties_V` after it."""

    def __init__(
        self, outlook: Outlook, words_V: Tensor, pushes_V: Tensor, penalties_V: Tensor
    ) -> None:
        self._outlook, self._loss = outlook, float(outlook.text.losses_T.sum())
        self._words_TR, self._pushes_TR, self._penalties_TR = (
            values_V[outlook.tokens_TR] for values_V in (words_V, pushes_V, penalties_V)
        )
        self._logs_TR, self._before_T = outlook.shares_TR.log(), outlook.probability(words_V)

    def removed(self, amounts_T: Tensor) -> float:
        """`amounts_T` multiplies the fall at each token."""
        rows, changes_TR = self._changes(amounts_T)
        after = ((self._logs_TR[rows] + changes_TR).exp() * self._words_TR[rows]).sum()
        return float((self._before_T[rows].sum() - after) / self._before_T.sum().clamp(min=1e-12))

    def damage(self, amounts_T: Tensor) -> float:
        """The share by which the loss rises, as the mean of two estimates.

        The rise on the tokens that came is noisy, and the rise that the model expects, the KL, is
        blind to what the model gets wrong. Neither may cancel the other.
        """
        rows, changes_TR = self._changes(amounts_T)
        seen, expected = -changes_TR[:, -1].sum(), -(self._outlook.shares_TR[rows] * changes_TR)
        return float(seen.clamp(min=0) + expected.sum().clamp(min=0)) / (2 * self._loss)

    def _changes(self, amounts_T: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens at which it acts, and the change in their log-probabilities."""
        rows, cap = amounts_T.nonzero()[:, 0], self._outlook.cap
        changes_TR = -amounts_T[rows, None] * self._pushes_TR[rows]
        if cap is not None:
            logits_TR = self._outlook.logits_TR[rows]
            uncapped_TR = (logits_TR / cap).clamp(-1 + 1e-7, 1 - 1e-7).atanh()
            changes_TR = cap * (uncapped_TR + changes_TR / cap).tanh() - logits_TR
        changes_TR = changes_TR - amounts_T[rows, None] * self._penalties_TR[rows]
        return rows, changes_TR - (self._logs_TR[rows] + changes_TR).logsumexp(1, True)


@dataclass(frozen=True)
class Dial:
    """Edits that differ in one number, from `least` to `most`. More removes more, and costs more.

    `removed` is in the text that describes the behaviour, and `held_out` in such text as had no
    part in the fit. Under `trusted`, the edit fits that text too closely to meet a goal with.
    """

    operation: Callable[[float], Operation]
    removed: Callable[[float], float]
    held_out: Callable[[float], float]
    damage: Callable[[float], float]
    least: float
    most: float
    trusted: float

    def reaching(self, goal: float) -> "Setting":
        """The least that meets the goal, or else the most."""
        return self.at(self._turn(lambda value: self.removed(value) < goal, self.most)[1])

    def within(self, most_damage: float, goal: float) -> "Setting":
        """As near to the goal as the damage allows."""
        most = self.reaching(goal).value
        return self.at(self._turn(lambda value: self.damage(value) <= most_damage, most)[0])

    def at(self, value: float) -> "Setting":
        return Setting(self, value, self.removed(value), self.held_out(value), self.damage(value))

    def _turn(self, holds: Callable[[float], bool], most: float) -> tuple[float, float]:
        """Close values on either side of where it stops holding."""
        if holds(most):
            return most, most
        low, high = self.least, most
        for _ in range(_BISECTIONS):
            middle = round((low + high) / 2, 4)
            low, high = (middle, high) if holds(middle) else (low, middle)
        return low, high


@dataclass(frozen=True)
class Setting:
    dial: Dial
    value: float
    removed: float
    held_out: float
    damage: float

    @property
    def operation(self) -> Operation:
        return self.dial.operation(self.value)


def best_setting(dials: list[Dial], goal: float, most_damage: float | None) -> Setting:
    """The least damage that meets the goal. If that is too much, the most that the limit allows."""
    settings = [dial.reaching(goal) for dial in dials]
    met = [one for one in settings if one.removed >= goal and one.value >= one.dial.trusted]
    if met:
        best = min(met, key=lambda one: one.damage)
    else:
        best = max(settings, key=lambda one: one.removed)
    if most_damage is None or best.damage <= most_damage:
        return best
    return max((dial.within(most_damage, goal) for dial in dials), key=lambda one: one.held_out)


def curve(dials: list[Dial], chosen: Setting) -> list[dict[str, Any]]:
    """The chosen setting among those for some usual goals, from the least removed to the most."""
    settings = [chosen]
    for goal in _GOALS_SHOWN:
        found = best_setting(dials, goal, None)
        if all(abs(found.removed - one.removed) > 0.005 for one in settings):
            settings.append(found)
    return [
        {"removed": one.removed, "damage": one.damage, "chosen": one is chosen}
        for one in sorted(settings, key=lambda one: one.removed)
    ]


def draw(rows: list[dict[str, Any]], path: str | os.PathLike[str]) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import PercentFormatter

    if not rows:
        raise PrismError(
            f"no words tell of this behaviour, so it has no trade-off. Leave out {arg('picture')}."
        )
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="Removed", ylabel="Rise in loss on ordinary text")
    axes.plot([row["removed"] for row in rows], [row["damage"] for row in rows], "o-")
    [chosen] = (row for row in rows if row["chosen"])
    axes.plot(chosen["removed"], chosen["damage"], "o", markersize=12, label="this edit")
    # The last percent can cost a hundred times as much as the first half.
    axes.set_yscale("symlog", linthresh=1e-4, linscale=0.3)
    axes.set(xlim=(0, 1.02), ylim=(0, max(1e-3, 2 * max(row["damage"] for row in rows))))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.grid(alpha=0.3)
    axes.legend(loc="upper left")
    with replacing(Path(path)) as partial:
        figure.savefig(partial, format="png")
