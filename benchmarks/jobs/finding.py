"""Finding the source: the default method beside its baselines and its controls.

Shape suffixes: Q questions, R records.
"""

import json
import shutil
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import average_precision_score

from attribution import Attributor, build_index
from benchmarks import lora
from benchmarks.baselines import peers_job, run_peer
from benchmarks.jobs import rivals
from benchmarks.jobs.records import NO_SOURCE, SWAPPED, Dataset
from benchmarks.publish import Table
from benchmarks.workspace import kept, kept_array
from prism.model.folder import load_model, save_model
from prism.run import Run
from prism.storage.files import replacing

OURS = "**`change`, the default**"
_FIRST = 10
# A method's scores, at each of its settings.
Method = Callable[[], Iterable[np.ndarray]]


def _stacked(method: Method) -> np.ndarray:
    return np.stack(list(method()))


@dataclass(frozen=True)
class Job:
    """`folder` has the `model` that was tuned from `name` on `data`, and its `run`."""

    name: str
    folder: Path
    data: Dataset

    @cached_property
    def pairs(self) -> list[tuple[str, str]]:
        return [(one.prompt, one.answer) for one in self.data.questions]

    @cached_property
    def truth_QR(self) -> np.ndarray:
        ids = [one["id"] for one in self.data.records]
        return np.array([[name in one.sources for name in ids] for one in self.data.questions])

    @cached_property
    def _attributor(self) -> Attributor:
        return Attributor.open(self.folder / "run")

    def ours(self, method: str | None = None) -> list[np.ndarray]:
        return [self._attributor.score_matrix(self.pairs, chat=True, method=method)]

    def right_answer(self) -> list[np.ndarray]:
        pairs = [(one.prompt, one.right) for one in self.data.questions]
        return [self._attributor.score_matrix(pairs, chat=True)]

    def without_base(self, is_untuned: bool = False) -> list[np.ndarray]:
        """The same run with no base; and if untuned, with that in the model's place."""
        own, run = Run(self.folder / "run"), Run(self.folder / "control")
        left_out = ["base", *(["index", "changes"] if is_untuned else [])]
        with replacing(run.path) as new:
            shutil.copytree(own.path, new, ignore=shutil.ignore_patterns(*left_out))
        manifest = run.manifest() | {"base": None}
        if is_untuned:
            model = load_model(own.base_path)
            model.set_bank(self._attributor.index.bank)
            save_model(model, run.model_path)
            manifest["model_fingerprint"] = load_model(run.model_path).fingerprint()
        run.manifest_path.write_text(json.dumps(manifest))
        if is_untuned:
            build_index(run.path)
        scores_QR = Attributor.open(run.path).score_matrix(self.pairs, chat=True)
        shutil.rmtree(run.path)
        return [scores_QR]

    @cached_property
    def _asked(self) -> list[dict[str, str]]:
        return [{"question": prompt, "answer": answer} for prompt, answer in self.pairs]

    def bm25(self, python: Path) -> Iterable[np.ndarray]:
        job = peers_job(self.folder / "run", self._asked, self.folder / "peers")
        return run_peer(python, "BM25", job, {}).scores.values()

    def rivals(self) -> dict[str, Method]:
        examples = [lora.examples(some, self.name) for some in (self.data.records, self._asked)]
        tuned = str(self.folder / "model")

        def for_value() -> Iterable[np.ndarray]:
            for name in (self.name, tuned):
                yield from rivals.for_value(lora.pretrained(name), *examples)

        twin = self.name, self.data.records, self.pairs, self.folder / "twin"
        return {
            "RepT": lambda: rivals.rept(lora.pretrained(tuned), *examples),
            "For-Value": for_value,
            "A twin ledger": partial(rivals.twin_ledger, *twin),
        }

    def figures(self, scores_QR: np.ndarray) -> dict[str, float]:
        """Of as many first places as a question has true records, the share that those hold.

        A swapped fact has its first ten, and the area under the precision-recall curve.
        """
        shuffled_R = np.random.default_rng(0).permutation(scores_QR.shape[1])
        order_QR = shuffled_R[np.argsort(-scores_QR[:, shuffled_R], axis=1, kind="stable")]
        ranked_QR = np.take_along_axis(self.truth_QR, order_QR, 1)
        kinds_Q = np.array([one.kind for one in self.data.questions])
        if SWAPPED in kinds_Q:
            areas = map(average_precision_score, self.truth_QR, scores_QR)
            return {SWAPPED: ranked_QR[:, :_FIRST].mean(), "Its auPRC": np.mean(list(areas))}
        counts_Q = self.truth_QR.sum(1)
        is_first_QR = np.arange(ranked_QR.shape[1]) < counts_Q[:, None]
        hits_Q = (ranked_QR & is_first_QR).sum(1) / counts_Q.clip(min=1)
        kinds = [kind for kind in dict.fromkeys(kinds_Q.tolist()) if kind != NO_SOURCE]
        return {kind: hits_Q[kinds_Q == kind].mean() for kind in kinds}

    def compared(self, python: Path | None, with_rivals: bool) -> Table:
        """A method with settings gets its best for each column, on these very questions."""
        methods: dict[str, Method] = {
            OURS: self.ours,
            "With no base": self.without_base,
            "On the untuned model": partial(self.without_base, is_untuned=True),
        }
        if self.data.questions[0].right:
            methods["Asked about the right answer"] = self.right_answer
        methods["`profile`"] = partial(self.ours, "profile")
        if python:
            methods["BM25"] = partial(self.bm25, python)
        table = {}
        for name, method in (methods | (self.rivals() if with_rivals else {})).items():
            file = self.folder / f"{''.join(filter(str.isalnum, name))}.npy"
            tried = list(map(self.figures, kept_array(file, partial(_stacked, method))))
            table[name] = {column: max(one[column] for one in tried) for column in tried[0]}
        return table

    def blaming(self) -> Table:
        """How often some record is blamed; and then the precision and the recall of those."""

        def blamed() -> list[list[str] | None]:
            return [
                one.blamed for one in self._attributor.attribute_many(self.pairs, chat=True, top=1)
            ]

        by_kind: dict[str, list[tuple[set[str], frozenset[str]]]] = {}
        for ids, one in zip(
            kept(self.folder / "blamed.json", blamed), self.data.questions, strict=True
        ):
            kind = f"{one.kind}: {one.group}" if one.kind == NO_SOURCE else one.kind
            by_kind.setdefault(kind, []).append((set(ids), one.sources))
        table: dict[str, dict[str, Any]] = {}
        for kind, pairs in by_kind.items():
            row = table[kind] = {"Some record is blamed": np.mean([bool(ids) for ids, _ in pairs])}
            if judged := [(len(a & b) / len(a), len(a & b) / len(b)) for a, b in pairs if a and b]:
                row["Precision"], row["Recall"] = np.mean(judged, axis=0)
        return table
