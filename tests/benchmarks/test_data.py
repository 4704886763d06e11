import io
import json
import zipfile
from dataclasses import replace

import httpx
import pytest

from benchmarks.data import ORIGINS, TALES, digest, fetch, read

TOFU, OPENBOOKQA = "instructions/tofu_report.jsonl.gz", "tasks/openbookqa/train.jsonl.gz"


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def serving(status, content=b""):
    return httpx.Client(
        transport=httpx.MockTransport(lambda _: httpx.Response(status, content=content))
    )


def test_one_part_of_tofu_is_fetched_with_its_authors(tmp_path):
    rows = [{"task_id": part, "question": f"{n}?"} for part in "56" for n in range(21)]
    expected = [{"id": f"6-{n}", "author": "6-0", "question": f"{n}?"} for n in range(21)]
    expected[-1]["author"] = "6-1"
    origins = {TOFU: replace(ORIGINS[TOFU], digest=digest(expected))}
    assert fetch(tmp_path, serving(200, lines(rows)), origins)
    assert read(tmp_path / TOFU) == expected


def test_fetched_data_that_is_not_the_published_data_is_called_so(tmp_path, capsys):
    choices = [{"text": "ice", "label": "A"}, {"text": "fire", "label": "B"}]
    row = {"id": "1", "question": {"stem": "Hot?", "choices": choices}, "answerKey": "B"}
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr("OpenBookQA-V1-Sep2018/Data/Main/train.jsonl", lines([row]))
    assert not fetch(tmp_path, serving(200, content.getvalue()), {OPENBOOKQA: ORIGINS[OPENBOOKQA]})
    assert "differs from the published data" in capsys.readouterr().out
    item = {"id": "1", "context": "Hot?", "choices": ["ice", "fire"], "label": 1}
    assert read(tmp_path / OPENBOOKQA) == [item]


def test_what_cannot_be_fetched_is_named_with_its_origin(tmp_path, capsys):
    assert not fetch(tmp_path, serving(404))
    printed = capsys.readouterr().out
    assert f"{TOFU} could not be fetched" in printed
    assert f"{TALES} is yours to make" in printed
    assert all(origin.address in printed for origin in ORIGINS.values())
    with pytest.raises(SystemExit, match=r"python -m benchmarks\.data"):
        read(tmp_path / TOFU)
