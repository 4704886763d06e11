"""Attributions, audits and cards, laid out for a terminal."""

from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from attribution.cards import Card
from attribution.phrases import (
    NOT_TRAINED,
    audit_cells,
    audit_sections,
    result_facts,
    result_sections,
    source_facts,
    source_name,
    with_interval,
)
from attribution.results import Attribution, Audit, Source
from prism.console.render import indented, note_lines, query_line, table, token_list
from prism.terminal import printable, quoted, shown, size_text

_SOURCES_BY_TOKEN = 3


def marked(text: str, marks: list[tuple[int, int]]) -> Text:
    """Marks are brackets as well as colour, so that they survive a pipe."""
    result, at = Text(), 0
    for start, end in marks:
        token = text[start:end]
        space = token[: len(token) - len(token.lstrip(" "))] if token.strip(" ") else ""
        result.append(shown(text[at:start] + space))
        result.append(f"«{shown(token[len(space) :]) or 'end of document'}»", "bold yellow")
        at = end
    result.append(shown(text[at:]))
    return result if not result.plain.startswith(" ") else result[1:]


def attribution_view(
    result: Attribution, with_notes: bool = True, per_token: bool = False
) -> RenderableType:
    question = query_line(result.prompt, result.completion)
    if result.against:
        question.append(" rather than ").append(f"«{shown(result.against)}»", "bold cyan")
    elif len(asked := "".join(token.token for token in result.tokens)) < len(result.completion):
        question.append(", asking about ").append(f"«{shown(asked)}»", "bold cyan")
    parts: list[RenderableType] = [question]
    if not result.sources:
        parts.append(Text("\nNo source was found in the indexed training text."))
    if result.verbatim:
        parts.append(Text("\nVerbatim matches", "bold red"))
    for place, match in enumerate(result.verbatim, 1):
        facts = f"  {match.tokens} tokens, {match.completion_tokens} of them in the completion"
        facts += "" if match.trained else f", {NOT_TRAINED}"
        name = shown(match.title or match.document)
        parts.append(Text.assemble(f"{place:>2}. ", (name, "bold"), (facts, "dim")))
        parts.append(indented(marked(match.text, match.marks), 4))
    for heading, sources in result_sections(result):
        parts.append(Text(f"\n{printable(heading)}", "bold"))
        for place, source in enumerate(sources, 1):
            parts.append(_heading(place, source, result.by))
            parts.append(indented(marked(source.text, source.marks), 4))
    if per_token:
        parts += [Text("\nBy token", "bold"), indented(_tokens_table(result))]
    if with_notes:
        parts.append(Text(f"\n{result_facts(result)} {result.meaning}", "dim"))
        parts += note_lines(result.notes)
    return Group(*parts)


def _heading(place: int, source: Source, by: str) -> Text:
    return Text.assemble(
        f"{place:>2}. ",
        (shown(source_name(source, by)), "bold"),
        (f"  {source.share:.1%}  ", "green" if source.score > 0 else "red"),
        (shown(source_facts(source, by)), "dim"),
    )


def _tokens_table(result: Attribution) -> RenderableType:
    leading = (result.sources or result.evidence)[:_SOURCES_BY_TOKEN]
    headers = ["token", "probability", "residual", "entries", "support", "opposition"]
    rows = table(*headers, *(f"from {n + 1}." for n in range(len(leading))), numeric=range(1, 9))
    for column, token in enumerate(result.tokens):
        scores = (token.support, token.opposition, *(one.by_token[column] for one in leading))
        rows.add_row(
            Text("not " * token.against + quoted(token.token)),
            *(f"{token.probability:.3g}", f"{token.residual_share:.0%}", f"{token.occurrences:,}"),
            *(f"{score:.3g}" for score in scores),
        )
    return rows


def audit_view(audit: Audit) -> RenderableType:
    parts: list[RenderableType] = []
    for heading, totals in audit_sections(audit):
        headers, *cells = audit_cells(audit, totals)
        rows = table(*map(printable, headers), numeric=range(1, len(headers)))
        for row in cells:
            rows.add_row(*(Text(shown(cell)) for cell in row))
        parts += [Text(heading, "bold"), rows, Text()]
    if not parts:
        parts.append(Text("The indexed text holds no evidence for these completions."))
    parts.append(Text(f"{audit.verbatim:,} of {audit.questions:,} questions match text verbatim."))
    legend = "Intervals are 95%, over questions. Enrichment is the share over the controls' share."
    return Group(*parts, Text(f"{legend} {audit.meaning}", "dim"), *note_lines(audit.notes))


