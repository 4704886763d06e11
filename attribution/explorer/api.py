"""The explorer's JSON API. It keeps no state for a visitor: an edit travels with each request."""

import json
import threading
from collections.abc import Iterator
from itertools import islice
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import FastAPI, Query, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, Response, StreamingResponse
from pydantic import BaseModel, Field

from attribution import page
from attribution.explorer.bank_views import CONTEXTS
from attribution.explorer.explorer import Explorer
from attribution.explorer.guards import Guards
from attribution.labels.store import BY_USER
from attribution.suppression.suppress import suppress_indexed
from prism.edits.edit import Edit
from prism.errors import PrismError, arg
from prism.inference.generate import Sampling, check_room, stream
from prism.inference.lm import ANSWER_TOKENS
from prism.inference.query import as_prompt, encode_prompt, encode_query

# A browser lays out this much at once with no delay.
_DOCUMENT_CHARACTERS = 200_000
_RECORDS_AT_ONCE = 1000

Number = Annotated[int, Field(ge=0)]
Numbers = Annotated[list[Number], Field(min_length=1, max_length=100_000)]


class _Body(BaseModel, extra="forbid"):
    """A field that is misspelled is refused."""


class Edited(_Body):
    operations: list[dict[str, Any]] = Field(default=[], max_length=200)


class Generating(Edited):
    prompt: str | list[dict[str, Any]]
    completion: str | None = None
    tokens: Numbers | None = None
    max_new_tokens: int = Field(default=24, ge=1, le=512)
    temperature: float = 0.8
    seed: int = 0
    without: list[tuple[str, Number]] = Field(default=[], max_length=100_000)


class Reading(Edited):
    context: Numbers
    tokens: Numbers
    own: list[Number] | None = None
    chat: bool = False

    def own_places(self) -> np.ndarray:
        places = range(1, len(self.context))
        if not all(place in places for place in self.own or ()):
            raise PrismError(f"{arg('own')} has a place outside the prompt. Generate again.")
        return np.unique(np.array(places if self.own is None else self.own, int))


class Tracing(Reading):
    span: tuple[int, int]
    field: str = Field(default="origin", max_length=200)


class Dropping(_Body):
    without: Numbers


class Forgetting(_Body):
    documents: list[tuple[str, Number]] = Field(min_length=1, max_length=100_000)


class Saving(Edited):
    name: str = Field(pattern=r"^\w[\w .-]{0,63}$")
    overwrite: bool = False


class Suppressing(_Body):
    prototypes: list[Number] | None = Field(default=None, min_length=1)
    where: dict[str, list[str]] | None = None
    documents: list[tuple[str, Number]] | None = Field(default=None, min_length=1)
    remove: float | None = None
    most_damage: float | None = None


class Opening(_Body):
    edit: dict[str, Any]


class Correcting(_Body):
    label: str | None = None
    category: str | None = None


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
        return _json({"error": str(error)}, 400)

    @app.exception_handler(OSError)
    def failed(request: Request, error: OSError) -> Response:
        return _json({"error": f"{error.strerror}. Check the run's rights and space."}, 500)

    @app.exception_handler(RequestValidationError)
    def malformed(request: Request, error: RequestValidationError) -> Response:
        first = error.errors()[0]
        problem = first["msg"]
        if "pattern" in first["type"]:
            problem = "use letters, digits, spaces and dashes"
        place = ".".join(map(str, first["loc"][1:])) or "the request"
        return _json({"error": f"{place}: {problem}."}, 400)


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


