"""What is called a source, and whether it is the right one."""

import csv
import json
import shutil

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from attribution import Attributor, build_index
from attribution.scorers import influence
from prism.data.corpus import Corpus
from prism.errors import PrismError
from prism.run import Run
from tests import world
from training import prepare, train

SECRET = ("The capital of Nimbor is", " Quartz")


def facts_found_first(attributor, method):
    return sum(
        attributor.attribute(*fact, by="document", top=1, method=method).sources[0].id == land
        for land, fact in world.FACTS.items()
    )


def ids(results):
    return {result.id for result in results}


@pytest.mark.parametrize("method", ["profile", "influence"])
def test_each_planted_fact_is_traced_to_its_own_document_first(attributor, method):
    assert facts_found_first(attributor, method) == len(world.FACTS)


def test_shuffled_scores_do_not_find_the_facts(attributor, monkeypatch):
    kernel, draw = influence.kernel, np.random.default_rng(0)
    monkeypatch.setattr(influence, "kernel", lambda *parts: draw.permutation(kernel(*parts)))
    assert facts_found_first(attributor, "influence") < len(world.FACTS) - 1


def test_the_marked_text_is_the_documents_own_and_holds_the_answer(attributor):
    prompt, answer = world.FACTS["Quelm"]
    [source] = attributor.attribute(prompt, answer, top=1).sources
    [text] = [d["text"] for d in world.fact_documents() if d["id"] == source.document]
    assert text[source.start :].startswith(source.text)
    assert {source.text[start:end] for start, end in source.marks} == {answer}
    assert source.times_trained > 1


def test_totals_agree_however_they_are_grouped(attributor):
    def scores(by):
        result = attributor.attribute("The fox slept near", " the river", by=by, top=10_000)
        # Summed over a whole kind of text, either side may cancel the other.
        for side in filter(None, (result.sources, result.opposing)):
            assert sum(source.share for source in side) == pytest.approx(1)
        return result.sources + result.opposing[::-1]

    passages, documents, kinds = scores("passage"), scores("document"), scores("kind")
    assert [s.score for s in documents] == sorted((s.score for s in documents), reverse=True)
    best = documents[0]
    own = [source.score for source in passages if source.document == best.id]
    assert best.score == pytest.approx(sum(own))
    assert ids(kinds) == {"story", "fact"}
    stories = sum(source.score for source in documents if source.id.startswith("story"))
    assert {kind.id: kind.score for kind in kinds}["story"] == pytest.approx(stories)
    assert all(sum(kind.by_token) == pytest.approx(kind.score, rel=1e-5) for kind in kinds)


@pytest.mark.parametrize("method", ["profile", "influence", "curvature", "similarity"])
def test_a_held_out_fact_is_evidence_at_most(copy_of_run, attributor, method):
    # All of its text: `similarity` finds a token only if its nearest prototype raises it.
    query = SECRET[0], world.secret_document(0.03)["text"].removeprefix(SECRET[0])
    result = attributor.attribute(*query, by="document", top=1000, method=method)
    assert "secret" not in ids(result.sources)
    assert result.evidence == []

    summary = build_index(copy_of_run, data=copy_of_run / "corpus")
    assert summary["evidence_tokens"] == np.diff(Corpus(copy_of_run / "corpus").heldout_span)
    result = Attributor.open(copy_of_run).attribute(*query, by="document", top=1000, method=method)
    assert "secret" not in ids(result.sources)
    assert "secret" in ids(result.evidence)
    assert not any(found.trained or found.times_trained for found in result.evidence)


def test_text_that_training_never_reached_is_never_a_source(tmp_path):
    documents = [
        {"id": str(number), "text": f"{story['text']} Password {chr(0x3B1 + number)}."}
        for number, story in enumerate(world.stories(24))
    ]
    train(world.small_config({"tokens": 300, "data.holdout": 0}), documents, tmp_path)
    [exposure] = Run(tmp_path).exposures()
    corpus = exposure.corpus
    times = exposure.times_at(np.arange(corpus.token_count))
    reached = {corpus.document(n).id for n in corpus.locate(np.flatnonzero(times))[0].tolist()}
    assert 0 < len(reached) < len(documents)

    assert build_index(tmp_path)["tokens"] == np.count_nonzero(times)
    build_index(tmp_path, add=corpus)
    attributor, as_evidence = Attributor.open(tmp_path), set()
    for document in documents:
        result = attributor.attribute("Password", document["text"][-3:], by="document", top=100)
        assert ids(result.sources) <= reached
        as_evidence |= ids(result.evidence)
    assert as_evidence >= {document["id"] for document in documents} - reached


