"""BM25, by bm25s, over words or over the model's tokens. A query has its context and its answer."""

from itertools import pairwise, product
from typing import Any

import bm25s
import numpy as np
from tokenizers import Tokenizer

from benchmarks.peers.job import NO_LABEL, Job, folder_bytes


def terms(job: Job, part: str, unit: str) -> list[list[str]]:
    tokens, labels = job.sequences[f"{part}_tokens"], job.sequences[f"{part}_labels"]
    ends = labels.shape[1] - (labels != NO_LABEL)[:, ::-1].argmax(1)
    sequences = [one[1:end].tolist() for one, end in zip(tokens, ends, strict=True)]
    if unit == "tokens":
        return [list(map(str, one)) for one in sequences]
    if unit == "tokens+pairs":
        return [[*map(str, one), *map(str, pairwise(one))] for one in sequences]
    texts = Tokenizer.from_file(str(job.folder / "tokenizer.json")).decode_batch(sequences)
    return bm25s.tokenize(texts, stopwords="en", return_ids=False, show_progress=False)


def build(job: Job, setting: dict[str, Any]) -> Any:
    index = bm25s.BM25(k1=setting["k1"], b=setting["b"])
    index.index(terms(job, "training", setting["unit"]), show_progress=False)
    return index


def main() -> None:
    job = Job()
    grid = product(("tokens", "tokens+pairs", "words"), (0.9, 1.5, 3.0, 8.0), (0.3, 0.75))
    settings: list[dict[str, Any]] = [
        dict(zip(("unit", "k1", "b"), values, strict=True)) for values in grid
    ]
    for setting in [job.request["setting"]] if "setting" in job.request else settings:
        with job.timing("build_seconds"):
            index = build(job, setting)
        queries = [query or [""] for query in terms(job, "query", setting["unit"])]
        if "timed" not in job.request:
            job.keep(setting, np.stack([index.get_scores(query) for query in queries]))
    for count in job.request.get("timed", []):

        def work(first: int, count: int = count) -> None:
            batch = [queries[(first + number) % len(queries)] for number in range(count)]
            index.retrieve(batch, k=10, show_progress=False)

        job.time_repeatedly(f"seconds_for_{count}", work, max(3, 30 // count))
        index.save(job.folder / "bm25")
        job.facts["bytes"] = folder_bytes(job.folder / "bm25")
    job.finish()


if __name__ == "__main__":
    main()
