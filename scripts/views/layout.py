"""Results laid out for a terminal: what all views share, and those of the model's own text.

A view takes the data that `--json` prints, so it shows nothing that a program cannot read. Users'
text enters only as escaped `Text`.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from prism.terminal import printable, quoted, shown

Data = dict[str, Any]

NOT_TRAINED = "not known to be trained on"
_PROTOTYPES_SHOWN = 5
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
        parts += [heading, *map(indented, _remarks(token)), indented(_parts_table(token))]
    legend = "\nThe parts add up to the logit, measured from its mean over the vocabulary."
    if any(token["rests_on"] for token in explanation["tokens"]):
        legend += (
            "\nBeside a part of the prompt is the fall when it is deleted: in the token's "
            "log-probability, or in the prototype's weight."
        )
    return Group(*parts, Text(legend, "dim"), *note_lines(explanation["notes"]))


def _remarks(token: Data) -> Iterator[Text]:
    if not token["carried"]:
        yield Text("The prototypes do not carry this token: it needs the residual.", "yellow")
    if token["rests_on"]:
        yield Text(f"Rests on {_falls(token['rests_on'])}")
    if (uncopied := token["uncopied_probability"]) is not None:
        yield Text(
            f"The prompt has this token. Without it there, the probability is {uncopied:.3g}."
        )


def _falls(parts: list[Data]) -> str:
    return ", ".join(f"{quoted(part['text'])} {part['fall']:.2f}" for part in parts)


def _parts_table(token: Data) -> Table:
    rows = [
        (f"prototype {part['id']}", part["contribution"], f"{part['weight']:.2f}", _about(part))
        for part in token["prototypes"][:_PROTOTYPES_SHOWN]
    ]
    if rest := token["prototypes"][_PROTOTYPES_SHOWN:]:
        weight = f"{sum(part['weight'] for part in rest):.2f}"
        rows.append((f"{len(rest)} more", sum(p["contribution"] for p in rest), weight, Text()))
    rows += [(name, token[name], "", Text()) for name in ("baseline", "residual")]
    largest = max(abs(row[1]) for row in rows) or 1
    result = table("part", "logit", "", "weight", "signature", numeric=(1, 3))
    for name, value, weight, about in rows:
        length = round(_BAR_WIDTH * abs(value) / largest)
        bar = Text("█" * length, "green") if value > 0 else Text("░" * length, "red")
        result.add_row(name, f"{value:+.2f}", bar, weight, about)
    return result


def _about(part: Data) -> Text:
    rests_on = f"\nrests on {_falls(part['rests_on'][:2])}" if part["rests_on"] else ""
    return Text.assemble(token_list(part["signature"]), (rests_on, "dim"))


def lines_view(lines: list[str]) -> RenderableType:
    return Text("\n".join(map(printable, lines)))


def with_its_interval(data: Data, key: str, style: str) -> str:
    return with_interval(data.get(key), data.get(f"{key}_interval"), style)


def with_interval(value: float | None, ends: Sequence[float | None] | None, style: str) -> str:
    if value is None:
        return ""
    interval = ", ".join("∞" if end is None else format(end, style) for end in ends or ())
    return f"{value:{style}} [{interval}]" if interval else format(value, style)


def marked(text: str, marks: list[tuple[int, int]], with_loss: Any = None) -> Text:
    """Marks are brackets as well as colour, to survive a pipe. Text that had no loss is dim."""
    result = Text()
    at = 0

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
    return result[1:] if result.plain.startswith(" ") else result
