"""Results that lead to text: attributions, audits, scans, cards and the index."""

from rich.console import Group, RenderableType
from rich.text import Text

from prism.terminal import printable, quoted, shown, size_text
from prism_scripts.views.layout import (
    NOT_TRAINED,
    Data,
    indented,
    marked,
    note_lines,
    query_line,
    table,
    token_list,
    with_its_interval,
)

_SOURCES_BY_TOKEN = 3
_COPIES_NAMED = 3
_CHOSEN_SHOWN = 10
_HEADINGS = {
    "sources": "Sources in the training text",
    "opposing": "Opposing sources",
    "evidence": f"Evidence, {NOT_TRAINED}",
    "opposing_evidence": f"Opposing evidence, {NOT_TRAINED}",
}


def _sections(result: Data, how: str) -> list[tuple[str, list[Data]]]:
    return [(f"{name} ({how})", result[key]) for key, name in _HEADINGS.items() if result.get(key)]


def _name(source: Data, by: str) -> str:
    return source["title"] or source["id"] if by in ("passage", "document") else source["id"]


def _source_facts(source: Data, by: str) -> str:
    facts = [] if source["nats"] is not None else [f"score {source['score']:.3g}"]
    if by not in ("passage", "document"):
        facts.append(f"best passage in {source['title'] or source['document']}")
    elif _name(source, by) != source["id"]:
        facts.append(source["id"])
    if source["times_trained"] > 1:
        facts.append(f"trained on {source['times_trained']} times")
    if source["declared"]:
        facts.append("declared")
    if source["copies"]:
        facts.append(f"with its copies {', '.join(source['copies'][:_COPIES_NAMED])}")
        if (more := len(source["copies"]) - _COPIES_NAMED) > 0:
            facts.append(f"and {more:,} more")
    if source["verbatim_tokens"]:
        facts.append(f"{source['verbatim_tokens']} tokens verbatim")
    return ", ".join(facts)


def _result_facts(result: Data) -> str:
    residual = f"The residual carried {result['residual_share']:.0%} of this prediction."
    if result["indexed_share"] is None:
        return f"{residual} The model's training text is not known."
    share = "all" if result["indexed_share"] == 1 else f"{min(result['indexed_share'], 0.999):.1%}"
    return f"{residual} The index holds {share} of the tokens that the model trained on."


def _audit_table(audit: Data, totals: list[Data]) -> RenderableType:
    headers = ("share", "enrichment", "score", "tokens", "per 1M tokens")
    rows = table(printable(audit["by"]), *headers, numeric=range(1, 6))
    no_enrichment = "not in controls" if audit["controls"] else ""
    for total in totals:
        rows.add_row(
            Text(shown(total["id"])),
            Text(with_its_interval(total, "share", ".1%")),
            Text(with_its_interval(total, "enrichment", ".2f") or no_enrichment),
            f"{total['score']:.3g}",
            f"{total['indexed_tokens']:,}",
            f"{1e6 * total['score_per_token']:.3g}",
        )
    return rows


def attribution_view(
    result: Data, with_notes: bool = True, per_token: bool = False
) -> RenderableType:
    question = query_line(result["prompt"], result["completion"])
    asked = "".join(token["token"] for token in result["tokens"])
    if result["against"]:
        question.append(" rather than ").append(f"«{shown(result['against'])}»", "bold cyan")
    elif len(asked) < len(result["completion"]):
        question.append(", asking about ").append(f"«{shown(asked)}»", "bold cyan")
    parts: list[RenderableType] = [question]
    if result["gain"] is not None:
        parts += _gain_lines(result)
    elif not result["sources"]:
        parts.append(Text("\nNo source was found in the indexed training text."))
    if result["verbatim"]:
        parts.append(Text("\nVerbatim matches", "bold red"))
    for place, match in enumerate(result["verbatim"], 1):
        facts = "  {tokens} tokens, {completion_tokens} of them in the completion".format_map(match)
        parts += _excerpt(place, match, facts)
    for heading, sources in _sections(result, "{method}, by {by}".format_map(result)):
        parts.append(Text(f"\n{printable(heading)}", "bold"))
        for place, source in enumerate(sources, 1):
            parts.append(_heading(place, source, result["by"]))
            parts.append(indented(marked(source["text"], source["marks"], source["with_loss"]), 4))
            if source["prototypes"] and source["score"] > 0:
                parts.append(indented(_links(source["prototypes"]), 4))
    if per_token:
        parts += [Text("\nBy token", "bold"), indented(_tokens_table(result))]
    if with_notes:
        facts = "" if result["gain"] is not None else f"{_result_facts(result)} "
        parts.append(Text(f"\n{facts}{result['meaning']}", "dim"))
        parts += note_lines(result["notes"])
    return Group(*parts)


