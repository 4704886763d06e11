import gzip
import json
from types import SimpleNamespace

import datasets
import httpx
import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as parquet
import pytest

from prism import PrismError
from prism.data.corpus import Corpus
from tests.training.sample_files import CASES, EXPECTED, RECORDS, as_lines, read, write
from tests.world import stories
from training import prepare
from training.config.reading import ReadOptions
from training.data.readers import data_sets
from training.data.readers.origins import origins_of
from training.data.readers.records import ReadStatistics

pytestmark = pytest.mark.usefixtures("as_flags")


def test_formats_with_a_schema_give_the_same_documents(tmp_path):
    folder, table = tmp_path / "é [1]", pa.Table.from_pylist(RECORDS)
    folder.mkdir()
    parquet.write_table(table, folder / "a.parquet")
    write(folder, "b.parquet.gz", gzip.compress((folder / "a.parquet").read_bytes()))
    for name, new in (("stream.arrow", pa.ipc.new_stream), ("file.arrow", pa.ipc.new_file)):
        with new(str(folder / name), table.schema) as writer:
            writer.write_table(table)
    data_set = datasets.Dataset.from_list(RECORDS)
    data_set.save_to_disk(folder / "saved")
    splits = datasets.DatasetDict(test=data_set.select([0]), train=data_set)
    splits.save_to_disk(folder / "splits")
    for data in (
        *folder.iterdir(),
        data_set,
        splits,
        data_set.to_iterable_dataset(),
        iter(RECORDS),
    ):
        assert read(data) == EXPECTED, data


def test_the_documented_hub_commands_stream_files_of_the_real_schemas(prism_command, tmp_path):
    fineweb = {
        "text": "A page.",
        "id": "<urn:uuid:1>",
        "dump": "CC-MAIN-2013-20",
        "url": "http://a",
        "file_path": "s3://b",
        "language": "en",
        "language_score": 0.9,
        "token_count": 3,
        "score": 2.5,
        "int_score": 3,
    }
    card = "---\nconfigs:\n- config_name: sample-10BT\n"
    card += "  data_files:\n  - split: train\n    path: sample/10BT/*\n---\n"
    write(tmp_path, "fineweb-edu/README.md", card)
    for name, rows in {
        "fineweb-edu/sample/10BT/000.parquet": [fineweb] * 5,
        "TinyStories/data/train-00000-of-00001.parquet": [{"text": "Once."}, {"text": ""}],
        "TinyStories/data/validation-00000-of-00001.parquet": [{"text": "Not this."}],
    }.items():
        parquet.write_table(pa.Table.from_pylist(rows), write(tmp_path, name, ""))

    data = f"hf:{tmp_path}/fineweb-edu:sample-10BT"
    prism_command("prepare", "--data", data, "--max-documents", 3, "--out", tmp_path / "f")
    documents = list(Corpus(tmp_path / "f"))
    assert [(d.id, d.text, d.metadata["int_score"]) for d in documents] == [
        ("<urn:uuid:1>", "A page.", 3)
    ] * 3
    tiny = f"hf:{tmp_path}/TinyStories"
    summary = prism_command("prepare", "--data", tiny, "--out", tmp_path / "t", "--json").json
    assert (summary["documents"], summary["empty"]) == (1, 1)
    assert [text for _, text, _ in read(f"{tiny}::validation")] == ["Not this."]
    with pytest.raises(PrismError, match="hf:NAME:CONFIG:SPLIT"):
        read(f"{tiny}::nowhere")


def test_a_stream_goes_on_from_its_row_after_a_servers_fault(tmp_path, monkeypatch):
    def rows(status):
        for number, story in enumerate(stories(600)):
            if number == 400 and (tmp_path / status).exists():
                (tmp_path / status).unlink()
                httpx.Response(int(status), request=httpx.Request("GET", "/")).raise_for_status()
            yield story

    def read(status):
        (tmp_path / status).touch()
        stream = datasets.IterableDataset.from_generator(rows, gen_kwargs={"status": status})
        return [row.value["text"] for row in data_sets.read_data_set(stream, "rows", print)]

    monkeypatch.setattr(data_sets, "_SECONDS_BETWEEN_TRIES", (0,))
    assert read("502") == [story["text"] for story in stories(600)]
    with pytest.raises(PrismError, match="404"):
        read("404")


