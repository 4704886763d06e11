import json
import math

import pytest
import torch

import prism
from prism.data.chat import chat_of
from prism.data.tokenizer import Tokenizer
from prism.data.turns import conversation_of
from prism.inference import prompt_parts
from tests import chat_world
from training import convert

PROMPT, COMPLETION = "The fox sang in the rain. The fox", " sang there"


@pytest.fixture(scope="module")
def lm(facts_run):
    return prism.load(facts_run)


@torch.no_grad()
def plainly(lm, tokens, deleted, count):
    """The last tokens' log-probabilities and every prototype's weight, by the model's own pass."""
    kept = torch.tensor([token for place, token in enumerate(tokens) if place not in deleted])
    logs = lm.model(kept[None]).logits[0, -count - 1 : -1].log_softmax(-1)
    mixture = lm.model.frozen_bank().mixture(lm.model.states(kept[None])[0, -count - 1 : -1])
    weights = torch.zeros(count, len(lm.model.head.prototypes))
    return logs[range(count), kept[-count:]], weights.scatter(1, mixture.ids, mixture.weights)


def tokens_of(lm):
    return [lm.tokenizer.bos_token_id, *lm.tokenizer.encode(PROMPT + COMPLETION)]


@pytest.mark.parametrize("boost", [0.0, 0.5])
def test_the_parts_are_those_whose_deletion_costs_most(lm, boost):
    lm = lm.with_edits(prism.Edit.boost(lm, 5, boost))
    explained, tokens = lm.explain(PROMPT, COMPLETION, from_prompt=True).tokens, tokens_of(lm)
    count = len(explained)
    whole = plainly(lm, tokens, [], count)
    without = {n: plainly(lm, tokens, [n], count) for n in range(1, len(tokens) - count)}

    def check(parts, falls):
        largest = sorted((float(fall) for fall in falls.values()), reverse=True)[:5]
        found = [part.fall for part in parts] + [0] * (5 - len(parts))
        assert found == pytest.approx([max(fall, 0) for fall in largest], abs=1e-4)
        for part in parts:
            assert part.fall == pytest.approx(float(falls[part.start]), abs=1e-4)
            assert part.text == lm.tokenizer.decode(tokens[part.start : part.end])

    assert any(token.rests_on for token in explained)
    for row, token in enumerate(explained):
        check(token.rests_on, {n: whole[0][row] - one[0][row] for n, one in without.items()})
        for part in token.prototypes:
            at = row, part.id
            check(part.rests_on, {n: whole[1][at] - one[1][at] for n, one in without.items()})


def test_every_copy_of_a_token_is_deleted_at_once(lm):
    fox, *_, unsaid = lm.explain("The fox ran. The fox saw the", " fox?", from_prompt=True).tokens
    tokens = [lm.tokenizer.bos_token_id, *lm.tokenizer.encode("The fox ran. The fox saw the")]
    copies = [place for place, token in enumerate(tokens) if token == fox.token_id]
    [log], _ = plainly(lm, [*tokens, fox.token_id], copies, 1)
    assert len(copies) == 2
    assert math.log(fox.uncopied_probability) == pytest.approx(float(log), abs=1e-4)
    assert unsaid.uncopied_probability is None


def test_a_long_prompt_is_deleted_in_spans(lm, monkeypatch):
    monkeypatch.setattr(prompt_parts, "MOST_PARTS", 3)
    explained, tokens = lm.explain(PROMPT, COMPLETION, from_prompt=True).tokens, tokens_of(lm)
    whole, _ = plainly(lm, tokens, [], len(explained))
    parts = [(row, part) for row, token in enumerate(explained) for part in token.rests_on]
    assert parts
    for row, part in parts:
        logs, _ = plainly(lm, tokens, range(part.start, part.end), len(explained))
        assert part.end - part.start > 1 and part.text in PROMPT
        assert part.fall == pytest.approx(float(whole[row] - logs[row]), abs=1e-4)


def test_only_what_was_said_is_deleted_from_a_conversation(tmp_path):
    chat_world.save_model(tmp_path / "source")
    convert(tmp_path / "source", chat_world.records(), tmp_path / "run", changes=chat_world.QUICK)
    tokenizer, lm = Tokenizer.open(tmp_path / "run/model"), prism.load(tmp_path / "run")
    # The template writes these words too.
    asked = chat_world.turns("user", "assistant", "The fox?")
    chat, conversation = chat_of(tokenizer), conversation_of(asked)
    tokens, said = chat.render(conversation, to_answer=True).tokens, chat.said(conversation)
    assert tokenizer.decode(tokens[said].tolist()) == "userassistantThe fox?"
    assert all(tokens[place - 1] not in chat.controls for place in said)
    for completion in (None, "It sang."):
        explained = lm.explain(asked, completion, from_prompt=True).tokens
        starts = {part.start for token in explained for part in token.rests_on}
        assert starts and starts <= set(said.tolist())


def test_a_token_is_carried_if_half_of_its_probability_is_left(lm, prism_command, facts_run):
    text = " sang. Zqx Velvet the the of 19 capital fox; Kjw owl It"
    tokens = lm.explain("The fox", text).tokens
    assert {token.carried for token in tokens} == {True, False}
    for token in tokens:
        assert token.carried == (token.prototype_probability >= token.probability / 2)
    shown = prism_command("explain", facts_run, "--prompt", "The fox", "--completion", text).out
    assert shown.count("do not carry") == sum(not token.carried for token in tokens)


def test_the_command_shows_the_parts_only_when_asked(prism_command, facts_run):
    asked = ["explain", facts_run, "--prompt", PROMPT, "--completion", COMPLETION]
    assert "Rests on" not in prism_command(*asked).out
    shown = prism_command(*asked, "--from-prompt").out
    tokens = json.loads(prism_command(*asked, "--from-prompt", "--json").out)["tokens"]
    first = next(part for token in tokens for part in token["rests_on"])
    assert f'Rests on "{first["text"]}" {first["fall"]:.2f}' in shown
    assert "The prompt has this token" in shown
