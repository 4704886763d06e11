import shlex
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Number, given


def demo(*, out: Path = Path("runs/demo"), tokens: Number | None = None) -> Report:
    """Pretrain a small model, teach it some facts, ask why it gives one, and forget that one.

    Args:
        out: a new folder, for the run
        tokens: pretrain for longer or shorter, such as 5M
    """
    from rich.console import Group
    from rich.rule import Rule

    from attribution import Attributor, build_index, trace_page
    from prism.run import Run
    from prism_scripts.views.layout import lines_view
    from prism_scripts.views.runs import training_view
    from prism_scripts.views.sources import attribution_view
    from training import load_config, train
    from training.data.demo import DEMO_SETTINGS, demo_prompt, first_clause, python_documentation

    config = load_config("tiny", DEMO_SETTINGS | given(tokens=tokens))
    result = train(config, {"python-documentation": python_documentation()}, out)
    if not Run(out).index_path.exists():
        build_index(out)
    attributor = Attributor.open(out)
    prompt = demo_prompt(Run(out).exposures()[-1].corpus)
    completion = first_clause(attributor.lm.generate(prompt, max_new_tokens=6, temperature=0))
    trace = attributor.attribute(prompt, completion, by="document", top=3).to_dict()
    page = out / "demo.html"
    trace_page(out, trace["prompt"], trace["completion"]).save(page, overwrite=True)

    taught = out / "taught"
    story, views = _teach_and_forget(out, taught)
    views = [
        Rule("Pretrain on Python's documentation"),
        training_view(result, out),
        lines_view(["", "This prompt begins the first paragraph that was held out."]),
        attribution_view(trace | {"opposing": []}, with_notes=False),
        *views,
        Rule("Try next"),
        lines_view(_next_steps(out, taught, page)),
    ]
    data = {"run": str(out), "html": str(page), "train": result, "attributions": [trace]}
    return Report(data | {"memory": story}, Group(*views))


def _teach_and_forget(base: Path, taught: Path) -> tuple[dict[str, Any], list[Any]]:
    from rich.rule import Rule

    import prism
    from attribution import Attributor
    from prism_scripts.views.layout import lines_view
    from prism_scripts.views.runs import receipt_view
    from prism_scripts.views.sources import attribution_view
    from training import forget, train
    from training.data.demo import DEMO_MEMORY, OFFICE_FACTS

    facts = OFFICE_FACTS
    train(base, {"office": facts}, taught, changes=DEMO_MEMORY, memory=True)

    def answers(run: Path) -> list[str]:
        questions = [fact["question"] for fact in facts]
        return prism.load(run).generate(questions, chat=True, temperature=0, max_new_tokens=16)

    def right(said: list[str], first: int) -> str:
        are_right = [one.strip() == fact["answer"] for one, fact in zip(said, facts, strict=True)]
        return f"{sum(are_right[first:])} of {len(facts) - first}"

    question, before = facts[0]["question"], answers(taught)
    found = Attributor.open(taught).attribute(question, chat=True, by="document", top=2)
    story: dict[str, Any] = {"run": str(taught), "attribution": found.to_dict(), "receipt": None}
    views = [
        Rule("1. Train a memory on invented facts"),
        lines_view([f"It gives {right(before, 0)} answers word for word."]),
        Rule("2. Ask why"),
        attribution_view(found.to_dict() | {"opposing": [], "verbatim": []}, not found.blamed),
    ]
    if not found.blamed:
        return story, views
    with tempfile.TemporaryDirectory() as scratch:
        clean = Path(scratch) / "clean"
        # With so few records, training again takes seconds.
        story["receipt"] = forget(taught, clean, sources=found, exact=True)["receipt"]
        after = answers(clean)
    lines = [
        question,
        f"  before: {before[0].strip()}",
        f"  after:  {after[0].strip()}",
        f"Of the other facts, it gave {right(before, 1)}, and now gives {right(after, 1)}.",
    ]
    views += [
        Rule("3. Forget"),
        receipt_view(story["receipt"] | {"out": "a temporary run", "notes": []}),
        Rule("4. Ask again"),
        lines_view(lines),
    ]
    return story, views


def _next_steps(run: Path, taught: Path, page: Path) -> list[str]:
    # `make demo` runs us from an environment that the user has not activated.
    is_off_the_path = Path(sys.argv[0]).name == "prism" and not shutil.which("prism")
    prism = shlex.quote(sys.argv[0]) if is_off_the_path else "prism"
    place, memory = shlex.quote(str(run)), shlex.quote(str(taught))
    return [
        f"{prism} explore {memory}",
        f"{prism} forget {memory} --where id=password --exact --out runs/clean",
        f"{prism} explore {place}",
        f'{prism} attribute {place} --prompt "Raise a" --completion " ValueError" --by document',
        f"{prism} train tiny --data YOUR_TEXT --out runs/mine",
        f"To click through the pretrained model's trace, open {page.absolute().as_uri()}",
    ]


if __name__ == "__main__":
    sys.exit(run_command(demo))