def _gain_lines(result: Data) -> list[RenderableType]:
    listed = sum(source["nats"] or 0 for source in result["sources"] + result["opposing"])
    gain = Text.assemble("\nGain over the base model: ", (f"{result['gain']:+.2f} nats", "bold"))
    if listed:
        others = result["gain"] - result["unexplained"] - listed
        gain.append(
            f" ({listed:+.2f} listed below, {others:+.2f} from other text, "
            f"{result['unexplained']:+.2f} unexplained)",
            "dim",
        )
    blamed = ", ".join(result["blamed"][:_CHOSEN_SHOWN]) or "no record"
    if (more := len(result["blamed"]) - _CHOSEN_SHOWN) > 0:
        blamed += f", and {more:,} more"
    return [gain, Text(f"To blame: {shown(blamed)}")]


def _excerpt(place: int, found: Data, facts: str) -> list[RenderableType]:
    """Of a verbatim match, or of a card's context."""
    name = shown(found["title"] or found["document"])
    facts += "" if found["trained"] else f", {NOT_TRAINED}"
    heading = Text.assemble(f"{place:>2}. ", (name, "bold"), (facts, "dim"))
    return [heading, indented(marked(found["text"], found["marks"]), 4)]


def _links(prototypes: list[Data]) -> Text:
    named = (f"{one['id']} at {token_list(one['tokens'][:2])}" for one in prototypes)
    return Text(f"through prototypes {', '.join(named)}", "dim")


def _heading(place: int, source: Data, by: str) -> Text:
    amount = f"{source['share']:.1%}" if source["nats"] is None else f"{source['nats']:+.2f} nats"
    return Text.assemble(
        f"{place:>2}. ",
        (shown(_name(source, by)), "bold"),
        (f"  {amount}  ", "green" if source["score"] > 0 else "red"),
        (shown(_source_facts(source, by)), "dim"),
    )


def _gains_table(result: Data) -> RenderableType:
    rows = table("token", "probability", "gain", numeric=(1, 2))
    for token in result["tokens"]:
        rows.add_row(
            Text(("not " if token["against"] else "") + quoted(token["token"])),
            f"{token['probability']:.3g}",
            f"{token['gain']:+.2f}",
        )
    return rows


def _tokens_table(result: Data) -> RenderableType:
    if result["gain"] is not None:
        return _gains_table(result)
    leading = (result["sources"] or result["evidence"])[:_SOURCES_BY_TOKEN]
    headers = ["token", "probability", "residual", "entries", "support", "opposition"]
    rows = table(*headers, *(f"from {n + 1}." for n in range(len(leading))), numeric=range(1, 9))
    for column, token in enumerate(result["tokens"]):
        scores = [token["support"], token["opposition"]]
        scores += [one["by_token"][column] for one in leading]
        rows.add_row(
            Text(("not " if token["against"] else "") + quoted(token["token"])),
            f"{token['probability']:.3g}",
            f"{token['residual_share']:.0%}",
            f"{token['occurrences']:,}",
            *(f"{score:.3g}" for score in scores),
        )
    return rows


def audit_view(audit: Data) -> RenderableType:
    parts: list[RenderableType] = []
    how = "{method}, {questions:,} questions, {controls:,} controls".format_map(audit)
    for heading, totals in _sections(audit, how):
        parts += [Text(heading, "bold"), _audit_table(audit, totals), Text()]
    if not parts:
        parts.append(Text("The indexed text holds no evidence for these completions."))
    verbatim = "{verbatim:,} of {questions:,} questions match text verbatim.".format_map(audit)
    parts.append(Text(verbatim))
    legend = "Intervals are 95%, over questions. Enrichment is the share over the controls' share."
    return Group(*parts, Text(f"{legend} {audit['meaning']}", "dim"), *note_lines(audit["notes"]))


def validation_view(result: Data) -> RenderableType:
    if "methods" not in result:
        return Text(f"To be validated: {result['validated']}")
    rows = table("method", "LDS", "over BM25", "over no context", numeric=(1, 2, 3))
    names = {"bm25": "BM25", "no_context": "no context"}
    for row in result["methods"]:
        leads = (with_its_interval(row, f"over_{name}", "+.3f") for name in names)
        name = names.get(row["name"], row["name"])
        rows.add_row(name, with_its_interval(row, "lds", ".3f"), *leads)
    before, after = result["query_loss_before"], result["query_loss_after"]
    figures = (
        f"\nRetraining's own noise caps LDS at about {result['ceiling']:.2f}.\n"
        f"Training on all the sequences took the queries' loss from {before:.3f} to {after:.3f}."
    )
    legend = (
        f"LDS is the rank correlation between summed scores and measured log-likelihoods, over "
        f"{result['halves']} random halves of the sequences, for {result['queries']} queries. "
        f"Intervals are 95%, over halves and queries, and paired."
    )
    notes = []
    if after > before:
        notes.append("Training made the queries worse. Lower --learning-rate or --passes.")
    what = Text(f"Validated: {result['validated']}\n")
    return Group(what, rows, Text(figures), Text(legend, "dim"), *note_lines(notes))


