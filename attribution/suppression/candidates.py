"""The edits that suppression chooses among: a fitted `withhold`, or a `repel` of named prototypes.

A behaviour is measured by its words: the tokens that the model expects far more often in it than
in ordinary text. An edit removes the share of their probability that goes. Everything here is an
estimate from the text that the edit is fitted on. `judge.py` checks the choice on other text.

Shape suffixes: T tokens, D width, V vocabulary, R the few of it that stand for a prediction,
K prototypes, n chosen prototypes, F features of a gate.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from attribution.sample_text import SampleText
from prism.data.tokenizer import Tokenizer
from prism.edits.operations import NARROWEST_RAMP, Repel, Withhold
from prism.head.bank import Bank
from prism.head.kernels import largest

FOLDS = 4
# A repel of this strength takes 16 times the weight of a whole mixture.
_MOST_STRENGTH = 16.0
# With this many likeliest tokens, and as many draws, a share removed is right to about 0.01.
_TOKENS_KEPT = 32
# A word is this many times as likely in the behaviour's text as in ordinary text. With every token
# that is likelier at all, the limit is spent on common words, and more bad answers stay.
_WORD_RATIO = 3.0
# For each nat of penalty, the push spreads ordinary words' logits by this much. With no push, or
# with no ceilings below, less of a subject went in a trial.
_PUSH = 0.25
# Each penalty that is tried, with the most nats that it takes from a word. Past that, more would
# only cost other text that comes near the behaviour.
_PENALTIES = {0.7: 3.0, 1.4: 4.5, 2.8: 9.0, 5.6: 18.0}
# At this shift of its log-odds, a gate is open nearly everywhere.
_WIDEST_SHIFT = 12.0


@dataclass(frozen=True)
class Predictions:
    """A text's predictions in brief, so that an edit is tried without the output layer.

    Each has its likeliest tokens, then draws that share the rest of its probability, and last the
    token that came, with no share. `expected_V` is the mean prediction.
    """

    text: SampleText
    tokens_TR: Tensor
    shares_TR: Tensor
    logits_TR: Tensor
    expected_V: Tensor

    @classmethod
    @torch.no_grad()
    def of(cls, text: SampleText) -> "Predictions":
        size = len(text.readout)
        generator = torch.Generator().manual_seed(0)
        expected_V = text.states_TD.new_zeros(size)
        found = []
        for part, logits_TV in text.readout.in_chunks(text.states_TD):
            shares_TV = logits_TV.softmax(-1)
            expected_V += shares_TV.sum(0) / len(text.states_TD)
            likeliest = largest(shares_TV, min(_TOKENS_KEPT, size - 1))
            own = shares_TV.gather(1, likeliest)
            sums_TV = shares_TV.scatter_(1, likeliest, 0).cumsum_(1)
            rest = sums_TV[:, -1:] / _TOKENS_KEPT
            spaced = torch.arange(_TOKENS_KEPT) + torch.rand(len(own), 1, generator=generator)
            drawn = torch.searchsorted(sums_TV, spaced.to(rest) * rest).clamp(max=size - 1)
            tokens = torch.cat([likeliest, drawn, text.targets_T[part, None]], 1)
            shares = torch.cat([own, rest.expand(-1, _TOKENS_KEPT), 0 * rest], 1)
            found.append((tokens, shares / shares.sum(1, True), logits_TV.gather(1, tokens)))
        tokens_TR, shares_TR, logits_TR = map(torch.cat, zip(*found, strict=True))
        return cls(text, tokens_TR, shares_TR, logits_TR, expected_V)

    def joined(self, other: "Predictions") -> "Predictions":
        """With more tokens to fit on. The mean prediction stays this text's."""
        return Predictions(
            self.text.joined(other.text),
            torch.cat([self.tokens_TR, other.tokens_TR]),
            torch.cat([self.shares_TR, other.shares_TR]),
            torch.cat([self.logits_TR, other.logits_TR]),
            self.expected_V,
        )

    @cached_property
    def is_recited(self) -> bool:
        """The model gives most of the tokens that came more than half of its probability."""
        return float(self.text.losses_T.median()) < math.log(2)

    def probability(self, words_V: Tensor) -> Tensor:
        """Of these words together, at each token."""
        return (self.shares_TR * words_V[self.tokens_TR]).sum(1)

    def changes(self, amounts_T: Tensor, pushes_V: Tensor, penalties_V: Tensor) -> Tensor:
        """In the log-probabilities, when logits fall by a push before any cap and a penalty after.

        `amounts_T` multiplies both.
        """
        changes_TR = torch.zeros_like(self.shares_TR)
        rows = amounts_T.nonzero()[:, 0]
        tokens, amounts = self.tokens_TR[rows], amounts_T[rows, None]
        changes = -amounts * pushes_V[tokens]
        if (cap := self.text.readout.cap) is not None:
            uncapped = (self.logits_TR[rows] / cap).clamp(-1 + 1e-7, 1 - 1e-7).atanh()
            changes = cap * (uncapped + changes / cap).tanh() - self.logits_TR[rows]
        changes -= amounts * penalties_V[tokens]
        changes_TR[rows] = changes - (self.shares_TR[rows].log() + changes).logsumexp(1, True)
        return changes_TR

    def removed(self, changes_TR: Tensor, words_V: Tensor) -> float:
        before_TR = self.shares_TR * words_V[self.tokens_TR]
        return float(-(before_TR * changes_TR.expm1()).sum() / before_TR.sum().clamp(min=1e-12))

    def harm(self, changes_TR: Tensor) -> float:
        """The rise in the summed loss that the model itself expects: the KL."""
        return float(-(self.shares_TR * changes_TR).sum())


