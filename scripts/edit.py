import sys
from functools import reduce
from operator import add
from pathlib import Path

from prism_scripts.command import Report, run_command
from prism_scripts.flags import Edits, Ids, Run


def edit(
    run: Run,
    /,
    *,
    out: Path,
    prototypes: Ids | None = None,
    scale: float | None = None,
    boost: float | None = None,
    least: float | None = None,
    most: float | None = None,
    edits: Edits | None = None,
) -> Report:
    """Write an edit that scales, boosts or clamps prototypes, or combine edits into one file.

    Args:
        out: a new JSON file
        prototypes: such as 12,340
        scale: multiply their weights; 0 takes them out
        boost: add weight at every token, such as 0.2
        least: clamp each one's weight from below
        most: clamp each one's weight from above
        edits: start from this edit; may be repeated
    """
    from prism import Edit, PrismError, load
    from prism.storage.files import check_new
    from prism_scripts.views.layout import lines_view

    is_clamp = least is not None or most is not None
    actions = sum([scale is not None, boost is not None, is_clamp])
    if actions != bool(prototypes) or not (actions or edits):
        raise PrismError(
            "give --prototypes with one of --scale, --boost or --least/--most, or --edit files to "
            "combine. See: prism edit --help"
        )
    check_new(out)
    lm = load(run)
    parts = list(lm.with_edits(*edits or ()).edits[len(lm.edits) :])
    if prototypes and scale is not None:
        parts.append(Edit.scale(lm, prototypes, scale))
    elif prototypes and boost is not None:
        parts.append(Edit.boost(lm, prototypes, boost))
    elif prototypes:
        parts.append(Edit.clamp(lm, prototypes, least=least, most=most))
    whole = reduce(add, parts)
    whole.save(out)
    summary = f"{len(whole.operations)} operation(s) on {len(whole.prototypes):,} prototype(s)"
    return Report(whole.to_dict(), lines_view([f"Wrote {out}: {summary}."]))


if __name__ == "__main__":
    sys.exit(run_command(edit))
