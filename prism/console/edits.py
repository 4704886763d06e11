"""Results of finding an edit, and of tracing one."""

from rich.console import Group, RenderableType
from rich.text import Text

from prism.console.render import (
    NOT_TRAINED,
    Data,
    indented,
    marked,
    note_lines,
    table,
    token_list,
    with_interval,
)
from prism.terminal import printable, quoted, shown


def _prototype(card: Data, facts: str, style: str = "dim") -> list[RenderableType]:
    heading = Text.assemble((f"  {card['id']:>5}  ", "bold"), token_list(card["signature"][:6]))
    parts: list[RenderableType] = [heading, indented(Text(facts, style), 9)]
    return parts + list(map(_passage, card["contexts"]))


def _passage(found: Data) -> RenderableType:
    name = shown(found["title"] or found["document"])
    name += f" ({NOT_TRAINED})" * (not found["trained"])
    return indented(Text.assemble((f"{name}: ", "dim"), marked(found["text"], found["marks"])), 9)


def _gain(words: str, found: Data) -> Text:
    ends = found["gain_interval"] and [100 * end for end in found["gain_interval"]]
    line = f"{words}: {with_interval(100 * found['gain'], ends, '+.1f')} points."
    return Text(f"{line} This is within noise.", "yellow") if found["is_noise"] else Text(line)


def _loss(name: str, change: Data) -> Text:
    rise = with_interval(change["rise"], change["rise_interval"], "+.2%")
    losses = f"{change['loss_before']:.3f} to {change['loss_after']:.3f}"
    # From next to nothing, as on text that is known by heart, a share says nothing.
    figures = losses if change["rise"] > 10 else f"{losses}, {rise}"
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
        fitted = " (fitted for)" * (name == report["scoring"])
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


def _trade_off(report: Data) -> list[RenderableType]:
    if report["removed"] is None:
        return [Text(f"\nAt strength {report['strength']:g}", "bold")]
    rows = table("removed", "rise in loss on ordinary text", "", numeric=(0, 1))
    for row in report["trade_off"]:
        cells = f"{row['removed']:.1%}", f"{row['damage']:+.3%}", "this edit" * row["chosen"]
        rows.add_row(*cells, style="bold" if row["chosen"] else None)
    removed = (
        f"It removes {report['removed']:.1%} of their probability in the text that describes it"
    )
    if report["removed_held_out"] is not None:
        removed += f", and {report['removed_held_out']:.0%} in parts that were left out of the fit"
    return [
        Text("\nThe trade-off, as the search estimated it", "bold"),
        indented(rows),
        Text.assemble("\nIts words: ", token_list(report["words"][:12])),
        Text(f"{removed}."),
    ]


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
    parts += _trade_off(report)
    if samples and samples["fall"] is not None:
        fall = "too few to tell"
        if samples["fall_interval"]:
            fall = f"a fall of {with_interval(samples['fall'], samples['fall_interval'], '.0%')}"
        words = printable(", ".join(samples["words"][:5]))
        counts = "in {count} samples: {words_before} to {words_after}".format_map(samples)
        parts.append(Text(f"Typical words ({words}, ...) {counts}, {fall}"))
    if report["behaviour"]:
        parts.append(_loss("the behaviour", report["behaviour"]))
    parts.append(_loss("ordinary text", report["text"]))
    ending = "Nothing was written. Add --out to keep it." if out is None else f"Wrote {out}."
    caveat = "Suppression steers the output. It erases nothing from the weights."
    return Group(*parts, *note_lines(report["notes"]), Text(printable(ending)), Text(caveat, "dim"))
