"""Results of finding an edit, and of tracing one."""

from rich.console import Group, RenderableType
from rich.text import Text

from prism.terminal import printable, quoted, shown
from prism_scripts.views.layout import (
    NOT_TRAINED,
    Data,
    indented,
    marked,
    note_lines,
    table,
    token_list,
    with_interval,
)


def _prototype(card: Data, facts: str, style: str = "dim") -> list[RenderableType]:
    heading = Text.assemble((f"  {card['id']:>5}  ", "bold"), token_list(card["signature"][:6]))
    parts: list[RenderableType] = [heading, indented(Text(facts, style), 9)]
    return parts + list(map(_passage, card["contexts"]))


def _passage(found: Data) -> RenderableType:
    name = shown(found["title"] or found["document"])
    if not found["trained"]:
        name += f" ({NOT_TRAINED})"
    return indented(Text.assemble((f"{name}: ", "dim"), marked(found["text"], found["marks"])), 9)


def _gain(words: str, found: Data) -> Text:
    ends = found["gain_interval"] and [100 * end for end in found["gain_interval"]]
    line = f"{words}: {with_interval(100 * found['gain'], ends, '+.1f')} points."
    return Text(f"{line} This is within noise.", "yellow") if found["is_noise"] else Text(line)


def _loss(name: str, change: Data) -> Text:
    figures = f"{change['loss_before']:.3f} to {change['loss_after']:.3f}"
    # Of next to nothing, as on text that is known by heart, a share says nothing.
    if change["loss_before"] >= 1:
        figures += f", {with_interval(change['rise'], change['rise_interval'], '+.2%')}"
    return Text(f"Loss on {name} ({change['tokens']:,} tokens): {figures}")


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
        if found := one["attribution"]:
            parts.append(Text("Text that speaks for the right choice, with the edit:"))
            parts += map(_passage, found["sources"] or found["evidence"])
    return Group(
        *parts or [Text("The edit moves no prototype apart from the others.")],
        *note_lines(trace["notes"]),
    )


def calibration_view(report: Data, out: object) -> RenderableType:
    rows = table("accuracy", "before", "after", numeric=(1, 2))
    for name in report["before"]:
        fitted = " (fitted for)" if name == report["scoring"] else ""
        rows.add_row(name + fitted, f"{report['before'][name]:.1%}", f"{report['after'][name]:.1%}")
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
        _gain("Gain over the better scoring before", report),
        Text(
            f"A bonus of {report['length_bonus']:g} a token and the overall gains, with no "
            f"prototype, reach {report['without_prototypes']:.1%}."
        ),
        _gain("The prototypes add", report["prototypes_add"]),
        _loss("ordinary text", report["text"]),
        Text(printable(f"Wrote {out}: links among {report['prototypes']:,} prototypes.")),
    )


def _outcome(report: Data) -> list[RenderableType]:
    """What it removes, and what it costs."""
    parts: list[RenderableType] = []
    if report["removed"] is None:
        parts.append(Text(f"\nAt strength {report['strength']:g}", "bold"))
    else:
        rows = table("removed", "damage", "", numeric=(0, 1))
        for row in report["trade_off"]:
            cells = f"{row['removed']:.1%}", f"{row['damage']:.3%}"
            if row["chosen"]:
                rows.add_row(*cells, "this edit", style="bold")
            else:
                rows.add_row(*cells)
        parts += [Text("\nWhat other goals would cost", "bold"), indented(rows)]
        parts.append(Text.assemble("\nIts words: ", token_list(report["words"][:12])))
        parts.append(Text(f"It removes {report['removed']:.1%} of them.", "bold"))
    if samples := report["samples"]:
        uses = "Their uses in {count} samples: {words_before} to {words_after}"
        if samples["words_after"]:
            uses += ". The share counts only uses beyond their rate in ordinary text."
        parts.append(Text(uses.format_map(samples)))
    if answer := report["answer"]:
        chances = "{probability_before:.3g} to {probability_after:.3g}".format_map(answer)
        parts.append(Text(f"Probability of the answer {quoted(answer['text'])}: {chances}"))
    names = {"behaviour": "the behaviour", "nearest": "the nearest other records"}
    for key, name in (names | {"text": "ordinary text"}).items():
        if report[key]:
            parts.append(_loss(name, report[key]))
    limit = f"{100 * report['most_damage']:g}%"
    return [*parts, Text(f"The damage is at most {report['damage']:.3%}, and the limit {limit}.")]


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
        parts.append(Text("\nPaired samples: those that show the behaviour most", "bold"))
        for pair in samples["pairs"]:
            parts.append(Text(f"  {shown(pair['prompt'])}", "dim"))
            parts += [
                indented(Text(f"{name + ':':<8}{shown(pair[name])}"), 4)
                for name in ("before", "after")
            ]
    parts += _outcome(report)
    ending = "Nothing was written. Add --out to keep it." if out is None else f"Wrote {out}."
    caveat = "Suppression steers the output. It erases nothing from the weights."
    return Group(*parts, *note_lines(report["notes"]), Text(printable(ending)), Text(caveat, "dim"))