def validation_view(result: dict[str, Any]) -> RenderableType:
    what = Text(f"Validated: {result['validated']}")
    if "methods" not in result:
        return Text(f"To be validated: {result['validated']}")
    rows = table("method", "LDS", "over BM25", "over no context", numeric=(1, 2, 3))
    for row in result["methods"]:
        cells = (
            with_interval(row.get(key), row.get(f"{key}_interval"), style)
            for key, style in (("lds", ".3f"), ("over_bm25", "+.3f"), ("over_no_context", "+.3f"))
        )
        rows.add_row(
            {"bm25": "BM25", "no_context": "no context"}.get(row["name"], row["name"]), *cells
        )
    before, after = result["query_loss_before"], result["query_loss_after"]
    lines = [
        f"\nRetraining's own noise caps LDS at about {result['ceiling']:.2f}.",
        f"Training on all the rows took the queries' loss from {before:.3f} to {after:.3f}.",
    ]
    legend = (
        f"LDS is the rank correlation between summed scores and measured log-likelihoods, over "
        f"{result['halves']} random halves of the rows, for {result['queries']} queries. Intervals "
        "are 95%, over halves and queries, and paired."
    )
    worse = ["Training made the queries worse. Lower --learning-rate or --passes."] * (
        after > before
    )
    return Group(
        what, Text(), rows, Text("\n".join(lines)), Text(legend, "dim"), *note_lines(worse)
    )


def card_view(card: Card) -> RenderableType:
    facts = table("", "")
    facts.add_row("Neighbourhood", f"{card.size:,} tokens, {card.share:.2%} of the index")
    facts.add_row("Signature", token_list(card.signature))
    facts.add_row("Came next", Text(", ".join(f"{quoted(t)} {n:,}" for t, n in card.next_tokens)))
    parts: list[RenderableType] = [Text(f"Prototype {card.id}", "bold"), indented(facts)]
    if card.contexts:
        parts.append(Text("\nNearest contexts", "bold"))
    for place, context in enumerate(card.contexts, 1):
        detail = f"  cosine {context.cosine:.2f}" + ("" if context.trained else f", {NOT_TRAINED}")
        name = shown(context.title or context.document)
        parts.append(Text.assemble(f"{place:>2}. ", (name, "bold"), (detail, "dim")))
        parts.append(indented(marked(context.text, context.marks), 4))
    return Group(*parts)


def cards_view(cards: list[Card], searched: bool) -> RenderableType:
    if not cards:
        return Text("Those words do not occur in the indexed text.")
    headers = ["id", "tokens", *["matches"] * searched]
    rows = table(*headers, "signature", "came next", numeric=range(len(headers)))
    for card in cards:
        numbers = [str(card.id), f"{card.size:,}", *[f"{card.matches}"] * searched]
        following = token_list(token for token, _ in card.next_tokens[:4])
        rows.add_row(*numbers, token_list(card.signature[:5]), following)
    return rows


def labels_view(summary: dict[str, Any]) -> RenderableType:
    rows = table("prototypes", "category", numeric=(0,))
    for name, count in summary["categories"].items():
        rows.add_row(f"{count:,}", Text(shown(name)))
    authors = "; ".join(f"{count:,} by {by}" for by, count in summary["by"].items())
    unusable = summary["unusable_answers"]
    notes = [f"{unusable:,} answer(s) held no label. The same command asks again."] * bool(unusable)
    return Group(rows, Text(), Text(printable(f"Labels: {authors}.")), *note_lines(notes))


def index_view(summary: dict[str, Any]) -> RenderableType:
    tokens, size = summary["tokens"], size_text(summary["bytes"])
    if summary.get("estimate"):
        working = size_text(summary["working_bytes"])
        return Text(f"{tokens:,} tokens would take about {size}, and {working} while building.")
    text = f"The index covers {tokens:,} tokens in {size}"
    if summary["evidence_tokens"]:
        text += (
            f": {summary['trained_tokens']:,} that the model trained on, and "
            f"{summary['evidence_tokens']:,} as evidence, {NOT_TRAINED}."
        )
    else:
        text += ". The model trained on all of them."
    if summary["entries"] < tokens:
        text += (
            f"\nTo fit the budget it keeps {summary['entries'] / tokens:.0%} of them, which carry "
            f"{summary['worth_kept']:.0%} of the weight in scores. One token in "
            f"{summary['anchor_spacing']} is kept whatever its weight, to find verbatim matches."
        )
    return Text(text)
