"""Quality against time."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_OURS, _THEIRS = "#2a6fdb", "#777777"


def draw(results: dict[str, Any], path: Path) -> None:
    ours, peers = results["speed"]["ours"], results["speed"]["peers"]
    seconds = {name: facts["seconds_for_1"] for name, facts in peers.items()}
    seconds["influence"] = ours["ranking 1 on 1M"]
    seconds |= {name: ours[f"{name} 1 on 1M"] for name in ("curvature", "similarity")}
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    panels = (
        ("fine_tuning", "lds", "LDS, fine-tuning"),
        ("from_scratch", "lds", "LDS, from scratch"),
        ("facts", "mrr", "Fact tracing, mean reciprocal rank"),
    )
    for axes, (part, key, title) in zip(figure.subplots(1, 3, sharey=True), panels, strict=True):
        for row in (row for row in results[part]["methods"] if row["name"] in seconds):
            name, value, (low, high) = row["name"], row[key], row[f"{key}_interval"]
            colour = _THEIRS if name in peers else _OURS
            axes.errorbar(seconds[name], value, [[value - low], [high - value]], fmt="o", c=colour)
            offset = (0, -13) if name == "BM25" else (0, 7)
            axes.annotate(
                name,
                (seconds[name], value),
                offset,
                textcoords="offset points",
                ha="center",
                c=colour,
            )
        axes.set(
            xscale="log", title=title, ylim=(0, 1.1), xlabel="seconds for one query on 1M tokens"
        )
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)