def in_every_form(name, folder):
    path = CASES / name
    data_set = datasets.Dataset(parquet.read_table(path))
    data_set.save_to_disk(folder / "saved")
    return [path, data_set, data_set.to_iterable_dataset(), folder / "saved"]


def conversations(data):
    [origin] = origins_of(data, ReadOptions())
    return [document.conversation for document in origin.documents(ReadStatistics())]


def test_a_column_of_mixed_types_is_read_as_its_values(tmp_path):
    for data in in_every_form("json-typed-answer.parquet", tmp_path):
        assert [one["messages"][1]["content"] for one in conversations(data)] == ["42", "Lima"]
    corpus = prepare(CASES / "json-typed-answer.parquet", tmp_path / "c", vocabulary=300)
    assert [corpus.record(number)["answer"] for number in range(2)] == [42, "Lima"]


@pytest.mark.parametrize("name", ["json-typed-messages", "tool-arguments-null-filled"])
def test_calls_and_schemas_are_read_as_they_were_written(name, tmp_path):
    for data in in_every_form(f"{name}.parquet", tmp_path):
        found = conversations(data)
        assert [one["messages"][1]["tool_calls"][0]["function"] for one in found] == [
            {"name": "weather", "arguments": {"city": "Oslo"}},
            {"name": "define", "arguments": {"word": "fjord"}},
        ]
        assert [one["tools"][0]["function"]["parameters"]["properties"] for one in found] == [
            {"city": {"type": "string"}},
            {"word": {"type": "string"}},
        ]


def test_a_null_that_was_written_stays():
    call = {"function": {"name": "look", "arguments": {"at": None}}}
    turns = [{"role": "user", "content": "Look."}, {"role": "assistant", "tool_calls": [call]}]
    column = pa.array([json.dumps(turns)], pa.json_())
    [found] = conversations(datasets.Dataset(pa.table({"messages": column})))
    assert found["messages"][1]["tool_calls"][0]["function"]["arguments"] == {"at": None}
    pages = datasets.Dataset.from_list([{"text": "a", "page": {"year": None}}])
    assert read(pages)[0][2] == {"page": {"year": None}}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A data set with the commits "old" and "new", each a folder. `main` is at the first."""
    hub = SimpleNamespace(main="old", load=datasets.load_dataset)
    for commit in ("old", "new"):
        for number in range(9):
            rows = [{"text": f"{commit} {number} {row}"} for row in range(3)]
            write(tmp_path / commit, f"train-{number}.jsonl", as_lines(rows))

    def info(api, name, revision=None):
        return SimpleNamespace(sha=revision or hub.main)

    def load(name, config, revision=None, **options):
        return hub.load(str(tmp_path / (revision or hub.main)), config, **options)

    monkeypatch.setattr(huggingface_hub.HfApi, "dataset_info", info)
    monkeypatch.setattr(datasets, "load_dataset", load)
    return hub


def test_a_resumed_job_reads_the_commit_that_it_began_with(
    hub, small_corpus, tmp_path, monkeypatch
):
    opened, read_data_set = [], data_sets.read_data_set

    def reading(data_set, name, note):
        if len(opened) == 5 and hub.main == "old":
            hub.main = "new"
            raise KeyboardInterrupt
        opened.append(name)
        return read_data_set(data_set, name, note)

    monkeypatch.setattr(data_sets, "read_data_set", reading)
    options = {"tokenizer": small_corpus, "holdout": 0}
    with pytest.raises(KeyboardInterrupt):
        prepare("hf:some/pages", tmp_path / "c", **options)
    corpus = prepare("hf:some/pages", tmp_path / "c", **options)
    assert [one.text for one in corpus] == [f"old {n} {row}" for n in range(9) for row in range(3)]
    assert corpus.manifest["origins"][0]["revision"] == "old"
    assert len(opened) == 9
    assert prepare("hf:some/pages", tmp_path / "c", **options).fingerprint == corpus.fingerprint
    with pytest.raises(PrismError, match="another --exclude"):
        prepare("hf:some/pages", tmp_path / "c", exclude="id=x", **options)


def test_a_new_corpus_takes_the_latest_commit_or_the_one_that_is_named(hub, tmp_path):
    hub.main = "new"
    for name, commit in (("hf:some/pages", "new"), ("hf:some/pages@old::train", "old")):
        corpus = prepare(name, tmp_path / f"c-{commit}", max_documents=1, vocabulary=300)
        assert corpus.document(0).text == f"{commit} 0 0"
        assert corpus.manifest["origins"][0]["revision"] == commit
