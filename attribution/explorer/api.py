"""The explorer's JSON API. It keeps no state for a visitor: an edit travels with each request."""

import json
import threading
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse, Response, StreamingResponse

from attribution import page
from attribution.explorer.bank_views import CONTEXTS
from attribution.explorer.bodies import (
    Correcting,
    Dropping,
    Edited,
    Generating,
    Opening,
    Reading,
    Saving,
    Suppressing,
    Tracing,
)
from attribution.explorer.explorer import Explorer, Written, head_of
from attribution.explorer.guards import Guards
from attribution.labels.store import BY_USER
from prism.edits.edit import Edit, check_fits
from prism.errors import PrismError
from prism.generate import Sampling, check_room, room_notes, stream
from prism.lm import ANSWER_TOKENS, LanguageModel
from prism.query import as_prompt, encode_prompt, encode_query

_DOCUMENT_CHARACTERS = 200_000
_RECORDS_AT_ONCE = 1000


def make_app(explorer: Explorer, given: list[Edit], token: str) -> FastAPI:
    """`given` edits are offered beside those saved in the run. Every route needs the `token`."""
    app = FastAPI(title="PRISM explorer", docs_url=None, redoc_url=None)
    app.add_middleware(Guards, token=token)
    _add_errors(app)
    _add_page(app)
    # torch already uses every core, so requests run one at a time.
    turn = threading.Lock()
    _add_traces(app, explorer, turn)
    _add_records(app, explorer, turn)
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
        lm, tokenizer, prompt = (
            _model(explorer, body),
            explorer.index.tokenizer,
            as_prompt(body.prompt),
        )
        if body.completion is not None:
            query = encode_query(lm.model, tokenizer, prompt, body.completion)
            context, notes = query.tokens[: query.start].tolist(), query.notes
            tokens = iter(query.targets.tolist())
        else:
            context, notes = encode_prompt(tokenizer, prompt)
            check_room(lm.model, context)
            sampling = Sampling(
                **body.model_dump(include={"max_new_tokens", "temperature", "seed"})
            )
            sampling = (
                sampling if isinstance(prompt, str) else sampling.for_chat(lm.model, tokenizer)
            )
            if max(body.tokens or [0]) >= tokenizer.size:
                raise PrismError("these tokens are not this model's. Generate again.")
            tokens = iter(body.tokens or stream(lm.model, tokenizer, context, sampling))
            if body.max_new_tokens != ANSWER_TOKENS:
                notes += room_notes(lm.model, context, body.max_new_tokens)
        head = head_of(tokenizer, prompt, Written.of(lm, prompt, context, []), notes)

        def lines() -> Iterator[str]:
            views = explorer.token_views(tokens)
            view: dict[str, Any] | None = head
            while view:
                yield json.dumps(view) + "\n"
                with turn:
                    view = next(views, None)

        return StreamingResponse(lines(), media_type="application/x-ndjson")

    @app.post("/api/trace")
    def trace(body: Tracing) -> Response:
        """A span's logit in parts, and its sources by passage, by document and by a field."""
        with turn:
            lm = _model(explorer, body)
            return _json(explorer.trace(lm, body.written(), body.span, body.field))

    @app.post("/api/prompt-parts")
    def prompt_parts(body: Reading) -> Response:
        """What each token rests on in its prompt. The model runs once for each part."""
        with turn:
            return _json(explorer.prompt_parts(_model(explorer, body), body.written()))


