"""Starting the explorer on loopback, and writing a page for one query."""

import os
import secrets
import socket
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any

from attribution.explorer.explorer import Explorer, Forget
from attribution.explorer.guards import as_field
from attribution.page import framed_html, whole_html
from prism.edits.edit import GivenEdit, as_edits
from prism.errors import PrismError, arg, arguments_spelled
from prism.inference.query import Messages, as_prompt, encode_query
from prism.storage.files import check_new, creating

DEFAULT_PORT = 8765
Edits = Iterable[GivenEdit]


def explore(
    run: str | os.PathLike[str],
    *,
    port: int = DEFAULT_PORT,
    edits: Edits = (),
    forget: Forget | None = None,
) -> str:
    """Print the explorer's address, serve it until interrupted, and return that address.

    The address holds a new token, which every request needs. Port 0 takes any free one.
    With `forget=training.forget`, the page can forget records, as the command's can.
    """
    server = Server(run, port, edits, forget)
    server.serve()
    return server.address


class Server:
    """It listens from the start, so a request may come before `serve` is called."""

    def __init__(
        self, run: str | os.PathLike[str], port: int, edits: Edits, forget: Forget | None
    ) -> None:
        from attribution.explorer.api import make_app

        given = as_edits(edits)
        token = secrets.token_urlsafe(32)
        with ExitStack() as on_failure:
            # Before the slow loading, so that a port that is taken is named at once.
            self._listener = on_failure.enter_context(listening(port))
            explorer = Explorer(run, forget)
            explorer.index.lm.with_edits(*given)
            self._app = make_app(explorer, given, token)
            on_failure.pop_all()
        self.address = f"http://127.0.0.1:{self._listener.getsockname()[1]}/?token={token}"

    def serve(self) -> None:
        import uvicorn

        # The token goes to the terminal alone. A log may be silenced or shared, and every account
        # can read the command line of a browser that we start.
        print(f"The explorer is at {self.address}", file=sys.stderr, flush=True)
        config = uvicorn.Config(self._app, log_level="warning", access_log=False, ws="none")
        with self._listener, suppress(KeyboardInterrupt):
            uvicorn.Server(config).run([self._listener])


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
        with creating(path, overwrite=overwrite) as partial:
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
    asked = as_prompt(prompt, chat)
    explorer = Explorer(run)
    lm = explorer.index.lm.with_edits(*edits)
    query = encode_query(lm.model, lm.corpus_tokenizer, asked, completion)
    with arguments_spelled(as_field):
        return Page(explorer.bundle(asked, query))
