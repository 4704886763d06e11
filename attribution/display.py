"""Attributions and cards, laid out for a terminal."""

from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from attribution.cards import Card
from attribution.results import Attribution, Source
from prism.layout import indented, note_lines, query_line, table, token_list
from prism.terminal import printable, quoted, shown, size_text

_NOT_TRAINED = "not known to be trained on"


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


def attribution_view(result: Attribution, with_notes: bool = True) -> RenderableType:
    parts: list[RenderableType] = [query_line(result.prompt, result.completion)]
    for heading, results in (
        ("Sources in the training text", result.sources),
        (f"Evidence, {_NOT_TRAINED}", result.evidence),
    ):
        if results:
            parts.append(Text(f"\n{heading} ({result.method}, by {printable(result.by)})", "bold"))
        for place, source in enumerate(results, 1):
            parts += [
                _heading(place, source, result.by),
                indented(marked(source.text, source.marks), 4),
            ]
    if not result.sources:
        parts.insert(1, Text("\nNo source was found in the indexed training text."))
    if with_notes:
        caveat = "\nScores are estimates from the last layer, not proof of copying."
        parts += [Text(caveat, "dim"), *note_lines(result.notes)]
    return Group(*parts)


def _heading(place: int, source: Source, by: str) -> Text:
    title = source.title or source.document
    name, detail = title, "" if source.id == title else source.id
    if by not in ("passage", "document"):
        name, detail = source.id, f"best passage in {title}"
    elif by == "passage" and title == source.document:
        name, detail = source.id, ""
    facts = [f"score {source.score:.3g}", shown(detail)]
    if source.times_trained > 1:
        facts.append(f"trained on {source.times_trained} times")
    return Text.assemble(
        f"{place:>2}. ",
        (shown(name), "bold"),
        (f"  {source.share:.1%}  ", "green"),
        (", ".join(filter(None, facts)), "dim"),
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
        detail = f"  cosine {context.cosine:.2f}" + ("" if context.trained else f", {_NOT_TRAINED}")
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


def index_view(summary: dict[str, Any]) -> RenderableType:
    text = f"The index holds {summary['tokens']:,} tokens in {size_text(summary['bytes'])}"
    if summary["evidence_tokens"]:
        return Text(
            f"{text}: {summary['trained_tokens']:,} that the model trained on, and "
            f"{summary['evidence_tokens']:,} as evidence, {_NOT_TRAINED}."
        )
    return Text(f"{text}. The model trained on all of them.")
