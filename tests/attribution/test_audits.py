import csv
import json

import numpy as np
import pytest

from prism import limits
from prism.run import Run
from tests import world

# Each fact alone, and after the sentence that comes before it in training. After words that it
# never saw, what the toy predicts would be luck.
QUESTIONS = [
    (lead + prompt, answer)
    for at, (land, (prompt, answer)) in enumerate(world.FACTS.items())
    for lead in (
        "",
        f"Traders from {land} sell {world.CITIES[at - 1]} and {world.CITIES[at - 3]}. ",
    )
]
CONTROLS = [(f"The {a} {deed} the", " river") for a in world.ANIMALS for deed in world.DEEDS[:2]]


def shares_of(attributor, questions, name):
    results = attributor.attribute_many(questions, by="kind", top=9)
    return np.array([sum(s.share for s in result.sources if s.id == name) for result in results])


def test_totals_are_the_means_of_the_single_results(attributor, facts_run):
    audit = attributor.audit(QUESTIONS, controls=CONTROLS, by="kind")
    fact = audit.sources[0]
    shares, usual = (shares_of(attributor, some, "fact") for some in (QUESTIONS, CONTROLS))
    assert (fact.id, audit.questions, audit.controls) == ("fact", 16, 16)
    assert (fact.share, fact.control_share) == pytest.approx(
        (shares.mean(), usual.mean()), rel=1e-4
    )
    assert fact.enrichment == pytest.approx(shares.mean() / usual.mean(), rel=1e-4)
    assert 1 < fact.enrichment_interval[0] < fact.enrichment < fact.enrichment_interval[1]

    results = attributor.attribute_many(QUESTIONS, by="kind")
    scores = np.array([result.sources[0].score for result in results])
    assert fact.score == pytest.approx(scores.mean(), rel=1e-4)
    assert np.ptp(fact.score_interval) == pytest.approx(2 * 1.96 * scores.std() / 4, rel=0.15)

    [exposure] = Run(facts_run).exposures()
    corpus = exposure.corpus
    documents = corpus.locate(np.flatnonzero(exposure.times_at(np.arange(corpus.token_count))))[0]
    tokens = sum(corpus.field(number, "kind") == "fact" for number in documents.tolist())
    assert (fact.indexed_tokens, fact.score_per_token) == (tokens, fact.score / tokens)


def test_questions_against_themselves_show_no_enrichment(attributor):
    for total in attributor.audit(CONTROLS, controls=CONTROLS, top=5).sources:
        assert total.enrichment == pytest.approx(1, rel=1e-4)
        assert total.enrichment_interval[0] < 1 < (total.enrichment_interval[1] or np.inf)


def test_a_few_questions_get_no_interval_and_held_out_controls(attributor):
    audit = attributor.audit(QUESTIONS[:2])
    assert (audit.sources[0].id, audit.sources[0].share_interval) == ("Zorvia", None)
    assert audit.controls == 200
    assert "held-out" in audit.notes[0]


@pytest.mark.parametrize("ending", ["jsonl", "csv"])
def test_a_file_of_questions_is_streamed_to_a_file(prism_command, facts_run, tmp_path, ending):
    with (tmp_path / "asked.csv").open("w", newline="") as file:
        rows = [(f"=q{n}", *question) for n, question in enumerate(QUESTIONS)]
        csv.writer(file).writerows([("ID", "Prompt", "Completion"), *rows])
    out = tmp_path / f"found.{ending}"
    command = ["audit", facts_run, "--questions", tmp_path / "asked.csv", "--top", 1, "--out", out]
    assert "enrichment" in prism_command(*command, "--controls", tmp_path / "asked.csv").out
    with out.open(encoding="utf-8-sig") as file:
        if ending == "csv":
            found = [
                (r["question"], r["completion"], r["id"])
                for r in csv.DictReader(file)
                if float(r["score"]) > 0
            ]
        else:
            found = [
                ("'" + r["id"], r["completion"], r["sources"][0]["id"])
                for r in map(json.loads, file)
            ]
    assert found == [(f"'=q{n}", q[1], world.LANDS[n // 2]) for n, q in enumerate(QUESTIONS)]
    assert "already exists" in prism_command(*command).error


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (['{"prompt": "a"}', '{"text": "b"}'], 'line 2: no "prompt" field'),
        (['{"prompt": "a", "answer": " b"}'], 'has "answer" and no "completion"'),
        (
            [
                '{"prompt": "a"}',
                json.dumps({"prompt": "a", "completion": " fox" * (limits.QUERY_TOKENS + 1)}),
            ],
            "q.jsonl, line 2: the completion has",
        ),
        ([], "holds no questions"),
    ],
)
def test_a_bad_question_is_named_before_any_work(
    prism_command, facts_run, tmp_path, lines, message
):
    (tmp_path / "q.jsonl").write_text("\n".join(lines))
    flags = ["--questions", tmp_path / "q.jsonl", "--out", tmp_path / "out.jsonl"]
    assert message in prism_command("audit", facts_run, *flags).error
    assert not (tmp_path / "out.jsonl").exists()


def test_controls_from_a_few_documents_come_with_a_warning(attributor):
    questions = list(world.FACTS.values())[:1]
    assert any("come from only" in note for note in attributor.audit(questions).notes)
    given = attributor.audit(questions, controls=[("The fox", " sang")])
    assert not any("come from only" in note for note in given.notes)
