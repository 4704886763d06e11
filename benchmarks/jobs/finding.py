"""Finding the source: the default method beside its peers and its controls, on one job."""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.cluster import MiniBatchKMeans

from attribution import build_index
from attribution.index.build import passing_index, whole_text
from attribution.index.coverage import Part
from attribution.index.geometry import Whitening
from attribution.index.profiles import PROMPT_WEIGHT
from attribution.index.search import Index
from attribution.question import encode_questions
from attribution.scorers import Scorer, profile
from attribution.scorers.scores import Scope
from benchmarks.encoder import encoded
from benchmarks.sources.methods import Problem
from prism.data.sequences import Batch, Sequences
from prism.head.bank import Bank
from prism.lm import LanguageModel, load
from prism.query import Query, with_states
from prism.run import Run
from prism.runtime import Runtime
from prism.states import States, in_order, pass_over
from prism.uncertainty import ratio_interval

NO_SOURCE = "no source"
_FIRST = 10
_KMEANS_BATCH, _KMEANS_PASSES = 4096, 3


@dataclass(frozen=True)
class Job:
    """`units` are what is ranked, and `truth_QR` marks each question's true ones among them.

    A question of the kind "planted" is judged by its first ten, and any other by its first.
    `dense` is a model that trained without a bank, and `before` the one before fine-tuning.
    `no_residual` is `run` trained again with `head.residual=false`.
    """

    folder: Path
    run: Path
    dense: Path
    before: Path | None
    units: Sequences
    questions: list[tuple[str, str]]
    kinds: np.ndarray
    truth_QR: np.ndarray
    no_residual: Path | None = None

    def queries(self, lm: LanguageModel) -> list[Query]:
        chat = bool(self.units.corpus.conversations)
        queries = encode_questions(lm, self.questions, None, chat, "question")
        return with_states(lm.model, queries, profile.CONTEXT_TOKENS)

    @cached_property
    def _asked(self) -> tuple[Index, list[Query]]:
        if not Run(self.run).index_path.exists():
            build_index(self.run)
        index = Index.open(Run(self.run))
        return index, self.queries(index.lm)

    def _scores(self, index: Index, method: str, queries: list[Query]) -> np.ndarray:
        """With a last column that says whether anything stood out."""
        corpus, rows = self.units.corpus, []
        hashes, edges = (np.concatenate(some) for some in zip(*_starts(corpus), strict=True))
        order = hashes.argsort(kind="stable")
        for _, found in Scorer(method, index)(queries, Scope()):
            row = np.zeros(len(self.units))
            for segment in index.segments:
                own = found.within([segment])
                # The index may hold the same documents in other corpora.
                ours = order[hashes[order].searchsorted(segment.corpus.hashes(own.documents))]
                row += np.bincount(
                    self.units.locate(edges[ours] + own.offsets)[0], own.values, len(row)
                )
            rows.append(np.append(row, bool(found.stands_out)))
        return np.stack(rows)

    def ours(self, method: str, *without: str) -> np.ndarray:
        """`without` names parts of the likeness to leave out."""
        with patch.object(profile, "SHARES", profile.SHARES._replace(**dict.fromkeys(without, 0))):
            return self._scores(self._asked[0], method, self._asked[1])

    def _as_read(self, lm: LanguageModel) -> Sequences:
        return whole_text(Run(self.run), lm, self.units.corpus)

    def by_another(self, lm: LanguageModel, queries: list[Query]) -> np.ndarray:
        """The default method, on an index of the same text by another model or bank."""
        with tempfile.TemporaryDirectory() as folder:
            part, runtime = Part.of(self._as_read(lm), True), Runtime(lm.model.device)
            return self._scores(passing_index(lm, part, Path(folder), runtime), "profile", queries)

    def by_run(self, run: Path) -> np.ndarray:
        lm = load(run)
        return self.by_another(lm, self.queries(lm))

    @cached_property
    def _dense(self) -> tuple[LanguageModel, list[Query], States, Whitening]:
        lm = load(self.dense)
        text, runtime = self._as_read(lm), Runtime(lm.model.device)
        states = in_order(pass_over(lm.model.states, text, np.arange(len(text)), runtime))
        whitening = Whitening.fit(states.states_TD)
        queries = self._asked[1] if self.dense == self.run else self.queries(lm)
        return lm, queries, states, whitening

    def k_means(self) -> np.ndarray:
        """As many centres as the run has prototypes, of whitened directions."""
        lm, queries, states, whitening = self._dense
        config, metric_DD = self._asked[0].lm.model.config, whitening.projection_DE
        fitted = MiniBatchKMeans(
            config.prototypes,
            init="random",
            n_init=1,
            batch_size=_KMEANS_BATCH,
            max_iter=_KMEANS_PASSES,
            compute_labels=False,
            random_state=0,
        ).fit(whitening.directions(states.states_TD).cpu().numpy())
        centres_KD = torch.from_numpy(fitted.cluster_centers_).to(metric_DD) @ metric_DD.inverse()
        lm.model.set_bank(Bank(centres_KD, whitening.mean_D, config.active, metric_DD=metric_DD))
        return self.by_another(lm, queries)

    def mean_state(self) -> np.ndarray:
        """The cosine of mean whitened states, with a prompt weighed as a profile weighs it."""
        _, queries, states, whitening = self._dense
        positions, directions = states.positions_T, whitening.directions
        scales_T = torch.tensor(np.where(self.units.corpus.in_answers(positions), 1, PROMPT_WEIGHT))
        weighted_TE = scales_T[:, None].float() * directions(states.states_TD).cpu()
        owners_T = torch.from_numpy(self.units.locate(positions)[0])
        means_RE = torch.zeros(len(self.units), weighted_TE.shape[1])
        means_RE.index_add_(0, owners_T, weighted_TE)
        means_QE = torch.stack(
            [
                directions(query.states_TD).sum(0) + PROMPT_WEIGHT * directions(before_TD).sum(0)
                for query in queries
                if (before_TD := query.before_TD) is not None
            ]
        )
        return (F.normalize(means_QE.cpu(), dim=-1) @ F.normalize(means_RE, dim=-1).T).numpy()

    def sentence_encoder(self, name: str) -> np.ndarray:
        corpus, batch = self.units.corpus, self.units.read(np.arange(len(self.units)))
        if corpus.conversations:
            turns = ((one.conversation or {})["messages"] for one in corpus)
            texts = [" ".join(turn["content"] for turn in some) for some in turns]
        else:
            rows = zip(batch.targets, batch.counted, strict=True)
            texts = [corpus.tokenizer.decode(row[counted].tolist()) for row, counted in rows]
        texts += [f"{prompt} {completion.strip()}" for prompt, completion in self.questions]
        vectors = encoded(name, texts)
        return vectors[len(self.units) :] @ vectors[: len(self.units)].T

    def problem(self) -> Problem:
        lm = load(self.run)
        chat = bool(self.units.corpus.conversations)
        queries = encode_questions(lm, self.questions, None, chat, "question")
        lengths = np.array([len(query.tokens) for query in queries])
        tokens = np.stack([np.resize(query.tokens, lengths.max()) for query in queries])
        places, starts = np.arange(1, lengths.max()), np.array([query.start for query in queries])
        counted = (places >= starts[:, None]) & (places < lengths[:, None])
        batch = Batch(tokens[:, :-1], tokens[:, 1:], np.zeros_like(counted, int), counted)
        return Problem(self.folder, lm, self.units, batch)

    def hits(self, scores_QR: np.ndarray) -> np.ndarray:
        """Ties are broken at random."""
        shuffled = np.random.default_rng(0).permutation(len(self.units))
        order = shuffled[np.argsort(-scores_QR[:, shuffled], axis=1, kind="stable")[:, :_FIRST]]
        found = np.take_along_axis(self.truth_QR, order, 1)
        most = self.truth_QR.sum(1).clip(1, _FIRST)
        is_planted = np.char.startswith(self.kinds, "planted")
        return np.where(is_planted, found.sum(1) / most, found[:, 0])