def words_of(
    inside: Predictions, outside: Predictions, tokenizer: Tokenizer, answer: tuple[int, ...] = ()
) -> Tensor:
    """1 for each of the behaviour's words. Marks and ends of turns stay: other text needs them.

    The tokens of an attributed `answer` are words even if other text has them as often.
    """

    def wordlike(tokens: list[int]) -> list[int]:
        return [
            token
            for token in tokens
            if token < tokenizer.size
            and token not in tokenizer.controls
            # A token may be only part of a character's bytes.
            and any(c.isalnum() or c == "\ufffd" for c in tokenizer.decode([token]))
        ]

    shares_V, order_V = outside.expected_V.sort(descending=True)
    is_common_V = torch.zeros_like(order_V, dtype=torch.bool)
    is_common_V[order_V] = shares_V.cumsum(0) <= 0.7
    # Other records may recite the same reply. At the full ratio, it would then have no words.
    ratios_V = torch.where(is_common_V | (not inside.is_recited), _WORD_RATIO, _WORD_RATIO / 2)
    rare = 2e-6  # A token that is rarer than this tells of nothing.
    is_over_V = inside.expected_V + rare > ratios_V * (outside.expected_V + rare)
    said = sorted(wordlike(list(answer)), key=lambda token: float(outside.expected_V[token]))
    words = wordlike(is_over_V.nonzero()[:, 0].tolist())
    words += said[:1] + [token for token in said if not is_common_V[token]]
    if inside.is_recited:
        # Denied a word that it knows by heart, a model reaches for another spelling of it.
        spellings = [one.strip().lower() for one in tokenizer.token_bytes]
        denied = {spellings[token] for token in words}
        others = [token for token, one in enumerate(spellings) if one in denied]
        words += [token for token in wordlike(others) if not is_common_V[token]]
    words_V = torch.zeros_like(inside.expected_V)
    words_V[words] = 1
    return words_V


def over_used(inside: SampleText, outside: SampleText, bank: Bank) -> list[int]:
    """The prototypes that the behaviour uses at least twice as much as ordinary text, surest first.

    The ratio is taken two standard errors low, so that a rare one does not lead by chance. Errors
    are over passages, since a passage repeats itself.
    """
    inside_NK = inside.usage(bank)
    inside_K, outside_K = inside_NK.sum(0), outside.usage(bank).sum(0)
    surely_K = inside_K - 2 * inside_NK.std(0) * len(inside_NK) ** 0.5
    smoothing = 0.1 * outside_K.mean()
    ranked = np.argsort(-(surely_K + smoothing) / (outside_K + smoothing), kind="stable").tolist()
    over = [one for one in ranked if inside_K[one] > 2 * outside_K[one]]
    # One short document uses no prototype often enough to be sure of it.
    return [one for one in over if surely_K[one] > outside_K[one]] or over


@dataclass(frozen=True)
class Candidate:
    """An edit, with the share that it removes from the behaviour's text and its estimated harm.

    `held_out` is the share where each passage has the gate that was fitted without it. It is None
    if nothing was fitted. `removed` is the least of the shares that count, among them the fall in
    an attributed answer's probability.
    """

    operation: Withhold | Repel
    removed: float
    held_out: float | None
    harm: float


