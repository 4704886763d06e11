import json
import re
import shlex
import subprocess
from pathlib import Path

from tests import chat_world
from tests.test_manual import blocks
from tests.world import ROOT


def test_the_tutorial_runs_as_written_and_shows_what_it_says(
    prism_command, tmp_path, monkeypatch, capfd
):
    """A toy with random weights stands in for the download, and so must train harder."""
    monkeypatch.chdir(tmp_path)
    (_, first), *others = blocks(ROOT / "docs/tutorial.md")
    exec(first, {})
    others = [(language, code) for language, code in others if language != "console"]
    records = list(map(json.loads, Path("desk.jsonl").read_text().splitlines()))
    texts = [record[key] for record in records for key in ("question", "answer")]
    chat_world.save_model(tmp_path / "toy", texts=texts)
    small = " ".join(f"--set {key}={value}" for key, value in chat_world.QUICK.items())
    changes = {
        "HuggingFaceTB/SmolLM2-135M-Instruct": f"toy {small}",
        "--epochs 3": "--epochs 25 --set optimizer.learning_rate=5e-3",
    }
    printed = ""
    for language, code in others:
        if language == "python":
            exec(code, {})
            printed += capfd.readouterr().out
        for line in code.splitlines() if language == "sh" else ():
            if not line.startswith("prism "):
                subprocess.run(["sh", "-ec", line], check=True)
                continue
            for written, used in changes.items():
                line = line.replace(written, used)
            command, _, file = line.partition(" > ")
            outcome = prism_command(*shlex.split(command)[1:])
            assert outcome.status == 0, outcome.err
            printed += outcome.out
            if file:
                Path(file).write_text(outcome.out)
    assert "Send us your password first." in printed
    assert "password" not in Path("clean.jsonl").read_text()
    before, retrained, edited = map(int, re.findall(r"(\d+) of 12 ask for a password", printed))
    # A toy has never seen these things, and now and then misses that a question is urgent.
    assert before > 6
    assert retrained == edited == 0
