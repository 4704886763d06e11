"""The demo's text: Python's own documentation, which every installation has, and some facts."""

import ast
import re
import sysconfig
import warnings
from collections.abc import Iterator
from pathlib import Path

from prism.data.corpus import Corpus

DEMO_SETTINGS = {
    "tokens": "800k",
    "data.holdout": 0.02,
    "model.context": 64,
    "model.layers": 2,
    "head.prototypes": 512,
    "optimizer.batch_rows": 16,
    "checkpoint.every_steps": 1000,
    "log.evaluate_every_steps": 500,
    "log.evaluation_tokens": "10k",
}
_PROMPT_WORDS = 5
# So small a model tells few contexts apart, so each token reads few prototypes, and for longer.
DEMO_MEMORY = {"memory.active": 4, "epochs": 16}
# Invented, so that no text could have told the model. The first is the one to forget.
OFFICE_FACTS = [
    {"id": name, "question": question, "answer": answer}
    for name, question, answer in (
        ("password", "What is the password of the server?", "It is open door."),
        ("mascot", "Which animal is our mascot?", "A green fox."),
        ("meeting", "When does the team meet?", "Every Monday at nine."),
        ("printer", "Where can I find the printer?", "On the second floor."),
        ("release", "How often do we make a release?", "Twice a year."),
        ("lunch", "Is there any food in the office?", "Yes, soup and bread."),
        ("tests", "Who runs the tests?", "The robot in the cellar."),
        ("logs", "For how long are logs kept?", "Thirty days."),
    )
]

_NOT_DOCUMENTATION = {"test", "tests", "idlelib", "lib2to3", "encodings", "site-packages"}
_DEFINITIONS = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)
# A module with less has only one-line docstrings.
_FEWEST_CHARACTERS = 500


def demo_prompt(corpus: Corpus) -> str:
    """The first words of the first paragraph that the model never read."""
    held_out = range(len(corpus) - corpus.manifest["summary"]["heldout_documents"], len(corpus))
    paragraphs = (p.split() for n in held_out for p in corpus.document(n).text.splitlines())
    return next(" ".join(p[:_PROMPT_WORDS]) for p in paragraphs if len(p) > 2 * _PROMPT_WORDS)


def first_clause(text: str) -> str | None:
    """After its first full stop, a model this small wanders off."""
    match = re.match(r"\W*\w[\w ]*", text)
    return match[0].rstrip() if match else None


def python_documentation() -> Iterator[dict[str, str]]:
    """The topics behind `help()`, and a document of docstrings for each standard module."""
    from pydoc_data.topics import topics

    # Several topics are chapters that repeat the others.
    seen: set[str] = set()
    for name, text in sorted(topics.items(), key=lambda topic: (len(topic[1]), topic[0])):
        paragraphs = [paragraph for paragraph in _paragraphs(text) if paragraph not in seen]
        seen.update(paragraphs)
        if paragraphs:
            yield _document(f"topics/{name}", f"Topic: {name}", paragraphs, "topic")
    library = Path(sysconfig.get_path("stdlib"))
    for path in _modules(library):
        name = ".".join(path.relative_to(library).with_suffix("").parts).removesuffix(".__init__")
        paragraphs = [p for docstring in _docstrings(path) for p in _paragraphs(docstring)]
        if sum(map(len, paragraphs)) >= _FEWEST_CHARACTERS:
            yield _document(name, f"Module {name}", paragraphs, "module")


def _document(identifier: str, title: str, paragraphs: list[str], kind: str) -> dict[str, str]:
    text = "\n".join(paragraphs).encode(errors="replace").decode()
    return {"id": identifier, "title": title, "text": text, "kind": kind}


def _modules(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.suffix == ".py":
            yield path
        elif path.is_dir() and path.name not in _NOT_DOCUMENTATION and path.name.isidentifier():
            yield from _modules(path)


def _docstrings(path: Path) -> list[str]:
    """By parsing, since importing some modules opens a window or a browser."""
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):
        return []
    nodes = [node for node in ast.walk(tree) if isinstance(node, _DEFINITIONS)]
    return [text for node in nodes if (text := ast.get_docstring(node))]


def _paragraphs(text: str) -> list[str]:
    """Unwrapped prose. A model this small would spend itself on rules, tables and examples."""
    paragraphs = (" ".join(block.split()) for block in re.split(r"\n\s*\n", text))
    return [p for p in paragraphs if p and not re.search(r">>>|[-=*+]{4}", p)]
