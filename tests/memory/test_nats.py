"""Sources in nats, and the other questions that a ledger answers."""

import json
from collections import Counter

import numpy as np
import pytest
import torch

import prism
from attribution import Attributor, prove, select
from attribution.blame import BASE_ANSWER, by_nats
from prism.inference.query import Query
from prism.memory.ledger import Ledger
from prism.run import Run
from tests import chat_world, memory_world, world
from tests.memory_world import ASKED, SECRET, SETTINGS
from training import replayer, train

ANSWER = "It is Copper."
ALL = {"by": "document", "top": 999}


@pytest.fixture(scope="module")
def attributor(run):
    return Attributor.open(run)


def nats_of(found):
    return {one.id: one.nats for one in found.sources + found.opposing}


def test_a_records_nats_are_its_part_of_the_values_integrated_along_the_path(
    attributor, plain, run
):
    found = attributor.attribute(ASKED, ANSWER, **ALL)
    context, targets = found.context, [token.token_id for token in found.tokens]
    codes = plain.codes(context + targets[:-1])
    mix = codes @ plain.values

    def log(mix):
        return float(plain.log_probability(context, targets, mix))

    assert found.gain == pytest.approx(log(mix) - log(0 * mix), abs=2e-3)
    assert sum(nats_of(found).values()) + found.unexplained == pytest.approx(found.gain, abs=1e-4)
    assert abs(found.unexplained) < 0.02 * abs(found.gain) + 0.02
    assert sum(t.support + t.opposition for t in found.tokens) == pytest.approx(
        found.gain, abs=1e-4
    )
    corpus = Run(run).corpus()
    for source in (found.sources[0], found.opposing[0]):
        names = [source.id, *source.copies]
        spans = [range(*corpus.document_span(n)) for n, one in enumerate(corpus) if one.id in names]
        own = codes @ plain.summed(counts=lambda at, spans=spans: any(at in one for one in spans))
        # By finite differences, so that no gradient is taken on trust.
        slopes = [
            (log(share * mix + 1e-2 * own) - log(share * mix - 1e-2 * own)) / 2e-2
            for share in (np.arange(24) + 0.5) / 24
        ]
        assert source.nats == source.score == pytest.approx(np.mean(slopes), rel=0.05, abs=0.1)


def test_totals_by_passage_field_span_and_against_all_add_up(attributor):
    whole = attributor.attribute(ASKED, ANSWER, **ALL)
    for by in ("passage", "kind"):
        parts = nats_of(attributor.attribute(ASKED, ANSWER, by=by, top=999))
        assert sum(parts.values()) == pytest.approx(sum(nats_of(whole).values()), abs=1e-4)
    count = len(whole.tokens)
    spans = [attributor.attribute(ASKED, ANSWER, span=one) for one in ((0, 2), (2, count))]
    assert sum(one.gain for one in spans) == pytest.approx(whole.gain, abs=1e-3)
    other = attributor.attribute(ASKED, "Vexing.", **ALL)
    both = attributor.attribute(ASKED, ANSWER, against="Vexing.", **ALL)
    assert both.gain == pytest.approx(whole.gain - other.gain, abs=1e-3)
    expected = Counter(nats_of(whole))
    expected.subtract(nats_of(other))
    assert nats_of(both) == pytest.approx(dict(expected), abs=1e-4)
    talk = attributor.attribute(ASKED, ANSWER, where="kind=talk", **ALL)
    assert nats_of(talk) == pytest.approx(
        {k: v for k, v in nats_of(whole).items() if k in world.ANIMALS}
    )
    assert (talk.gain, talk.unexplained) == (whole.gain, whole.unexplained)


def test_a_query_longer_than_the_context_and_an_edited_one_still_sum_to_their_gain(attributor):
    prompt = " ".join(one["text"] for one in world.stories(6))
    long = attributor.attribute(prompt[:200], prompt[200:], **ALL)
    assert len(long.context) + len(long.tokens) > 96
    used = attributor.lm.explain(ASKED, ANSWER).tokens[0].prototypes
    edit = prism.Edit.boost(attributor.lm, [part.id for part in used], 0.5)
    edited = attributor.with_edits(edit).attribute(ASKED, ANSWER, **ALL)
    assert abs(edited.gain - attributor.attribute(ASKED, ANSWER).gain) > 1e-3
    for found in (long, edited):
        assert sum(nats_of(found).values()) == pytest.approx(found.gain, rel=0.05, abs=0.2)


def test_an_answer_that_the_base_model_gives_has_no_source(attributor, plain):
    tokenizer = attributor.lm.corpus_tokenizer
    for animal in world.ANIMALS:
        prompt = f"The {animal}"
        token = int(
            plain.model(torch.tensor([[0, *tokenizer.encode(prompt)]])).logits[0, -1].argmax()
        )
        aggregator = attributor.aggregator()
        query = Query.of_tokens(
            attributor.lm.model.readout(), [0, *tokenizer.encode(prompt)], [token]
        )
        [found] = aggregator.results([query])
        assert (found.sources, found.opposing, found.blamed) == ([], [], [])
        assert BASE_ANSWER in found.notes


