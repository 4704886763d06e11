"""Small files as people save them, and what the readers make of them."""

import csv
import io
import json

import pyarrow as pa
import pytest

from prism import PrismError
from tests.world import ROOT
from training.config.reading import ReadOptions
from training.data.readers.origins import origins_of
from training.data.readers.records import ReadStatistics

RECORDS = [
    {"id": "007", "title": "Café", "text": 'Señor Müller said: "2,5 €; fine".\nA second line…'},
    {"id": "8", "title": "2020-01-01", "text": "NA"},
    {"id": "9", "title": "Zoë’s", "text": "Plain text"},
]


EXPECTED = [(r["id"], r["text"], {"title": r["title"]}) for r in RECORDS]


CASES = ROOT / "tests/cases"


def read(data, statistics=None, **options):
    origins = origins_of(data, ReadOptions(**options))
    documents = [d for origin in origins for d in origin.documents(statistics or ReadStatistics())]
    return [(d.id, d.text, d.metadata) for d in documents]


def write(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def as_table(delimiter=",", records=RECORDS, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, records[0], delimiter=delimiter, lineterminator="\n", **options)
    writer.writeheader()
    writer.writerows(records)
    return text.getvalue()


def as_lines(records=RECORDS):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


def texts(data, statistics=None, **options):
    return [text for _, text, _ in read(data, statistics, **options)]


def refusal(data, **options):
    with pytest.raises(PrismError) as caught:
        read(data, **options)
    return str(caught.value)
