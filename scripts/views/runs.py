"""Results of training, converting, checking and evaluating a run."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from prism.terminal import printable, shown, size_text
from prism_scripts.views.layout import (
    Data,
    indented,
    lines_view,
    note_lines,
    table,
    with_its_interval,
)

_FORGOTTEN_SHOWN = 20
_ACCURACIES = ("accuracy", "normalised_accuracy")


def _faithfulness_table(measured: Data, heading: str) -> Table:
    headers = ("loss", "KL to full", "top-1 agreement", "on content")
    result = table(heading, *headers, numeric=(1, 2, 3, 4))
    whole, carried = "full model", "prototypes, no residual"
    if "whole_state_loss" in measured:
        whole, carried = "backbone's whole state", "this model: its prototypes"
    result.add_row(whole, f"{measured.get('whole_state_loss', measured['loss']):.3f}")
    for label, name, prefix in (
        (carried, "prototype", ""),
        ("random bank", "random_bank", "random_bank_"),
        ("mean state alone", "baseline", "baseline_"),
    ):
        if f"{name}_loss" in measured:
            agreements = (f"{prefix}top1_agreement", f"{prefix}content_agreement")
            values = map(measured.get, (f"{name}_loss", f"{name}_kl", *agreements))
            result.add_row(label, *("" if value is None else f"{value:.3f}" for value in values))
    return result


def training_view(result: Data, run: object) -> RenderableType:
    heading = (
        f"Trained {run} for {result['steps']:,} steps on {result['tokens']:,} tokens, at "
        f"{result['tokens_per_second']:,.0f} a second."
    )
    if "ledger_bytes" not in result:
        return _result_view(heading, result)
    memory = (
        f"Its memory has {result['prototypes']:,} prototypes, and a ledger of "
        f"{size_text(result['ledger_bytes'])}. It needs no index."
    )
    kinds = {"loss": "Held-out loss", "training_text_loss": "Loss on its training text"}
    losses = [f"{name}: {result[key]:.3f}." for key, name in kinds.items() if result.get(key)]
    return lines_view([heading, memory, *losses])


def conversion_view(result: Data, run: object) -> RenderableType:
    fitted = "{prototypes:,} prototypes fitted on {tokens:,} tokens".format_map(result)
    return _result_view(f"Made {run}, with {fitted}.", result)


def _result_view(heading: str, result: Data) -> RenderableType:
    lines = [heading]
    kind = "held-out tokens"
    if result["loss"] is None:
        lines.append("No document was held out, so there is no held-out loss.")
        kind = "tokens of training text"
        result = result | {"loss": result.get("training_text_loss")}
    if result["loss"] is None:
        return lines_view(lines)
    on = f"{result['evaluated_tokens']:,} {kind}"
    return Group(lines_view(lines), indented(_faithfulness_table(result, on)))


def receipt_view(receipt: Data) -> RenderableType:
    records, kept = receipt["records"], receipt["kept"]

    def losses(one: Data) -> list[str]:
        values = map(one.get, ("loss_before", "loss_after", "loss_in_base"))
        return ["" if value is None else f"{value:.3f}" for value in values]

    rows = table("loss", "before", "after", "base model", "still given by", numeric=(1, 2, 3))
    # Those that are still given matter most, so they are never among the ones left out.
    for one in sorted(records, key=lambda one: not one["still_given_by"])[:_FORGOTTEN_SHOWN]:
        rows.add_row(Text(shown(one["id"])), *losses(one), one["still_given_by"] or "")
    if (more := len(records) - _FORGOTTEN_SHOWN) > 0:
        rows.add_row(Text(f"and {more:,} more, which --json lists", "dim"))
    rows.add_row("{measured:,} of the {records:,} kept".format_map(kept), *losses(kept))
    how = "trained again"
    if receipt["method"] == "refitted":
        how = f"{receipt['refitted_sequences']:,} kept sequence(s) refitted"
    if receipt["method"] == "unlearned":
        how = f"unlearned approximately, with {receipt['refitted_sequences']:,} kept one(s) held"
    heading = (
        f"Wrote {receipt['out']} without {len(records):,} record(s): {how}, in "
        f"{receipt['seconds']:,.1f} s."
    )
    return Group(lines_view([heading]), indented(rows), *note_lines(receipt["notes"]))


def plan_view(planned: Data) -> RenderableType:
    bank_share = planned["bank_parameters"] / planned["parameters"]
    passes = f", {planned['passes']:.3g} pass(es) over the corpus" if planned["passes"] else ""
    rows = table("", "")
    sizes = "{parameters:,}: backbone {backbone_parameters:,}, bank {bank_parameters:,}"
    rows.add_row("Parameters", f"{sizes.format_map(planned)} ({bank_share:.1%})")
    rows.add_row("Steps", f"{planned['steps']:,}, for {planned['tokens']:,} tokens{passes}")
    step = "{gpus} GPU(s) x {accumulation} micro-batch(es) x {micro_batch_rows} sequences"
    rows.add_row("Each step", f"{step.format_map(planned)}, in {planned['precision']}")
    for stage, size in planned["memory_bytes"].items():
        rows.add_row("Memory per GPU" if stage == "0" else "", f"ZeRO-{stage}  {size_text(size)}")
    disk = planned["disk_bytes"].items()
    rows.add_row("Disk", ", ".join(f"{name} {size_text(size)}" for name, size in disk))
    hours = ", ".join(f"{name} {value:.3g}" for name, value in planned["hours"].items())
    rows.add_row("Hours", f"{hours}, if each GPU sustains {planned['tflops']:g} TFLOPS")
    caveat = "These are estimates. Memory is of tensors alone: leave room for the driver."
    return Group(rows, Text(caveat, "dim"))


def check_view(result: Data) -> RenderableType:
    rows = table("", "check", "measured", "limit", numeric=(2, 3))
    for check in result["checks"]:
        if check["measured"] is None:
            rows.add_row(Text("not run", "yellow"), check["name"])
        else:
            verdict = Text("FAILED", "red") if check["failed"] else Text("ok", "green")
            figures = (f"{check[key]:.2g}" for key in ("measured", "limit"))
            rows.add_row(verdict, check["name"], *figures)
    verdict_line = "Passed" if result["passed"] else "FAILED"
    return Group(rows, Text(f"{verdict_line} on {result['ranks']} rank(s): {result['device']}."))


def evaluation_view(result: Data) -> RenderableType:
    parts = _run_parts(result)
    notes = result["notes"]
    if "other" in result:
        parts += [Text(), *_run_parts(result["other"]), Text(), *_difference_parts(result)]
        notes = notes + result["other"]["notes"]
    legend = "\nBrackets are 95% intervals over documents or items, not over training seeds."
    if result.get("loss_interval") or result["tasks"]:
        parts.append(Text(legend, "dim"))
    return Group(*parts, *note_lines(notes))


def _run_parts(result: Data) -> list[RenderableType]:
    views: list[RenderableType] = []
    if result["loss"] is not None:
        loss = (
            f"Loss {with_its_interval(result, 'loss', '.3f')}, perplexity "
            f"{result['perplexity']:,.1f}, {result['bits_per_byte']:.3f} bits per byte\n"
            f"on {result['evaluated_tokens']:,} tokens of {result['documents']:,} document(s), "
            f"in sequences of {result['context']:,}"
        )
        views.append(Text(loss))
    if result["prototype_loss"] is not None:
        views += [Text(), _faithfulness_table(result, ""), Text(), _bank_table(result)]
    if result["tasks"]:
        rows = table("task", "items", "accuracy", "length-normalised", "chance", numeric=(1, 4))
        for task in result["tasks"]:
            accuracies = [with_its_interval(task, key, ".1%") for key in _ACCURACIES]
            name = Text(printable(task["name"]))
            rows.add_row(name, f"{task['items']:,}", *accuracies, f"{task['chance']:.1%}")
        views += [Text(), rows]
    return [Text(printable(result["run"]), "bold"), *map(indented, views)]


def _bank_table(result: Data) -> Table:
    facts = {
        "Grounding": "R1 {r1:.3f}, R2 {r2:.3f}, over {grounding_tokens:,} tokens",
        "Prototypes": "{prototypes:,}: {dead_prototypes:,} never active in this text, "
        "{duplicate_prototypes:,} duplicate(s)",
    }
    if None not in (result["coherence"], result["random_bank_coherence"]):
        facts["Coherence"] = (
            "{coherence:.3f}; a random bank {random_bank_coherence:.3f}, chance "
            "{chance_coherence:.3f}"
        )
    rows = table("", "")
    for name, fact in facts.items():
        rows.add_row(name, fact.format_map(result))
    return rows


def _difference_parts(result: Data) -> list[RenderableType]:
    difference = result["difference"]
    rows = table("", "")
    for key in ("loss", "bits_per_byte"):
        if difference.get(key) is not None:
            rows.add_row(key.replace("_", " "), with_its_interval(difference, key, "+.4f"))
    for task in difference["tasks"]:
        plain, normalised = (with_its_interval(task, key, "+.1%") for key in _ACCURACIES)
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


def verification_view(result: Data) -> RenderableType:
    parts: list[RenderableType] = []
    counts = []
    for kind in ("damaged", "unreadable", "unfinished"):
        for one in result[kind]:
            fault = printable(f"{one['file']}: {one['cause']}.")
            parts.append(Text.assemble((f"{kind:<12}", "red"), fault))
            parts.append(indented(Text(printable(f"{one['remedy']}.")), 12))
        if result[kind]:
            counts.append(f"{len(result[kind])} {kind}")
    parts.append(Text(f"Read {result['files']:,} file(s): {', '.join(counts) or 'none damaged'}."))
    if unchecked := result["unchecked"]:
        note = (
            f"{len(unchecked):,} file(s) have no checksum, such as {unchecked[0]}, so some damage "
            "to them would not be seen. A new index or export has checksums."
        )
        parts += note_lines([note])
    return Group(*parts)