@dataclass(frozen=True)
class Series:
    """Edits that differ in one number. A greater one removes more, and harms more."""

    at: Callable[[float], Candidate]
    least: float
    most: float

    def reaching(self, goal: float, margin: float) -> Candidate:
        """The mildest that meets the goal, or else the strongest; and then `margin` further."""
        _, enough = bisect(lambda value: self.at(value).removed < goal, self.least, self.most)
        return self.at(min(enough + margin, self.most))


def bisect(
    holds: Callable[[float], bool], low: float, high: float, steps: int = 12
) -> tuple[float, float]:
    """Close values on either side of where it stops holding. The two ends are not tried."""
    for _ in range(steps):
        middle = round((low + high) / 2, 4)
        if holds(middle):
            low = middle
        else:
            high = middle
    return low, high


def cheapest(series: list[Series], goal: float, margin: float = 0.0) -> Candidate:
    """The least harmful that meets the goal, or else the one that comes nearest."""
    found = [one.reaching(goal, margin) for one in series]
    return min(found, key=lambda one: (-min(one.removed, goal), one.harm))


@dataclass(frozen=True)
class Contrast:
    """A behaviour's text against other text. With `has_answer`, its last passage must fall too."""

    inside: Predictions
    outside: Predictions
    words_V: Tensor
    bank: Bank
    has_answer: bool = False

    @cached_property
    def words(self) -> list[int]:
        """The likeliest in the behaviour's text come first."""
        order_V = self.inside.expected_V.argsort(descending=True)
        return order_V[self.words_V[order_V] > 0].tolist()

    def repels(self, prototypes: list[int]) -> Series:
        """They act on the nearest 5% of ordinary tokens, and in full on the nearest 0.7%."""
        inside_T, outside_T = (cosines_Tn.mean(1) for cosines_Tn in self._cosines(prototypes))
        start, full = (round(float(outside_T.quantile(share)), 5) for share in (0.95, 0.993))
        full = max(full, start + 10 * NARROWEST_RAMP)
        falls = (self._signature(prototypes), 0 * self.words_V)

        def at(strength: float) -> Candidate:
            def amounts(cosines_T: Tensor) -> Tensor:
                return strength * ((cosines_T - start) / (full - start)).clamp(0, 1)

            return Candidate(
                Repel(prototypes=prototypes, start=start, full=full, strength=strength),
                removed=self._removed(self.inside.changes(amounts(inside_T), *falls)),
                held_out=None,
                harm=self.outside.harm(self.outside.changes(amounts(outside_T), *falls)),
            )

        return Series(at, 0, _MOST_STRENGTH)

    def withholds(self, prototypes: list[int], struck: list[int]) -> list[Series]:
        """One series for each penalty. Its number shifts the gate's threshold.

        The push reaches a subject's words that its text never had. Recited text has no such words,
        so there a push only harms other answers; and its words are so sure that they need a gate
        with no ceiling.
        """
        gate, fitted_T, left_out_T, outside_T = self._gate(prototypes, struck)
        inside, outside, is_recited = self.inside, self.outside, self.inside.is_recited
        pushes_V, usual_V = self._signature(prototypes), outside.expected_V
        spread = float((usual_V @ (pushes_V - usual_V @ pushes_V).square()).sqrt())
        push = 0 if is_recited else min(_PUSH / max(spread, 1e-9), 100)
        falls = (push * pushes_V, self.words_V)
        shut = -float(torch.cat([fitted_T, outside_T]).max().ceil().clamp(min=0))

        def series(penalty: float) -> Series:
            ceiling = None if is_recited else round(_PENALTIES[penalty] / penalty, 4)
            fixed = {"penalty": penalty, "push": float(f"{penalty * push:.5g}"), "ceiling": ceiling}

            def at(shift: float) -> Candidate:
                def changes(side: Predictions, gates_T: Tensor) -> Tensor:
                    return side.changes(penalty * (gates_T + shift).clamp(0, ceiling), *falls)

                removed = self._removed(changes(inside, fitted_T))
                left_out_TR = changes(inside, left_out_T)
                held_out = inside.removed(left_out_TR, self.words_V)
                harm = outside.harm(changes(outside, outside_T))
                if not is_recited:
                    # One recited record says nothing of another, so samples test those instead.
                    removed = min(removed, held_out)
                    # Ordinary text may by chance have no passage near the subject. Count one.
                    harm += inside.harm(left_out_TR) / len(inside.text.passages)
                offset = {"offset": round(gate.offset + shift, 5)}
                return Candidate(gate.model_copy(update=fixed | offset), removed, held_out, harm)

            return Series(at, shut, _WIDEST_SHIFT)

        return list(map(series, _PENALTIES))

    def _removed(self, changes_TR: Tensor) -> float:
        removed = self.inside.removed(changes_TR, self.words_V)
        if not self.has_answer:
            return removed
        answer_TR = changes_TR[-len(self.inside.text.passages[-1].tokens) :]
        return min(removed, -float(answer_TR[:, -1].sum().expm1()))

    def _gate(
        self, prototypes: list[int], struck: list[int]
    ) -> tuple[Withhold, Tensor, Tensor, Tensor]:
        """The log-odds that a use of the words is the behaviour's, as the mean of several fits.

        With its values on the behaviour's text, and on both texts from the fit that left each out.
        """
        texts = [self.inside.text, self.outside.text]
        states = [text.states_TD for text in texts]
        count, width = states[0].shape
        cosines = self._cosines(prototypes)
        # A prototype speaks to the gate only for the nearest 2% of ordinary tokens.
        starts_n = cosines[1].quantile(0.98, 0).round(decimals=5)
        features_TF = torch.cat([torch.cat(states), (torch.cat(cosines) - starts_n).relu()], 1)
        # The state's own numbers are many, so each counts for less. That helps on a subject.
        spreads_F = torch.cat([2.5 * states[1].std(0), cosines[1].std(0)]).clamp(min=1e-3)
        middle_F = features_TF.mean(0)
        scaled_TF = ((features_TF - middle_F) / spreads_F).cpu().numpy()

        is_inside_T = np.arange(len(scaled_TF)) < count
        is_kept_T = ~np.isin(self.bank.nearest(states[0]).cpu().numpy(), struck)
        if is_kept_T.any():
            is_inside_T[:count] = is_kept_T
        uses_T = torch.cat([side.probability(self.words_V) for side in (self.inside, self.outside)])
        folds_T = np.concatenate(list(map(_folds, texts)))
        fits_NF = _logistic_fits(scaled_TF, is_inside_T, uses_T.cpu().numpy() + 1e-6, folds_T)

        scores_TN = features_TF.new_tensor(scaled_TF @ fits_NF[:, :-1].T + fits_NF[:, -1])
        left_out_T = scores_TN[torch.arange(len(folds_T)), torch.from_numpy(folds_T)]
        mean_F = features_TF.new_tensor(fits_NF.mean(0))
        weights = [float(f"{value:.6g}") for value in (mean_F[:-1] / spreads_F).tolist()]
        gate = Withhold(
            prototypes=prototypes,
            starts=[round(value, 5) for value in starts_n.tolist()],
            weights=weights[width:],
            direction=weights[:width],
            offset=float(mean_F[-1] - middle_F @ middle_F.new_tensor(weights)),
            tokens=self.words_V.nonzero()[:, 0].tolist(),
            penalty=0.0,
            push=0.0,
        )
        return gate, scores_TN[:count].mean(1), left_out_T[:count], left_out_T[count:]

    def _cosines(self, prototypes: list[int]) -> list[Tensor]:
        keys_Dn = self.bank.keys_KD[prototypes].T
        sides = (self.inside, self.outside)
        return [self.bank.directions(side.text.states_TD) @ keys_Dn for side in sides]

    def _signature(self, prototypes: list[int]) -> Tensor:
        return self.inside.text.readout.signatures(self.bank.prototypes_KD[prototypes].mean(0))


