"""Train a small model on Python's own documentation, index it, and trace what it writes."""

import shlex
import shutil
import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

from prism.console.command import Report, run_command
from prism.console.flags import Parser


def work(arguments: Namespace) -> Report:
    from rich.console import Group, RenderableType
    from rich.rule import Rule

    from attribution import Attributor, build_index, trace_page
    from prism.console.render import lines_view
    from prism.console.runs import training_view
    from prism.console.sources import attribution_view
    from prism.run import Run
    from training import load_config, train
    from training.demo import DEMO_SETTINGS, demo_prompts, first_clause, python_documentation

    run = arguments.out
    config = load_config(
        "tiny", DEMO_SETTINGS | ({"tokens": arguments.tokens} if arguments.tokens else {})
    )
    result = train(config, {"python-documentation": python_documentation()}, run)
    if not Run(run).index_path.exists():
        build_index(run)
    attributor = Attributor.open(run)
    traces = []
    for prompt in demo_prompts(Run(run).exposures()[-1].corpus):
        completion = first_clause(attributor.lm.generate(prompt, max_new_tokens=6, temperature=0))
        traces.append(attributor.attribute(prompt, completion, by="document", top=3))
    page = run / "demo.html"
    trace_page(run, traces[0].prompt, traces[0].completion).save(page, overwrite=True)
    views: list[RenderableType] = [training_view(result, run)]
    views.append(lines_view(["Each prompt begins a paragraph that was held out. None was picked."]))
    for trace in traces:
        supporting: dict[str, Any] = trace.to_dict() | {"opposing": []}
        views += [Rule(style="dim"), attribution_view(supporting, with_notes=trace is traces[-1])]
    prism, place = _command(), shlex.quote(str(run))
    next_steps = [
        "Try next:",
        f"  {prism} explore {place}",
        f'  {prism} generate {place} --prompt "A class definition"',
        f'  {prism} explain {place} --prompt "Return the number" --completion " of"',
        f'  {prism} attribute {place} --prompt "Raise a" --completion " ValueError" --by document',
        f"  {prism} prototypes {place} --search exception",
        f"  {prism} train tiny --data YOUR_TEXT --out runs/mine",
        f"To click through the first trace, open {page.absolute().as_uri()}",
    ]
    data = {
        "run": str(run),
        "html": str(page),
        "train": result,
        "attributions": [trace.to_dict() for trace in traces],
    }
    return Report(data, Group(*views, Rule(style="dim"), lines_view(next_steps)))


def _command() -> str:
    """`make demo` runs us from an environment that the user has not activated."""
    is_off_the_path = Path(sys.argv[0]).name == "prism" and not shutil.which("prism")
    return shlex.quote(sys.argv[0]) if is_off_the_path else "prism"


def main(argv: list[str] | None = None) -> int:
    parser = Parser("demo", __doc__)
    add = parser.add_argument
    add("--out", metavar="RUN", type=Path, default=Path("runs/demo"), help="default: runs/demo")
    add("--tokens", metavar="N", help="train for longer or shorter, such as 5M")
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
