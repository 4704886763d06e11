"""Corpora, training results and plans, laid out for a terminal."""

from typing import Any

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from prism.console.render import indented, table
from prism.terminal import printable, size_text


def lines_view(lines: list[str]) -> RenderableType:
    return Text("\n".join(map(printable, lines)))


def faithfulness_table(measured: dict[str, Any], heading: str) -> Table:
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


def training_view(result: dict[str, Any], run: object) -> RenderableType:
    heading = (
        f"Trained {run} for {result['steps']:,} steps on {result['tokens']:,} tokens, at "
        f"{result['tokens_per_second']:,.0f} a second."
    )
    return _result_view(heading, result)


def conversion_view(result: dict[str, Any], run: object) -> RenderableType:
    fitted = "{prototypes:,} prototypes fitted on {tokens:,} tokens".format_map(result)
    return _result_view(f"Made {run}, with {fitted}.", result)


def _result_view(heading: str, result: dict[str, Any]) -> RenderableType:
    if result["loss"] is None:
        return lines_view([heading, "No document was held out, so there is no held-out loss."])
    on = f"{result['evaluated_tokens']:,} held-out tokens"
    return Group(lines_view([heading]), indented(faithfulness_table(result, on)))


def plan_view(planned: dict[str, Any]) -> RenderableType:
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
        "{gpus} GPU(s) x {accumulation} micro-batch(es) x {micro_batch_rows} rows, in "
        "{precision}".format_map(planned),
    )
    for stage, size in planned["memory_bytes"].items():
        rows.add_row("Memory per GPU" if stage == "0" else "", f"ZeRO-{stage}  {size_text(size)}")
    disk = planned["disk_bytes"].items()
    rows.add_row("Disk", ", ".join(f"{name} {size_text(size)}" for name, size in disk))
    caveat = "Memory is an estimate of tensors alone: leave room for the driver and fragmentation."
    return Group(rows, Text(caveat, "dim"))


def check_view(result: dict[str, Any]) -> RenderableType:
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