def test_a_query_reads_only_the_lists_of_the_prototypes_that_it_used(
    attributor, plain, monkeypatch
):
    read = []
    lists = Ledger.lists
    monkeypatch.setattr(Ledger, "lists", lambda own, ids: read.extend(ids) or lists(own, ids))
    found = attributor.attribute(ASKED, ANSWER)
    codes = plain.codes(found.context + [token.token_id for token in found.tokens[:-1]])
    assert set((codes > 1e-3).any(0).nonzero()[:, 0].tolist()) <= set(read)
    assert len(read) <= 6 * len(codes) < len(plain.keys)


@pytest.mark.parametrize(
    ("nats", "gain", "expected"),
    [
        ([1, 40, 2, -3, 5], 45, [1, 4]),
        ([3, 4, 3.5, 0.1, -0.5], 10, [1, 2, 0]),
        ([5] + [0.4] * 100, 45, []),
        ([2, 2, -3], 1, []),
        ([], 5, []),
    ],
)
def test_blame_goes_to_the_records_that_stand_out_and_hold_half_of_the_gain(nats, gain, expected):
    assert by_nats(np.array(nats), gain).tolist() == expected


def test_a_copy_is_blamed_with_its_original(attributor, monkeypatch):
    monkeypatch.setattr("attribution.scorers.scores.Gain.is_slight", False)
    monkeypatch.setattr("attribution.blame.by_nats", lambda nats, gain: np.arange(len(nats)))
    found = attributor.attribute(SECRET["messages"], where="customer=Xylo", by="document")
    assert found.blamed == ["secret", "copy"]
    assert [number for _, number in found.blamed_places] == [16, 23]
    assert found.verbatim[0].document in found.blamed


def test_audit_and_select_total_the_same_nats(attributor, run, tmp_path):
    questions = [one["messages"] for one in chat_world.records()[:3]]
    each = [nats_of(attributor.attribute(one, **ALL)) for one in questions]
    audit = attributor.audit(questions, top=3)
    assert audit.method == "ledger"
    for total in audit.sources:
        assert total.score == pytest.approx(
            np.mean([own.get(total.id, 0) for own in each]), abs=1e-4
        )
    chosen = select(run, questions, tmp_path / "kept.jsonl", top=1)
    assert chosen["documents"][0]["id"] == audit.sources[0].id
    kept = json.loads((tmp_path / "kept.jsonl").read_text().splitlines()[0])
    assert kept in memory_world.records()


def test_a_card_shows_the_tokens_that_wrote_to_a_prototype(attributor, plain, run):
    [largest] = attributor.prototypes(top=1)
    starts, entries = plain.ledger["starts"], plain.ledger["entries"]
    assert largest.size == np.diff(starts).max()
    card = attributor.card(largest.id, contexts=3)
    corpus = Run(run).corpus()
    positions = entries["position"][starts[card.id] : starts[card.id + 1]].astype(int)
    assert card.next_tokens[0][1] == np.bincount(corpus.tokens(positions)).max()
    assert {one.place[1] for one in card.contexts} <= set(corpus.locate(positions)[0].tolist())
    assert card.contexts[0].cosine >= card.contexts[-1].cosine > 0
    found = attributor.prototypes("quokka", top=99)
    for one in found:
        own = entries["position"][starts[one.id] : starts[one.id + 1]].astype(int)
        assert {16, 23} <= set(corpus.locate(own)[0].tolist())
    assert sum(one.matches for one in found) == 2


def test_a_proof_trains_the_memory_again_as_a_run_without_those_records_would_be(
    folder, run, tmp_path
):
    proof = prove(run, replayer(run), ASKED, ANSWER, top=1, draws=1)
    again, without, _ = proof["trials"]
    assert again["loss"] == pytest.approx(proof["loss"], abs=1e-5)
    rest = [one for one in memory_world.records() if one["id"] not in without["documents"]]
    train(folder / "source", rest, tmp_path / "rest", changes=SETTINGS, memory=True)
    tokens = Attributor.open(tmp_path / "rest").attribute(ASKED, ANSWER).tokens
    assert without["loss"] == pytest.approx(
        -np.log([t.probability for t in tokens]).mean(), abs=1e-3
    )


def test_the_command_states_the_gain_and_each_sources_nats(prism_command, run):
    asking = ["attribute", run, "--chat", "--prompt", "Capital of Quelm?", "--completion", ANSWER]
    found = prism_command(*asking, "--json").json
    printed = prism_command(*asking, "--per-token").out
    assert f"Gain over the base model: {found['gain']:+.2f} nats" in printed
    assert f"{found['sources'][0]['nats']:+.2f} nats" in printed
    assert all(one["nats"] < 0 for one in found["opposing"])
    assert "Leave out --method" in prism_command(*asking, "--method", "profile").error


def test_without_a_memory_there_is_no_gain_and_no_ledger(facts_run):
    attributor = Attributor.open(facts_run)
    found = attributor.attribute(*world.FACTS["Quelm"])
    assert (found.method, found.gain, found.blamed, found.sources[0].nats) == (
        "profile",
        None,
        None,
        None,
    )
    with pytest.raises(prism.PrismError, match="only a memory has a ledger"):
        attributor.attribute("The", method="ledger")
    with pytest.raises(prism.PrismError, match="no memory"):
        attributor.lm.without("kind=fact")


@pytest.mark.parametrize(
    "command",
    [
        "index",
        "scan",
        "label",
        "suppress --where kind=fact --out edit.json",
        "validate",
        "explain --prompt The --from-prompt",
    ],
)
def test_what_needs_a_heads_bank_says_so(prism_command, run, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    name, *flags = command.split()
    assert "has a memory instead" in prism_command(name, run, *flags).error
