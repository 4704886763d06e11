"""Explore a run in the browser: trace tokens, read cards, see the map and try edits."""

import sys
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from prism.console.command import Report, run_command
from prism.console.flags import Parser
from prism.errors import PrismError
from prism.storage import check_new


def work(arguments: Namespace, afterwards: list[Callable[[], None]]) -> Report:
    has_query = arguments.prompt is not None
    if has_query != (arguments.html is not None) or (
        (arguments.completion is not None or arguments.chat) and not has_query
    ):
        raise PrismError("--html and --prompt go together. See: prism explore --help")
    if arguments.html:
        check_new(arguments.html)
    from rich.text import Text

    from attribution.explorer.server import Server, trace_page
    from prism.terminal import printable

    if not arguments.html:
        server = Server(arguments.run, arguments.port, arguments.edits)
        afterwards.append(server.serve)
        return Report({"address": server.address}, Text("Ctrl-C stops the explorer."))
    page = trace_page(
        arguments.run,
        arguments.prompt,
        arguments.completion,
        chat=arguments.chat,
        edits=arguments.edits,
    )
    page.save(arguments.html)
    message = (
        f"Wrote {arguments.html}. It quotes passages of the corpus, so share it as you would them."
    )
    return Report({"html": str(arguments.html)}, Text(printable(message)))


def main(argv: list[str] | None = None) -> int:
    parser = Parser("explore", __doc__)
    parser.add_run()
    add = parser.add_argument
    add("--port", metavar="N", type=int, default=8765, help="on loopback (default: 8765)")
    parser.add_edits("offer this edit in the page, or apply it for --html; may be repeated")
    add("--html", metavar="FILE", type=Path, help="instead, write one query's page to a new file")
    add("--prompt", metavar="TEXT", help="for --html")
    add("--completion", metavar="TEXT", help="for --html (default: the model's likeliest)")
    add("--chat", action="store_true", help="for --html: the prompt is a user's turn")
    # A program needs the address from --json while the explorer runs, so serving comes last.
    afterwards: list[Callable[[], None]] = []
    status = run_command(parser, lambda arguments: work(arguments, afterwards), argv)
    for serve in afterwards:
        sys.stdout.flush()
        serve()
    return status


if __name__ == "__main__":
    sys.exit(main())
