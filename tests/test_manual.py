import re
import shlex
import subprocess

from tests.world import ROOT, SEED

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def test_the_tutorial_runs_as_written_and_shows_what_it_says(
    prism_command, tmp_path, monkeypatch, capfd
):
    monkeypatch.chdir(tmp_path)
    printed = ""
    for language, code in blocks(ROOT / "docs/tutorial.md"):
        if language == "python":
            exec(code, {})
            printed += capfd.readouterr().out
            continue
        code = code.replace("prism train ", f"prism train --seed {SEED} ")
        other, *commands = re.split(r"^prism ", code, flags=re.MULTILINE)
        subprocess.run(["sh", "-ec", other], check=True)
        for command in commands:
            outcome = prism_command(*shlex.split(command))
            assert outcome.status == 0, outcome.err
            printed += outcome.out
    assert "prototypes, no residual" in printed
    assert re.search(r"by document\)\n 1\. Quelm ", printed)
    assert re.search(r"^war has \d+% of the support", printed, re.MULTILINE)
    assert (tmp_path / "quelm.html").is_file()
    before, after = map(int, re.findall(r"(\d+) of 100 go on with war", printed))
    assert after < before / 2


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
