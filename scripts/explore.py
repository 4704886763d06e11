import sys
from pathlib import Path

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Edits, Run, Whole


def explore(
    run: Run,
    /,
    *,
    port: Whole = 8765,
    edits: Edits | None = None,
    html: Path | None = None,
    prompt: str | None = None,
    completion: str | None = None,
    chat: bool = False,
) -> Report:
    """Explore a run in the browser: trace tokens, read cards, see the map and try edits.

    Args:
        port: on loopback
        edits: offer this edit in the page, or apply it for --html; may be repeated
        html: instead, write one query's page to this new file
        prompt: for --html
        completion: for --html (default: the model's likeliest)
        chat: for --html: the prompt is a user's turn
    """
    from attribution.explorer.server import Server, trace_page
    from prism import PrismError
    from prism.storage.files import check_new
    from prism_scripts.views.layout import lines_view

    if html is None and prompt is None and completion is None and not chat:
        from training import forget

        server = Server(run, port, edits or (), forget)
        view = lines_view(["Ctrl-C stops the explorer."])
        return Report({"address": server.address}, view, afterwards=server.serve)
    if html is None or prompt is None:
        raise PrismError("--html and --prompt go together. See: prism explore --help")
    check_new(html)
    trace_page(run, prompt, completion, chat=chat, edits=edits or ()).save(html)
    message = f"Wrote {html}. It quotes passages of the corpus, so share it as you would them."
    return Report({"html": str(html)}, lines_view([message]))


if __name__ == "__main__":
    sys.exit(run_command(explore))
