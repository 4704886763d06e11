import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch

import prism
from attribution import label
from attribution.labels import writers
from attribution.labels.label import parse_answer
from attribution.labels.words import Contexts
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


def test_an_endpoints_odd_answers_cost_one_label_at_most(endpoint, monkeypatch):
    write, pauses = writers.endpoint_writer(endpoint.url, "m"), []
    monkeypatch.setattr(writers.time, "sleep", pauses.append)
    renamed = {"error": {"message": "Use 'max_completion_tokens' instead."}}
    filtered = (400, {"error": {"message": "content filter"}})
    endpoint.script += [(400, renamed), 429, 200, (200, {"choices": []}), filtered, 200]
    assert [bool(write("?")) for _ in range(4)] == [True, False, False, True]
    assert pauses == [0.25]
    first, *_, last = (body.keys() - {"model", "messages"} for _, _, body in endpoint.seen)
    assert (first, last) == ({"max_tokens"}, {"max_completion_tokens"})
    endpoint.script += [filtered] * 5
    with pytest.raises(prism.PrismError, match=r"5 requests in a row.*content filter"):
        for _ in range(5):
            write("?")


def test_a_models_thoughts_are_no_label():
    for thought in ("<think>Label: no\n</think>\n", "Label: no</think>"):
        assert parse_answer(f"{thought}wild animals", []) == {"label": "wild animals"}
    assert parse_answer("<think>Label: cut short", []) == {}


def test_a_local_model_writes_labels(copy_of_run, attributor, tmp_path):
    folder = tmp_path / "labeller"
    prism.export(copy_of_run, folder, backbone=True)
    with pytest.raises(prism.PrismError, match="no chat template"):
        label(copy_of_run, model=str(folder))
    (folder / "chat_template.jinja").write_text("The capital of Quelm is")
    busiest = attributor.prototypes(top=1)[0].id
    summary = label(copy_of_run, model=str(folder), prototypes=[busiest])
    assert summary["by"].get(f"model: {folder}", 0) + summary["unusable_answers"] == 1
    # The template has no separator, so the model reads the prompt's tokens alone.
    lm, prompt = attributor.lm, attributor.lm.tokenizer.encode("The capital of Quelm is")
    expected = lm.tokenizer.decode([int(lm.model(torch.tensor([prompt])).logits[0, -1].argmax())])
    assert writers.local_writer(str(folder))("anything").startswith(expected)


def test_an_answer_that_is_no_label_is_not_kept():
    assert parse_answer("Rivers\nmore words", ["a"]) == {"label": "Rivers"}
    assert parse_answer("Label: x\nCategory: made up", ["a"]) == {"label": "x"}
    for answer in ("", "Category: a", "word " * 40, "Label: two to five words"):
        assert parse_answer(answer, ["a"]) == {}
