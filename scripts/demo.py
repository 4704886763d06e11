import shlex
import shutil
import sys
from pathlib import Path
from typing import Any

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Number, given


def demo(*, out: Path = Path("runs/demo"), tokens: Number | None = None) -> Report:
    """Train a small model on Python's own documentation, index it, and trace what it writes.

    Args:
        out: a new folder, for the run
        tokens: train for longer or shorter, such as 5M
    """
    from rich.console import Group
    from rich.rule import Rule

    from attribution import Attributor, build_index, trace_page
    from prism.run import Run
    from prism_scripts.views.layout import lines_view
    from prism_scripts.views.runs import training_view
    from prism_scripts.views.sources import attribution_view
    from training import load_config, train
    from training.data.demo import DEMO_SETTINGS, demo_prompts, first_clause, python_documentation

    config = load_config("tiny", DEMO_SETTINGS | given(tokens=tokens))
    result = train(config, {"python-documentation": python_documentation()}, out)
    if not Run(out).index_path.exists():
        build_index(out)
    attributor = Attributor.open(out)
    traces = []
    for prompt in demo_prompts(Run(out).exposures()[-1].corpus):
        completion = first_clause(attributor.lm.generate(prompt, max_new_tokens=6, temperature=0))
        traces.append(attributor.attribute(prompt, completion, by="document", top=3))
    page = out / "demo.html"
    trace_page(out, traces[0].prompt, traces[0].completion).save(page, overwrite=True)

    views = [
        training_view(result, out),
        lines_view(["Each prompt begins a paragraph that was held out. None was picked."]),
    ]
    for trace in traces:
        supporting: dict[str, Any] = trace.to_dict() | {"opposing": []}
        views += [Rule(style="dim"), attribution_view(supporting, with_notes=trace is traces[-1])]
    views += [Rule(style="dim"), lines_view(_next_steps(out, page))]
    attributions = [trace.to_dict() for trace in traces]
    data = {"run": str(out), "html": str(page), "train": result, "attributions": attributions}
    return Report(data, Group(*views))


def _next_steps(run: Path, page: Path) -> list[str]:
    # `make demo` runs us from an environment that the user has not activated.
    is_off_the_path = Path(sys.argv[0]).name == "prism" and not shutil.which("prism")
    prism = shlex.quote(sys.argv[0]) if is_off_the_path else "prism"
    place = shlex.quote(str(run))
    return [
        "Try next:",
        f"  {prism} explore {place}",
        f'  {prism} generate {place} --prompt "A class definition"',
        f'  {prism} explain {place} --prompt "Return the number" --completion " of"',
        f'  {prism} attribute {place} --prompt "Raise a" --completion " ValueError" --by document',
        f"  {prism} prototypes {place} --search exception",
        f"  {prism} train tiny --data YOUR_TEXT --out runs/mine",
        f"To click through the first trace, open {page.absolute().as_uri()}",
    ]


if __name__ == "__main__":
    sys.exit(run_command(demo))