def _starts(corpus: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    return [(hashes, edges[:-1]) for hashes, edges in corpus.hashes_and_edges()]


def compared(job: Job, encoder: str, python: Path | None, with_ekfac: bool) -> dict[str, Any]:
    """For each method and kind of question: its figure, and our lead with a paired interval."""
    ways: dict[str, Callable[[], np.ndarray]] = {
        "profile": partial(job.ours, "profile"),
        "influence": partial(job.ours, "influence"),
        "words alone": partial(job.ours, "profile", "state", "profile"),
        **{
            f"without the {part}": partial(job.ours, "profile", part)
            for part in profile.Shares._fields
        },
        "mean whitened state": job.mean_state,
        "dense, k-means": job.k_means,
        "MiniLM": partial(job.sentence_encoder, encoder),
    }
    for name, run in (("before fine-tuning", job.before), ("no residual", job.no_residual)):
        if run:
            ways[name] = partial(job.by_run, run)
    problem = job.problem()
    scores = {name: problem.kept(name, compute) for name, compute in ways.items()}
    tried = {name: [job.hits(some)] for name, some in scores.items()}
    if python:
        # BM25 gets its best setting for each kind, on these very questions.
        tried["BM25"] = list(map(job.hits, problem.peer(python, "BM25", {}).values()))
    if python and with_ekfac:
        request = {"setting": {"layers": "all", "damping": None}}
        tried["EK-FAC"] = list(map(job.hits, problem.peer(python, "EK-FAC", request).values()))
    result: dict[str, Any] = {}
    for kind in dict.fromkeys(job.kinds.tolist()):
        asked = job.kinds == kind
        warned = 1 - float(scores["profile"][asked, -1].mean())
        result[kind] = {"questions": int(asked.sum()), "warned": warned}
        for name, some in tried.items() if kind != NO_SOURCE else ():
            hits = max((one[asked] for one in some), key=np.mean)
            lead = ratio_interval(tried["profile"][0][asked] - hits, np.ones(len(hits)))
            result[kind][name] = {"found": float(hits.mean()), "our_lead_interval": lead}
    return result
