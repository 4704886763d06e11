import sys
from pathlib import Path

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Edits, Run


def export(
    run: Run,
    /,
    *,
    out: Path,
    edits: Edits | None = None,
    backbone: bool = False,
    adapter: bool = False,
    drop_edits: bool = False,
) -> Report:
    """Write a model folder to share: with its edits and a model card, and without its text.

    Args:
        out: a new folder
        edits: build this edit in; may be repeated
        backbone: the plain transformers model, for other tools
        adapter: the LoRA adapter that the run trained, for peft
        drop_edits: allow --backbone to leave edits out
    """
    import prism
    from prism.terminal import size_text
    from prism_scripts.views.layout import lines_view

    result = prism.export(
        run, out, edits or (), backbone=backbone, adapter=adapter, drop_edits=drop_edits
    )
    holds = f"{result['edits']} edit(s)"
    if backbone:
        holds = "the plain backbone, with no edit"
    elif adapter:
        holds = "the adapter, for peft"
    return Report(result, lines_view([f"Wrote {out} ({size_text(result['bytes'])}): {holds}."]))


if __name__ == "__main__":
    sys.exit(run_command(export))
