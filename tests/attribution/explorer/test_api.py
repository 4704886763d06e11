import json
import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import httpx
import psutil
import pytest
import torch

import prism
from attribution import Attributor, explore, suppress
from attribution.explorer.api import make_app
from attribution.explorer.bank_views import BankViews
from attribution.explorer.explorer import Explorer
from prism.run import Run
from tests import world

PROMPT, ANSWER = world.FACTS["Quelm"]
SCALE = [{"type": "scale", "prototypes": list(range(64)), "factor": -1.0}]


@pytest.fixture(scope="module")
def client(served):
    login = {"Authorization": f"Bearer {served.token}"}
    with httpx.Client(base_url=served.origin, headers=login, timeout=60, trust_env=False) as opened:
        yield opened


@pytest.fixture
def stranger(served):
    with httpx.Client(base_url=served.origin, trust_env=False) as opened:
        yield opened


def test_every_route_needs_the_token(stranger, served):
    app = make_app(Explorer(served.run), [], "unused")
    requests = [
        (method, re.sub(r"{\w+}", "0", route.path))
        for route in app.routes
        for method in route.methods
    ]
    assert {("GET", "/"), ("GET", "/openapi.json"), ("DELETE", "/api/edits/0")} < set(requests)
    wrong, port = served.token[:-1], httpx.URL(served.origin).port
    attempts = [
        {},
        {"params": {"token": "é"}},
        {"headers": {"Authorization": f"Bearer {wrong}"}},
        {"headers": {"Cookie": f"prism-{port}={wrong}"}},
    ]
    for (method, path), attempt in product(requests, attempts):
        reply = stranger.request(method, path, **attempt)
        assert (reply.status_code, "set-cookie" in reply.headers) == (401, False), path
    assert "the whole address" in stranger.get("/").json()["error"]


def test_the_printed_address_leaves_a_cookie_for_the_port_that_the_browser_sees(stranger, served):
    port = httpx.URL(served.origin).port
    name, *attributes = stranger.get(served.address).headers["set-cookie"].split("; ")
    assert name.startswith(f"prism-{port}=") and {"HttpOnly", "SameSite=Lax"} < set(attributes)
    assert stranger.get("/api/run").status_code == 200
    tunnelled = stranger.get(served.address, headers={"Host": "localhost:9000"})
    assert tunnelled.headers["set-cookie"].startswith("prism-9000=")


def test_the_token_is_in_no_command_line_and_no_file_of_the_run(client, served):
    assert len(served.token) >= 32 and client.get("/api/map").status_code == 200
    server = psutil.Process(served.pid)
    for process in (server, *server.children(recursive=True)):
        assert served.token not in " ".join(process.cmdline())
    files = (path for path in served.run.rglob("*") if path.is_file())
    assert not any(served.token.encode() in path.read_bytes() for path in files)


def test_python_prints_and_returns_an_address_with_a_new_token(served, monkeypatch, capsys):
    monkeypatch.setattr("uvicorn.Server.run", lambda self, sockets: None)
    addresses = [explore(served.run, port=0) for _ in range(2)]
    assert re.findall(r"http://\S+", capsys.readouterr().err) == addresses
    assert len({httpx.URL(one).params["token"] for one in addresses}) == 2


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


def test_a_trace_names_the_tokens_that_the_prototypes_do_not_carry(client, served):
    text = " sang. Zqx Velvet the the of 19 capital fox; Kjw owl It"
    tokens = prism.load(served.run).explain(PROMPT, text).tokens
    named = traced(client, completion=text)["logit"]["not_carried"]
    assert named and named == [token.token for token in tokens if not token.carried]


def test_the_prompts_share_is_what_goes_when_it_is_deleted(client, served):
    lm, trace = prism.load(served.run), traced(client, completion=ANSWER)
    tokens = lm.explain(PROMPT, ANSWER).tokens
    alone = torch.tensor([[lm.corpus_tokenizer.separator, *(one.token_id for one in tokens)]])
    without = lm.model(alone).logits[0, :-1].softmax(-1).gather(1, alone[0, 1:, None])[:, 0]
    shares = (1 - without / torch.tensor([one.probability for one in tokens])).clamp(0, 1)
    assert trace["logit"]["from_prompt"] == pytest.approx(shares.mean().item(), abs=1e-4)
    assert shares[0] > 0.5


def test_a_category_in_another_case_is_the_same_and_repeated_labels_sink(client):
    first, second, *_ = listed = client.get("/api/prototypes").json()
    for one, category in ((first, "Ports"), (second, "pORTS")):
        body = {"label": "the same", "category": category}
        assert (
            client.put(f"/api/prototypes/{one['id']}/label", json=body).json()["category"]
            == "Ports"
        )
    now = {one["id"]: one for one in client.get("/api/prototypes").json()}
    assert now[second["id"]]["same_as"] == first["id"]
    order = [one for one in now if now[one]["same_as"] is None or one == second["id"]]
    assert (order[0], order[-1], len(now)) == (first["id"], second["id"], len(listed))


