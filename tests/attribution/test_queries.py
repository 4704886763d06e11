"""Spans, filters, copies, verbatim matches, and what a result says about itself."""

import json

import numpy as np
import pytest
import torch

from attribution import Attributor, build_index
from prism.errors import PrismError
from tests import world
from training import prepare

QUERY = ("The fox slept near", " the river. The owl sang")
EXACT = {"by": "document", "top": 9999, "exhaustive": True}


def scores(result):
    return {s.id: s.score for s in (*result.sources, *result.opposing)}


def test_a_span_is_its_tokens_part_of_the_whole(attributor):
    exact = EXACT | {"method": "influence"}
    whole = attributor.attribute(*QUERY, **exact)
    span = attributor.attribute(*QUERY, span="rive", **exact)
    assert "".join(token.token for token in span.tokens) == " river"
    columns = slice(1, 1 + len(span.tokens))
    expected = {s.id: sum(s.by_token[columns]) for s in (*whole.sources, *whole.opposing)}
    assert scores(span) == pytest.approx({k: v for k, v in expected.items() if v}, abs=1e-4)
    assert attributor.attribute(*QUERY, span=(columns.start, columns.stop), **exact) == span
    net = sum(token.support + token.opposition for token in whole.tokens)
    assert net == pytest.approx(sum(scores(whole).values()), rel=1e-4)


def test_a_whole_generation_is_the_models_own(attributor):
    result = attributor.attribute("The fox", max_new_tokens=12)
    assert result.completion == attributor.lm.generate("The fox", max_new_tokens=12, temperature=0)


def test_the_residual_share_agrees_with_the_explanation(attributor):
    explained, result = attributor.lm.explain(*QUERY).tokens, attributor.attribute(*QUERY)
    residuals = np.abs([token.residual for token in explained])
    carried = np.abs([sum(p.contribution for p in token.prototypes) for token in explained])
    assert result.residual_share == pytest.approx(
        residuals.sum() / (residuals + carried).sum(), rel=1e-3
    )
    assert [t.probability for t in result.tokens] == pytest.approx(
        [t.probability for t in explained], rel=1e-3
    )
    assert result.indexed_share == 1


def test_rival_facts_oppose(attributor):
    prompt, _ = world.FACTS["Quelm"]
    result = attributor.attribute(prompt, world.FACTS["Zorvia"][1], span=0, by="document")
    assert result.opposing[0].id == "Quelm"
    assert result.opposing[0].score < 0 < result.opposing[0].share


@pytest.mark.parametrize("method", ["profile", "influence", "curvature"])
def test_a_filter_keeps_its_documents_scores_and_no_others(attributor, method):
    def found(**conditions):
        return scores(attributor.attribute(*QUERY, method=method, **EXACT, **conditions))

    whole = found()
    assert found(where={"kind": "fact"}) == pytest.approx(
        {land: whole[land] for land in world.LANDS}
    )
    assert found(where={"document": ["Quelm", "Zorvia"]}, exclude={"id": "Quelm"}).keys() == {
        "Zorvia"
    }


def test_a_filter_acts_before_similarity_chooses_its_contexts(attributor):
    found = attributor.attribute(*QUERY, method="similarity", by="kind", where={"kind": "fact"})
    assert [source.id for source in found.sources] == ["fact"]


def test_a_token_that_the_corpus_lacks_is_said_to_have_no_evidence(attributor):
    result = attributor.attribute("The fox", "~")
    assert result.sources == []
    assert 'never has "~"' in result.notes[0]
    assert "no evidence" in result.notes[1]


def test_many_at_once_are_each_as_alone_on_any_number_of_threads(attributor):
    questions = [
        (f"The {a}" + " ran" * n, " to the river") for a in world.ANIMALS for n in range(4)
    ]
    torch.set_num_threads(2)
    try:
        together = list(attributor.attribute_many(questions, by="document"))
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)
    for result, question in zip(together, questions, strict=True):
        alone = attributor.attribute(*question, by="document")
        assert scores(result) == pytest.approx(scores(alone), rel=1e-3)


