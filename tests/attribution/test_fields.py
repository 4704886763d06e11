import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from attribution import fields as module
from attribution.fields import Fields, value_text
from prism.data.shard import Shard
from prism.errors import PrismError
from tests.world import ROOT
from training import prepare
from training.data.preparing import shards


def fields_of(corpus):
    """`Fields` asks an index only which positions of which corpora it covers."""
    spaced = np.linspace(0, corpus.token_count - 1, 10).astype(int)
    return Fields(SimpleNamespace(segments=[SimpleNamespace(corpus=corpus, spaced=spaced)]))


def kept(corpus, where=None, exclude=None):
    passes = fields_of(corpus).filter(where, exclude).passes_at(corpus, corpus.predicted[0])
    return [corpus.document(number).id for number in np.flatnonzero(passes).tolist()]


@pytest.fixture(scope="module")
def nested(tmp_path_factory):
    data = ROOT / "tests/cases/corpus-nested-fields.jsonl"
    return prepare(data, tmp_path_factory.mktemp("nested") / "c", holdout=0, vocabulary=260)


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    records = [
        {"id": f"d{n}", "text": "a", "year": n, "meta": {"source": f"s{n}"}, "tags": [f"t{n}", "x"]}
        for n in range(3000)
    ]
    records[1234] |= {"Rare Thing": {"Naïve": [{"k": 1.5}]}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 200_000)
        return prepare(records, tmp_path_factory.mktemp("many") / "c", holdout=0, vocabulary=260)


@pytest.fixture
def rows_read(monkeypatch):
    counts, read = [], Shard.fields
    monkeypatch.setattr(
        Shard, "fields", lambda s, rows, name: counts.append(len(rows)) or read(s, rows, name)
    )
    return counts


def test_a_dotted_name_groups_and_filters_by_a_nested_field(nested):
    field = fields_of(nested).field("meta.source", "by")
    sources = [field.values[number] for number in field.numbers(nested, np.array([3, 0, 1, 2]))]
    assert sources == ["log", "timetable", "cookbook", "cookbook"]
    assert kept(nested, where={"Meta.Source": "cookbook"}) == ["b", "c"]
    assert kept(nested, exclude={"meta.source": ["cookbook", "log"]}) == ["a"]
    with pytest.raises(PrismError, match=r"takes: .*meta\.source, tags"):
        fields_of(nested).field("source", "by")


def test_a_filter_finds_a_value_among_a_lists_items(nested):
    assert kept(nested, exclude={"tags": "sea"}) == ["b"]
    assert kept(nested, where={"tags": "food"}) == ["b", "c"]
    assert kept(nested, where={"tags": '["food"]'}) == ["b"]
    with pytest.raises(PrismError, match='such as "travel", "sea", "food"'):
        kept(nested, where={"tags": "se"})


def test_conditions_may_be_written_as_on_the_command_line_or_held_in_any_collection(nested):
    assert kept(nested, where="meta.source=cookbook") == ["b", "c"]
    assert kept(nested, exclude=["meta.source=cookbook", "meta.source=log"]) == ["a"]
    for ids in (np.array(["b", "c"]), {"b": 1, "c": 2}.keys(), iter("bc")):
        assert kept(nested, where={"id": ids}) == ["b", "c"]


@pytest.mark.parametrize("argument", ["where", "exclude"])
@pytest.mark.parametrize("given", ["kind", "=fact", 3, [("kind", "fact")], {3: "fact"}], ids=str)
def test_any_other_condition_is_refused_by_name(attributor, argument, given):
    with pytest.raises(PrismError, match=f"`{argument}` has .* Give FIELD=VALUE"):
        attributor.attribute("The fox", " ran", **{argument: given})


@pytest.mark.parametrize(
    "condition",
    [
        {"id": "d1234"},
        {"document": "d1234"},
        {"year": 1234},
        {"meta.source": "s1234"},
        {"tags": "t1234"},
        {"rare-thing.naïve.k": 1.5},
    ],
    ids=str,
)
def test_a_rare_value_is_found_without_reading_the_other_documents(many, rows_read, condition):
    fields_of(many).filter(None, condition)
    assert 0 < sum(rows_read) <= 11
    assert kept(many, where=condition) == ["d1234"]


@pytest.mark.parametrize(
    ("name", "values"),
    [("yaer", []), ("source", []), ("meta.sorce", []), ("id", ["d"]), ("tags", ["t"])],
)
def test_a_mistake_is_refused_without_reading_every_document(many, rows_read, name, values):
    with pytest.raises(PrismError, match="no document has"):
        fields_of(many).field(name, "by", values)
    assert 0 < sum(rows_read) <= 10


words = st.text('aB 1_.é"\\{}[],:🚀\n', min_size=1, max_size=4)
json_values = st.recursive(
    words | st.integers(-9, 9) | st.booleans() | st.just(1.5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
)


@given(st.lists(st.dictionaries(words, json_values, max_size=4), min_size=1, max_size=8))
def test_the_search_leaves_out_no_document_that_has_the_value(nested, tmp_path_factory, records):
    deep = json.loads('{"k": ' * 6 + '"}"' + "}" * 6)
    records = [record | {"text": "a", "0": deep} for record in records]
    corpus = prepare(
        records, tmp_path_factory.mktemp("any") / "c", tokenizer=nested.path, holdout=0
    )
    for number, document in enumerate(corpus):
        for name in module.field_names(document.metadata):
            if (value := corpus.field(number, name)) is not None:
                for text in (None, value_text(value), *module.item_texts(value)):
                    assert number in np.concatenate(list(corpus.candidates(name, text)))
