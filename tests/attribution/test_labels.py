import errno
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel

import prism
from attribution import label
from attribution.labels import writers
from attribution.labels.label import parse_answer
from attribution.labels.store import Labels
from attribution.labels.words import Contexts
from prism.run import Run
from tests import world


def stored(run):
    return json.loads((run / "labels.json").read_text())["prototypes"]


def test_default_labels_are_whole_words_and_a_category_can_be_suppressed(
    prism_command, copy_of_run, attributor, tmp_path
):
    assert "64 by words" in prism_command("label", copy_of_run).out
    leading = attributor.prototypes("harbour", top=1)[0].id
    labels = [one["label"].split(" · ") for one in stored(copy_of_run)]
    assert {word for label in labels for word in label} & {*world.PLACES, *world.CITIES}
    # In many contexts, only one of these words can come next.
    filled = {
        card.id: card.next_tokens[0][0].strip()
        for card in attributor.prototypes(top=64)
        if card.size > 5 and card.next_tokens[0][1] > 0.8 * card.size
    }
    whole = {number: word for number, word in filled.items() if word in ("the", "of", "is", "from")}
    assert {number: labels[number][0] for number in whole} == whole != {}

    prism_command(
        "label", copy_of_run, "--set-category", f"{leading},2=Ports", "--set-label", "2=a=b"
    )
    assert (stored(copy_of_run)[2]["label"], stored(copy_of_run)[2]["by"]) == ("a=b", "user")
    command = [
        "suppress",
        copy_of_run,
        "--text-tokens",
        300,
        "--out",
        tmp_path / "e.json",
        "--category",
    ]
    assert '"Ports"' in prism_command(*command, "pots").error
    assert prism_command(*command, "ports").status == 0
    assert set(prism.Edit.load(tmp_path / "e.json").prototypes) == {leading, 2}


def test_contexts_give_whole_words_and_the_phrase_that_they_share():
    contexts = Contexts()
    for before, rest in (("x she was born in Ba", "ku."), ("x he was born in", " Taipei, a")):
        contexts.add(before, before + rest)
    assert contexts.shared_phrase() == "was born in"
    contexts.add("x assistant\n", "x assistant\nSend us")
    assert list(contexts.following) == ["Baku", "Taipei", "Send"]