def _add_records(app: FastAPI, explorer: Explorer, turn: threading.Lock) -> None:
    @app.get("/api/suspects")
    def suspects() -> Response:
        """What `prism scan` finds."""
        with turn:
            return _json(explorer.suspects)

    @app.post("/api/records/{corpus}")
    def records(corpus: str, body: Dropping) -> Response:
        """JSON Lines: the records as they were given, without these documents or their copies."""
        dropped, lines = explorer.records_without(corpus, body.without)
        batches = iter(lambda: "".join(islice(lines, _RECORDS_AT_ONCE)), "")
        headers = {"X-Dropped": str(dropped)}
        return StreamingResponse(batches, headers=headers, media_type="application/x-ndjson")

    @app.get("/api/documents/{corpus}/{number}")
    def document(corpus: str, number: int, around: Annotated[int, Query(ge=0)] = 0) -> Response:
        """A source's `place`. Of a very long document, the part around a character."""
        _, found = explorer.document(corpus, number)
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
    def card(prototype: int, contexts: Annotated[int, Query(ge=0, le=20)] = CONTEXTS) -> Response:
        """With no nearest contexts, the model need not run."""
        with turn:
            return _json(bank.card(prototype, contexts))

    @app.put("/api/prototypes/{prototype}/label")
    def correct(prototype: int, body: Correcting) -> Response:
        """Kept in the run, for everyone. What is left out stays as it is."""
        bank.labels.change({prototype: body.model_dump(exclude_none=True)}, BY_USER)
        return _json(bank.briefs([prototype])[0])

    @app.get("/api/map")
    def layout() -> Response:
        """Each prototype's place from 0 to 1, label and category. The first call lays it out."""
        return _json(bank.map())


def _add_edits(app: FastAPI, explorer: Explorer, turn: threading.Lock, given: list[Edit]) -> None:
    folder, saving = explorer.run.edits_path, threading.Lock()

    def path_of(name: str) -> Path:
        return folder / f"{name.removesuffix('.json')}.json"

    @app.get("/api/edits")
    def edits() -> Response:
        """Those given on the command line, and those saved in the run that can be read."""
        found = [{"name": edit.name, "edit": edit.to_dict(), "saved": False} for edit in given]
        for path in sorted(path for path in folder.glob("*.json") if not path.is_symlink()):
            try:
                found.append({"name": path.name, "edit": Edit.load(path).to_dict(), "saved": True})
            except PrismError as error:
                found.append({"name": path.name, "problem": str(error), "saved": True})
        return _json(found)

    @app.post("/api/edits")
    def save(body: Saving) -> Response:
        """As a new file in the run's `edits` folder."""
        if not body.operations:
            raise PrismError("the edit is empty. Suppress or boost a prototype first.")
        edit, path = _edit(explorer, body.operations), path_of(body.name)
        with saving:
            folder.mkdir(exist_ok=True)
            if path.exists() and not body.overwrite:
                message = f"the run already has {path.name}. Choose another name, or overwrite it."
                return JSONResponse({"error": message, "exists": True}, 400)
            edit.save(path, overwrite=True)
        is_idle = all(step.is_idle() for step in edit.operations)
        warnings = ["This edit changes nothing."] * is_idle
        return _json({"path": str(path), "text": edit.to_json(), "warnings": warnings})

    @app.delete("/api/edits/{name}")
    def remove(name: str) -> Response:
        """A file in the run's `edits` folder."""
        with saving:
            if (path := folder / name) not in folder.glob("*.json"):
                raise PrismError("the run has no saved edit of that name. Reload the page.")
            path.unlink()
        return _json({"removed": name})

    @app.post("/api/suppress")
    def suppress(body: Suppressing) -> Response:
        """The search of `prism suppress`, for some prototypes or for documents."""
        with turn:
            found = explorer.suppress(body.prototypes, body.where, body.remove)
            outline = {"outline": explorer.bank.outline(found.edit)}
        return _json({"edit": found.edit.to_dict(), "report": found.report} | outline)

    @app.post("/api/edits/open")
    def open_edit(body: Opening) -> Response:
        """Check an edit file's content, and give the prototypes that matter most in it."""
        edit = Edit.from_dict(body.edit)
        check_fits(edit, explorer.index.lm.model.config, explorer.fingerprint)
        with turn:
            shown = {"changes": explorer.bank.changes(edit), "outline": explorer.bank.outline(edit)}
        return _json(edit.to_dict() | shown)


def _json(content: Any) -> Response:
    """In ASCII, which can carry a lone surrogate, and faster than FastAPI's own."""
    return Response(json.dumps(content), media_type="application/json")
