"""The index that ties prototypes to training text, and the questions that it answers."""

from attribution.attributor import Attributor
from attribution.cards import Card
from attribution.cleaning.scanning import scan
from attribution.cleaning.selection import select
from attribution.controllers.calibrate import calibrate
from attribution.controllers.trace import trace_edit
from attribution.explorer.server import explore, trace_page
from attribution.index.build import build_index
from attribution.labels.label import label
from attribution.results import Attribution, Audit, FoundEdit, Source
from attribution.suppression.suppress import suppress
from attribution.validation.proof import prove
from attribution.validation.validate import validate
from attribution.verification import verify
from prism.inference.query import Question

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
