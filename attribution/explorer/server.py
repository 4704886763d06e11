"""Starting the explorer on loopback, and writing a page for one query."""

import os
import socket
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from attribution.explorer.explorer import Explorer
from attribution.explorer.guards import as_field
from attribution.page import framed_html, whole_html
from attribution.question import Question, encode_question
from prism.edits.edit import Edit, as_edits
from prism.errors import PrismError, arg, arguments_spelled
from prism.lm import Messages
from prism.query import as_prompt
from prism.storage import check_new, replacing
from prism.terminal import log

DEFAULT_PORT = 8765
Edits = Iterable[Edit | str | os.PathLike[str]]


def explore(run: str | os.PathLike[str], *, port: int = DEFAULT_PORT, edits: Edits = ()) -> str:
    """Serve the explorer until interrupted, and return its address. Port 0 takes any free one."""
    import uvicorn

    from attribution.explorer.api import make_app

    given = as_edits(edits)
    with listening(port) as listener:
        explorer = Explorer(run)
        explorer.index.lm.with_edits(*given)
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        server = uvicorn.Server(
            uvicorn.Config(make_app(explorer, given), log_level="warning", ws="none")
        )
        log.info(f"The explorer is at {address} (Ctrl-C stops it)")
        with suppress(KeyboardInterrupt):
            server.run([listener])
    return address


def listening(port: int) -> socket.socket:
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except (OSError, OverflowError) as error:
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error
        raise PrismError(
            f"cannot use port {port} ({cause}). Choose another {arg('port')}, or 0 for any."
        ) from None
    # Or each answer's body waits 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class Page:
    """Made by `trace_page`. It shows itself in a notebook."""

    def __init__(self, bundle: dict[str, Any]) -> None:
        self._bundle = bundle

    def save(self, path: str | os.PathLike[str], *, overwrite: bool = False) -> None:
        """As one file that needs no server and no network. It quotes passages of the corpus."""
        if not overwrite:
            check_new(path)
        with replacing(Path(path)) as partial:
            partial.write_text(whole_html(self._bundle), encoding="utf-8", newline="")

    def _repr_html_(self) -> str:
        return framed_html(self._bundle)


def trace_page(
    run: str | os.PathLike[str],
    prompt: str | Messages,
    completion: str | None = None,
    *,
    chat: bool = False,
    edits: Edits = (),
) -> Page:
    """The explorer's view of one completion: each token's logit, sources and prototypes' cards.

    A prompt is a text or a list of messages. With `chat`, a text is a user's turn.
    """
    asked, given, explorer = as_prompt(prompt, chat), as_edits(edits), Explorer(run)
    lm = explorer.index.lm.with_edits(*given)
    query = encode_question(lm, Question(asked, completion))
    with arguments_spelled(as_field):
        return Page(explorer.bundle(lm, asked, query))