def test_twenty_visitors_with_their_own_edits_get_what_each_would_alone(client, served):
    lm = prism.load(served.run)
    models = (lm, lm.with_edits(prism.Edit.of(lm, SCALE)))
    # A model that ends the document at once leaves nothing to trace.
    seeds = [
        seed
        for seed in range(40)
        if all(one.generate(PROMPT, max_new_tokens=1, temperature=2, seed=seed) for one in models)
    ]
    visits = [
        {"seed": seeds[n], "temperature": 2, "operations": SCALE * (n % 2)} for n in range(20)
    ]
    alone = [traced(client, **visit) for visit in visits]
    with ThreadPoolExecutor(20) as pool:
        assert list(pool.map(lambda visit: traced(client, **visit), visits)) == alone
    assert [trace["logit"]["edit"] != 0 for trace in alone] == [False, True] * 10


def searched(client, text, mode):
    found = client.get("/api/prototypes", params={"text": text, "mode": mode}).json()
    return [one["id"] for one in found]


def as_listed(ranked):
    """A search keeps its order, but lists repeated labels last, and after them empty prototypes."""
    labels = [one["label"].casefold() for one in ranked]
    keys = [(not one["size"], labels.index(labels[at]) < at, at) for at, one in enumerate(ranked)]
    return [ranked[at] for *_, at in sorted(keys)]


def test_searching_by_word_finds_the_prototypes_under_which_it_was_written(client, served):
    ids = [card.id for card in Attributor.open(served.run).prototypes("capital", top=64)]
    found = client.get("/api/prototypes", params={"text": "capital", "mode": "word"}).json()
    labels = client.get("/api/labels").json()
    named = {number for number, label in enumerate(labels) if "capital" in label.casefold()}
    assert ids and {one["id"] for one in found} == {*ids, *named}
    used = [one for one in found if one["id"] in ids]
    assert used == as_listed(sorted(used, key=lambda one: ids.index(one["id"])))


def test_searching_by_meaning_finds_prototypes_that_raise_the_word(client, served):
    lm = prism.load(served.run)
    signatures = (lm.model.head.prototypes @ lm.model.lm_head.weight.T).detach()
    raised = signatures[:, lm.tokenizer.encode(" capital")].mean(-1) - signatures.mean(-1)
    found = searched(client, "capital", "meaning")[:5]
    assert set(found) & set(raised.topk(3).indices.tolist())


def test_a_damaged_map_is_laid_out_again(facts_run, tmp_path):
    run = Run(shutil.copytree(facts_run, tmp_path / "run"))
    index = Attributor.open(run.path).index
    whole = BankViews(run, index).map()
    [path] = run.index_path.glob("map.*")
    stored = path.read_bytes()
    path.write_bytes(stored[:300] + bytes(64) + stored[364:])
    assert BankViews(run, index).map() == whole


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
    geometry = Attributor.open(served.run).index.geometry
    ids, weights = geometry.mixture_ids_Sk, geometry.mixture_weights_Sk
    usual = ids.flatten().long().bincount(weights.flatten().float(), 64) / len(ids)
    scores = {
        one["id"]: sum(part.weight for part in parts if part.id == one["id"])
        / float(usual[one["id"]] + usual.mean()) ** 0.5
        for one in found
    }
    expected = as_listed(sorted(found, key=lambda one: -scores[one["id"]]))
    assert list(scores.values()) == pytest.approx([scores[one["id"]] for one in expected], rel=1e-3)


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
    for name in ("..%2frun.json", "%2e%2e", "run.json"):
        assert client.delete(f"/api/edits/{name}").is_client_error
    assert world.snapshot(served.run) == before
    saving = {"name": "twice", "operations": SCALE}
    assert [client.post("/api/edits", json=saving).status_code for _ in range(2)] == [200, 400]


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("generate", {"prompt": "x" * 8_000_001}, 413, "8,000,000 bytes"),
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
        ("trace", {"context": [0], "tokens": [5], "span": [0, 1], "own": [1]}, 400, "outside"),
        ("generate", {"prompt": "a", "tokens": [99999]}, 400, "not this model's"),
        ("generate", {"prompt": [{"role": "cat"}]}, 400, "the conversation"),
        ("records/none", {"without": [0]}, 400, "no such document"),
        ("trace", {"context": [], "tokens": [5], "span": [0, 1]}, 400, "context"),
    ],
)
def test_a_bad_request_gets_a_message(client, path, body, status, message):
    reply = client.post(f"/api/{path}", json=body)
    assert (reply.status_code, message in reply.json()["error"]) == (status, True)


def test_a_port_that_is_taken_is_named(prism_command, served):
    port = served.origin.rpartition(":")[2]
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


def test_the_page_and_the_script_find_the_same_edit(client, served):
    asked = {"where": {"kind": ["fact"]}, "remove": 0.8, "most_damage": 0.99}
    found = client.post("/api/suppress", json=asked).json()
    assert prism.Edit.from_dict(found["edit"]) == suppress(served.run, samples=0, **asked).edit
    assert found["report"]["removed"] >= 0.8
    assert "exactly one" in client.post("/api/suppress", json={}).json()["error"]
    assert (
        "such as 0.9" in client.post("/api/suppress", json=asked | {"remove": 90}).json()["error"]
    )
