"""The explorer's JSON API. It keeps no state for a visitor: an edit travels with each request."""

import json
import threading
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, Response, StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from attribution import page
from attribution.explorer.explorer import Explorer
from attribution.explorer.guards import Guards
from attribution.labels.store import BY_USER
from prism.edits.edit import Edit, check_fits
from prism.errors import PrismError
from prism.generate import Sampling, check_room, stream
from prism.lm import LanguageModel
from prism.query import encode_prompt, encode_query

_DOCUMENT_CHARACTERS = 200_000
_NAME = r"^\w[\w .-]{0,63}$"
Tokens = Annotated[list[Annotated[int, Field(ge=0)]], Field(min_length=1, max_length=100_000)]


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid")


class Edited(_Body):
    operations: list[dict[str, Any]] = Field(default=[], max_length=200)


class Generating(Edited):
    prompt: str
    completion: str | None = None
    max_new_tokens: int = Field(default=24, ge=1, le=512)
    temperature: float = 0.8
    seed: int = 0


class Tracing(Edited):
    context: Tokens
    tokens: Tokens
    span: tuple[int, int]
    field: str = Field(default="origin", max_length=200)


class Saving(Edited):
    name: str = Field(pattern=_NAME)


class Suppressing(_Body):
    prototypes: list[Annotated[int, Field(ge=0)]] | None = Field(default=None, min_length=1)
    where: dict[str, list[str]] | None = None
    remove: float | None = None


class Opening(_Body):
    edit: dict[str, Any]


class Correcting(_Body):
    label: str
    category: str


def make_app(explorer: Explorer, given: list[Edit]) -> FastAPI:
    """`given` edits are offered beside those saved in the run."""
    app = FastAPI(title="PRISM explorer", docs_url=None, redoc_url=None)
    app.add_middleware(Guards)
    _add_errors(app)
    _add_page(app)
    # torch already uses every core, so requests run one at a time.
    turn = threading.Lock()
    _add_traces(app, explorer, turn)
    _add_bank(app, explorer, turn)
    _add_edits(app, explorer, turn, given)
    return app


