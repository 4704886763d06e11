"""`evaluate`: one run's measurements, or two runs' and their paired differences."""

import os
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from prism.compute.runtime import Runtime
from prism.data.sequences import Sequences
from prism.data.tasks import Task, checked_template
from prism.data.tokenizer import Tokenizer
from prism.edits.edit import Edit, as_edits
from prism.errors import PrismError, arg
from prism.head.bank import Bank
from prism.inference.lm import LanguageModel, load
from prism.inference.scoring import Request, choice_lengths, encode_task, log_likelihoods
from prism.run import Run
from prism.uncertainty import ratio_interval, wilson
from training.bank.held_out import Predictor
from training.config.reading import DataOptions, EvaluationOptions
from training.config.settings import flattened, validate
from training.data.preparing.prepare import prepare_corpus
from training.data.readers.records import ReadStatistics
from training.data.readers.tasks import task_of
from training.evaluation.documents import Text, count_seen, first_texts, given_texts, texts_from
from training.evaluation.text import TextScores, score_text

# The manual's defaults for `tokens`: alone, and where only tasks are given.
_TOKENS = 100_000
_TOKENS_BESIDE_TASKS = 10_000
# These are in every result, as null if no text was read.
_TEXT_KEYS = (
    *("loss", "perplexity", "bits_per_byte"),
    *("prototype_loss", "top1_agreement", "content_agreement"),
)
# The data is compared by its content, and the others do not change what is learned.
_NOT_COMPARED = ("checkpoint.", "log.", "data.")


@dataclass(frozen=True)
class TaskScores:
    """`right` maps each kind of accuracy to whether each item was answered rightly."""

    task: Task
    right: dict[str, np.ndarray]
    cut_items: int

    def summary(self) -> dict[str, Any]:
        items = self.task.items
        result: dict[str, Any] = {"name": self.task.name, "items": len(items)}
        for key, right in self.right.items():
            result[key] = float(right.mean())
            result[f"{key}_interval"] = wilson(int(right.sum()), len(right))
        chance = float(np.mean([1 / len(item.choices) for item in items]))
        return result | {"chance": chance, "cut_items": self.cut_items}

    def minus(self, other: "TaskScores") -> dict[str, Any]:
        result: dict[str, Any] = {"name": self.task.name}
        for key, right in self.right.items():
            gains = right.astype(float) - other.right[key]
            result[key] = float(gains.mean())
            result[f"{key}_interval"] = ratio_interval(gains, np.ones_like(gains))
        return result


@dataclass(frozen=True)
class _Scores:
    run: Run
    text: TextScores | None
    tasks: list[TaskScores]
    notes: list[str]

    def summary(self) -> dict[str, Any]:
        return (
            {"run": str(self.run.path), **dict.fromkeys(_TEXT_KEYS)}
            | (self.text.summary() if self.text else {})
            | {"tasks": [task.summary() for task in self.tasks], "notes": self.notes}
        )

    def minus(self, other: "_Scores", same_tokenizer: bool) -> dict[str, Any]:
        text = self.text.minus(other.text, same_tokenizer) if self.text and other.text else {}
        pairs = zip(self.tasks, other.tasks, strict=True)
        return text | {"tasks": [ours.minus(theirs) for ours, theirs in pairs]}


