"""The pretrained models that every part of the benchmark starts from."""

import json
from pathlib import Path

from prism.data.corpus import Corpus, is_corpus
from training import prepare, train
from training.preparing.shards import holdout_draw
from training.readers.options import ReadOptions
from training.readers.origins import origins_of
from training.readers.records import ReadStatistics

# Of the schools Wikipedia, this is about 5M tokens.
_PRETRAINING_SHARE = 0.2


def split_corpora(data: str, out: Path) -> tuple[Corpus, Corpus]:
    """The documents to pretrain on, and the others, which no model has seen."""
    if not is_corpus(out / "unseen"):
        out.mkdir(parents=True, exist_ok=True)
        [origin] = origins_of(data, ReadOptions())
        paths = out / "pretraining.jsonl", out / "unseen.jsonl"
        with paths[0].open("w") as pretraining, paths[1].open("w") as unseen:
            for document in origin.documents(ReadStatistics()):
                is_unseen = holdout_draw(document.text.encode()) >= _PRETRAINING_SHARE
                record = {"id": document.id, "text": document.text} | document.metadata
                print(json.dumps(record), file=unseen if is_unseen else pretraining)
        prepare(paths[0], out / "pretraining")
        prepare(paths[1], out / "unseen", tokenizer=str(out / "pretraining/tokenizer"), holdout=0)
    return Corpus(out / "pretraining"), Corpus(out / "unseen")


def pretrained(out: Path, tokens: str, dense: bool) -> Path:
    run = out / ("dense" if dense else "base")
    # The constants of `influence` were fitted on a model whose head saw every token.
    changes = {"tokens": tokens, "model.dense": dense, "head.stride": 1}
    train("tiny", out / "pretraining", run, changes=changes)
    return run