def test_added_text_is_evidence_and_leaves_the_sources_as_they_were(
    copy_of_run, attributor, prism_command, tmp_path
):
    fact = world.FACTS["Zorvia"]
    copy = world.fact_documents()[0] | {"id": "copy"}
    lines = [{"id": "new", "text": f"They say: {''.join(fact)}."}, copy]
    (tmp_path / "more.jsonl").write_text("\n".join(map(json.dumps, lines)))
    for _ in range(2):
        prism_command("index", copy_of_run, "--add", tmp_path / "more.jsonl", "--json").json  # noqa: B018
        result = Attributor.open(copy_of_run).attribute(*fact, by="document")
        assert result.sources == attributor.attribute(*fact, by="document").sources
        assert [found.id for found in result.evidence] == ["new"]


def test_other_weights_are_refused_and_then_have_only_evidence(copy_of_run):
    path = copy_of_run / "model" / "model.safetensors"
    tensors = load_file(path)
    tensors["backbone.norm.weight"] += 1e-3
    save_file(tensors, path, {"format": "pt"})
    with pytest.raises(PrismError, match="built for other weights"):
        Attributor.open(copy_of_run)
    assert build_index(copy_of_run)["trained_tokens"] == 0
    assert Attributor.open(copy_of_run).attribute(*world.FACTS["Quelm"]).sources == []


def test_a_child_runs_sources_include_its_parents_text(facts_run, tmp_path):
    changes = {"model.width": 64, "model.layers": 2, "model.context": 32, "head.prototypes": 64}
    news = [{"id": f"news-{n}", "text": f"The capital of Quelm is Copper. {n}"} for n in range(5)]
    train(world.small_config(changes), news, tmp_path, parent=facts_run)
    build_index(tmp_path)
    result = Attributor.open(tmp_path).attribute(*world.FACTS["Quelm"], by="document", top=20)
    assert {"Quelm", "news-0"} <= ids(result.sources)


def test_a_run_moves_whole_and_finds_a_shared_corpus_that_moved_with_it(tmp_path):
    corpus = prepare(world.stories(30), tmp_path / "here/corpus", vocabulary=300)
    train(world.small_config(), corpus, tmp_path / "here/run")
    build_index(tmp_path / "here/run")
    before = Attributor.open(tmp_path / "here/run").attribute("The fox", " ran")
    (tmp_path / "here").rename(tmp_path / "thére")
    assert Attributor.open(tmp_path / "thére/run").attribute("The fox", " ran") == before
    shutil.rmtree(tmp_path / "thére/corpus")
    with pytest.raises(PrismError, match="needs the corpus"):
        Attributor.open(tmp_path / "thére/run")


def test_users_text_cannot_drive_a_terminal_or_become_a_formula(
    copy_of_run, prism_command, tmp_path
):
    nasty = {
        "id": "=1+1",
        "title": "@SUM(A1) \x1b[2J [bold]x[/]",
        "text": "-2+3 \x1b[2J\x07\u202e🦊狐 Amber",
    }
    (tmp_path / "nasty.jsonl").write_text(json.dumps(nasty))
    prism_command("index", copy_of_run, "--data", tmp_path / "nasty.jsonl")
    query = ["attribute", copy_of_run, "--prompt", "x", "--completion", nasty["text"][4:]]
    # Whichever of these tokens score most, the excerpt around them reaches both ends of the text.
    query += ["--span", "🦊"]
    shown = prism_command(*query, "--by", "document", "--csv", tmp_path / "out.csv").out
    assert not {"\x1b", "\x07", "\u202e"} & set(shown)
    assert "[bold]x[/]" in shown
    assert prism_command(*query, "--json").json["evidence"][0]["text"] == nasty["text"]
    with (tmp_path / "out.csv").open(encoding="utf-8-sig") as file:
        [row] = csv.DictReader(file)
    assert (row["id"], row["title"][:5], row["text"][:5]) == ("'=1+1", "'@SUM", "'-2+3")
    assert "\x1b" not in "".join(row.values())
