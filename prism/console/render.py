"""Every command's result, laid out for a terminal.

A view takes the data that `--json` prints, so it shows nothing that a program cannot read. Users'
text enters only as escaped `Text`.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from prism.terminal import printable, quoted, shown, size_text

Data = dict[str, Any]

_NOT_TRAINED = "not known to be trained on"
_ACCURACIES = ("accuracy", "normalised_accuracy")
_PROTOTYPES_SHOWN = 5
_SOURCES_BY_TOKEN = 3
_COPIES_NAMED = 3
_BAR_WIDTH = 14


def table(*headers: str, numeric: Iterable[int] = ()) -> Table:
    right = set(numeric)
    result = Table(box=None, pad_edge=False, header_style="dim", show_header=any(headers))
    for column, header in enumerate(headers):
        result.add_column(header, justify="right" if column in right else "left", overflow="fold")
    return result


def indented(view: RenderableType, by: int = 2) -> Padding:
    return Padding(view, (0, 0, 0, by), expand=False)


def token_list(tokens: Iterable[str]) -> Text:
    return Text(" ".join(map(quoted, tokens)))


def query_line(prompt: str, completion: str) -> Text:
    return Text.assemble(shown(prompt), (f"«{shown(completion)}»", "bold cyan"))


def note_lines(notes: Iterable[str]) -> list[Text]:
    return [Text(f"Note: {printable(note)}", "yellow") for note in notes]


def samples_view(prompt: str, samples: list[str]) -> RenderableType:
    def lines(text: str) -> str:
        return "\n".join(map(shown, text.split("\n")))

    return Text("\n\n").join(
        Text.assemble((lines(prompt), "dim"), lines(sample)) for sample in samples
    )


def explanation_view(explanation: Data) -> RenderableType:
    parts: list[RenderableType] = [query_line(explanation["prompt"], explanation["completion"])]
    for token in explanation["tokens"]:
        heading = Text.assemble(
            (f"\n{quoted(token['token'])}", "bold cyan"),
            f"  logit {token['logit']:+.2f}, probability {token['probability']:.3g}"
            f" ({token['prototype_probability']:.3g} without the residual)",
            f"; the edit gave {token['edit']:+.2f}" if token["edit"] else "",
        )
        parts += [heading, indented(_parts_table(token))]
    legend = "\nThe parts add up to the logit, measured from its mean over the vocabulary."
    return Group(*parts, Text(legend, "dim"), *note_lines(explanation["notes"]))


def _parts_table(token: Data) -> Table:
    rows = [
        (
            f"prototype {part['id']}",
            part["contribution"],
            f"{part['weight']:.2f}",
            part["signature"],
        )
        for part in token["prototypes"][:_PROTOTYPES_SHOWN]
    ]
    if rest := token["prototypes"][_PROTOTYPES_SHOWN:]:
        weight = f"{sum(part['weight'] for part in rest):.2f}"
        rows.append((f"{len(rest)} more", sum(part["contribution"] for part in rest), weight, []))
    rows += [("baseline", token["baseline"], "", []), ("residual", token["residual"], "", [])]
    largest = max(abs(row[1]) for row in rows) or 1
    result = table("part", "logit", "", "weight", "signature", numeric=(1, 3))
    for name, value, weight, signature in rows:
        length = round(_BAR_WIDTH * abs(value) / largest)
        bar = Text("█" * length, "green") if value > 0 else Text("░" * length, "red")
        result.add_row(name, f"{value:+.2f}", bar, weight, token_list(signature))
    return result


def lines_view(lines: list[str]) -> RenderableType:
    return Text("\n".join(map(printable, lines)))


def faithfulness_table(measured: Data, heading: str) -> Table:
    result = table(heading, "loss", "KL to full", "top-1 agreement", numeric=(1, 2, 3))
    result.add_row("full model", f"{measured['loss']:.3f}")
    for label, keys in (
        ("prototypes, no residual", ("prototype_loss", "prototype_kl", "top1_agreement")),
        ("random bank", ("random_bank_loss", "random_bank_kl", "random_bank_top1_agreement")),
        ("mean state alone", ("baseline_loss", "baseline_kl", "baseline_top1_agreement")),
    ):
        if keys[0] in measured:
            result.add_row(label, *(f"{measured[key]:.3f}" for key in keys))
    return result


def training_view(result: Data, run: object) -> RenderableType:
    heading = (
        f"Trained {run} for {result['steps']:,} steps on {result['tokens']:,} tokens, at "
        f"{result['tokens_per_second']:,.0f} a second."
    )
    return _result_view(heading, result)


def conversion_view(result: Data, run: object) -> RenderableType:
    fitted = "{prototypes:,} prototypes fitted on {tokens:,} tokens".format_map(result)
    return _result_view(f"Made {run}, with {fitted}.", result)


def _result_view(heading: str, result: Data) -> RenderableType:
    lines, loss, kind = [heading], result["loss"], "held-out tokens"
    if loss is None:
        lines.append("No document was held out, so there is no held-out loss.")
        loss, kind = result.get("training_text_loss"), "tokens of training text"
    if loss is None:
        return lines_view(lines)
    on = f"{result['evaluated_tokens']:,} {kind}"
    return Group(lines_view(lines), indented(faithfulness_table(result | {"loss": loss}, on)))


def plan_view(planned: Data) -> RenderableType:
    bank, parameters = planned["bank_parameters"], planned["parameters"]
    passes = f", {planned['passes']:.3g} pass(es) over the corpus" if planned["passes"] else ""
    rows = table("", "")
    rows.add_row(
        "Parameters",
        f"{parameters:,}: backbone {planned['backbone_parameters']:,}, bank {bank:,} "
        f"({bank / parameters:.1%})",
    )
    rows.add_row("Steps", f"{planned['steps']:,}, for {planned['tokens']:,} tokens{passes}")
    rows.add_row(
        "Each step",
        "{gpus} GPU(s) x {accumulation} micro-batch(es) x {micro_batch_rows} sequences, in "
        "{precision}".format_map(planned),
    )
    for stage, size in planned["memory_bytes"].items():
        rows.add_row("Memory per GPU" if stage == "0" else "", f"ZeRO-{stage}  {size_text(size)}")
    disk = planned["disk_bytes"].items()
    rows.add_row("Disk", ", ".join(f"{name} {size_text(size)}" for name, size in disk))
    caveat = "Memory is an estimate of tensors alone: leave room for the driver and fragmentation."
    return Group(rows, Text(caveat, "dim"))


def check_view(result: Data) -> RenderableType:
    rows = table("", "check", "measured", "limit", numeric=(2, 3))
    for check in result["checks"]:
        if check["measured"] is None:
            rows.add_row(Text("not run", "yellow"), check["name"])
        else:
            verdict = Text("FAILED", "red") if check["failed"] else Text("ok", "green")
            rows.add_row(
                verdict, check["name"], f"{check['measured']:.2g}", f"{check['limit']:.2g}"
            )
    verdict_line = "Passed" if result["passed"] else "FAILED"
    return Group(rows, Text(f"{verdict_line} on {result['ranks']} rank(s): {result['device']}."))


def evaluation_view(result: Data) -> RenderableType:
    parts = _run_parts(result)
    notes = result["notes"]
    if "other" in result:
        parts += [Text(), *_run_parts(result["other"]), Text(), *_difference_parts(result)]
        notes = notes + result["other"]["notes"]
    legend = "\nBrackets are 95% intervals over documents or items, not over training seeds."
    parts += [Text(legend, "dim")] * bool(result.get("loss_interval") or result["tasks"])
    return Group(*parts, *note_lines(notes))


def _measured(data: Data, key: str, style: str) -> str:
    return with_interval(data.get(key), data.get(f"{key}_interval"), style)


def _run_parts(result: Data) -> list[RenderableType]:
    views: list[RenderableType] = []
    if result["loss"] is not None:
        views.append(
            Text(
                f"Loss {_measured(result, 'loss', '.3f')}, perplexity "
                f"{result['perplexity']:,.1f}, {result['bits_per_byte']:.3f} bits per byte\n"
                "on {evaluated_tokens:,} tokens of {documents:,} document(s), in sequences of "
                "{context:,}".format_map(result)
            )
        )
    if result["prototype_loss"] is not None:
        views += [Text(), faithfulness_table(result, ""), Text(), _bank_table(result)]
    if result["tasks"]:
        rows = table("task", "items", "accuracy", "length-normalised", "chance", numeric=(1, 4))
        for task in result["tasks"]:
            accuracies = [_measured(task, key, ".1%") for key in _ACCURACIES]
            name = Text(printable(task["name"]))
            rows.add_row(name, f"{task['items']:,}", *accuracies, f"{task['chance']:.1%}")
        views += [Text(), rows]
    return [Text(printable(result["run"]), "bold"), *map(indented, views)]


def _bank_table(result: Data) -> Table:
    rows = table("", "")
    rows.add_row(
        "Grounding", "R1 {r1:.3f}, R2 {r2:.3f}, over {grounding_tokens:,} tokens".format_map(result)
    )
    rows.add_row(
        "Prototypes",
        "{prototypes:,}: {dead_prototypes:,} never active in this text, "
        "{duplicate_prototypes:,} duplicate(s)".format_map(result),
    )
    if None not in (result["coherence"], result["random_bank_coherence"]):
        rows.add_row(
            "Coherence",
            "{coherence:.3f}; a random bank {random_bank_coherence:.3f}, chance "
            "{chance_coherence:.3f}".format_map(result),
        )
    return rows


def _difference_parts(result: Data) -> list[RenderableType]:
    difference, rows = result["difference"], table("", "")
    for key in ("loss", "bits_per_byte"):
        if difference.get(key) is not None:
            rows.add_row(key.replace("_", " "), _measured(difference, key, "+.4f"))
    for task in difference["tasks"]:
        plain, normalised = (_measured(task, key, "+.1%") for key in _ACCURACIES)
        rows.add_row(Text(printable(task["name"])), f"{plain}, length-normalised {normalised}")
    differing = "\n".join(
        printable(f"{key}: {one} against {other}")
        for key, (one, other) in result["differing"].items()
    )
    return [
        Text("The first minus the second, paired", "bold"),
        indented(rows),
        Text("\nWhere the runs differ", "bold"),
        indented(Text(differing or "Nowhere: their data and configs are the same.")),
    ]


def harness_view(result: Data) -> RenderableType:
    rows = table("task", "metric", "value", "standard error", numeric=(2, 3))
    for task, metrics in result["results"].items():
        for key, value in metrics.items():
            metric, comma, kind = key.partition(",")
            if comma and not metric.endswith("_stderr") and isinstance(value, float):
                error = metrics.get(f"{metric}_stderr,{kind}")
                shown = f"{error:.4f}" if isinstance(error, float) else ""
                name = Text(printable(key.removesuffix(",none")))
                rows.add_row(Text(printable(task)), name, f"{value:.4f}", shown)
    return rows


def result_sections(result: Data) -> list[tuple[str, list[Data]]]:
    how = f"({result['method']}, by {result['by']})"
    sections = [
        (f"Sources in the training text {how}", result["sources"]),
        (f"Opposing sources {how}", result["opposing"]),
        (f"Evidence, {_NOT_TRAINED} {how}", result["evidence"]),
        (f"Opposing evidence, {_NOT_TRAINED} {how}", result["opposing_evidence"]),
    ]
    return [section for section in sections if section[1]]


def source_name(source: Data, by: str) -> str:
    return source["title"] or source["id"] if by in ("passage", "document") else source["id"]


def source_facts(source: Data, by: str) -> str:
    facts = [f"score {source['score']:.3g}"]
    if by not in ("passage", "document"):
        facts.append(f"best passage in {source['title'] or source['document']}")
    elif source_name(source, by) != source["id"]:
        facts.append(source["id"])
    if source["times_trained"] > 1:
        facts.append(f"trained on {source['times_trained']} times")
    if source["declared"]:
        facts.append("declared")
    elif source["trained"] and not all(
        any(start < last and first < end for first, last in source["with_loss"]) or start == end
        for start, end in source["marks"]
    ):
        facts.append("matched in text that was read without a loss")
    if source["copies"]:
        more = len(source["copies"]) - _COPIES_NAMED
        facts.append(f"with its copies {', '.join(source['copies'][:_COPIES_NAMED])}")
        facts += [f"and {more:,} more"] * (more > 0)
    if source["verbatim_tokens"]:
        facts.append(f"{source['verbatim_tokens']} tokens verbatim")
    return ", ".join(facts)


def result_facts(result: Data) -> str:
    residual = f"The residual carried {result['residual_share']:.0%} of this prediction."
    if result["indexed_share"] is None:
        return f"{residual} The model's training text is not known."
    share = "all" if result["indexed_share"] == 1 else f"{min(result['indexed_share'], 0.999):.1%}"
    return f"{residual} The index holds {share} of the tokens that the model trained on."


def with_interval(value: float | None, ends: Sequence[float | None] | None, style: str) -> str:
    if value is None:
        return ""
    shown = ", ".join("∞" if end is None else format(end, style) for end in ends or ())
    return f"{value:{style}} [{shown}]" if shown else format(value, style)


def audit_sections(audit: Data) -> list[tuple[str, list[Data]]]:
    how = f"({audit['method']}, {audit['questions']:,} questions, {audit['controls']:,} controls)"
    sections = [
        (f"Sources in the training text {how}", audit["sources"]),
        (f"Evidence, {_NOT_TRAINED} {how}", audit["evidence"]),
    ]
    return [section for section in sections if section[1]]


def audit_cells(audit: Data, totals: list[Data]) -> list[list[str]]:
    """The headers, and then a row for each total."""
    rows = [[audit["by"], "share", "enrichment", "score", "tokens", "per 1M tokens"]]
    for total in totals:
        enrichment = with_interval(total["enrichment"], total["enrichment_interval"], ".2f")
        rows.append(
            [
                total["id"],
                with_interval(total["share"], total["share_interval"], ".1%"),
                enrichment or "not in controls" * bool(audit["controls"]),
                f"{total['score']:.3g}",
                f"{total['indexed_tokens']:,}",
                f"{1e6 * total['score_per_token']:.3g}",
            ]
        )
    return rows


def marked(text: str, marks: list[tuple[int, int]], with_loss: Any = None) -> Text:
    """Marks are brackets as well as colour, to survive a pipe. Text that had no loss is dim."""
    result, at = Text(), 0

    def append(start: int, end: int) -> None:
        edges = [min(max(edge, start), end) for span in with_loss or () for edge in span]
        for number, (first, last) in enumerate(pairwise([start, *edges, end])):
            result.append(shown(text[first:last]), "dim" if with_loss and number % 2 == 0 else "")

    for start, end in marks:
        token = text[start:end]
        space = token[: len(token) - len(token.lstrip(" "))] if token.strip(" ") else ""
        append(at, start + len(space))
        result.append(f"«{shown(token[len(space) :]) or 'end of document'}»", "bold yellow")
        at = end
    append(at, len(text))
    return result if not result.plain.startswith(" ") else result[1:]


def attribution_view(
    result: Data, with_notes: bool = True, per_token: bool = False
) -> RenderableType:
    question = query_line(result["prompt"], result["completion"])
    if result["against"]:
        question.append(" rather than ").append(f"«{shown(result['against'])}»", "bold cyan")
    elif len(asked := "".join(token["token"] for token in result["tokens"])) < len(
        result["completion"]
    ):
        question.append(", asking about ").append(f"«{shown(asked)}»", "bold cyan")
    parts: list[RenderableType] = [question]
    if not result["sources"]:
        parts.append(Text("\nNo source was found in the indexed training text."))
    if result["verbatim"]:
        parts.append(Text("\nVerbatim matches", "bold red"))
    for place, match in enumerate(result["verbatim"], 1):
        facts = (
            f"  {match['tokens']} tokens, {match['completion_tokens']} of them in the completion"
        )
        facts += "" if match["trained"] else f", {_NOT_TRAINED}"
        name = shown(match["title"] or match["document"])
        parts.append(Text.assemble(f"{place:>2}. ", (name, "bold"), (facts, "dim")))
        parts.append(indented(marked(match["text"], match["marks"]), 4))
    for heading, sources in result_sections(result):
        parts.append(Text(f"\n{printable(heading)}", "bold"))
        for place, source in enumerate(sources, 1):
            parts.append(_heading(place, source, result["by"]))
            parts.append(indented(marked(source["text"], source["marks"], source["with_loss"]), 4))
    if per_token:
        parts += [Text("\nBy token", "bold"), indented(_tokens_table(result))]
    if with_notes:
        parts.append(Text(f"\n{result_facts(result)} {result['meaning']}", "dim"))
        parts += note_lines(result["notes"])
    return Group(*parts)


def _heading(place: int, source: Data, by: str) -> Text:
    return Text.assemble(
        f"{place:>2}. ",
        (shown(source_name(source, by)), "bold"),
        (f"  {source['share']:.1%}  ", "green" if source["score"] > 0 else "red"),
        (shown(source_facts(source, by)), "dim"),
    )


def _tokens_table(result: Data) -> RenderableType:
    leading = (result["sources"] or result["evidence"])[:_SOURCES_BY_TOKEN]
    headers = ["token", "probability", "residual", "entries", "support", "opposition"]
    rows = table(*headers, *(f"from {n + 1}." for n in range(len(leading))), numeric=range(1, 9))
    for column, token in enumerate(result["tokens"]):
        scores = (
            token["support"],
            token["opposition"],
            *(one["by_token"][column] for one in leading),
        )
        rows.add_row(
            Text("not " * token["against"] + quoted(token["token"])),
            *(
                f"{token['probability']:.3g}",
                f"{token['residual_share']:.0%}",
                f"{token['occurrences']:,}",
            ),
            *(f"{score:.3g}" for score in scores),
        )
    return rows


def audit_view(audit: Data) -> RenderableType:
    parts: list[RenderableType] = []
    for heading, totals in audit_sections(audit):
        headers, *cells = audit_cells(audit, totals)
        rows = table(*map(printable, headers), numeric=range(1, len(headers)))
        for row in cells:
            rows.add_row(*(Text(shown(cell)) for cell in row))
        parts += [Text(heading, "bold"), rows, Text()]
    if not parts:
        parts.append(Text("The indexed text holds no evidence for these completions."))
    parts.append(
        Text(f"{audit['verbatim']:,} of {audit['questions']:,} questions match text verbatim.")
    )
    legend = "Intervals are 95%, over questions. Enrichment is the share over the controls' share."
    return Group(*parts, Text(f"{legend} {audit['meaning']}", "dim"), *note_lines(audit["notes"]))


def validation_view(result: Data) -> RenderableType:
    what = Text(f"Validated: {result['validated']}")
    if "methods" not in result:
        return Text(f"To be validated: {result['validated']}")
    rows = table("method", "LDS", "over BM25", "over no context", numeric=(1, 2, 3))
    for row in result["methods"]:
        cells = (
            _measured(row, key, style)
            for key, style in (("lds", ".3f"), ("over_bm25", "+.3f"), ("over_no_context", "+.3f"))
        )
        rows.add_row(
            {"bm25": "BM25", "no_context": "no context"}.get(row["name"], row["name"]), *cells
        )
    before, after = result["query_loss_before"], result["query_loss_after"]
    lines = [
        f"\nRetraining's own noise caps LDS at about {result['ceiling']:.2f}.",
        f"Training on all the sequences took the queries' loss from {before:.3f} to {after:.3f}.",
    ]
    legend = (
        f"LDS is the rank correlation between summed scores and measured log-likelihoods, over "
        f"{result['halves']} random halves of the sequences, for {result['queries']} queries. "
        f"Intervals are 95%, over halves and queries, and paired."
    )
    worse = ["Training made the queries worse. Lower --learning-rate or --passes."] * (
        after > before
    )
    return Group(
        what, Text(), rows, Text("\n".join(lines)), Text(legend, "dim"), *note_lines(worse)
    )


def card_view(card: Data) -> RenderableType:
    facts = table("", "")
    facts.add_row("Neighbourhood", f"{card['size']:,} tokens, {card['share']:.2%} of the index")
    facts.add_row("Signature", token_list(card["signature"]))
    facts.add_row(
        "Came next", Text(", ".join(f"{quoted(t)} {n:,}" for t, n in card["next_tokens"]))
    )
    parts: list[RenderableType] = [Text(f"Prototype {card['id']}", "bold"), indented(facts)]
    if card["contexts"]:
        parts.append(Text("\nNearest contexts", "bold"))
    for place, context in enumerate(card["contexts"], 1):
        detail = f"  cosine {context['cosine']:.2f}" + (
            "" if context["trained"] else f", {_NOT_TRAINED}"
        )
        name = shown(context["title"] or context["document"])
        parts.append(Text.assemble(f"{place:>2}. ", (name, "bold"), (detail, "dim")))
        parts.append(indented(marked(context["text"], context["marks"]), 4))
    return Group(*parts)


def cards_view(cards: list[Data], searched: bool) -> RenderableType:
    if not cards:
        return Text("Those words do not occur in the indexed text.")
    headers = ["id", "tokens", *["matches"] * searched]
    rows = table(*headers, "signature", "came next", numeric=range(len(headers)))
    for card in cards:
        numbers = [str(card["id"]), f"{card['size']:,}", *[f"{card['matches']}"] * searched]
        following = token_list(token for token, _ in card["next_tokens"][:4])
        rows.add_row(*numbers, token_list(card["signature"][:5]), following)
    return rows


def labels_view(summary: Data) -> RenderableType:
    rows = table("prototypes", "category", numeric=(0,))
    for name, count in summary["categories"].items():
        rows.add_row(f"{count:,}", Text(shown(name)))
    authors = "; ".join(f"{count:,} by {by}" for by, count in summary["by"].items())
    unusable = summary["unusable_answers"]
    notes = [f"{unusable:,} answer(s) held no label. The same command asks again."] * bool(unusable)
    return Group(rows, Text(), Text(printable(f"Labels: {authors}.")), *note_lines(notes))


def index_view(summary: Data) -> RenderableType:
    tokens, size = summary["tokens"], size_text(summary["bytes"])
    if summary.get("estimate"):
        working = size_text(summary["working_bytes"])
        return Text(f"{tokens:,} tokens would take about {size}, and {working} while building.")
    text = f"The index covers {tokens:,} tokens in {size}"
    if summary["evidence_tokens"]:
        text += (
            f": {summary['trained_tokens']:,} that the model trained on, and "
            f"{summary['evidence_tokens']:,} as evidence, {_NOT_TRAINED}."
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


def _prototype(card: Data, facts: str, style: str = "dim") -> list[RenderableType]:
    heading = Text.assemble((f"  {card['id']:>5}  ", "bold"), token_list(card["signature"][:6]))
    parts: list[RenderableType] = [heading, indented(Text(facts, style), 9)]
    for context in card["contexts"]:
        name = shown(context["title"] or context["document"]) + f" ({_NOT_TRAINED})" * (
            not context["trained"]
        )
        parts.append(
            indented(
                Text.assemble((f"{name}: ", "dim"), marked(context["text"], context["marks"])), 9
            )
        )
    return parts


def _loss(name: str, change: Data) -> Text:
    rise = with_interval(change["rise"], change["rise_interval"], "+.2%")
    losses = f"{change['loss_before']:.3f} to {change['loss_after']:.3f}"
    return Text(f"Loss on {name} ({change['tokens']:,} tokens): {losses}, {rise}")


def trace_view(trace: Data) -> RenderableType:
    parts: list[RenderableType] = []
    if trace["moved"]:
        parts.append(Text("Prototypes that moved most", "bold"))
    for card in trace["moved"]:
        parts += _prototype(
            card, f"mean weight {card['weight_before']:.2g} to {card['weight_after']:.2g}"
        )
    for one in trace["corrections"]:
        parts += [
            Text(f"\n{printable(one['place'])}: {shown(one['context'])}", "bold"),
            Text(
                f"It chose {quoted(one['chosen_before'])}, and now {quoted(one['chosen_after'])}."
            ),
            Text(
                f"The lead of {quoted(one['right'])} over {quoted(one['rival'])} went from "
                f"{one['lead_before']:+.3g} to {one['lead_after']:+.3g}:"
            ),
        ]
        for card in one["prototypes"]:
            parts += _prototype(
                card, f"{card['contribution']:+.3g}", "green" if card["contribution"] > 0 else "red"
            )
        rest = (
            f"{name.replace('_', ' ')} {one[name]:+.3g}"
            for name in ("other_prototypes", "baseline", "residual")
        )
        parts.append(indented(Text(", ".join(rest), "dim")))
    return Group(
        *parts or [Text("The edit moves no prototype apart from the others.")],
        *note_lines(trace["notes"]),
    )


def calibration_view(report: Data, out: object) -> RenderableType:
    rows = table("accuracy", "before", "after", numeric=(1, 2))
    for name in report["before"]:
        fitted = " (fitted for)" * (name == report["scoring"])
        rows.add_row(name + fitted, f"{report['before'][name]:.1%}", f"{report['after'][name]:.1%}")
    ends = report["gain_interval"] and [100 * end for end in report["gain_interval"]]
    points = with_interval(100 * report["gain"], ends, "+.1f")
    gain = f"Gain over the better scoring before: {points} points."
    return Group(
        trace_view(report),
        Text(),
        Text(
            printable(
                f"Fitted on {report['items']:,} items, "
                f"and tested on {report['test_items']:,} others of {report['tested_on']}"
            ),
            "bold",
        ),
        indented(rows),
        Text(f"{gain}\nThis is within noise.", "yellow") if report["is_noise"] else Text(gain),
        _loss("ordinary text", report["text"]),
        Text(printable(f"Wrote {out}: gains or boosts on {report['prototypes']:,} prototypes.")),
    )


def suppression_view(report: Data, out: object | None) -> RenderableType:
    parts: list[RenderableType] = [Text(f"{len(report['prototypes'])} prototypes", "bold")]
    for card in report["prototypes"]:
        inside = card["weight_in_behaviour"]
        facts = f"weight {card['weight_in_ordinary']:.2%} in ordinary text"
        facts += "" if inside is None else f", {inside:.2%} in the behaviour"
        if card["flagged"]:
            parts += _prototype(card, f"{facts}; ordinary text relies on it", "yellow")
        else:
            parts += _prototype(card, facts)
    if samples := report["samples"]:
        parts.append(Text("\nPaired samples: those that showed the behaviour most", "bold"))
        for pair in samples["pairs"]:
            parts.append(Text(f"  {shown(pair['prompt'])}", "dim"))
            parts += [
                indented(Text(f"{name + ':':<8}{shown(pair[name])}"), 4)
                for name in ("before", "after")
            ]
    parts.append(Text(f"\nAt strength {report['strength']:g}", "bold"))
    if samples and samples["fall"] is not None:
        fall = "too few to tell"
        if samples["fall_interval"]:
            fall = f"a fall of {with_interval(samples['fall'], samples['fall_interval'], '.0%')}"
        words = printable(", ".join(samples["words"][:5]))
        counts = "in {count} samples: {words_before} to {words_after}".format_map(samples)
        parts.append(Text(f"Its words ({words}, ...) {counts}, {fall}"))
    if report["behaviour"]:
        parts.append(_loss("the behaviour", report["behaviour"]))
    parts.append(_loss("ordinary text", report["text"]))
    ending = "Nothing was written. Add --out to keep it." if out is None else f"Wrote {out}."
    caveat = "Suppression steers the output. It erases nothing from the weights."
    return Group(*parts, *note_lines(report["notes"]), Text(printable(ending)), Text(caveat, "dim"))


def verification_view(result: Data) -> RenderableType:
    parts: list[RenderableType] = []
    for one in result["damaged"]:
        parts.append(
            Text.assemble(("damaged  ", "red"), printable(f"{one['file']}: {one['cause']}."))
        )
        parts.append(indented(Text(printable(f"{one['remedy']}.")), 9))
    count, unchecked = len(result["damaged"]), result["unchecked"]
    parts.append(Text(f"Read {result['files']:,} file(s): {count or 'none'} damaged."))
    if unchecked:
        note = (
            f"{len(unchecked):,} file(s) have no checksum, such as {unchecked[0]}, so some damage "
            "to them would not be seen. A rebuilt index has checksums."
        )
        parts += note_lines([note])
    return Group(*parts)