@pytest.fixture
def endpoint(monkeypatch):
    """Answers with the statuses in `script`, and then with 200."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.seen.append((self.path, self.headers["Authorization"], body))
            message = {"content": "**Label:** animals' deeds\nCategory: Nature."}
            step = server.script.pop(0) if server.script else 200
            usual = (step, {"choices": [{"message": message}]})
            status, reply = step if isinstance(step, tuple) else usual
            self.send_response(status)
            if status == 429:
                self.send_header("Retry-After", "0.25")
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *arguments):
            pass

    server = HTTPServer(("127.0.0.1", 0), Handler)
    server.script, server.seen, server.url = [], [], f"http://127.0.0.1:{server.server_port}/v1"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    monkeypatch.setattr(writers, "PAUSES", (0.01, 0.01))
    monkeypatch.setenv("PRISM_API_KEY", "key")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def test_an_endpoint_is_retried_resumed_marked_and_never_overrides_a_user(
    prism_command, copy_of_run, attributor, endpoint
):
    ids = [card.id for card in attributor.prototypes(top=5)]
    label(copy_of_run, corrections={ids[4]: {"label": "mine"}})
    command = [
        "label",
        copy_of_run,
        "--endpoint",
        endpoint.url,
        "--model",
        "m",
        "--prototypes",
        ",".join(map(str, ids)),
    ]
    endpoint.script += [429, 200, 500, 503, 200, 500, 500, 500]
    stopped = prism_command(*command)
    assert (stopped.status, "goes on from here" in stopped.err) == (1, True)
    assert [stored(copy_of_run)[i]["by"] for i in ids] == ["model: m"] * 2 + ["words"] * 2 + [
        "user"
    ]

    endpoint.seen.clear()
    assert prism_command(*command, "--json").json["by"] == {"words": 59, "model: m": 4, "user": 1}
    [(path, key, body), _] = endpoint.seen
    assert (path, key, body["model"]) == ("/v1/chat/completions", "Bearer key", "m")
    assert "[[" in body["messages"][0]["content"].split("\n")[2]
    assert {"label": "animals' deeds", "category": "nature"}.items() <= stored(copy_of_run)[
        ids[0]
    ].items()

    endpoint.script.append(401)
    assert "PRISM_API_KEY" in prism_command(*command, "--model", "other").error


def reply(content, reason="stop"):
    return 200, {"choices": [{"message": {"content": content}, "finish_reason": reason}]}


FAILURES = {
    "finish_reason .length": reply("Okay, the user wants a label\nLet me look at", "length"),
    "had no text": reply(None),
    "answer had no text": (200, {"choices": []}),
    "content filter": (400, {"error": {"message": "content filter"}}),
}


def test_an_endpoints_odd_answers_cost_one_label_each(
    copy_of_run, attributor, endpoint, monkeypatch
):
    ids, pauses = [card.id for card in attributor.prototypes(top=6)], []
    monkeypatch.setattr(writers.time, "sleep", pauses.append)
    renamed = {"error": {"message": "Use 'max_completion_tokens' instead."}}
    endpoint.script += [(400, renamed), 429, 200, *FAILURES.values(), 200]
    summary = label(copy_of_run, model="m", endpoint=endpoint.url, prototypes=ids)
    assert [stored(copy_of_run)[i]["by"] for i in ids] == ["model: m", *["words"] * 4, "model: m"]
    assert (summary["unusable_answers"], pauses) == (4, [0.25])
    first, *_, last = (body.keys() - {"model", "messages"} for _, _, body in endpoint.seen)
    assert (first, last) == ({"max_tokens"}, {"max_completion_tokens"})


@pytest.mark.parametrize("cause", FAILURES)
def test_an_endpoint_that_always_fails_is_given_up(copy_of_run, endpoint, cause):
    endpoint.script += [200] + [FAILURES[cause]] * 64
    with pytest.raises(prism.PrismError, match=f"10 request.s. in a row.*{cause}"):
        label(copy_of_run, model="m", endpoint=endpoint.url)
    assert len(endpoint.seen) == 11
    assert [one["by"] for one in stored(copy_of_run)].count("model: m") == 1


def test_a_second_try_goes_on_before_it_returns_to_what_failed(copy_of_run, attributor, endpoint):
    ids = [card.id for card in attributor.prototypes(top=3)]
    endpoint.script += [reply(None), 200, reply("third"), reply("first")]
    for some in (ids[:2], ids):
        label(copy_of_run, model="m", endpoint=endpoint.url, prototypes=some)
    assert [stored(copy_of_run)[i]["label"] for i in ids] == ["first", "animals' deeds", "third"]


def test_a_models_thoughts_are_no_label():
    for thought in ("<think>Label: no\n</think>\n", "Label: no</think>"):
        assert parse_answer(f"{thought}wild animals", []) == {"label": "wild animals"}
    assert parse_answer("<think>Label: cut short", []) == {}


@pytest.fixture
def labeller(facts_run, tmp_path):
    """Makes a model whose weights have it write these pieces, each a token, one after another."""

    def make(template, pieces, controls=()):
        tokenizer = prism.load(facts_run).tokenizer
        tokenizer.add_tokens([piece for piece in pieces if piece not in controls])
        tokenizer.add_tokens(list(controls), special_tokens=True)
        tokenizer.chat_template = template
        size = len(tokenizer)
        config = GPT2Config(
            vocab_size=size, n_embd=size, n_layer=1, n_head=1, n_positions=100, bos_token_id=0
        )
        config.tie_word_embeddings, config.eos_token_id = False, tokenizer.eos_token_id
        model = GPT2LMHeadModel(config).requires_grad_(False)
        for weight in model.parameters():
            weight.zero_()
        model.transformer.wte.weight.copy_(torch.eye(size))
        model.transformer.ln_f.weight.fill_(1)
        script = tokenizer.encode(template or "?")[-1:] + tokenizer.convert_tokens_to_ids(pieces)
        model.lm_head.weight[script[1:], script[:-1]] = 1
        for part in (model, tokenizer):
            part.save_pretrained(tmp_path / "labeller")
        return str(tmp_path / "labeller")

    return make


END, THOUGHT, ANSWER = "<|endoftext|>", "Okay, a label\n", "wild animals"


@pytest.mark.parametrize(
    ("template", "pieces", "controls"),
    [
        ("Answer:", [ANSWER, END], [END]),
        ("Answer:", [ANSWER, " \n", "And so on", "And so on"], []),
        ("<think>", [THOUGHT, "</think>", ANSWER, END], [END]),
        ("[THINK]", [THOUGHT, "[/THINK]", ANSWER, END], ["[/THINK]", END]),
    ],
)
def test_a_local_models_label_is_what_follows_its_reasoning(
    copy_of_run, attributor, labeller, template, pieces, controls
):
    busiest = attributor.prototypes(top=1)[0].id
    label(copy_of_run, model=labeller(template, pieces, controls), prototypes=[busiest])
    assert stored(copy_of_run)[busiest]["label"] == ANSWER


def test_a_local_models_reasoning_that_is_cut_off_is_no_label(copy_of_run, labeller):
    with pytest.raises(prism.PrismError, match="no chat template"):
        label(copy_of_run, model=labeller(None, [ANSWER]))
    with pytest.raises(prism.PrismError, match="it was cut off"):
        label(copy_of_run, model=labeller("<think>", [THOUGHT, THOUGHT]), prototypes=range(4))
    assert {one["by"] for one in stored(copy_of_run)} == {"words"}


def test_an_answer_that_is_no_label_is_not_kept():
    assert parse_answer("Rivers\nmore words", ["a"]) == {"label": "Rivers"}
    assert parse_answer("Label: x\nCategory: made up", ["a"]) == {"label": "x"}
    for answer in ("", "Category: a", "word " * 40, "Label: two to five words"):
        assert parse_answer(answer, ["a"]) == {}
    for blank in ("\t", "\xa0"):
        assert parse_answer(f"Label:{blank}\nCategory: a", ["a"]) == {}


def test_a_category_that_cannot_be_stored_is_refused_before_the_model_is_asked(
    copy_of_run, endpoint
):
    with pytest.raises(prism.PrismError, match="a category needs from 1 to 80"):
        label(copy_of_run, model="m", endpoint=endpoint.url, categories=["x" * 81])
    assert endpoint.seen == []


def test_a_correction_that_could_not_be_stored_is_not_shown_as_made(
    copy_of_run, attributor, monkeypatch
):
    def full_disk(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    labels = Labels(Run(copy_of_run), attributor.index)
    before = labels.all()[2]
    monkeypatch.setattr("attribution.labels.store.write_manifest", full_disk)
    with pytest.raises(OSError, match="No space"):
        labels.change({2: {"label": "mine"}}, "user")
    assert labels.all()[2] == before
