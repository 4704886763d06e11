"""Finding the source: the default method beside its baselines and its controls.

Shape suffixes: Q questions, R records, F the first ten of a ranking, E whitened dimensions.
"""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.cluster import MiniBatchKMeans

from attribution import Attributor, build_index
from attribution.index.build import whole_text
from attribution.index.geometry import Whitening
from attribution.index.profiles import PROMPT_WEIGHT
from benchmarks.baselines import run_peer, write_job
from benchmarks.encoder import encoded
from benchmarks.jobs.records import IN_OTHER_WORDS, KINDS, NO_SOURCE, REWORDED, Dataset, Question
from benchmarks.publish import Table
from benchmarks.workspace import kept
from prism.compute.runtime import Runtime
from prism.compute.states import States, in_order, pass_over
from prism.data.corpus import Corpus
from prism.data.sequences import Sequences
from prism.head.bank import Bank
from prism.inference.lm import LanguageModel, load
from prism.model.folder import save_model
from prism.model.modeling import PrismForCausalLM
from prism.run import Run
from prism.storage.files import replacing
from prism.uncertainty import ratio_interval
from training import prepare

OURS = "**`profile`, the default**"
_FIRST = 10
_KMEANS_BATCH = 4096
_KMEANS_PASSES = 3

# The ids of the first ten records, for each question.
Rankings = list[list[str]]


def attributed(run: Path, questions: list[Question], method: str = "profile") -> dict[str, Any]:
    """By the public call, with its defaults."""
    if not Run(run).index_path.exists():
        build_index(run)
    pairs = [(one.prompt, one.answer) for one in questions]
    found = list(
        Attributor.open(run).attribute_many(
            pairs, chat=True, by="document", top=_FIRST, method=method
        )
    )
    return {
        "rankings": [[source.id for source in one.sources] for one in found],
        "warned": [not one.stands_out for one in found],
    }


def hits(rankings: Rankings, questions: list[Question]) -> np.ndarray:
    """Of as many first places as a question has true records, the share that those hold."""
    return np.array(
        [
            len(one.sources.intersection(ranking[: len(one.sources)])) / max(len(one.sources), 1)
            for ranking, one in zip(rankings, questions, strict=True)
        ]
    )


@dataclass(frozen=True)
class Job:
    """`folder` has the runs that `fine_tune` made from `data`."""

    folder: Path
    data: Dataset
    epochs: int

    @cached_property
    def _lm(self) -> LanguageModel:
        return load(self.folder / "tuned")

    @cached_property
    def _records(self) -> Sequences:
        return self._sequences(Run(self.folder / "base").corpus())

    @cached_property
    def _questions(self) -> Sequences:
        pairs = [{"question": one.prompt, "answer": one.answer} for one in self.data.questions]
        tokenizer = str(self._records.corpus.path / "tokenizer")
        corpus = prepare(pairs, self.folder / "questions", tokenizer=tokenizer, holdout=0)
        return self._sequences(corpus)

    def _sequences(self, corpus: Corpus) -> Sequences:
        sequences = whole_text(Run(self.folder / "tuned"), self._lm, corpus)
        if len(sequences) != len(corpus):
            raise SystemExit("a record is longer than the model's context")
        return sequences

    def _states(self, text: Sequences) -> States:
        model = self._lm.model
        return in_order(pass_over(model.states, text, np.arange(len(text)), Runtime(model.device)))

    @cached_property
    def _record_states(self) -> States:
        return self._states(self._records)

    @cached_property
    def _whitening(self) -> Whitening:
        return Whitening.fit(self._record_states.states_TD)

    def ours(self, method: str) -> dict[str, Any]:
        compute = partial(attributed, self.folder / "tuned", self.data.questions, method)
        return kept(self.folder / f"{method}.json", compute)

    def _by_another(self, name: str, model: PrismForCausalLM) -> list[Rankings]:
        """The tuned run with another model in it, so that only the model differs."""
        run = Run(self.folder / name)
        if not run.path.exists():
            with replacing(run.path) as new:
                left_out = shutil.ignore_patterns("index", "checkpoints", "*.safetensors")
                shutil.copytree(self.folder / "tuned", new, ignore=left_out)
                save_model(model, Run(new).model_path)
                manifest = Run(new).manifest() | {"model_fingerprint": model.fingerprint()}
                Run(new).manifest_path.write_text(json.dumps(manifest))
        return [attributed(run.path, self.data.questions)["rankings"]]

    def before_fine_tuning(self) -> list[Rankings]:
        return self._by_another("before", load(self.folder / "base").model)

    def k_means(self) -> list[Rankings]:
        """As many centres as the run has prototypes, of whitened directions."""
        model = load(self.folder / "tuned").model
        fitted = MiniBatchKMeans(
            model.config.prototypes,
            init="random",
            n_init=1,
            batch_size=_KMEANS_BATCH,
            max_iter=_KMEANS_PASSES,
            compute_labels=False,
            random_state=0,
        ).fit(self._whitening.directions(self._record_states.states_TD).cpu().numpy())
        metric_DD = self._whitening.projection_DE
        centres_KD = torch.from_numpy(fitted.cluster_centers_).to(metric_DD) @ metric_DD.inverse()
        bank = Bank(centres_KD, self._whitening.mean_D, model.config.active, metric_DD=metric_DD)
        model.set_bank(bank)
        return self._by_another("k-means", model)

    def mean_state(self) -> list[Rankings]:
        """The cosine of mean whitened states, with a prompt weighed as a profile weighs it."""

        def means(text: Sequences, states: States) -> torch.Tensor:
            scales_T = np.where(text.corpus.in_answers(states.positions_T), 1, PROMPT_WEIGHT)
            directions_TE = self._whitening.directions(states.states_TD).cpu()
            weighted_TE = torch.from_numpy(scales_T).float()[:, None] * directions_TE
            owners_T = torch.from_numpy(text.locate(states.positions_T)[0])
            sums = torch.zeros(len(text), weighted_TE.shape[1]).index_add(0, owners_T, weighted_TE)
            return F.normalize(sums, dim=-1)

        means_RE = means(self._records, self._record_states)
        means_QE = means(self._questions, self._states(self._questions))
        return self._ranked((means_QE @ means_RE.T).numpy())

    def sentence_encoder(self, name: str) -> list[Rankings]:
        records = self.data.others + self.data.records
        vectors_RE = encoded(name, [f"{one['question']} {one['answer']}" for one in records])
        vectors_QE = encoded(name, [f"{one.prompt} {one.answer}" for one in self.data.questions])
        return self._ranked(vectors_QE @ vectors_RE.T)

    def bm25(self, python: Path) -> list[Rankings]:
        asked = self._questions.read(np.arange(len(self._questions)))
        write_job(self.folder / "job", self._lm.model, self._records, asked)
        tried = run_peer(python, "BM25", self.folder / "job", {}).scores
        return [one for scores_QR in tried.values() for one in self._ranked(scores_QR)]

    def _ranked(self, scores_QR: np.ndarray) -> list[Rankings]:
        """As they are, and weighed by epochs, which our scores know. Ties are broken at random."""
        ids_R = np.array([one["id"] for one in self.data.others + self.data.records])
        epochs_R = np.where(np.arange(len(ids_R)) < len(self.data.others), 1, self.epochs)
        shuffled_R = np.random.default_rng(0).permutation(len(ids_R))
        rankings = []
        for weighted_QR in (scores_QR, scores_QR * epochs_R):
            first_QF = np.argsort(-weighted_QR[:, shuffled_R], axis=1, kind="stable")[:, :_FIRST]
            rankings.append(ids_R[shuffled_R[first_QF]].tolist())
        return rankings


