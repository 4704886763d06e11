"""The explorer's page: as it is served, or whole in one file with a query's answers inside."""

import base64
import hashlib
import html
import json
from importlib.resources import files
from typing import Any

_SCRIPTS = "dom api address sources records why gain trace cards map edit compare main"
_FRAME_HEIGHT = 760


def _static(name: str) -> str:
    return (files("attribution") / "explorer" / "static" / name).read_text(encoding="utf-8")


def script() -> str:
    return '"use strict";\n' + "\n".join(_static(f"{name}.js") for name in _SCRIPTS.split())


def style() -> str:
    return _static("app.css")


def _html(head: str, tail: str) -> str:
    before, middle, after = _static("index.html").split("<!-- slot -->")
    return before + head + middle + tail + after


def served_html() -> str:
    return _html('<link rel="stylesheet" href="app.css">', '<script src="app.js"></script>')


def whole_html(bundle: dict[str, Any]) -> str:
    """Its policy lets only our own script and style run, and allows no request at all."""

    def allowed(text: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    policy = f"default-src 'none'; img-src data:; script-src {allowed(script())}; "
    policy += f"style-src {allowed(style())}"
    data = json.dumps(bundle).replace("<", "\\u003c")
    return _html(
        f'<meta http-equiv="Content-Security-Policy" content="{policy}"><style>{style()}</style>',
        f'<script type="application/json" id="bundle">{data}</script><script>{script()}</script>',
    )


def framed_html(bundle: dict[str, Any]) -> str:
    """For a notebook, from which the frame keeps it apart."""
    return (
        f'<iframe title="PRISM" sandbox="allow-scripts" '
        f'style="width:100%;height:{_FRAME_HEIGHT}px;border:0" '
        f'srcdoc="{html.escape(whole_html(bundle))}"></iframe>'
    )
