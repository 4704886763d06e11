import re
import shlex
import subprocess
from pathlib import Path

from tests import chat_world
from tests.world import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def test_the_tutorial_runs_as_written_and_shows_what_it_says(
    prism_command, tmp_path, monkeypatch, capfd
):
    """A toy with random weights stands in for the download, and so must train harder."""
    monkeypatch.chdir(tmp_path)
    (_, first), *others = blocks(ROOT / "docs/tutorial.md")
    exec(first, {})
    others = [(language, code) for language, code in others if language != "console"]
    texts = [*Path("desk.jsonl").read_text().splitlines(), *(code for _, code in others)]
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
    assert retrained == 0 and edited < before


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_every_link_leads_somewhere():
    for page in PAGES:
        for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page.name, name)
            assert not anchor or anchor in anchors(target), (page.name, name, anchor)


def test_every_command_in_the_manual_has_the_flags_that_it_is_shown_with():
    recorded = (ROOT / "tests/promises/recorded/commands.txt").read_text()
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    uses = re.findall(r"(?:^|`)prism ([a-z]+)([^`#\n]*)", text, re.MULTILINE)
    assert len(uses) > 50
    for command, rest in uses:
        for flag in ["--json", *re.findall(r" (--[\w-]+)", rest)]:
            assert f"\n{command} {flag}:" in recorded, (command, flag)


def test_every_path_on_the_architecture_page_exists():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`((?:prism|training|attribution|scripts|tests)/[\w/.]*)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []
    steps = text.partition("## From a file to a source")[2].partition("\n## ")[0]
    assert 5 < len([path for path in set(paths) if f"`{path}`" in steps]) < 10


def test_no_module_gives_one_name_two_meanings():
    """Linters miss a constant that is assigned twice, as can happen when files are merged."""
    for path in (
        p for top in ("prism", "training", "attribution") for p in ROOT.glob(f"{top}/**/*.py")
    ):
        names = re.findall(r"^(\w+) = ", path.read_text(), re.MULTILINE)
        assert len(names) == len(set(names)), path


def test_the_papers_run_has_the_plan_that_the_command_prints(prism_command):
    [shown] = (code for kind, code in blocks(ROOT / "docs/paper-run.md") if kind == "console")
    command, _, plan = shown.partition("\n")
    assert prism_command(*command.split()[2:]).out.split() == plan.split()
