import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

import prism
from attribution import Attributor
from tests import world

PROMPT, ANSWER = world.FACTS["Quelm"]
SCALE = [{"type": "scale", "prototypes": list(range(64)), "factor": -1.0}]


@pytest.fixture(scope="module")
def client(served):
    with httpx.Client(base_url=served.address, timeout=60, trust_env=False) as opened:
        yield opened


def traced(client, **settings):
    body = {"prompt": PROMPT, "max_new_tokens": 5} | settings
    head, *tokens = map(json.loads, client.post("/api/generate", json=body).text.splitlines())
    asked = {
        "context": head["context"],
        "tokens": [t["id"] for t in tokens],
        "span": [0, len(tokens)],
    }
    return client.post("/api/trace", json=asked | {"operations": body.get("operations", [])}).json()


def test_a_trace_is_what_the_library_gives(client, served):
    trace = traced(client, completion=ANSWER)
    expected = Attributor.open(served.run).attribute(PROMPT, ANSWER, by="document", top=8)
    assert trace["by"]["document"] == json.loads(json.dumps(expected.to_dict()))
    logit = trace["logit"]
    parts = (
        logit["baseline"] + logit["residual"] + sum(p["contribution"] for p in logit["prototypes"])
    )
    assert logit["logit"] == pytest.approx(parts, abs=1e-3)


def test_twenty_visitors_with_their_own_edits_get_what_each_would_alone(client):
    visits = [{"seed": n, "temperature": 2, "operations": SCALE * (n % 2)} for n in range(20)]
    alone = [traced(client, **visit) for visit in visits]
    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(lambda visit: traced(client, **visit), visits)) == alone
    assert [trace["logit"]["edit"] != 0 for trace in alone] == [False, True] * 10


@pytest.mark.parametrize("mode", ["word", "meaning"])
def test_each_search_finds_prototypes_of_its_subject(client, mode):
    found = client.get("/api/prototypes", params={"text": "capital", "mode": mode}).json()
    assert any("capital" in one["label"] + " ".join(one["topics"]) for one in found[:5])


def test_searching_by_example_finds_the_prototypes_that_the_example_makes_active(client, served):
    found = client.get("/api/prototypes", params={"text": "The capital", "mode": "example"}).json()
    lm = prism.load(served.run)
    first = lm.tokenizer.decode(lm.tokenizer.encode("The capital")[:1])
    after_each = lm.explain(first, "The capital of".removeprefix(first)).tokens
    parts = [
        part
        for token in after_each[: len(lm.tokenizer.encode("The capital"))]
        for part in token.prototypes
    ]
    assert {one["id"] for one in found} == {part.id for part in parts}
    strongest = sorted(parts, key=lambda part: -part.weight)[: len(parts) // 2]
    assert found[0]["id"] in {part.id for part in strongest}


@pytest.mark.parametrize(
    "headers",
    [
        {"Host": "other.example"},
        {"Origin": "http://other.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
    ],
)
def test_another_sites_page_is_refused(client, headers):
    assert client.get("/api/run").status_code == 200
    assert client.get("/api/run", headers=headers).status_code == 403


def test_it_serves_and_writes_no_other_file(client, served):
    for path in ("/run.json", "/%2e%2e/run.json", "/static/dom.js", "/app.js/..%2f..%2fapi.py"):
        assert client.get(path).status_code == 404
    before = world.snapshot(served.run)
    for name in ("../x", "/x", "a/b", ".hidden", "x\n"):
        assert (
            client.post("/api/edits", json={"name": name, "operations": SCALE}).status_code == 400
        )
    assert world.snapshot(served.run) == before
    saving = {"name": "twice", "operations": SCALE}
    assert [client.post("/api/edits", json=saving).status_code for _ in range(2)] == [200, 400]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("generate", {"prompt": "x" * 2_000_001}, 413, "2,000,000 bytes"),
        ("generate", {"prompt": "fox " * 99}, 400, "context allows"),
        ("generate", {"prompt": "a", "seed": -1}, 400, "seed"),
        (
            "generate",
            {"prompt": "a", "operations": [{"type": "boost", "prototypes": [64], "amount": 1}]},
            400,
            "0 to 63",
        ),
        ("trace", {"context": [0], "tokens": [99999], "span": [0, 1]}, 400, "not this model's"),
        ("trace", {"context": [0], "tokens": [5], "span": [0, 2]}, 400, "the span"),
        ("trace", {"context": [], "tokens": [5], "span": [0, 1]}, 400, "context"),
    ],
)
def test_a_bad_request_gets_a_message(client, path, body, status, message):
    reply = client.post(f"/api/{path}", json=body)
    assert (reply.status_code, message in reply.json()["error"]) == (status, True)


def test_a_port_that_is_taken_is_named(prism_command, served):
    port = served.address.rpartition(":")[2]
    assert f"cannot use port {port}" in prism_command("explore", served.run, "--port", port).error


def test_one_fault_names_a_parameter_a_flag_or_a_field_as_its_caller_knows_it(
    client, served, prism_command
):
    with pytest.raises(prism.PrismError) as python:
        prism.load(served.run).generate("The", temperature=-1.0)
    command = prism_command("generate", served.run, "--prompt", "The", "--temperature=-1").error
    explorer = client.post("/api/generate", json={"prompt": "The", "temperature": -1}).json()
    name, cause = str(python.value).split(" ", 1)
    assert name == "`temperature`"
    assert command == f"error: --temperature {cause}"
    assert explorer["error"] == f'the field "temperature" {cause}'
