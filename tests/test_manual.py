import re

from prism_scripts.command import parser
from prism_scripts.main import command_named
from tests.world import ROOT

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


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
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    uses = re.findall(r"(?:^|`)prism ([a-z]+)([^`#\n]*)", text, re.MULTILINE)
    assert len(uses) > 50
    for command, rest in uses:
        flags = parser(command_named(command)).assemble_argument_collection()
        offered = {"--help", *(name for flag in flags for name in flag.names)}
        for flag in ["--json", *re.findall(r" (--[\w-]+)", rest)]:
            assert flag in offered, (command, flag)


def test_every_path_on_the_architecture_page_exists():
    text = (ROOT / "docs/architecture.md").read_text()
    paths = re.findall(r"`((?:prism|training|attribution|scripts|tests)/[\w/.]*)`", text)
    assert [path for path in paths if not (ROOT / path).exists()] == []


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
