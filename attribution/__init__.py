"""The index that ties prototypes to training text, and the questions that it answers."""

from typing import TYPE_CHECKING

from prism.lazy import exports

if TYPE_CHECKING:
    from attribution.attributor import Attributor
    from attribution.cards import Card
    from attribution.editing.calibrate import calibrate
    from attribution.editing.suppress import suppress
    from attribution.editing.trace import trace_edit
    from attribution.explorer.server import explore, trace_page
    from attribution.index.build import build_index
    from attribution.labels.label import label
    from attribution.results import Attribution, Audit, FoundEdit, Source
    from attribution.scanning import scan
    from attribution.selection import select
    from attribution.validation.proof import prove
    from attribution.validation.validate import validate
    from attribution.verification import verify
    from prism.query import Question

__all__ = [
    "Attribution",
    "Attributor",
    "Audit",
    "Card",
    "FoundEdit",
    "Question",
    "Source",
    "build_index",
    "calibrate",
    "explore",
    "label",
    "prove",
    "scan",
    "select",
    "suppress",
    "trace_edit",
    "trace_page",
    "validate",
    "verify",
]

_HOMES = {
    "Attribution": "attribution.results",
    "Attributor": "attribution.attributor",
    "Audit": "attribution.results",
    "Card": "attribution.cards",
    "FoundEdit": "attribution.results",
    "Question": "prism.query",
    "Source": "attribution.results",
    "build_index": "attribution.index.build",
    "calibrate": "attribution.editing.calibrate",
    "explore": "attribution.explorer.server",
    "label": "attribution.labels.label",
    "prove": "attribution.validation.proof",
    "scan": "attribution.scanning",
    "select": "attribution.selection",
    "suppress": "attribution.editing.suppress",
    "trace_edit": "attribution.editing.trace",
    "trace_page": "attribution.explorer.server",
    "validate": "attribution.validation.validate",
    "verify": "attribution.verification",
}

__getattr__, __dir__ = exports(__name__, _HOMES)
