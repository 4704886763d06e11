"""A corpus in three parts: training, validation for choosing settings, and test for reporting."""

import json
from pathlib import Path

from training.preparing.shards import holdout_draw
from training.readers.options import ReadOptions
from training.readers.origins import origins_of
from training.readers.records import ReadStatistics

# The default share is held out for validation, and as much again for testing.
_TEST_DRAWS = (0.01, 0.02)


def split_off_test(data: str, folder: Path) -> tuple[Path, Path]:
    """Write the text to prepare, which still holds the validation part, and the test text."""
    rest, test = folder / "rest.jsonl", folder / "test.jsonl"
    folder.mkdir(parents=True, exist_ok=True)
    [origin] = origins_of(data, ReadOptions())
    with rest.open("w") as rest_file, test.open("w") as test_file:
        for document in origin.documents(ReadStatistics()):
            is_test = _TEST_DRAWS[0] <= holdout_draw(document.text.encode()) < _TEST_DRAWS[1]
            record = {"id": document.id, "text": document.text} | document.metadata
            print(json.dumps(record), file=test_file if is_test else rest_file)
    return rest, test