def test_copies_of_a_document_are_one_result_with_their_summed_score(copy_of_run, tmp_path):
    text = "They say: The capital of Quelm is Copper."
    documents = [{"id": name, "text": text} for name in "abc"] + [
        {"id": "d", "text": text + " Yes."}
    ]
    tokenizer = str(copy_of_run / "model")
    build_index(
        copy_of_run, data=prepare(documents, tmp_path / "more", tokenizer=tokenizer, holdout=0)
    )
    attributor = Attributor.open(copy_of_run)
    copied, single = attributor.attribute(*world.FACTS["Quelm"], by="document").evidence
    assert sorted([copied.id, *copied.copies]) == ["a", "b", "c"]
    each = attributor.attribute(*world.FACTS["Quelm"], by="id").evidence
    assert copied.score == pytest.approx(sum(one.score for one in each if one.id != "d"))
    assert (single.id, single.copies) == ("d", [])


def memorised():
    """From the middle of a document that was trained on many times."""
    text = world.fact_documents()[1]["text"]
    start = text.index("The capital", 200)
    words = text[start:].split()[:17]
    return " ".join(words[:2]), " " + " ".join(words[2:])


def test_a_long_verbatim_match_is_flagged_with_its_own_text(attributor):
    prompt, completion = memorised()
    result = attributor.attribute(prompt, completion, by="document")
    [match, *_] = result.verbatim
    [(start, end)] = match.marks
    assert (match.document, match.trained) == ("Quelm", True)
    assert match.text[start:end].endswith(completion)
    assert match.completion_tokens == len(result.tokens)
    assert {s.id: s.verbatim_tokens for s in result.sources}["Quelm"] == match.tokens
    assert attributor.attribute(*world.FACTS["Quelm"]).verbatim == []
    assert attributor.attribute(prompt, completion, exclude={"id": "Quelm"}).verbatim == []


def test_memorised_text_is_still_found_under_a_budget(copy_of_run):
    whole = build_index(copy_of_run)
    thinned = build_index(copy_of_run, budget=whole["bytes"] - 60 * whole["tokens"])
    assert thinned["entries"] < 0.3 * whole["tokens"]
    result = Attributor.open(copy_of_run).attribute(*memorised(), by="document")
    assert result.verbatim[0].document == "Quelm"
    assert result.indexed_share == thinned["entries"] / whole["tokens"]
    assert any("budget" in note for note in result.notes)


def test_a_result_is_a_frame_and_escaped_html(copy_of_run, prism_command, tmp_path):
    nasty = {"id": "<b>x", "title": "<script>1</script>", "text": "<img src=x> Copper"}
    (tmp_path / "nasty.jsonl").write_text(json.dumps(nasty))
    prism_command("index", copy_of_run, "--add", tmp_path / "nasty.jsonl")
    attributor = Attributor.open(copy_of_run)
    result = attributor.attribute("<i> is", " Copper", by="document")
    assert list(result.to_frame().query("kind == 'evidence'")["title"]) == [nasty["title"]]
    audit = attributor.audit([("<i> is", " Copper")], by="title")
    assert nasty["title"] in list(audit.to_frame()["id"])
    assert "&lt;script&gt;" in audit._repr_html_()
    for page in (result._repr_html_(), audit._repr_html_()):
        assert not any(tag in page for tag in ("<script", "<img", "<i>", "<b>x"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"span": "lake"}, "is not in the completion"),
        ({"span": "he"}, "stands 2 times"),
        ({"span": (2, 99)}, "START:END"),
        ({"against": QUERY[1]}, "is the completion itself"),
        ({"where": {"kind": "Fact"}}, 'no document has kind "Fact". Give `where` one such as'),
        (
            {"exclude": {"colour": "red"}},
            "`exclude` takes: document, origin, file, folder, subfolder, kind",
        ),
        ({"entries": 5, "method": "curvature"}, "influence alone"),
    ],
)
def test_a_bad_setting_is_named(attributor, settings, message):
    with pytest.raises(PrismError, match=message):
        attributor.attribute(*QUERY, **settings)