def evaluate(
    run: str | os.PathLike[str],
    *,
    data: Any = None,
    tasks: Iterable[Any] = (),
    against: str | os.PathLike[str] | None = None,
    edits: Iterable[Edit | str | os.PathLike[str]] = (),
    all_ranks: bool = False,
    **options: Any,
) -> dict[str, Any]:
    """Measure a run on its held-out text, or on `data`, and on multiple-choice `tasks`.

    With `against`, that run is measured on the same text and items, and the result gains `other`
    and `difference` (this run minus the other). `edits` apply to this run alone, so the same run as
    `against` shows their effect. `options` are the flags of `prism evaluate`.
    With `all_ranks`, the processes of a launcher share the work, and each must make this call.
    """
    settings = validate(EvaluationOptions, options)
    if isinstance(tasks, Iterator):
        tasks = list(tasks)
    if isinstance(tasks, str | os.PathLike) or any(isinstance(t, Mapping) for t in tasks):
        tasks = [tasks]
    if settings.template is not None:
        checked_template(settings.template)
    runs = [Run(path) for path in (run, against) if path is not None]
    manifests = [one.record() for one in runs]
    read = [task_of(task, settings) for task in tasks]
    loaded = as_edits(edits)
    precision = "fp32" if any(one.precision() == "fp32" for one in runs) else "auto"
    runtime = Runtime.start(precision, all_ranks)
    models = [load(one.path, device=str(runtime.device)) for one in runs]
    models[0] = models[0].with_edits(*loaded)
    statistics = ReadStatistics()
    if loaded:
        names = ", ".join(edit.name for edit in loaded)
        statistics.note(f"{run} is measured with {names} applied.")
    tokenizer = models[0].corpus_tokenizer
    texts, on_training_text = _texts(runs[0], data, settings, tokenizer, bool(read), statistics)
    longest = min(lm.context for lm in models)
    if (context := settings.context or min(one.context(longest) for one in runs)) > longest:
        raise PrismError(
            f"{arg('context')} is {context:,}. Give at most the model's own, {longest:,}."
        )
    scores = [
        _score(one, lm, texts, read, context, settings.template, runtime)
        for one, lm in zip(runs, models, strict=True)
    ]
    result = scores[0].summary()
    result |= {"precision": runtime.precision, "on_training_text": on_training_text}
    result["notes"] = statistics.notes + result["notes"]
    if against is not None:
        same_tokenizer = tokenizer.reads_like(models[1].corpus_tokenizer)
        result["other"] = scores[1].summary()
        result["difference"] = scores[0].minus(scores[1], same_tokenizer)
        result["differing"] = _differing(manifests[0], manifests[1], same_tokenizer)
        if loaded:
            result["differing"]["edits"] = [len(loaded), 0]
    return result


def _texts(
    run: Run,
    data: Any,
    settings: EvaluationOptions,
    tokenizer: Tokenizer,
    has_tasks: bool,
    statistics: ReadStatistics,
) -> tuple[list[Text], bool]:
    """What to measure on, and whether it is the run's training text for want of other."""
    source: Iterable[Text] = ()
    on_training_text = False
    if data is not None:
        source = given_texts(data, settings, statistics, tokenizer)
    elif run.record()["corpus"]:
        corpus = run.corpus()
        on_training_text = corpus.conversations > 0 and corpus.train_tokens == corpus.token_count
        source = texts_from(corpus, 0 if on_training_text else corpus.train_tokens)
    if on_training_text:
        statistics.note(
            f"Nothing was held out, so this is on training text. Give other {arg('data')}."
        )
    most = settings.tokens
    if most is None:
        most = _TOKENS_BESIDE_TASKS if has_tasks and data is None else _TOKENS
    texts, is_all = first_texts(source, tokenizer, most)
    if not texts and not has_tasks:
        cause = f"{run.path} has no held-out text" if is_all else f"{arg('tokens')} is {most}"
        raise PrismError(f"{cause}, so there is nothing to measure. Give text with {arg('data')}.")
    if texts and not is_all:
        statistics.note(f"The text was cut at {most:,} tokens. {arg('tokens')} reads more.")
    if statistics.skipped or statistics.empty:
        statistics.note(
            f"{statistics.skipped:,} record(s) were skipped, and {statistics.empty:,} empty."
        )
    if any(isinstance(text, dict) for text in texts):
        statistics.note("Of a conversation, only the answers are scored.")
    return texts, on_training_text