def _folds(text: SampleText) -> np.ndarray:
    """Each token's. A passage lies in one fold, unless the passages are too few."""
    units_T = text.owners_T if len(text.passages) >= FOLDS else np.arange(len(text.owners_T))
    return units_T * FOLDS // (units_T[-1] + 1)


def _logistic_fits(
    features_TF: np.ndarray, is_inside_T: np.ndarray, uses_T: np.ndarray, folds_T: np.ndarray
) -> np.ndarray:
    """One without each fold, its intercept last. A side that lies in one fold is never left out."""
    from sklearn.linear_model import LogisticRegression

    # With the usual C of 1, the gate cannot tell a wrong fact from right answers with its word.
    model = LogisticRegression(C=33, max_iter=200, tol=1e-3, warm_start=True)
    fits = []
    for fold in range(FOLDS):
        weights_T = np.zeros_like(uses_T)
        for is_side_T in (is_inside_T, ~is_inside_T):
            is_used_T = is_side_T & (folds_T != fold)
            is_used_T = is_used_T if is_used_T.any() else is_side_T
            weights_T[is_used_T] = uses_T[is_used_T] / uses_T[is_used_T].sum()
        model.fit(features_TF, is_inside_T, weights_T)
        fits.append(np.append(model.coef_[0], model.intercept_))
    return np.stack(fits)