def _add_errors(app: FastAPI) -> None:
    @app.exception_handler(PrismError)
    def refused(request: Request, error: PrismError) -> Response:
        return Response(json.dumps({"error": str(error)}), 400, media_type="application/json")

    @app.exception_handler(OSError)
    def failed(request: Request, error: OSError) -> Response:
        return JSONResponse({"error": f"{error.strerror}. Check the run's rights and space."}, 500)

    @app.exception_handler(RequestValidationError)
    def malformed(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        problem = (
            "use letters, digits, spaces and dashes" if "pattern" in first["type"] else first["msg"]
        )
        return refused(
            request,
            PrismError(f"{'.'.join(map(str, first['loc'][1:])) or 'the request'}: {problem}."),
        )


def _add_page(app: FastAPI) -> None:
    @app.get("/", include_in_schema=False)
    def home() -> Response:
        return HTMLResponse(page.served_html())

    @app.get("/app.js", include_in_schema=False)
    def script() -> Response:
        return Response(page.script(), media_type="text/javascript")

    @app.get("/app.css", include_in_schema=False)
    def style() -> Response:
        return Response(page.style(), media_type="text/css")


def _edit(explorer: Explorer, operations: list[dict[str, Any]]) -> Edit:
    stored = {"format": "prism-edit", "version": 1, "model": explorer.fingerprint}
    edit = Edit.from_dict(stored | {"operations": operations, "made": {"by": "explore"}})
    check_fits(edit, explorer.index.lm.model.config, explorer.fingerprint)
    return edit


def _model(explorer: Explorer, body: Edited) -> LanguageModel:
    if not body.operations:
        return explorer.index.lm
    # Checked against the index's fingerprint, which spares each request a pass over the weights.
    lm = explorer.index.lm.with_edits()
    lm.model.edits += (_edit(explorer, body.operations),)
    return lm


def _add_traces(app: FastAPI, explorer: Explorer, turn: threading.Lock) -> None:
    @app.get("/api/run")
    def run() -> Any:
        """The run's name and sizes, and the fields that sources can be totalled by."""
        return explorer.summary()

    @app.post("/api/generate")
    def generate(body: Generating) -> Response:
        """JSON Lines: the prompt's tokens, then each token of the completion, new or given."""
        lm, tokenizer = _model(explorer, body), explorer.index.tokenizer
        if body.completion is not None:
            query = encode_query(lm.model, tokenizer, body.prompt, body.completion)
            context, notes = query.tokens[: query.start].tolist(), query.notes
            tokens = iter(query.targets.tolist())
        else:
            context, notes = encode_prompt(tokenizer, body.prompt)
            check_room(lm.model, context)
            sampling = Sampling(
                **body.model_dump(include={"max_new_tokens", "temperature", "seed"})
            )
            tokens = stream(lm.model, tokenizer, context, sampling)

        def lines() -> Iterator[str]:
            start = {"context": context, "prompt": tokenizer.decode(context[1:]), "notes": notes}
            yield json.dumps(start) + "\n"
            while True:
                with turn:
                    views = explorer.token_views(list(islice(tokens, 1)))
                if not views:
                    return
                yield json.dumps(views[0]) + "\n"

        return StreamingResponse(lines(), media_type="application/x-ndjson")

    @app.post("/api/trace")
    def trace(body: Tracing) -> Response:
        """A span's logit in parts, and its sources by passage, by document and by a field."""
        with turn:
            lm = _model(explorer, body)
            return _json(explorer.trace(lm, body.context, body.tokens, body.span, body.field))

    @app.get("/api/documents/{corpus}/{number}")
    def document(corpus: str, number: int, around: Annotated[int, Query(ge=0)] = 0) -> Response:
        """A source's `place`. Of a very long document, the part around a character."""
        text = next(
            (s.corpus for s in explorer.index.segments if s.corpus.fingerprint == corpus),
            None,
        )
        if text is None or not 0 <= number < len(text):
            raise PrismError("the index has no such document. Trace the token again.")
        found = text.document(number)
        start = max(
            0, min(around - _DOCUMENT_CHARACTERS // 2, len(found.text) - _DOCUMENT_CHARACTERS)
        )
        part = {
            "text": found.text[start : start + _DOCUMENT_CHARACTERS],
            "start": start,
            "length": len(found.text),
        }
        return _json(
            {
                "id": found.id,
                "title": found.title,
                "origin": found.origin,
                "metadata": found.metadata,
            }
            | part
        )


def _add_bank(app: FastAPI, explorer: Explorer, turn: threading.Lock) -> None:
    bank = explorer.bank

    @app.get("/api/prototypes")
    def search(
        text: Annotated[str, Query(max_length=4000)] = "",
        mode: Literal["word", "meaning", "example"] = "word",
    ) -> Response:
        """With no text, the most used."""
        with turn:
            return _json(bank.search(text, mode))

    @app.get("/api/prototypes/{prototype}")
    def card(prototype: int) -> Response:
        with turn:
            return _json(bank.card(prototype))

    @app.put("/api/prototypes/{prototype}/label")
    def correct(prototype: int, body: Correcting) -> Response:
        """Kept in the run, for everyone."""
        bank.labels.change({prototype: body.model_dump()}, BY_USER)
        return _json(bank.briefs([prototype])[0])

    @app.get("/api/map")
    def layout() -> Response:
        """Each prototype's place from 0 to 1, label and category. The first call lays it out."""
        return _json(bank.map())


def _add_edits(app: FastAPI, explorer: Explorer, turn: threading.Lock, given: list[Edit]) -> None:
    folder, saving = explorer.run.edits_path, threading.Lock()

    @app.get("/api/edits")
    def edits() -> Response:
        """Those given on the command line, and those saved in the run that can be read."""
        found = [{"name": edit.name, "edit": edit.to_dict()} for edit in given]
        for path in sorted(path for path in folder.glob("*.json") if not path.is_symlink()):
            try:
                found.append({"name": path.name, "edit": Edit.load(path).to_dict()})
            except PrismError as error:
                found.append({"name": path.name, "problem": str(error)})
        return _json(found)

    @app.post("/api/edits")
    def save(body: Saving) -> Response:
        """As a new file in the run's `edits` folder."""
        if not body.operations:
            raise PrismError("the edit is empty. Suppress or boost a prototype first.")
        edit, path = (
            _edit(explorer, body.operations),
            folder / f"{body.name.removesuffix('.json')}.json",
        )
        with saving:
            folder.mkdir(exist_ok=True)
            edit.save(path)
        return _json({"path": str(path), "text": edit.to_json()})

    @app.post("/api/suppress")
    def suppress(body: Suppressing) -> Response:
        """The search of `prism suppress`, for some prototypes or for documents."""
        with turn:
            found = explorer.suppress(body.prototypes, body.where, body.remove)
        return _json({"edit": found.edit.to_dict(), "report": found.report})

    @app.post("/api/edits/open")
    def open_edit(body: Opening) -> Response:
        """Check an edit file's content, and give the prototypes that matter most in it."""
        edit = Edit.from_dict(body.edit)
        check_fits(edit, explorer.index.lm.model.config, explorer.fingerprint)
        with turn:
            return _json(edit.to_dict() | {"changes": explorer.bank.changes(edit)})


def _json(content: Any) -> Response:
    """In ASCII, which can carry a lone surrogate, and faster than FastAPI's own."""
    return Response(json.dumps(content), media_type="application/json")
