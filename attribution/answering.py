"""From questions to findings, and from findings to an `Attribution`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from attribution.aggregate import Grouping, Totals, excerpt
from attribution.indexed_model import IndexedModel
from attribution.query import Posed
from attribution.results import Attribution, TokenScore, Verbatim
from attribution.scorers.asking import Prediction
from attribution.scorers.influence import Scope
from attribution.scorers.named import MEANINGS, Method
from attribution.scorers.scores import Findings, Hits, Match
from prism.errors import arg
from prism.run import Exposure
from prism.terminal import quoted

EDITED = (
    "The edit changes the question alone: the completion, if it is the model's, and the "
    "probabilities in its scores. The index and the residual are the unedited model's."
)
_TOKENS_NAMED = 12


@dataclass(frozen=True)
class Answer:
    """The other completion's hits are negated, and have the columns after the first one's."""

    posed: Posed
    predictions: list[Prediction]
    findings: Findings

    @property
    def columns(self) -> int:
        return sum(len(side.places) for side in self.posed.sides)

    def hits(self, trained: bool) -> list[Hits]:
        return [hits for hits in self.findings.hits if hits.segment.part.trained == trained]


def answers(
    indexed: IndexedModel, method: Method, scope: Scope, posed: list[Posed]
) -> Iterator[Answer]:
    states = indexed.states(side for one in posed for side in one.sides)
    for one in posed:
        predictions = [indexed.predict(*next(states)) for _ in one.sides]
        findings, *others = (method(indexed, prediction, scope) for prediction in predictions)
        for other in others:
            first = len(one.sides[0].places)
            negated = [replace(h, columns=h.columns + first, scores=-h.scores) for h in other.hits]
            is_bounded = findings.is_bounded or other.is_bounded
            findings = Findings(findings.hits + negated, findings.matches, is_bounded)
        yield Answer(one, predictions, findings)


@dataclass(frozen=True)
class Reporter:
    indexed: IndexedModel
    exposures: list[Exposure]
    method: str
    grouping: Grouping
    top: int
    is_filtered: bool

    def totals(self, answer: Answer) -> tuple[Totals, Totals]:
        """Of the sources, and of the evidence."""
        sources, evidence = (
            Totals(answer.hits(trained), self.grouping, answer.columns) for trained in (True, False)
        )
        return sources, evidence

    def report(self, answer: Answer, totals: tuple[Totals, Totals]) -> Attribution:
        question, matches = answer.posed.question, answer.findings.matches
        sources, opposing, evidence, opposing_evidence = (
            kind.sources(sign, self.top, self.exposures, matches)
            for kind in totals
            for sign in (1, -1)
        )
        tokens, residual_share = self._tokens(answer)
        longest = sorted(matches, key=lambda match: (-match.length, not match.segment.part.trained))
        return Attribution(
            method=self.method,
            by=self.grouping.by,
            id=question.id,
            prompt=question.prompt,
            completion=answer.posed.completion,
            against=question.against,
            sources=sources,
            opposing=opposing,
            evidence=evidence,
            opposing_evidence=opposing_evidence,
            verbatim=[_verbatim(match, answer.posed) for match in longest[: self.top]],
            tokens=tokens,
            residual_share=residual_share,
            indexed_share=self.indexed.index.indexed_share,
            bounded=answer.findings.is_bounded,
            meaning=MEANINGS[self.method],
            notes=answer.posed.notes + self._notes(answer, tokens, bool(sources or evidence)),
        )

    def _tokens(self, answer: Answer) -> tuple[list[TokenScore], float]:
        index, label = self.indexed.index, self.indexed.lm.tokenizer.label
        targets = np.concatenate([side.targets for side in answer.posed.sides])
        support, opposition = np.zeros((2, len(targets)))
        for hits in answer.hits(index.has_sources):
            support += np.bincount(hits.columns, np.maximum(hits.scores, 0), len(targets))
            opposition += np.bincount(hits.columns, np.minimum(hits.scores, 0), len(targets))
        parts = [self.indexed.logit_parts(prediction) for prediction in answer.predictions]
        residuals = np.abs(np.concatenate([part[2].cpu() for part in parts]))
        wholes = residuals + np.abs(np.concatenate([part[1].sum(-1).cpu() for part in parts]))
        columns = (
            targets,
            np.arange(len(targets)) >= len(answer.posed.sides[0].places),
            np.concatenate([prediction.probabilities_T for prediction in answer.predictions]),
            residuals / wholes.clip(min=1e-12),
            support,
            opposition,
            np.sum([segment.lists.counts_V[targets] for segment in index.basis], axis=0),
        )
        tokens = [
            TokenScore(
                token=label(token),
                token_id=token,
                against=against,
                probability=probability,
                residual_share=share,
                support=raised,
                opposition=lowered,
                occurrences=count,
            )
            for token, against, probability, share, raised, lowered, count in zip(
                *(column.tolist() for column in columns), strict=True
            )
        ]
        return tokens, float(residuals.sum() / max(wholes.sum(), 1e-12))

    def _notes(self, answer: Answer, tokens: list[TokenScore], has_support: bool) -> list[str]:
        index, notes = self.indexed.index, []
        lacking = (t for t in tokens if not any(s.counts_V[t.token_id] for s in index.basis))
        if absent := list(dict.fromkeys(token.token for token in lacking)):
            named = ", ".join(map(quoted, absent[:_TOKENS_NAMED]))
            more = " and others" * (len(absent) > _TOKENS_NAMED)
            text = "training text" if index.has_sources else "text"
            notes.append(f"The indexed {text} never has {named}{more} as the next token.")
        if not has_support:
            text = "text that passes the filter" if self.is_filtered else "text"
            notes.append(f"The indexed {text} holds no evidence for this completion.")
        if answer.findings.is_bounded:
            notes.append(
                "Only the nearest part of the index was read, so totals are understated, most of "
                f"all for frequent tokens. {arg('exhaustive')} reads all."
            )
        if self.indexed.lm.edits:
            notes.append(EDITED)
        if index.is_thinned:
            notes.append("The index was thinned to a budget, so text with small scores is missing.")
        if (hidden := len(answer.findings.matches) - self.top) > 0:
            notes.append(f"{hidden:,} more verbatim match(es) are not listed. Raise {arg('top')}.")
        return notes


def _verbatim(match: Match, posed: Posed) -> Verbatim:
    corpus = match.segment.corpus
    positions = match.position + np.arange(match.length)
    shown = excerpt(corpus, match.document, positions)
    return Verbatim(
        tokens=match.length,
        completion_tokens=min(match.length, match.place + match.length - posed.prompt_tokens),
        text=shown.text,
        marks=shown.marks,
        start=shown.start,
        document=shown.document.id,
        title=shown.document.title,
        trained=match.segment.part.trained,
        place=(corpus.fingerprint, match.document),
    )
