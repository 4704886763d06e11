"""The keys of each command's JSON and of each route's, and the columns of tables."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from fastapi.testclient import TestClient

from attribution import Attributor
from attribution.explorer.api import make_app
from attribution.explorer.explorer import Explorer
from prism.compute.runtime import Runtime
from prism_scripts.main import COMMANDS
from tests import world
from tests.promises.examples import EXAMPLES, OPERATIONS, QUESTION
from training import check

# Under these, the keys come from the user's data.
OPEN_ENDED = ("metadata", "categories", "differing", "results", "versions", "n-shot", "n-samples")
KINDS = {bool: "boolean", int: "number", float: "number", str: "text", list: "list", dict: "object"}
ASKING = ["--prompt", QUESTION[0], "--completion", QUESTION[1]]
FEW = ["--text-tokens", 200]
TASK = ["--task", "quiz.jsonl", "--template", "{context}"]
SIZES = ["--rows", 8, "--queries", 4, "--halves", 8, "--row-tokens", 4, "--from-scratch"]
MEMORY = EXAMPLES / "0.3.0/memory"
CALLS = {
    "demo": [["--tokens", "2k"]],
    "prepare": [["--data", "stories.jsonl", "--out", "new"]],
    "train": [
        ["run", "--data", "corpus", "--out", "new", "--tokens", 960],
        ["tiny", "--data", "corpus", "--dry-run"],
    ],
    "convert": [["dense", "--data", "corpus", "--out", "new", "--tokens", 400]],
    "check": [[]],
    "verify": [["run"]],
    "index": [["run", "--dry-run"], ["converted"]],
    "generate": [["run", "--prompt", "The"]],
    "explain": [["run", *ASKING], ["run", *ASKING, "--from-prompt"]],
    "attribute": [["run", *ASKING], [EXAMPLES / "0.2.0/run", *ASKING], [MEMORY, *ASKING]],
    "forget": [[MEMORY, "--where", "id=story-2-1", "--out", "new"]],
    "audit": [["run", "--questions", "questions.jsonl"]],
    "scan": [["run", "--data", "more.jsonl"]],
    "select": [["run", "--questions", "questions.jsonl", "--top", 2, "--out", "new.jsonl"]],
    "validate": [["run", *SIZES], ["run", *ASKING, "--top", 1, "--draws", 1]],
    "prototypes": [["run"], ["run", 3]],
    "explore": [["run", "--html", "page.html", *ASKING]],
    "label": [["run"]],
    "calibrate": [["run", *TASK, *FEW, "--most-damage", 0.99, "--out", "new.json"]],
    "suppress": [["run", "--prototypes", "1,2", "--review", "--samples", 2, *FEW]],
    "edit": [["run", "--edit", "edit.json", "--out", "new.json"]],
    "trace": [
        ["run", "--edit", "edit.json", *FEW],
        ["run", "--edit", "edit.json", *TASK, "--item", 1],
    ],
    "export": [["run", "--out", "new"]],
    "evaluate": [["run", "converted", "--data", "stories.jsonl", *TASK]],
    "harness": [["run", "--tasks", "quiz", "--include-path", "tasks", "--limit", 2]],
}


def key_facts(value, path):
    """An interval is null where there is too little to resample, so its kind is left out."""
    name = path.rpartition(".")[2]
    is_typed = value is not None and not name.endswith(("interval", "fall", "enrichment"))
    yield f"{path}: {KINDS[type(value)]}" if is_typed else path
    if isinstance(value, dict) and name not in OPEN_ENDED:
        for key, item in value.items():
            yield from () if key.isdigit() else key_facts(item, f"{path}.{key}")
    elif isinstance(value, list):
        for item in value:
            yield from key_facts(item, f"{path}[]") if isinstance(item, dict) else ()


@pytest.fixture
def examples(tmp_path, monkeypatch):
    """Stored weights, so that which keys appear does not hang on how a training run rounds."""
    monkeypatch.chdir(shutil.copytree(min(EXAMPLES.iterdir()), tmp_path / "examples"))
    records = {
        "stories": world.stories(16),
        "more": world.stories(20, 1),
        "quiz": world.animal_questions(60, 0),
        "questions": [{"prompt": QUESTION[0], "completion": QUESTION[1]}],
    }
    for name, some in records.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, some)))
    Path("tasks").mkdir()
    Path("tasks/quiz.yaml").write_text(yaml.safe_dump(world.lm_eval_task(Path.cwd())))


@pytest.mark.parametrize("command", COMMANDS)
def test_a_commands_json_is_as_promised(command, examples, prism_command, promised, monkeypatch):
    # The launcher's tests run the real check. Here only the shape of its result matters.
    checked = check.summary(Runtime(torch.device("cpu")), [check.Finding("", 0, 1)])
    monkeypatch.setattr(check, "run_on_local_ranks", lambda module, flags: checked)
    monkeypatch.setattr("training.data.demo.python_documentation", lambda: world.stories(30))
    facts = []
    for arguments in CALLS[command]:
        result = prism_command(command, *arguments, "--json").json
        if command == "demo":
            result |= {"train": {}, "attributions": [], "memory": {}}
        facts += key_facts(result, command)
    promised(f"json-{command}", facts)


def test_tables_columns_are_as_promised(examples, promised):
    attributor = Attributor.open("run")
    audit = attributor.audit([QUESTION], out="audit.csv")
    attributor.attribute(*QUESTION).to_csv("attribute.csv")
    columns = {
        "Attribution.to_frame": attributor.attribute(*QUESTION).to_frame().columns,
        "Audit.to_frame": audit.to_frame().columns,
    }
    for name in ("attribute.csv", "audit.csv"):
        columns[name] = json.loads(f"[{Path(name).read_text('utf-8-sig').splitlines()[0]}]")
    facts = (f"{name} {n:02} {one}" for name in columns for n, one in enumerate(columns[name], 1))
    promised("tables", facts)


def test_routes_are_as_promised(examples, promised, monkeypatch):
    # The stored run has one document too few for a scan.
    monkeypatch.setattr("attribution.cleaning.scanning.NEIGHBOURS", 8)
    explorer = Explorer("run")
    app, facts = make_app(explorer, [], "token"), []
    schema = app.openapi()
    for route, methods in schema["paths"].items():
        for method, about in methods.items():
            takes = {one["name"]: one["required"] for one in about.get("parameters", ())}
            if "requestBody" in about:
                name = about["requestBody"]["content"]["application/json"]["schema"]["$ref"]
                body = schema["components"]["schemas"][name.rpartition("/")[2]]
                takes |= {key: key in body.get("required", ()) for key in body["properties"]}
            facts += [f"{method.upper()} {route}"] + [
                f"{method.upper()} {route} {'needs' if is_needed else 'takes'} {key}"
                for key, is_needed in takes.items()
            ]
    corpus = explorer.index.segments[0].corpus.fingerprint
    requests = [
        ("GET", "/api/run", None),
        ("POST", "/api/generate", {"prompt": QUESTION[0], "completion": QUESTION[1]}),
        ("POST", "/api/trace", {"context": [0, 5], "tokens": [14], "span": [0, 1]}),
        ("GET", f"/api/documents/{corpus}/0", None),
        ("POST", "/api/prompt-parts", {"context": [0, 5], "tokens": [14]}),
        ("POST", f"/api/records/{corpus}", {"without": [0]}),
        ("GET", "/api/suspects", None),
        ("GET", "/api/labels", None),
        ("GET", "/api/prototypes", None),
        ("GET", "/api/prototypes/3", None),
        ("PUT", "/api/prototypes/3/label", {"label": "a", "category": "b"}),
        ("GET", "/api/map", None),
        ("POST", "/api/edits", {"name": "new", "operations": OPERATIONS}),
        ("GET", "/api/edits", None),
        ("DELETE", "/api/edits/new.json", None),
        ("POST", "/api/suppress", {"prototypes": [1, 2]}),
        ("POST", "/api/edits/cost", {"operations": OPERATIONS}),
        ("POST", "/api/edits/open", {"edit": json.loads(Path("edit.json").read_text())}),
    ]
    # The other route forgets. It needs a memory, and its keys are recorded with its command.
    assert len(requests) + 1 == sum(map(len, schema["paths"].values()))
    client = TestClient(app, "http://127.0.0.1", headers={"Authorization": "Bearer token"})
    for method, path, body in requests:
        reply = client.request(method, path, json=body)
        assert reply.status_code == 200, reply.text
        for answer in map(json.loads, reply.text.splitlines()):
            # Each of these is an attribution, whose keys are recorded with its command.
            if "/trace" in path:
                answer["by"] = {name: {} for name in answer["by"]}
            # A record's keys are the user's.
            answer = {} if "/records" in path else answer
            if "/suppress" in path or "/suspects" in path:
                answer = {name: {} for name in answer}
            facts += key_facts(answer, f"{method} {path.replace(corpus, 'CORPUS')} gives ")
    promised("routes", facts)
