"""Conversations as data: their published forms, templates, and which tokens are answers."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from prism.data.chat import Chat
from prism.data.corpus import Corpus
from prism.data.turns import conversation_of
from prism.errors import PrismError
from tests import chat_world, world
from tests.chat_world import turns
from training import prepare, read_messages, read_questions
from training.data.preparing.tokenizer_choice import original_tokenizer

CASES = world.ROOT / "tests/cases"
PUBLISHED = Path(find_spec("trl").origin).with_name("chat_templates")
CALLING = [
    {"role": "user", "content": "Weather?"},
    {"role": "assistant", "tool_calls": [{"function": {"name": "look", "arguments": '{"at": 1}'}}]},
    {"role": "tool", "content": "Rainy"},
    {"role": "assistant", "content": "Take a coat."},
]


@pytest.fixture(scope="module")
def own():
    return chat_world.tokenizer()


@pytest.fixture(scope="module")
def chat(own):
    return Chat(original_tokenizer(own))


def learned(corpus):
    """Of each document, the text of the tokens that have a loss."""
    spans = (np.arange(*corpus.document_span(number)) for number in range(len(corpus)))
    tokens = (corpus.tokens(span[corpus.in_answers(span)]).tolist() for span in spans)
    return list(map(corpus.tokenizer.decode, tokens))


def answers(chat, rendered):
    numbers = range(1, rendered.answers.max() + 1)
    return [
        chat._tokenizer.decode(rendered.tokens[rendered.answers == n].tolist()) for n in numbers
    ]


@pytest.mark.parametrize("path", sorted(CASES.glob("chat-*")), ids=lambda path: path.name)
def test_each_published_form_is_read_with_no_flag_and_only_answers_count(path, tmp_path):
    corpus = Corpus(prepare(path, tmp_path / "corpus").path)
    assert learned(corpus) == [
        " It leaves at noon.<|endoftext|>",
        " In the shed behind the bakery.<|endoftext|>",
    ]
    assert "When does the ferry leave?" in corpus.document(0).text
    assert corpus.train_tokens == corpus.token_count


def test_a_text_field_wins_and_other_fields_take_templates(tmp_path):
    record = {"question": "Who?", "answer": "Me.", "about": {"name": "Ann"}}
    assert prepare([record | {"text": "Plain"}], tmp_path / "a").document(0).text == "Plain"
    assert prepare([record], tmp_path / "b", text_field="answer").document(0).text == "Me."
    templates = {"user_template": "Name {answer}", "answer_template": "{about.name}!"}
    corpus = prepare([record], tmp_path / "c", **templates)
    assert corpus.document(0).conversation == {"messages": turns("Name Me.", "Ann!")}
    assert prepare([record], tmp_path / "d").document(0).metadata == {"about": {"name": "Ann"}}


@pytest.mark.parametrize(
    "name", ["llama3_1", "qwen2_5", "qwen3", "gemma", "gemma3", "phi3", "mistral", "olmo3_instruct"]
)
def test_published_templates_give_transformers_tokens_and_every_answer(name):
    template = (PUBLISHED / f"{name}.jinja").read_text()
    controls = sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>|\[/?INST]", template)))
    own = chat_world.tokenizer(template, controls)
    chat, messages = Chat(original_tokenizer(own)), turns("One?", "Amber.", "Two?", "Copper.")
    rendered = chat.render(conversation_of(messages))
    assert rendered.tokens.tolist() == own.apply_chat_template(messages)["input_ids"]
    found = answers(chat, rendered)
    assert [re.sub(r"<[^>]*>|\s", "", one) for one in found] == ["Amber.", "Copper."]
    assert all(one.endswith(">") for one in found)
    asking = own.apply_chat_template(messages[:3], add_generation_prompt=True)["input_ids"]
    assert chat.render(conversation_of(messages[:3]), to_answer=True).tokens.tolist() == asking


@pytest.mark.parametrize("name", ["qwen2_5", None])
def test_a_tool_call_is_an_answer_and_the_tools_reply_is_not(name):
    template = (PUBLISHED / f"{name}.jinja").read_text() if name else chat_world.TEMPLATE
    own = chat_world.tokenizer(template, ["<|im_start|>", "<|im_end|>", "<|start|>", "<|end|>"])
    chat = Chat(original_tokenizer(own))
    conversation = conversation_of(CALLING, [{"name": "look", "description": "At the sky"}])
    rendered = chat.render(conversation)
    call, answer = answers(chat, rendered)
    assert '{"name": "look", "arguments": {"at": 1}}' in call
    assert answer.startswith("Take a coat.")
    assert "Rainy" not in call + answer
    assert "Rainy" in rendered.text
    assert "At the sky" in rendered.text
    assert bool(rendered.notes) == (name is None)


PIECES = st.sampled_from(
    ["<|end|>", "<|start|>", "<s>", "</s>", "assistant\n", "fox ", "é长", "<|"]
)


@given(st.lists(st.lists(PIECES, min_size=1, max_size=4).map("".join), min_size=4, max_size=4))
def test_only_the_template_writes_control_tokens(chat, own, texts):
    rendered = chat.render(conversation_of(turns(*texts)))
    assert [token for token in rendered.tokens.tolist() if token < 4] == [0, *[2, 3] * 4]
    assert own.decode(rendered.tokens) == own.apply_chat_template(turns(*texts), tokenize=False)
    assert answers(chat, rendered) == [f"{text}<|end|>" for text in texts[1::2]]


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        (turns("a", "b")[::-1], 'turn 1 is out of order: "assistant" cannot come first'),
        ([*turns("a"), *turns("b", "c")], 'turn 2 is out of order: "user" cannot follow "user"'),
        (turns("a"), "no assistant turn"),
        ([{"role": "judge", "content": "a"}], 'has the role "judge". Use system'),
        ([{"role": "user", "content": [{"type": "image"}]}], "not text"),
        ([{"role": "user"}], 'has no "content"'),
    ],
)
def test_a_bad_conversation_is_refused_with_its_record(prism_command, tmp_path, messages, cause):
    lines = [{"messages": turns("Hello", "Hi")}, {"messages": messages}]
    (tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, lines)))
    preparing = ["prepare", "--data", tmp_path / "chats.jsonl", "--out", tmp_path / "corpus"]
    error = prism_command(*preparing).error
    assert "chats.jsonl, line 2" in error
    assert cause in error
    assert prism_command(*preparing, "--skip-broken", "--json").json["documents"] == 1


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ raise_exception('No system turn') }}", "template fails on it .*No system turn"),
        ("{% for turn in messages[1:] %}{{ turn.content }}{% endfor %}", "leaves out turn 1"),
        ("{{ messages.__class__.__mro__[1].__subclasses__() }}", "template fails"),
    ],
)
def test_a_template_that_fails_or_drops_a_turn_is_refused(tmp_path, template, cause):
    chat_world.tokenizer(template).save_pretrained(tmp_path / "tokenizer")
    with pytest.raises(PrismError, match=f"item 1: .*{cause}"):
        prepare(chat_world.records(), tmp_path / "corpus", tokenizer=tmp_path / "tokenizer")


def test_a_turn_that_is_marked_as_having_no_loss_has_none(own, tmp_path):
    own.save_pretrained(tmp_path / "own")
    data = CASES / "turn-marked-no-loss.jsonl"
    corpus = Corpus(prepare(data, tmp_path / "corpus", tokenizer=tmp_path / "own").path)
    assert set(learned(corpus)) == {"Four.<|end|>"}
    assert "Five." in corpus.document(0).text


def test_a_key_of_a_turn_is_used_or_noted(chat):
    asked, answer = turns("Who?", "Me.")
    rendered = chat.render(conversation_of([asked | {"constraints": "None"}, answer]))
    assert rendered.notes == ['A turn\'s "constraints" is not used: the chat template ignores it.']
    naming = Chat(original_tokenizer(chat_world.tokenizer("{{ messages }}")))
    assert naming.render(conversation_of([asked | {"name": "A"}]), to_answer=True).notes == []


def test_parts_and_calls_under_other_keys_keep_their_contents(tmp_path):
    corpus = prepare(CASES / "parts-content-key.jsonl", tmp_path / "corpus")
    assert corpus.document(0).conversation == {"messages": turns("Name a fruit.", "A pear.")}
    for key in ("arguments", "parameters", "args", "input"):
        calling = {"role": "assistant", "tool_calls": [{"name": "look", key: {"at": 1}}]}
        [call] = conversation_of([CALLING[0], calling])["messages"][1]["tool_calls"]
        assert call["function"] == {"name": "look", "arguments": {"at": 1}}


@pytest.mark.parametrize(
    ("turn", "cause"),
    [
        ({"content": "a", "loss_mask": 0}, 'a "loss_mask" whose meaning'),
        ({"content": "a", "weight": 0.5}, 'a "weight" whose meaning'),
        ({"content": "a", "weight": 1, "masked": True}, "both with and without a loss"),
        ({"content": "a", "value": "b"}, 'both "content" and "value"'),
        ({"content": [{"type": "text", "body": "a"}]}, "a part with no text"),
        ({"tool_calls": [{"name": "look", "kwargs": {"at": 1}}]}, 'a tool call with "kwargs"'),
    ],
)
def test_a_turn_that_could_be_misread_is_refused(turn, cause):
    with pytest.raises(PrismError, match=f"turn 2 .*{cause}"):
        conversation_of([CALLING[0], {"role": "assistant"} | turn])


def test_a_side_that_is_null_is_named(tmp_path):
    with pytest.raises(PrismError, match='item 1: its "completion" is null'):
        prepare([{"prompt": "Who?", "completion": None}], tmp_path / "corpus")


def test_excluded_records_are_left_out_and_a_value_that_none_has_is_refused(tmp_path):
    corpus = prepare(chat_world.records(), tmp_path / "a", exclude=["kind=talk", "id=Quelm"])
    assert [one.id for one in corpus] == [land for land in world.LANDS if land != "Quelm"]
    with pytest.raises(PrismError, match="tallk"):
        prepare(chat_world.records(), tmp_path / "b", exclude={"kind": "tallk"})


def test_a_file_of_messages_is_one_prompt_and_a_file_of_records_is_many_questions(tmp_path):
    (tmp_path / "one.json").write_text(json.dumps(turns("Hello")))
    assert read_messages(tmp_path / "one.json")["messages"] == turns("Hello")
    with pytest.raises(PrismError, match="holds 2 conversations"):
        read_messages(CASES / "chat-messages.jsonl")
    first, _ = read_questions(CASES / "chat-sharegpt.json")
    said = turns("When does the ferry leave?", "It leaves at noon.")
    assert first == {"id": "s0", "prompt": {"messages": said}}
