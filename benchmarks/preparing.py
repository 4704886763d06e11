"""`prism prepare` against the bare tokenizer, and at ten times the text."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import tokenizers

from benchmarks.timing import Cost, measure
from benchmarks.workspace import split_off_test

_BATCH_DOCUMENTS = 1000


def bare_seconds(definition: Path, texts: list[str]) -> float:
    """The tokenizer's fastest call, on text that is already in memory. Nothing is kept."""
    tokenizer = tokenizers.Tokenizer.from_file(str(definition))
    started = time.perf_counter()
    for start in range(0, len(texts), _BATCH_DOCUMENTS):
        for encoding in tokenizer.encode_batch_fast(texts[start : start + _BATCH_DOCUMENTS]):
            _ = encoding.ids
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", required=True, help="the text to prepare")
    parser.add_argument("--tokenizer", required=True, type=Path, help="a tokenizer.json")
    parser.add_argument("--repeats", type=int, default=2)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        once, _ = split_off_test(arguments.data, folder)
        records = [json.loads(line) for line in once.read_text().splitlines()]
        with (tenfold := folder / "tenfold.jsonl").open("w") as file:
            for copy in range(10):
                for record in records:
                    marked = {key: f"{copy} {record[key]}" for key in ("id", "text")}
                    print(json.dumps(record | marked), file=file)

        def prepare(data: Path, out: str) -> Cost:
            flags = ["--data", data, "--out", folder / out, "--tokenizer", arguments.tokenizer]
            return measure([sys.executable, "-m", "prism_scripts.prepare", *flags])

        bare, ours = [], []
        for repeat in range(arguments.repeats):
            bare.append(bare_seconds(arguments.tokenizer, [record["text"] for record in records]))
            ours.append(prepare(once, f"once-{repeat}"))
            # In the middle, since a shared machine's speed drifts over minutes.
            if repeat == (arguments.repeats - 1) // 2:
                large = prepare(tenfold, "tenfold")
    seconds, peak = median(c.seconds for c in ours), median(c.peak_bytes for c in ours)
    ratios = [alone / cost.seconds for alone, cost in zip(bare, ours, strict=True)]
    print(f"Bare {median(bare):.3g} s, prepare {seconds:.1f} s and {peak / 1e6:.0f} MB.")
    each = ", ".join(f"{ratio:.3g}" for ratio in ratios)
    print(f"Speed against the bare tokenizer: {median(ratios):.3g}, of [{each}].")
    print(
        f"Tenfold: {large.seconds / seconds:.1f}x the time, {large.peak_bytes / peak:.2f}x memory."
    )


if __name__ == "__main__":
    main()
