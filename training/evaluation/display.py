"""Evaluations, laid out for a terminal."""

from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from prism.console.render import indented, note_lines, table
from prism.terminal import printable
from training.display import faithfulness_table

_ACCURACIES = ("accuracy", "normalised_accuracy")


def evaluation_view(result: dict[str, Any]) -> RenderableType:
    parts = _run_parts(result)
    notes = result["notes"]
    if "other" in result:
        parts += [Text(), *_run_parts(result["other"]), Text(), *_difference_parts(result)]
        notes = notes + result["other"]["notes"]
    legend = "\nBrackets are 95% intervals over documents or items, not over training seeds."
    return Group(*parts, Text(legend, "dim"), *note_lines(notes))


def _with_interval(measured: dict[str, Any], key: str, style: str) -> str:
    interval = measured[f"{key}_interval"]
    brackets = f" [{interval[0]:{style}}, {interval[1]:{style}}]" if interval else ""
    return f"{measured[key]:{style}}{brackets}"


def _run_parts(result: dict[str, Any]) -> list[RenderableType]:
    views: list[RenderableType] = []
    if result["loss"] is not None:
        views.append(
            Text(
                f"Loss {_with_interval(result, 'loss', '.3f')}, perplexity "
                f"{result['perplexity']:,.1f}, {result['bits_per_byte']:.3f} bits per byte\n"
                "on {evaluated_tokens:,} tokens of {documents:,} document(s), in rows of "
                "{context:,}".format_map(result)
            )
        )
    if result["prototype_loss"] is not None:
        views += [Text(), faithfulness_table(result, ""), Text(), _bank_table(result)]
    if result["tasks"]:
        rows = table("task", "items", "accuracy", "length-normalised", "chance", numeric=(1, 4))
        for task in result["tasks"]:
            accuracies = [_with_interval(task, key, ".1%") for key in _ACCURACIES]
            name = Text(printable(task["name"]))
            rows.add_row(name, f"{task['items']:,}", *accuracies, f"{task['chance']:.1%}")
        views += [Text(), rows]
    return [Text(printable(result["run"]), "bold"), *map(indented, views)]


def _bank_table(result: dict[str, Any]) -> Table:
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


def _difference_parts(result: dict[str, Any]) -> list[RenderableType]:
    difference, rows = result["difference"], table("", "")
    for key in ("loss", "bits_per_byte"):
        if difference.get(key) is not None:
            rows.add_row(key.replace("_", " "), _with_interval(difference, key, "+.4f"))
    for task in difference["tasks"]:
        plain, normalised = (_with_interval(task, key, "+.1%") for key in _ACCURACIES)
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


def harness_view(result: dict[str, Any]) -> RenderableType:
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
