"""Read every file of a run, a corpus or a model. Name each damaged one, and how to remake it."""

import sys
from argparse import Namespace

from prism.console.command import Report, run_command
from prism.console.flags import Parser
from prism.console.render import Data, indented, note_lines
from prism.terminal import printable

from rich.console import Group, RenderableType  # isort: skip
from rich.text import Text  # isort: skip


def work(arguments: Namespace) -> Report:
    from attribution import verify

    result = verify(arguments.run)
    return Report(result, view(result), status=0 if result["passed"] else 1)


def view(result: Data) -> RenderableType:
    parts: list[RenderableType] = []
    counts = []
    for kind in ("damaged", "unreadable", "unfinished"):
        for one in result[kind]:
            fault = printable(f"{one['file']}: {one['cause']}.")
            parts.append(Text.assemble((f"{kind:<12}", "red"), fault))
            parts.append(indented(Text(printable(f"{one['remedy']}.")), 12))
        if result[kind]:
            counts.append(f"{len(result[kind])} {kind}")
    parts.append(Text(f"Read {result['files']:,} file(s): {', '.join(counts) or 'none damaged'}."))
    if unchecked := result["unchecked"]:
        note = (
            f"{len(unchecked):,} file(s) have no checksum, such as {unchecked[0]}, so some damage "
            "to them would not be seen. A new index or export has checksums."
        )
        parts += note_lines([note])
    return Group(*parts)


def main(argv: list[str] | None = None) -> int:
    parser = Parser("verify", __doc__)
    parser.add_run()
    return run_command(parser, work, argv)


if __name__ == "__main__":
    sys.exit(main())