def compared(
    job: Job, encoder: str, python: Path | None, is_quick: bool
) -> tuple[Table, dict[str, Any]]:
    """The table, and the figures behind it.

    A baseline with settings gets its best for each kind of question, on these very questions.
    """
    others: dict[str, tuple[str, Callable[[], list[Rankings]]]] = {
        "The cosine of mean states, alone": ("mean-state", job.mean_state)
    }
    if not is_quick:
        others["k-means in the place of the prototypes"] = ("k-means", job.k_means)
        others["The model before fine-tuning"] = ("before", job.before_fine_tuning)
    others["MiniLM"] = ("encoder", partial(job.sentence_encoder, encoder))
    if python:
        others["BM25"] = ("bm25", partial(job.bm25, python))
    tried = {OURS: [job.ours("profile")["rankings"]]}
    tried["`influence`"] = [job.ours("influence")["rankings"]]
    for name, (file, compute) in others.items():
        tried[name] = kept(job.folder / f"{file}.json", compute)

    questions = job.data.questions
    kinds_Q = np.array([one.kind for one in questions])
    table: dict[str, dict[str, Any]] = {name: {} for name in tried}
    by_behaviour = {}
    for kind in (kind for kind in KINDS if kind != NO_SOURCE):
        asked_Q = kinds_Q == kind
        best = {
            name: max((hits(one, questions)[asked_Q] for one in settings), key=np.mean)
            for name, settings in tried.items()
        }
        # The questions of one behaviour stand or fall together, so intervals resample behaviours.
        groups = np.array([one.group for one in questions])[asked_Q]
        names, numbers, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        for name, found in best.items():
            table[name][kind] = found.mean()
            if kind == IN_OTHER_WORDS:
                means = np.bincount(numbers, found) / sizes
                by_behaviour[name] = dict(zip(names.tolist(), means.tolist(), strict=True))
            if kind != REWORDED and name != OURS:
                leads = best[OURS] - found
                ends = ratio_interval(np.bincount(numbers, leads), sizes) or (0, 0)
                table[name][f"Our lead, {kind.lower()}"] = (leads.mean(), *ends)
    warned_Q = np.array(job.ours("profile")["warned"])
    warned = {kind: warned_Q[kinds_Q == kind].mean() for kind in KINDS}
    return table, {"warned": warned, "by_behaviour": by_behaviour}
