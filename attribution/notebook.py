"""Results as HTML for a notebook. Users' text enters only through `escape`."""

from collections.abc import Iterable
from html import escape

from attribution.audit.results import Audit
from attribution.phrases import (
    audit_cells,
    audit_sections,
    result_facts,
    result_sections,
    source_facts,
    source_name,
)
from attribution.results import Attribution
from prism.terminal import shown


def _text(text: str) -> str:
    return escape(shown(text))


def _marked(text: str, marks: list[tuple[int, int]]) -> str:
    pieces, at = [], 0
    for start, end in marks:
        pieces += [_text(text[at:start]), f"<mark>{_text(text[start:end])}</mark>"]
        at = end
    return "".join([*pieces, _text(text[at:])])


def _table(heading: str, rows: Iterable[Iterable[str]]) -> str:
    cell = '<td style="text-align:left;vertical-align:top">{}</td>'
    body = "".join(f"<tr>{''.join(map(cell.format, row))}</tr>" for row in rows)
    return f"<h4>{_text(heading)}</h4><table>{body}</table>"


def _page(parts: list[str], notes: list[str]) -> str:
    small = "".join(f"<p><small>{_text(note)}</small></p>" for note in notes)
    # Jupyter would read text between dollar signs as mathematics.
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}{small}</div>'


def attribution_html(result: Attribution) -> str:
    against = f" rather than <b>{_text(result.against)}</b>" if result.against else ""
    parts = [f"<p>{_text(result.prompt)}<b>{_text(result.completion)}</b>{against}</p>"]
    if result.verbatim:
        rows = (
            [
                f"{match.tokens} tokens",
                _text(match.title or match.document),
                _marked(match.text, match.marks),
            ]
            for match in result.verbatim
        )
        parts.append(_table("Verbatim matches", rows))
    for heading, sources in result_sections(result):
        rows = (
            [
                f"{source.share:.1%}",
                f"<b>{_text(source_name(source, result.by))}</b><br>"
                f"<small>{_text(source_facts(source, result.by))}</small>",
                _marked(source.text, source.marks),
            ]
            for source in sources
        )
        parts.append(_table(heading, rows))
    return _page(parts, [result_facts(result), result.meaning, *result.notes])


def audit_html(audit: Audit) -> str:
    parts = [
        _table(heading, (map(_text, row) for row in audit_cells(audit, totals)))
        for heading, totals in audit_sections(audit)
    ]
    return _page(parts, [audit.meaning, *audit.notes])
