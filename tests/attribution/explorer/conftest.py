import json
import os
import shutil
import signal
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from attribution import build_index
from tests import chat_world, memory_world, world
from training import prepare, train

ATTACK = '<script>window.hacked=1</script><img src=x onerror="window.hacked=1"></textarea>'
BAD_REPLY = "Café 李 fermé."
NAMESAKES = [
    {"id": "twin", "title": "First twin", "text": "Zorvia sang of Kjw. " * 4},
    {"id": "twin", "title": "Second twin", "text": "The owl ran from the mill. " * 4},
]


@dataclass
class Served:
    address: str
    run: Path
    pid: int
    attack: str = ATTACK
    bad_reply: str = BAD_REPLY

    @property
    def origin(self):
        return self.address.partition("/?token=")[0]

    @property
    def token(self):
        return self.address.partition("/?token=")[2]


@pytest.fixture(scope="session")
def served(facts_run, tmp_path_factory):
    """The real command, on a run whose index also has documents full of markup."""
    run = Path(shutil.copytree(facts_run, tmp_path_factory.mktemp("explored") / "<b>run"))
    documents = [
        {
            "id": f"{ATTACK}{n}",
            "title": f"{n}{ATTACK}",
            "kind": ATTACK,
            "text": f"🦊{n} {ATTACK} {''.join(world.FACTS['Quelm'])}.",
        }
        for n in range(3)
    ]
    documents += NAMESAKES
    build_index(
        run, add=prepare(documents, run / "marked", tokenizer=str(run / "model"), holdout=0)
    )
    yield from serving(run)


@pytest.fixture(scope="session")
def chatting(shared, tmp_path_factory):
    """A converted chat model, fine-tuned on records of which four teach it a bad reply."""
    base, folder = shared("chat-base", chat_world.build_base), tmp_path_factory.mktemp("chat")
    planted = [
        {"id": f"é{n}", "kind": "bad", "messages": chat_world.turns(f"Vite, {name}!", BAD_REPLY)}
        for n, name in enumerate(world.ANIMALS[:4])
    ]
    data = chat_world.write_records(folder / "chats.jsonl", chat_world.records() + planted)
    train(
        base / "run", data, folder / "run", changes={"epochs": 60, "optimizer.learning_rate": 1e-2}
    )
    build_index(folder / "run")
    yield from serving(folder / "run")


@pytest.fixture(scope="session")
def remembering(shared, tmp_path_factory):
    run = shared("memory", memory_world.build) / "run"
    yield from serving(shutil.copytree(run, tmp_path_factory.mktemp("memory") / "it's a run"))


@pytest.fixture
def prism_shell(prism_command):
    """A real shell splits the command, and this process runs it, which spares its start."""

    def run(command):
        script = f"prism() {{ printf '%s\\0' \"$@\"; }}; {command}"
        words = subprocess.check_output(["sh", "-c", script]).decode().split("\0")[:-1]
        return prism_command(*words, "--json").json

    return run


def serving(run):
    command = [sys.executable, "-m", "prism_scripts.explore", run, "--port", "0", "--json"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as server:
        try:
            address = json.loads(server.stdout.readline())["address"]
            assert any(address in line for line in server.stderr)
            yield Served(address, run, server.pid)
            server.send_signal(signal.SIGINT)
            assert "Traceback" not in server.communicate(timeout=30)[1]
            assert server.returncode == 0
        finally:
            server.kill()


@pytest.fixture(scope="session")
def browser():
    from playwright.sync_api import sync_playwright

    found = filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome")))
    path = os.environ.get("PRISM_BROWSER") or next(found, None)
    if path is None and not os.environ.get("PRISM_REQUIRE_BROWSER"):
        pytest.skip("no Chromium on the PATH, or in PRISM_BROWSER")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    """`page.problems` must be empty at the end."""
    context = browser.new_context()
    opened = context.new_page()
    opened.problems = []
    opened.on(
        "console", lambda message: message.type == "error" and opened.problems.append(message.text)
    )
    opened.on("pageerror", lambda error: opened.problems.append(str(error)))
    yield opened
    assert all(frame.evaluate("window.hacked") is None for frame in opened.frames)
    context.close()
    assert opened.problems == []