@torch.no_grad()
def _score(
    run: Run,
    lm: LanguageModel,
    texts: list[Text],
    tasks: list[Task],
    context: int,
    template: str | None,
    runtime: Runtime,
) -> _Scores:
    encoded = [encode_task(lm, task, template) for task in tasks]
    text = None
    notes = []
    if texts:
        banks = _banks(run, lm, texts, context, runtime) if lm.model.head else None
        if banks and run.is_export:
            notes.append("The random bank is drawn from this very text, which favours it.")
        text = score_text(lm, texts, context, banks, runtime)
        for verb, read in {"trained": run.exposures(), "had its bank fitted": run.fitted()}.items():
            if seen := count_seen(texts, lm.corpus_tokenizer, read):
                notes.append(f"{run.path} {verb} on {seen:,} of these {len(texts):,} documents.")
    scored = []
    for task, items in zip(tasks, encoded, strict=True):
        scored.append(_score_task(lm, task, items, runtime))
        if cut := scored[-1].cut_items:
            notes.append(
                f"In {task.name}, {cut:,} prompt(s) lost their start, to fit the context of "
                f"{run.path}."
            )
    return _Scores(run, text, scored, notes)


def _banks(
    run: Run, lm: LanguageModel, texts: list[Text], context: int, runtime: Runtime
) -> tuple[Bank, Bank] | None:
    """The model's, and a random one from its corpus. An export has only the text at hand."""
    with tempfile.TemporaryDirectory() as folder:
        if run.is_export:
            is_templated = any(isinstance(one, dict) and "text" in one for one in texts)
            whole = DataOptions(holdout=0, control_tokens="tokens" if is_templated else "text")
            corpus = prepare_corpus(texts, Path(folder) / "text", whole, lm.corpus_tokenizer)
        else:
            corpus = run.corpus()
        sequences = Sequences(corpus, [corpus.train_span], context, corpus.conversations > 0)
        return Predictor.of(lm.model, runtime).banks(sequences)


def _differing(
    ours: dict[str, Any], theirs: dict[str, Any], same_tokenizer: bool
) -> dict[str, list[Any]]:
    def facts(manifest: dict[str, Any]) -> dict[str, Any]:
        settings = flattened(manifest["config"])
        return {key: settings[key] for key in settings if not key.startswith(_NOT_COMPARED)} | {
            "data.weights": settings.get("data.weights"),
            "corpus": manifest["corpus"] and manifest["corpus"]["fingerprint"][:12],
            "parent": manifest["parent"] and manifest["parent"]["model_fingerprint"][:12],
            "converted_from": manifest.get("converted_from"),
        }

    one, other = facts(ours), facts(theirs)
    pairs = {key: [one.get(key), other.get(key)] for key in one | other}
    differing = {key: pair for key, pair in pairs.items() if pair[0] != pair[1]}
    return differing if same_tokenizer else differing | {"tokenizer": ["one", "another"]}


def _score_task(
    lm: LanguageModel, task: Task, encoded: list[list[Request]], runtime: Runtime
) -> TaskScores:
    flat = log_likelihoods(lm.model, [request for item in encoded for request in item], runtime)
    if not np.isfinite(flat).all():
        raise PrismError(f"{lm.folder} gives scores that are not finite. Check its weights.")
    if editor := lm.model.editor():
        flat += [editor.length_bonus * len(one.continuation) for item in encoded for one in item]
    scores = np.split(flat, np.cumsum(list(map(len, encoded)))[:-1])
    labels = np.array([item.label for item in task.items])
    right = {"accuracy": np.array([item.argmax() for item in scores]) == labels}
    lengths = choice_lengths(task, encoded)
    scores = [item / length for item, length in zip(scores, lengths, strict=True)]
    right["normalised_accuracy"] = np.array([item.argmax() for item in scores]) == labels
    return TaskScores(task, right, sum(any(r.is_cut for r in item) for item in encoded))
