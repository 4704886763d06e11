"""Every chat template that TRL ships, against TRL's own mask of what the assistant wrote."""

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from jinja2 import TemplateError
from tokenizers import ByteLevelBPETokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from prism.data.chat import Chat
from prism.data.tokenizer import Tokenizer
from prism.data.turns import conversation_of
from prism.errors import PrismError
from tests.chat_world import turns

PUBLISHED = Path(find_spec("trl").origin).with_name("chat_templates")
SOURCES = {path.stem: path.read_text() for path in sorted(PUBLISHED.glob("*.jinja"))}
MASKED = [name for name, source in SOURCES.items() if "endgeneration" in source]
CONTROL = re.compile(r"</?[|｜][\w▁]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|</?assistant>|\[/?[A-Z_]{4,}]")

SCHEMA = {"type": "object", "properties": {"at": {"type": "integer", "description": "Hour"}}}
TOOLS = [
    {"type": "function", "function": {"name": "look", "description": "Sky", "parameters": SCHEMA}}
]
CALL = {"type": "function", "id": "abcdefghi", "function": {"name": "look", "arguments": {"at": 7}}}


def thinking(messages, inline=False):
    """Each answer gets reasoning, in its own field or before its text."""
    result = []
    for number, turn in enumerate(messages):
        if turn["role"] == "assistant" and inline:
            turn = turn | {"content": f"<think>\nPonder{number}.\n</think>\n\n{turn['content']}"}
        elif turn["role"] == "assistant":
            turn = turn | {"reasoning_content": f"Ponder{number}."}
        result.append(turn)
    return result


def calling(text=""):
    reply = {"role": "tool", "content": "Rainy", "name": "look", "tool_call_id": CALL["id"]}
    call = {"role": "assistant", "content": text, "tool_calls": [CALL]}
    return [*turns("Weather?"), call, reply, {"role": "assistant", "content": "Coat."}]


ONE = turns("One?", "Amber.")
TWO = turns("One?", "Amber.", "Two?", "<b>Copper</b>")
CONVERSATIONS = {
    "single": {"messages": ONE},
    "multi": {"messages": TWO},
    "reasoning": {"messages": thinking(ONE)},
    "inline reasoning": {"messages": thinking(ONE, inline=True)},
    "multi reasoning": {"messages": thinking(TWO)},
    "call": {"messages": calling()[:2], "tools": TOOLS},
    "call and answer": {"messages": calling(), "tools": TOOLS},
    "call with text": {"messages": calling("Wait."), "tools": TOOLS},
    "calls with reasoning": {"messages": thinking(calling() + ONE), "tools": TOOLS},
}


@cache
def chat_for(name):
    """Each byte is a token, so a mask is exact to the character."""
    backend = ByteLevelBPETokenizer()
    controls = ["<s>", "</s>", *sorted(set(CONTROL.findall(SOURCES[name])))]
    backend.train_from_iterator([], 256, show_progress=False, special_tokens=controls)
    return Chat(Tokenizer(backend.to_str(), "<s>", "</s>").with_template(SOURCES[name]))


def learned(rendered):
    spans = dict.fromkeys(map(tuple, rendered.spans[rendered.answers > 0]))
    return "".join(rendered.text[start:end] for start, end in spans)


def theirs(name, conversation):
    """transformers' text, and the parts of it that the template marks as the assistant's."""
    messages = conversation["messages"]
    if name.startswith(("idefics", "llava", "smolvlm")):
        messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
    try:
        [text], spans = render_jinja_template(
            [messages],
            tools=conversation.get("tools"),
            chat_template=SOURCES[name],
            return_assistant_tokens_mask=name in MASKED,
            bos_token="<s>",
            eos_token="</s>",
        )
    except (TemplateError, TypeError):
        return "", []
    return text, [text[start:end] for some in spans for start, end in some]


def comparable(name, mask):
    """Without what a generation prompt may hold, or what follows the token that stops a model."""
    mask = re.sub(r"</?think>|<\|channel>thought|<\|turn>model|\s", "", mask)
    mask = re.sub(r"<assistant>|<\|start\|>assistant", "", mask)
    return mask.removesuffix("</s>") if name.startswith("phi") else mask


@pytest.mark.parametrize("name", SOURCES)
def test_a_published_template_gives_a_loss_to_what_the_assistant_wrote(name):
    chat = chat_for(name)
    for kind, given in CONVERSATIONS.items():
        text, marked = theirs(name, given)
        try:
            rendered = chat.render(conversation_of(given["messages"], given.get("tools")))
        except PrismError:
            # Only for a tool's reply, and only if transformers cannot write it either.
            assert "Rainy" in str(given), kind
            assert "Rainy" not in text, kind
            continue
        ours = learned(rendered)
        said = set(re.findall(r"Amber|Copper|Coat|Wait|Ponder\d|look", str(given["messages"])))
        assert {word for word in said if word in rendered.text} == {w for w in said if w in ours}
        # A template may leave out earlier reasoning, or the text beside a call. Never in silence.
        missing = {word for word in said if word not in ours}
        assert missing <= {"Ponder1", "Ponder3", "Wait"}, kind
        assert not missing or rendered.notes, kind
        assert "reasoning" not in kind or f"Ponder{len(given['messages']) - 1}" in ours, kind
        assert not re.search(r"One\?|Two\?|Weather|Rainy|Sky", ours), kind
        assert rendered.tokens[rendered.answers > 0][-1] in chat.turn_ends, kind

        if text and not rendered.notes:
            # GLM closes no turn, so its last answer gains the token that stops it.
            assert re.fullmatch(re.escape(text) + r"(<\|user\|>|<\|observation\|>)?", rendered.text)
        # In a few of TRL's masks reasoning counts as prompt, since the default is not to think.
        is_masked_out = "Ponder" in text and "Ponder" not in "".join(marked)
        if marked and text == rendered.text and not is_masked_out:
            assert comparable(name, ours) == comparable(name, "".join(marked)), kind


def test_every_kind_of_template_is_among_those_tried():
    wanted = {"deepseek_r1_distill", "qwen3_thinking_2507", "qwen3_5_think", "glm4_7", "glm4moe"}
    assert wanted | {"nemotron_3_nano", "gptoss"} <= SOURCES.keys()
    assert len(MASKED) > 30


def test_a_tools_reply_in_a_users_turn_is_written_as_qwen_writes_it():
    messages = thinking(
        turns("One?", "Amber.", "<tool_response>\nRainy\n</tool_response>", "Coat.")
    )
    rendered = chat_for("qwen3").render(conversation_of(messages))
    assert rendered.text == theirs("qwen3", {"messages": messages})[0]
    assert re.findall(r"Ponder\d|Rainy", learned(rendered)) == ["Ponder1", "Ponder3"]


@pytest.mark.parametrize("name", ["gemma3", "llama3_1", "mistral", "phi3_5", "qwen3", "gptoss"])
def test_an_empty_system_turn_is_written_as_transformers_writes_it(name):
    messages = [{"role": "system", "content": ""}, *ONE]
    rendered = chat_for(name).render(conversation_of(messages))
    assert rendered.text == theirs(name, {"messages": messages})[0]