def proof_view(result: Data) -> RenderableType:
    cost = f"{result['retrainings']} retrainings, on {result['training_tokens']:,} tokens in all"
    parts: list[RenderableType] = [
        query_line(result["prompt"], result["completion"]),
        Text(shown(f"Its top sources: {', '.join(result['sources'])}")),
    ]
    if "trials" not in result:
        return Group(*parts, Text(f"The proof takes {cost}."), *note_lines(result["notes"]))
    rows = table("trained on", "loss on it", "the model's own answer", numeric=(1,))
    rows.add_row("this run", f"{result['loss']:.3f}", Text(shown(result["answer"])))
    names = {"nothing": "everything, again", "sources": "all but its sources"}
    for trial in result["trials"]:
        name = names.get(trial["without"], "all but as many others")
        rows.add_row(name, f"{trial['loss']:.3f}", Text(shown(trial["answer"])))
    verdict = (
        f"Without its sources the completion's loss changes by {result['rise']:+.3f} nats a token, "
        f"and without random documents by at most {result['random_rise']:+.3f}."
    )
    return Group(*parts, Text(), rows, Text(), Text(verdict), *note_lines(result["notes"]))


def scan_view(result: Data) -> RenderableType:
    headings = {
        "documents": f"The most suspect of {result['scanned']:,} documents",
        "repeated": "\nRepeated facts that the base model doubts, by nats",
    }
    parts: list[RenderableType] = []
    for key, heading in headings.items():
        parts += [Text(heading, "bold")] if result[key] else []
        for place, one in enumerate(result[key], 1):
            facts = f"  score {one['score']:.2f}, {one['kind'].replace('_', ' ')}"
            parts += [
                Text.assemble(f"{place:>2}. ", (shown(one["id"]), "bold"), (facts, "dim")),
                indented(query_line(one["prompt"], one["answer"]), 4),
                indented(Text(shown(one["reason"]), "dim"), 4),
            ]
    return Group(*parts, Text(f"\n{result['meaning']}", "dim"), *note_lines(result["notes"]))


def selection_view(result: Data) -> RenderableType:
    rows = table("chosen", "share", numeric=(1,))
    for one in result["documents"][:_CHOSEN_SHOWN]:
        rows.add_row(Text(shown(one["id"])), f"{one['share']:.2%}")
    if (more := len(result["documents"]) - _CHOSEN_SHOWN) > 0:
        rows.add_row(Text(f"and {more:,} more", "dim"))
    ending = "Wrote {out}: kept {kept:,} record(s), dropped {dropped:,}.".format_map(result)
    return Group(rows, Text(), Text(printable(ending)), *note_lines(result["notes"]))


def card_view(card: Data) -> RenderableType:
    facts = table("", "")
    facts.add_row("Neighbourhood", f"{card['size']:,} tokens, {card['share']:.2%} of the index")
    facts.add_row("Signature", token_list(card["signature"]))
    following = ", ".join(f"{quoted(token)} {count:,}" for token, count in card["next_tokens"])
    facts.add_row("Came next", Text(following))
    parts: list[RenderableType] = [Text(f"Prototype {card['id']}", "bold"), indented(facts)]
    if card["contexts"]:
        parts.append(Text("\nNearest contexts", "bold"))
    for place, context in enumerate(card["contexts"], 1):
        parts += _excerpt(place, context, f"  cosine {context['cosine']:.2f}")
    return Group(*parts)


def cards_view(cards: list[Data], searched: bool) -> RenderableType:
    if not cards:
        return Text("Those words do not occur in the indexed text.")
    counts = {"tokens": "size", "matches": "matches"} if searched else {"tokens": "size"}
    rows = table("id", *counts, "signature", "came next", numeric=range(1 + len(counts)))
    for card in cards:
        numbers = [str(card["id"]), *(f"{card[key]:,}" for key in counts.values())]
        following = token_list(token for token, _ in card["next_tokens"][:4])
        rows.add_row(*numbers, token_list(card["signature"][:5]), following)
    return rows


def labels_view(summary: Data) -> RenderableType:
    rows = table("prototypes", "category", numeric=(0,))
    for name, count in summary["categories"].items():
        rows.add_row(f"{count:,}", Text(shown(name)))
    authors = "; ".join(f"{count:,} by {by}" for by, count in summary["by"].items())
    notes = []
    if unusable := summary["unusable_answers"]:
        notes.append(f"{unusable:,} answer(s) held no label. The same command asks again.")
    return Group(rows, Text(), Text(printable(f"Labels: {authors}.")), *note_lines(notes))


def index_view(summary: Data) -> RenderableType:
    tokens = summary["tokens"]
    size = size_text(summary["bytes"])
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
            f"{summary['anchor_spacing']} is kept whatever its weight, for memorised text."
        )
    return Text(text)