def _add_traces(app: FastAPI, explorer: Explorer, turn: threading.Lock) -> None:
    def query_of(body: Reading) -> Any:
        lm = explorer.edited(body.operations)
        return explorer.query(lm, body.context, body.tokens, body.chat)

    @app.get("/api/run")
    def run() -> Any:
        """The run's name and sizes, and the fields that sources can be totalled by."""
        return explorer.summary() | {"path": str(explorer.run.path.resolve())}

    @app.post("/api/generate")
    def generate(body: Generating) -> Response:
        """JSON Lines: the prompt's tokens, then each token of the completion, new or given."""
        with turn:
            model = explorer.without(explorer.edited(body.operations), body.without).model
        tokenizer = explorer.index.tokenizer
        prompt = as_prompt(body.prompt)
        if body.completion is not None:
            query = encode_query(model, tokenizer, prompt, body.completion)
            context = query.tokens[: query.start].tolist()
            notes = query.notes
            tokens = query.targets.tolist()
        else:
            context, notes = encode_prompt(tokenizer, prompt)
            asked = None if body.max_new_tokens == ANSWER_TOKENS else body.max_new_tokens
            notes += check_room(model, context, asked)
            sampling = Sampling(
                max_new_tokens=body.max_new_tokens, temperature=body.temperature, seed=body.seed
            )
            if not isinstance(prompt, str):
                sampling = sampling.for_chat(model, tokenizer)
            explorer.check_tokens(body.tokens or [])
            tokens = body.tokens or stream(model, tokenizer, context, sampling)
        head = explorer.head(prompt, context, notes)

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
            return _json(explorer.trace(query_of(body), body.own_places(), body.span, body.field))

    @app.post("/api/prompt-parts")
    def prompt_parts(body: Reading) -> Response:
        """What each token rests on in its prompt. The model runs once for each part."""
        with turn:
            return _json({"parts": explorer.prompt_parts(query_of(body), body.own_places())})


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

    @app.post("/api/forget")
    def forget(body: Forgetting) -> Response:
        """What `prism forget` does, into a new folder beside the run."""
        with turn:
            return _json(explorer.forget(body.documents))

    @app.get("/api/documents/{corpus}/{number}")
    def document(corpus: str, number: int, around: Annotated[int, Query(ge=0)] = 0) -> Response:
        """A source's `place`. Of a very long document, the part around a character."""
        _, found = explorer.document(corpus, number)
        latest = len(found.text) - _DOCUMENT_CHARACTERS
        start = max(0, min(around - _DOCUMENT_CHARACTERS // 2, latest))
        part = found.text[start : start + _DOCUMENT_CHARACTERS]
        about = {name: getattr(found, name) for name in ("id", "title", "origin", "metadata")}
        return _json(about | {"text": part, "start": start, "length": len(found.text)})


def _add_bank(app: FastAPI, explorer: Explorer, turn: threading.Lock) -> None:
    @app.get("/api/labels")
    def labels() -> Response:
        """Every prototype's label, in order."""
        return _json([one.label for one in explorer.bank.labels.all()])

    @app.get("/api/prototypes")
    def search(
        text: Annotated[str, Query(max_length=4000)] = "",
        mode: Literal["word", "meaning", "example"] = "word",
    ) -> Response:
        """With no text, the most used."""
        with turn:
            return _json(explorer.bank.search(text, mode))

    @app.get("/api/prototypes/{prototype}")
    def card(prototype: int, contexts: Annotated[int, Query(ge=0, le=20)] = CONTEXTS) -> Response:
        """With no nearest contexts, the model need not run."""
        with turn:
            return _json(explorer.bank.card(prototype, contexts))

    @app.put("/api/prototypes/{prototype}/label")
    def correct(prototype: int, body: Correcting) -> Response:
        """Kept in the run, for everyone. What is left out stays as it is."""
        explorer.bank.labels.change({prototype: body.model_dump(exclude_none=True)}, BY_USER)
        return _json(explorer.bank.briefs([prototype])[0])

    @app.get("/api/map")
    def layout() -> Response:
        """Each prototype's place from 0 to 1, label and category. The first call lays it out."""
        return _json(explorer.bank.map())


def _add_edits(app: FastAPI, explorer: Explorer, turn: threading.Lock, given: list[Edit]) -> None:
    folder = explorer.run.edits_path
    saving = threading.Lock()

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
        edit = explorer.edit_of(body.operations)
        path = folder / f"{body.name.removesuffix('.json')}.json"
        with saving:
            folder.mkdir(exist_ok=True)
            if path.exists() and not body.overwrite:
                message = f"the run already has {path.name}. Choose another name, or overwrite it."
                return _json({"error": message, "exists": True}, 400)
            edit.save(path, overwrite=True)
        is_idle = all(step.is_idle() for step in edit.operations)
        warnings = ["This edit changes nothing."] if is_idle else []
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
            found = suppress_indexed(explorer.run, explorer.index, **body.model_dump())
            outline = {"outline": explorer.bank.outline(found.edit)}
        return _json({"edit": found.edit.to_dict(), "report": found.report} | outline)

    @app.post("/api/edits/cost")
    def cost(body: Edited) -> Response:
        """What the whole edit does to the loss on the run's text."""
        with turn:
            return _json(explorer.cost(body.operations))

    @app.post("/api/edits/open")
    def open_edit(body: Opening) -> Response:
        """Check an edit file's content, and give the prototypes that matter most in it."""
        edit = explorer.edit(body.edit)
        with turn:
            shown = {"changes": explorer.bank.changes(edit), "outline": explorer.bank.outline(edit)}
        return _json(edit.to_dict() | shown)


def _json(content: Any, status: int = 200) -> Response:
    """In ASCII, which can carry a lone surrogate, and faster than FastAPI's own."""
    return Response(json.dumps(content), status, media_type="application/json")
